"""Pooling, its gradients, and sampling at a grid."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cubelet import ops
from cubelet.array._array import Array
from cubelet.lang.trace import Dynamic
from cubelet.torch._lowering.registry import Traced, aten, library, lowers, per_axis, require

Sizes = Sequence[int]
_BLENDS, _BORDERS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


def _windows(rank: int, size: Sizes, stride: Sizes, *others: Sizes) -> list[tuple[int, ...]]:
    return [per_axis(each, rank) for each in (size, stride or size, *others)]


def _pooled(out: Traced, x: Array, pool: Callable[..., object], *options: Dynamic) -> Array:
    return library(lambda x, out: pool(x, *options, out=out), [out.form], x)[0]


def _maxima(
    out: Traced, x: Array, pool: Callable[..., object], *options: Dynamic
) -> Sequence[Array | None]:
    if not out.is_used(1):
        return [_pooled(out[0], x, pool, *options), None]
    return library(lambda x, out: pool(x, *options, True, out=out), [out[0].form, out[1].form], x)


def _pooling(rank: int) -> None:
    def operator(name: str) -> Dynamic:
        return getattr(aten, name.format(f"pool{rank}d")).default

    def function(kind: str) -> Dynamic:
        return getattr(ops, f"{kind}_pool{rank}d")

    @lowers(operator("max_{}_with_indices"))
    def maxima(
        out: Traced,
        x: Array,
        size: Sizes,
        stride: Sizes = (),
        padding: Sizes = (0,),
        dilation: Sizes = (1,),
        ceil_mode: bool = False,
    ) -> Sequence[Array | None]:
        windows = _windows(rank, size, stride, padding, dilation)
        return _maxima(out, x, function("max"), *windows, ceil_mode)

    @lowers(operator("max_{}_with_indices_backward"))
    def maxima_gradient(
        out: Traced,
        gradient: Array,
        x: Array,
        size: Sizes,
        stride: Sizes,
        padding: Sizes,
        dilation: Sizes,
        ceil_mode: bool,
        indices: Array,
    ) -> Array:
        options = x.shape[-rank:], *_windows(rank, size, stride, padding, dilation), ceil_mode
        return _routed(out, gradient, indices, ops.max_pool_backward, *options)

    @lowers(operator("avg_{}"))
    def means(
        out: Traced,
        x: Array,
        size: Sizes,
        stride: Sizes = (),
        padding: Sizes = (0,),
        *rest: Dynamic,
    ) -> Array:
        require(x.dtype.is_float, "it averages integers")
        return _pooled(out, x, function("avg"), *_windows(rank, size, stride, padding), *rest)

    @lowers(operator("avg_{}_backward"))
    def means_gradient(
        out: Traced,
        gradient: Array,
        x: Array,
        size: Sizes,
        stride: Sizes,
        padding: Sizes,
        *rest: Dynamic,
    ) -> Array:
        options = x.shape[-rank:], *_windows(rank, size, stride, padding), *rest
        return _pooled(out, gradient, ops.avg_pool_backward, *options)

    @lowers(operator("adaptive_max_{}"))
    def adaptive_maxima(out: Traced, x: Array, size: Sizes) -> Sequence[Array | None]:
        return _maxima(out, x, function("adaptive_max"), out[0].shape[-rank:])

    @lowers(operator("adaptive_max_{}_backward"))
    def adaptive_maxima_gradient(out: Traced, gradient: Array, x: Array, indices: Array) -> Array:
        return _routed(out, gradient, indices, ops.adaptive_max_pool_backward, x.shape[-rank:])

    @lowers(operator("_adaptive_avg_{}"))
    def adaptive_means(out: Traced, x: Array, size: Sizes) -> Array:
        require(x.dtype.is_float, "it averages integers")
        return _pooled(out, x, function("adaptive_avg"), out.shape[-rank:])

    @lowers(operator("_adaptive_avg_{}_backward"))
    def adaptive_means_gradient(out: Traced, gradient: Array, x: Array) -> Array:
        require(gradient.size, "its gradient is empty")
        return _pooled(out, gradient, ops.adaptive_avg_pool_backward, x.shape[-rank:])


def _routed(
    out: Traced, gradient: Array, indices: Array, route: Callable[..., object], *options: Dynamic
) -> Array:
    require(gradient.size, "its gradient is empty")
    return library(lambda *xs, out: route(*xs, *options, out=out), [out.form], gradient, indices)[0]


_pooling(2)
_pooling(3)


@lowers(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def _sample(out: Traced, x: Array, grid: Array, blend: int, border: int, corners: bool) -> Array:
    options = _BLENDS[blend], _BORDERS[border], corners
    return library(
        lambda x, grid, out: ops.grid_sample(x, grid, *options, out=out), [out.form], x, grid
    )[0]
