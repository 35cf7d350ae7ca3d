"""Reads Python files, and tells which edition of one a function's bytecode came from."""

from __future__ import annotations
import __future__

import ast
import functools
import linecache
import os
import time
import tokenize
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType, NoneType

from cubelet.errors import CompileError
from cubelet.lang import excerpts

# An older file is trusted, since Python's own cache can hold stale bytecode for it.
_STARTED = time.time()
# The global through which an `assert` that pytest has rewritten reports.
_PYTEST = "@pytest_ar"
# Each text that a file has been seen to have, the latest last.
_seen: dict[str, list[str]] = {}
# The specification of each file's latest import or reload, and the first text seen since.
_imported: dict[str, tuple[object, str]] = {}


def read(function: FunctionType, file: str) -> str | None:
    """The text that its module most likely had. The file's present text is noted too."""
    try:
        # Not through `linecache`, which misses an edit that keeps the size and the time.
        with tokenize.open(file) as stream:
            text = stream.read()
    except (OSError, SyntaxError, UnicodeError):
        return None
    if (known := _seen.get(file, []))[-1:] != [text]:
        known = _seen[file] = [*(other for other in known if other != text), text]
        linecache.cache.pop(file, None)
    if (spec := function.__globals__.get("__spec__")) is None:
        return known[-1]
    if file not in _imported or _imported[file][0] is not spec:
        _imported[file] = spec, known[-1]
    return _imported[file][1]


def place(function: FunctionType, file: str, likely: str | None) -> tuple[str | None, int]:
    """The text of `file` that the function was compiled from, and its first line there."""
    scope, code = function.__globals__, function.__code__
    # These are cloudpickle's globals. The sender may have had other text under the file's name.
    sent = "__file__" in scope and "__loader__" not in scope
    if file not in _seen or not (sent or _has_changed(file)):
        return likely, code.co_firstlineno
    texts, meaning = _seen[file][::-1], _meaning(code)
    flags = code.co_flags & __future__.annotations.compiler_flag
    for text in filter(None, [likely, *texts]):
        alike = (x for x in _functions(text, file, flags) if x.co_linetable == code.co_linetable)
        if any(x.co_firstlineno == code.co_firstlineno and _meaning(x) == meaning for x in alike):
            return text, code.co_firstlineno
    for text in texts:
        if lines := _lines_if_compiled_alone(code, text, file):
            # Bytecode cannot tell apart two that differ in their annotations alone.
            if len(lines) > 1:
                break
            return text, lines[0]
    if _may_be_rewritten(function):
        return likely, code.co_firstlineno
    raise CompileError(
        f"{file} no longer has the text that Python compiled '{function.__name__}' from",
        "decorate it with @cb.func in the process that sends it"
        if sent
        else "reload its module, or run the program again",
    )


def _has_changed(file: str) -> bool:
    try:
        status = os.stat(file)
    except OSError:
        return True
    return len(_seen[file]) > 1 or max(status.st_mtime, status.st_ctime) >= _STARTED


def _may_be_rewritten(function: FunctionType) -> bool:
    scope = function.__globals__
    if _PYTEST in scope:
        return _PYTEST in _meaning(function.__code__)
    return type(scope.get("__loader__")) not in (SourceFileLoader, NoneType)


def _lines_if_compiled_alone(code: CodeType, text: str, file: str) -> list[int]:
    """IPython's `%autoreload` compiles an edited function by itself, which loses its line."""
    lines, meaning = {}, _meaning(code)
    for node in ast.walk(ast.parse(text)) if _functions(text, file) else ():
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            alone = ast.unparse(node)
            if meaning in map(_meaning, _functions(alone, file)):
                lines[alone] = excerpts.first_line(node)
    return list(lines.values())


def _meaning(value: object) -> str:
    if isinstance(value, CodeType):
        names = value.co_name, value.co_names, value.co_varnames, value.co_freevars
        # A docstring comes first, and may have been indented anew.
        first = [x.split() if isinstance(x, str) else x for x in value.co_consts[:1]]
        return repr((names, value.co_code, [*map(_meaning, [*first, *value.co_consts[1:]])]))
    if isinstance(value, frozenset):
        return repr(sorted(map(_meaning, value)))
    return hex(value) if type(value) is int else repr(value)


@functools.lru_cache(maxsize=32)
def _functions(text: str, file: str, flags: int = 0) -> list[CodeType]:
    try:
        found = [compile(text, file, "exec", flags, dont_inherit=True)]
    except (SyntaxError, ValueError):
        return []
    for code in found:
        found += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return found[1:]
