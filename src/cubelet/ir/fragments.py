"""Matrices that only the driver can see into, and the operations on them.

All the units that hold a fragment do each operation together, with the same operands. A constant
of a fragment's type is all zeros.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from cubelet.ir.nodes import Effect, Op, Operation, Value
from cubelet.ir.types import BOOL, Kind, Space, Type

# The side of the square that moves between scalars and fragments at once.
BLOCK = 16


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fragment(Type):
    """Its `role` is "a", "b" or "acc". A plane holds it, unless the `cube` does."""

    element: Type
    shape: tuple[int, int]
    role: str
    cube: bool


@functools.cache
def fragment(element: Type, shape: tuple[int, int], role: str, cube: bool, /) -> Fragment:
    name = f"fragment<{element}, {shape[0]}x{shape[1]}, {role}, {'cube' if cube else 'plane'}>"
    return Fragment(name, Kind.OPAQUE, element=element, shape=shape, role=role, cube=cube)


def fragment_of(value: Value) -> Fragment:
    assert isinstance(value.type, Fragment)
    return value.type


@dataclass(frozen=True)
class Lines:
    """A row, or with `by_columns` a column, starts every `pitch` elements."""

    pitch: int
    by_columns: bool


@dataclass(frozen=True)
class Addressing:
    """A `TensorLayout`'s rule, or None for a constant; and its axes in the matrix's order."""

    rule: str | None
    order: tuple[int, ...]


def _gives(op: Op) -> bool:
    return bool(op.results) and all(isinstance(value.type, Fragment) for value in op.results)


def _multiplies(op: Op) -> bool:
    a, b, sums = map(fragment_of, op.operands)
    fits = a.shape[1] == b.shape[0] and sums.shape == (a.shape[0], b.shape[1])
    return fits and (a.role, b.role, sums.role) == ("a", "b", "acc") and op.result.type is sums


def _addresses(op: Op) -> bool:
    count = 3 + 4 * len(op.detail(Addressing).order)
    return op.operands[0].memory.space is Space.GLOBAL and len(op.operands) == count


def _in_shared(op: Op) -> bool:
    return op.operands[0].memory.space is Space.SHARED


def _opens(op: Op) -> bool:
    return op.result.type is BOOL and len({fragment_of(v).shape for v in op.operands}) == 1


_TOGETHER = Effect.CONVERGENT
# (element). A fragment that has it everywhere.
SPLAT = Operation("splat", _gives, None, _TOGETHER)
# (sums). The same numbers in another type, or role, or both.
RECAST = Operation("recast", _gives, None, _TOGETHER)
# (a, b, sums).
MULTIPLY = Operation("multiply", _multiplies, None, _TOGETHER)
# (tiles, offset). The attribute is its `Lines`.
READ_TILE = Operation("read_tile", _in_shared, None, Effect.READ | _TOGETHER)
# (tensor, offset, the constant's bits or the fragment, shape..., strides..., starts..., sizes...).
# The offset is on 16 bytes, and each stride spans the axes after it. The rest have 32 bits.
LOAD_WINDOW = Operation("load_window", _addresses, None, Effect.READ | _TOGETHER)
STORE_WINDOW = Operation("store_window", _addresses, None, Effect.WRITE | _TOGETHER)

# (scratch, offset, then each of a unit's elements' offset and value) gives a block's fragments,
# row by row. The other takes (scratch, offset, fragments..., offsets...) and gives those values.
# Nothing else touches the scratch, which each plane has a block of.
GATHER = Operation("gather", _in_shared, None, _TOGETHER)
SCATTER = Operation("scatter", _in_shared, None, _TOGETHER)

# A function of elements is the first side of a branch on one of the next two, and the other side is
# never run. It begins with `ELEMENTS`, and any fragment that it yields comes from `COLLECT`.
# (fragments...). Its arguments are the row, the column and an element of each, perhaps repeatedly.
EACH = Operation("each", _opens, None, _TOGETHER)
# (fragment). It joins two elements of a row, and the result's row has the total in every column.
FOLD = Operation("fold", _opens, None, _TOGETHER)
ELEMENTS = Operation("elements", lambda op: not op.operands, None, _TOGETHER)
COLLECT = Operation("collect", _gives, None, _TOGETHER)
