"""Finds the syntax tree of a Python function.

A decorated function's text is captured at decoration, so that a later edit of its file does
not change a running program. It is parsed when first compiled, and checked against the bytecode
if the file has changed. A function from another process brings an excerpt of its file with it.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import io
import itertools
import linecache
import os
import re
import sys
import textwrap
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import overload

from cubelet import pickles
from cubelet.errors import CompileError, Span
from cubelet.lang import editions, excerpts, magics
from cubelet.lang.excerpts import Definition as Definition
from cubelet.lang.excerpts import Excerpt
from cubelet.lang.trace import Dynamic, F

# The attribute through which a decorated function's source gets into cloudpickle's copy of it.
MARK = "_cubelet_source"

# The text of each decorated function's file, with the code that it is the text of.
_captured: weakref.WeakKeyDictionary[Callable[..., object], tuple[CodeType, str | None]] = (
    weakref.WeakKeyDictionary()
)
_own: dict[int, tuple[CodeType, Definition]] = {}
# What pickles brought: excerpts by their file, and the source of bytecode by its identity.
_received: dict[str, str] = {}
_sent: dict[str, Sent] = {}
_numbers = itertools.count(1)


def _lines(text: str) -> list[str]:
    """As Python counts them. `str.splitlines` also splits at a form feed, among others."""
    return io.StringIO(text, newline=None).readlines()


def _remember(file: str, text: str) -> None:
    linecache.cache[file] = (len(text), None, _lines(text), file)


def _command() -> str | None:
    """The program given to `python -c`. `sys.argv` cannot place it, as programs change that."""
    words = iter(sys.orig_argv[1:])
    for word in words:
        if not word.startswith("-") or word in ("-", "--"):
            break
        if word == "--check-hash-based-pycs":
            next(words, None)
        # Short options can be run together, up to the first that takes a value.
        elif option := re.fullmatch(r"-[a-zA-Z]*?([cmWX])(.*)", word, re.DOTALL):
            value = option[2] or next(words, None)
            if option[1] in "cm":
                return value if option[1] == "c" else None
    return None


def _read(function: FunctionType) -> str | None:
    file = file_of(function)
    if file in _received:
        return _received[file]
    if os.path.isfile(file):
        return editions.read(function, file)
    if file in magics.FILES:
        return magics.running_text(function.__code__)
    if file == "<string>" and function.__module__ == "__main__" and (command := _command()):
        _remember(file, command)
    # Python 3.13 keeps the text typed at its prompt apart from that of files.
    lines = linecache.getlines(file, function.__globals__)
    if not lines and hasattr(linecache, "_getlines_from_code"):
        lines = linecache._getlines_from_code(function.__code__)
    return "".join(lines) or None


@overload
def func(function: F, /) -> F: ...
@overload
def func() -> Callable[[F], F]: ...
def func(function: Dynamic = None, /) -> Dynamic:
    """Let kernels call this function. It is generic and inlined; plain Python can still call it."""
    if function is None:
        return func
    target = getattr(function, "fget", None) or getattr(function, "__func__", function)
    if not isinstance(target, FunctionType):
        raise CompileError(f"only a Python function can be decorated, not {function!r}")
    _captured[target] = target.__code__, _read(target)
    vars(target)[MARK] = _Mark(target)
    return function


def is_func(function: object) -> bool:
    if not isinstance(function, FunctionType):
        return False
    # `functools.wraps` copies the mark to a function that it does not describe.
    mark = vars(function).get(MARK)
    return function in _captured or (
        isinstance(mark, Sent) and mark.code == excerpts.identity(function.__code__)
    )


@functools.lru_cache(maxsize=64)
def _definitions(text: str) -> dict[int, list[Definition]]:
    """The functions in a file, by the line on which their code object starts."""
    found: dict[int, list[Definition]] = {}
    lambdas = "lambda" in text
    pending: list[ast.AST] = [ast.parse(text)]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            found.setdefault(excerpts.first_line(node), []).append(node)
        if lambdas or not isinstance(node, ast.expr):
            pending.extend(ast.iter_child_nodes(node))
    return found


def _matches(node: Definition, code: CodeType) -> bool:
    arguments = [a.arg for a in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)]
    if tuple(arguments) != code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        return False
    if not isinstance(node, ast.Lambda):
        return node.name == code.co_name
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    places = [
        (line, column)
        for line, _, column, stop in code.co_positions()
        if line is not None and column is not None and stop
    ]
    if code.co_name != "<lambda>" or places:
        return code.co_name == "<lambda>" and any(start <= place < end for place in places)
    # Python 3.12 gives no place to the code of a lambda that only returns a constant.
    outer = compile(ast.Expression(node), "", "eval")
    own = next(value for value in outer.co_consts if isinstance(value, CodeType))
    return own.co_code == code.co_code and repr(own.co_consts) == repr(code.co_consts)


def _is_own(function: FunctionType) -> bool:
    return str(function.__module__).startswith("cubelet.")


def definition(function: FunctionType) -> Definition:
    if _is_own(function):
        return _own_definition(function)
    return _find(function)[1]


def _own_definition(function: FunctionType) -> Definition:
    """Cubelet's files do not change while it runs. Equal code may come from two places."""
    if (known := _own.get(id(code := function.__code__))) is None:
        known = _own[id(code)] = code, _find(function)[1]
    return known[1]


