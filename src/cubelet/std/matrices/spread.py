"""A matrix whose elements are scalars, dealt out to units in a known pattern.

Planes take strips of 16 rows in turn, so no row leaves its plane. Planes left over repeat the work
of the first ones. Within a strip the lanes form a grid, which on a GPU is the tensor cores' own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from cubelet.ir import ops, types
from cubelet.ir.attributes import Reduction
from cubelet.ir.nodes import TRUE, Value, const
from cubelet.ir.products import STRIP
from cubelet.ir.tiles import Group
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic, current, emit
from cubelet.lang.values.arithmetic import both
from cubelet.lang.values.runtime import Scalar
from cubelet.std.matrices.groups import lane, plane_in
from cubelet.std.matrices.holding import Held, Holding, Parts
from cubelet.std.matrices.indices import Index, sharing
from cubelet.std.matrices.tiles import SharedTile
from cubelet.std.matrices.windows import Placing, Window

COMBINE = {Reduction.SUM: ops.ADD, Reduction.MIN: ops.MIN, Reduction.MAX: ops.MAX}


class Spread(Holding):
    """A unit's elements are its `rows()` by its `columns()`, row by row.

    With `turned`, those are of the matrix's transpose.
    """

    def __init__(
        self, shape: tuple[int, int], dtype: DType, role: str, group: Group | None
    ) -> None:
        super().__init__(shape, dtype, role, group)
        lanes, simd = current().grid.plane_dim, current().hardware.simd
        self.kind = "mma" if current().hardware.plane_products else "whitebox"
        self.turned = role == "b" and not simd
        self.height, self.width = shape[::-1] if self.turned else shape
        self.across = min(lanes, STRIP if simd else 4 if lanes <= 32 else 8)
        self.down, self.run = lanes // self.across, 1 if simd else 2
        strips, planes = self.height // STRIP, group.planes if group else 1
        self.planes = max(n for n in range(1, planes + 1) if strips % n == 0)
        self.per_row = max(self.width // self.across, 1)

    def plane(self) -> Index:
        return plane_in(self.group) % self.planes

    def rows(self) -> list[Index]:
        first = self.plane() * STRIP + lane() // self.across
        tops = range(0, self.height, self.planes * STRIP)
        return [first + (top + k) for top in tops for k in range(0, STRIP, self.down)]

    def columns(self, width: int | None = None) -> list[Index]:
        if (width := width or self.width) == 1:
            return [Index()]
        first, starts = lane() % self.across * self.run, range(0, width, self.across * self.run)
        return [first + (start + k) for start in starts for k in range(self.run)]

    def spots(self) -> list[tuple[Index, Index]]:
        """The row and column of each part."""
        columns = self.columns()
        return [(c, r) if self.turned else (r, c) for r in self.rows() for c in columns]

    def unpack(self, parts: Parts) -> list[Value]:
        """The unit's elements, in the order of `spots`."""
        return [part._value for part in parts]

    def pack(self, values: Sequence[Value]) -> Parts:
        return tuple(Scalar(value, self.dtype) for value in values)

    def by_rows(self, parts: Parts) -> list[list[Value]]:
        values = self.unpack(parts)
        return [values[k : k + self.per_row] for k in range(0, len(values), self.per_row)]

    def once(self, run: Callable[[], object]) -> None:
        """Leave out the units that only repeat others."""
        test: Value = TRUE
        if self.group is not None and self.planes < self.group.planes:
            test = emit(ops.LT, plane_in(self.group).value, Index(self.planes).value)
        if self.width == 1:
            test = both(test, emit(ops.EQ, (lane() % self.across).value, Index().value))

        def body() -> list[Value]:
            run()
            return []

        current().builder.branch(test, body)

    def full(self, value: Scalar) -> Parts:
        return (value,) * (self.height // self.planes // self.down * self.per_row)

    def each(
        self, function: Callable[..., Dynamic], operands: Sequence[Held], *, placed: bool
    ) -> Parts:
        columns: list[Sequence[Scalar]] = []
        for holding, parts in operands:
            assert isinstance(holding, Spread)
            values, times = holding.unpack(parts), self.per_row // holding.per_row
            columns.append([Scalar(v, holding.dtype) for v in values for _ in range(times)])
        if placed:
            with sharing():
                spots = [(row.scalar, column.scalar) for row, column in self.spots()]
            columns[:0] = zip(*spots, strict=True)
        return self.pack([element._value for element in map(function, *columns)])

    def load(self, window: Window, place: Placing) -> Parts:
        with sharing():
            places = [place.of(*spot) for spot in self.spots()]
            return self.pack(window.by_cases(place, lambda source: source.load(places)))

    def store(self, parts: Parts, window: Window, place: Placing) -> None:
        def write(target: Window) -> list[Value]:
            target.store([place.of(*spot) for spot in self.spots()], values)
            return []

        values = self.unpack(parts)
        with sharing():
            if self.kind == "mma" and self.dtype.itemsize == 2:
                pairs = zip(values[::2], values[1::2], strict=True)
                values = [half for pair in pairs for half in _as_halves(pair)]
            self.once(lambda: window.by_cases(place, write))

    def read(self, tile: SharedTile) -> Parts:
        with sharing():
            return self.pack([tile._read(*spot) for spot in self.spots()])

    def write(self, parts: Parts, tile: SharedTile, first: int = 0) -> None:
        part = Spread(tile.shape, self.dtype, self.role, self.group)
        start = first // self.across
        values = [value for row in self.by_rows(parts) for value in row[start:][: part.per_row]]

        def put() -> None:
            for spot, value in zip(part.spots(), values, strict=True):
                tile._write(*spot, value)

        with sharing():
            self.once(put)

    def reduce(self, parts: Parts, how: Reduction, result: Holding) -> Parts:
        with sharing():
            rows = self.by_rows(parts)
            return tuple(Scalar(self._across(_fold(row, how), how), self.dtype) for row in rows)

    def _across(self, value: Value, how: Reduction) -> Value:
        if self.down == 1:
            return emit(ops.PLANE_REDUCE, value, attribute=how)
        own = current().builder.cast(lane().value, types.U32)
        for bit in range(self.across.bit_length() - 1):
            other = emit(ops.XOR, own, const(types.U32, 1 << bit))
            value = emit(
                COMBINE[how], value, emit(ops.PLANE_SHUFFLE, value, other, type=value.type)
            )
        return value

    def matches(self, other: Holding) -> bool:
        return isinstance(other, Spread) and other.turned == self.turned


def _as_halves(pair: Sequence[Value]) -> list[Value]:
    """The same two values, taken from one word.

    A store's cases then share the words. Each would otherwise narrow the sums in its own way, and
    the driver would keep both results, in more registers than a large matrix leaves.
    """
    cast, type, shift = current().builder.cast, pair[0].type, const(types.U32, 16)
    low, high = (cast(emit(ops.BITCAST, v, type=types.U16), types.U32) for v in pair)
    word = emit(ops.OR, low, emit(ops.SHL, high, shift))
    halves = word, emit(ops.SHR, word, shift)
    return [emit(ops.BITCAST, cast(half, types.U16), type=type) for half in halves]


def _fold(values: Sequence[Value], how: Reduction) -> Value:
    """In a few chains, which can overlap."""
    combine = functools.partial(emit, COMBINE[how])
    chains = [functools.reduce(combine, values[k::4]) for k in range(min(len(values), 4))]
    return functools.reduce(combine, chains)
