"""Grids of tiles: a stage in memory, and the partition of it that a plane or a unit works on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from cubelet.lang.dtypes import DType
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, intrinsic
from cubelet.lang.values.positions import UNIT_POS_X
from cubelet.tile._base import Shape, Tile, refuse, require


class Partitioner(Protocol):
    """Says which partition a plane or a unit gets. `scope` is which of those it is for."""

    @property
    def scope(self) -> str: ...

    def coordinates(
        self, compute_index: Dynamic, plane_dim: int, num_partitions_col: int
    ) -> tuple[Dynamic, Dynamic]: ...


@dataclass(frozen=True)
class PlanePartitioner:
    scope = "plane"

    @func
    def coordinates(
        self, compute_index: Dynamic, plane_dim: int, num_partitions_col: int
    ) -> tuple[Dynamic, Dynamic]:
        row, column = divmod(compute_index, num_partitions_col)
        return row, column


@dataclass(frozen=True)
class UnitPartitioner:
    scope = "unit"

    @func
    def coordinates(
        self, compute_index: Dynamic, plane_dim: int, num_partitions_col: int
    ) -> tuple[Dynamic, Dynamic]:
        row, column = divmod(UNIT_POS_X + plane_dim * compute_index, num_partitions_col)
        return row, column


@dataclass(frozen=True)
class Stage(Tile):
    """A shared tile or a window, cut into tiles of `tile_shape`, with `tiles` in each partition.

    A partition's tiles lie together in memory. Along a `dealt` axis they are dealt out in turn, so
    that neighbouring units read neighbouring memory.
    """

    area: Dynamic
    tile_shape: Shape
    tiles: Shape = (1, 1)
    dealt: tuple[bool, bool] = (False, False)

    kind, scope = "stage", "cube"

    @property
    def shape(self) -> Shape:
        shape: Shape = self.area.shape
        return shape

    @property
    def dtype(self) -> DType:
        dtype: DType = self.area.dtype
        return dtype

    @func
    def copy(self, source: Tile) -> Stage:
        """Fills its shared tile, as that one's `copy` does."""
        self.area.copy(source.area if isinstance(source, Stage) else source)
        return self

    @func
    def _partitions(self, axis: int) -> int:
        count, rest = divmod(self.shape[axis], self.tile_shape[axis] * self.tiles[axis])
        problem = "{} tiles of shape {} do not divide a stage of shape {}"
        require(not rest, problem, self.tiles, self.tile_shape, self.shape)
        return count

    @func
    def _slot(self, axis: int, partition: Dynamic, k: Dynamic) -> Dynamic:
        if self.dealt[axis]:
            return k * self._partitions(axis) + partition
        return partition * self.tiles[axis] + k

    @func
    def __getitem__(self, index: Dynamic) -> Dynamic:
        slot = [self._slot(axis, *divmod(index[axis], self.tiles[axis])) for axis in (0, 1)]
        return self.area.part(tuple(slot), self.tile_shape)

    @func
    def partition(
        self, partitioner: Dynamic, compute_index: Dynamic, plane_dim: int, num_partitions_col: int
    ) -> Partition:
        """Along an axis that has only one partition, everyone gets that one."""
        given = partitioner.coordinates(compute_index, plane_dim, num_partitions_col)
        own = [0 if self._partitions(axis) == 1 else given[axis] for axis in (0, 1)]
        rows, columns = (
            [self._slot(axis, own[axis], k) for k in range(self.tiles[axis])] for axis in (0, 1)
        )
        grid = tuple(tuple(self.area.part((i, j), self.tile_shape) for j in columns) for i in rows)
        return Partition(grid, partitioner.scope)


@dataclass(frozen=True)
class Pipelined(Tile):
    """Operands that are loaded and not yet multiplied, oldest first. It has room for one or two."""

    room: int
    loaded: tuple[Tile, ...]

    kind = "pipelined"

    @property
    def scope(self) -> str:
        return self.loaded[0].scope

    @property
    def shape(self) -> Shape:
        return self.loaded[0].shape

    @property
    def dtype(self) -> DType:
        return self.loaded[0].dtype

    @func
    def push(self, operand: Tile) -> Pipelined:
        """The oldest is dropped if there is no room."""
        require(self.room in (1, 2), "a pipelined tile has room for 1 or 2, not {}", self.room)
        return Pipelined(self.room, (*self.loaded, operand)[-self.room :])


