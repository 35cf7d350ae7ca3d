"""Chooses how a product is scheduled, from its sizes and what the device has."""

from __future__ import annotations

import dataclasses
import enum
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from cubelet.devices.device import Device
from cubelet.ir.products import STRIP
from cubelet.ir.tiles import CHUNK_BYTES, PAIRED_CUBES
from cubelet.lang.dtypes import DType, f32
from cubelet.ops._planning import (
    FREE_BYTES,
    LINE_BYTES,
    SIMD_PRODUCTS,
    SIMD_TASKS,
    interned,
    processors,
)
from cubelet.std.matrices.stores import ring_bytes

# Left for barriers, and for what the compiler itself puts in shared memory.
_SPARE_BYTES = 1 << 10
# A part of the depth is worth a task of its own from this many steps.
_FEWEST_STEPS = 8
# A thin step is one wait for memory on a GPU, so its parts are shorter, up to this many.
_FEWEST_THIN_STEPS, _MANY_PARTS = 2, 16
_MOST_THIN_ROWS = 4
# The rows of the tallest blocked tile.
_TALLEST = 384
# Copying a row or column of a tile takes as long as this many sums, or the second if it straddles.
_COPY_COSTS = 85, 133
# With every size at least this, a copy of the operands costs less than it can save.
_WORTH_PADDING = 2048
# The depth of each product in a direct schedule, and of a step with several.
DIRECT_DEPTH, _LONG_STEP = 32, 128
# Past this depth one running sum of floats swallows small terms, so there is one for each stretch.
_LONG_DEPTH, _STRETCH = 1 << 14, 256


class Schedule(enum.Enum):
    SPECIALISED = "specialised"
    DIRECT = "direct"
    PIPELINED = "pipelined"
    BLOCKED = "blocked"
    THIN = "thin"
    INTERLEAVED = "interleaved"


@dataclass(frozen=True)
class Share:
    """Each plane or unit has a grid of `tiles`, whose (rows, columns, depth) are `tile`."""

    by_units: bool
    tile: tuple[int, int, int]
    tiles: tuple[int, int]


@dataclass(frozen=True)
class Plan:
    """A tile of `rows` by `columns` is summed in the type `sums`, `depth` at each step.

    `planes` multiply and `producers` copy. With `splits` the depth is shared among several tasks.
    """

    schedule: Schedule
    rows: int
    columns: int
    depth: int
    sums: DType
    planes: int
    stages: int = 1
    producers: int = 0
    # With producers, the cubes that each processor gets.
    residents: int = 1
    share: Share | None = None
    # The neighbouring elements that a lane reads, in a thin schedule.
    run: int = 1
    splits: bool = False
    # Whether it makes the transpose of the result, from those of the operands.
    flipped: bool = False
    # Whether the operands are padded to whole tiles, since any test of an edge slows the driver.
    pads: bool = False
    # Whether cubes go in pairs, which take one tile above another and share their copies of `b`.
    paired: bool = False
    # The rows of tiles in a band.
    band: int = 8
    # A blocked schedule takes the columns of a tile in this many strips.
    strips: int = 1
    # Whether it turns its blocks as it copies them, since their lines run along the depth.
    turns: bool = False
    # If not 0, a pipelined schedule sets its sums aside and starts afresh after this many steps.
    stretch: int = 0

    @property
    def together(self) -> int:
        """The rows of tiles are a multiple of this, so the last may lie outside the result."""
        count = PAIRED_CUBES if self.paired else 1
        assert self.band % count == 0, "a pair would take tiles of two columns"
        return count


