"""The windows along one axis, as a caller describes them, and the taps that walk them.

Forwards, each window reads its elements. Backwards, each element reads the windows that hold it,
so that a gradient is a gather too, and needs no atomics.
"""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

from cubelet.errors import LaunchError
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape, per_axis
from cubelet.ops._sampling.taps import Between, Covering, Sliding, Taps
from cubelet.std.division import FastDivmod

# The CPU has vector loads up to this stride.
SHORT_STRIDE = 4


class Regular(NamedTuple):
    """`windows` windows over `length` elements. The first starts `before` ahead of them."""

    length: int
    windows: int
    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    margin: int = 0

    @property
    def is_whole(self) -> bool:
        return self.windows == 1 and self.size == self.length and not self.overhangs

    @property
    def is_identity(self) -> bool:
        return self.size == self.stride == 1 and self.windows == self.length and not self.before

    @property
    def overhangs(self) -> bool:
        last = (self.windows - 1) * self.stride + (self.size - 1) * self.dilation
        return self.before != 0 or last >= self.length

    @property
    def reach(self) -> int:
        """A bound on the numbers that finding a tap involves."""
        last = self.windows * self.stride + self.size * self.dilation
        return max(last, self.length + self.before + self.stride)

    def most(self, backward: bool) -> int:
        """The most taps that a result has."""
        if not backward or self.dilation > 1:
            return self.size
        return min(-(-self.size // self.stride), self.windows)

    def forward(self, unroll: bool = False) -> Sliding:
        known = self.stride if self.stride <= SHORT_STRIDE else None
        dilation = self.dilation if self.dilation > 1 else None
        numbers = self.length, self.size, self.stride, self.before, dilation, self.margin
        return Sliding(*numbers, known, self.size if unroll else None, self.overhangs)

    def backward(self, unroll: bool) -> Taps:
        length, windows, size, stride, dilation, before, _ = self
        if self.is_whole:
            return Regular(1, length, 1, 0).forward(True)
        if stride == 1 and (size <= windows or dilation > 1):
            ahead = (size - 1) * dilation - before
            return Regular(windows, length, size, 1, dilation, ahead).forward(unroll)
        if dilation > 1:
            return Covering(windows, size, FastDivmod(stride), before, dilation)
        high, most = before + stride, self.most(True) if unroll else None
        return Between(windows, 1, high - size, high, FastDivmod(stride), most)

    def phases(self) -> tuple[Sliding, ...]:
        """The backward taps for each remainder by the stride, as functions of the quotient.

        Elements a stride apart are held by neighbouring windows, which makes these vector loads.
        """
        found = []
        for remainder in range(self.stride):
            last, place = divmod(remainder + self.before, self.stride)
            count, runs = len(range(place, self.size, self.stride)), -(-self.length // self.stride)
            found.append(Regular(self.windows, runs, count, before=count - 1 - last).forward(True))
        return tuple(found)


class Adaptive(NamedTuple):
    """`windows` equal parts of `length` elements, each widened to whole elements."""

    length: int
    windows: int

    @property
    def stride(self) -> int:
        return self.length // self.windows

    @property
    def reach(self) -> int:
        return math.lcm(self.length, self.windows) + self.length + self.windows

    def most(self, backward: bool) -> int:
        return (self.windows // self.length if backward else self.stride) + 2

    def forward(self, unroll: bool = False) -> Between:
        common = math.gcd(self.length, self.windows)
        rate, divisor = self.length // common, self.windows // common
        return Between(self.length, rate, 0, rate + divisor - 1, FastDivmod(divisor), None)

    def backward(self, unroll: bool) -> Between:
        # Two parts of a line overlap or they do not, whichever of them is called the window.
        return Adaptive(self.windows, self.length).forward()


Window: TypeAlias = Regular | Adaptive


def adaptive(length: int, windows: int) -> Window:
    if windows and length % windows:
        return Adaptive(length, windows)
    size = length // (windows or 1)
    return Regular(length, windows, size, size if windows > 1 else 1)


def regular(
    length: int, size: int, stride: int, dilation: int, padding: Shape, ceil_mode: bool = False
) -> Regular:
    """As many windows as fit the padded axis. With `ceil_mode` the last need only start in it."""
    before, after = padding
    room = before + length + after - (size - 1) * dilation - 1
    windows = max((room + (stride - 1 if ceil_mode else 0)) // stride + 1, 0)
    if ceil_mode and (windows - 1) * stride >= before + length:
        windows -= 1
    return Regular(
        length, windows, size, stride if windows > 1 else 1, dilation if size > 1 else 1, before
    )


def pooling_windows(
    lengths: Shape,
    kernel_size: Dynamic,
    stride: Dynamic,
    padding: Dynamic,
    dilation: Dynamic,
    ceil_mode: bool,
    count_include_pad: bool = False,
) -> tuple[Window, ...]:
    """The windows that PyTorch's pooling arguments stand for."""
    rank, found = len(lengths), []
    sizes = per_axis(kernel_size, "kernel_size", rank, 1)
    strides = sizes if stride is None else per_axis(stride, "stride", rank, 1)
    pads, gaps = per_axis(padding, "padding", rank, 0), per_axis(dilation, "dilation", rank, 1)
    for length, size, step, pad, gap in zip(lengths, sizes, strides, pads, gaps, strict=True):
        if 2 * pad > size:
            raise LaunchError(f"'padding' {pads} must be at most half of 'kernel_size' {sizes}")
        window = regular(length, size, step, gap, (pad, pad), bool(ceil_mode))
        if not window.windows:
            raise LaunchError(
                f"a window of {sizes} with dilation {gaps} does not fit "
                f"axes of {lengths} with padding {pads}"
            )
        found.append(window._replace(margin=pad if count_include_pad else 0))
    return tuple(found)
