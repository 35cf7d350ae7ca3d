"""How a matrix is held: what every way of holding one must be able to do."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import TypeAlias

from cubelet.ir.attributes import Reduction
from cubelet.ir.tiles import Group
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.runtime import Scalar
from cubelet.std.matrices.tiles import SharedTile
from cubelet.std.matrices.windows import Placing, Window

Parts: TypeAlias = tuple[Scalar, ...]
Held: TypeAlias = "tuple[Holding, Parts]"


class Holding(abc.ABC):
    """It depends on nothing but these four and the target, so matrices that are alike can meet.

    `group` is None for a plane's own matrix. A matrix of one column has a value for each row.
    """

    kind: str

    def __init__(
        self, shape: tuple[int, int], dtype: DType, role: str, group: Group | None
    ) -> None:
        self.shape, self.dtype, self.role, self.group = shape, dtype, role, group

    @abc.abstractmethod
    def full(self, value: Scalar) -> Parts: ...

    @abc.abstractmethod
    def each(
        self, function: Callable[..., Dynamic], operands: Sequence[Held], *, placed: bool
    ) -> Parts:
        """Make each element from those of `operands`, after its row and column if `placed`.

        An operand has this shape, or one column. The function gives a scalar of this type.
        """

    @abc.abstractmethod
    def load(self, window: Window, place: Placing) -> Parts: ...

    @abc.abstractmethod
    def store(self, parts: Parts, window: Window, place: Placing) -> None:
        """The tensor has this type."""

    @abc.abstractmethod
    def read(self, tile: SharedTile) -> Parts: ...

    @abc.abstractmethod
    def write(self, parts: Parts, tile: SharedTile, first: int = 0) -> None:
        """A smaller tile gets some of an operand's depth, from `first`."""

    @abc.abstractmethod
    def reduce(self, parts: Parts, how: Reduction, result: Holding) -> Parts:
        """Each row's. The type is one that has arithmetic."""

    @abc.abstractmethod
    def matches(self, other: Holding) -> bool:
        """Whether `each` can take an operand that is held that way."""