@dataclass(frozen=True)
class Problem:
    """`deep_lines` says, of each operand, whether it is contiguous along the depth.

    With `suits_engines`, Hopper can take both as they are. One that it takes `straddles` if its
    lines do not start where the cache's do.
    """

    batches: int
    rows: int
    columns: int
    depth: int
    dtype: DType
    sums: DType
    deep_lines: tuple[bool, bool]
    suits_engines: bool
    straddles: tuple[bool, bool] = (False, False)

    def tiles(self, plan: Plan) -> int:
        rows, columns = (self.columns, self.rows) if plan.flipped else (self.rows, self.columns)
        down = -(-rows // (plan.rows * plan.together)) * plan.together
        return self.batches * down * -(-columns // plan.columns)


def choices(problem: Problem, device: Device) -> list[tuple[Plan, int]]:
    """Plans, the likeliest first, each with the number of parts that it splits the depth into."""
    scope = device.matrix_scope(problem.dtype)
    family = {"group": _specialised, "cube": _direct, "plane": _by_planes, None: _by_units}[scope]
    plans = list((_blocked if device.is_simd else family)(problem, device))
    plans.sort(key=lambda plan: _cost(problem, device, plan))
    if min(problem.rows, problem.columns) <= _MOST_THIN_ROWS:
        # The copy engine keeps memory busy without a split of the depth, and so in one launch.
        streams = scope == "group" and problem.suits_engines
        plans.insert(streams, _thin(problem, device))
    return [_split(problem, device, plan) for plan in plans]


def _split(problem: Problem, device: Device, plan: Plan) -> tuple[Plan, int]:
    parts = _simd_parts(problem, plan) if device.is_simd else _parts(problem, device, plan)
    return interned(dataclasses.replace(plan, splits=parts > 1)), parts


def _parts(problem: Problem, device: Device, plan: Plan) -> int:
    thin = plan.schedule in (Schedule.THIN, Schedule.INTERLEAVED)
    # It takes several thin cubes to keep enough loads in flight.
    wanted = processors(device) * (4 if thin else 1)
    steps = -(-problem.depth // (plan.depth * (plan.planes if thin else 1)))
    most = steps // _FEWEST_STEPS
    if plan.schedule is Schedule.THIN and most > 1:
        most = max(most, min(steps // _FEWEST_THIN_STEPS, _MANY_PARTS))
    return max(min(wanted // problem.tiles(plan), most), 1)


def _simd_parts(problem: Problem, plan: Plan) -> int:
    """The same for any number of threads, and so for any height of tile, which that chooses."""
    shortest = SIMD_PRODUCTS // plan.columns
    if plan.schedule is Schedule.BLOCKED:
        plan, shortest = dataclasses.replace(plan, rows=_TALLEST), _FEWEST_STEPS * plan.depth
    result_bytes = problem.batches * problem.rows * problem.columns * problem.sums.itemsize
    most = min(problem.depth // shortest, FREE_BYTES // result_bytes)
    # A thin plan has one running sum for each element of a part.
    fewest = -(-problem.depth // _LONG_DEPTH) if plan.schedule is Schedule.THIN else 1
    return max(min(SIMD_TASKS // problem.tiles(plan), most), fewest, 1)


def _cost(problem: Problem, device: Device, plan: Plan) -> float:
    """In proportion to the time: a small tile waits for operands, and a large one idles more."""
    waves = -(-problem.tiles(plan) // (processors(device) * plan.residents))
    area, edges = plan.rows * plan.columns, plan.rows + plan.columns
    if device.is_simd:
        # Planes past the last row do nothing, and a copy costs as much as some rows more.
        rows = problem.columns if plan.flipped else problem.rows
        return waves * (rows / -(-rows // plan.rows) + 16 + plan.planes / 4)
    if not plan.producers:
        return waves * (area + 48 * edges)
    left, right = (_COPY_COSTS[each] for each in problem.straddles[:: -1 if plan.flipped else 1])
    return waves * max(area, left * plan.rows + right * plan.columns / plan.together)


def _room(
    problem: Problem, device: Device, rows: int, columns: int, depth: int, spare: int = 0
) -> int:
    """How many stages fit, with each line padded."""
    size = problem.dtype.itemsize
    padding = 0 if device.has_roles else (max(rows, depth) + max(columns, depth)) * CHUNK_BYTES
    free = device.max_shared_bytes - _SPARE_BYTES - spare
    return free // ((rows + columns) * depth * size + padding)


def _specialised(problem: Problem, device: Device) -> Iterator[Plan]:
    dtype = problem.dtype
    # Products of 8-bit floats are added afresh at each step, which takes more registers.
    afresh = dtype.is_float and dtype.itemsize == 1
    wide = [(128, 192), (64, 192)] if afresh else [(128, 256), (128, 192), (192, 192), (64, 256)]
    few = -(-min(problem.rows, problem.columns) // STRIP) * STRIP
    flipped = problem.rows < problem.columns
    # Across lines that straddle, a tile twice as long fetches three of the cache's, not four.
    across = problem.straddles[flipped] and not problem.deep_lines[flipped]
    long = 128 if across and max(problem.rows, problem.columns) > 64 * processors(device) else 64
    for rows, columns in [*wide, (128, 128), (64, 128), (64, 64), *[(long, few)] * (few < 64)]:
        narrow, planes = columns < 64, rows // STRIP
        # Those, and narrow tiles, need longer steps to cover the wait at the end of each.
        depth = LINE_BYTES // dtype.itemsize * (2 if narrow or (afresh and columns > 128) else 1)
        # A narrow tile is all waiting for memory, so a processor has room for two short ones.
        two = narrow and rows == 64
        spare = planes * ring_bytes(planes) + two * (device.max_shared_bytes // 2 + _SPARE_BYTES)
        plan = Plan(
            Schedule.SPECIALISED,
            rows,
            columns,
            depth,
            problem.sums,
            planes,
            stages=min(_room(problem, device, rows, columns, depth, spare), 12),
            producers=4,
            residents=1 + two,
            flipped=narrow and flipped,
        )
        yield plan
        # Where copies keep up, a pair gains nothing, and takes a microsecond to meet.
        if any(problem.straddles) and problem.rows > rows and not narrow:
            yield dataclasses.replace(plan, paired=True)


def _direct(problem: Problem, device: Device) -> Iterator[Plan]:
    sizes = problem.rows, problem.columns, problem.depth
    large = min(sizes) >= _WORTH_PADDING
    for rows, columns, planes in (128, 256, 8), (128, 128, 8), (64, 64, 4):
        down, across, deep = map(operator.mod, sizes, (rows, columns, DIRECT_DEPTH))
        pads = large or not (down or across or deep)
        # Longer steps are quicker, but slow to compile, and not worth a copy of their own.
        long = large and (deep or (down and across) or problem.depth % _LONG_STEP == 0)
        depth = _LONG_STEP if long else DIRECT_DEPTH
        yield Plan(Schedule.DIRECT, rows, columns, depth, problem.sums, planes, pads=pads)


def _pipelined(
    problem: Problem, device: Device, share: Share, grid: tuple[int, int], depth: int
) -> Iterator[Plan]:
    """Nothing, if a grid of these partitions does not fit the device."""
    rows, columns = (grid[k] * share.tile[k] * share.tiles[k] for k in (0, 1))
    planes = grid[0] * grid[1] // (device.plane_dim if share.by_units else 1)
    stages = min(_room(problem, device, rows, columns, depth), 3 if device.has_roles else 1)
    if stages and 0 < planes * device.plane_dim <= device.max_cube_dim:
        yield Plan(
            Schedule.PIPELINED, rows, columns, depth, problem.sums, planes, stages, share=share
        )


def _by_planes(problem: Problem, device: Device) -> Iterator[Plan]:
    deep = max(32 // problem.dtype.itemsize, STRIP)
    for count in (2, 1) if device.plane_dim >= 32 else (1,):
        share = Share(False, (32, 32, deep), (count, count))
        yield from _pipelined(problem, device, share, (2, 2), 2 * deep)


def _by_units(problem: Problem, device: Device) -> Iterator[Plan]:
    depth = 32 if device.has_roles else 16
    long = problem.sums is f32 and problem.depth > _LONG_DEPTH
    # Wide sums, and a second set of them, leave no registers for the largest tile.
    for tiles in [(4, 2), (2, 2), (1, 1)][long or problem.sums.itemsize > 4 :]:
        for plan in _pipelined(problem, device, Share(True, (4, 4, 4), tiles), (8, 16), depth):
            yield dataclasses.replace(plan, stretch=long * _STRETCH // depth)


def _blocked(problem: Problem, device: Device) -> Iterator[Plan]:
    """Six rows of sums take three quarters of the registers. AVX2, with 8 lanes, has 16."""
    lanes, most = device.plane_dim, (2 if device.plane_dim == 8 else 4) * 4 // problem.sums.itemsize
    # Copying a block across its lines is slow, unless a whole tile of rows then uses it.
    few = problem.rows < _TALLEST and 2 * problem.rows <= problem.columns
    flipped = problem.deep_lines[1] and (few or not problem.deep_lines[0])
    across = min(most, -(-(problem.rows if flipped else problem.columns) // lanes))
    share = Share(True, (1, 1, 1), (6, across))
    # With AVX2 a strip is narrow, so a plane takes several with the same rows.
    depth, strips = (384, 4) if lanes == 8 else (256, 1)
    for planes in 32, 64, 8:
        sides = 6 * planes, strips * across * lanes, depth
        plan = Plan(Schedule.BLOCKED, *sides, problem.sums, planes, share=share, strips=strips)
        yield dataclasses.replace(plan, flipped=flipped, turns=problem.deep_lines[not flipped])


def _thin(problem: Problem, device: Device) -> Plan:
    lanes, flipped = device.plane_dim, problem.columns < problem.rows
    rows, sums = min(problem.rows, problem.columns), problem.sums
    run = 1 if device.is_simd else min(CHUNK_BYTES // problem.dtype.itemsize, 8)
    planes = 1 if device.is_simd else max(min(256, device.max_cube_dim) // max(lanes, 32), 1)
    if problem.deep_lines[not flipped]:
        return Plan(
            Schedule.INTERLEAVED, rows, 4, lanes * run, sums, planes, run=run, flipped=flipped
        )
    columns = lanes * (8 if device.is_simd else run)
    planes = max(min(planes, device.max_shared_bytes // (rows * columns * sums.itemsize)), 1)
    return Plan(Schedule.THIN, rows, columns, 4, sums, planes, run=run, flipped=flipped)
