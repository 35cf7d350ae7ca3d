"""The element-wise functions."""

from __future__ import annotations

import builtins
import operator

import numpy as np

from cubelet.array import _complex, _kernels
from cubelet.array import _complex_kernels as pairs
from cubelet.array._array import Array
from cubelet.array._complex import by, each_part, is_complex, real_by, split
from cubelet.array._dispatch import Binary, Kernel, Otherwise, binary, unary
from cubelet.array._errors import KindError, RangeError, public
from cubelet.array._forms import fresh
from cubelet.array._fusion.nodes import Square
from cubelet.array._operations import Operation, converted, copied, operands_of, require_array
from cubelet.array._pairs import parts
from cubelet.array._promotion import promoted
from cubelet.array._remembering import remembered
from cubelet.array._signatures import (
    choosing,
    comparing,
    floating,
    floating_as_stored,
    integral,
    logical,
    numeric,
    of_parts,
    signed,
    stepping,
    testing,
)
from cubelet.lang import dtypes
from cubelet.lang.trace import Dynamic
from cubelet.lang.values import arithmetic
from cubelet.std import floats, maths


def _comparison(kernel: Kernel, inner: Otherwise = Operation.__call__) -> Binary:
    """An int beyond the type of an array of integers is above all its elements, or below."""

    def otherwise(operation: Operation, *operands: Dynamic) -> Array:
        try:
            return inner(operation, *operands)
        except RangeError:
            x = next(x for x in operands if isinstance(x, Array))
            found = kernel(*(0 if each is x else each for each in operands))
            if x._form.dtype.is_float:
                raise
            return copied(builtins.bool(found), fresh(x.device, dtypes.bool_, x.shape))

    return binary(kernel, comparing, otherwise)


abs = unary(floats.abs, numeric, real_by(maths.hypot, of_parts))
positive = unary(_kernels.same, signed, each_part)
negative = unary(operator.neg, signed, each_part)
conj = unary(_kernels.same, numeric, _complex.conjugate)
sign = unary(floats.sign, signed, by(pairs.sign))
square = unary(floats.square, numeric, _complex.square)
reciprocal = unary(_kernels.reciprocal, floating, _complex.reciprocal)
sqrt = unary(floats.sqrt, floating, by(pairs.sqrt))
ceil = unary(floats.ceil, numeric)
floor = unary(floats.floor, numeric)
trunc = unary(floats.trunc, numeric)
round = unary(floats.round, numeric, each_part)
exp = unary(_kernels.exp, floating_as_stored, by(pairs.exp), costly=True)
expm1 = unary(maths.expm1, floating, by(pairs.expm1), costly=True)
log = unary(maths.log, floating, by(pairs.log), costly=True)
log1p = unary(maths.log1p, floating, by(pairs.log1p), costly=True)
log2 = unary(maths.log2, floating, by(pairs.log2), costly=True)
log10 = unary(maths.log10, floating, by(pairs.log10), costly=True)
sin = unary(maths.sin, floating, by(pairs.sin), costly=True)
cos = unary(maths.cos, floating, by(pairs.cos), costly=True)
tan = unary(maths.tan, floating, by(pairs.tan), costly=True)
asin = unary(maths.asin, floating, by(pairs.asin), costly=True)
acos = unary(maths.acos, floating, by(pairs.acos), costly=True)
atan = unary(maths.atan, floating, by(pairs.atan), costly=True)
sinh = unary(maths.sinh, floating, by(pairs.sinh), costly=True)
cosh = unary(maths.cosh, floating, by(pairs.cosh), costly=True)
tanh = unary(maths.tanh, floating, by(pairs.tanh), costly=True)
asinh = unary(maths.asinh, floating, by(pairs.asinh), costly=True)
acosh = unary(maths.acosh, floating, by(pairs.acosh), costly=True)
atanh = unary(maths.atanh, floating, by(pairs.atanh), costly=True)
isfinite = unary(floats.isfinite, testing, real_by(_kernels.both_finite, testing))
isinf = unary(floats.isinf, testing, real_by(_kernels.either_infinite, testing))
isnan = unary(floats.isnan, testing, real_by(_kernels.either_nan, testing))
signbit = unary(floats.signbit, testing)
bitwise_invert = unary(operator.invert, integral)
logical_not = unary(operator.invert, logical)

