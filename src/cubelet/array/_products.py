"""Matrix products."""

from __future__ import annotations

import math

import numpy as np

from cubelet.array._array import Array, common_device
from cubelet.array._conversion import asarray
from cubelet.array._elementwise import add, conj, multiply, subtract
from cubelet.array._errors import ShapeError, public
from cubelet.array._forms import fresh, picked
from cubelet.array._operations import any_array, broadcast, converted, copied, multiplied
from cubelet.array._pairs import Complex, paired, parts
from cubelet.array._promotion import promoted
from cubelet.array._remembering import remembered
from cubelet.array._statistics import sum
from cubelet.array._types import cast, part_of, result_type
from cubelet.array._views import axes_of, axis_of, broadcast_to, moveaxis, reshape, shape_of
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import restrided
from cubelet.ops._numbers import working_type

# What `ops.matmul` takes.
_MOST_AXES = 5


@remembered
def matmul(x1: Dynamic, x2: Dynamic, /) -> Array:
    """Over the last two axes. The others broadcast, and a vector drops its own."""
    if isinstance(x1, np.ndarray) or isinstance(x2, np.ndarray):
        home = any_array(x2 if isinstance(x1, np.ndarray) else x1).device
        x1, x2 = (asarray(x, device=home) if isinstance(x, np.ndarray) else x for x in (x1, x2))
    device = common_device([any_array(x1, "x1"), any_array(x2, "x2")])
    if isinstance(x1, Complex) or isinstance(x2, Complex):
        return _complex_product(x1, x2)
    dtype = promoted([x1.dtype, x2.dtype], device)
    if dtype is dtypes.bool_:
        counts = product(converted(x1, dtypes.i32), converted(x2, dtypes.i32), dtypes.i32)
        return converted(counts, dtype)
    return product(converted(x1, dtype), converted(x2, dtype), dtype)


def _complex_product(x1: Array, x2: Array) -> Array:
    dtype = part_of(result_type(x1, x2))
    left, right = ([converted(part, dtype) for part in parts(x)] for x in (x1, x2))
    found = [product(a, b, dtype) for a in left for b in right]
    if len(found) == 2:
        return paired(*found)
    return paired(subtract(found[0], found[3]), add(found[1], found[2]))


def product(x1: Array, x2: Array, dtype: DType) -> Array:
    """The operands have one type. Their sums have at least 32 bits, and are cast to `dtype`."""
    if not (x1.ndim and x2.ndim) or x1.shape[-1] != x2.shape[max(-2, -x2.ndim)]:
        raise ShapeError(f"arrays of shapes {x1.shape} and {x2.shape} cannot be multiplied")
    a = x1 if x1.ndim > 1 else reshape(x1, (1, *x1.shape))
    b = x2 if x2.ndim > 1 else reshape(x2, (*x2.shape, 1))
    batch, (rows, depth), columns = (
        broadcast([a.shape[:-2], b.shape[:-2]]),
        a.shape[-2:],
        b.shape[-1],
    )
    shape = (*batch, *[rows] * (x1.ndim > 1), *[columns] * (x2.ndim > 1))
    if not (a.size and b.size):
        return copied(0, fresh(a.device, dtype, shape))
    tall = math.prod(a.shape[:-1]), depth
    if math.prod(b.shape[:-2]) == 1 and restrided(a.shape, a.strides, tall) is not None:
        a, b, batch, rows = reshape(a, tall), reshape(b, (depth, columns)), (), tall[0]
    elif len(batch) + 2 > _MOST_AXES:
        whole = (broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
        (a, b), batch = (reshape(x, (-1, *x.shape[-2:])) for x in whole), (math.prod(batch),)
    return reshape(multiplied(a, b, (*batch, rows, columns), dtype), shape)


@public
def tensordot(x1: Array, x2: Array, /, *, axes: Dynamic = 2) -> Array:
    """Sums over the last `axes` of `x1` with the first of `x2`, or over two lists of axes."""
    if not isinstance(axes, tuple | list):
        (count,) = shape_of([axes])
        axes = list(range(-count, 0)), list(range(count))
    if len(axes) != 2:
        raise ShapeError(f"'axes' must be an int or two lists of axes, not {axes!r}")
    first = axes_of(axes[0], any_array(x1, "x1").ndim, "axes")
    second = axes_of(axes[1], any_array(x2, "x2").ndim, "axes")
    if (sizes := picked(x1.shape, first)) != picked(x2.shape, second):
        raise ShapeError(f"the shapes {x1.shape} and {x2.shape} differ on the axes {axes}")
    a = moveaxis(x1, first, tuple(range(-len(first), 0)))
    b = moveaxis(x2, second, tuple(range(len(second))))
    rows, columns, depth = a.shape[: a.ndim - len(sizes)], b.shape[len(sizes) :], math.prod(sizes)
    found = matmul(reshape(a, (math.prod(rows), depth)), reshape(b, (depth, math.prod(columns))))
    return reshape(found, rows + columns)


@public
def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    """The sum of `conj(x1) * x2` along an axis of each. The other axes broadcast."""
    a, b = (moveaxis(x, axis_of(axis, any_array(x).ndim), -1) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise ShapeError(f"the shapes {x1.shape} and {x2.shape} differ on axis {axis}")
    dtype = result_type(a, b)
    wide = working_type(dtype) if isinstance(dtype, DType) else dtype
    terms = multiply(conj(cast(a, wide)), cast(b, wide))
    return cast(sum(terms, axis=-1, dtype=None if wide is dtypes.bool_ else wide), dtype)
