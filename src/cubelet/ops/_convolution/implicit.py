"""States a correlation as a product of views, for the kernels that gather their operands.

The patches have a row for each pixel, and a column for each tap of each channel. Times the weights
they give the output, and their transpose times the output gives the weights' gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape, by_stride
from cubelet.ops._batches import ceil_div
from cubelet.ops._convolution.correlation import Correlation, is_channels_last
from cubelet.ops._convolution.views import View, side, view
from cubelet.ops._copies import contiguous
from cubelet.ops._matmul.tasks import Epilogue, add_parts
from cubelet.ops._operands import Operand

T = TypeVar("T")

# A part of the depth is worth a task of its own from this length.
_SHORTEST_PART = 512


class Task(NamedTuple):
    """A tile of one group's result, summed over the depth from `start` to `end`."""

    part: Dynamic
    group: Dynamic
    top: Dynamic
    left: Dynamic
    start: Dynamic
    end: Dynamic


class Product(NamedTuple):
    """`out = a @ b.T` for each group. The parts of a split depth lie `part_step` apart in `out`.

    If its rows and its columns are each one axis, `matrices` is the same by part and group.
    """

    a: View
    b: View
    out: View
    matrices: Tensor | None
    bias: Tensor | None
    filters_are_rows: Comptime[bool]
    groups: int
    parts: int
    part_step: int

    @func
    def task(self, number: Dynamic, rows: Dynamic, columns: int, depth: int) -> Task:
        number, column = divmod(number, ceil_div(self.out.columns.length, columns))
        number, row = divmod(number, ceil_div(self.out.rows.length, rows))
        part, group = divmod(number, self.groups)
        whole = self.a.columns.length
        each = ceil_div(ceil_div(whole, depth), self.parts) * depth
        end = min((part + 1) * each, whole)
        return Task(part, group, row * rows, column * columns, part * each, end)

    @func
    def biased(self, task: Task, row: Dynamic, column: Dynamic, total: Dynamic) -> Dynamic:
        if self.bias is not None:
            filters = (self.out.rows if self.filters_are_rows else self.out.columns).length
            own = row if self.filters_are_rows else column
            total += self.bias[task.group * filters + own] if task.part == 0 else 0
        return total

    @func
    def write(self, task: Task, row: Dynamic, column: Dynamic, at: Dynamic, total: Dynamic) -> None:
        """The element at this row and column of the tile goes to the offset `at`."""
        total = self.biased(task, task.top + row, task.left + column, total)
        self.out.memory[task.part * self.part_step + at] = total


@dataclass(frozen=True)
class Statement:
    """A product before it has been split. `result_in` views a tensor shaped like `target`.

    `deep_lines` says of each operand whether memory runs along the depth.
    """

    of: Correlation
    a: View
    b: View
    deep_lines: tuple[bool, bool]
    target: Operand
    result_in: Callable[[Operand, Operand], View]
    filters_are_rows: bool

    def tiles(self, rows: int, columns: int) -> int:
        across = -(-self.b.rows.length // columns)
        return self.of.groups * -(-self.a.rows.length // rows) * across

    def parts(self, tiles: int, gpu_tasks: int = 0) -> int:
        of, most = self.of, self.a.columns.length // _SHORTEST_PART
        # A CPU has few threads to keep busy.
        room = 0 if of.device.is_simd else of.x.size * of.x.dtype.itemsize
        return of.parts(tiles, gpu_tasks, most, self.target, room)

    def run(self, parts: int, launch: Callable[[Product], None]) -> None:
        of, target = self.of, self.target
        order = by_stride(range(target.ndim), target.strides)
        laid = target.permute(order)
        kept = laid.expand(0) if parts == 1 else target.new((parts, *laid.shape), of.sums)
        sums = kept.permute([0, *(1 + order.index(axis) for axis in range(target.ndim))])
        out, bias = self.result_in(sums, sums.select(0, 0)), of.bias and of.bias.value
        counts = of.groups, parts, sums.strides[0]
        matrices = None
        if not of.device.is_simd and len(out.rows.steps) == 1 == len(out.columns.steps):
            shape = parts, of.groups, out.rows.length, out.columns.length
            # The copy engine minds even the stride of a single part.
            steps: Shape = sums.strides[0] or target.size, out.group_step
            steps += *out.rows.steps, *out.columns.steps
            matrices = sums.strided(shape, steps).value
        launch(Product(self.a, self.b, out, matrices, bias, self.filters_are_rows, *counts))
        if parts > 1:
            add_parts.over(laid.shape)(kept.value, laid.value, Epilogue(None, ()))


def forward(of: Correlation, *, by_pixels: bool, by_channels: bool = False) -> Statement:
    """With `by_pixels` those are the columns.

    With `by_channels` the depth runs along those, whichever way the image lies.
    """
    last = is_channels_last(of.x) or by_channels
    w = of.w if last else of.w.move(-1, 2)
    if side(w.shape[2:], w.strides[2:]).steps != (1,) and not (by_channels and w.strides[1] == 1):
        w = contiguous(w)
    patches, weights = _patches(of, last), _weights(w, w)

    def result_in(memory: Operand, y: Operand) -> View:
        return _image(of, memory, y).T if by_pixels else _image(of, memory, y)

    if by_pixels:
        return Statement(of, weights, patches, (True, last), of.y, result_in, True)
    return Statement(of, patches, weights, (last, True), of.y, result_in, False)


def weight_gradient(of: Correlation) -> Statement:
    last = is_channels_last(of.x)
    a, b = _image(of, of.y, of.y).T, _patches(of, last).T
    deep_lines = abs(a.columns.steps[-1]) < abs(a.rows.steps[-1]), not last
    return Statement(of, a, b, deep_lines, of.w if last else of.w.move(-1, 2), _weights, True)


def _patches(of: Correlation, channels_last: bool) -> View:
    def with_channels(spatial: tuple[T, ...], channel: T) -> tuple[T, ...]:
        return (*spatial, channel) if channels_last else (channel, *spatial)

    batch, *spatial, channel = of.x.strides
    strides, dilations, origin = zip(*of.slides, strict=True)
    by_pixel, by_tap = (
        tuple(a * b for a, b in zip(moves, spatial, strict=True)) for moves in (strides, dilations)
    )
    padded = of.is_padded
    pixels = side(of.y.shape[:-1], (batch, *by_pixel), strides * padded, 1)
    shape, steps = with_channels(of.taps, of.channels), with_channels(by_tap, channel)
    taps = side(shape, steps, dilations * padded, int(not channels_last))
    return view(of.x, channel * of.channels, pixels, taps, origin)


def _weights(memory: Operand, w: Operand) -> View:
    """A row for each filter."""
    taps = side(w.shape[2:], w.strides[2:])
    return view(memory, w.strides[0], side(w.shape[1:2], w.strides[1:2]), taps)


def _image(of: Correlation, memory: Operand, y: Operand) -> View:
    """A row for each pixel, and a column for each filter."""
    pixels, filters = side(y.shape[:-1], y.strides[:-1]), side((of.filters,), y.strides[-1:])
    return view(memory, y.strides[-1] * of.filters, pixels, filters)