def _find(function: FunctionType) -> tuple[str, Definition]:
    code = function.__code__
    if (sent := _sent_for(function)) is not None:
        for name, value in sent.scope.items():
            function.__globals__.setdefault(name, value)
    # A reloader, such as IPython's, gives a function new code in place.
    captured, text = _captured.get(function, (None, None))
    text = text if captured is code else _read(function)
    line = code.co_firstlineno
    if not _is_own(function):
        text, line = editions.place(function, file_of(function), text)
    try:
        nodes = _definitions(text).get(line, []) if text is not None else []
    except SyntaxError:
        nodes = []
    # Of nested lambdas that both match, the inner one starts later.
    for node in sorted(nodes, key=lambda node: -node.col_offset):
        if text is not None and _matches(node, code):
            return text, node
    raise CompileError(
        f"Python has not kept the source of '{function.__name__}'",
        "decorate it with @cb.func in the process that sends it"
        if code.co_filename == "<dynamic-code>"
        else "define it in a file, or pass its text to cb.from_source(text)",
    )


def excerpt(function: FunctionType) -> Excerpt:
    return excerpts.cut(file_of(function), *_find(function))


def receive(excerpt: Excerpt) -> None:
    file = excerpt.file()
    _remember(file, _received.setdefault(file, excerpt.padded()))


def file_of(function: FunctionType) -> str:
    sent = _sent_for(function)
    return function.__code__.co_filename if sent is None else sent.excerpt.file()


def _is_from_here(function: FunctionType) -> bool:
    """Its file's name cannot tell, as another process may have had other text under that name."""
    scope, module = function.__globals__, sys.modules.get(function.__module__)
    return (
        function in _captured
        or isinstance(scope, _Overlay)
        or scope is getattr(module, "__dict__", None)
    )


def _sent_for(function: FunctionType) -> Sent | None:
    """The source that came for a function that has none of its own."""
    if not _sent or _is_from_here(function):
        return None
    code, mark = excerpts.identity(function.__code__), vars(function).get(MARK)
    return mark if isinstance(mark, Sent) and mark.code == code else _sent.get(code)


@dataclass(frozen=True)
class Sent:
    """The source of a function that travels as bytecode, and the globals that only it names."""

    code: str
    excerpt: Excerpt
    scope: dict[str, object]

    @classmethod
    def of(cls, function: FunctionType) -> Sent:
        names, home = excerpts.annotation_names(definition(function)), function.__globals__
        values = {name: home[name] for name in names if name in home}
        return cls(excerpts.identity(function.__code__), excerpt(function), values)

    def __reduce__(self) -> pickles.Reduced:
        scope = {k: _Import(v) if isinstance(v, ModuleType) else v for k, v in self.scope.items()}
        return pickles.reduced("source", self.code, tuple(self.excerpt), scope)


@dataclass(frozen=True)
class _Import:
    """A module, for a pickler that cannot take one."""

    module: ModuleType

    def __reduce__(self) -> pickles.Reduced:
        return pickles.reduced("import", self.module.__name__, "")


@pickles.reader("source")
def _arrive(code: str, text: tuple[str, int, str], scope: dict[str, object]) -> Sent:
    sent = _sent[code] = Sent(code, Excerpt(*text), scope)
    receive(sent.excerpt)
    return sent


class _Mark:
    def __init__(self, function: FunctionType) -> None:
        self._function = weakref.ref(function)

    def __reduce__(self) -> pickles.Reduced:
        if (function := self._function()) is not None:
            with contextlib.suppress(CompileError):
                return Sent.of(function).__reduce__()
        return tuple, ()  # With no source it is still plain Python.


def from_source(text: str, namespace: Mapping[str, object] | None = None) -> Dynamic:
    """Run `text` as Python and return the last function or kernel it defines.

    The text sees `namespace`, by default the caller's globals.
    """
    text = textwrap.dedent("".join(_lines(text.removeprefix("\N{BYTE ORDER MARK}"))))
    file = f"<cubelet source {next(_numbers)}>"
    _remember(file, text)
    try:
        tree = ast.parse(text, file)
        code = compile(tree, file, "exec", dont_inherit=True)
    except SyntaxError as error:
        start = max((error.offset or 1) - 1, 0)
        span = Span(file, error.lineno or 1, start, start + 1, "<module>")
        raise CompileError(f"this is not Python: {error.msg}", span=span) from None
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    if not names:
        raise CompileError("the text given to cb.from_source defines no function")
    # The text's own names stay its own, while the caller's are looked up afresh each time.
    outer = sys._getframe(1).f_globals if namespace is None else namespace
    scope = _Overlay(outer, cb=sys.modules["cubelet"]) if "cb" not in outer else _Overlay(outer)
    exec(code, scope)
    return scope[names[-1]]


class _Overlay(dict[str, object]):
    def __init__(self, outer: Mapping[str, object], **own: object) -> None:
        super().__init__(own, __name__=outer.get("__name__", "__main__"))
        self._outer = outer

    def __missing__(self, name: str) -> object:
        return self._outer[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._outer
