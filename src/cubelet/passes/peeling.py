"""Splits a loop that strides over a plane or a cube into whole steps and a remainder.

In `for j in range(UNIT_POS, n, CUBE_DIM)` each unit has its own trip count, so a SIMD target
would run all of it under masks. The whole steps are uniform and need none. Where the whole
cube takes them they are marked to run in lockstep, which walks memory in order.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubelet.ir import ops
from cubelet.ir.attributes import LoopNote, Position
from cubelet.ir.nodes import TRUE, Function, Op, Value, const
from cubelet.ir.rewriter import Rewriter
from cubelet.passes.ranges import Ranges
from cubelet.passes.uniformity import Level, Uniformity

# A longer body is not worth compiling twice.
_LONGEST_BODY = 600


def peel_strided_loops(function: Function) -> Function:
    return _Peel(function).run(function)


def _addends(value: Value, depth: int = 0) -> list[Value]:
    parts = value.made_by(ops.ADD) if depth < 4 else ()
    return [addend for part in parts for addend in _addends(part, depth + 1)] or [value]


class _Peel(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.grid, self.levels, self.ranges = function.grid, Uniformity(function), Ranges(function)
        self.control = Level.CUBE
        self.in_remainder = False

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not op.regions:
            return super().rewrite(op, operands)
        outer = self.control
        peeled = self.peel(op, operands) if op.kind is ops.FOR and not self.in_remainder else None
        if peeled is None:
            self.control = max(outer, self.levels.control(op))
            peeled = super().rewrite(op, operands)
        self.control = outer
        return peeled

    def peel(self, op: Op, operands: list[Value]) -> Sequence[Value] | None:
        builder, (body,), type = self.builder, op.regions, operands[0].type
        addends = _addends(op.operands[0])
        varying = [addend for addend in addends if self.levels[addend] is Level.UNIT]
        which = varying[0].op.attribute if len(varying) == 1 and varying[0].op else None
        if which not in (Position.UNIT, Position.LANE) or body.yields[0] is not TRUE:
            return None
        addends.remove(varying[0])
        level = self.levels.of([*addends, *op.operands[1:3]])
        starts, stops, steps = self.ranges.numbers(op)[:3]
        if level is Level.UNIT or steps[0] <= 0:
            return None
        if sum(1 for _ in body.walk()) > _LONGEST_BODY:
            return None
        (own,), (_, stop, step, *first) = self.values(varying), operands
        base = builder.fold(ops.ADD, const(type, 0), self.values(addends))
        lockstep = which is Position.UNIT and max(level, self.control) is Level.CUBE
        span = self.grid.units if lockstep else self.grid.plane_dim
        if which is Position.UNIT and not lockstep:
            plane = builder.op(ops.POSITION, type=type, attribute=Position.PLANE)
            base = builder.op(ops.ADD, base, builder.op(ops.MUL, plane, const(type, span)))
            own = builder.op(ops.POSITION, type=type, attribute=Position.LANE)
        # The whole steps end early enough that nothing here wraps.
        end = builder.op(ops.MAX, stop, const(type, type.lowest + span - 1))
        end = builder.op(ops.MIN, end, builder.op(ops.SUB, const(type, type.highest - span), step))
        end = builder.op(ops.SUB, end, const(type, span - 1))

        def whole_step(counter: Value, _: Value, *values: Value) -> list[Value]:
            go, *following = self.inline(body, builder.op(ops.ADD, counter, own), *values)
            return [go, builder.op(ops.ADD, counter, step), *following]

        self.control = Level.UNIT
        note = LoopNote.LOCKSTEP if lockstep else None
        rest, *values = builder.count([base, end, step], [base, *first], whole_step, note)
        self.in_remainder, last = True, builder.op(ops.ADD, rest, own)
        wraps = max(starts[1], stops[1] + steps[1] + span) >= type.highest
        if steps[0] >= span > self.grid.plane_dim and not wraps:
            # No unit has more than one step left, but many planes take it.
            results: Sequence[Value] = builder.branch(
                builder.op(ops.LT, last, stop),
                lambda: self.inline(body, last, *values)[1:],
                lambda: values,
            )
        else:
            results = super().rewrite(op, [last, stop, step, *values])
        self.in_remainder = False
        return results
