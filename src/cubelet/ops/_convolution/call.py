"""The public convolutions: each checks its arguments and states them as a `Correlation`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from cubelet.devices.tensor import DeviceTensor
from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape, by_stride, require_integers
from cubelet.ops._convolution import strategies
from cubelet.ops._convolution.correlation import Correlation, is_channels_last, split_groups
from cubelet.ops._convolution.geometry import Geometry
from cubelet.ops._copies import copy_into
from cubelet.ops._operands import Operand, operand
from cubelet.ops._output import Output
from cubelet.ops._replaying import operation
from cubelet.runtime.tensors import is_cupy, is_torch

Sizes: TypeAlias = int | Sequence[int]
_FLOATS = (dtypes.f16, dtypes.bf16, dtypes.f32, dtypes.f64)


def _convolution(rank: int) -> Callable[..., Dynamic]:
    def conv(
        input: Dynamic,
        weight: Dynamic,
        bias: Dynamic = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        out: Dynamic = None,
    ) -> Dynamic:
        """Slide filters over an input of shape (batch, channels, *sizes), as PyTorch does.

        The weight has the shape (filters, channels / groups, *taps). The batch may be left out.
        """
        x, w = operand(input, "input"), _weight(weight, rank)
        geometry = Geometry.of(w.shape, stride, padding, dilation, groups)
        shape, b = geometry.output_shape(x.shape), _bias(bias, w.shape[0])
        call = _Call(geometry, out, shape, x, w, b)
        strategies.forward(dataclasses.replace(call.relate(x, w, call.target), bias=b))
        return call.finish()

    conv.__name__ = conv.__qualname__ = f"conv{rank}d"
    return operation(conv)


def _transposed_convolution(rank: int) -> Callable[..., Dynamic]:
    def conv_transpose(
        input: Dynamic,
        weight: Dynamic,
        bias: Dynamic = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
        *,
        out: Dynamic = None,
    ) -> Dynamic:
        """The transpose of a convolution with this weight: each element spreads over the taps.

        The weight has the shape (channels, the result's channels / groups, *taps).
        """
        y, w = operand(input, "input"), _weight(weight, rank)
        geometry = Geometry.of(
            w.shape, stride, require_integers(padding, "padding", 0), dilation, groups
        )
        shape = geometry.transposed_shape(y.shape, output_padding)
        b = _bias(bias, shape[-rank - 1])
        call = _Call(geometry, out, shape, y, w, b)
        strategies.transposed(call.relate(call.target, w, y), b)
        return call.finish()

    conv_transpose.__name__ = conv_transpose.__qualname__ = f"conv_transpose{rank}d"
    return operation(conv_transpose)


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed_convolution, (1, 2, 3))


@operation
def conv_backward_input(
    input_size: Sequence[int],
    weight: Dynamic,
    grad_output: Dynamic,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    out: Dynamic = None,
) -> Dynamic:
    """The gradient for a convolution's input, which had the shape `input_size`."""
    shape, w = require_integers(input_size, "input_size", 0), operand(weight, "weight")
    geometry = Geometry.of(w.shape, stride, padding, dilation, groups)
    y = _gradient(grad_output, geometry.output_shape(shape))
    call = _Call(geometry, out, shape, w, y)
    strategies.transposed(call.relate(call.target, w, y), None)
    return call.finish()


@operation
def conv_backward_weight(
    input: Dynamic,
    weight_size: Sequence[int],
    grad_output: Dynamic,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    out: Dynamic = None,
) -> Dynamic:
    """The gradient for a convolution's weight, which had the shape `weight_size`."""
    x, shape = operand(input, "input"), require_integers(weight_size, "weight_size", 0)
    geometry = Geometry.of(shape, stride, padding, dilation, groups)
    y = _gradient(grad_output, geometry.output_shape(x.shape))
    call = _Call(geometry, out, shape, x, y)
    strategies.weight_gradient(call.relate(x, call.target, y))
    return call.finish()


def _weight(weight: Dynamic, rank: int) -> Operand:
    w = operand(weight, "weight")
    if w.ndim != rank + 2:
        raise LaunchError(f"'weight' must have {rank + 2} axes, not the shape {w.shape}")
    return w


def _bias(bias: Dynamic, channels: int) -> Operand | None:
    b = None if bias is None else operand(bias, "bias")
    if b is not None and b.shape != (channels,):
        raise LaunchError(f"'bias' must have the shape {(channels,)}, not {b.shape}")
    return b


def _gradient(grad_output: Dynamic, shape: Shape) -> Operand:
    y = operand(grad_output, "grad_output")
    if y.shape != shape:
        raise LaunchError(f"'grad_output' must have the convolution's shape {shape}, not {y.shape}")
    return y


class _Call:
    """Kernels fill `target`, which has no gaps. A new one is channels-last if an operand is."""

    def __init__(
        self,
        geometry: Geometry,
        out: Dynamic,
        shape: Shape,
        first: Operand,
        second: Operand,
        bias: Operand | None = None,
    ) -> None:
        self._geometry, self._channel_axis = geometry, 1 - len(geometry.weight)
        inputs = [x for x in (first, second, bias) if x is not None]
        _require_one_type(inputs)
        last = any(is_channels_last(self._image(x)) for x in (first, second))
        self._moved = last and out is None and _has_strides(first.base)
        if self._moved:
            axis = self._channel_axis
            shape = (*shape[:axis], *shape[axis + 1 :], shape[axis])
        self._output = Output(out, shape, first.dtype, inputs)
        self.target = self._output.target
        if self._moved:
            self.target = self.target.move(-1, self._channel_axis)
        self._result = self.target
        order = by_stride(range(len(shape)), self.target.strides)
        if not (in_order := self.target.permute(order)).is_contiguous:
            self.target = self.target.new(in_order.shape).permute(np.argsort(order).tolist())

    def _image(self, x: Operand) -> Operand:
        """With a batch, and its channels on the last axis."""
        return (x if x.ndim == len(self._geometry.weight) else x.expand(0)).move(1, -1)

    def relate(self, x: Operand, w: Operand, y: Operand) -> Correlation:
        filters = split_groups(self._image(w), 0, self._geometry.groups)
        slides, device = self._geometry.slides, self._output.device
        return Correlation(self._image(x), filters, self._image(y), None, slides, device)

    def finish(self) -> Dynamic:
        if self.target is not self._result:
            copy_into(self._result, self.target)
        return self._result.value if self._moved else self._output.finish()


def _has_strides(x: Dynamic) -> bool:
    """Whether its library lets a tensor have its axes in any order."""
    return isinstance(x, np.ndarray | DeviceTensor) or is_torch(x) or is_cupy(x)


def _require_one_type(inputs: Sequence[Operand]) -> None:
    dtype = inputs[0].dtype
    if any(x.dtype is not dtype for x in inputs):
        found = ", ".join(str(x.dtype) for x in inputs)
        raise LaunchError(f"a convolution's tensors must have one type, not {found}")
    if not (dtype.is_integer or dtype in _FLOATS):
        raise LaunchError(f"a convolution takes integers, f16, bf16, f32 or f64, not {dtype}")
