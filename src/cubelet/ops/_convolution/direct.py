"""Plain loops over the taps, for depthwise filters and others with too few channels for a tile.

Neighbouring units take neighbouring filters of a channels-last image, and else neighbouring pixels.
A line of pixels, positions or taps runs along the last spatial axis.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from cubelet.ir.tiles import CHUNK_BYTES
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import DType
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.planes import plane_sum, sync_cube
from cubelet.lang.values.positions import (
    CUBE_POS,
    PLANE_COUNT,
    PLANE_DIM,
    PLANE_POS,
    UNIT_POS_PLANE,
    coords,
)
from cubelet.lang.values.storage import shared
from cubelet.ops._axes import divisors, unravel
from cubelet.ops._batches import ceil_div
from cubelet.ops._convolution.correlation import Correlation, Slide, is_channels_last
from cubelet.ops._copies import contiguous, reshaped
from cubelet.ops._launching import kernel_for
from cubelet.ops._matmul.tasks import Epilogue, add_parts
from cubelet.ops._planning import interned, planes_within, processors
from cubelet.runtime.shapes import Planes
from cubelet.std.division import FastDivmod

_MOST_UNROLLED = 7
_MOST_RUN = 8
# The most pixels of a line that a unit adds up at a time.
_STRETCH = 64
_FEWEST_FILTERS = 4
_CUBES_PER_PROCESSOR = 8


@dataclass(frozen=True)
class _Plan:
    """A unit has a `run` of filters, and takes so many `pixels` and `taps` of a line at once.

    The line's stride and dilation are None unless they are small.
    """

    by_filters: bool
    depthwise: bool
    run: int
    pixels: int
    taps: int
    stride: int | None
    dilation: int | None
    sums: DType


class _Input(NamedTuple):
    """Each group has `channels` and `filters`."""

    x: Tensor
    slides: tuple[Slide, ...]
    channels: int
    filters: FastDivmod
    plan: Comptime[_Plan]

    @func
    def line(self, pixels: Dynamic, taps: Dynamic) -> tuple[Dynamic, tuple[Dynamic, ...]]:
        """Whether `x` has the line where a line of pixels meets one of taps, and its index."""
        axes = zip(self.slides[:-1], pixels[1:], taps, strict=True)
        place = [slide.origin + p * slide.stride + t * slide.dilation for slide, p, t in axes]
        inside = all(0 <= q < size for q, size in zip(place, self.x.shape[1:], strict=False))
        return inside, (pixels[0], *place)

    @func
    def read(
        self, line: Dynamic, own: Dynamic, c: Dynamic, first: Dynamic, more: Dynamic
    ) -> Dynamic:
        """For channel `c` of a filter, `more` pixels and taps on from the `first` of each."""
        slide, plan = self.slides[-1], self.plan
        stride, dilation = plan.stride or slide.stride, plan.dilation or slide.dilation
        start = slide.origin + first[0] * stride + first[1] * dilation
        channel = own if plan.depthwise else own // self.filters * self.channels + c
        elements = self.x[line][:, channel]
        at = start + (more[0] * stride + more[1] * dilation)
        return plan.sums(elements.layout().read(elements, (at,)))


def _forward(
    source: _Input,
    w: Tensor,
    bias: Tensor | None,
    y: Tensor,
    rows: tuple[FastDivmod | None, ...],
    tap_lines: tuple[FastDivmod | None, ...],
) -> None:
    """The weights have the axes (line of taps, tap, channel, filter)."""
    plan, (row, column) = source.plan, coords()
    if plan.by_filters:
        (*pixels, pixel), own = unravel(row, rows), column * plan.run
    else:
        batch, own, *others = unravel(row, rows)
        pixels, pixel = [batch, *others], column
    pixel *= plan.pixels
    spots = [(p, own + k) for p in range(plan.pixels) for k in range(plan.run)]
    sums = [plan.sums(0 if bias is None else bias[j]) for _, j in spots]
    for c in range(1 if plan.depthwise else source.channels):
        for taps in range(w.shape[0]):
            inside, line = source.line(pixels, unravel(taps, tap_lines))
            if inside:
                for tap in range(0, w.shape[1], plan.taps):
                    for t in unroll(range(plan.taps)):
                        sums = [
                            source.read(line, j, c, (pixel, tap), (p, t)) * w[taps, tap + t, c, j]
                            + total
                            for (p, j), total in zip(spots, sums, strict=True)
                        ]
    for p in unroll(range(plan.pixels)):
        if p == 0 or pixel + p < y.shape[-2]:
            for k in unroll(range(plan.run)):
                y[(*pixels, pixel + p, own + k)] = sums[p * plan.run + k]


@func
def _over_planes(values: list[Dynamic]) -> list[Dynamic]:
    """Each one's sum over the units that are the same lane of their planes."""
    room, totals = shared((PLANE_COUNT, PLANE_DIM), values[0].dtype), []
    for value in values:
        room[PLANE_POS, UNIT_POS_PLANE] = value
        sync_cube()
        totals.append(sum(room[plane, UNIT_POS_PLANE] for plane in range(PLANE_COUNT)))
        sync_cube()
    return totals


