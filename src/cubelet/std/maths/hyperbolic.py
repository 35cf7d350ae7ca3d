"""The hyperbolic functions, from exponentials, and their inverses, from `log1p`."""

from __future__ import annotations

import math

import numpy as np

from cubelet.lang.operations import maths
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.std.floats import fma, sqrt
from cubelet.std.maths.coefficients import SINH, TANH
from cubelet.std.maths.encoding import FORMATS, at_most, bits_of, flip_sign
from cubelet.std.maths.exponentials import exp_near_zero, reduce_by_ln2, rough_exp2, scale
from cubelet.std.maths.logarithms import log1p
from cubelet.std.maths.pairs import split_root
from cubelet.std.maths.polynomials import odd_series

__all__ = ["acosh", "arccosh", "arcsinh", "arctanh", "asinh", "atanh", "cosh", "sinh", "tanh"]

# Past this, neither 1 nor a reciprocal adds anything to a number. Its square still fits f32.
_HUGE = 2.0**60


@func
def _half_exponentials(a: Dynamic) -> tuple[Dynamic, Dynamic]:
    """`exp(a) / 2`, which is finite for longer than `exp(a)`, and `exp(-a) / 2`."""
    count, rest = reduce_by_ln2(at_most(a, FORMATS[a.dtype].bias))
    rising = scale(exp_near_zero(rest), count - 1)
    return rising, 0.25 / at_most(rising, _HUGE)


@maths(np.sinh)
def sinh(x: Dynamic) -> Dynamic:
    """The hyperbolic sine."""
    a = abs(x)
    rising, falling = _half_exponentials(a)
    return flip_sign(where(a < 1, odd_series(a, SINH), rising - falling), bits_of(x))


@maths(np.cosh)
def cosh(x: Dynamic) -> Dynamic:
    """The hyperbolic cosine."""
    rising, falling = _half_exponentials(abs(x))
    return rising + falling


@maths(np.tanh)
def tanh(x: Dynamic) -> Dynamic:
    """The hyperbolic tangent."""
    a = at_most(abs(x), 20)
    # 1 - 2 / (exp(2a) + 1) shrinks the errors of the exponential and the division.
    far = 1 - 1 / fma(*rough_exp2(a * (2 / math.log(2)), -1), 0.5)
    return flip_sign(where(a < 0.625, odd_series(a, TANH), far), bits_of(x))


@func
def _log1p_or_doubled(a: Dynamic, argument: Dynamic) -> Dynamic:
    """`log1p(argument)`, or `log(2a)` where `a` is too large for the argument to be computed."""
    return log1p(where(a > _HUGE, a, argument)) + where(a > _HUGE, math.log(2), 0)


@maths(np.arcsinh)
def asinh(x: Dynamic) -> Dynamic:
    """The inverse hyperbolic sine."""
    a = abs(x)
    return flip_sign(_log1p_or_doubled(a, a + a * a / (1 + sqrt(fma(a, a, 1)))), bits_of(x))


@maths(np.arccosh)
def acosh(x: Dynamic) -> Dynamic:
    """The inverse hyperbolic cosine."""
    excess = x - 1
    head, tail = split_root(fma(excess, excess, 2 * excess))
    return where(x < 1, math.nan, _log1p_or_doubled(x, head + (tail + excess)))


@maths(np.arctanh)
def atanh(x: Dynamic) -> Dynamic:
    """The inverse hyperbolic tangent."""
    a = abs(x)
    result = 0.5 * log1p(2 * fma(a, a / (1 - a), a))
    return flip_sign(where(a < 1, result, where(a == 1, math.inf, math.nan)), bits_of(x))


# NumPy's other names.
arccosh = acosh
arcsinh = asinh
arctanh = atanh
