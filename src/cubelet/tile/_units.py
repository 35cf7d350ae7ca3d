"""Tiles whose elements are a unit's own numbers, for work that has no matrix hardware."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

from cubelet.lang.dtypes import DType
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, intrinsic
from cubelet.lang.values.arithmetic import maximum
from cubelet.lang.values.planes import plane_elect, plane_sum
from cubelet.lang.values.positions import PLANE_DIM, UNIT_POS_PLANE
from cubelet.tile._base import Shape, Tile, Zeros, refuse, require, require_shape
from cubelet.tile._memory import Shared, Window

_READABLE = (Shared, Window, Zeros)


@func
def _grid(shape: Shape, element: Callable[[int, int], Dynamic]) -> tuple[Dynamic, ...]:
    return tuple(tuple(element(i, j) for j in range(shape[1])) for i in range(shape[0]))


@func
def _require_summable(source: Tile, sums: Tile) -> None:
    fits = sums.dtype.is_float or not source.dtype.is_float
    require(fits, "products of {} cannot be summed in {}", source.dtype, sums.dtype)


@dataclass(frozen=True)
class Registers(Tile):
    """A unit's private tile, as a tuple of rows. It multiplies, and has the row operations."""

    rows: tuple[Dynamic, ...]

    scope = "unit"

    @staticmethod
    @func
    def full(shape: Shape, value: Dynamic, dtype: DType) -> Registers:
        return Registers(((dtype(value),) * shape[1],) * shape[0])

    @property
    def kind(self) -> str:
        return "row-wise" if self.shape[1] == 1 else "register"

    @property
    @intrinsic
    def shape(self) -> Shape:
        return len(self.rows), len(self.rows[0])

    @property
    @intrinsic
    def dtype(self) -> DType:
        dtype: DType = self.rows[0][0].dtype
        return dtype

    @func
    def __getitem__(self, index: Dynamic) -> Dynamic:
        return self.rows[index[0]][index[1]]

    @func
    def _read(self, source: Dynamic) -> Registers:
        dtype = self.dtype
        return Registers(_grid(source.shape, lambda i, j: dtype(source[i, j])))

    @func
    def copy(self, source: Tile) -> Registers:
        require_shape(self, source)
        if not isinstance(source, (Registers, *_READABLE)):
            refuse("copy into {} from {}", self, source)
        return self._read(source)

    @func
    def store(self, target: Tile) -> None:
        if not isinstance(target, (Shared, Window)):
            refuse("store of {} into {}", self, target)
        require_shape(self, target)
        for i, row in enumerate(self.rows):
            for j, value in enumerate(row):
                target[i, j] = value

    @func
    def cast(self, dtype: DType) -> Registers:
        return Registers(tuple(tuple(map(dtype, row)) for row in self.rows))

    @func
    def map(
        self, function: Callable[..., Dynamic], *others: Dynamic, dtype: DType | None = None
    ) -> Registers:
        for other in others:
            if not isinstance(other, Registers):
                refuse("map over {} with {}", self, other)
            if other.shape != (self.shape[0], 1):
                require_shape(self, other)
        convert, grids = dtype or self.dtype, [tile.rows for tile in (self, *others)]

        def element(i: int, j: int) -> Dynamic:
            return convert(function(i, j, *(rows[i][j % len(rows[i])] for rows in grids)))

        return Registers(_grid(self.shape, element))

    @func
    def row_max(self) -> Registers:
        return Registers(tuple((functools.reduce(maximum, row),) for row in self.rows))

    @func
    def row_sum(self) -> Registers:
        return Registers(tuple((sum(row[1:], row[0]),) for row in self.rows))

    @func
    def operand(self, source: Tile, role: str) -> Tile:
        if isinstance(source, PlaneVector):
            return source
        if not isinstance(source, (Registers, *_READABLE)):
            refuse("product into {} from {}", self, source)
        _require_summable(source, self)
        return self._read(source)

    @func
    def accumulate(self, a: Tile, b: Tile) -> Registers:
        """Of plane vectors, each lane multiplies its part of the depth and the plane adds them."""
        if _split_depth(a, b):
            parts = Interleaved(Registers.full(self.shape, 0, self.dtype)).accumulate(a, b)
            return self.map(lambda _, __, old, more: old + more, parts.total())
        if not (isinstance(a, Registers) and isinstance(b, Registers)):
            refuse("product into {} of {} and {}", self, a, b)
        dtype, rows = self.dtype, self.rows
        for lefts, right in zip(zip(*a.rows, strict=True), b.rows, strict=True):
            rows = tuple(
                tuple([dtype(x) * dtype(y) + old for y, old in zip(right, row, strict=True)])
                for x, row in zip(lefts, rows, strict=True)
            )
        return Registers(rows)


