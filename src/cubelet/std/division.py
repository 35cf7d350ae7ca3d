"""Division by other means: flooring from the unsigned kind, by reciprocals, and FastDivmod."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import numpy as np

from cubelet import pickles
from cubelet.errors import LaunchError
from cubelet.ir import ops
from cubelet.lang.dtypes import bf16, f32, index, u32, u64
from cubelet.lang.operations import expands
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, tracing
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.casts import bitcast
from cubelet.std.bits import mul_hi
from cubelet.std.floats import fma, isnan
from cubelet.std.primitives import index_bits, quotient, shift_right


@expands(ops.FLOOR_DIV)
def _floor_div(a: Dynamic, b: Dynamic) -> Dynamic:
    if not a.dtype.is_signed:
        return where(b == 0, 0, quotient(a, b))
    # Where the signs differ, the floor is the complement of (|a| - 1) // |b|.
    flip = where(b < 0, -(a > 0), a >> 8 * a.dtype.itemsize - 1)
    return where(b == 0, 0, quotient(abs(a) + flip, abs(b)) ^ flip)


@expands(ops.MOD)
def _mod(a: Dynamic, b: Dynamic) -> Dynamic:
    return where(b == 0, 0, a - a // b * b)


@expands(ops.BY_RECIPROCAL)
def _by_reciprocal(a: Dynamic, b: Dynamic) -> Dynamic:
    """A quotient of such short numbers is on a tie or far from one, so a small error is lost."""
    if a.dtype is bf16:
        # The scale keeps the reciprocal normal.
        scale = where(abs(b) < 2.0**-64, f32(2.0**8), where(abs(b) > 2.0**64, f32(2.0**-8), 1))
        return a * scale * (1 / (b * scale))
    # A subnormal f16 can be a tie, which takes a second term to hit. The first is cut short, so
    # that its products are exact, and both have one sign, so that infinities do not cancel.
    rough = 1 / f32(b)
    high = bitcast(bitcast(rough * (1 - 2.0**-20), u32) >> 11 << 11, f32)
    low = (1 - b * high) * rough
    return fma(a, high, a * where(isnan(low), high, low))


@pickles.reader("divmod")
@dataclass(frozen=True, init=False, repr=False)
class FastDivmod:
    """A divisor prepared on the host, so that dividing by it is a multiply and a shift.

    In a kernel, `divmod(n, fd)`, `n // fd` and `n % fd` are right for every `cb.index` that is
    not negative.
    """

    divisor: int
    _shift: np.uint32
    # The halves of ceil(2**(63 + shift) / divisor); not every device has 64-bit integers.
    _high: np.uint32
    _low: np.uint32

    def __init__(self, d: int) -> None:
        divisor = operator.index(d)
        if not 0 < divisor < 1 << 63:
            raise LaunchError(f"FastDivmod needs a positive divisor that fits i64, not {divisor}")
        shift = (divisor - 1).bit_length()
        high, low = divmod(-(-(1 << 63 + shift) // divisor), 1 << 32)
        vars(self).update(
            divisor=divisor, _shift=np.uint32(shift), _high=np.uint32(high), _low=np.uint32(low)
        )

    def __repr__(self) -> str:
        return f"FastDivmod({self.divisor!r})"

    def __reduce__(self) -> pickles.Reduced:
        return pickles.reduced("divmod", self.divisor)

    @func
    def __rfloordiv__(self, n: Dynamic) -> Dynamic:
        if not tracing():
            return n // self.divisor
        return fast_quotient(index(n), self._shift, self._high, self._low)

    @func
    def __rmod__(self, n: Dynamic) -> Dynamic:
        return divmod(n, self)[1]

    @func
    def __rdivmod__(self, n: Dynamic) -> tuple[Dynamic, Dynamic]:
        whole = n // self
        return whole, (index(n) - whole * index(self.divisor) if tracing() else n % self.divisor)

    __array_ufunc__ = None


@func
def fast_quotient(n: Dynamic, shift: Dynamic, high: Dynamic, low: Dynamic) -> Dynamic:
    # n has a bit to spare, so a multiplier of the same width is exact.
    if index_bits() == 64:
        return index(shift_right(mul_hi(u64(n) << 1, u64(high) << 32 | u64(low)), shift))
    whole = shift_right(mul_hi(u32(n) << 1, u32(high) + (low != 0)), shift)
    return index(where(u32(shift) < 32, whole, 0))
