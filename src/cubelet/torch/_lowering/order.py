"""Scans, sorting, selecting and searching."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from cubelet import ops
from cubelet.array import _statistics as statistics
from cubelet.array._array import Array
from cubelet.array._forms import fresh
from cubelet.array._operations import converted, copied
from cubelet.array._views import reshape
from cubelet.lang import dtypes
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.positions import coords
from cubelet.ops._numbers import position_type, working_type
from cubelet.runtime.kernel import kernel
from cubelet.std import floats, maths
from cubelet.torch._lowering.indexing import gathered, with_an_axis
from cubelet.torch._lowering.layout import along
from cubelet.torch._lowering.pointwise import cast, chosen, common_type, compared, mapped
from cubelet.torch._lowering.registry import Traced, aten, library, lowers, require


def _on_lines(
    function: Callable[..., object], results: Sequence[Traced], x: Array, axis: int
) -> list[Array]:
    """A function of the library, whose results have the axes of `x`."""
    forms = [each.form if x.ndim else fresh(x.device, each.dtype, (1,)) for each in results]
    found = library(functools.partial(function, axis=axis), forms, with_an_axis(x))
    return [reshape(v, each.shape) for v, each in zip(found, results, strict=True)]


def _running(total: Callable[..., object], overload: Dynamic) -> None:
    @lowers(overload)
    def _(out: Traced, x: Array, dim: int, dtype: Dynamic = None) -> Array:
        require(out.dtype is not dtypes.bool_, "its totals are bools")
        return _on_lines(functools.partial(total, dtype=out.dtype), [out], cast(x, out.dtype), dim)[
            0
        ]


_running(ops.cumulative_sum, aten.cumsum.default)
_running(ops.cumulative_prod, aten.cumprod.default)


@lowers(aten.logcumsumexp.default)
def _running_logsumexp(out: Traced, x: Array, dim: int) -> Array:
    scan = functools.partial(ops.scan, maths.logaddexp, identity=-math.inf)
    return _on_lines(scan, [out], x, dim)[0]


@lowers(aten.cummax.default)
def _running_max(out: Traced, x: Array, dim: int) -> list[Array]:
    return _on_lines(ops.cummax, [out[0], out[1]], x, dim)


@lowers(aten.cummin.default)
def _running_min(out: Traced, x: Array, dim: int) -> list[Array]:
    return _on_lines(ops.cummin, [out[0], out[1]], x, dim)


def _ranking(x: Array, axis: int, descending: bool = False) -> Array:
    """Where each element of a stable sort comes from."""
    rank = functools.partial(ops.argsort, axis=axis, descending=descending)
    return library(rank, [fresh(x.device, position_type(x.device), x.shape)], x)[0]


@lowers(aten.sort.default, aten.sort.stable)
def _sort(
    out: Traced, x: Array, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> list[Array | None]:
    if not out.is_used(1):
        return [
            *_on_lines(functools.partial(ops.sort, descending=descending), [out[0]], x, dim),
            None,
        ]
    order = _ranking(with_an_axis(x), dim, descending)
    return [reshape(v, x.shape) for v in (gathered(with_an_axis(x), order, dim), order)]


@lowers(aten.topk.default)
def _top(
    out: Traced, x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Array]:
    require(x.ndim or k == 1, "it takes nothing from a tensor with no axes")
    return _on_lines(functools.partial(ops.topk, k=k, largest=largest), [out[0], out[1]], x, dim)


def _ranked(x: Array, axis: int, order: Array, shape: Sequence[int]) -> list[Array]:
    return [reshape(v, shape) for v in (gathered(x, order, axis), order)]


@lowers(aten.kthvalue.default)
def _kth(out: Traced, x: Array, k: int, dim: int = -1, keepdim: bool = False) -> list[Array]:
    x = with_an_axis(x)
    require(1 <= k <= x.shape[dim], "its rank is out of range")
    return _ranked(x, dim, along(_ranking(x, dim), dim, slice(k - 1, k)), out[0].shape)


def _median(skips_nan: bool, packet: Dynamic) -> None:
    def middle(x: Array, axis: int, shape: Sequence[int]) -> list[Array]:
        """The lower of two. NaNs come last in a ranking, so the first follows all the numbers."""
        require(length := x.shape[axis], "it has no elements")
        order = _ranking(x, axis)
        if not x.dtype.is_float:
            return _ranked(
                x, axis, along(order, axis, slice((length - 1) // 2, None, length)), shape
            )
        is_number = ~compared(floats.isnan, working_type(x.dtype), x)
        count = statistics.sum(is_number, axis=axis, dtype=order.dtype, keepdims=True)
        if skips_nan:
            rank = mapped(operator.rshift, order.dtype, count - (count > 0), 1)
        else:
            rank = chosen(count < length, count, (length - 1) // 2, order.dtype)
        return _ranked(x, axis, gathered(order, rank, axis), shape)

    @lowers(packet.default)
    def of_all(out: Traced, x: Array) -> Array:
        return middle(reshape(x, (x.size,)), 0, ())[0]

    @lowers(packet.dim)
    def of_lines(out: Traced, x: Array, dim: int, keepdim: bool = False) -> list[Array]:
        return middle(with_an_axis(x), dim, out[0].shape)


_median(False, aten.median)
_median(True, aten.nanmedian)


@kernel
def _search(edges: Tensor, values: Tensor, right: Comptime[bool], out: Tensor) -> None:
    """Unlike the library's, it takes a batch, and steps past a NaN as PyTorch's does."""
    at = coords()
    value, low, high = values[at], 0, edges.shape[1]
    while low < high:
        middle = low + (high - low) // 2
        edge = edges[at[0], middle]
        if edge > value if right else edge >= value:
            high = middle
        else:
            low = middle + 1
    out[at] = low


def _searched(out: Traced, edges: Array, values: Array | float, right: bool, dtype: DType) -> Array:
    lines = math.prod(edges.shape[:-1])
    if not (edges.size and out.form.size):
        return copied(0, out.form)
    if not isinstance(values, Array):
        values = copied(values, fresh(edges.device, dtype, ()))
    edges, values = (reshape(converted(x, dtype), (lines, -1)) for x in (edges, values))
    (found,) = library(
        lambda edges, values, out: _search.over(tuple(out.shape))(edges, values, right, out),
        [fresh(edges.device, out.dtype, values.shape)],
        edges,
        values,
    )
    return reshape(found, out.shape)


@lowers(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _searchsorted(
    out: Traced,
    edges: Array,
    values: Array | float,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    edges = edges if sorter is None else gathered(edges, sorter, -1)
    return _searched(out, edges, values, right or side == "right", common_type(out, edges, values))


@lowers(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize(
    out: Traced, values: Array | float, edges: Array, out_int32: bool = False, right: bool = False
) -> Array:
    require(edges.ndim == 1, "its boundaries are not a vector")
    return _searched(out, edges, values, right, common_type(out, values, edges))
