"""The front end's entry points: Python functions in, IR out."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType

from cubelet import host
from cubelet.errors import CompileError
from cubelet.ir.nodes import Block, Function, Grid, Instance, Param, Value
from cubelet.ir.types import I32
from cubelet.ir.verifier import NotVisible, verify
from cubelet.lang import dtypes, source
from cubelet.lang.dependencies import Dependencies
from cubelet.lang.evaluator import calls
from cubelet.lang.evaluator.flow import Flow
from cubelet.lang.evaluator.frames import Evaluation
from cubelet.lang.evaluator.graph import END, Exit, structure
from cubelet.lang.trace import Dynamic, Trace
from cubelet.lang.values.casts import cast
from cubelet.lang.values.runtime import Scalar

_STACK_FRAMES = 12_000
_stack_lock = host.fork_lock()
_stack_users: list[int] = []


@contextlib.contextmanager
def deep_recursion() -> Iterator[None]:
    """Make room on Python's stack for the deepest nesting that the language allows."""
    with _stack_lock:
        _stack_users.append(_stack_users[0] if _stack_users else sys.getrecursionlimit())
        sys.setrecursionlimit(max(_stack_users[0], _STACK_FRAMES))
    try:
        yield
    except RecursionError:
        raise CompileError("the kernel nests expressions, branches and calls too deeply") from None
    finally:
        with _stack_lock:
            limit = _stack_users.pop()
            if not _stack_users:
                sys.setrecursionlimit(limit)


def _evaluate(
    function: FunctionType,
    values: dict[str, Dynamic],
    trace: Trace,
    dependencies: Dependencies,
    results: Callable[[Dynamic], list[Value]] | None,
) -> Block:
    flow = Flow(trace)
    evaluation = Evaluation(trace, flow, dependencies, returns_nothing=results is None)

    def inline(callee: Dynamic, *arguments: Dynamic) -> Dynamic:
        assert evaluation.frame is not None
        return calls.call(evaluation.frame, callee, list(arguments), {})

    trace.inline = inline

    def run() -> None:
        returned = calls.enter(evaluation, function, source.definition(function), values)
        flow.node.end = Exit(END, results(returned) if results else ())

    with trace.entered():
        try:
            flow.attempt(run)
        except CompileError as error:
            error.span = error.span or trace.builder.span
            raise
    for path in flow.abandoned:
        path.node.end = Exit(END, ())
    return structure(flow.root)


def kernel_ir(
    function: FunctionType,
    values: dict[str, Dynamic],
    params: Sequence[Param],
    trace: Trace,
    dependencies: Dependencies,
) -> Function:
    """The IR of a kernel whose parameters have these values, which stand on `params`."""
    body = _evaluate(function, values, trace, dependencies, None)
    params = (*params, trace.log.param) if trace.log else params
    result = Function(
        function.__name__, tuple(params), body, trace.grid, trace.fast_math, trace.residents
    )
    try:
        verify(result)
    except NotVisible as error:
        raise CompileError(
            "this uses a value that was smuggled out of a run-time branch or loop",
            "keep it in a variable, a list, a tuple or a struct",
            error.op.span if error.op else None,
        ) from None
    return result


def expansion(function: Dynamic) -> Callable[[Instance], Function]:
    """An operation's expansion, from a `@func` that takes its operands and gives its result.

    The function may also take `dtype`, the result's type. It is unchecked, and its arithmetic
    is never fused: it says `fma` where it allows that.
    """

    @functools.cache
    def expand(instance: Instance) -> Function:
        arguments = [Value(type) for type in instance.operands]
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        dtype = dtypes.lifted(instance.result)
        scalars = [Scalar(value, dtypes.lifted(value.type)) for value in arguments]
        values = dict(zip(names, [*scalars, dtype], strict=False))
        floats = [s.dtype for s in scalars if s.dtype is dtypes.f64]
        grid = Grid(I32, 1, None, ())
        trace = Trace(grid, floats[0] if floats else dtypes.f32, False, instance.fast_math)
        body = _evaluate(
            function, values, trace, Dependencies("cubelet"), lambda v: [cast(v, dtype)._value]
        )
        body.arguments = arguments
        return Function(function.__name__, (), body, grid, instance.fast_math)

    return expand
