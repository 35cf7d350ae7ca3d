"""Functions of one complex number `x + yi`, which return its parts, with C's special values.

Each works out every case and selects one, so that a plane never diverges. The inverse functions
are built from two square roots, as Kahan describes in "Branch Cuts for Complex Elementary
Functions", which keeps the sign of a zero on a cut.
"""

from __future__ import annotations

import math
from typing import TypeAlias

from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum, minimum, where
from cubelet.std import maths
from cubelet.std.floats import copysign, isfinite, isinf, isnan, unfused
from cubelet.std.floats import sqrt as root

Pair: TypeAlias = tuple[Dynamic, Dynamic]

# Past this, 1 is nothing beside a number's square, and exp(-x) nothing beside exp(x).
_LARGE, _FAR = 2.0**30, 20.0
_LN2 = math.log(2)


@func
def _either(condition: Dynamic, a: Pair, b: Pair) -> Pair:
    return where(condition, a[0], b[0]), where(condition, a[1], b[1])


@func
def multiply(x: Dynamic, y: Dynamic, u: Dynamic, v: Dynamic) -> Pair:
    """Each product is rounded, so that a number times its conjugate is real."""
    return unfused(x * u) - unfused(y * v), unfused(x * v) + unfused(y * u)


@func
def divide(x: Dynamic, y: Dynamic, u: Dynamic, v: Dynamic) -> Pair:
    """Smith's way, which squares nothing and so does not overflow early."""
    wide = abs(u) >= abs(v)
    big, small = where(wide, u, v), where(wide, v, u)
    ratio = small / big
    scale = big + small * ratio
    real, imag = _either(wide, (x + y * ratio, y - x * ratio), (x * ratio + y, y * ratio - x))
    return _either((u == 0) & (v == 0), (x / abs(u), y / abs(u)), (real / scale, imag / scale))


@func
def sign(x: Dynamic, y: Dynamic) -> Pair:
    big = maximum(abs(x), abs(y))
    u, v = x / big, y / big
    length = root(u * u + v * v)
    return _either(big == 0, (0.0, 0.0), (u / length, v / length))


@func
def sqrt(x: Dynamic, y: Dynamic) -> Pair:
    big = maximum(abs(x), abs(y))
    down, up = big > _LARGE, big < 1 / _LARGE
    scale = where(down, 0.25, where(up, 2.0**48, 1.0))
    larger = root(0.5 * (abs(x * scale) + maths.hypot(x * scale, y * scale)))
    larger *= where(down, 2.0, where(up, 2.0**-24, 1.0))
    smaller = where(big == 0, 0.0, abs(y) / (2 * larger))
    real, imag = _either(x >= 0, (larger, smaller), (smaller, larger))
    return _either(isinf(y), (math.inf, y), (real, copysign(imag, y)))


@func
def _grown(x: Dynamic, factor: Dynamic) -> Dynamic:
    """`exp(x) * factor`, which may be finite where `exp(x)` is not."""
    half = maths.exp(where(x > _FAR, 0.5 * x, x))
    return unfused(half * factor) * where(x > _FAR, half, 1.0)


@func
def exp(x: Dynamic, y: Dynamic) -> Pair:
    found = _grown(x, maths.cos(y)), where(y == 0, y, _grown(x, maths.sin(y)))
    return _either(isinf(x) & ~isfinite(y), _either(x > 0, (x, math.nan), (0.0, 0.0)), found)


@func
def expm1(x: Dynamic, y: Dynamic) -> Pair:
    real, imag = exp(x, y)
    half = maths.sin(0.5 * y)
    return where(abs(x) < 1, maths.expm1(x) * maths.cos(y) - 2 * half * half, real - 1), imag


@func
def _log_length(x: Dynamic, y: Dynamic) -> Dynamic:
    big, small = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
    near, ratio = (big > 0.5) & (big < 2), where(big == 0, 0.0, small / big)
    rest = maths.log1p(where(near, (big - 1) * (big + 1) + small * small, ratio * ratio))
    return where(isinf(x) | isinf(y), math.inf, where(near, 0.0, maths.log(big)) + 0.5 * rest)


@func
def log(x: Dynamic, y: Dynamic) -> Pair:
    return _log_length(x, y), maths.atan2(y, x)


@func
def log2(x: Dynamic, y: Dynamic) -> Pair:
    return _log_length(x, y) / _LN2, maths.atan2(y, x) / _LN2


@func
def log10(x: Dynamic, y: Dynamic) -> Pair:
    return _log_length(x, y) / math.log(10), maths.atan2(y, x) / math.log(10)


@func
def log1p(x: Dynamic, y: Dynamic) -> Pair:
    real, imag = log(1 + x, y)
    small = (abs(x) < 0.5) & (abs(y) < 0.5)
    return where(small, 0.5 * maths.log1p(x * (2 + x) + y * y), real), imag


