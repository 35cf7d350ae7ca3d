"""Moves small constants out of swizzled addresses, so that neighbours can be seen to be such.

If `k` and `key` are multiples of 8, then `(k + 3) ^ key` is `(k ^ key) + 3`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from cubelet.ir import ops
from cubelet.ir.nodes import Function, Op, Value, const, integer
from cubelet.ir.rewriter import Rewriter
from cubelet.ir.types import Space
from cubelet.passes.ranges import Ranges
from cubelet.passes.strides import Multiples


def separate_constants(function: Function) -> Function:
    swizzles = any(op.kind is ops.XOR for op in function.body.walk())
    if not swizzles or not any(each.memory.space is Space.SHARED for each in function.storage()):
        return function
    separator = _Separate(function)
    return separator.run(function) if separator.lows else function


class _Separate(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function, self.multiples = function, Multiples(function)
        # A power of two, and what the value leaves when it is divided by that.
        self.residues: dict[Value, tuple[int, int]] = {}
        # What is to be taken from each operand.
        self.lows: dict[Op, tuple[int, int]] = {}
        for op in function.body.walk():
            if op.kind.pure and op.result.type is function.grid.index:
                self.note(op)

    @functools.cached_property
    def ranges(self) -> Ranges:
        return Ranges(self.function)

    def residue(self, value: Value) -> tuple[int, int]:
        if (number := integer(value)) is not None:
            step = self.multiples[const(value.type, 0)]
            return step, number % step
        return self.residues.get(value) or (self.multiples[value], 0)

    def note(self, op: Op) -> None:
        if op.kind not in (ops.ADD, ops.XOR, ops.REMAINDER, ops.QUOTIENT):
            return
        (step, a), (other, b) = map(self.residue, op.operands)
        if op.kind in (ops.REMAINDER, ops.QUOTIENT):
            other, b = self.multiples[op.operands[1]], 0
        step = min(step, other)
        a, b = a % step, b % step
        if op.kind is ops.ADD:
            self.residues[op.result] = step, (a + b) % step
        elif (a or b) and (op.kind is ops.XOR or self.rounds_down(op)):
            self.lows[op] = a, b
            if op.kind is not ops.QUOTIENT:
                self.residues[op.result] = step, a ^ b

    def rounds_down(self, division: Op) -> bool:
        (least, _), (divisor, _) = self.ranges.numbers(division)
        return least >= 0 and divisor > 0

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op not in self.lows:
            return super().rewrite(op, operands)
        builder, type, (a, b) = self.builder, op.result.type, self.lows[op]
        x, y = (
            builder.op(ops.ADD, value, const(type, -low))
            for value, low in zip(operands, (a, b), strict=True)
        )
        whole = builder.op(op.kind, x, y)
        return [builder.op(ops.ADD, whole, const(type, 0 if op.kind is ops.QUOTIENT else a ^ b))]
