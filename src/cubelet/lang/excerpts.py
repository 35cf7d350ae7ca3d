"""The text of one function, cut from its file so that another process can compile it."""

from __future__ import annotations

import ast
import hashlib
import os
import re
from types import CodeType
from typing import NamedTuple, TypeAlias

Definition: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Excerpt(NamedTuple):
    """`text` starts at `line` of a file called `name`, and keeps its lines and columns."""

    name: str
    line: int
    text: str

    def padded(self) -> str:
        return "\n" * (self.line - 1) + self.text

    def file(self) -> str:
        """A path that no other text has, and that messages shorten to the original's name."""
        digest = hashlib.sha256(self.padded().encode()).hexdigest()[:16]
        return f"<cubelet pickle {digest}>/{self.name}"


def first_line(node: Definition) -> int:
    """The line on which its code object starts."""
    return min([node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ()))])


def cut(file: str, text: str, node: Definition) -> Excerpt:
    name = os.path.basename(file)
    if isinstance(node, ast.Lambda):
        # Brackets let it start in any column and span lines.
        body = f"{ast.get_source_segment(text, node)}\n)\n"
        if node.lineno == 1:
            return Excerpt(name, 1, "(".ljust(node.col_offset) + body)
        return Excerpt(name, node.lineno - 1, "(\n" + " " * node.col_offset + body)
    first = first_line(node)
    body = "\n".join(re.split(r"\r\n|\r|\n", text)[first - 1 : node.end_lineno]) + "\n"
    if node.col_offset:
        return Excerpt(name, first - 1, "if True:\n" + body)
    return Excerpt(name, first, body)


def compiled(excerpt: Excerpt, free: list[str]) -> CodeType:
    """The function's code, with these free variables. Decorators and defaults are not run."""
    (node,) = ast.parse(excerpt.padded()).body
    node = node.body[0] if isinstance(node, ast.If) else node
    tree = ast.parse(f"def outer({', '.join(free)}): pass")
    (outer,) = tree.body
    assert isinstance(outer, ast.FunctionDef)
    outer.body = [node]
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        vars(node)["type_params"] = []
        if node.name not in free:
            outer.body.insert(0, ast.copy_location(ast.Global([node.name]), node))
    code = compile(tree, excerpt.file(), "exec", dont_inherit=True)
    for _ in range(2):
        code = [inner for inner in code.co_consts if isinstance(inner, CodeType)][-1]
    return code


def annotation_names(node: Definition) -> list[str]:
    """The names in annotations of local variables, which a kernel reads and Python does not."""
    notes = (each.annotation for each in ast.walk(node) if isinstance(each, ast.AnnAssign))
    return sorted({n.id for note in notes for n in ast.walk(note) if isinstance(n, ast.Name)})


def identity(value: object) -> str:
    """The same for a code object and for cloudpickle's copy of it, which may lack its file."""
    if isinstance(value, CodeType):
        place = value.co_qualname, value.co_firstlineno, value.co_linetable
        names = value.co_names, value.co_varnames, value.co_freevars
        whole = place, names, value.co_code, [*map(identity, value.co_consts)]
        return hashlib.sha256(repr(whole).encode()).hexdigest()[:32]
    return repr(sorted(map(identity, value)) if isinstance(value, frozenset) else value)
