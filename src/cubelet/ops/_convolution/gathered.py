"""The implicit product for any GPU: units gather both operands' tiles into shared memory.

They load the next step's elements before multiplying this one's, so that the two overlap.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cubelet import tile
from cubelet.devices.device import Device
from cubelet.ir.tiles import CHUNK_BYTES
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import DType, index, u16, u32
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.casts import bitcast
from cubelet.lang.values.planes import sync_cube
from cubelet.lang.values.positions import CUBE_DIM, CUBE_POS, UNIT_POS
from cubelet.lang.values.storage import shared
from cubelet.ops._convolution import implicit
from cubelet.ops._convolution.correlation import Correlation
from cubelet.ops._convolution.implicit import Product, Statement, Task
from cubelet.ops._convolution.views import Place, Places, View, places
from cubelet.ops._copies import contiguous
from cubelet.ops._launching import kernel_for
from cubelet.ops._matmul.partitioned import add_products, own_tiles, zero_sums
from cubelet.ops._matmul.plans import Plan, Schedule, Share
from cubelet.ops._operands import Operand
from cubelet.ops._planning import interned, processors
from cubelet.runtime.shapes import Planes
from cubelet.std.matrices.tiles import shared_tile

# The most units along a line. With more, each would have more lines to find.
_ACROSS = 32
# A unit with more rows finds their places in a table, which spares its registers.
_MOST_HELD_PLACES = 16
# A plane's fragments, and the planes down and across.
_FRAGMENT_GRIDS = ((2, 2), 2, 2), ((1, 1), 2, 2), ((1, 2), 4, 1), ((1, 1), 4, 1), ((1, 1), 1, 4)


@dataclass(frozen=True)
class _Walk:
    """Neighbouring units take neighbouring runs of a line, which is `deep` or goes across."""

    deep: bool
    run: int


@func
def _as_words(run: Dynamic) -> tuple[Dynamic, ...]:
    """Halves wait in pairs. To part them, a unit would have to wait for their load at once."""
    if run[0].dtype.itemsize != 2:
        return tuple(value for value in run)
    bits = [u32(bitcast(value, u16)) for value in run]
    return tuple(bits[k] | bits[k + 1] << 16 for k in range(0, len(bits), 2))


@func
def _from_words(words: Dynamic, dtype: DType) -> Dynamic:
    if words[0].dtype is dtype:
        return words
    return [bitcast(u16(word >> shift), dtype) for word in words for shift in (0, 16)]


class _Feed(NamedTuple):
    """A unit's share of an operand's tile: a run at each of its `rows` and `depths`."""

    source: View
    target: tile.Shared
    walk: _Walk
    rows: tuple[Dynamic, ...]
    depths: tuple[Dynamic, ...]
    places: tuple[Place, ...] | Places

    @func
    def load(self, start: Dynamic) -> tuple[Dynamic, ...]:
        deeps = [self.source.columns.place(start + k) for k in self.depths]
        own = self.places
        rows = [own.at(row) for row in self.rows] if isinstance(own, Places) else own
        return tuple(tuple(self._read(row, deep) for deep in deeps) for row in rows)

    @func
    def _read(self, row: Place, deep: Place) -> Dynamic:
        memory, run = self.source.memory, self.walk.run
        at, there = row.offset + deep.offset, self.source.has(row, deep)
        if run == 1:
            return (memory[at] if there else memory.dtype(0),)
        zeros = _as_words([memory.dtype(0)] * run)
        return _as_words(memory.vectors(run)[at // run]) if there else zeros

    @func
    def store(self, loaded: tuple[Dynamic, ...]) -> None:
        height, depth = self.target.shape
        for row, runs in zip(self.rows, loaded, strict=True):
            for k, run in zip(self.depths, runs, strict=True):
                if height * depth >= CUBE_DIM * self.walk.run or (row < height and k < depth):
                    for j, value in enumerate(_from_words(run, self.target.dtype)):
                        self.target[(row, k + j) if self.walk.deep else (row + j, k)] = value


@func
def _feed(source: View, walk: _Walk, group: Dynamic, top: Dynamic, shape: Dynamic) -> _Feed:
    lines, length = shape if walk.deep else shape[::-1]
    across = min(length // walk.run, _ACROSS, CUBE_DIM)
    down = tuple(UNIT_POS // across + k for k in range(0, lines, CUBE_DIM // across))
    along = tuple(UNIT_POS % across * walk.run + k for k in range(0, length, across * walk.run))
    rows, depths = (down, along) if walk.deep else (along, down)
    target = shared_tile(shape, source.memory.dtype, order="C" if walk.deep else "F")
    if len(rows) <= _MOST_HELD_PLACES:
        own: Dynamic = tuple(source.row(group, top + row) for row in rows)
    else:
        # A row past the end repeats the last, and its sums are dropped.
        last = source.rows.length - 1
        own = places(shape[0], shape[0], lambda k: source.row(group, min(top + k, last)))
    return _Feed(source, tile.Shared(target), walk, rows, depths, own)


@dataclass(frozen=True)
class _Area:
    """A part of a task's tile, for a stage to cut up."""

    top: Dynamic
    left: Dynamic
    shape: tuple[int, int]

    @func
    def part(self, at: Dynamic, shape: tuple[int, int]) -> _Area:
        return _Area(self.top + at[0] * shape[0], self.left + at[1] * shape[1], shape)