@dataclass(frozen=True)
class PlaneVector(Tile):
    """A plane's tile. Its lanes take turns along `axis`, `run` elements at a time."""

    own: Registers
    axis: int
    run: int

    kind, scope = "plane vector", "plane"

    @staticmethod
    @func
    def full(shape: Shape, value: Dynamic, dtype: DType, axis: int, run: int = 1) -> PlaneVector:
        turn = PLANE_DIM * run
        require(shape[axis] % turn == 0, "lanes cannot share {} in turns of {}", shape[axis], turn)
        rows, columns = (n // PLANE_DIM if k == axis else n for k, n in enumerate(shape))
        return PlaneVector(Registers.full((rows, columns), value, dtype), axis, run)

    @property
    def shape(self) -> Shape:
        rows, columns = self.own.shape
        return (rows, columns * PLANE_DIM) if self.axis else (rows * PLANE_DIM, columns)

    @property
    def dtype(self) -> DType:
        return self.own.dtype

    @func
    def _place(self, *index: int) -> tuple[Dynamic, ...]:
        """Where one of the lane's elements is in the tile."""
        turn, within = divmod(index[self.axis], self.run)
        along = UNIT_POS_PLANE * self.run + (turn * PLANE_DIM * self.run + within)
        return (index[0], along) if self.axis else (along, index[1])

    @func
    def copy(self, source: Tile) -> PlaneVector:
        if not isinstance(source, _READABLE):
            refuse("copy into {} from {}", self, source)
        require_shape(self, source)
        rows = _grid(self.own.shape, lambda i, j: self.dtype(source[self._place(i, j)]))
        return dataclasses.replace(self, own=Registers(rows))

    @func
    def store(self, target: Tile) -> None:
        if not isinstance(target, (Shared, Window)):
            refuse("store of {} into {}", self, target)
        require_shape(self, target)
        for i, row in enumerate(self.own.rows):
            for j, value in enumerate(row):
                target[self._place(i, j)] = value

    @func
    def cast(self, dtype: DType) -> PlaneVector:
        return dataclasses.replace(self, own=self.own.cast(dtype))

    @func
    def map(
        self, function: Callable[..., Dynamic], *others: Dynamic, dtype: DType | None = None
    ) -> PlaneVector:
        for other in others:
            alike = isinstance(other, PlaneVector) and (other.axis, other.run) == (
                self.axis,
                self.run,
            )
            if not (alike or (isinstance(other, Registers) and other.shape[1] == self.axis == 1)):
                refuse("map over {} with {}", self, other)
            if alike:
                require_shape(self, other)
        theirs = [other.own if isinstance(other, PlaneVector) else other for other in others]
        own = self.own.map(
            lambda i, j, *values: function(*self._place(i, j), *values), *theirs, dtype=dtype
        )
        return dataclasses.replace(self, own=own)

    @func
    def operand(self, source: Tile, role: str) -> Tile:
        """Every lane has all of "a", and its own columns of "b"."""
        if self.axis != 1:
            refuse("product into {} whose lanes share its rows, from {}", self, source)
        if role == "a":
            return self.own.operand(source, role)
        _require_summable(source, self)
        return PlaneVector.full(source.shape, 0, self.dtype, 1, self.run).copy(source)

    @func
    def accumulate(self, a: Tile, b: Dynamic) -> PlaneVector:
        if not isinstance(a, Registers):
            refuse("product into {} of {} and {}", self, a, b)
        return dataclasses.replace(self, own=self.own.accumulate(a, b.own))


@intrinsic
def _split_depth(a: Dynamic, b: Dynamic) -> bool:
    both = isinstance(a, PlaneVector) and isinstance(b, PlaneVector)
    return both and (a.axis, b.axis, a.run) == (1, 0, b.run)


@dataclass(frozen=True)
class Interleaved(Tile):
    """A plane's sums. Each lane has those for its own part of the depth, until they are needed.

    The lanes take turns along the depth, `run` elements at a time.
    """

    own: Registers
    run: int = 1

    kind, scope = "interleaved", "plane"

    @property
    def shape(self) -> Shape:
        return self.own.shape

    @property
    def dtype(self) -> DType:
        return self.own.dtype

    @func
    def total(self) -> Registers:
        return self.own.map(lambda _, __, part: plane_sum(part))

    @func
    def store(self, target: Tile) -> None:
        total = self.total()
        if plane_elect():
            total.store(target)

    @func
    def operand(self, source: Tile, role: str) -> Tile:
        if isinstance(source, PlaneVector):
            return source
        if not isinstance(source, _READABLE):
            refuse("product into {} from {}", self, source)
        _require_summable(source, self)
        return PlaneVector.full(source.shape, 0, self.dtype, int(role == "a"), self.run).copy(
            source
        )

    @func
    def accumulate(self, a: Dynamic, b: Dynamic) -> Interleaved:
        if not _split_depth(a, b):
            refuse("product into {} of {} and {}", self, a, b)
        return Interleaved(self.own.accumulate(a.own, b.own), self.run)
