"""Writing through indices and masks, to a copy. An index out of range is a `cb.KernelFault`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from cubelet import ops
from cubelet.array._array import Array
from cubelet.array._forms import fresh
from cubelet.array._operations import converted, copied
from cubelet.array._views import broadcast_to, permute_dims, replaced, reshape
from cubelet.lang import dtypes
from cubelet.ops._numbers import count_type, working_type
from cubelet.runtime.dlpack import packed
from cubelet.std import maths
from cubelet.torch._lowering.indexing import Selection, is_mask, spread_along, taken, with_an_axis
from cubelet.torch._lowering.pointwise import chosen, mapped
from cubelet.torch._lowering.registry import Traced, aten, library, lowers, require

_OPS = {
    None: "set",
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amin": "min",
    "amax": "max",
}


def _scattered(x: Array, axis: int, index: Array, source: Array | float, op: str) -> Array:
    if not index.size:
        return x
    shape, x, index = x.shape, with_an_axis(x), with_an_axis(index)
    if not isinstance(source, Array):
        source = broadcast_to(copied(source, fresh(x.device, x.dtype, ())), index.shape)
    operands = x, index, with_an_axis(converted(source, x.dtype))
    form = fresh(x.device, x.dtype, x.shape, x._form.order)
    scatter = functools.partial(ops.scatter, axis=axis, op=op)
    (found,) = library(scatter, [form], *operands, updates=True)
    return reshape(found, shape)


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter(
    out: Traced, x: Array, dim: int, index: Array, source: Array | float, reduce: str | None = None
) -> Array:
    return _scattered(x, dim, index, source, _OPS[reduce])


@lowers(aten.scatter_add.default)
def _scatter_add(out: Traced, x: Array, dim: int, index: Array, source: Array) -> Array:
    return _scattered(x, dim, index, source, "add")


def _identity(op: str, dtype: dtypes.DType) -> float:
    lowest, highest = (-math.inf, math.inf) if dtype.is_float else (dtype.min, dtype.max)
    return {"add": 0, "mul": 1, "min": highest, "max": lowest}[op]


@lowers(aten.scatter_reduce.two)
def _scatter_reduce(
    out: Traced,
    x: Array,
    dim: int,
    index: Array,
    source: Array,
    reduce: str,
    include_self: bool = True,
) -> Array:
    require(reduce in _OPS, f"it reduces by {reduce!r}")
    op = _OPS[reduce]
    if not include_self:
        x = _scattered(x, dim, index, _identity(op, x.dtype), "set")
    if reduce != "mean":
        return _scattered(x, dim, index, source, op)
    totals = _scattered(converted(x, working_type(x.dtype)), dim, index, source, op)
    start = copied(int(include_self), fresh(x.device, count_type(index.size + 1), x.shape))
    counts = _scattered(start, dim, index, 1, "add")
    counts = mapped(operator.add, counts.dtype, counts, counts == 0)
    if x.dtype.is_float:
        return mapped(operator.truediv, x.dtype, totals, counts)
    return mapped(maths.floor_divide, dtypes.widened(x.dtype), totals, counts, costly=True)


@lowers(aten.index_add.default)
def _index_add(
    out: Traced, x: Array, dim: int, index: Array, source: Array, alpha: float = 1
) -> Array:
    """PyTorch's decomposition would broadcast a source that eager refuses."""
    own, source = with_an_axis(x).shape, with_an_axis(source)
    fits = source.shape == replaced(own, axis := dim % len(own), index.size)
    require(fits and index.ndim <= 1 and source.dtype is x.dtype, "its source does not fit")
    source = source if alpha == 1 else mapped(operator.mul, x.dtype, source, alpha)
    return _scattered(x, axis, spread_along(index, axis, source.shape), source, "add")


@lowers(aten.index_reduce.default)
def _index_reduce(
    out: Traced,
    x: Array,
    dim: int,
    index: Array,
    source: Array,
    reduce: str,
    include_self: bool = True,
) -> Array:
    source = with_an_axis(source)
    index = spread_along(index, dim % source.ndim, source.shape)
    return _scatter_reduce(out, x, dim, index, source, reduce, include_self)


def _put_where(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool) -> Array:
    """With one mask, and the same values wherever it is true, nothing needs counting."""
    (axis, mask), *others = [(k, index) for k, index in enumerate(indices) if index is not None]
    after = x.ndim - axis - mask.ndim
    leading, trailing = values.shape[: max(values.ndim - after, 0)], values.shape[-after:]
    require(not others and math.prod(leading) == 1, "it selects by a mask")
    values = reshape(values, trailing if after else ())
    values = mapped(operator.add, x.dtype, x, values) if accumulate else values
    return chosen(reshape(mask, (*mask.shape, *[1] * after)), values, x, x.dtype)


@lowers(aten.index_put.default)
def _put(
    out: Traced, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False
) -> Array:
    if any(index is not None and is_mask(index) for index in indices):
        return _put_where(x, indices, values, accumulate)
    at = Selection(x, indices)
    rest, count, rank = [x.shape[k] for k in at.rest], math.prod(at.shape), len(at.shape)
    front, back = rest[: at.before], rest[at.before :]
    values = reshape(values, values.shape[max(values.ndim - len(rest) - rank, 0) :])
    values = reshape(broadcast_to(values, (*front, *at.shape, *back)), (*front, count, *back))
    order = (*at.rest[: at.before], *at.axes, *at.rest[at.before :])
    moved = permute_dims(x, order)
    index = spread_along(reshape(at.positions(packed(at.sizes)), (count,)), at.before, values.shape)
    bins = reshape(moved, (*front, math.prod(at.sizes), *back))
    found = _scattered(bins, at.before, index, values, "add" if accumulate else "set")
    return permute_dims(reshape(found, moved.shape), [order.index(k) for k in range(x.ndim)])


@lowers(aten.put.default)
def _put_flat(
    out: Traced, x: Array, index: Array, source: Array, accumulate: bool = False
) -> Array:
    if not index.size:
        return x
    flat, index, source = (reshape(each, (each.size,)) for each in (x, index, source))
    return reshape(_put(out, flat, [index], source, accumulate), x.shape)


@lowers(aten.masked_scatter.default)
def _masked_scatter(out: Traced, x: Array, mask: Array, source: Array) -> Array:
    """A source that is too short gives an index out of range."""
    require(mask.dtype is dtypes.bool_, "its mask is not of bools")
    require(source.size, "its source is empty")
    flags = reshape(broadcast_to(mask, out.shape), (-1,))
    dtype = count_type(flags.size)
    (counts,) = library(
        lambda flags, out: ops.cumulative_sum(flags, dtype=dtype, out=out),
        [fresh(x.device, dtype, flags.shape)],
        flags,
    )
    index = chosen(flags, mapped(operator.sub, dtype, counts, 1), 0, dtype)
    return chosen(mask, reshape(taken(reshape(source, (-1,)), index, 0), out.shape), x, out.dtype)