@func
def _offsets(count: int, place_of: Dynamic) -> Dynamic:
    """A table for the rows or the columns of the result's tile, with -1 for those past its edge."""
    table = shared(count, index)
    for k in range(UNIT_POS, count, CUBE_DIM):
        place = place_of(k)
        table[k] = where(place.exists, place.offset, -1)
    return table


@func
def _write(product: Product, task: Task, sums: Dynamic, plan: Plan) -> None:
    rows = _offsets(plan.rows, lambda k: product.out.row(task.group, task.top + k))
    columns = _offsets(plan.columns, lambda k: product.out.columns.place(task.left + k))
    sync_cube()

    def write(one: Dynamic, area: _Area) -> None:
        if isinstance(one, tile.Fragment):
            elements: Dynamic = one.matrix.elements()
        else:
            elements = [(i, j, v) for i, row in enumerate(one.rows) for j, v in enumerate(row)]
        for i, j, total in elements:
            row, column = area.top + i, area.left + j
            down, across = rows[row], columns[column]
            if (down | across) >= 0:
                product.write(task, row, column, down + across, total)

    whole = _Area(0, 0, (plan.rows, plan.columns))
    sums.each(write, own_tiles(whole, plan, sums[0, 0].shape, sums.tiles))


@func
def _store(product: Product, matrices: Tensor, task: Task, sums: Dynamic, plan: Plan) -> None:
    """Whole tiles go in wider accesses than their elements would."""

    def store(one: Dynamic, target: tile.Window) -> None:
        (top, left), (rows, columns) = target.layout.offsets[-2:], matrices.shape[-2:]

        def biased(i: Dynamic, j: Dynamic, total: Dynamic) -> Dynamic:
            return product.biased(task, min(top + i, rows - 1), min(left + j, columns - 1), total)

        one = one if product.bias is None else one.map(biased)
        one.store(dataclasses.replace(target, asynchronous=True))

    corner = task.part, task.group, task.top, task.left
    whole = tile.Window.at(matrices, corner, (plan.rows, plan.columns))
    sums.each(store, own_tiles(whole, plan, sums[0, 0].shape, sums.tiles))


def _gathered(product: Product, plan: Comptime[Plan], walks: Comptime[tuple[_Walk, ...]]) -> None:
    task = product.task(CUBE_POS, plan.rows, plan.columns, plan.depth)
    a = _feed(product.a, walks[0], task.group, task.top, (plan.rows, plan.depth))
    b = _feed(product.b, walks[1], task.group, task.left, (plan.columns, plan.depth))
    sums, left, right = zero_sums(plan), a.load(task.start), b.load(task.start)
    for start in range(task.start, task.end, plan.depth):
        a.store(left)
        b.store(right)
        sync_cube()
        if start + plan.depth < task.end:
            left, right = a.load(start + plan.depth), b.load(start + plan.depth)
        sums = add_products(plan, a.target, b.target.T, sums)
        sync_cube()
    if product.matrices is None:
        _write(product, task, sums, plan)
    else:
        _store(product, product.matrices, task, sums, plan)


