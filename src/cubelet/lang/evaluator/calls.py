"""Calls: inlined if they involve run-time values, run as plain Python if they do not."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Sequence
from types import FunctionType, MethodType
from typing import NoReturn

from cubelet.errors import CompileError
from cubelet.lang import source
from cubelet.lang.dtypes import DType
from cubelet.lang.evaluator import access, builtins, construction, expressions, natives, statements
from cubelet.lang.evaluator.flow import Join
from cubelet.lang.evaluator.frames import (
    DEEP,
    MAX_CALL_DEPTH,
    MAX_RECURSIONS,
    Closure,
    Evaluation,
    Frame,
    bindings,
    new_cells,
)
from cubelet.lang.fingerprint import is_sealed
from cubelet.lang.source import Definition
from cubelet.lang.trace import Dynamic, is_intrinsic
from cubelet.lang.values.runtime import Runtime, describe
from cubelet.lang.values.structs import is_static, leaves
from cubelet.lang.values.text import Text


def call(
    frame: Frame, callee: Dynamic, arguments: list[Dynamic], keywords: dict[str, Dynamic]
) -> Dynamic:
    if is_intrinsic(callee) or isinstance(callee, DType):
        return natives.adopt(frame, natives.attempt(callee, *arguments, **keywords))
    if isinstance(callee, Closure):
        defaults = callee.defaults, callee.keyword_defaults
        values = _bind(frame, callee.definition, defaults, arguments, keywords)
        return _inline(frame, callee.frame.function, callee.definition, values, callee.frame)
    if isinstance(callee, MethodType):
        if isinstance(callee.__self__, Runtime):
            return natives.attempt(callee, *arguments, **keywords)
        if isinstance(callee.__func__, FunctionType) and not _is_library(callee.__func__):
            return call(frame, callee.__func__, [callee.__self__, *arguments], keywords)
    if isinstance(callee, functools.partial):
        return call(frame, callee.func, [*callee.args, *arguments], {**callee.keywords, **keywords})
    if (result := builtins.call(frame, callee, arguments, keywords)) is not NotImplemented:
        return result
    if not callable(callee):
        raise CompileError(f"{describe(callee)} cannot be called")
    static = is_static([arguments, keywords, getattr(callee, "__self__", None)])
    if isinstance(callee, FunctionType) and not _is_library(callee):
        if source.is_func(callee) or not static:
            definition = source.definition(callee)
            defaults = frame.evaluation.dependencies.defaults(callee)
            values = _bind(frame, definition, defaults, arguments, keywords)
            return _inline(frame, callee, definition, values, None)
    elif (special := access.method(frame, callee, "__call__")) is not None:
        return call(frame, special, arguments, keywords)
    if not static and construction.has_post_init(callee):
        return construction.construct(frame, callee, arguments, keywords)
    if static or _only_stores(callee):
        return natives.run(frame, callee, arguments, keywords)
    receiver = getattr(callee, "__self__", None)
    if isinstance(receiver, str) and callee.__name__ in ("format", "join"):
        given = [
            tuple(natives.unrolled(frame, a)) if isinstance(a, natives.Once) else a
            for a in arguments
        ]
        if not is_static([given, keywords]):
            return natives.attempt(
                Text, lambda items, named: callee(*items, **named), given, keywords
            )
        return natives.run(frame, callee, given, keywords)
    culprit = next(leaf for leaf in leaves([arguments, keywords, receiver]) if not is_static(leaf))
    if isinstance(culprit, Closure | natives.Once):
        # `sorted(names, key=lambda ...)` and the like: what comes out of it is checked then.
        arguments = [
            tuple(natives.unrolled(frame, a)) if isinstance(a, natives.Once) else a
            for a in arguments
        ]
        if all(
            is_static(leaf) or isinstance(leaf, Closure) for leaf in leaves([arguments, keywords])
        ):
            return natives.run(frame, callee, arguments, keywords)
    name = getattr(callee, "__name__", type(callee).__name__)
    hint = "make it a frozen dataclass or a named tuple" if isinstance(callee, type) else None
    raise CompileError(
        f"'{name}' runs at compile time only, so it cannot take {describe(culprit)}",
        hint or "write it as a @cb.func, or use one of Cubelet's own functions",
    )


def _is_library(function: FunctionType) -> bool:
    """Whether this is somebody else's Python, which is run but never inlined."""
    module = str(function.__module__)
    return is_sealed(module) and not module.startswith("cubelet.") and not source.is_func(function)


def _only_stores(callee: Dynamic) -> bool:
    """Whether a callable just puts its arguments somewhere, and so can take run-time values."""
    if isinstance(callee, type):
        frozen = getattr(getattr(callee, "__dataclass_params__", None), "frozen", False)
        return frozen or issubclass(callee, tuple)
    receiver = getattr(callee, "__self__", None)
    if isinstance(receiver, type):
        return issubclass(receiver, tuple)
    searching = getattr(callee, "__name__", "") in ("index", "count", "remove", "sort")
    return isinstance(receiver, list | dict | tuple) and not searching


