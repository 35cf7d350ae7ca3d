"""Tiles in memory, whose elements any unit can read and write as `tile[i, j]`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from cubelet.lang.dtypes import DType
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, intrinsic
from cubelet.lang.values.planes import sync_cube
from cubelet.lang.values.positions import CUBE_DIM, UNIT_POS
from cubelet.std.matrices.matrix import Matrix
from cubelet.tile._base import Shape, Tile, Zeros, refuse, require, require_shape


@dataclass(frozen=True)
class Shared(Tile):
    """A `cb.shared_tile`, a tile from a pipeline, or a slot of a stage."""

    tile: Dynamic

    kind, scope = "shared", "cube"

    @property
    @intrinsic
    def shape(self) -> Shape:
        shape: Shape = self.tile.shape
        return shape

    @property
    @intrinsic
    def dtype(self) -> DType:
        dtype: DType = self.tile.dtype
        return dtype

    @property
    def T(self) -> Shared:
        return Shared(self.tile.T)

    @func
    def part(self, index: Dynamic, shape: Shape) -> Shared:
        """The one at `index` in the grid of parts of this shape."""
        return Shared(self.tile.part(index, shape))

    @func
    def __getitem__(self, index: Dynamic) -> Dynamic:
        return self.tile[index]

    @func
    def __setitem__(self, index: Dynamic, value: Dynamic) -> None:
        self.tile[index] = value

    @func
    def copy(self, source: Tile) -> Shared:
        """Unlike other copies it changes this tile. The whole cube takes part, and then meets."""
        if not isinstance(source, (Shared, Window, Zeros)):
            refuse("copy into {} from {}", self, source)
        require_shape(self, source)
        for k in range(UNIT_POS, self.shape[0] * self.shape[1], CUBE_DIM):
            self[divmod(k, self.shape[1])] = self.dtype(source[divmod(k, self.shape[1])])
        sync_cube()
        return self

    @func
    def _matrix(self, role: str, scope: str) -> Matrix:
        return Matrix.borrow(self.tile, role, scope)

    @func
    def _write(self, matrix: Matrix) -> None:
        matrix.store(self.tile)


@dataclass(frozen=True)
class Window(Tile):
    """A window on a tensor's last two axes. Its layout's boundary applies past their ends."""

    x: Dynamic
    layout: Dynamic
    # Whether a matrix is stored in it with `store_async`.
    asynchronous: bool = False
    _turned: bool = False

    kind, scope = "window", "cube"

    @staticmethod
    @func
    def at(x: Dynamic, start: Sequence[Dynamic], shape: Shape, boundary: Dynamic = 0) -> Window:
        """`start` is the index of its first element."""
        require(x.ndim >= 2, "a window needs a tensor of rank 2 or more")
        return Window(x, x.layout(boundary).slice(start, (*(1,) * (x.ndim - 2), *shape)))

    @property
    @intrinsic
    def shape(self) -> Shape:
        *_, rows, columns = self.layout.sizes
        return (columns, rows) if self._turned else (rows, columns)

    @property
    @intrinsic
    def dtype(self) -> DType:
        dtype: DType = self.x.dtype
        return dtype

    @property
    def T(self) -> Window:
        return dataclasses.replace(self, _turned=not self._turned)

    @intrinsic
    def _index(self, pair: Sequence[Dynamic], batch: int = 0) -> tuple[Dynamic, ...]:
        return (*(batch,) * (self.x.ndim - 2), *(pair[::-1] if self._turned else pair))

    @func
    def part(self, index: Dynamic, shape: Shape) -> Window:
        """The one at `index` in the grid of parts of this shape."""
        rows, columns = self.shape
        whole = not (rows % shape[0] or columns % shape[1])
        require(whole, "parts of shape {} do not divide a tile of shape {}", shape, self.shape)
        inside = (index[0] >= 0) & (index[0] < rows // shape[0])
        assert inside & (index[1] >= 0) & (index[1] < columns // shape[1]), "there is no such part"
        start = self._index((index[0] * shape[0], index[1] * shape[1]))
        return dataclasses.replace(self, layout=self.layout.slice(start, self._index(shape, 1)))

    @func
    def __getitem__(self, index: Dynamic) -> Dynamic:
        return self.layout.read(self.x, self._index(index))

    @func
    def __setitem__(self, index: Dynamic, value: Dynamic) -> None:
        self.layout.write(self.x, self._index(index), value)

    @func
    def _order(self) -> tuple[int, ...]:
        rank = self.x.ndim
        return (*range(rank - 2), *self._index((rank - 2, rank - 1))[-2:])

    @func
    def _matrix(self, role: str, scope: str) -> Matrix:
        return Matrix.load(self.x, self.layout, self.shape, role, self._order(), scope)

    @func
    def _write(self, matrix: Matrix) -> None:
        store = matrix.store_async if self.asynchronous else matrix.store
        store(self.x, self.layout, self._order())
