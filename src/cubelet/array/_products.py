"""Matrix products."""

from __future__ import annotations

import math

from cubelet.array._array import Array, common_device
from cubelet.array._errors import ShapeError, public
from cubelet.array._forms import fresh
from cubelet.array._operations import broadcast, converted, copied, multiplied, require_array
from cubelet.array._promotion import promoted
from cubelet.array._views import broadcast_to, reshape
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.ops._axes import restrided

# What `ops.matmul` takes.
_MOST_AXES = 5


@public
def matmul(x1: Array, x2: Array, /) -> Array:
    """Over the last two axes. The others broadcast, and a vector drops its own."""
    device = common_device([require_array(x1, "x1"), require_array(x2, "x2")])
    dtype = promoted([x1.dtype, x2.dtype], device)
    if dtype is dtypes.bool_:
        counts = product(converted(x1, dtypes.i32), converted(x2, dtypes.i32), dtypes.i32)
        return converted(counts, dtype)
    return product(converted(x1, dtype), converted(x2, dtype), dtype)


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
