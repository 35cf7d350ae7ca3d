"""The error function and its complement."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from cubelet.lang.operations import maths
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.std.floats import fma
from cubelet.std.maths.coefficients import ERF, ERF_LIMIT, ERFC, ERFC_LIMIT
from cubelet.std.maths.encoding import at_most, bits_of, flip_sign
from cubelet.std.maths.exponentials import expm1_near_zero, reduce_by_ln2, scale
from cubelet.std.maths.pairs import split, split_quotient, split_sum
from cubelet.std.maths.polynomials import polynomial

__all__ = ["erf", "erfc"]


def _like_ufunc(function: Callable[[float], float]) -> Callable[..., Dynamic]:
    """A function from `math`, on arrays, with the result type that NumPy's own would have."""

    def apply(x: Dynamic) -> Dynamic:
        wide = np.vectorize(function, [np.float64])(np.asarray(x, np.float64))
        return wide.astype(np.sqrt(np.empty(0, np.asarray(x).dtype)).dtype)

    return apply


@maths(_like_ufunc(math.erf))
def erf(x: Dynamic) -> Dynamic:
    """The error function."""
    # The fourth root of erfc is so smooth that one polynomial fits it everywhere. It is held as
    # v in erfc = (1 - v/n)^n, which keeps the precision of a small result. Squaring the base
    # halves n, and with n = 1, v is erf.
    a = at_most(abs(x), ERF_LIMIT[x.dtype])
    v = fma(a, polynomial(a, ERF), a)
    for n in (4, 2):
        v = fma(v * v, -0.5 / n, v)
    return flip_sign(v, bits_of(x))


@maths(_like_ufunc(math.erfc))
def erfc(x: Dynamic) -> Dynamic:
    """`1 - erf(x)`, accurate for large `x` too."""
    a = at_most(abs(x), ERFC_LIMIT[x.dtype])
    t_head, t_tail = split_quotient(2, *split_sum(2, a))
    large = 0.5 * t_head
    small = fma(t_head + t_tail, polynomial((t_head - 0.5) + t_tail, ERFC), 0.5 * t_tail)
    head, tail = split(a)
    count, rest = reduce_by_ln2(-head * head, -tail * (a + head))
    result = scale(large + fma(large + small, expm1_near_zero(rest), small), count)
    # While erf is small, taking it from 1 is the more accurate.
    return where(x < 0.375, 1 - erf(x), result)
