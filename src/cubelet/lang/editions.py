"""Reads Python files, and tells which edition of one a function's bytecode came from."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import time
import tokenize
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType

from cubelet.errors import CompileError
from cubelet.lang import excerpts

_STARTED = time.time()
# Each text that a file has been seen to have, the latest last.
_seen: dict[str, list[str]] = {}


def read(file: str) -> str | None:
    """Not through `linecache`, which misses an edit that keeps the size and the time."""
    try:
        with tokenize.open(file) as stream:
            text = stream.read()
    except (OSError, SyntaxError, UnicodeError):
        return None
    if (known := _seen.get(file, []))[-1:] != [text]:
        known = _seen[file] = [*(other for other in known if other != text), text]
        linecache.cache.pop(file, None)
    return known[-1]


def place(function: FunctionType, file: str, likely: str | None) -> tuple[str | None, int]:
    """The text of `file` that the function was compiled from, and its first line there."""
    scope, code = function.__globals__, function.__code__
    # Such a function has no module: it may be from a process with other text under that name.
    stray = "__loader__" not in scope
    if file not in _seen or not (stray or _has_changed(file)):
        return likely, code.co_firstlineno
    meaning, texts = _meaning(code), [*filter(None, [likely]), *reversed(_seen[file])]
    for text in texts:
        if code.co_firstlineno in _compiled(text, file).get(meaning, ()):
            return text, code.co_firstlineno
    # IPython's `%autoreload` compiles an edited function by itself, which loses its line.
    for text in texts:
        for node in ast.walk(ast.parse(text)) if _compiled(text, file) else ():
            if (
                isinstance(node, ast.FunctionDef)
                and node.name == code.co_name
                and meaning in _compiled(ast.unparse(node), file)
            ):
                return text, excerpts.first_line(node)
    if stray or type(scope["__loader__"]) is SourceFileLoader:
        raise CompileError(
            f"{file} has changed since Python compiled '{function.__name__}' from it",
            "decorate it with @cb.func in the process that sends it"
            if stray
            else "reload its module, or run the program again",
        )
    # Other loaders, such as pytest's, rewrite what they compile.
    return likely, code.co_firstlineno


def _has_changed(file: str) -> bool:
    try:
        status = os.stat(file)
    except OSError:
        return True
    return len(_seen[file]) > 1 or max(status.st_mtime, status.st_ctime) >= _STARTED


def _meaning(value: object) -> str:
    if isinstance(value, CodeType):
        names = value.co_name, value.co_names, value.co_varnames, value.co_freevars
        return repr((names, value.co_code, [*map(_meaning, value.co_consts)]))
    return repr(sorted(map(_meaning, value)) if isinstance(value, frozenset) else value)


@functools.lru_cache(maxsize=32)
def _compiled(text: str, file: str) -> dict[str, list[int]]:
    """The first lines of a text's functions, by their meaning."""
    try:
        pending = [compile(text, file, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return {}
    found: dict[str, list[int]] = {}
    while pending:
        for code in pending.pop().co_consts:
            if isinstance(code, CodeType):
                found.setdefault(_meaning(code), []).append(code.co_firstlineno)
                pending.append(code)
    return found
