"""The inverse trigonometric functions: an odd series, and a reflection to bring it into range."""

from __future__ import annotations

import math

import numpy as np

from cubelet.lang.operations import maths
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum, minimum, where
from cubelet.lang.values.casts import bitcast
from cubelet.std.floats import fma, isinf, isnan, signbit
from cubelet.std.maths.coefficients import ASIN, ATAN, HALF_PI
from cubelet.std.maths.encoding import (
    at_most,
    bits_of,
    decompose,
    flip_sign,
    is_zero,
    ldexp,
    magnitude_bits,
)
from cubelet.std.maths.pairs import split, split_quotient, split_root
from cubelet.std.maths.polynomials import polynomial

__all__ = ["acos", "arccos", "arcsin", "arctan", "arctan2", "asin", "atan", "atan2"]


@func
def _turned(quarters: Dynamic, factor: Dynamic, large: Dynamic, small: Dynamic) -> Dynamic:
    """`quarters * π/2 + factor * (large + small)`, for whole numbers from -2 to 2."""
    high, low = HALF_PI[large.dtype]
    return fma(quarters, high, factor * large) + fma(quarters, low, factor * small)


@func
def _arcsine(a: Dynamic) -> tuple[Dynamic, Dynamic, Dynamic]:
    """Whether `a` is over ½, and the two parts of `asin(a)`, or if it is, of `acos(a) / 2`."""
    far = a > 0.5
    square = where(far, fma(a, -0.5, 0.5), a * a)
    head, tail = split_root(square)
    head, tail = where(far, head, a), where(far, tail, 0)
    return far, head, fma((head + tail) * square, polynomial(square, ASIN), tail)


@maths(np.arcsin)
def asin(x: Dynamic) -> Dynamic:
    """The inverse sine, in [-π/2, π/2]."""
    far, large, small = _arcsine(abs(x))
    return flip_sign(where(far, _turned(1, -2, large, small), large + small), bits_of(x))


@maths(np.arccos)
def acos(x: Dynamic) -> Dynamic:
    """The inverse cosine, in [0, π]."""
    far, large, small = _arcsine(abs(x))
    quarters = where(far, where(x < 0, x.dtype(2), 0), 1)
    return _turned(quarters, flip_sign(where(far, x.dtype(2), -1), bits_of(x)), large, small)


@func
def _arctangent(ratio: Dynamic, quarters: Dynamic, backwards: Dynamic) -> Dynamic:
    """So many quarter turns, plus or minus the inverse tangent of a ratio in [0, 1]."""
    square = ratio * ratio
    factor = where(backwards, ratio.dtype(-1), 1)
    return _turned(quarters, factor, ratio, ratio * square * polynomial(square, ATAN))


@maths(np.arctan)
def atan(x: Dynamic) -> Dynamic:
    """The inverse tangent, in [-π/2, π/2]."""
    a = abs(x)
    steep = a > 1
    # A GPU's division is not defined for the very largest divisors.
    ratio = where(steep, 1 / at_most(a, 2.0**100), a)
    return flip_sign(_arctangent(ratio, x.dtype(steep), steep), bits_of(x))


@maths(np.arctan2)
def atan2(y: Dynamic, x: Dynamic) -> Dynamic:
    """The angle of the point (x, y), in [-π, π]."""
    steep = magnitude_bits(y) > magnitude_bits(x)
    smaller = bitcast(minimum(magnitude_bits(x), magnitude_bits(y)), x.dtype)
    larger = bitcast(maximum(magnitude_bits(x), magnitude_bits(y)), x.dtype)
    dividend, lower = decompose(smaller)
    divisor, upper = decompose(larger)
    head, tail = split_quotient(dividend, *split(divisor))
    ratio = where(is_zero(smaller) | isinf(larger), 0, ldexp(head + tail, lower - upper))
    ratio = where(isnan(larger), math.nan, where(isinf(smaller), 1, ratio))
    quarters = where(steep, 1, where(signbit(x), x.dtype(2), 0))
    return flip_sign(_arctangent(ratio, quarters, steep != signbit(x)), bits_of(y))


# NumPy's other names.
arccos = acos
arcsin = asin
arctan = atan
arctan2 = atan2
