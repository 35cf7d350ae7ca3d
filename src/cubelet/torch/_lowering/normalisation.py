"""Softmax and the norms. They are written out, so that they fuse with their neighbours."""

from __future__ import annotations

from collections.abc import Sequence

from cubelet.array import _elementwise as each
from cubelet.array import _statistics as statistics
from cubelet.array._array import Array
from cubelet.array._operations import converted
from cubelet.array._views import reshape
from cubelet.std import maths
from cubelet.torch._lowering.pointwise import mapped
from cubelet.torch._lowering.reductions import axes, moments, wide
from cubelet.torch._lowering.registry import Traced, aten, decomposed, lowers

decomposed(
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit.no_stats,
    aten._batch_norm_no_update,
    aten._batch_norm_with_update_functional,
    aten.batch_norm_backward,
)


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
    centred, variance, mean = moments(x, tuple(range(-len(shape), 0)))
    scale = _inverse_deviation(variance, eps)
    return [_affine(centred * scale, weight, bias), mean, scale]


@lowers(aten.native_group_norm.default)
def _group_norm(
    out: Traced,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> list[Array]:
    split = groups, channels // groups
    centred, variance, mean = moments(reshape(x, (batch, *split, pixels)), (2, 3))
    scale = _inverse_deviation(variance, eps)
    weight, bias = (None if v is None else reshape(v, (*split, 1)) for v in (weight, bias))
    found = _affine(centred * scale, weight, bias), mean, scale
    return [reshape(v, out[k].shape) for k, v in enumerate(found)]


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
