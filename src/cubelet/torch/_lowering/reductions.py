"""Reductions, which fuse with what comes before and after them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from cubelet.array import _statistics as statistics
from cubelet.array._array import Array
from cubelet.array._operations import converted
from cubelet.array._views import reshape
from cubelet.lang import dtypes
from cubelet.lang.trace import Dynamic
from cubelet.ops._numbers import working_type
from cubelet.std import floats, maths
from cubelet.torch._lowering.pointwise import cast, compared, mapped
from cubelet.torch._lowering.registry import Traced, aten, decomposed, lowers

Dims = int | Sequence[int] | None
Axes = tuple[int, ...] | None
Reduction = Callable[..., Array]

decomposed(aten.dist)


def axes(x: Array, dim: Dims) -> Axes:
    """To PyTorch no axes are all of them, and a tensor with none has an axis 0."""
    if dim is None or not x.ndim:
        return None
    return (dim,) if isinstance(dim, int) else tuple(dim) or None


def wide(x: Array) -> Array:
    return converted(x, working_type(x.dtype))


def _total(total: Reduction, of_bools: Reduction, *operators: Dynamic) -> None:
    @lowers(*operators)
    def _(out: Traced, x: Array, dim: Dims = None, keepdim: bool = False, **_: Dynamic) -> Array:
        x, along = cast(x, out.dtype), axes(x, dim)
        if out.dtype is dtypes.bool_:
            return of_bools(x, axis=along, keepdims=keepdim)
        return total(x, axis=along, dtype=out.dtype, keepdims=keepdim)


def _extreme(name: str, value: Reduction, position: Reduction) -> None:
    @lowers(getattr(aten, f"a{name}").default, getattr(aten, name).default)
    def values(out: Traced, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
        return value(x, axis=axes(x, dim), keepdims=keepdim)

    @lowers(getattr(aten, f"arg{name}").default)
    def positions(out: Traced, x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
        return position(x, axis=dim if x.ndim else None, keepdims=keepdim)

    @lowers(getattr(aten, name).dim)
    def both(out: Traced, x: Array, *where: Dynamic) -> list[Array | None]:
        return [values(out, x, *where), positions(out, x, *where) if out.is_used(1) else None]


_total(statistics.sum, statistics.any, aten.sum.dim_IntList)
_total(statistics.prod, statistics.all, aten.prod.default, aten.prod.dim_int)
_extreme("max", statistics.max, statistics.argmax)
_extreme("min", statistics.min, statistics.argmin)


@lowers(aten.mean.default, aten.mean.dim)
def _mean(out: Traced, x: Array, dim: Dims = None, keepdim: bool = False, **_: Dynamic) -> Array:
    return statistics.mean(converted(x, out.dtype), axis=axes(x, dim), keepdims=keepdim)


@lowers(aten.any.default, aten.any.dim, aten.any.dims)
def _any(out: Traced, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    """Unlike the others, it takes an empty list to mean no axes."""
    along = () if isinstance(dim, Sequence) and not dim else axes(x, dim)
    return statistics.any(converted(x, dtypes.bool_), axis=along, keepdims=keepdim)


def moments(x: Array, along: Axes, correction: float = 0) -> tuple[Array, Array, Array]:
    """The distances from the mean, the variance and the mean. The last two keep every axis."""
    x = wide(x)
    count = x.size if along is None else math.prod(x.shape[axis] for axis in along)
    mean = statistics.mean(x, axis=along, keepdims=True)
    centred = x - mean
    squares = statistics.sum(centred * centred, axis=along, keepdims=True)
    return centred, mapped(operator.truediv, x.dtype, squares, max(count - correction, 0)), mean


@lowers(aten.var_mean.correction)
def _variance_and_mean(
    out: Traced, x: Array, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> list[Array]:
    found = moments(x, axes(x, dim), 1 if correction is None else correction)
    return [reshape(v, out[0].shape) for v in found[1:]]


@lowers(aten.var.correction)
def _variance(
    out: Traced, x: Array, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Array:
    return reshape(moments(x, axes(x, dim), 1 if correction is None else correction)[1], out.shape)


@lowers(aten.linalg_vector_norm.default)
def _norm(
    out: Traced, x: Array, order: float = 2, dim: Dims = None, keepdim: bool = False, **_: Dynamic
) -> Array:
    dtype, along = working_type(out.dtype), axes(x, dim)
    x = mapped(floats.abs, dtype, x)
    if math.isinf(order):
        return (statistics.max if order > 0 else statistics.min)(x, axis=along, keepdims=keepdim)

    def total(terms: Array) -> Array:
        return statistics.sum(converted(terms, dtype), axis=along, keepdims=keepdim)

    if order in (0, 1):
        return total(x if order else compared(operator.ne, dtype, x, 0))
    if order == 2:
        return mapped(floats.sqrt, dtype, total(x * x))
    powers = total(mapped(maths.power, dtype, x, order, costly=True))
    return mapped(maths.power, dtype, powers, 1 / order, costly=True)


@lowers(aten._cdist_forward.default)
def _distances(out: Traced, a: Array, b: Array, order: float, mode: int | None) -> Array:
    a, b = (
        reshape(a, (*a.shape[:-1], 1, a.shape[-1])),
        reshape(b, (*b.shape[:-2], 1, *b.shape[-2:])),
    )
    return _norm(out, wide(a) - wide(b), order, -1)
