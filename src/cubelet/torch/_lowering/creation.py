"""Operators that read no tensor's elements."""

from __future__ import annotations

from cubelet.array._array import Array
from cubelet.array._forms import fresh
from cubelet.array._operations import copied
from cubelet.lang import dtypes
from cubelet.lang.annotations import Tensor
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.positions import ABSOLUTE_POS
from cubelet.ops._numbers import count_type
from cubelet.runtime.kernel import kernel
from cubelet.torch._lowering.pointwise import mapped
from cubelet.torch._lowering.registry import Traced, aten, library, lowers, require


@lowers(aten.full.default, aten.full_like.default)
def _full(out: Traced, _: Dynamic, value: float, **__: Dynamic) -> Array:
    return copied(value, out.form)


@lowers(aten.scalar_tensor.default)
def _scalar(out: Traced, value: float, **_: Dynamic) -> Array:
    return copied(value, out.form)


@lowers(
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.empty_permuted.default,
    aten.new_empty_strided.default,
)
def _empty(out: Traced, *_: Dynamic, **__: Dynamic) -> Array:
    """Zeros cost nothing where they fuse, and nothing at all where they are overwritten."""
    return copied(0, out.form)


@kernel
def _count(out: Tensor) -> None:
    out[ABSOLUTE_POS] = ABSOLUTE_POS


@func
def _term(position: Dynamic, start: Dynamic, step: Dynamic) -> Dynamic:
    return start + step * position


@lowers(aten.arange.start_step)
def _arange(out: Traced, start: float, end: float, step: float = 1, **_: Dynamic) -> Array:
    """As on PyTorch's CPU, a term is found in f64 and then rounded."""
    form, whole = out.form, type(start) is type(step) is int
    require(whole or form.dtype.is_float, "a range of integers has a start or step that is not")
    plain = start == 0 and step == 1
    kind = form.dtype if plain and form.dtype.is_integer else count_type(form.size)
    (found,) = library(
        lambda out: _count.over(len(out))(out), [fresh(form.device, kind, form.shape)]
    )
    wide = dtypes.f64 if form.dtype.is_float else dtypes.i64
    working = wide if form.device.supports(wide) else dtypes.widened(form.dtype)
    return found if plain else mapped(_term, working, found, start, step)
