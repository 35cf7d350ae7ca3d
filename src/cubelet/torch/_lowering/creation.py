"""Operators that read no tensor's elements."""

from __future__ import annotations

from cubelet.array._array import Array
from cubelet.array._operations import copied
from cubelet.lang.annotations import Tensor
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.positions import ABSOLUTE_POS
from cubelet.runtime.kernel import kernel
from cubelet.torch._lowering.registry import Traced, aten, library, lowers, require


@lowers(aten.full.default, aten.full_like.default)
def _full(out: Traced, _: Dynamic, value: float, **__: Dynamic) -> Array:
    return copied(value, out.form)


@lowers(aten.scalar_tensor.default)
def _scalar(out: Traced, value: float, **_: Dynamic) -> Array:
    return copied(value, out.form)


@kernel
def _count(out: Tensor, start: Dynamic, step: Dynamic) -> None:
    out[ABSOLUTE_POS] = start + step * ABSOLUTE_POS


@lowers(aten.arange.start_step)
def _arange(out: Traced, start: float, end: float, step: float = 1, **_: Dynamic) -> Array:
    require(
        out.dtype.is_integer and type(start) is type(step) is int, "the range is not of integers"
    )
    return library(lambda out: _count.over(len(out))(out, start, step), [out.form])[0]