def _walk(source: View, deep: bool, dtype: DType) -> _Walk:
    """Runs of 16 bytes, if every one is whole and starts on a multiple of its length."""
    line, other = (source.columns, source.rows) if deep else (source.rows, source.columns)
    run = min(CHUNK_BYTES // dtype.itemsize, 8)
    numbers = line.run, source.start, source.group_step, *line.steps[:-1], *other.steps
    whole = line.steps[-1] == 1 and not any(n % run for n in (*numbers, source.memory.shape[0]))
    return _Walk(deep, run if whole else 1)


def _has_tensor_cores(device: Device, dtype: DType) -> bool:
    return dtype.is_float and dtype.itemsize == 2 and device.matrix_scope(dtype) is not None


def _plans(device: Device, dtype: DType, sums: DType) -> Iterator[Plan]:
    """The grids of partitions that fit the device."""
    if _has_tensor_cores(device, dtype):
        fitting = [each for each in _FRAGMENT_GRIDS if device.plane_dim >= 32 or each[0] == (1, 1)]
        depth, grids = 32, [(Share(False, (32, 32, 16), n), i, j) for n, i, j in fitting]
    else:
        shapes = [(2, 16, 16), (1, 16, 16), (1, 8, 16), (1, 32, 4)][sums.itemsize > 4 :]
        depth, grids = 16, [(Share(True, (4, 4, 4), (n, n)), i, j) for n, i, j in shapes]
    for share, down, across in grids:
        rows, columns = (n * share.tile[k] * share.tiles[k] for k, n in enumerate((down, across)))
        planes = down * across // (device.plane_dim if share.by_units else 1)
        # Each line may be padded, and each row and column has an offset or a place in a table.
        # Only a device with a copy engine has rings for the stores, and it has room for them.
        line = depth * dtype.itemsize + CHUNK_BYTES + (8 if share.by_units else 40)
        needed = (rows + columns) * line + depth * CHUNK_BYTES
        if needed <= device.max_shared_bytes and planes * device.plane_dim <= device.max_cube_dim:
            yield Plan(Schedule.PIPELINED, rows, columns, depth, sums, planes, share=share)


def _choose(statement: Statement) -> tuple[Plan, int]:
    """The plan with the least estimated time, and the parts that it splits the depth into."""
    of, count = statement.of, processors(statement.of.device)

    def parts(plan: Plan) -> int:
        return statement.parts(statement.tiles(plan.rows, plan.columns), 2 * count)

    def cost(plan: Plan) -> float:
        waves = -(-statement.tiles(plan.rows, plan.columns) * parts(plan) // count)
        return waves * (plan.rows * plan.columns + 48 * (plan.rows + plan.columns)) / parts(plan)

    plan = min(_plans(of.device, of.x.dtype, of.sums), key=cost)
    return interned(plan), parts(plan)


def _launch(statement: Statement) -> None:
    (plan, parts), dtype = _choose(statement), statement.of.x.dtype
    sources = zip((statement.a, statement.b), statement.deep_lines, strict=True)
    walks = interned(tuple(_walk(source, deep, dtype) for source, deep in sources))
    kernel = kernel_for(_gathered, (plan, walks, dtype))
    launch = kernel[parts * statement.tiles(plan.rows, plan.columns), Planes(plan.planes)]
    statement.run(parts, lambda product: launch(product, plan, walks))


def _for_tensor_cores(of: Correlation, image: Operand, channels: int) -> Operand:
    """Only loads of 16 bytes keep up with them, so a channels-last copy pays if it allows those."""
    whole = channels * image.dtype.itemsize % CHUNK_BYTES == 0
    pays = _has_tensor_cores(of.device, image.dtype) and whole and image.strides[-1] != 1
    return contiguous(image) if pays else image


def forward(of: Correlation) -> None:
    of = dataclasses.replace(of, x=_for_tensor_cores(of, of.x, of.channels))
    _launch(implicit.forward(of, by_pixels=of.y.strides[-1] != 1))


def weight_gradient(of: Correlation) -> None:
    x, y = _for_tensor_cores(of, of.x, of.channels), _for_tensor_cores(of, of.y, of.filters)
    _launch(implicit.weight_gradient(dataclasses.replace(of, x=x, y=y)))
