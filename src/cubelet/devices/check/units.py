"""Splits a launch into batches of whole cubes, which the interpreter runs in step.

A batch's arrays have the axes (cube, plane, lane), and broadcast along those they do not vary on.
An `over` launch is treated as cubes of one plane. A unit's number is its place in the whole
launch, counting the lanes that pad a cube's last plane, so a plane or a cube is a run of numbers.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator

import numpy as np

from cubelet.ir import ops
from cubelet.ir.attributes import Coordinate, Position
from cubelet.ir.nodes import Function, Grid, Lanes, Op
from cubelet.ir.queries import is_role
from cubelet.ir.tiles import RESET
from cubelet.ir.types import Space

# Enough to hide the cost of a NumPy call, and few enough that operands stay in the cache.
_MOST_UNITS = 1 << 15
# What a batch may spend on its values, and on its shared and local arrays.
_BUDGET_BYTES = 1 << 26
# A loop that retries an atomic goes round once for each unit that contends with it.
_CONTENDING_UNITS = 128


def cube_width(grid: Grid) -> int:
    """The numbers that one cube takes."""
    return grid.plane_dim * (1 if grid.cube_dim is None else grid.planes)


def may_wait(op: Op) -> bool:
    """Whether this is a loop that could be waiting for another unit."""
    return op.kind is ops.LOOP and any(inner.kind is ops.ATOMIC for inner in op.walk())


def _resets_unevenly(function: Function) -> bool:
    nested = (inner for op in function.body.ops if op.regions for inner in op.walk())
    return any(op.kind is RESET for op in nested)


class Batch:
    def __init__(self, grid: Grid, extents: tuple[int, ...], first: int, cubes: int) -> None:
        self.grid, self.extents, self.first, self.width = grid, extents, first, cube_width(grid)
        self.shape = cubes, self.width // grid.plane_dim, grid.plane_dim
        self.start = first * self.width
        self.numbers = np.arange(self.start, self.start + cubes * self.width).reshape(self.shape)
        self._within = np.arange(self.width).reshape(1, *self.shape[1:])
        self.exists: Lanes = (
            self.numbers < math.prod(extents)
            if grid.cube_dim is None
            else self.spread(self._within < grid.units).copy()
        )

    def spread(self, values: Lanes) -> Lanes:
        """`values` with an entry for every unit."""
        return values if values.shape == self.shape else np.broadcast_to(values, self.shape)

    def first_of(self, chosen: Lanes) -> tuple[int, ...]:
        """The place of the lowest unit for which `chosen` holds."""
        return tuple(map(int, np.unravel_index(self.spread(chosen).argmax(), self.shape)))

    def position(self, which: Hashable) -> Lanes:
        match which:
            case Position.CUBE:
                return self.numbers[:, :1, :1] // self.width
            case Position.UNIT:
                return self._within
            case Position.PLANE:
                return self._within[:, :, :1] // self.grid.plane_dim
            case Position.LANE:
                return self._within[:, :1]
            case Coordinate(axis):
                return self.numbers // math.prod(self.extents[axis + 1 :]) % self.extents[axis]
        return self.numbers


class Schedule:
    def __init__(self, function: Function) -> None:
        grid = self._grid = function.grid
        width, everything = cube_width(grid), list(function.body.walk())
        copies = {Space.SHARED: 1, Space.LOCAL: width}
        arrays = sum(s.nbytes * copies.get(s.memory.space, 0) for s in function.storage())
        cost = arrays + 4 * width * (len(everything) + 1)
        cubes = min(_MOST_UNITS // width, _BUDGET_BYTES // cost)
        if any(map(may_wait, everything)):
            cubes = min(cubes, 1 if grid.cube_dim else _CONTENDING_UNITS // width)
        # A role that waits holds up all the cubes of its batch. So would one that resets signals.
        if any(map(is_role, everything)) or _resets_unevenly(function):
            cubes = 1
        self._cubes = max(cubes, 1)

    def batches(self, extents: tuple[int, ...], count: int) -> Iterator[Batch]:
        total = count if self._grid.cube_dim else -(-count // self._grid.plane_dim)
        for first in range(0, total, self._cubes):
            yield Batch(self._grid, extents, first, min(self._cubes, total - first))
