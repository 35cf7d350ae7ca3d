"""The implicit product for SIMD planes, in cubes of one plane.

A cube gathers a block of `b` into the cache. Each strip of rows then multiplies it in registers,
reading `a` where it is, a run of neighbours at a time.
"""

from __future__ import annotations

from dataclasses import dataclass

from cubelet import tile
from cubelet.lang.annotations import Comptime
from cubelet.lang.dtypes import DType
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.planes import plane_all, plane_broadcast
from cubelet.lang.values.positions import CUBE_POS, PLANE_DIM, UNIT_POS_PLANE
from cubelet.ops._convolution import implicit
from cubelet.ops._convolution.correlation import Correlation
from cubelet.ops._convolution.implicit import Product, Statement, Task
from cubelet.ops._convolution.views import Place, Side, View
from cubelet.ops._launching import kernel_for
from cubelet.ops._planning import interned, processors
from cubelet.runtime.shapes import Planes
from cubelet.std.division import FastDivmod
from cubelet.std.matrices.tiles import shared_tile

# This many rows of sums take three quarters of the registers.
_STRIP = 6
_MOST_STRIPS = 64
_DEPTH = 256
# Steps of the depth that share their addresses.
_UNROLLED = 4
# Runs shorter than this are worth joining, where no padding lies between them.
_SHORT_RUN = 32


@dataclass(frozen=True)
class _Plan:
    """With `packed`, a run of `a` has a step of 1."""

    columns: int
    sums: DType
    packed: bool


@func
def _lanes(columns: int) -> list[Dynamic]:
    """A lane's columns in a tile."""
    return [first + UNIT_POS_PLANE for first in range(0, columns, PLANE_DIM)]


@func
def _in_line(place: Place) -> tuple[Dynamic, Dynamic]:
    """Whether the lanes' offsets are consecutive, and those in the form of a vector access."""
    offsets = plane_broadcast(place.offset, 0) + UNIT_POS_PLANE
    return plane_all((offsets == place.offset) | ~place.exists), offsets


@func
def _gather(b: View, task: Task, start: Dynamic, depth: Dynamic, block: tile.Shared) -> None:
    columns = _lanes(block.shape[1])
    places = [b.row(task.group, task.left + column) for column in columns]
    lines = [_in_line(place) for place in places]
    for k in range(depth):
        deep = b.columns.place(start + k)
        for column, place, (consecutive, offsets) in zip(columns, places, lines, strict=True):
            value = b.memory.dtype(0)
            if consecutive:
                if b.has(place, deep):
                    value = b.memory[offsets + deep.offset]
            elif b.has(place, deep):
                value = b.memory[place.offset + deep.offset]
            block[k, column] = value


@func
def _run(
    a: View, starts: list[Dynamic], block: tile.Shared, first: Dynamic, length: Dynamic, plan: _Plan
) -> Dynamic:
    """The runs of `a` at these offsets, times the block's lines from `first`."""
    step = 1 if plan.packed else a.columns.steps[-1]

    def multiply(sums: Dynamic, k: Dynamic, more: int) -> Dynamic:
        left = tile.Registers(tuple((a.memory[at + k * step + more * step],) for at in starts))
        return tile.mma(left, block.part((first + k + more, 0), (1, plan.columns)), sums)

    sums = tile.PlaneVector.full((_STRIP, plan.columns), 0, plan.sums, 1)
    whole = length - length % _UNROLLED
    for k in range(0, whole, _UNROLLED):
        for more in unroll(range(_UNROLLED)):
            sums = multiply(sums, k, more)
    for k in range(whole, length):
        sums = multiply(sums, k, 0)
    return sums


@func
def _add(sums: Dynamic, wanted: list[Dynamic], strip: tile.Shared) -> None:
    added = sums.map(lambda i, _, new, old: old + where(wanted[i], new, 0), sums.copy(strip))
    added.store(strip)