@func
def power(x: Dynamic, y: Dynamic, u: Dynamic, v: Dynamic) -> Pair:
    found = exp(*multiply(*log(x, y), u, v))
    found = _either((x == 0) & (y == 0) & (u > 0), (0.0, 0.0), found)
    return _either((u == 0) & (v == 0), (1.0, 0.0), found)


@func
def _hyperbolic(x: Dynamic, of_sinh: Dynamic, of_cosh: Dynamic) -> Pair:
    """`sinh(x)` and `cosh(x)`, each times a factor."""
    far = _grown(abs(x), copysign(0.5, x) * of_sinh), _grown(abs(x), 0.5 * of_cosh)
    return _either(abs(x) > _FAR, far, (maths.sinh(x) * of_sinh, maths.cosh(x) * of_cosh))


@func
def sinh(x: Dynamic, y: Dynamic) -> Pair:
    real, imag = _hyperbolic(x, maths.cos(y), maths.sin(y))
    return where(((x == 0) | isinf(x)) & ~isfinite(y), x, real), where(y == 0, y, imag)


@func
def cosh(x: Dynamic, y: Dynamic) -> Pair:
    imag, real = _hyperbolic(x, maths.sin(y), maths.cos(y))
    imag = where(y == 0, y * copysign(1.0, x), where((x == 0) & ~isfinite(y), 0.0, imag))
    return where(isinf(x) & ~isfinite(y), math.inf, real), imag


@func
def tanh(x: Dynamic, y: Dynamic) -> Pair:
    t, s = maths.tan(y), maths.sinh(x)
    steep = 1 + t * t
    scale = 1 + steep * s * s
    far = copysign(1.0, x), 4 * t / steep * maths.exp(-2 * abs(x))
    real, imag = _either(abs(x) > _FAR, far, (steep * s * root(1 + s * s) / scale, t / scale))
    lost = _either(isinf(x), (far[0], 0.0), (where(x == 0, x, math.nan), math.nan))
    return _either(isfinite(y), (real, where(y == 0, y, imag)), lost)


@func
def sin(x: Dynamic, y: Dynamic) -> Pair:
    imag, real = sinh(y, x)
    return real, imag


@func
def cos(x: Dynamic, y: Dynamic) -> Pair:
    return cosh(-y, x)


@func
def tan(x: Dynamic, y: Dynamic) -> Pair:
    imag, real = tanh(y, x)
    return real, imag


@func
def _is_large(x: Dynamic, y: Dynamic) -> Dynamic:
    return (abs(x) > _LARGE) | (abs(y) > _LARGE)


@func
def asin(x: Dynamic, y: Dynamic) -> Pair:
    (a, b), (c, d) = sqrt(1 - x, -y), sqrt(1 + x, y)
    near = maths.atan2(x, a * c - b * d), maths.asinh(a * d - b * c)
    far = maths.atan2(x, abs(y)), copysign(_log_length(x, y) + _LN2, y)
    real, imag = _either(_is_large(x, y), far, near)
    return where(x == 0, x, real), where(isnan(x) & (y == 0), math.nan, imag)


@func
def acos(x: Dynamic, y: Dynamic) -> Pair:
    (a, _), (c, _) = sqrt(1 - x, -y), sqrt(1 + x, y)
    real = where(_is_large(x, y), maths.atan2(abs(y), x), 2 * maths.atan2(a, c))
    return where(x == 0, math.pi / 2, real), -asin(x, y)[1]


@func
def asinh(x: Dynamic, y: Dynamic) -> Pair:
    imag, real = asin(y, x)
    return real, imag


@func
def acosh(x: Dynamic, y: Dynamic) -> Pair:
    imag, real = acos(x, y)
    return abs(real), copysign(imag, y)


@func
def atanh(x: Dynamic, y: Dynamic) -> Pair:
    size = abs(x)
    real = 0.25 * maths.log1p(4 * size / ((1 - size) * (1 - size) + y * y))
    real = where((size == 1) & (abs(y) < 1 / _LARGE), 0.5 * (_LN2 - maths.log(abs(y))), real)
    near = real, 0.5 * maths.atan2(2 * y, (1 - size) * (1 + size) - y * y)
    inverse = where(isinf(x) | isinf(y), 0.0, divide(1.0, 0.0, size, y)[0])
    quarter = where(isnan(y) | isnan(x) & ~isinf(y), math.nan, copysign(math.pi / 2, y))
    real, imag = _either(_is_large(x, y), (inverse, quarter), near)
    return copysign(where(x == 0, 0.0, real), x), imag


@func
def atan(x: Dynamic, y: Dynamic) -> Pair:
    imag, real = atanh(y, x)
    return real, imag
