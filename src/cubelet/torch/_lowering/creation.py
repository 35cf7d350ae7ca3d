"""Operators that read no tensor's elements."""

from __future__ import annotations

from cubelet.array._array import Array
from cubelet.array._grids import progression
from cubelet.array._operations import copied
from cubelet.lang.trace import Dynamic
from cubelet.torch._lowering.registry import Traced, aten, lowers, require


@lowers(aten.full.default, aten.full_like.default)
def _full(out: Traced, _: Dynamic, value: float, **__: Dynamic) -> Array:
    return copied(value, out.form)


@lowers(aten.scalar_tensor.default)
def _scalar(out: Traced, value: float, **_: Dynamic) -> Array:
    return copied(value, out.form)


@lowers(aten.empty.memory_format, aten.empty_permuted.default)
def _empty(out: Traced, *_: Dynamic, **__: Dynamic) -> Array:
    """Zeros cost nothing where they fuse, and nothing at all where they are overwritten."""
    return copied(0, out.form)


@lowers(aten.empty_strided.default, aten.new_empty_strided.default)
def _empty_strided(out: Traced, *arguments: Dynamic, **_: Dynamic) -> Array:
    steps = zip(out.shape, out.form.strides, arguments[-1], strict=True)
    dense = not out.form.size or all(size == 1 or a == b for size, a, b in steps)
    require(dense, "its strides leave gaps, or overlap")
    return copied(0, out.form)


@lowers(aten.arange.start_step)
def _arange(out: Traced, start: float, end: float, step: float = 1, **_: Dynamic) -> Array:
    """As on PyTorch's CPU, a term is found in f64 and then rounded."""
    form, whole = out.form, type(start) is type(step) is int
    require(whole or form.dtype.is_float, "a range of integers has a start or step that is not")
    return progression(form.size, start, step, form.device, form.dtype)
