"""The functions of two numbers that reductions and scans share, each with its types."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum, minimum
from cubelet.lang.values.runtime import describe
from cubelet.ops._axes import broadcast_shape
from cubelet.ops._inference import result_types
from cubelet.ops._numbers import count_type, numeric, require_dtype, scalar, working_type
from cubelet.ops._operands import Operand
from cubelet.ops._reduction.reducers import Fold


def fold(function: Callable[..., Dynamic], identity: float, dtype: DType) -> Fold:
    working = working_type(dtype)
    return Fold((working,), function, (working.dtype.type(identity),))


def total_type(x: Operand, dtype: Dynamic) -> DType:
    """The type of a sum or a product. Integers have 64 bits unless `dtype` says otherwise."""
    wide = dtypes.u64 if x.dtype.is_integer and not x.dtype.is_signed else dtypes.i64
    return require_dtype(dtype, x.dtype if x.dtype.is_float else wide)


def sums(dtype: DType) -> Fold:
    return fold(operator.add, 0, dtype)


def products(dtype: DType) -> Fold:
    return fold(operator.mul, 1, dtype)


def extremes(dtype: DType, *, largest: bool) -> Fold:
    low, high = (-math.inf, math.inf) if dtype.is_float else (dtype.min, dtype.max)
    return fold(maximum, low, dtype) if largest else fold(minimum, high, dtype)


def extreme_types(dtype: DType, count: int) -> tuple[DType, DType]:
    """The state of an `Extreme` of this many elements."""
    return working_type(dtype), count_type(count)


def users_own(
    function: Dynamic, x: Dynamic, identity: Dynamic, dtype: Dynamic
) -> tuple[Fold, list[Operand], list[DType]]:
    """The fold, its sources and its results' types. `x` and the rest may all be tuples."""
    if not callable(function):
        raise LaunchError(f"'function' must be a @cb.func, but it is {describe(function)}")
    several = isinstance(x, tuple | list)
    tensors = [numeric(v, f"x[{k}]") for k, v in enumerate(x)] if several else [numeric(x, "x")]
    identities = identity if several else [identity]
    specs = dtype if several and isinstance(dtype, tuple | list) else [dtype] * len(tensors)
    if not isinstance(identities, tuple | list) or not 0 < len(tensors) == len(identities) == len(
        specs
    ):
        raise LaunchError(
            "'x', 'identity' and any tuple 'dtype' must have one length, of 1 or more"
        )
    results = [require_dtype(spec, v.dtype) for spec, v in zip(specs, tensors, strict=True)]
    types = tuple(map(working_type, results))
    start = tuple(scalar(v, t, "identity") for v, t in zip(identities, types, strict=True))
    argument = start if several else start[0]
    found, is_tuple = result_types(function, tensors[0], argument, argument)
    if is_tuple != several or len(found) != len(types):
        wanted = f"a tuple of {len(types)} numbers" if several else "one number"
        raise LaunchError(f"'function' must return {wanted}, like each of its two arguments")
    for given, kept in zip(found, types, strict=True):
        if given.is_float and not kept.is_float:
            raise LaunchError(f"'function' returns {given} for {kept}", "pass a float 'dtype'")
    shape = broadcast_shape(*(v.shape for v in tensors))
    return Fold(types, function, start, several), [v.broadcast(shape) for v in tensors], results
