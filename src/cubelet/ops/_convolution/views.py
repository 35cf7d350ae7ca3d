"""Matrices that are never built: each element is found in a tensor when it is wanted.

A row or a column stands for a coordinate on several axes. It adds its share to an element's offset,
and in a padded image to its position, so a kernel works out each share once for many elements.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import index
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.planes import sync_cube
from cubelet.lang.values.positions import CUBE_DIM, UNIT_POS
from cubelet.lang.values.storage import shared
from cubelet.ops._axes import Shape, divisors, merged, stretch, unravel
from cubelet.ops._operands import Operand
from cubelet.std.division import FastDivmod


class Place(NamedTuple):
    """The share of a row or a column, and whether the matrix has it."""

    offset: Dynamic
    position: tuple[Dynamic, ...]
    exists: Dynamic


class Places(NamedTuple):
    """Places that exist, in shared memory. Each has been worked out by one unit, for all."""

    table: Tensor

    @func
    def at(self, k: Dynamic) -> Place:
        offset, *position = [self.table[line, k] for line in range(self.table.shape[0])]
        return Place(offset, tuple(position), True)


@func
def places(most: int, count: Dynamic, place_of: Callable[[Dynamic], Place]) -> Places:
    """Those up to `count`, and to a whole number of cubes. It has barriers."""
    table = shared((1 + len(place_of(0).position), most + -most % CUBE_DIM), index)
    sync_cube()
    for first in range(0, count, CUBE_DIM):
        offset, position, _ = place_of(first + UNIT_POS)
        for line, value in unroll(enumerate((offset, *position))):
            table[line, first + UNIT_POS] = value
    sync_cube()
    return Places(table)


class Side(NamedTuple):
    """The rows or the columns. Axis `first_spatial + k` adds `moves[k]` to the position's k."""

    length: int
    sizes: tuple[FastDivmod | None, ...]
    steps: Shape
    moves: Shape
    first_spatial: Comptime[int]

    @func
    def place(self, number: Dynamic) -> Place:
        at = unravel(number, self.sizes)
        offset = sum(k * step for k, step in zip(at, self.steps, strict=True))
        position = tuple(at[self.first_spatial + k] * move for k, move in enumerate(self.moves))
        return Place(offset, position, number < self.length)

    @property
    def shape(self) -> Shape:
        inner = [size.divisor for size in self.sizes if size is not None]
        return self.length // math.prod(inner), *inner

    @property
    def run(self) -> int:
        """How many neighbours lie a step apart in memory, and at one position."""
        return 1 if self.first_spatial + len(self.moves) == len(self.sizes) else self.shape[-1]


@functools.lru_cache(maxsize=1024)
def side(shape: Shape, steps: Shape, moves: Shape = (), first_spatial: int = 0) -> Side:
    if not moves:
        sizes, (merged_steps,) = merged(shape, [steps])
        shape, steps, first_spatial = sizes or (1,), merged_steps or (1,), 0
    return Side(math.prod(shape), divisors(shape), steps, moves, first_spatial)


class View(NamedTuple):
    """A matrix for each group. An element whose position is outside the `limits` is zero.

    `memory` spans a tensor. The first element would be at `start`, and has the position `origin`.
    From `safe`, a whole run of either side can be read.
    """

    memory: Tensor
    safe: int
    start: int
    group_step: int
    origin: Shape
    limits: Shape
    rows: Side
    columns: Side

    @property
    def T(self) -> View:
        return self._replace(rows=self.columns, columns=self.rows)

    @func
    def row(self, group: Dynamic, number: Dynamic) -> Place:
        """It includes what all elements share."""
        offset, position, exists = self.rows.place(number)
        moved = tuple(a + b for a, b in zip(self.origin, position, strict=True))
        return Place(self.start + group * self.group_step + offset, moved, exists)

    @func
    def has(self, row: Place, column: Place) -> Dynamic:
        """Whether the element is in memory."""
        found = row.exists & column.exists
        for a, b, limit in zip(row.position, column.position, self.limits, strict=True):
            found &= (a + b >= 0) & (a + b < limit)
        return found


def view(x: Operand, group_step: int, rows: Side, columns: Side, origin: Shape = ()) -> View:
    """With an `origin`, `x` is an image with a batch, and the view starts at that position."""
    lowest, reach = stretch(x.shape, x.strides)
    first, memory = -lowest, x.strided((reach + 1,), (1,), lowest).value
    start = first + sum(at * stride for at, stride in zip(origin, x.strides[1:], strict=False))
    if not rows.moves:
        return View(memory, start, start, group_step, (), (), rows, columns)
    return View(memory, first, start, group_step, origin, x.shape[1:-1], rows, columns)
