"""Exact remainders and whole quotients of floats, by long division of their mantissas."""

from __future__ import annotations

import math

import numpy as np

from cubelet.lang.dtypes import i32
from cubelet.lang.operations import maths
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import minimum, where
from cubelet.lang.values.casts import bitcast
from cubelet.lang.values.runtime import OPERATORS
from cubelet.std.floats import copysign, isfinite, isnan, signbit
from cubelet.std.maths.encoding import (
    FORMATS,
    bits_of,
    decompose,
    flip_sign,
    is_zero,
    ldexp,
    magnitude_bits,
    power_of_two,
)
from cubelet.std.maths.integer_forms import on_integers
from cubelet.std.maths.pairs import split, split_quotient
from cubelet.std.primitives import shift_left, shift_right, truncate

__all__ = ["floor_divide", "fmod", "mod", "remainder"]


@func
def _as_integer(x: Dynamic) -> Dynamic:
    """A normal float's mantissa, its leading one included."""
    one = 1 << FORMATS[x.dtype].fraction_bits
    return bits_of(x) & one - 1 | one


@func
def _exact_ldexp(x: Dynamic, exponent: Dynamic) -> Dynamic:
    """`x * 2**exponent`, known to be exact. Made of bits, so that no GPU flushes it."""
    form = FORMATS[x.dtype]
    biased = i32(bits_of(x) >> form.fraction_bits) + exponent
    normal = bits_of(x) + (form.signed(exponent) << form.fraction_bits)
    bits = where(biased > 0, normal, shift_right(_as_integer(x), 1 - biased))
    return where(x == 0, 0, bitcast(bits, x.dtype))


@func
def _divide(x: Dynamic, y: Dynamic) -> tuple[Dynamic, Dynamic]:
    """The low bits of the whole quotient of the magnitudes, and `fmod(x, y)`."""
    form = FORMATS[x.dtype]
    (dividend, upper), (divisor, lower) = decompose(x), decompose(y)
    defined = isfinite(x) & ~isnan(y) & ~is_zero(y)
    smaller = magnitude_bits(x) < magnitude_bits(y)
    reciprocal = 2.0**-form.fraction_bits / divisor
    quotient, rest, divisor = form.signed(0), _as_integer(dividend), _as_integer(divisor)
    left = where(defined & ~smaller, upper - lower, 0)
    while True:
        # So few bits at a time that the estimated digit is at most 1 out. The products wrap, but
        # their difference is small, and so right.
        step = minimum(left, form.fraction_bits - 4)
        digit = truncate(x.dtype(rest) * power_of_two(step, x.dtype) * reciprocal, form.signed)
        rest = shift_left(rest, step) - digit * divisor
        quotient = shift_left(quotient, step) + digit + (rest >= divisor) - (rest < 0)
        rest = where(rest < 0, rest + divisor, where(rest >= divisor, rest - divisor, rest))
        left -= step
        if left == 0:
            break
    result = copysign(_exact_ldexp(x.dtype(rest), lower - form.fraction_bits), x)
    return where(smaller, 0, quotient), where(defined, where(smaller, x, result), math.nan)


def _integer_fmod(x: Dynamic, y: Dynamic) -> Dynamic:
    floored = x % y
    return where((floored != 0) & ((x < 0) != (y < 0)), floored - y, floored)


@on_integers(np.fmod, _integer_fmod)
@maths(np.fmod)
def fmod(x: Dynamic, y: Dynamic) -> Dynamic:
    """What is left of `x` after dividing by `y`, with the sign of `x`."""
    return _divide(x, y)[1]


@on_integers(np.remainder, OPERATORS["mod"])
@maths(np.remainder)
def remainder(x: Dynamic, y: Dynamic) -> Dynamic:
    """`x % y`, which has the sign of `y`."""
    rest = _divide(x, y)[1]
    return copysign(where((signbit(x) != signbit(y)) & ~is_zero(rest), rest + y, rest), y)


@on_integers(np.floor_divide, OPERATORS["floordiv"])
@maths(np.floor_divide)
def floor_divide(x: Dynamic, y: Dynamic) -> Dynamic:
    """`x // y`: the floor of the exact quotient, in the operands' type."""
    quotient, rest = _divide(x, y)
    quotient += (signbit(x) != signbit(y)) & ~is_zero(rest)
    (dividend, upper), (divisor, lower) = decompose(x), decompose(y)
    # A quotient too large for the integer has no fraction to drop.
    head, tail = split_quotient(dividend, *split(divisor))
    fits = upper - lower < FORMATS[x.dtype].width - 2
    result = where(fits, x.dtype(quotient), ldexp(head + tail, upper - lower))
    infinite = is_zero(y) & ~is_zero(x) & ~isnan(x)
    result = where(isnan(rest), where(infinite, x.dtype(math.inf), math.nan), result)
    return flip_sign(result, bits_of(x) ^ bits_of(y))


# NumPy's other name.
mod = remainder
