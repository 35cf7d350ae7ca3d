"""The one relation between three tensors that every convolution and gradient is a case of.

    y[n, p, (g, o)] = bias[(g, o)] + the sum over t and c of w[g, o, t, c] * x[n, q, (g, c)]

The pixel p, the tap t and the position q have a coordinate for each spatial axis, on which
q = origin + p * stride + t * dilation. Outside its shape `x` is zero.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cubelet.devices.device import Device
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.ops._axes import Shape
from cubelet.ops._operands import Operand
from cubelet.ops._planning import FREE_BYTES, SIMD_TASKS


class Slide(NamedTuple):
    """How a filter moves along one axis. The dilation may be negative."""

    stride: int
    dilation: int
    origin: int


@dataclass(frozen=True)
class Correlation:
    """The tensors have their axes in the order above, whatever their strides."""

    x: Operand
    w: Operand
    y: Operand
    bias: Operand | None
    slides: tuple[Slide, ...]
    device: Device

    @property
    def groups(self) -> int:
        return self.w.shape[0]

    @property
    def filters(self) -> int:
        """Of one group, as are the channels."""
        return self.w.shape[1]

    @property
    def channels(self) -> int:
        return self.w.shape[-1]

    @property
    def taps(self) -> Shape:
        return self.w.shape[2:-1]

    @property
    def sums(self) -> DType:
        return dtypes.widened(self.x.dtype)

    @property
    def is_padded(self) -> bool:
        """Whether any position lies outside `x`."""
        axes = zip(self.slides, self.x.shape[1:], self.y.shape[1:], self.taps, strict=False)
        for (stride, dilation, origin), size, pixels, taps in axes:
            low, high = sorted((origin, origin + (taps - 1) * dilation))
            if low < 0 or high + (pixels - 1) * stride >= size:
                return True
        return False

    def parts(self, tasks: int, gpu_tasks: int, most: int, result: Operand, room: int = 0) -> int:
        """How many parts to split the sums of so many tasks into.

        Each has a copy of `result`. They may take `room` bytes, or the few that any call may.
        """
        wanted = SIMD_TASKS if self.device.is_simd else gpu_tasks
        fitting = max(room, FREE_BYTES) // (result.size * self.sums.itemsize)
        return max(min(wanted // tasks, most, fitting), 1)


def is_channels_last(x: Operand) -> bool:
    """Whether it has a choice, and its last axis is closer in memory than its spatial ones."""
    spatial = [abs(x.strides[k]) for k in range(1, x.ndim - 1) if x.shape[k] > 1]
    return x.shape[-1] > 1 and 0 < abs(x.strides[-1]) < min(spatial, default=0)


def split_groups(x: Operand, axis: int, groups: int) -> Operand:
    """A view with a new first axis for the groups that `axis` consists of."""
    each = x.shape[axis] // groups
    part = x.narrow(axis, 0, each)
    return part.strided((groups, *part.shape), (each * x.strides[axis], *x.strides))


def phases(of: Correlation, bias: Operand | None) -> Iterator[Correlation]:
    """The transpose, which writes `x` from `y`, as correlations that multiply no inserted zeros.

    Positions that are a stride apart meet the same taps. Those that meet none are left out.
    """
    swapped = of.w.permute([0, of.w.ndim - 1, *range(2, of.w.ndim - 1), 1])
    axes = map(_phases_of_axis, of.slides, of.x.shape[1:], of.taps)
    for phase in itertools.product(*axes):
        x, w = of.x, swapped
        for axis, (positions, taps, _) in enumerate(phase, 1):
            x, w = _taken(x, axis, positions), _taken(w, axis + 1, taps)
        yield Correlation(of.y, w, x, bias, tuple(slide for *_, slide in phase), of.device)


def _phases_of_axis(slide: Slide, size: int, taps: int) -> Iterator[tuple[range, range, Slide]]:
    common = math.gcd(slide.stride, slide.dilation)
    period = slide.stride // common
    for tap in range(min(period, taps)):
        pixel, position = divmod(slide.origin + tap * slide.dilation, slide.stride)
        if position < size:
            back = Slide(1, -slide.dilation // common, -pixel)
            yield range(position, size, slide.stride), range(tap, taps, period), back


def _taken(x: Operand, axis: int, places: range) -> Operand:
    return x.narrow(axis, places.start, len(places), places.step if len(places) > 1 else 1)
