"""Reductions. Those of several steps are written out, and the steps fuse."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from cubelet import ops
from cubelet.array import _complex_kernels
from cubelet.array._array import Array
from cubelet.array._elementwise import divide, sqrt, square, subtract
from cubelet.array._errors import KindError, ShapeError
from cubelet.array._forms import fresh
from cubelet.array._library import later
from cubelet.array._operations import any_array, converted, copied, reduced, require_array
from cubelet.array._pairs import Complex, find_complex, from_parts, paired, parts, partwise
from cubelet.array._promotion import as_float, default_integer, promoted
from cubelet.array._remembering import remembered
from cubelet.array._types import cast, element, part_of
from cubelet.array._views import axes_of, reshape
from cubelet.devices.device import Device
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape
from cubelet.ops._numbers import working_type
from cubelet.ops._reduction import folds
from cubelet.ops._reduction.reducers import Fold, Position

Axes = int | tuple[int, ...] | None

_sums, _products = functools.cache(folds.sums), functools.cache(folds.products)
_extremes = functools.cache(folds.extremes)
_EITHER = folds.fold(operator.or_, False, dtypes.bool_)
_BOTH = folds.fold(operator.and_, True, dtypes.bool_)


def _chosen(x: Array, axis: Axes) -> tuple[Shape, int]:
    """The axes in order, and the number of elements along them."""
    axes = tuple(sorted(axes_of(axis, require_array(x).ndim)))
    promoted([x.dtype], x.device)
    return axes, math.prod(x.shape[k] for k in axes)


def _result_shape(x: Array, axes: Shape, keepdims: bool) -> Shape:
    return tuple(1 if k in axes else n for k, n in enumerate(x.shape) if keepdims or k not in axes)


def _fold(x: Array, fold: Fold, axis: Axes, dtype: DType, keepdims: bool) -> Array:
    axes, count = _chosen(x, axis)
    if count > 1:
        return reduced(x, fold, axes, dtype, bool(keepdims))
    result = fresh(x.device, dtype, _result_shape(x, axes, keepdims))
    return copied(reshape(x, result.shape) if count else fold.identity[0].item(), result)


def total_type(x: Array, dtype: Dynamic) -> DType:
    """Integers are summed in the widest type of their sign, unless `dtype` says otherwise."""
    wide = default_integer(require_array(x).device)
    if x.dtype.is_integer and not x.dtype.is_signed:
        wide = dtypes.u64 if wide is dtypes.i64 else dtypes.u32
    return part_of(element(dtype)) if dtype is not None else x.dtype if x.dtype.is_float else wide


def complex_terms(x: Array, dtype: Dynamic) -> Array | None:
    """`x` in the type of its sum, if either is complex."""
    if isinstance(any_array(x), Complex) or find_complex(dtype):
        return x if dtype is None else cast(x, element(dtype))
    return None


@func
def _times(a: Dynamic, b: Dynamic) -> Dynamic:
    return _complex_kernels.multiply(*a, *b)


def _multiply_into(real: Dynamic, imag: Dynamic, *, way: Dynamic, **options: Dynamic) -> None:
    way(_times, (real, imag), (1.0, 0.0), **options)


def complex_products(x: Array, shape: Shape, **options: Dynamic) -> Array:
    form = fresh(x.device, x._form.dtype, shape)
    return paired(*later(_multiply_into, [form, form], *parts(x), **options))


@remembered
def sum(x: Array, /, *, axis: Axes = None, dtype: Dynamic = None, keepdims: bool = False) -> Array:
    """Floats narrower than f32 are added in f32."""
    if (terms := complex_terms(x, dtype)) is not None:
        return from_parts(*(sum(part, axis=axis, keepdims=keepdims) for part in parts(terms)))
    total = total_type(x, dtype)
    return _fold(x, _sums(total), axis, total, keepdims)


@remembered
def prod(x: Array, /, *, axis: Axes = None, dtype: Dynamic = None, keepdims: bool = False) -> Array:
    """Floats narrower than f32 are multiplied in f32."""
    if (terms := complex_terms(x, dtype)) is not None:
        axes, _ = _chosen(parts(terms)[0], axis)
        shape = _result_shape(x, axes, keepdims)
        return complex_products(terms, shape, way=ops.reduce, axis=axes, keepdims=bool(keepdims))
    total = total_type(x, dtype)
    return _fold(x, _products(total), axis, total, keepdims)


def _require_some(x: Array, axis: Axes, name: str) -> tuple[Shape, int]:
    axes, count = _chosen(x, axis)
    if not count:
        raise ShapeError(f"there is no {name} of no elements, as in an array of shape {x.shape}")
    return axes, count


@remembered
def max(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """NaN if there is one."""
    _require_some(x, axis, "max")
    return _fold(x, _extremes(x.dtype, largest=True), axis, x.dtype, keepdims)


@remembered
def min(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """NaN if there is one."""
    _require_some(x, axis, "min")
    return _fold(x, _extremes(x.dtype, largest=False), axis, x.dtype, keepdims)


def _truths(x: Array) -> Array:
    return cast(any_array(x), dtypes.bool_)


@remembered
def count_nonzero(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """How many elements are not zero."""
    return sum(_truths(x), axis=axis, keepdims=keepdims)


@remembered
def any(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether some element is not zero."""
    return _fold(_truths(x), _EITHER, axis, dtypes.bool_, keepdims)


