"""Functions of floats that are exact, or that the hardware has: signs, classes and rounding."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from cubelet.ir import ops
from cubelet.ir.nodes import Operation
from cubelet.lang.dtypes import DType, i32, i64, u32, u64
from cubelet.lang.operations import Elementwise, elementwise, expands, float_function, library
from cubelet.lang.trace import Dynamic, emit
from cubelet.lang.values import arithmetic
from cubelet.lang.values.arithmetic import maximum, minimum, where
from cubelet.lang.values.casts import as_scalar, bitcast, common, common_float
from cubelet.lang.values.runtime import OPERATORS, Scalar

for _function in (minimum, maximum, where, arithmetic.dot):
    library(_function)

sqrt = float_function(ops.SQRT, 1, np.sqrt, "The square root.")
fma = float_function(
    ops.FMA, 3, lambda a, b, c: a * b + c, "`a * b + c`, rounded once where the device can."
)
unfused = float_function(ops.UNFUSED, 1, np.asarray, "`x`, rounded before anything else meets it.")
isnan = float_function(ops.IS_NAN, 1, np.isnan, "Whether `x` is NaN.")


def unsigned_of(dtype: DType) -> DType:
    """The unsigned integer type with the width of f32 or f64."""
    return u32 if dtype.itemsize == 4 else u64


def signed_of(dtype: DType) -> DType:
    return i32 if dtype.itemsize == 4 else i64


def _floats(*operands: Dynamic) -> list[Scalar]:
    dtype, values = common_float(operands)
    return [Scalar(value, dtype) for value in values]


def _rounding(kind: Operation, host: Callable[..., Dynamic], doc: str) -> Elementwise:
    def apply(x: Dynamic) -> Dynamic:
        dtype, (value,) = common([x])
        return Scalar(emit(kind, value) if dtype.is_float else value, dtype)

    apply.__name__, apply.__doc__ = kind.name, doc
    return elementwise(host)(apply)


floor = _rounding(ops.FLOOR, np.floor, "The nearest whole number below, in the same type.")
ceil = _rounding(ops.CEIL, np.ceil, "The nearest whole number above, in the same type.")
trunc = _rounding(ops.TRUNC, np.trunc, "The nearest whole number towards zero, in the same type.")
round = _rounding(ops.ROUND, np.round, "The nearest whole number, the even one in a tie.")


@elementwise(np.abs)
def abs(x: Dynamic) -> Dynamic:
    """The magnitude."""
    return OPERATORS["abs"](x)


@elementwise(np.isinf)
def isinf(x: Dynamic) -> Dynamic:
    """Whether `x` is infinite."""
    return abs(_floats(x)[0]) == math.inf


@elementwise(np.isfinite)
def isfinite(x: Dynamic) -> Dynamic:
    """Whether `x` is neither infinite nor NaN."""
    return abs(_floats(x)[0]) < math.inf


@elementwise(np.signbit)
def signbit(x: Dynamic) -> Dynamic:
    """Whether the sign bit is set, as it is for -0.0."""
    (x,) = _floats(x)
    return bitcast(x, signed_of(x.dtype)) < 0


@elementwise(np.copysign)
def copysign(x: Dynamic, y: Dynamic) -> Dynamic:
    """The magnitude of `x` with the sign of `y`."""
    x, y = _floats(x, y)
    word, sign = unsigned_of(x.dtype), 1 << 8 * x.dtype.itemsize - 1
    return bitcast(bitcast(x, word) & sign - 1 | bitcast(y, word) & sign, x.dtype)


@elementwise(np.sign)
def sign(x: Dynamic) -> Dynamic:
    """-1, 0 or 1; NaN for NaN."""
    x = +as_scalar(x)
    other = where(x < 0, -1, where(x == 0, 0, x)) if x.dtype.is_signed else x
    return where(x > 0, 1, other)


@elementwise(np.square)
def square(x: Dynamic) -> Dynamic:
    """`x * x`."""
    return x * x


@elementwise(np.clip)
def clip(x: Dynamic, low: Dynamic, high: Dynamic) -> Dynamic:
    """`x` limited to `low..high`, either of which may be None. NaN stays NaN."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@elementwise(np.fmin)
def fmin(a: Dynamic, b: Dynamic) -> Dynamic:
    """The smaller of two numbers, skipping a NaN."""
    dtype, values = common([a, b])
    a, b = (Scalar(value, dtype) for value in values)
    return where((b < a) | isnan(a), b, a) if dtype.is_float else minimum(a, b)


@elementwise(np.fmax)
def fmax(a: Dynamic, b: Dynamic) -> Dynamic:
    """The larger of two numbers, skipping a NaN."""
    dtype, values = common([a, b])
    a, b = (Scalar(value, dtype) for value in values)
    return where((b > a) | isnan(a), b, a) if dtype.is_float else maximum(a, b)


@expands(ops.MIN)
def _min(a: Dynamic, b: Dynamic) -> Dynamic:
    return where(isnan(a), a, where(a < b, a, b))


@expands(ops.MAX)
def _max(a: Dynamic, b: Dynamic) -> Dynamic:
    return where(isnan(a), a, where(a > b, a, b))
