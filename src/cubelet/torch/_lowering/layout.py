"""Views, and copies that only rearrange."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from cubelet import ops
from cubelet.array._array import Array, wrap
from cubelet.array._operations import converted
from cubelet.array._views import broadcast_to, permute_dims, reshape, sliced
from cubelet.lang.trace import Dynamic
from cubelet.torch._lowering.registry import Traced, aten, library, lowers


def along(x: Array, axis: int, key: int | slice) -> Array:
    return wrap(sliced(x._form, (*[slice(None)] * (axis % x.ndim), key)), x._cell)


@lowers(aten.alias.default, aten.clone.default, aten.lift_fresh_copy.default)
def _same(out: Traced, x: Array, **_: Dynamic) -> Array:
    """Values never change, so a copy is made only for what leaves the stretch."""
    return x


@lowers(aten.view.default, aten.unsqueeze.default, aten.squeeze.dims, aten.squeeze.dim)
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


@lowers(aten.cat.default)
def _concatenate(out: Traced, tensors: Sequence[Array], dim: int = 0) -> Array:
    parts = [converted(x, out.dtype) for x in tensors if x.size]
    if len(parts) < 2:
        return (
            parts[0]
            if parts
            else broadcast_to(reshape(tensors[0], (0,) * len(out.shape)), out.shape)
        )
    return library(lambda *xs, out: ops.concat(xs, axis=dim, out=out), [out.form], *parts)[0]


@lowers(aten.constant_pad_nd.default)
def _pad(out: Traced, x: Array, pad: Sequence[int], value: float = 0) -> Array:
    return library(lambda x, out: ops.pad(x, tuple(pad), value=value, out=out), [out.form], x)[0]


@lowers(aten._assert_tensor_metadata.default)
def _checked_when_traced(out: Traced, *_: Dynamic, **__: Dynamic) -> None:
    return None
