"""The public normalisations."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape, require_axis, require_integer, require_integers
from cubelet.ops._copies import reshaped
from cubelet.ops._map import map_into
from cubelet.ops._normalisation.call import normalise
from cubelet.ops._normalisation.norms import Softmax, Standard, moments, standardise
from cubelet.ops._numbers import floating, numeric, require_dtype, scalar, working_type
from cubelet.ops._operands import Operand, operand
from cubelet.ops._output import Output, require_apart
from cubelet.ops._replaying import operation
from cubelet.ops._results import require_output
from cubelet.ops._transposing import converted


def _softmax(x: Dynamic, axis: int, dtype: Dynamic, out: Dynamic, *, logarithm: bool) -> Dynamic:
    source = floating(x, "x") if dtype is None else numeric(x, "x")
    if not (kind := require_dtype(dtype, source.dtype)).is_float:
        raise LaunchError(f"'dtype' must be a float type, not {kind}")
    along = require_axis(axis, source.shape)
    result = Output(out, source.shape, kind, [source], in_place=True)
    if kind is not source.dtype:
        map_into(converted, result.target, source, kind)
        source = result.target
    normalise(Softmax(logarithm), result.target, source, (along,), None, None)
    return result.finish()


@operation
def softmax(
    x: Dynamic, /, axis: int = -1, dtype: Dynamic = None, *, out: Dynamic = None
) -> Dynamic:
    """`exp(x) / sum(exp(x))` along an axis, without overflow."""
    return _softmax(x, axis, dtype, out, logarithm=False)


@operation
def log_softmax(
    x: Dynamic, /, axis: int = -1, dtype: Dynamic = None, *, out: Dynamic = None
) -> Dynamic:
    """The logarithm of `softmax`, without underflow."""
    return _softmax(x, axis, dtype, out, logarithm=True)


def _parameters(shape: Shape, **given: Dynamic) -> list[Operand | None]:
    found = [None if value is None else floating(value, name) for name, value in given.items()]
    for name, x in zip(given, found, strict=True):
        if x is not None and x.shape != shape:
            raise LaunchError(f"'{name}' must have the shape {shape}, not {x.shape}")
    return found


def _output(out: Dynamic, x: Operand, parameters: Sequence[Operand | None]) -> Output:
    # A parameter that has the shape of `x` is used once an element too, so `out` may be it.
    return Output(out, x.shape, x.dtype, [x, *parameters], in_place=True)


def _over_last_axes(
    x: Operand,
    norm: Standard,
    normalized_shape: Dynamic,
    weight: Dynamic,
    bias: Dynamic,
    out: Dynamic,
) -> Dynamic:
    shape = require_integers(normalized_shape, "normalized_shape")
    if not shape or x.shape[-len(shape) :] != shape:
        raise LaunchError(f"'normalized_shape' is {shape}, which is not the end of {x.shape}")
    parameters = _parameters(shape, weight=weight, bias=bias)
    result = _output(out, x, parameters)
    normalise(norm, result.target, x, tuple(range(x.ndim - len(shape), x.ndim)), *parameters)
    return result.finish()


@operation
def layer_norm(
    x: Dynamic,
    /,
    normalized_shape: int | Sequence[int],
    weight: Dynamic = None,
    bias: Dynamic = None,
    eps: float = 1e-5,
    *,
    out: Dynamic = None,
) -> Dynamic:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axes, of this shape."""
    source = floating(x, "x")
    norm = Standard(True, scalar(eps, working_type(source.dtype), "eps"))
    return _over_last_axes(source, norm, normalized_shape, weight, bias, out)


