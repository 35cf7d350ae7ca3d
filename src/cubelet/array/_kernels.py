"""What each element-wise function does to one element, where the language has no such function."""

from __future__ import annotations

import math

from cubelet.lang import dtypes
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.casts import bitcast
from cubelet.std import floats, maths
from cubelet.std.maths.exponentials import quick_exp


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


@func
def exp(v: Dynamic) -> Dynamic:
    """The quick one's error is under a hundredth of a 16-bit float's last place."""
    return quick_exp(v) if v.dtype.itemsize == 2 else maths.exp(v)


@func
def reciprocal(v: Dynamic) -> Dynamic:
    return 1 / v


@func
def nextafter(v: Dynamic, goal: Dynamic) -> Dynamic:
    """Floats of one sign are in the order of their bits."""
    word = {2: dtypes.u16, 4: dtypes.u32, 8: dtypes.u64}[v.dtype.itemsize]
    bits, sign = bitcast(v, word), word(1 << 8 * word.itemsize - 1)
    moved = where((v < goal) == (v > 0), word(bits + 1), word(bits - 1))
    found = bitcast(where(v == 0, word(bitcast(goal, word) & sign | 1), moved), v.dtype)
    found = where(v == goal, goal, found)
    return where(floats.isnan(v) | floats.isnan(goal), v.dtype(math.nan), found)


@func
def same(v: Dynamic) -> Dynamic:
    return v


@func
def pairs_equal(x: Dynamic, y: Dynamic, u: Dynamic, v: Dynamic) -> Dynamic:
    return (x == u) & (y == v)


@func
def pairs_differ(x: Dynamic, y: Dynamic, u: Dynamic, v: Dynamic) -> Dynamic:
    return (x != u) | (y != v)


@func
def both_finite(x: Dynamic, y: Dynamic) -> Dynamic:
    return floats.isfinite(x) & floats.isfinite(y)


@func
def either_infinite(x: Dynamic, y: Dynamic) -> Dynamic:
    return floats.isinf(x) | floats.isinf(y)


@func
def either_nan(x: Dynamic, y: Dynamic) -> Dynamic:
    return floats.isnan(x) | floats.isnan(y)
