"""Sums held in a driver's fragments of one size, which can do little but multiply.

For anything else they bounce, a block at a time, through shared memory to a `Spread`'s scalars.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from cubelet.ir.fragments import (
    BLOCK,
    GATHER,
    MULTIPLY,
    READ_TILE,
    SCATTER,
    SPLAT,
    Fragment,
    Lines,
    fragment,
)
from cubelet.ir.nodes import TRUE, Storage, Value
from cubelet.ir.products import Fragments
from cubelet.ir.tiles import Group
from cubelet.ir.types import Space, Type
from cubelet.lang.dtypes import DType, lifted, lowered
from cubelet.lang.trace import current, emit
from cubelet.lang.values.runtime import Scalar
from cubelet.std.matrices.groups import own_group, plane_in
from cubelet.std.matrices.holding import Parts
from cubelet.std.matrices.indices import Index, sharing
from cubelet.std.matrices.spread import Spread
from cubelet.std.matrices.tiles import SharedTile


def products_into(sums: Type) -> list[Fragments]:
    """Those that have the largest fragment of sums that divides a block."""
    offered = (each for each in current().hardware.fixed if each.sums is sums)
    fitting = [each for each in offered if not any(BLOCK % side for side in each.shape[:2])]
    largest = max((each.shape[:2] for each in fitting), default=None)
    return [each for each in fitting if each.shape[:2] == largest]


def read_fragment(tile: SharedTile, row: Index, column: Index, type: Fragment) -> Value:
    lines = Lines(tile._form.arrangement.pitch, tile._form.by_columns)
    place = tile._memory.storage, tile._offset(row, column).value
    return emit(READ_TILE, *place, type=type, attribute=lines)


class Bouncing(Spread):
    """The parts are the fragments of each of the plane's blocks. Both go row by row."""

    def __init__(
        self, shape: tuple[int, int], dtype: DType, role: str, group: Group | None
    ) -> None:
        super().__init__(shape, dtype, role, group)
        self.kind = "bounce"
        self.products = products_into(lowered(dtype))
        rows, columns, _ = self.products[0].shape
        self.type = fragment(lowered(dtype), (rows, columns), "acc", False)
        self.corners = [(i, j) for i in range(0, BLOCK, rows) for j in range(0, BLOCK, columns)]
        tops = range(0, self.height, self.planes * BLOCK)
        self.blocks = [(top, left) for top in tops for left in range(0, self.width, BLOCK)]

    def _parts(self, values: Sequence[Value]) -> Parts:
        return tuple(Scalar(value, lifted(self.type)) for value in values)

    def _scratch(self) -> tuple[list[Value], list[Value]]:
        """The memory and the start of this plane's block, and the offset of each own element."""
        trace, type = current(), lowered(self.dtype)
        whole = Storage(type, Space.SHARED, trace.grid.planes * BLOCK * BLOCK)
        base = plane_in(own_group()) * (BLOCK * BLOCK)
        spots = Spread((BLOCK, BLOCK), self.dtype, "acc", None).spots()
        place = [trace.scratch.setdefault((Bouncing, type), whole), base.value]
        return place, [(base + row * BLOCK + column).value for row, column in spots]

    def _members(self) -> Iterator[list[int]]:
        """For each block, the positions of its elements among all the unit's."""
        tall, wide = BLOCK // self.down, BLOCK // self.across
        for top, left in self.blocks:
            first = top // self.planes // self.down * self.per_row + left // self.across
            yield [first + i * self.per_row + j for i in range(tall) for j in range(wide)]

    def pack(self, values: Sequence[Value]) -> Parts:
        made: list[Value] = []
        with sharing():
            place, offsets = self._scratch()
            for members in self._members():
                items = [v for at, k in zip(offsets, members, strict=True) for v in (at, values[k])]
                made += current().builder.emit(
                    GATHER, place + items, [self.type] * len(self.corners)
                )
        return self._parts(made)

    def unpack(self, parts: Parts) -> list[Value]:
        found: dict[int, Value] = {}
        with sharing():
            (place, offsets), each = self._scratch(), len(self.corners)
            for k, members in enumerate(self._members()):
                block = [part._value for part in parts[k * each : (k + 1) * each]]
                # What has only just been gathered is still at hand.
                values = block[0].made_by(GATHER)[3::2] or current().builder.emit(
                    SCATTER, place + block + offsets, [self.type.element] * len(offsets)
                )
                found |= zip(members, values, strict=True)
        return [found[k] for k in sorted(found)]

    def full(self, value: Scalar) -> Parts:
        one = emit(SPLAT, value._value, type=self.type)
        return self._parts([one] * len(self.blocks) * len(self.corners))

    def product(self, a: DType, b: DType, depth: int) -> Fragments | None:
        offered = (each for each in self.products if each.operands is lowered(a) is lowered(b))
        return next((each for each in offered if depth % each.shape[2] == 0), None)

    def multiply(self, a: SharedTile, b: SharedTile, sums: Parts, how: Fragments) -> Parts:
        (m, n, k), values, first = how.shape, [part._value for part in sums], self.plane() * BLOCK
        left, right = (
            fragment(how.operands, (m, k), "a", False),
            fragment(how.operands, (k, n), "b", False),
        )
        spots = [(top + i, start + j) for top, start in self.blocks for i, j in self.corners]
        tops, starts = (dict.fromkeys(axis) for axis in zip(*spots, strict=True))

        def step(start: Value, *values: Value) -> list[Value]:
            at = Index(0, start, k)
            rows = {i: read_fragment(a, first + i, at, left) for i in tops}
            columns = {j: read_fragment(b, at, Index(j), right) for j in starts}
            pairs = zip(spots, values, strict=True)
            return [TRUE, *(emit(MULTIPLY, rows[i], columns[j], value) for (i, j), value in pairs)]

        bounds = [Index(number).value for number in (0, a.shape[1], k)]
        return self._parts(current().builder.count(bounds, values, step))
