"""Index arithmetic that keeps constants apart, so that a unit's many addresses share their work."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

from cubelet.errors import CompileError
from cubelet.ir import ops
from cubelet.ir.builder import Builder
from cubelet.ir.nodes import Operation, Value, const, integer
from cubelet.lang import dtypes
from cubelet.lang.trace import Dynamic, current, emit
from cubelet.lang.values.casts import as_scalar, cast
from cubelet.lang.values.runtime import Scalar, describe, is_number, resolved


@contextlib.contextmanager
def sharing() -> Iterator[None]:
    """Reuse common subexpressions in what is emitted inside. No function can be inlined there."""
    trace = current()
    outer, trace.builder = trace.builder, Builder(trace.builder.block)
    trace.builder.span = outer.span
    try:
        yield
    finally:
        trace.builder = outer


def _constant(number: int) -> Value:
    return const(current().grid.index, number)


@dataclass(frozen=True)
class Index:
    """`varying + constant`. `varying` is a multiple of `step`, and from 0 to `most` if that is set.

    `//`, `%` and `^` are for indices that are not negative.
    """

    constant: int = 0
    varying: Value | None = None
    step: int = 1
    most: int | None = None

    @classmethod
    def of(cls, number: Dynamic, what: str = "an index") -> Index:
        number = resolved(number)
        if not isinstance(number, Value):
            if not is_number(number) or not as_scalar(number).dtype.is_integer:
                raise CompileError(f"{what} must be an integer, but this is {describe(number)}")
            number = cast(number, dtypes.index)._value
        known = integer(number)
        return cls(0, number) if known is None else cls(known)

    @property
    def value(self) -> Value:
        if self.varying is None:
            return _constant(self.constant)
        return (
            emit(ops.ADD, self.varying, _constant(self.constant)) if self.constant else self.varying
        )

    @property
    def scalar(self) -> Scalar:
        return Scalar(self.value, dtypes.index)

    @property
    def shown(self) -> Scalar | int:
        """As a kernel sees it."""
        return self.constant if self.varying is None else self.scalar

    def __add__(self, other: Index | int) -> Index:
        other = Index(other) if isinstance(other, int) else other
        constant = self.constant + other.constant
        if self.varying is None or other.varying is None:
            one = other if self.varying is None else self
            return Index(constant, one.varying, one.step, one.most)
        most = None if self.most is None or other.most is None else self.most + other.most
        varying = emit(ops.ADD, self.varying, other.varying)
        return Index(constant, varying, math.gcd(self.step, other.step), most)

    def __mul__(self, other: Index | int) -> Index:
        other = Index(other) if isinstance(other, int) else other
        if other.varying is not None:
            if self.varying is None:
                return other * self
            both = Index(0, emit(ops.MUL, self.varying, other.value))
            return both + other * self.constant
        factor = other.constant
        if self.varying is None or not factor:
            return Index(self.constant * factor)
        most = None if self.most is None or factor < 0 else self.most * factor
        varying = emit(ops.MUL, self.varying, _constant(factor))
        return Index(self.constant * factor, varying, self.step * abs(factor), most)

    def _apply(self, kind: Operation, unit: int, low: int) -> Value:
        return emit(kind, Index(low, self.varying).value, _constant(unit))

    def __floordiv__(self, unit: int) -> Index:
        whole, rest = divmod(self.constant, unit)
        if self.varying is None or (self.most is not None and self.most + rest < unit):
            return Index(whole)
        if unit == 1:
            return self
        most = None if self.most is None else (self.most + rest) // unit
        low = rest - rest % math.gcd(self.step, unit)
        return Index(whole, self._apply(ops.QUOTIENT, unit, low), 1, most)

    def __mod__(self, unit: int) -> Index:
        rest, step = self.constant % unit, math.gcd(self.step, unit)
        if self.varying is None or step == unit:
            return Index(rest)
        if self.most is not None and self.most + rest < unit:
            return Index(rest, self.varying, self.step, self.most)
        varying = self._apply(ops.REMAINDER, unit, rest - rest % step)
        return Index(rest % step, varying, step, unit - step)

    def __xor__(self, other: Index) -> Index:
        if self.varying is None and other.varying is None:
            return Index(self.constant ^ other.constant)
        steps = [part.step for part in (self, other) if part.varying is not None]
        step = math.gcd(other.constant, *steps, 1 << 16)
        low = self.constant % step
        return Index(low, emit(ops.XOR, (self + -low).value, other.value), step)
