"""Sine, cosine and tangent, from an angle's number of quarter turns and what is left over.

Near a multiple of π/2 the leftover has lost all the leading bits of the angle, so π is needed to
far more than working precision: as four floats for ordinary angles, and as a table beyond them.
"""

from __future__ import annotations

import math

import numpy as np

from cubelet.lang.dtypes import i32
from cubelet.lang.operations import maths
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, fast_math
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.casts import bitcast
from cubelet.std.bits import leading_zeros, mul_hi
from cubelet.std.floats import fma
from cubelet.std.maths.coefficients import (
    COS,
    QUARTER_PI_WORD,
    QUARTER_TURN,
    SIN,
    TAN,
    TURN_BITS,
    TWO_OVER_PI_WORDS,
)
from cubelet.std.maths.encoding import (
    FORMATS,
    bits_of,
    flip_sign,
    magnitude_bits,
    normalise,
    power_of_two,
    rounding_shift,
)
from cubelet.std.maths.pairs import split_quotient, split_sum
from cubelet.std.maths.polynomials import odd_series, polynomial
from cubelet.std.primitives import shift_left, shift_right

__all__ = ["cos", "degrees", "radians", "sin", "tan"]

# The word before the point comes first, for angles whose lowest bit is worth less than 1.
_TWO_OVER_PI = {
    dtype: np.array([0, *words], FORMATS[dtype].unsigned.dtype)
    for dtype, words in TWO_OVER_PI_WORDS.items()
}


@func
def _funnel(high: Dynamic, low: Dynamic, count: Dynamic) -> Dynamic:
    """The upper word of a two-word number, after a left shift by less than a word."""
    return shift_left(high, count) | shift_right(low >> 1, ~count)


@func
def _reduce_huge(a: Dynamic) -> tuple[Dynamic, Dynamic, Dynamic]:
    """Payne and Hanek's reduction: multiply by only those bits of 2/π that matter, as integers."""
    form = FORMATS[a.dtype]
    word, width, fraction_bits = form.unsigned, form.width, form.fraction_bits
    bits = bitcast(a, word)
    mantissa = bits & (1 << fraction_bits) - 1 | 1 << fraction_bits
    # Earlier bits add only whole turns, and later ones too little to see.
    start = i32(bits >> fraction_bits) + (width - 2 - form.bias - fraction_bits)
    words = [_TWO_OVER_PI[a.dtype][(start >> width.bit_length() - 1) + k] for k in range(4)]
    first, second, third = [_funnel(words[k], words[k + 1], start) for k in range(3)]
    low = mantissa * second + mul_hi(mantissa, third)
    high = mantissa * first + mul_hi(mantissa, second) + word(low < mantissa * second)

    # The top two bits count quarter turns. Past half of one, go back from the next.
    quarters = high + (1 << width - 3) >> width - 2
    high, low = _funnel(high, low, word(2)), low << 2
    backwards = bitcast(high, form.signed)
    invert = word(backwards >> width - 1)
    high, low = high ^ invert, low ^ invert

    # No float comes so near a multiple of π/2 that the upper word is zero.
    zeros = leading_zeros(high)
    angle = mul_hi(_funnel(high, low, zeros), QUARTER_PI_WORD[a.dtype])
    spare = width - fraction_bits - 1
    unit = flip_sign(power_of_two(1 - width - zeros, a.dtype), backwards)
    large = a.dtype(form.signed(angle >> spare)) * (unit * 2.0**spare)
    small = a.dtype(i32(angle) & (1 << spare) - 1) * unit
    rest = where(a < math.inf, large + small, math.nan)
    return form.signed(quarters), rest, (large - rest) + small


@func
def _reduce(a: Dynamic) -> tuple[Dynamic, Dynamic, Dynamic]:
    """For `a >= 0`: its quarter turns modulo 4, the angle left over, and that angle's error."""
    shifted = fma(a, 2 / math.pi, rounding_shift(a.dtype))
    quarters, whole = bits_of(shifted), shifted - rounding_shift(a.dtype)
    # The pieces are so short that their products are exact, and so are the first two differences.
    pieces = QUARTER_TURN[a.dtype]
    rest, error = fma(whole, -pieces[1], fma(whole, -pieces[0], a)), -0.0
    for piece in pieces[2:]:
        before, rest = rest, fma(whole, -piece, rest)
        error += fma(whole, -piece, before - rest)
    if not fast_math() and a > 1.57 * 2 ** TURN_BITS[a.dtype]:
        quarters, rest, error = _reduce_huge(a)
    return quarters, rest, error


@func
def _sine(quarters: Dynamic, rest: Dynamic) -> tuple[Dynamic, Dynamic]:
    """The sine of so many quarter turns and a small angle, and bits for `flip_sign` to apply."""
    cosine = fma(rest * rest, polynomial(rest * rest, COS), 1)
    value = where(quarters & 1 == 0, odd_series(rest, SIN), cosine)
    return value, quarters << FORMATS[rest.dtype].width - 2


@maths(np.sin)
def sin(x: Dynamic) -> Dynamic:
    """The sine of an angle in radians."""
    quarters, rest, _ = _reduce(abs(x))
    value, sign = _sine(quarters, rest)
    return flip_sign(value, sign ^ bits_of(x))


@maths(np.cos)
def cos(x: Dynamic) -> Dynamic:
    """The cosine of an angle in radians."""
    quarters, rest, _ = _reduce(abs(x))
    return flip_sign(*_sine(quarters + 1, rest))


@maths(np.tan)
def tan(x: Dynamic) -> Dynamic:
    """The tangent of an angle in radians."""
    quarters, rest, error = _reduce(abs(x))
    square = rest * rest
    small = fma(rest * square, polynomial(square, TAN), fma(error, square, error))
    head, tail = split_quotient(-1, *split_sum(rest, small))
    return flip_sign(where(quarters & 1 == 0, rest + small, head + tail), bits_of(x))


@maths(np.degrees)
def degrees(x: Dynamic) -> Dynamic:
    """An angle in radians, in degrees."""
    # The smallest normal results come from subnormal angles, which a GPU would read as 0.
    normal, subnormal = normalise(bitcast(magnitude_bits(x), x.dtype))
    unit = where(subnormal, x.dtype(2.0 ** (1 - FORMATS[x.dtype].bias)), 1)
    return flip_sign(normal * (unit * (180 / math.pi)), bits_of(x))


@maths(np.radians)
def radians(x: Dynamic) -> Dynamic:
    """An angle in degrees, in radians."""
    return x * (math.pi / 180)
