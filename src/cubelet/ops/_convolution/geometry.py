"""Checks a convolution's options against its weight, and relates the shapes of its two images."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from cubelet.errors import LaunchError
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape, per_axis, require_integer
from cubelet.ops._convolution.correlation import Slide


def _option(value: Dynamic, name: str, rank: int, least: int) -> Shape:
    if max(values := per_axis(value, name, rank, least)) >= 1 << 31:
        raise LaunchError(f"'{name}' must be less than 2**31, not {value!r}")
    return values


@dataclass(frozen=True)
class Geometry:
    """Of the forward convolution. `reach` is how far the last tap is from the first."""

    weight: Shape
    groups: int
    strides: Shape
    dilations: Shape
    reach: Shape
    # The zeros of both ends together. An odd one goes at the far end.
    padding: Shape

    @staticmethod
    def of(
        weight: Shape, stride: Dynamic, padding: Dynamic, dilation: Dynamic, groups: Dynamic
    ) -> Geometry:
        rank, count = len(weight) - 2, require_integer(groups, "groups", 1)
        if rank not in (1, 2, 3) or 0 in weight[2:]:
            raise LaunchError(
                f"a weight has two axes of channels and 1 to 3 of taps, not the shape {weight}"
            )
        if weight[0] % count:
            raise LaunchError(f"{count} groups do not divide axis 0 of a weight of shape {weight}")
        strides = _option(stride, "stride", rank, 1)
        dilations = _option(dilation, "dilation", rank, 1)
        reach = tuple((taps - 1) * step for taps, step in zip(weight[2:], dilations, strict=True))
        if not isinstance(padding, str):
            zeros = tuple(2 * each for each in _option(padding, "padding", rank, 0))
        elif padding not in ("same", "valid"):
            raise LaunchError(f"'padding' must be integers, 'same' or 'valid', not {padding!r}")
        elif padding == "same" and max(strides) > 1:
            raise LaunchError(f"padding='same' needs a stride of 1, not {stride!r}")
        else:
            zeros = reach if padding == "same" else (0,) * rank
        return Geometry(weight, count, strides, dilations, reach, zeros)

    @property
    def slides(self) -> tuple[Slide, ...]:
        origins = (-(zeros // 2) for zeros in self.padding)
        return tuple(map(Slide, self.strides, self.dilations, origins))

    def _split(self, shape: Shape, channels: int) -> tuple[Shape, Shape]:
        """An input's batch, which it need not have, and its spatial sizes."""
        rank = len(self.strides)
        problem = f"an input of shape {shape} does not suit a weight of shape {self.weight}"
        if len(shape) - rank not in (1, 2):
            raise LaunchError(f"{problem}: it needs {rank + 2} axes, or {rank + 1} with no batch")
        if shape[-rank - 1] != channels:
            raise LaunchError(f"{problem} with groups={self.groups}: it needs {channels} channels")
        return shape[: -rank - 1], shape[-rank:]

    def output_shape(self, shape: Shape) -> Shape:
        batch, sizes = self._split(shape, self.weight[1] * self.groups)
        padded = tuple(size + zeros for size, zeros in zip(sizes, self.padding, strict=True))
        axes = zip(padded, self.reach, self.strides, strict=True)
        pixels = [(size - reach - 1) // stride + 1 for size, reach, stride in axes]
        if min(pixels) < 1:
            spans = tuple(reach + 1 for reach in self.reach)
            raise LaunchError(f"a filter that spans {spans} does not fit a padded size of {padded}")
        return *batch, self.weight[0], *pixels

    def transposed_shape(self, shape: Shape, output_padding: Dynamic) -> Shape:
        batch, pixels = self._split(shape, self.weight[0])
        extra = _option(output_padding, "output_padding", len(pixels), 0)
        if any(map(operator.ge, extra, map(max, self.strides, self.dilations))):
            raise LaunchError(
                f"'output_padding' must be less than the stride or the dilation, not {extra}"
            )
        axes = zip(pixels, self.strides, self.reach, self.padding, extra, strict=True)
        sizes = tuple((n - 1) * step + reach + 1 - cut + more for n, step, reach, cut, more in axes)
        if min(sizes) < 1:
            raise LaunchError(f"an input of shape {shape} would give a result of size {sizes}")
        return *batch, self.weight[1] * self.groups, *sizes
