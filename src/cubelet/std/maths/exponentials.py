"""Exponentials, as a power of two times a polynomial in what is left of the argument.

The power travels as a `count`: the float that rounding it produced, whose low bits hold it with
twice the exponent's bias added. Shifts then turn it into factors, with no conversion to integer.
"""

from __future__ import annotations

import math

import numpy as np

from cubelet.lang.dtypes import DType
from cubelet.lang.operations import maths
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, fast_math
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.casts import bitcast
from cubelet.std.floats import fma
from cubelet.std.maths.coefficients import EXP, EXP2, EXPM1, LN2, ROUGH_EXP2
from cubelet.std.maths.encoding import FORMATS, rounding_shift, within
from cubelet.std.maths.polynomials import polynomial

__all__ = ["exp", "exp2", "expm1"]

_LOG2_E = 1 / math.log(2)


@func
def _zero_count(dtype: DType) -> float:
    return rounding_shift(dtype) + 2 * FORMATS[dtype].bias


@func
def _as_exponent(bits: Dynamic, dtype: DType) -> Dynamic:
    return bitcast(bits << FORMATS[dtype].fraction_bits, dtype)


@func
def limit_power(x: Dynamic, unit: float = 1.0) -> Dynamic:
    """Keep `x / unit` to the powers of two that `scale` takes.

    The limits are well past overflow and underflow: an infinite argument then rounds straight to
    0, where a result near the subnormals would stall some processors.
    """
    limit = 1.9 * FORMATS[x.dtype].bias * unit
    return within(x, -limit, limit)


@func
def count_of(x: Dynamic) -> tuple[Dynamic, Dynamic]:
    """The integer nearest `x`, as a count and as a plain float."""
    count = x + _zero_count(x.dtype)
    return count, count - _zero_count(x.dtype)


@func
def scale(x: Dynamic, count: Dynamic) -> Dynamic:
    """`x` times two to the count. Two factors reach both the subnormals and the largest floats."""
    bits = bitcast(count, FORMATS[x.dtype].unsigned)
    half = bits >> 1
    return x * _as_exponent(half, x.dtype) * _as_exponent(bits - half, x.dtype)


@func
def reduce_by_ln2(x: Dynamic, tail: Dynamic = None) -> tuple[Dynamic, Dynamic]:
    """The count n and the small r for which `x + tail = n ln 2 + r`."""
    count = fma(x if tail is None else x + tail, _LOG2_E, _zero_count(x.dtype))
    whole = count - _zero_count(x.dtype)
    high, low = LN2[x.dtype]
    exact = fma(whole, -high, x)
    return count, fma(whole, -low, exact) if tail is None else exact + fma(whole, -low, tail)


@func
def exp_near_zero(x: Dynamic) -> Dynamic:
    return fma(fma(polynomial(x, EXP), x, 1), x, 1)


@func
def expm1_near_zero(x: Dynamic) -> Dynamic:
    return fma(x * x, polynomial(x, EXPM1), x)


@func
def exp2_near_zero(x: Dynamic) -> Dynamic:
    return fma(polynomial(x, EXP2), x, 1)


@func
def rough_exp2(x: Dynamic, offset: int = 0) -> tuple[Dynamic, Dynamic]:
    """Two factors of `2**(x + offset)`, within 3 ulp. Just past the normal range, 0 or infinity."""
    form = FORMATS[x.dtype]
    shift = rounding_shift(x.dtype) + form.bias + offset
    biased = x + shift
    rest = x - (biased - shift)
    power = _as_exponent(bitcast(biased, form.unsigned), x.dtype)
    return fma(polynomial(rest, ROUGH_EXP2), rest, 1), power


@maths(np.exp2)
def exp2(x: Dynamic) -> Dynamic:
    """2 to the power `x`."""
    if fast_math():
        bias = FORMATS[x.dtype].bias
        mantissa, power = rough_exp2(within(x, -bias, bias + 1))
        return mantissa * power
    x = limit_power(x)
    count, whole = count_of(x)
    return scale(exp2_near_zero(x - whole), count)


@func
def closest_exp(x: Dynamic) -> Dynamic:
    """Within 1 ulp on every device, where `exp` may be a target's own, with twice the error."""
    count, rest = reduce_by_ln2(limit_power(x, math.log(2)))
    return scale(exp_near_zero(rest), count)


@maths(np.exp)
def exp(x: Dynamic) -> Dynamic:
    """e to the power `x`."""
    return exp2(x * _LOG2_E) if fast_math() else closest_exp(x)


@maths(np.exp)
def quick_exp(x: Dynamic) -> Dynamic:
    """`exp`, but a target's own may flush subnormals, and be off as if `x` were rounded again."""
    return exp(x)


@maths(np.expm1)
def expm1(x: Dynamic) -> Dynamic:
    """`exp(x) - 1`, accurate near 0 too."""
    form = FORMATS[x.dtype]
    count, rest = reduce_by_ln2(within(x, -form.fraction_bits, (form.bias + 1.25) * math.log(2)))
    # The whole power would overflow before the result does.
    half_power = _as_exponent(bitcast(count, form.unsigned) - (form.bias + 1), x.dtype)
    result = 2 * fma(half_power, expm1_near_zero(rest), half_power - 0.5)
    return where(abs(x) < 2.0 ** -(form.fraction_bits + 2), x, result)