add = binary(operator.add, numeric, _complex.term_by_term)
subtract = binary(operator.sub, signed, _complex.term_by_term)
multiply = binary(operator.mul, numeric, _complex.product)
divide = binary(operator.truediv, floating, _complex.quotient)
floor_divide = binary(_kernels.floor_divide, signed, costly=True)
remainder = binary(_kernels.remainder, signed, costly=True)
maximum = binary(arithmetic.maximum, numeric)
minimum = binary(arithmetic.minimum, numeric)
copysign = binary(floats.copysign, floating)
nextafter = binary(_kernels.nextafter, stepping)
atan2 = binary(maths.atan2, floating, costly=True)
hypot = binary(maths.hypot, floating, costly=True)
logaddexp = binary(maths.logaddexp, floating, costly=True)
bitwise_and = binary(operator.and_, integral)
bitwise_or = binary(operator.or_, integral)
bitwise_xor = binary(operator.xor, integral)
bitwise_left_shift = binary(operator.lshift, integral)
bitwise_right_shift = binary(operator.rshift, integral)
logical_and = binary(operator.and_, logical)
logical_or = binary(operator.or_, logical)
logical_xor = binary(operator.xor, logical)
equal = _comparison(operator.eq, real_by(_kernels.pairs_equal, comparing))
not_equal = _comparison(operator.ne, real_by(_kernels.pairs_differ, comparing))
less = _comparison(operator.lt)
less_equal = _comparison(operator.le)
greater = _comparison(operator.gt)
greater_equal = _comparison(operator.ge)

_power = binary(_kernels.power, signed, _complex.power, costly=True)
_power_of_number = binary(_kernels.power_of_number, signed, _complex.power, costly=True)
_square = binary(_kernels.power_of_number, signed, _complex.power, costly=True, kind=Square)
_where = Operation(arithmetic.where, choosing)


@public
def pow(x1: Dynamic, x2: Dynamic, /) -> Array:
    """A negative power of an integer is its true value, cut towards 0."""
    if isinstance(x2, Array):
        return _power(x1, x2)
    return _square(x1, x2) if type(x2) in (int, float) and x2 == 2 else _power_of_number(x1, x2)


@remembered
def where(condition: Array, x1: Dynamic, x2: Dynamic, /) -> Array:
    """`x1` where the condition is not zero, and `x2` elsewhere."""
    if not (is_complex(x1) or is_complex(x2)):
        return _where(condition, x1, x2)
    _, (a, b), (c, d) = split([require_array(condition, "condition"), x1, x2])
    kinds = [x.dtype if isinstance(x, Array) else float for x in (a, c)]
    dtype = of_parts(kinds, condition.device)[1]
    real = converted(_where(condition, a, c), dtype)
    b, d = (0.0 if part is None else part for part in (b, d))
    b = b if isinstance(b, Array) else copied(b, fresh(real.device, dtype, ()))
    return _complex.joined(real, _where(condition, b, d))


@public
def real(x: Array, /) -> Array:
    """A view. That of a real array is the array."""
    return require_array(parts(x)[0])


@public
def imag(x: Array, /) -> Array:
    """A view. A real array gives zeros."""
    return parts(x)[1] if is_complex(x) else copied(0, fresh(x.device, real(x).dtype, x.shape))


@public
def clip(x: Array, /, min: Dynamic = None, max: Dynamic = None) -> Array:
    """It has the type of `x`. `max` wins where the limits cross, and a NaN anywhere gives NaN."""
    found, dtype = require_array(x), x.dtype
    for given, bounded in (min, maximum), (max, minimum):
        if given is None:
            continue
        limit = given.item() if isinstance(given, np.generic) else operands_of([x, given])[1]
        kind = limit.dtype if isinstance(limit, Array) else type(limit)
        if dtype.is_integer and kind is int:
            within = builtins.max if bounded is maximum else builtins.min
            limit = within(limit, dtype.min if bounded is maximum else dtype.max)
        elif not dtype.is_float and promoted([dtype, kind], x.device).is_float:
            raise KindError(f"an array of {dtype} cannot be clipped to floats", "use astype")
        found = bounded(found, limit)
    if dtype.is_integer and found.dtype is not dtype:
        found = minimum(maximum(found, dtype.min), dtype.max)
    return copied(found, fresh(x.device, dtype, x.shape)) if found is x else converted(found, dtype)
