"""Gathers and scatters."""

from __future__ import annotations

from cubelet import ops
from cubelet.array._array import Array
from cubelet.lang.trace import Dynamic
from cubelet.torch._lowering.registry import Traced, aten, library, lowers, require


@lowers(aten.embedding.default)
def _embedding(out: Traced, weight: Array, indices: Array, *_: Dynamic, **__: Dynamic) -> Array:
    return library(ops.embedding, [out.form], indices, weight)[0]


@lowers(aten.gather.default)
def _gather(out: Traced, x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    require(x.ndim == index.ndim > 0, "a tensor has no axes")
    return library(lambda x, index, out: ops.gather(x, dim, index, out=out), [out.form], x, index)[
        0
    ]
