"""The compilation in progress: where built-in functions emit their IR."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from cubelet.errors import CompileError, KernelFault, Span
from cubelet.ir import ops
from cubelet.ir.builder import Builder
from cubelet.ir.nodes import FALSE, Effect, Grid, Operation, Value
from cubelet.ir.products import MatrixHardware
from cubelet.ir.tiles import Group
from cubelet.ir.types import Type

if TYPE_CHECKING:
    from cubelet.lang.dtypes import DType
    from cubelet.lang.values.printing import Log

# Anything a kernel can name. Kernels are generic, so its type is known only once one compiles.
Dynamic: TypeAlias = Any
F = TypeVar("F", bound=Callable[..., object])


@dataclass(frozen=True)
class FaultSite:
    """What a `fault` operation means. `describe` words the integers it reported."""

    span: Span | None
    types: tuple[Type, ...]
    describe: Callable[[Sequence[int]], str]
    hint: str | None = None

    def error(self, kernel: str, words: Sequence[int]) -> KernelFault:
        numbers = [type.wrap(word) for type, word in zip(self.types, words, strict=False)]
        return KernelFault(f"{self.describe(numbers)} (in kernel '{kernel}')", self.hint, self.span)


@dataclass
class Trace:
    grid: Grid
    default_float: DType
    checked: bool
    fast_math: bool
    # Whether the device looks for bugs, and so wants checks that would be too slow elsewhere.
    diagnosing: bool = False
    hardware: MatrixHardware = MatrixHardware()
    residents: int = 0
    # The planes of the role being compiled.
    role: Group | None = None
    # Whether this is a function of a matrix's elements, which a driver may call as it likes.
    mapping: bool = False
    # What the library makes once for each kernel, by a key of its choice.
    scratch: dict[Hashable, Dynamic] = field(default_factory=dict)
    builder: Builder = field(default_factory=lambda: Builder(simplify=False))
    sites: list[FaultSite] = field(default_factory=list)
    log: Log | None = None
    # Calls a function as the kernel would, for an operator that is written as a `@func`.
    inline: Callable[..., Dynamic] = field(init=False)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def fault(
        self,
        condition: Value,
        describe: Callable[[Sequence[int]], str],
        values: Sequence[Value] = (),
        hint: str | None = None,
    ) -> None:
        if condition is not FALSE:
            shown = values[: ops.FAULT_VALUES]
            types = tuple(value.type for value in shown)
            self.sites.append(FaultSite(self.builder.span, types, describe, hint))
            self.builder.emit(ops.FAULT, [condition, *shown], (), len(self.sites) - 1)


_current: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)
active_trace = _current.get


def tracing() -> bool:
    return _current.get() is not None


def current() -> Trace:
    trace = _current.get()
    if trace is None:
        raise CompileError(
            "this can only be used inside a kernel",
            "decorate the function with @cb.kernel and launch it, as in kernel.over(n)(...)",
        )
    return trace


def emit(
    kind: Operation, *operands: Value, type: Type | None = None, attribute: Hashable = None
) -> Value:
    if kind.effects is Effect.CONVERGENT and current().mapping:
        raise CompileError(
            "a function given to map cannot work with other units",
            "compute this before the call of map",
        )
    return current().builder.op(kind, *operands, type=type, attribute=attribute)


_intrinsics: set[object] = set()


def intrinsic(function: F) -> F:
    """Mark a Python function that is called with run-time values as they are, not inlined."""
    _intrinsics.add(function)
    return function


def is_intrinsic(function: object) -> bool:
    return inspect.isfunction(function) and function in _intrinsics


def require_fit(
    name: str,
    function: Callable[..., object],
    arguments: Sequence[object],
    keywords: Mapping[str, object],
) -> None:
    """After a call has failed: blame the arguments if it is they, under the name the user wrote."""
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        raise CompileError(f"in the call of '{name}' on run-time values: {error}") from None


@intrinsic
def fast_math() -> bool:
    """Whether the kernel being compiled allows approximate maths."""
    return tracing() and current().fast_math


@intrinsic
def leave_room_for(cubes: int) -> None:
    """Asks a GPU's compiler for so few registers that so many cubes share a processor."""
    current().residents = cubes


@intrinsic
def with_checks(function: Callable[..., Dynamic], *arguments: Dynamic) -> Dynamic:
    """Call a function with the checks for faults, even in a kernel that has opted out of them."""
    if (trace := _current.get()) is None:
        return function(*arguments)
    before, trace.checked = trace.checked, True
    try:
        return trace.inline(function, *arguments)
    finally:
        trace.checked = before