@dataclass(frozen=True)
class Partition(Tile):
    """`partition[i, j]` is one of its tiles, by compile-time indices."""

    grid: tuple[Dynamic, ...]
    _scope: str

    kind = "partition"

    @staticmethod
    @func
    def of(tile: Tile, tiles: Shape) -> Partition:
        """A grid with this tile everywhere."""
        return Partition(((tile,) * tiles[1],) * tiles[0], tile.scope)

    @property
    def scope(self) -> str:
        return self._scope

    @property
    @intrinsic
    def tiles(self) -> Shape:
        return len(self.grid), len(self.grid[0])

    @property
    def shape(self) -> Shape:
        rows, columns = self[0, 0].shape
        return rows * self.tiles[0], columns * self.tiles[1]

    @property
    def dtype(self) -> DType:
        dtype: DType = self[0, 0].dtype
        return dtype

    @func
    def __getitem__(self, index: Shape) -> Dynamic:
        return self.grid[index[0]][index[1]]

    @func
    def each(self, function: Callable[..., Dynamic], *others: Dynamic) -> Partition:
        """The partition of `function(tile, *others' tiles)`."""
        for other in others:
            if not isinstance(other, Partition):
                refuse("work tile by tile on {} with {}", self, other)
            require(other.tiles == self.tiles, "{} tiles do not match {}", self.tiles, other.tiles)
        rows = zip(self.grid, *(other.grid for other in others), strict=True)
        grid = tuple(tuple(function(*tiles) for tiles in zip(*row, strict=True)) for row in rows)
        return Partition(grid, self.scope)

    @func
    def copy(self, source: Tile) -> Partition:
        return self.each(lambda tile, other: tile.copy(other), source)

    @func
    def store(self, target: Tile) -> None:
        self.each(lambda tile, other: tile.store(other), target)

    @func
    def cast(self, dtype: DType) -> Partition:
        return self.each(lambda tile: tile.cast(dtype))

    @func
    def map(
        self, function: Callable[..., Dynamic], *others: Dynamic, dtype: DType | None = None
    ) -> Partition:
        """Rows and columns count within the partition."""
        for other in others:
            if not isinstance(other, Partition):
                refuse("map over {} with {}", self, other)
            fits = other.tiles in (self.tiles, (self.tiles[0], 1))
            require(fits, "{} tiles do not match {}", self.tiles, other.tiles)

        def one(i: int, j: int) -> Dynamic:
            top, left = i * self[i, j].shape[0], j * self[i, j].shape[1]
            theirs = [other[i, j % other.tiles[1]] for other in others]
            return self[i, j].map(
                lambda r, c, *v: function(top + r, left + c, *v), *theirs, dtype=dtype
            )

        rows, columns = map(range, self.tiles)
        return Partition(tuple(tuple(one(i, j) for j in columns) for i in rows), self.scope)

    @func
    def _join(self, combine: Callable[..., Dynamic]) -> Partition:
        """A grid of tiles of one column, joined across."""
        grid = [(row[0].map(lambda _, __, *all: combine(all), *row[1:]),) for row in self.grid]
        return Partition(tuple(grid), self.scope)

    @func
    def row_max(self) -> Partition:
        return self.each(lambda tile: tile.row_max())._join(max)

    @func
    def row_sum(self) -> Partition:
        return self.each(lambda tile: tile.row_sum())._join(sum)

    @func
    def operand(self, source: Tile, role: str) -> Tile:
        if not isinstance(source, Partition):
            refuse("product into {} from {}", self, source)
        return source

    @func
    def accumulate(self, a: Dynamic, b: Dynamic) -> Partition:
        """The shorter side stays loaded, and each tile of the other loads a product ahead."""
        (m, n), like, grid = self.tiles, self[0, 0], [list(row) for row in self.grid]
        fits = (a.tiles[0], a.tiles[1], b.tiles[1]) == (m, b.tiles[0], n)
        require(fits, "{} @ {} + {} tiles do not match", a.tiles, b.tiles, self.tiles)
        for k in unroll(range(a.tiles[1])):
            lefts, rights = [(a[i, k], "a") for i in range(m)], [(b[k, j], "b") for j in range(n)]
            short, long = (lefts, rights) if m <= n else (rights, lefts)
            held = [like.operand(*each) for each in short]
            moving = Pipelined(2, (like.operand(*long[0]),))
            for p in unroll(range(len(long))):
                moving = moving.push(like.operand(*long[p + 1]) if p + 1 < len(long) else like)
                for q, still in enumerate(held):
                    i, j = (q, p) if m <= n else (p, q)
                    pair = (still, moving.loaded[0])[:: 1 if m <= n else -1]
                    grid[i][j] = grid[i][j].accumulate(*pair)
        return Partition(tuple(map(tuple, grid)), self.scope)
