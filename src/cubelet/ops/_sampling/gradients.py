"""The gradients of pooling. `spatial_size` is the lengths of the pooled axes alone."""

from __future__ import annotations

from collections.abc import Sequence

from cubelet.errors import LaunchError
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape, require_integers
from cubelet.ops._copies import fill
from cubelet.ops._operands import Operand, operand
from cubelet.ops._replaying import operation
from cubelet.ops._sampling.pooling import Sizes, adaptive_windows, divisor_of, zero
from cubelet.ops._sampling.reducers import LargestGradient, MeanGradient, Reducer
from cubelet.ops._sampling.results import outputs_like, require_floats
from cubelet.ops._sampling.sliding import slide
from cubelet.ops._sampling.windows import Window, pooling_windows


def _read(grad_output: Dynamic, spatial_size: Sizes) -> tuple[Operand, Shape]:
    gradient = require_floats(operand(grad_output, "grad_output"), "grad_output")
    lengths = require_integers(spatial_size, "spatial_size", 1)
    if not 0 < len(lengths) <= min(gradient.ndim, 3):
        raise LaunchError(
            f"'spatial_size' must be the lengths of the 1 to 3 pooled axes, not {spatial_size!r} "
            f"for 'grad_output' of shape {gradient.shape}"
        )
    return gradient, lengths


def _spread(
    reducer: Reducer, windows: Sequence[Window], sources: list[Operand], out: Dynamic
) -> Dynamic:
    gradient, counts = sources[0], tuple(window.windows for window in windows)
    if gradient.shape[-len(counts) :] != counts:
        raise LaunchError(
            f"these windows give a result that ends in {counts}, "
            f"but 'grad_output' has the shape {gradient.shape}"
        )
    shape = *gradient.shape[: -len(counts)], *(window.length for window in windows)
    (result,) = outputs_like(out, shape, [gradient.dtype], sources)
    if not gradient.size:
        fill(result.target, 0)
    slide(result.device, reducer, windows, result.target, sources, backward=True)
    return result.finish()


def _to_largest(
    gradient: Operand, indices: Dynamic, windows: Sequence[Window], out: Dynamic
) -> Dynamic:
    chosen = operand(indices, "indices")
    if not chosen.dtype.is_integer or chosen.shape != gradient.shape:
        raise LaunchError(
            f"'indices' must be integers of shape {gradient.shape}, "
            f"not {chosen.dtype} of shape {chosen.shape}"
        )
    return _spread(LargestGradient(zero(gradient.dtype)), windows, [gradient, chosen], out)


@operation
def max_pool_backward(
    grad_output: Dynamic,
    indices: Dynamic,
    spatial_size: Sizes,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    out: Dynamic = None,
) -> Dynamic:
    """The gradient for the input of `max_pool1d`, `2d` or `3d`, given the indices it returned."""
    gradient, lengths = _read(grad_output, spatial_size)
    windows = pooling_windows(lengths, kernel_size, stride, padding, dilation, ceil_mode)
    return _to_largest(gradient, indices, windows, out)


@operation
def avg_pool_backward(
    grad_output: Dynamic,
    spatial_size: Sizes,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: Dynamic = None,
) -> Dynamic:
    """The gradient for the input of `avg_pool1d`, `2d` or `3d`."""
    gradient, lengths = _read(grad_output, spatial_size)
    windows = pooling_windows(
        lengths, kernel_size, stride, padding, 1, ceil_mode, count_include_pad
    )
    reducer = MeanGradient(zero(gradient.dtype), divisor_of(divisor_override))
    return _spread(reducer, windows, [gradient], out)


@operation
def adaptive_max_pool_backward(
    grad_output: Dynamic, indices: Dynamic, spatial_size: Sizes, *, out: Dynamic = None
) -> Dynamic:
    """The gradient for the input of adaptive max pooling, given the indices it returned."""
    gradient, lengths = _read(grad_output, spatial_size)
    windows = adaptive_windows(lengths, gradient.shape[-len(lengths) :])
    return _to_largest(gradient, indices, windows, out)


@operation
def adaptive_avg_pool_backward(
    grad_output: Dynamic, spatial_size: Sizes, *, out: Dynamic = None
) -> Dynamic:
    """The gradient for the input of adaptive average pooling."""
    gradient, lengths = _read(grad_output, spatial_size)
    windows = adaptive_windows(lengths, gradient.shape[-len(lengths) :])
    return _spread(MeanGradient(zero(gradient.dtype), None), windows, [gradient], out)
