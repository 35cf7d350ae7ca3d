"""Which elements along one axis a kernel reads for the result at coordinate `at`.

`span(at)` is a range of taps, and `tap(at, t)` is the position of one and whether it exists.
Where `unrolled` is a number, kernels take that many taps from the start of the span.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from cubelet.lang.annotations import Comptime
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.std.division import FastDivmod


@dataclass(frozen=True)
class Sliding:
    """Windows of one size. A stride known while compiling gives the CPU vector loads."""

    length: int
    size: int
    stride: int
    before: int
    dilation: int | None
    # How much padding at either end counts towards a mean.
    margin: int
    known_stride: Comptime[int | None]
    unrolled: Comptime[int | None]
    overhangs: Comptime[bool]

    @func
    def span(self, at: Dynamic) -> tuple[Dynamic, Dynamic]:
        return 0, self.size

    @func
    def tap(self, at: Dynamic, t: Dynamic) -> tuple[Dynamic, Dynamic]:
        stride = self.stride if self.known_stride is None else self.known_stride
        position = at * stride + (t if self.dilation is None else t * self.dilation)
        if not self.overhangs:
            return position, True
        position -= self.before
        return position, (position >= 0) & (position < self.length)

    @func
    def counted(self, at: Dynamic) -> Dynamic:
        if not self.overhangs:
            return self.size
        first = self.tap(at, 0)[0]
        return min(first + self.size, self.length + self.margin) - max(first, -self.margin)

    @func
    def holds(self, at: Dynamic, position: Dynamic) -> Dynamic:
        distance, step = position - self.tap(at, 0)[0], 1
        if self.dilation is not None:
            step = self.dilation
        return (distance >= 0) & (distance < self.size * step) & (distance % step == 0)


@dataclass(frozen=True)
class Between:
    """From `(at * rate + low) // divisor` to before the same with `high`, within the axis."""

    length: int
    rate: int
    low: int
    high: int
    divisor: FastDivmod
    unrolled: Comptime[int | None]

    @func
    def span(self, at: Dynamic) -> tuple[Dynamic, Dynamic]:
        start = max(at * self.rate + self.low, 0) // self.divisor
        return start, min((at * self.rate + self.high) // self.divisor, self.length)

    @func
    def tap(self, at: Dynamic, t: Dynamic) -> tuple[Dynamic, Dynamic]:
        return t, self.unrolled is None or t < self.span(at)[1]

    @func
    def counted(self, at: Dynamic) -> Dynamic:
        start, stop = self.span(at)
        return stop - start

    @func
    def holds(self, at: Dynamic, position: Dynamic) -> Dynamic:
        start, stop = self.span(at)
        return (position >= start) & (position < stop)


@dataclass(frozen=True)
class Covering:
    """The dilated windows that hold an element: for each of its places in one, at most one."""

    length: int
    size: int
    stride: FastDivmod
    before: int
    dilation: int
    unrolled: None = None

    @func
    def span(self, at: Dynamic) -> tuple[Dynamic, Dynamic]:
        return 0, self.size

    @func
    def tap(self, at: Dynamic, t: Dynamic) -> tuple[Dynamic, Dynamic]:
        start = at + self.before - t * self.dilation
        window, rest = divmod(max(start, 0), self.stride)
        return window, (start >= 0) & (rest == 0) & (window < self.length)


Taps: TypeAlias = Sliding | Between | Covering
