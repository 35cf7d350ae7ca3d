"""Gives an `over` launch its cubes on a GPU, with several consecutive units to a thread.

One element a thread cannot saturate a GPU's memory. The body is copied for each of a thread's
units, operation by operation, so that their accesses stand together and can be coalesced.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from cubelet.ir import ops
from cubelet.ir.attributes import Coordinate, Position
from cubelet.ir.builder import Builder
from cubelet.ir.nodes import TRUE, Function, Op, Value, const
from cubelet.ir.queries import uses_planes
from cubelet.ir.rewriter import Rewriter
from cubelet.ir.types import Space
from cubelet.passes.capabilities import Capabilities
from cubelet.passes.strides import Multiples, Strides

_THREADS = 128
_MOST_OPERATIONS = 1600


@dataclass(frozen=True)
class Tiling:
    """How units are dealt to threads. With `by_rows`, each thread stays within a row."""

    threads: int
    width: int
    by_rows: bool

    @classmethod
    def from_facts(cls, facts: Mapping[str, int]) -> Tiling | None:
        """The tiling whose fields are among an artifact's facts, if it is of an `over` launch."""
        if "width" not in facts:
            return None
        return cls(facts["threads"], facts["width"], bool(facts["by_rows"]))

    def cubes(self, shape: Sequence[int]) -> int:
        rows = math.prod(shape[:-1]) if self.by_rows else 1
        columns = shape[-1] if self.by_rows else math.prod(shape)
        return -(-rows * -(-columns // self.width) // self.threads)

    @property
    def units_per_cube(self) -> int | None:
        """None if that depends on the length of the rows."""
        return None if self.by_rows else self.threads * self.width


class Placed(Rewriter):
    """Copies an `over` kernel's body for the unit at a given place."""

    def __init__(self, builder: Builder, positions: dict[Hashable, Value]) -> None:
        super().__init__(builder)
        self.positions = positions

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.kind is ops.POSITION and op.attribute in self.positions:
            return [self.positions[op.attribute]]
        return super().rewrite(op, operands)


class Rows:
    """An `over` launch as rows of columns. It is one row unless the kernel asks for coordinates."""

    def __init__(self, function: Function, builder: Builder) -> None:
        self.builder, self.extents = builder, function.grid.extents
        self.by_rows = any(isinstance(op.attribute, Coordinate) for op in function.body.walk())
        split = len(self.extents) - 1 if self.by_rows else 0
        self.one = const(function.grid.index, 1)
        self.count = builder.fold(ops.MUL, self.one, self.extents[:split])
        self.columns = builder.fold(ops.MUL, self.one, self.extents[split:])

    def place(self, row: Value, column: Value) -> Placed:
        make = self.builder.op
        positions: dict[Hashable, Value] = {
            Position.ABSOLUTE: make(ops.ADD, make(ops.MUL, row, self.columns), column)
        }
        if self.by_rows:
            positions[Coordinate(len(self.extents) - 1)] = column
            for axis in range(len(self.extents) - 2, 0, -1):
                positions[Coordinate(axis)] = make(ops.REMAINDER, row, self.extents[axis])
                row = make(ops.QUOTIENT, row, self.extents[axis])
            positions[Coordinate(0)] = row
        return Placed(self.builder, positions)


def _width(function: Function, target: Capabilities, by_rows: bool) -> int:
    everything = list(function.body.walk())
    # A kernel with loops has work enough for each thread, and needs all the threads it can get.
    if uses_planes(function) or any(op.kind in (ops.FOR, ops.LOOP) for op in everything):
        return 1
    if any(storage.memory.space is Space.LOCAL for storage in function.storage()):
        return 1
    if not function.grid.extents:
        return 1
    last = Coordinate(len(function.grid.extents) - 1)
    strides = Strides(function, 1, {Position.ABSOLUTE: 1, last: 1})
    accesses = [
        op for op in everything if op.kind in (ops.LOAD, ops.STORE) and strides[op.operands[1]] == 1
    ]
    if not accesses:
        return 1
    width = target.vector_bytes // max(op.operands[0].memory.element.size for op in accesses)
    start = min(width, function.grid.extents[-1].multiple) if by_rows else width
    multiples = Multiples(function, {last: width, Position.ABSOLUTE: start})
    outermost = set(function.body.ops)
    wide = [
        op
        for op in accesses
        if op in outermost
        and op.operands[2] is TRUE
        and op.operands[0].memory.space is Space.GLOBAL
        and min(multiples[op.operands[0]], multiples[op.operands[1]]) >= width
    ]
    pays = 2 * len(wide) >= len(accesses) and len(everything) * width <= _MOST_OPERATIONS
    return width if pays else 1


def _rounds(function: Function, target: Capabilities) -> int:
    """How often a thread repeats its wide accesses. More than are needed only slow compiling."""
    tensors = {op.operands[0] for op in function.body.ops if op.kind is ops.LOAD}
    streams = sum(memory.memory.space is Space.GLOBAL for memory in tensors)
    return -(-target.loads_in_flight // max(streams, 1))


def widen(function: Function, target: Capabilities) -> tuple[Function, Tiling]:
    builder, index = Builder(), function.grid.index
    make, rows = builder.op, Rows(function, builder)
    threads, width = min(_THREADS, target.max_cube_dim), _width(function, target, rows.by_rows)
    room = _MOST_OPERATIONS // (width * (sum(1 for _ in function.body.walk()) + 1))
    rounds = 1 if width == 1 or rows.by_rows else min(max(room, 1), _rounds(function, target))
    if target.splits_vectors:
        # Each access then covers one word, and neighbouring threads take neighbouring words.
        sizes = [p.memory.element.size for p in function.params if not p.type.is_scalar]
        word = min(width, max(4 // min(sizes, default=4), 1))
        width, rounds = (
            word,
            1 if rows.by_rows else min(width * rounds // word, target.loads_in_flight),
        )
    several = width * rounds > 1

    def number(value: int) -> Value:
        return const(index, value)

    cube, unit = (
        make(ops.POSITION, type=index, attribute=p) for p in (Position.CUBE, Position.UNIT)
    )
    if rows.by_rows:
        thread = make(ops.ADD, make(ops.MUL, cube, number(threads)), unit)
        per_row = make(ops.QUOTIENT, make(ops.ADD, rows.columns, number(width - 1)), number(width))
        row = make(ops.QUOTIENT, thread, per_row)
        first = make(ops.MUL, make(ops.SUB, thread, make(ops.MUL, row, per_row)), number(width))
        end, leftovers = make(ops.ADD, first, number(width)), [first, rows.columns, rows.one]
    else:
        row, start = number(0), make(ops.MUL, cube, number(threads * width * rounds))
        first = make(ops.ADD, start, make(ops.MUL, unit, number(width)))
        end = make(
            ops.ADD,
            *((start, number(threads * width * rounds)) if several else (first, rows.one)),
        )
        leftovers = [make(ops.ADD, start, unit), rows.columns, number(threads)]

    def together() -> list[Value]:
        steps = [turn * threads * width + k for turn in range(rounds) for k in range(width)]
        units = [rows.place(row, make(ops.ADD, first, number(step))) for step in steps]
        for op in function.body.ops:
            for copy in units:
                copy.visit(op)
        return []

    def one(column: Value) -> list[Value]:
        return [TRUE, *rows.place(row, column).inline(function.body)]

    def in_turn() -> list[Value]:
        return builder.count(leftovers, [], one) if several else []

    whole = make(ops.LE, end, rows.columns)
    builder.branch(make(ops.LT, row, rows.count), lambda: builder.branch(whole, together, in_turn))
    grid = dataclasses.replace(function.grid, cube_dim=(threads, 1, 1), extents=())
    tiling = Tiling(threads, width * rounds, rows.by_rows)
    return dataclasses.replace(function, body=builder.block, grid=grid), tiling