@functools.lru_cache(maxsize=1024)
def _signature(definition: Definition) -> inspect.Signature:
    """The signature, with every parameter optional: the caller fills in the defaults."""
    given, kinds = definition.args, inspect.Parameter
    positional = [(a, kinds.POSITIONAL_ONLY) for a in given.posonlyargs]
    named = [*positional, *((a, kinds.POSITIONAL_OR_KEYWORD) for a in given.args)]
    parameters = [kinds(a.arg, kind, default=None) for a, kind in named]
    parameters += [kinds(given.vararg.arg, kinds.VAR_POSITIONAL)] if given.vararg else []
    parameters += [kinds(a.arg, kinds.KEYWORD_ONLY, default=None) for a in given.kwonlyargs]
    parameters += [kinds(given.kwarg.arg, kinds.VAR_KEYWORD)] if given.kwarg else []
    return inspect.Signature(parameters)


def _bind(
    frame: Frame,
    definition: Definition,
    defaults: tuple[Sequence[Dynamic], dict[str, Dynamic]],
    arguments: list[Dynamic],
    keywords: dict[str, Dynamic],
) -> dict[str, Dynamic]:
    given, name = definition.args, getattr(definition, "name", "<lambda>")
    names = [a.arg for a in (*given.posonlyargs, *given.args)]
    signature = _signature(definition)
    if not keywords and len(arguments) == len(names) == len(signature.parameters):
        return dict(zip(names, arguments, strict=True))
    values = dict(zip(names[::-1], defaults[0][::-1], strict=False)) | defaults[1]
    values.update({given.vararg.arg: ()} if given.vararg else {})
    try:
        values.update(signature.bind(*arguments, **keywords).arguments)
    except TypeError as error:
        raise CompileError(f"in the call of '{name}': {error}") from None
    if given.kwarg:
        values[given.kwarg.arg] = natives.adopt(frame, values.get(given.kwarg.arg, {}))
    if missing := [parameter for parameter in signature.parameters if parameter not in values]:
        raise CompileError(f"the call of '{name}' lacks the argument '{missing[0]}'")
    return values


def _inline(
    caller: Frame,
    function: FunctionType,
    definition: Definition,
    values: dict[str, Dynamic],
    parent: Frame | None,
) -> Dynamic:
    if caller.depth >= MAX_CALL_DEPTH:
        raise CompileError(
            f"calls are nested more than {MAX_CALL_DEPTH} deep",
            "calls are inlined, so recursion must end on a compile-time condition; "
            "use a loop instead",
        )
    evaluation = caller.evaluation
    evaluation.recursions += evaluation.open_calls[definition] >= DEEP
    if evaluation.recursions > MAX_RECURSIONS:
        raise CompileError(
            f"a recursion branches into more than {MAX_RECURSIONS} deep calls",
            "every call is inlined; use a loop instead",
        )
    evaluation.open_calls[definition] += 1
    try:
        return enter(evaluation, function, definition, values, parent, caller.depth + 1)
    finally:
        evaluation.open_calls[definition] -= 1


def enter(
    evaluation: Evaluation,
    function: FunctionType,
    definition: Definition,
    values: dict[str, Dynamic],
    parent: Frame | None = None,
    depth: int = 0,
) -> Dynamic:
    """Evaluate a function's body with these parameters, and give what it returns."""
    flow, builder = evaluation.flow, evaluation.trace.builder
    body = [definition.body] if isinstance(definition, ast.Lambda) else definition.body
    scope, name = bindings(*body), getattr(definition, "name", "<lambda>")
    cells = new_cells((*values, *scope.names))
    frame = Frame(evaluation, function, name, cells, parent, builder.span, depth, definition)
    if scope.suspends is not None or isinstance(definition, ast.AsyncFunctionDef):
        frame.at(scope.suspends or definition)
        raise CompileError(
            "a generator or coroutine cannot be part of a kernel", "return a tuple or a list"
        )
    for parameter, value in values.items():
        flow.state[cells[parameter]] = value

    def run(returns: Join) -> None:
        frame.returns = returns
        if isinstance(definition, ast.Lambda):
            finish(frame, expressions.evaluate(frame, definition.body))
        statements.execute(frame, definition.body)
        finish(frame, None)

    outer, evaluation.frame = evaluation.frame, frame
    evaluation.step()
    try:
        flow.within(f"call of '{name}'", run)
    finally:
        evaluation.frame = outer
    return flow.state.pop(frame.result)


def finish(frame: Frame, value: Dynamic) -> NoReturn:
    """Return from a function."""
    assert frame.returns is not None and frame.definition is not None
    if frame.evaluation.returns_nothing and not frame.depth and value is not None:
        raise CompileError("a kernel cannot return a value", "write it to a tensor argument")
    state, body = frame.flow.state, frame.definition.body
    if (
        not bindings(*(body if isinstance(body, list) else [body])).makes_closures
        or not frame.depth
    ):
        for cell in frame.cells.values():
            state.pop(cell, None)
    state[frame.result] = value
    frame.flow.leave(frame.returns)
