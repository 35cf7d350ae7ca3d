"""Views, and copies that only rearrange."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from cubelet import ops
from cubelet.array._array import Array, wrap
from cubelet.array._forms import fresh
from cubelet.array._operations import converted
from cubelet.array._views import broadcast_to, permute_dims, reshape, sliced
from cubelet.lang import dtypes
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape, is_one_to_one, stretch
from cubelet.ops._copies import copy_into
from cubelet.ops._numbers import scalar
from cubelet.ops._operands import operand
from cubelet.ops._results import overlap
from cubelet.torch._lowering.pointwise import cast
from cubelet.torch._lowering.registry import Traced, aten, decomposed, library, lowers, require

decomposed(
    aten.as_strided_copy,
    aten.narrow_copy,
    aten.permute_copy,
    aten.unbind_copy,
    aten.view_copy.default,
)


def along(x: Array, axis: int, key: int | slice) -> Array:
    return wrap(sliced(x._form, (*[slice(None)] * (axis % x.ndim), key)), x._cell)


@lowers(aten.alias.default, aten.clone.default, aten.lift_fresh_copy.default)
def _same(out: Traced, x: Array, **_: Dynamic) -> Array:
    """Values never change, so a copy is made only for what leaves the stretch."""
    return x


@lowers(
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.dims,
    aten.squeeze.dim,
)
def _reshape(out: Traced, x: Array, *_: Dynamic) -> Array:
    return reshape(x, out.shape)


@lowers(aten.permute.default)
def _permute(out: Traced, x: Array, dims: Sequence[int]) -> Array:
    return permute_dims(x, list(dims))


@lowers(aten.expand.default)
def _expand(out: Traced, x: Array, *_: Dynamic, implicit: bool = False) -> Array:
    return broadcast_to(x, out.shape)


@lowers(aten.slice.Tensor)
def _slice(
    out: Traced,
    x: Array,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Array:
    return along(x, dim, slice(start, end, step))


@lowers(aten.select.int)
def _select(out: Traced, x: Array, dim: int, index: int) -> Array:
    return along(x, dim, index)


@lowers(aten.split_with_sizes.default)
def _split(out: Traced, x: Array, sizes: Sequence[int], dim: int = 0) -> list[Array]:
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [along(x, dim, slice(*pair)) for pair in edges]


@lowers(aten.as_strided.default)
def _restride(out: Traced, x: Array, *_: Dynamic, **__: Dynamic) -> Array:
    return out.restrided(x)


def _diagonal_of(x: Array, offset: int, first: int, second: int) -> Array:
    first, second = first % x.ndim, second % x.ndim
    x = along(along(x, first, slice(max(-offset, 0), None)), second, slice(max(offset, 0), None))
    rest = [axis for axis in range(x.ndim) if axis not in (first, second)]
    shape = *(x.shape[axis] for axis in rest), min(x.shape[first], x.shape[second])
    strides = *(x.strides[axis] for axis in rest), x.strides[first] + x.strides[second]
    return x._view(shape, strides, 0)


@lowers(aten.diagonal.default)
def _diagonal(out: Traced, x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    return _diagonal_of(x, offset, dim1, dim2)


@lowers(aten.unfold.default)
def _unfold(out: Traced, x: Array, dim: int, size: int, step: int) -> Array:
    if not x.ndim:
        return x._view(out.shape, (1,), 0)
    strides = [stride * (step if k == dim % x.ndim else 1) for k, stride in enumerate(x.strides)]
    return x._view(out.shape, (*strides, x.strides[dim]), 0)


@lowers(aten.flip.default)
def _flip(out: Traced, x: Array, dims: Sequence[int]) -> Array:
    axes = tuple(dims) if x.ndim else ()
    return library(lambda x, out: ops.flip(x, axis=axes, out=out), [out.form], x)[0] if axes else x


@lowers(aten.repeat.default)
def _repeat(out: Traced, x: Array, counts: Sequence[int]) -> Array:
    x = reshape(x, (1,) * (len(counts) - x.ndim) + x.shape)
    shape = itertools.chain(*zip(counts, x.shape, strict=True))
    strides = itertools.chain(*((0, stride) for stride in x.strides))
    return reshape(x._view(tuple(shape), tuple(strides), 0), out.shape)


@lowers(aten.cat.default)
def _concatenate(out: Traced, tensors: Sequence[Array], dim: int = 0) -> Array:
    parts = [converted(x, out.dtype) for x in tensors if x.size]
    if len(parts) == 1:
        return parts[0]
    return library(lambda *xs, out: ops.concat(xs, axis=dim, out=out), [out.form], *parts)[0]


def _overwritten(
    x: Array, source: Array, part: Callable[[Array], Array], order: Shape | None
) -> Array:
    """A copy of `x` with its axes in this order, and with `source` in one view of it."""
    form = fresh(x.device, x.dtype, x.shape, order)
    place = part(wrap(form, x._cell))._form.layout
    source = broadcast_to(cast(source, x.dtype), place.shape)

    def fill(x: Dynamic, source: Dynamic, out: Dynamic) -> None:
        old, new = operand(x, "x"), operand(out, "out")
        if not overlap(old.whole, new.whole):
            copy_into(new, old)
        copy_into(new.strided(*place), operand(source, "source"))

    return library(fill, [form], x, source, updates=True)[0] if source.size else x


@lowers(aten.slice_scatter.default)
def _slice_scatter(
    out: Traced,
    x: Array,
    source: Array,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Array:
    key = slice(start, end, step)
    require(source.shape == along(x, dim, key).shape, "its source has not the slice's shape")
    if source.size == x.size:
        return cast(source, x.dtype)
    return _overwritten(x, source, lambda x: along(x, dim, key), x._form.order)


@lowers(aten.select_scatter.default)
def _select_scatter(out: Traced, x: Array, source: Array, dim: int, index: int) -> Array:
    require(source.shape == along(x, dim, index).shape, "its source has not the slice's shape")
    return _overwritten(x, source, lambda x: along(x, dim, index), x._form.order)


@lowers(aten.diagonal_scatter.default)
def _diagonal_scatter(
    out: Traced, x: Array, source: Array, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Array:
    return _overwritten(x, source, lambda x: _diagonal_of(x, offset, dim1, dim2), x._form.order)


@lowers(aten.as_strided_scatter.default)
def _strided_scatter(
    out: Traced, x: Array, source: Array, shape: Shape, strides: Shape, offset: int | None = None
) -> Array:
    """The view is of the storage as it was traced, so that must be all of `x` and nothing else."""
    form, first, last = out.form, offset or 0, stretch(tuple(shape), tuple(strides))[1]
    require(out.fills_storage(), "its operand is only part of a storage")
    require(0 <= first < x.size - last or not source.size, "it reaches memory outside its operand")
    require(is_one_to_one(shape, strides), "it writes an element twice")
    return _overwritten(
        x, source, lambda x: x._view(tuple(shape), tuple(strides), first), form.order
    )


@lowers(aten.constant_pad_nd.default)
def _pad(out: Traced, x: Array, pad: Sequence[int], value: float = 0) -> Array:
    kept = x
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        size = x.shape[-axis]
        require(size + min(before, 0) + min(after, 0) >= 0, "it crops more than there is")
        kept = along(kept, -axis, slice(max(-before, 0), size + min(after, 0)))
    if kept.shape == out.shape:
        return kept
    number = value if x.dtype.is_float else bool(value) if x.dtype is dtypes.bool_ else int(value)
    scalar(number, x.dtype, "value")
    borders = tuple(max(size, 0) for size in pad)
    return library(lambda x, out: ops.pad(x, borders, value=number, out=out), [out.form], kept)[0]


@lowers(aten._assert_tensor_metadata.default)
def _checked_when_traced(out: Traced, *_: Dynamic, **__: Dynamic) -> None:
    return None
