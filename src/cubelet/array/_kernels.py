"""What each element-wise function does to one element, where the language has no such function."""

from __future__ import annotations

from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.std import maths


@func
def floor_divide(a: Dynamic, b: Dynamic) -> Dynamic:
    """As in NumPy, an integer divided by 0 gives 0."""
    return a // b if a.dtype.is_float else where(b == 0, 0, a // where(b == 0, 1, b))


@func
def remainder(a: Dynamic, b: Dynamic) -> Dynamic:
    return a % b if a.dtype.is_float else a % where(b == 0, 1, b)


@func
def power(a: Dynamic, b: Dynamic) -> Dynamic:
    """A negative power of an integer is its true value, cut towards 0."""
    if a.dtype.is_float or not b.dtype.is_signed:
        return maths.power(a, b)
    return where((b >= 0) | (a == 1) | (a == -1), a ** where(b < 0, b & 1, b), 0)


@func
def power_of_number(a: Dynamic, b: Dynamic) -> Dynamic:
    """Every unit takes one branch, so a square costs a product and no other kernel."""
    if not a.dtype.is_float:
        return power(a, b)
    if b == 2:
        return a * a
    if b == 3:
        return a * a * a
    return maths.power(a, b)
