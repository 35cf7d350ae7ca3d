"""What every tile has. A kind overrides the operations that it can do, and refuses the rest."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from cubelet.errors import CompileError
from cubelet.lang.dtypes import DType
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic

Shape = tuple[int, int]


def _refuse(operation: str, kinds: tuple[str, ...]) -> NoReturn:
    raise CompileError(f"there is no {operation.format(*(f'a tile of kind {k!r}' for k in kinds))}")


@func
def refuse(operation: str, *tiles: Dynamic) -> NoReturn:
    """`operation` has a {} for each tile."""
    _refuse(operation, tuple(t.kind if isinstance(t, Tile) else "not a tile" for t in tiles))


def require(holds: bool, problem: str, *details: object) -> None:
    """Unlike an `assert`, it is a compile error under run-time control too."""
    if not holds:
        raise CompileError(problem.format(*details))


class Tile:
    """`scope` is who holds it: a "unit", a "plane", a "group" or the "cube"."""

    @property
    def kind(self) -> str:
        raise NotImplementedError

    @property
    def scope(self) -> str:
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    @func
    def copy(self, source: Tile) -> Tile:
        """A tile like this one, with the elements of `source` converted to its type."""
        refuse("copy into {} from {}", self, source)

    @func
    def store(self, target: Tile) -> None:
        """Write it to a shared tile or a window, converted to the type there."""
        refuse("store of {} into {}", self, target)

    @func
    def cast(self, dtype: DType) -> Tile:
        refuse("cast of {}", self)

    @func
    def map(
        self, function: Callable[..., Dynamic], *others: Tile, dtype: DType | None = None
    ) -> Tile:
        """Each element becomes `function(row, column, element, *others' elements)`, as `dtype`.

        The others are of the same kind, or have a value for each row, as `row_max` gives.
        """
        refuse("map over {}", self)

    @func
    def row_max(self) -> Tile:
        refuse("row maximum of {}", self)

    @func
    def row_sum(self) -> Tile:
        refuse("row sum of {}", self)

    @func
    def operand(self, source: Tile, role: str) -> Tile:
        """`source` in the form in which this tile takes it as the "a" or "b" of a product."""
        refuse("product into {} from {}", self, source)

    @func
    def accumulate(self, a: Tile, b: Tile) -> Tile:
        """This plus `a @ b`, for two of its operands."""
        refuse("product into {} of {} and {}", self, a, b)

    @func
    def partition(
        self, partitioner: Dynamic, compute_index: Dynamic, plane_dim: int, num_partitions_col: int
    ) -> Tile:
        """The grid of a stage's tiles that belongs to this plane or unit."""
        refuse("partition of {}: only a 'stage' has them", self)


@func
def require_shape(tile: Tile, other: Tile) -> None:
    require(
        tile.shape == other.shape, "tiles of shapes {} and {} do not mix", tile.shape, other.shape
    )


@dataclass(frozen=True)
class Zeros(Tile):
    """A source of zeros, for a copy."""

    _shape: Shape
    _dtype: DType

    kind, scope = "none", "cube"

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @func
    def __getitem__(self, index: Dynamic) -> Dynamic:
        return self.dtype(0)
