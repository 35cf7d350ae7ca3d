"""Which units are known to agree on each value."""

from __future__ import annotations

import enum
from collections.abc import Collection, Hashable, Sequence

from cubelet.ir import ops
from cubelet.ir.attributes import Position
from cubelet.ir.fragments import EACH, ELEMENTS, SCATTER
from cubelet.ir.nodes import Block, Function, Op, Undefined, Value
from cubelet.ir.products import GROUP_PRODUCT, PLANE_PRODUCT
from cubelet.ir.queries import carried, controls, outputs
from cubelet.ir.types import Space


class Level(enum.IntEnum):
    """The widest group whose active units all have the same value."""

    CUBE = 0
    PLANE = 1
    UNIT = 2


_POSITIONS: dict[Hashable, Level] = {Position.CUBE: Level.CUBE, Position.PLANE: Level.PLANE}
_PLANE_WIDE = (
    ops.PLANE_ANY,
    ops.PLANE_BALLOT,
    ops.PLANE_REDUCE,
    ops.PLANE_FIRST,
    ops.PLANE_BROADCAST,
)
_PER_UNIT = (
    ops.ATOMIC,
    ops.PLANE_ELECT,
    ops.PLANE_INCLUSIVE,
    ops.PLANE_EXCLUSIVE,
    PLANE_PRODUCT,
    GROUP_PRODUCT,
    EACH,
    ELEMENTS,
    SCATTER,
)


class Uniformity:
    def __init__(self, function: Function, diverging: Collection[Op] = ()) -> None:
        """`diverging` are control operations to treat as if each unit went its own way."""
        self._diverging = diverging
        self._levels: dict[Value, Level] = {}
        # Levels only rise, so whole passes reach the fixed point of every loop at once.
        self._rising = True
        while self._rising:
            self._rising = False
            self._block(function.body)

    def __getitem__(self, value: Value) -> Level:
        return self._levels.get(value, Level.CUBE)

    def of(self, values: Sequence[Value]) -> Level:
        return max(map(self.__getitem__, values), default=Level.CUBE)

    def control(self, op: Op) -> Level:
        return Level.UNIT if op in self._diverging else self.of(controls(op))

    def _block(self, block: Block) -> None:
        for op in block.ops:
            if op.regions:
                self._control(op)
            elif level := self._level(op):
                for result in op.results:
                    self._levels[result] = level

    def _level(self, op: Op) -> Level:
        kind = op.kind
        if kind is ops.POSITION:
            return _POSITIONS.get(op.attribute, Level.UNIT)
        if kind.pure:
            return self.of(op.operands)
        if kind in _PER_UNIT or (kind is ops.LOAD and op.operands[0].memory.space is Space.LOCAL):
            return Level.UNIT
        if kind is ops.PLANE_SHUFFLE:
            return max(Level.PLANE, self[op.operands[1]])
        if kind is ops.ASSUME_UNIFORM:
            return Level.CUBE
        return Level.PLANE if kind in _PLANE_WIDE else self.of(op.operands)

    def _control(self, op: Op) -> None:
        if op.kind is ops.FOR:
            self._levels[op.regions[0].arguments[0]] = self.of([op.operands[0], op.operands[2]])
        pairs = [] if op.kind is ops.IF else carried(op)
        for argument, first, _ in pairs:
            self._levels[argument] = self.of([argument, first])
        for region in op.regions:
            self._block(region)
        for argument, _, following in pairs:
            if self[following] > self[argument]:
                self._levels[argument], self._rising = self[following], True
        level = self.control(op)
        if op.kind is ops.IF:
            for result, *sides in zip(op.results, *(r.yields for r in op.regions), strict=True):
                # With one side undefined, only the units that took the other have a value at all.
                one_sided = any(isinstance(side, Undefined) for side in sides)
                self._levels[result] = max(
                    self.of(sides), min(level, Level.PLANE) if one_sided else level
                )
        else:
            sources = [a for a, _, _ in pairs] if op.kind is ops.FOR else outputs(op)
            for result, source in zip(op.results, sources, strict=True):
                self._levels[result] = max(level, self[source])
