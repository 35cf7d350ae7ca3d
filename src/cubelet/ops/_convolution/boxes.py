"""Cuts a correlation into boxes for a copy engine, in the way with the least estimated time.

A strip is a box of pixels, which may span the batch. For one tap it reads a patch of the same
shape. The taps along the first spatial axis can share a taller patch, as it is the rows that the
engine copies, and not the products, that take the time when there are few channels. For the same
reason a cube may hold its weights, and copy them only once.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cubelet.ir.products import MOST_COLUMNS, STRIP
from cubelet.ir.tiles import LONGEST_BOX
from cubelet.ops._axes import Shape
from cubelet.ops._convolution.correlation import Correlation, Slide
from cubelet.ops._planning import FREE_BYTES, LINE_BYTES, SECTOR_BYTES, interned, processors
from cubelet.std.matrices.stores import ring_bytes

ROWS = 64
STRIPS = 2
# Of each role.
PLANES = 4
MOST_AXES = 5
_ITEMSIZE = 2
_LINE, _SECTOR = LINE_BYTES // _ITEMSIZE, SECTOR_BYTES // _ITEMSIZE
# Tensor cores read a tile from any row that is a multiple of this.
_SWIZZLE_ROWS = 8
# Each tap that shares a patch has its own code.
_MOST_SHARING = 11
_DEPTHS = 64, 32, 16
_STAGES = range(3, 9)
# The barriers of so many steps fit in the spare bytes.
_MOST_HELD = 48
# The least share of a box that the result fills.
_LEAST_FILL = 0.25
_SPARE_BYTES = (1 << 10) + STRIPS * PLANES * ring_bytes(PLANES)

# These are fitted to times on an H100. The engine takes this long over a row; and longer if it lies
# in two lines, if its tensor's rows split sectors, or if it ends early.
_ROW_CYCLES, _STRADDLE_CYCLES, _OFF_SECTOR_CYCLES, _SHORT_CYCLES = 1.8, 1.6, 0.45, 2.0
# For each element of a row that is outside the tensor: making zeros is slower than reading them.
_ZERO_CYCLES = 0.17
# How many times as long a row takes to store.
_STORE_COST = 2.6
# A processor's share of the cache's bandwidth, for an element.
_CACHE_CYCLES = 1 / 21
# Beside the products: for a step, and for a column of results.
_STEP_CYCLES, _FINISH_CYCLES = 90, 20
# The launch that pads. This is the host's time, which is several times the device's.
_LAUNCH_CYCLES = 20_000


@dataclass(frozen=True)
class Plan:
    """A step has `depth` channels, for as many taps as there are `shifts`.

    Each of those begins so many positions down the patch. If there are several, the first spatial
    axis comes before the batch in memory, so that a shift is by whole rows.
    """

    box: Shape
    shifts: Shape
    columns: int
    depth: int
    stages: int
    grouped: bool
    # Whether the weights are first copied, with zeros up to whole tiles.
    pads: bool = False
    # The steps of a task, if their weights stay in shared memory for all of a cube's tasks.
    held_steps: int = 0

    @property
    def patch(self) -> Shape:
        return _patch(self.box, self.shifts)

    @property
    def tops(self) -> Shape:
        """The row of the patch at which each tap's strip begins."""
        return tuple(shift and shift * ROWS // self.box[1] for shift in self.shifts)


class Problem(NamedTuple):
    """All that a plan depends on. `taps` and `slides` are for each spatial axis."""

    pixels: Shape
    taps: Shape
    slides: tuple[Slide, ...]
    phased: bool
    groups: int
    channels: int
    filters: int
    processors: int
    shared_bytes: int


def problem(of: Correlation) -> Problem:
    """With `phased`, the strides divide the input, and it has an axis to spare for their phases."""
    axes = zip(of.x.shape[1:], of.slides, strict=False)
    whole = not any(size % slide.stride for size, slide in axes)
    spare = of.groups == 1 and of.x.ndim < MOST_AXES
    phased = whole and spare and any(slide.stride > 1 for slide in of.slides)
    sizes, room = (of.groups, of.channels, of.filters), of.device.max_shared_bytes - _SPARE_BYTES
    return Problem(of.y.shape[:-1], of.taps, of.slides, phased, *sizes, processors(of.device), room)


def strips(pixels: Shape, box: Shape) -> Shape:
    return tuple(-(-size // side) for size, side in zip(pixels, box, strict=True))


def tasks(of: Problem, plan: Plan) -> Shape:
    """How many groups, pairs of strips and tiles of filters."""
    pairs = -(-math.prod(strips(of.pixels, plan.box)) // STRIPS)
    return of.groups, pairs, -(-of.filters // plan.columns)


def cubes(of: Problem, plan: Plan) -> int:
    """They take tasks in turn. One that holds its weights must meet the same filters in each."""
    counts = tasks(of, plan)
    idle = of.processors % counts[-1] if plan.held_steps else 0
    return min(math.prod(counts), of.processors - idle)


def _patch(box: Shape, shifts: Shape) -> Shape:
    return tuple(side + max(shifts) * (axis == 1) for axis, side in enumerate(box))


def _cuts(of: Problem) -> Iterator[tuple[Shape, Shape]]:
    """Boxes and their shifts, the fullest first. A window follows a stride only by phase."""
    powers = [1 << k for k in range(ROWS.bit_length())]
    sides = powers, *(powers if of.phased or slide.stride == 1 else [1] for slide in of.slides)
    boxes = [box for box in itertools.product(*sides) if math.prod(box) == ROWS]

    def count(box: Shape) -> int:
        return math.prod(strips(of.pixels, box))

    # Of equals, the first lies most along the innermost axes.
    yield min(boxes, key=count), (0,)
    if of.slides and of.slides[0].stride == 1 and 1 < of.taps[0] <= _MOST_SHARING:
        moves = [tap * of.slides[0].dilation for tap in range(of.taps[0])]
        shifts = tuple(move - min(moves) for move in moves)
        for height in [n for n in reversed(powers) if ROWS // n >= _SWIZZLE_ROWS]:
            box = min((box for box in boxes if box[1] == height), key=count)
            if math.prod(_patch(box, shifts)) <= LONGEST_BOX:
                yield box, shifts


def _plans(of: Problem) -> Iterator[Plan]:
    widths = [n for n in range(MOST_COLUMNS, 0, -STRIP) if n < of.filters + _LINE]
    for (box, shifts), columns, depth in itertools.product(_cuts(of), widths, _DEPTHS):
        patches, weights = STRIPS * math.prod(_patch(box, shifts)), len(shifts) * columns
        rows = of.shared_bytes // (depth * _ITEMSIZE)
        stages = min(rows // (patches + weights), _STAGES[-1])
        plan = Plan(box, shifts, columns, depth, stages, of.groups > 1)
        if stages in _STAGES:
            yield plan
            if of.groups * math.prod((*of.taps, *_padded(of, plan))) * _ITEMSIZE <= FREE_BYTES:
                yield dataclasses.replace(plan, pads=True)
        steps = _steps(of, plan)
        stages = min((rows - steps * weights) // patches, _STAGES[-1])
        can_hold = of.groups == 1 and tasks(of, plan)[-1] <= of.processors
        if can_hold and stages in _STAGES and steps <= _MOST_HELD:
            yield dataclasses.replace(plan, stages=stages, held_steps=steps)


def _steps(of: Problem, plan: Plan) -> int:
    return math.prod(of.taps) // len(plan.shifts) * -(-of.channels // plan.depth)


def _padded(of: Problem, plan: Plan) -> Shape:
    return of.filters + -of.filters % plan.columns, of.channels + -of.channels % plan.depth


def _line_cycles(length: int, width: int) -> float:
    """The engine's time over a packed line of a tensor, which it takes in rows of some width."""
    rows, aligned, missing = -(-length // width), math.gcd(length, width), -length % width
    straddling = (length - rows * aligned) / _LINE
    each = _ROW_CYCLES + (aligned < _SECTOR) * _OFF_SECTOR_CYCLES
    return rows * each + straddling * _STRADDLE_CYCLES + (missing > 0) * _SHORT_CYCLES


def _cycles(of: Problem, plan: Plan) -> float:
    """Copies and products overlap, so a task takes as long as what is busiest."""
    taps, (*_, across), (filters, channels) = math.prod(of.taps), tasks(of, plan), _padded(of, plan)
    patches, line = taps // len(plan.shifts), _line_cycles(of.channels, plan.depth)
    if plan.pads:
        weights = filters * _line_cycles(channels, plan.depth)
    else:
        weights = of.filters * line + (filters - of.filters) * channels * _ZERO_CYCLES
    stores = ROWS * _line_cycles(of.filters, math.gcd(plan.columns, _LINE)) * _STORE_COST
    rows = STRIPS * patches * math.prod(plan.patch)
    # A narrow product waits for its operands in shared memory.
    products = STRIPS * taps * channels * max(2 * plan.columns, ROWS + plan.columns) / ROWS
    products += _steps(of, plan) * _STEP_CYCLES + plan.columns * _FINISH_CYCLES

    def task(tiles: int) -> float:
        """It copies so many tiles of weights, each with all the channels."""
        copies = rows * line + (tiles * weights + STRIPS * stores) / across
        fetches = (rows + tiles * plan.columns) * of.channels * _CACHE_CYCLES
        return max(copies, fetches, products)

    waves = -(-math.prod(tasks(of, plan)) // cubes(of, plan))
    first, later = task(taps), task(0 if plan.held_steps else taps)
    return first + (waves - 1) * later + plan.pads * _LAUNCH_CYCLES


@functools.lru_cache(maxsize=1024)
def choose(of: Problem) -> Plan:
    return interned(min(_plans(of), key=functools.partial(_cycles, of)))


@functools.lru_cache(maxsize=1024)
def are_full_enough(of: Problem) -> bool:
    """Otherwise units that gather whole tiles are quicker."""
    fullest, _ = next(_cuts(of))
    room = math.prod(strips(of.pixels, fullest)) * ROWS
    return of.channels >= _DEPTHS[-1] and math.prod(of.pixels) >= room * _LEAST_FILL
