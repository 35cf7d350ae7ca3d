"""Tiles that are a `cb.Matrix`. The device decides how one is held, and so which kind it is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from cubelet.lang.dtypes import DType
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.std.matrices.matrix import Matrix
from cubelet.std.matrices.products import mma
from cubelet.tile._base import Shape, Tile, Zeros, refuse, require_shape
from cubelet.tile._memory import Shared, Window


@dataclass(frozen=True)
class Fragment(Tile):
    """Its kind is its matrix's, or with one column "row-wise"."""

    matrix: Matrix

    @staticmethod
    @func
    def full(shape: Shape, value: Dynamic, dtype: DType, scope: str = "plane") -> Fragment:
        return Fragment(Matrix.full(shape, value, dtype, scope=scope))

    @property
    def kind(self) -> str:
        return "row-wise" if self.shape[1] == 1 else self.matrix.kind

    @property
    def scope(self) -> str:
        return self.matrix.scope

    @property
    def shape(self) -> Shape:
        return self.matrix.shape

    @property
    def dtype(self) -> DType:
        return self.matrix.dtype

    @func
    def copy(self, source: Tile) -> Fragment:
        require_shape(self, source)
        if isinstance(source, Zeros):
            return Fragment.full(self.shape, 0, self.dtype, self.scope)
        if not isinstance(source, (Fragment, Shared, Window)):
            refuse("copy into {} from {}", self, source)
        return self.operand(source, "acc").cast(self.dtype)

    @func
    def store(self, target: Tile) -> None:
        if not isinstance(target, (Shared, Window)):
            refuse("store of {} into {}", self, target)
        require_shape(self, target)
        target._write(self.matrix)

    @func
    def cast(self, dtype: DType) -> Fragment:
        return Fragment(self.matrix.cast(dtype))

    @func
    def map(
        self, function: Callable[..., Dynamic], *others: Dynamic, dtype: DType | None = None
    ) -> Fragment:
        for other in others:
            if not isinstance(other, Fragment):
                refuse("map over {} with {}", self, other)
        return Fragment(self.matrix.map(function, *(each.matrix for each in others), dtype=dtype))

    @func
    def row_max(self) -> Fragment:
        return Fragment(self.matrix.row_max())

    @func
    def row_sum(self) -> Fragment:
        return Fragment(self.matrix.row_sum())

    @func
    def operand(self, source: Tile, role: str) -> Fragment:
        """A shared tile is borrowed, so it must not change before the product."""
        if isinstance(source, Fragment):
            return Fragment(source.matrix.as_role(role))
        if not isinstance(source, (Shared, Window)):
            refuse("product into {} from {}", self, source)
        return Fragment(source._matrix(role, self.scope))

    @func
    def accumulate(self, a: Dynamic, b: Dynamic) -> Fragment:
        return Fragment(mma(a.matrix, b.matrix, self.matrix))
