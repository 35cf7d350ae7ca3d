"""Reductions and normalisations. The latter are written out, so that they fuse with others."""

from __future__ import annotations

from collections.abc import Sequence

from cubelet.array import _elementwise as each
from cubelet.array import _statistics as statistics
from cubelet.array._array import Array
from cubelet.array._operations import converted
from cubelet.array._views import reshape
from cubelet.lang.trace import Dynamic
from cubelet.ops._numbers import working_type
from cubelet.std import maths
from cubelet.torch._lowering.pointwise import mapped
from cubelet.torch._lowering.registry import Traced, aten, lowers

Dims = int | Sequence[int] | None


def axes(x: Array, dim: Dims) -> tuple[int, ...] | None:
    """To PyTorch no axes are all of them, and a tensor with none has an axis 0."""
    return (
        None
        if dim is None or not x.ndim
        else (dim,)
        if isinstance(dim, int)
        else tuple(dim) or None
    )


def wide(x: Array) -> Array:
    return converted(x, working_type(x.dtype))


@lowers(aten.sum.dim_IntList)
def _sum(out: Traced, x: Array, dim: Dims, keepdim: bool = False, dtype: Dynamic = None) -> Array:
    return statistics.sum(
        converted(x, out.dtype), axis=axes(x, dim), dtype=out.dtype, keepdims=keepdim
    )


@lowers(aten.mean.dim)
def _mean(out: Traced, x: Array, dim: Dims, keepdim: bool = False, dtype: Dynamic = None) -> Array:
    return statistics.mean(converted(x, out.dtype), axis=axes(x, dim), keepdims=keepdim)


@lowers(aten.amax.default)
def _largest(out: Traced, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return statistics.max(x, axis=axes(x, dim), keepdims=keepdim)


@lowers(aten.any.dim)
def _any(out: Traced, x: Array, dim: int, keepdim: bool = False) -> Array:
    return statistics.any(x, axis=axes(x, dim), keepdims=keepdim)


def _shifted(x: Array, dim: int) -> Array:
    x = wide(x)
    return x - statistics.max(x, axis=axes(x, dim), keepdims=True) if x.size else x


@lowers(aten._softmax.default)
def _softmax(out: Traced, x: Array, dim: int, half_to_float: bool) -> Array:
    powers = each.exp(_shifted(x, dim))
    return powers * (1 / statistics.sum(powers, axis=axes(x, dim), keepdims=True))


@lowers(aten._log_softmax.default)
def _log_softmax(out: Traced, x: Array, dim: int, half_to_float: bool) -> Array:
    shifted = _shifted(x, dim)
    return shifted - each.log(statistics.sum(each.exp(shifted), axis=axes(x, dim), keepdims=True))


def _inverse_deviation(variance: Array, eps: float) -> Array:
    return mapped(maths.rsqrt, variance.dtype, variance + eps, costly=True)


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * converted(weight, x.dtype)
    return x if bias is None else x + converted(bias, x.dtype)


@lowers(aten.native_layer_norm.default)
def _layer_norm(
    out: Traced,
    x: Array,
    shape: Sequence[int],
    weight: Array | None,
    bias: Array | None,
    eps: float,
) -> list[Array]:
    x, last = wide(x), tuple(range(-len(shape), 0))
    mean = statistics.mean(x, axis=last, keepdims=True)
    centred = x - mean
    scale = _inverse_deviation(statistics.mean(centred * centred, axis=last, keepdims=True), eps)
    return [_affine(centred * scale, weight, bias), mean, scale]


@lowers(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(
    out: Traced,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    variance: Array,
    momentum: float,
    eps: float,
) -> list[Array]:
    x, shape = wide(x), (-1, *[1] * (x.ndim - 2))
    scale = _inverse_deviation(converted(variance, x.dtype), eps)
    centred = x - reshape(converted(mean, x.dtype), shape)
    factor = reshape(_affine(scale, weight, None), shape)
    result = _affine(centred, factor, None if bias is None else reshape(bias, shape))
    # Only a card's kernel gives the statistics back.
    return [result, *(v if out[k].shape == v.shape else v[:0] for k, v in ((1, mean), (2, scale)))]
