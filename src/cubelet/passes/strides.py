"""How integers step from one lane to the next, and what they are multiples of.

A stride of 0 means that the active lanes agree, and None that nothing is known. An address
with stride 1 makes a vector access; with no stride, a gather.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence

from cubelet.ir import ops
from cubelet.ir.nodes import Block, Function, Op, Param, Storage, Undefined, Value, integer
from cubelet.ir.queries import carried, controls, outputs
from cubelet.ir.types import Space
from cubelet.passes.ranges import Ranges

_LARGEST = 1 << 16
_KEEPING_FACTORS = (ops.ADD, ops.SUB, ops.NEG, ops.CAST, ops.XOR, ops.MIN, ops.MAX)
_AGREEING = (ops.PLANE_ANY, ops.PLANE_BALLOT, ops.PLANE_REDUCE, ops.PLANE_FIRST, ops.ASSUME_UNIFORM)


class Multiples:
    """A power of two that divides each integer, given one for some positions."""

    def __init__(self, function: Function, positions: Mapping[Hashable, int] | None = None) -> None:
        self._known: dict[Value, int] = {}
        self._positions = positions or {}
        self._block(function.body)

    def _block(self, block: Block) -> None:
        for op in block.ops:
            kind, operands = op.kind, op.operands
            if kind is ops.POSITION:
                self._known[op.result] = self._positions.get(op.attribute, 1)
            elif kind is ops.FOR:
                self._known[op.regions[0].arguments[0]] = min(self[operands[0]], self[operands[2]])
                self._block(op.regions[0])
                for result, (_, first, following) in zip(op.results, carried(op), strict=True):
                    self._known[result] = min(self[first], self[following])
            elif op.regions:
                for region in op.regions:
                    self._block(region)
            elif not kind.pure or not op.result.type.is_integer:
                continue
            elif kind in _KEEPING_FACTORS:
                self._known[op.result] = min(self[value] for value in operands)
            elif kind is ops.REMAINDER and integer(operands[1]):
                self._known[op.result] = min(self[value] for value in operands)
            elif kind is ops.MUL:
                self._known[op.result] = min(self[operands[0]] * self[operands[1]], _LARGEST)
            elif kind is ops.SHL and (count := integer(operands[1])) is not None:
                self._known[op.result] = min(
                    self[operands[0]] << count % op.result.type.bits, _LARGEST
                )

    def __getitem__(self, value: Value) -> int:
        if isinstance(value, Param):
            return value.multiple
        if isinstance(value, Storage):
            return value.alignment // value.memory.element.size
        number = integer(value)
        return self._known.get(value, 1) if number is None else math.gcd(number, _LARGEST)


class Strides:
    """The stride of each value across `lanes` consecutive units.

    `positions` gives the stride of each position. Those in `aligned` are a multiple of `lanes`
    on the first lane.
    """

    def __init__(
        self,
        function: Function,
        lanes: int,
        positions: Mapping[Hashable, int],
        aligned: Sequence[Hashable] = (),
    ) -> None:
        self._lanes, self._positions = lanes, positions
        self.ranges = Ranges(function)
        self._multiples = Multiples(function, dict.fromkeys(aligned, lanes))
        self._settle(function)

    def _settle(self, function: Function) -> None:
        self._strides: dict[Value, int | None] = {}
        self._changed = True
        while self._changed:
            self._changed = False
            self._block(function.body)

    def __getitem__(self, value: Value) -> int | None:
        return self._strides.get(value, 0)

    def diverges(self, op: Op) -> bool:
        return any(self[value] != 0 for value in controls(op))

    def _shared(self, values: Sequence[Value]) -> int | None:
        strides = {self[value] for value in values if not isinstance(value, Undefined)} or {0}
        return strides.pop() if len(strides) == 1 else None

    def _either(self, values: Sequence[Value]) -> int | None:
        """Of a value that is one of these, and the same one on all lanes."""
        return self._shared(values)

    def _block(self, block: Block) -> None:
        for op in block.ops:
            if op.regions:
                self._control(op)
            elif op.results:
                stride = self._stride(op)
                for result in op.results:
                    self._strides[result] = (
                        None if stride is None or abs(stride) > _LARGEST else stride
                    )

    def _stride(self, op: Op) -> int | None:
        kind = op.kind
        if kind is ops.POSITION:
            return self._positions.get(op.attribute, 0)
        if kind in _AGREEING or kind is ops.PLANE_BROADCAST:
            return 0
        if kind is ops.PLANE_SHUFFLE:
            return 0 if self[op.operands[1]] == 0 else None
        if not kind.pure and (kind is not ops.LOAD or op.operands[0].memory.space is Space.LOCAL):
            return None
        strides = [stride for value in op.operands if (stride := self[value]) is not None]
        if len(strides) < len(op.operands):
            return None
        if not any(strides):
            return 0
        return self._affine(op, strides) if kind.pure and op.result.type.is_integer else None

    def _affine(self, op: Op, strides: list[int]) -> int | None:
        kind, x, y = op.kind, strides[0], strides[-1]
        number = integer(op.operands[-1])
        if kind is ops.ADD or kind is ops.SUB:
            return x + y if kind is ops.ADD else x - y
        if kind is ops.NEG:
            return -x
        if kind is ops.SELECT:
            return self._either(op.operands[1:]) if x == 0 else None
        if kind is ops.CAST:
            source = op.operands[0].type
            if op.result.type.bits <= source.bits:
                return x if op.result.type.bits >= 32 else None
            # Widening keeps the stride if no lane, active or not, is near the point of wrapping.
            least, most = self.ranges.numbers(op)[0]
            return x if max(-least, most) + abs(x) * self._lanes < 1 << source.bits - 1 else None
        if number is None:
            return None
        if kind is ops.MUL:
            return x * number
        if kind is ops.SHL:
            return x << number % op.result.type.bits
        if kind is ops.QUOTIENT or kind is ops.REMAINDER:
            # An aligned run of lanes never crosses a multiple of a multiple of its length.
            if (
                x == 1
                and number > 0
                and number % self._lanes == 0 == self._multiples[op.operands[0]] % self._lanes
            ):
                return int(kind is ops.REMAINDER)
        return None

    def _control(self, op: Op) -> None:
        strides = self._strides
        if op.kind is ops.FOR:
            start, _, step = op.operands[:3]
            strides[op.regions[0].arguments[0]] = self[start] if self[step] == 0 else None
        pairs = [] if op.kind is ops.IF else carried(op)
        for argument, first, _ in pairs:
            strides[argument] = self._shared([first, argument] if argument in strides else [first])
        for region in op.regions:
            self._block(region)
        for argument, _, following in pairs:
            if self[argument] is not None and self._shared([argument, following]) is None:
                strides[argument], self._changed = None, True
        diverges = self.diverges(op)
        if op.kind is ops.IF:
            for result, *sides in zip(op.results, *(r.yields for r in op.regions), strict=True):
                one_sided = any(isinstance(side, Undefined) for side in sides)
                strides[result] = None if diverges and not one_sided else self._either(sides)
        else:
            sources = [a for a, _, _ in pairs] if op.kind is ops.FOR else outputs(op)
            for result, source in zip(op.results, sources, strict=True):
                strides[result] = None if diverges else self[source]