@operation
def rms_norm(
    x: Dynamic,
    /,
    normalized_shape: int | Sequence[int],
    weight: Dynamic = None,
    eps: float | None = None,
    *,
    out: Dynamic = None,
) -> Dynamic:
    """`x / sqrt(mean(x * x) + eps) * weight`. By default `eps` is that of f32, or of f64."""
    source = floating(x, "x")
    dtype: Dynamic = working_type(source.dtype)
    norm = Standard(False, scalar(np.finfo(dtype.dtype).eps if eps is None else eps, dtype, "eps"))
    return _over_last_axes(source, norm, normalized_shape, weight, None, out)


def _with_channels(x: Dynamic) -> Operand:
    source = floating(x, "x")
    if source.ndim < 2:
        raise LaunchError(
            f"'x' needs a batch axis and a channel axis, but its shape is {source.shape}"
        )
    return source


@operation
def group_norm(
    x: Dynamic,
    /,
    num_groups: int,
    weight: Dynamic = None,
    bias: Dynamic = None,
    eps: float = 1e-5,
    *,
    out: Dynamic = None,
) -> Dynamic:
    """Standardises each group of channels in each sample. `x` is (batch, channels, ...)."""
    source, groups = _with_channels(x), require_integer(num_groups, "num_groups", 1)
    (batch, channels, *rest), small = source.shape, scalar(eps, working_type(source.dtype), "eps")
    if channels % groups:
        raise LaunchError(f"{channels} channels cannot be split into {groups} groups")
    parameters = _parameters((channels,), weight=weight, bias=bias)
    result, split = _output(out, source, parameters), (groups, channels // groups)
    if source.size:
        target, grouped = (reshaped(v, (batch, *split, *rest)) for v in (result.target, source))
        mean, variance = moments(grouped, tuple(range(2, grouped.ndim)))
        affine = [v and reshaped(v, split + (1,) * len(rest)) for v in parameters]
        standardise(target, grouped, (mean, variance), small, *affine)
    return result.finish()


@func
def _updated(running: Dynamic, latest: Dynamic, kept: Dynamic, share: Dynamic) -> Dynamic:
    return running * kept + latest * share


@operation
def batch_norm(
    x: Dynamic,
    /,
    running_mean: Dynamic,
    running_var: Dynamic,
    weight: Dynamic = None,
    bias: Dynamic = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    out: Dynamic = None,
) -> Dynamic:
    """Standardises each channel of `x`, which is (batch, channels, ...), by the running statistics.

    With `training` it uses the batch's own, and moves any running ones towards them in place.
    """
    source = _with_channels(x)
    dtype, channels = working_type(source.dtype), source.shape[1:2]
    small, share = scalar(eps, dtype, "eps"), float(scalar(momentum, dtypes.f64, "momentum"))
    given = _parameters(
        channels, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    mean, variance, *affine = (
        v and reshaped(v, channels + (1,) * (source.ndim - 2)) for v in given
    )
    if (mean is None) != (variance is None) or (mean is None and not training):
        raise LaunchError(
            "'running_mean' and 'running_var' go together, and only training can do without"
        )
    axes = (0, *range(2, source.ndim))
    result, count = _output(out, source, given), math.prod(source.shape[k] for k in axes)
    if training and count == 1:
        raise LaunchError(
            f"training needs more than one value a channel, but the shape is {source.shape}"
        )
    running = [v for v in (mean, variance) if v is not None and training]
    for v, name in zip(running, ("running_mean", "running_var"), strict=False):
        require_output(v.base, channels, None, name)
    if running:
        require_apart(
            [*running, *([] if out is None else [operand(out, "out")])],
            "'running_mean', 'running_var' and 'out'",
        )
    if source.size:
        if training:
            mean, variance = (v.select(0, 0) for v in moments(source, axes))
        assert mean is not None and variance is not None
        standardise(result.target, source, (mean, variance), small, *affine)
        # The running variance is the unbiased one.
        for v, latest, bessel in zip(
            running, (mean, variance), (1, count / max(count - 1, 1)), strict=False
        ):
            map_into(_updated, v, v, latest, 1 - share, share * bessel)
    return result.finish()