@remembered
def all(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether no element is zero."""
    return _fold(_truths(x), _BOTH, axis, dtypes.bool_, keepdims)


def _position(x: Array, axis: int | None, keepdims: bool, largest: bool) -> Array:
    if isinstance(axis, tuple | list):
        raise KindError(f"'axis' must be one int or None, not {axis!r}")
    axes, count = _require_some(x, axis, "argmax" if largest else "argmin")
    dtype = default_integer(x.device)
    if count == 1:
        return copied(0, fresh(x.device, dtype, _result_shape(x, axes, keepdims)))
    reducer = Position(folds.extreme_types(x.dtype, count), largest)
    return reduced(x, reducer, axes, dtype, bool(keepdims))


@remembered
def argmax(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The position of the first NaN, or else of the first of the largest elements."""
    return _position(x, axis, keepdims, True)


@remembered
def argmin(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The position of the first NaN, or else of the first of the smallest elements."""
    return _position(x, axis, keepdims, False)


@functools.cache
def _float_types(dtype: DType, device: Device) -> tuple[DType, DType]:
    return (result := as_float(dtype, device)), working_type(result)


def _in_floats(x: Array, compute: Callable[[DType], Array]) -> Array:
    """A result that is rounded once, from the type that `compute` is given."""
    dtype, working = _float_types(require_array(x).dtype, x.device)
    return converted(compute(working), dtype)


def _count(x: Array, total: Array) -> int:
    """The terms of each sum, if there are any sums."""
    return x.size // size if (size := total.size) else 1


def _mean(x: Array, axis: Axes, dtype: DType, keepdims: bool) -> Array:
    total = sum(x, axis=axis, dtype=dtype, keepdims=keepdims)
    return divide(total, _count(x, total))


def _variance(x: Array, axis: Axes, dtype: DType, correction: float, keepdims: bool) -> Array:
    squares = square(subtract(converted(x, dtype), _mean(x, axis, dtype, True)))
    total = sum(squares, axis=axis, keepdims=keepdims)
    count = _count(x, total) - correction
    return divide(total, count if count > 0 else math.nan)


@remembered
@partwise
def mean(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """NaN for no elements."""
    return _in_floats(x, lambda dtype: _mean(x, axis, dtype, keepdims))


@remembered
def var(
    x: Array, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Array:
    """The divisor is the count less `correction`, and gives NaN unless it is positive."""
    return _in_floats(x, lambda dtype: _variance(x, axis, dtype, correction, keepdims))


@remembered
def std(
    x: Array, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Array:
    """The square root of `var`."""
    return _in_floats(x, lambda dtype: sqrt(_variance(x, axis, dtype, correction, keepdims)))