@func
def _write(product: Product, task: Task, rows: Dynamic, sums: tile.Shared) -> None:
    out = product.out
    for column in _lanes(sums.shape[1]):
        place = out.columns.place(task.left + column)
        consecutive, offsets = _in_line(place)
        if place.exists:
            for row in range(rows):
                start, total = out.row(task.group, task.top + row).offset, sums[row, column]
                if consecutive:
                    product.write(task, row, column, start + offsets, total)
                else:
                    product.write(task, row, column, start + place.offset, total)


def _blocked(
    product: Product, height: int, run: FastDivmod, joined: FastDivmod | None, plan: Comptime[_Plan]
) -> None:
    a, task = product.a, product.task(CUBE_POS, height, plan.columns, _DEPTH)
    block = tile.Shared(shared_tile((_DEPTH, plan.columns), plan.sums))
    sums = tile.Shared(shared_tile((_MOST_STRIPS * _STRIP, plan.columns), plan.sums))
    rows, shape = min(height, a.rows.length - task.top), (_STRIP, plan.columns)
    strips = (rows + _STRIP - 1) // _STRIP
    for strip in range(strips):
        tile.PlaneVector.full(shape, 0, plan.sums, 1).store(sums.part((strip, 0), shape))
    for start in range(task.start, task.end, _DEPTH):
        end = min(start + _DEPTH, task.end)
        _gather(product.b, task, start, end - start, block)
        for strip in range(strips):
            places = [a.row(task.group, task.top + strip * _STRIP + i) for i in range(_STRIP)]
            k = start
            while k < end:
                deep, stop = a.columns.place(k), min(k - k % run + run.divisor, end)
                there = [a.has(place, deep) for place in places]
                if joined is not None:
                    far = min(k - k % joined + joined.divisor, end)
                    last = a.columns.place(far - 1)
                    if all(there + [a.has(place, last) for place in places]):
                        stop = far
                # A row that is in the padding reads some other run, and its sums are dropped.
                starts = [
                    where(inside, place.offset + deep.offset, a.safe)
                    for place, inside in zip(places, there, strict=True)
                ]
                found = _run(a, starts, block, k - start, stop - k, plan)
                _add(found, there, sums.part((strip, 0), shape))
                k = stop
    _write(product, task, rows, sums)


def _joined_run(depth: Side) -> FastDivmod | None:
    """The channels of a line of taps, if they are few and follow one another in memory."""
    if not depth.moves or depth.run >= _SHORT_RUN or depth.first_spatial:
        return None
    follow = depth.steps[-2] == depth.run * depth.steps[-1]
    return FastDivmod(depth.run * depth.shape[-2]) if follow else None


def _multiply(statement: Statement) -> None:
    of, depth = statement.of, statement.a.columns
    # AVX2, with 8 lanes, has half the registers.
    lanes, most = of.device.plane_dim, 16 if of.device.plane_dim <= 8 else 64
    most = most * 4 // of.sums.itemsize
    columns = lanes * max(min(most // lanes, -(-statement.b.rows.length // lanes)), 1)
    parts = statement.parts(statement.tiles(_MOST_STRIPS * _STRIP, columns))
    strips = -(-statement.a.rows.length // _STRIP)
    # Equal tiles, which are lower if some threads would otherwise have none.
    others = parts * statement.tiles(strips * _STRIP, columns)
    down = max(-(-strips // _MOST_STRIPS), -(-processors(of.device) // others))
    height = -(-strips // down) * _STRIP
    plan = interned(_Plan(columns, of.sums, depth.steps[-1] == 1))
    kernel = kernel_for(_blocked, (plan, of.x.dtype, len(depth.moves)))
    launch = kernel[parts * statement.tiles(height, columns), Planes(1)]
    runs = FastDivmod(depth.run), _joined_run(depth)
    statement.run(parts, lambda product: launch(product, height, *runs, plan))


def forward(of: Correlation) -> None:
    """Lanes follow the result's memory, unless that would leave most of them idle."""
    few, pixels = of.device.plane_dim // 2, of.y.size // of.y.shape[-1]
    by_filters = of.filters >= few and (of.y.strides[-1] == 1 or pixels < few)
    _multiply(implicit.forward(of, by_pixels=not by_filters, packs_filters=by_filters))


def weight_gradient(of: Correlation) -> None:
    _multiply(implicit.weight_gradient(of))
