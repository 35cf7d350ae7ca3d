"""Powers and roots."""

from __future__ import annotations

import math

import numpy as np

from cubelet.lang.dtypes import f64
from cubelet.lang.operations import maths
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, fast_math
from cubelet.lang.values.arithmetic import maximum, minimum, where
from cubelet.lang.values.casts import bitcast
from cubelet.lang.values.runtime import OPERATORS
from cubelet.std.floats import copysign, floor, fma, isfinite, isinf, isnan, signbit, sqrt
from cubelet.std.maths.coefficients import CBRT
from cubelet.std.maths.encoding import (
    FORMATS,
    decompose,
    is_zero,
    ldexp,
    magnitude_bits,
    normalise,
    power_of_two,
    within,
)
from cubelet.std.maths.exponentials import count_of, exp2, exp2_near_zero, limit_power, scale
from cubelet.std.maths.integer_forms import on_integers
from cubelet.std.maths.logarithms import log2, split_log2
from cubelet.std.maths.pairs import head_of, split, split_root
from cubelet.std.maths.polynomials import polynomial

__all__ = ["cbrt", "hypot", "pow", "power", "rsqrt"]


def _integer_power(base: Dynamic, exponent: Dynamic) -> Dynamic:
    # As with Python's `**`, a negative literal exponent gives a float.
    negative = isinstance(exponent, int) and exponent < 0
    return NotImplemented if negative else OPERATORS["pow"](base, exponent)


@func
def _positive_power(a: Dynamic, y: Dynamic) -> Dynamic:
    """`a ** y`, for a finite positive `a` and a finite `y`."""
    if fast_math():
        return exp2(y * log2(a))
    log_head, log_tail = split_log2(a)
    y_head, y_tail = split(y)
    large, small = y_head * log_head, fma(y_tail, log_head, y * log_tail)
    limited = limit_power(large + small)
    count, whole = count_of(limited)
    rest = where(limited == large + small, (large - whole) + small, 0)
    return scale(exp2_near_zero(rest), count)


@on_integers(np.power, _integer_power)
@maths(np.power)
def power(x: Dynamic, y: Dynamic) -> Dynamic:
    """`x` to the power `y`. Integers give an integer."""
    a = bitcast(magnitude_bits(x), x.dtype)
    # An exponent this large is even, and takes any base but 1 out of range, as infinity does.
    exponent = within(y, -(2.0**80), 2.0**80)
    extreme = is_zero(x) | isinf(x)
    result = where(is_zero(x) == signbit(y), x.dtype(math.inf), 0)
    result = where(extreme, result, _positive_power(a, exponent))
    whole = (floor(exponent) == exponent) & (abs(exponent) >= 1)
    odd = whole & (floor(0.5 * exponent) != 0.5 * exponent)
    result = where(signbit(x) & odd, -result, result)
    undefined = isnan(x) | isnan(y) | signbit(x) & ~whole & ~extreme
    return where(is_zero(y) | (x == 1), 1, where(undefined, math.nan, result))


@maths(lambda x: 1 / np.sqrt(x))
def rsqrt(x: Dynamic) -> Dynamic:
    """`1 / sqrt(x)`."""
    if fast_math():
        return 1 / sqrt(x)
    normal, subnormal = normalise(x)
    rough = 1 / sqrt(normal)
    # A GPU's root and quotient can be over 4 ulp out together, which a Newton step repairs.
    refined = fma(0.5 * rough, fma(-(normal * rough), rough, 1), rough)
    result = where(subnormal, refined * 2.0 ** (FORMATS[x.dtype].bias // 2), refined)
    return where(is_zero(x), copysign(math.inf, x), where(x == math.inf, 0, result))


@func
def _refine_cbrt(x: Dynamic, estimate: Dynamic) -> Dynamic:
    """`estimate * (1 + d)**(1/3)` by the binomial series. The estimate's cube must be exact."""
    cube = estimate * estimate * estimate
    d = (x - cube) / cube
    return fma(estimate * d, fma(fma(fma(d, -10 / 243, 5 / 81), d, -1 / 9), d, 1 / 3), estimate)


@maths(np.cbrt)
def cbrt(x: Dynamic) -> Dynamic:
    """The real cube root."""
    mantissa, exponent = decompose(x)
    # Floor division by 3, for any exponent of either type.
    third = ((exponent + 3 * 1024) * 21846 >> 16) - 1024
    reduced = mantissa * power_of_two(exponent - 3 * third, x.dtype)
    root = _refine_cbrt(reduced, head_of(polynomial(reduced, CBRT), 3))
    if x.dtype is f64:
        root = _refine_cbrt(reduced, head_of(root, 3))
    return where(isfinite(x) & ~is_zero(x), copysign(root * power_of_two(third, x.dtype), x), x)


@maths(np.hypot)
def hypot(x: Dynamic, y: Dynamic) -> Dynamic:
    """`sqrt(x*x + y*y)`, without overflow or underflow on the way."""
    if fast_math():
        return sqrt(fma(x, x, y * y))
    larger = bitcast(maximum(magnitude_bits(x), magnitude_bits(y)), x.dtype)
    long, exponent = decompose(larger)
    short, lower = decompose(bitcast(minimum(magnitude_bits(x), magnitude_bits(y)), x.dtype))
    short *= power_of_two(maximum(lower - exponent, -40), x.dtype)
    head, tail = split_root(fma(long, long, short * short))
    result = where(isnan(larger), larger, ldexp(head + tail, exponent))
    return where(isinf(x) | isinf(y), math.inf, result)


# NumPy's other name.
pow = power
