"""Logarithms, from writing the argument as `2**exponent * (1 + f)` with `1 + f` in [√½, √2)."""

from __future__ import annotations

import math

import numpy as np

from cubelet.lang.dtypes import f32, i32
from cubelet.lang.operations import maths
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, fast_math
from cubelet.lang.values.arithmetic import minimum, where
from cubelet.lang.values.casts import bitcast
from cubelet.std.floats import copysign, fma
from cubelet.std.maths.coefficients import (
    LOG1P,
    LOG2_E,
    LOG10_2,
    LOG10_E,
    LOG_RATIO,
    PRECISE_LOG_RATIO,
    TWO_THIRDS_LOG2_E,
)
from cubelet.std.maths.encoding import FORMATS, bits_of, is_zero, normalise, power_of_two
from cubelet.std.maths.exponentials import closest_exp, exp
from cubelet.std.maths.pairs import head_of, split, split_quotient, split_sum
from cubelet.std.maths.polynomials import ByType, polynomial

__all__ = ["log", "log1p", "log2", "log10", "logaddexp"]


@func
def _nearest_exponent(x: Dynamic) -> tuple[Dynamic, Dynamic]:
    """The exponent that takes a normal `x` to [√½, √2): as i32, and in its place in the bits."""
    form = FORMATS[x.dtype]
    offset = bits_of(x) - bits_of(x.dtype(math.sqrt(0.5)))
    below = form.width - 32
    top = i32(bitcast(offset, form.unsigned) >> below)
    return top >> form.fraction_bits - below, offset & -(1 << form.fraction_bits)


@func
def _reduce(x: Dynamic) -> tuple[Dynamic, Dynamic]:
    """The exponent, as a float, and f."""
    normal, subnormal = (x, False) if fast_math() else normalise(x)
    exponent, field = _nearest_exponent(normal)
    exponent = where(subnormal, exponent - (FORMATS[x.dtype].bias - 1), exponent)
    return x.dtype(exponent), bitcast(bits_of(normal) - field, x.dtype) - 1


@func
def _curvature(f: Dynamic) -> tuple[Dynamic, Dynamic]:
    """Two factors of `log1p(f) - f`."""
    if f.dtype is f32:
        return f * f, polynomial(f, LOG1P)
    # One division saves f64 a dozen terms: log1p(f) = 2 atanh(s), and 2s = f - sf.
    s = f / (2 + f)
    return s, fma(s * s, polynomial(s * s, LOG_RATIO), -f)


@func
def _natural(exponent: Dynamic, f: Dynamic) -> Dynamic:
    return fma(exponent, math.log(2), fma(*_curvature(f), f))


@func
def _in_domain(x: Dynamic, result: Dynamic) -> Dynamic:
    """`result` where `x` is positive and finite, and the logarithm's special values elsewhere."""
    result = where(bits_of(x) > 0, where(x < math.inf, result, x), math.nan)
    return where(is_zero(x), -math.inf, result)


@func
def _in_base(x: Dynamic, log_of_two: tuple[float, ...], log_of_e: ByType) -> Dynamic:
    """The leading terms are exact, so that the logarithm of a power of the base is whole."""
    exponent, f = _reduce(x)
    high, low = log_of_e[x.dtype]
    if fast_math():
        return _in_domain(x, _natural(exponent, f) * (high + low))
    head, tail = split(f)
    small = fma(fma(*_curvature(f), tail), high + low, head * low)
    if log_of_two[1]:
        small = fma(exponent, log_of_two[1], small)
    first, second = exponent * log_of_two[0], head * high
    total = first + second
    return _in_domain(x, total + (((first - total) + second) + small))


@func
def split_log2(x: Dynamic) -> tuple[Dynamic, Dynamic]:
    """`log2(x)` as a head and a tail, with enough extra bits to be multiplied into an exponent."""
    exponent, f = _reduce(x)
    s_head, s_tail = split_quotient(f, *split_sum(2, f))
    s = s_head + s_tail
    # log1p(f) = 2/3 (3s + s³ + s⁵ P(s²)), in which the first two terms have exact products.
    square_head, square_tail = split(s_head * s_head)
    linear, cubic, square = 3 * s_head, square_head * s_head, s * s
    small = fma(3 * s_tail, fma(s, s_head, 1), square_tail * s_head)
    small = fma(square * square * s, polynomial(square, PRECISE_LOG_RATIO), small)
    head = head_of(linear + cubic + small)
    tail = ((linear - head) + cubic) + small
    high, low = TWO_THIRDS_LOG2_E[x.dtype]
    large, small = head * high, fma(tail, high + low, head * low)
    head = head_of(exponent + large + small)
    return head, ((exponent - head) + large) + small


@maths(np.log)
def log(x: Dynamic) -> Dynamic:
    """The natural logarithm."""
    return _in_domain(x, _natural(*_reduce(x)))


@maths(np.log2)
def log2(x: Dynamic) -> Dynamic:
    """The logarithm to base 2."""
    return _in_base(x, (1.0, 0.0), LOG2_E)


@maths(np.log10)
def log10(x: Dynamic) -> Dynamic:
    """The logarithm to base 10."""
    return _in_base(x, LOG10_2[x.dtype], LOG10_E)


@maths(np.log1p)
def log1p(x: Dynamic) -> Dynamic:
    """`log(1 + x)`, accurate near 0 too."""
    exponent, field = _nearest_exponent(1 + x)
    # Scaling 1 and x apart keeps the bits of x that their sum lost.
    scaled_one = power_of_two(-minimum(exponent, 64), x.dtype)
    f = bitcast(bits_of(x) - field, x.dtype) + (scaled_one - 1)
    return _in_domain(1 + x, copysign(_natural(x.dtype(exponent), f), x))


@maths(np.logaddexp)
def logaddexp(x: Dynamic, y: Dynamic) -> Dynamic:
    """`log(exp(x) + exp(y))`, without overflow.

    This is the larger argument plus a positive term. As in NumPy, where those two cancel, the
    error is a few ulp of them and not of the result.
    """
    large, small = where(x < y, y, x), where(x < y, x, y)
    gap = small - large
    # The exponential magnifies the rounding of the gap, so that is recovered and put back.
    from_small = gap + large
    lost = (small - from_small) - (large + (gap - from_small))
    ratio = exp(gap) if fast_math() else closest_exp(gap)
    ratio = where(abs(lost) < 1, fma(ratio, lost, ratio), ratio)
    return large + where(x == y, math.log(2), log1p(ratio))