def _weight_gradient(
    source: _Input,
    y: Tensor,
    parts: Tensor,
    cubes: tuple[FastDivmod | None, ...],
    stretches: tuple[FastDivmod | None, ...],
    count: int,
) -> None:
    """A cube adds up its part of the `count` stretches of lines, for a few taps of its filters."""
    plan, (part, own, c, *taps, tap) = source.plan, unravel(CUBE_POS, cubes)
    if plan.by_filters:
        own = (own * PLANE_DIM + UNIT_POS_PLANE) * plan.run
    lane, lanes = (0, 1) if plan.by_filters else (UNIT_POS_PLANE, PLANE_DIM)
    tap, each = tap * plan.taps, ceil_div(count, len(parts))
    spots = [(t, own + k) for t in range(plan.taps) for k in range(plan.run)]
    sums = [plan.sums(0)] * len(spots)
    for number in range(part * each + PLANE_POS, min((part + 1) * each, count), PLANE_COUNT):
        *pixels, stretch = unravel(number, stretches)
        inside, line = source.line(pixels, taps)
        if inside and own < y.shape[-1]:
            start, some = stretch * _STRETCH * lanes, [plan.sums(0)] * len(spots)
            for pixel in range(start + lane, min(start + _STRETCH * lanes, y.shape[-2]), lanes):
                some = [
                    source.read(line, j, c, (pixel, tap), (0, t)) * y[(*pixels, pixel, j)] + total
                    for (t, j), total in zip(spots, some, strict=True)
                ]
            sums = [total + more for total, more in zip(sums, some, strict=True)]
    sums = _over_planes(sums if plan.by_filters else [plane_sum(total) for total in sums])
    if PLANE_POS == lane == 0 and own < y.shape[-1]:
        for (t, j), total in zip(spots, sums, strict=True):
            parts[(part, *divmod(j, source.filters), *taps, tap + t, c)] = total


def _input(of: Correlation) -> _Input:
    (stride, dilation, _), filters, simd = of.slides[-1], of.y.shape[-1], of.device.is_simd
    by_filters = (is_channels_last(of.y) or of.y.shape[-2] == 1) and filters >= _FEWEST_FILTERS
    depthwise = of.channels == of.filters == 1
    run = math.gcd(filters, CHUNK_BYTES // of.x.dtype.itemsize, _MOST_RUN)
    # A unit's pixels share weights and elements. SIMD units already span several registers.
    pixels = 4 if not simd else 2 if by_filters else 1
    plan = _Plan(
        by_filters,
        depthwise,
        run if by_filters and depthwise and not simd else 1,
        pixels,
        of.taps[-1] if of.taps[-1] <= _MOST_UNROLLED else 1,
        stride if stride <= 2 else None,
        dilation if abs(dilation) == 1 else None,
        of.sums,
    )
    return _Input(of.x.value, of.slides, of.channels, FastDivmod(of.filters), interned(plan))


def forward(of: Correlation) -> None:
    source, (batch, *others, pixels, filters) = _input(of), of.y.shape
    plan, lines, w = source.plan, of.taps[:-1], of.w.move(0, -1).move(0, -1)
    shape = math.prod(lines), of.taps[-1], of.channels, filters
    w = reshaped(contiguous(w) if plan.by_filters else w, shape)
    pixels, filters = -(-pixels // plan.pixels), filters // plan.run
    rows = (batch, *others, pixels) if plan.by_filters else (batch, filters, *others)
    units = math.prod(rows), filters if plan.by_filters else pixels
    kernel_for(_forward, (plan, of.x.dtype, of.x.ndim)).over(units)(
        source, w.value, of.bias and of.bias.value, of.y.value, divisors(rows), divisors(lines)
    )


def weight_gradient(of: Correlation) -> None:
    source, (*lines, pixels, filters) = _input(of), of.y.shape
    plan, lanes = source.plan, of.device.plane_dim
    across, along = (lanes * plan.run, 1) if plan.by_filters else (1, lanes)
    stretches = *lines, -(-pixels // (_STRETCH * along))
    tasks = -(-filters // across), of.channels, *of.taps[:-1], of.taps[-1] // plan.taps
    count, most = math.prod(stretches), 1 if of.device.is_simd else min(256 // lanes, 8)
    planes = planes_within(most, of.device)
    cubes = _CUBES_PER_PROCESSOR * processors(of.device)
    parts = of.parts(math.prod(tasks), cubes, count // (2 * planes), of.w)
    sums = of.w.expand(0) if parts == 1 else of.w.new((parts, *of.w.shape), of.sums)
    kernel = kernel_for(_weight_gradient, (plan, of.x.dtype, of.x.ndim))
    kernel[parts * math.prod(tasks), Planes(planes)](
        source, of.y.value, sums.value, divisors((parts, *tasks)), divisors(stretches), count
    )
    if parts > 1:
        add_parts.over(of.w.shape)(sums.value, of.w.value, Epilogue(None, ()))
