"""Lets a unit that has faulted leave its `while` loops, so that a fault is never a hang."""

from __future__ import annotations

from collections.abc import Sequence

from cubelet.ir import ops
from cubelet.ir.attributes import LoopNote
from cubelet.ir.nodes import FALSE, Block, Function, Op, Value
from cubelet.ir.queries import meets
from cubelet.ir.rewriter import Rewriter
from cubelet.passes.dead_code import remove_dead_code
from cubelet.passes.meetings import missed_meeting
from cubelet.passes.uniformity import Level, Uniformity


def escape_after_faults(function: Function) -> Function:
    kinds = {op.attribute if op.kind is ops.LOOP else op.kind for op in function.body.walk()}
    if not {ops.FAULT, LoopNote.WHILE} <= kinds:
        return function
    return remove_dead_code(_Escape(function).run(function))


class _Escape(Rewriter):
    """Threads two flags through the function: the unit has faulted, and its whole cube has.

    Only the second ends a loop whose results decide whether a barrier is reached.
    """

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.levels = Uniformity(function)
        self.function = function
        self.flags: list[Value] = [FALSE, FALSE]
        self.control = Level.CUBE

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        builder = self.builder
        if op.kind is ops.FAULT:
            uniform = max(self.control, self.levels[op.operands[0]]) is Level.CUBE
            for k in range(1 + uniform):
                self.flags[k] = builder.op(ops.OR, self.flags[k], operands[0])
        if not op.regions:
            return super().rewrite(op, operands)
        outer, before = self.control, list(self.flags)
        self.control = max(outer, self.levels.control(op))

        def run(block: Block, *arguments: Value) -> list[Value]:
            self.flags = list(arguments[-2:])
            return [*self.inline(block, *arguments[:-2]), *self.flags]

        def iterate(*arguments: Value) -> list[Value]:
            go, *values = run(op.regions[0], *arguments)[:-2]
            if not any(map(meets, op.walk())):
                shared = self.levels.control(op) is not Level.UNIT
                whole_cube = shared and bool(missed_meeting(self.function, [op]))
                go = builder.op(ops.AND, go, builder.op(ops.NOT, self.flags[whole_cube]))
            return [
                go,
                *values[: len(operands)],
                *self.flags,
                *values[len(operands) :],
                *self.flags,
            ]

        if op.kind is ops.IF:
            then, otherwise = op.regions
            results = builder.branch(
                operands[0], lambda: run(then, *before), lambda: run(otherwise, *before)
            )
        elif op.kind is ops.FOR:
            results = builder.count(
                operands[:3], operands[3:] + before, lambda *a: run(op.regions[0], *a)
            )
        else:
            results = builder.loop(operands + before, iterate, op.attribute)
        self.flags = [results[-2], results[-1] if self.control is Level.CUBE else before[1]]
        self.control = outer
        return results[:-2]
