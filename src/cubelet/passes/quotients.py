"""Finds quotients of one divisor from its reciprocal, where each division would have a branch.

A product by the rounded reciprocal, corrected once by its remainder, is the rounded quotient,
even next to a tie, unless something is outside the normal range on the way. A zero is outside it.
One branch tests that for several quotients, and divides them afresh if need be.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

from cubelet.ir import ops
from cubelet.ir.nodes import Block, Const, Function, Op, Value, const
from cubelet.ir.types import F32
from cubelet.passes.preparing import Preparing

# The quotients that share a branch. Their numerators wait in registers, and eight would spill.
_GROUP = 4
# The most operations that are moved up to have one numerator ready.
_MOST_MOVED = 64
# A smaller numerator's remainder may be rounded, and a smaller quotient's first guess.
_LEAST_NUMERATOR, _LEAST_QUOTIENT = 2.0**-100, 2.0**-124
# A larger divisor has a subnormal reciprocal.
_MOST_DIVISOR = 2.0**126

Divisions = dict[tuple[Block | None, Value], collections.deque[Op]]


def group_quotients(function: Function) -> Function:
    found: Divisions = collections.defaultdict(collections.deque)
    for op in filter(_divides, function.body.walk()):
        found[op.result.block, op.operands[1]].append(op)
    found = {key: each for key, each in found.items() if len(each) >= _GROUP}
    return _Grouping(function, found).run(function) if found else function


def _divides(op: Op) -> bool:
    """A driver turns a division by a power of two into one product, so that does not count."""
    if op.kind is not ops.DIV or op.result.type is not F32:
        return False
    divisor = op.operands[1]
    return not isinstance(divisor, Const) or abs(math.frexp(divisor.number)[0]) != 0.5


class _Grouping(Preparing):
    def __init__(self, function: Function, waiting: Divisions) -> None:
        super().__init__(function, (divisor for _, divisor in waiting))
        self.waiting = waiting
        self.order = {op: number for number, op in enumerate(function.body.walk())}
        self.done: set[Op] = set()

    def prepare(self, divisor: Value) -> tuple[Value, Value]:
        """The reciprocal, and the least quotient that it surely gives, or NaN for none."""
        make = self.builder.op
        reciprocal = make(ops.DIV, const(F32, 1), divisor)
        limits = const(F32, _LEAST_NUMERATOR), const(F32, _LEAST_QUOTIENT)
        least = make(ops.FMA, make(ops.ABS, reciprocal), *limits)
        normal = make(ops.LE, make(ops.ABS, divisor), const(F32, _MOST_DIVISOR))
        return reciprocal, make(ops.SELECT, normal, least, const(F32, math.nan))

    def visit(self, op: Op) -> None:
        if op in self.done:
            return
        group, moved = self.group_from(op) if _divides(op) else ([], set())
        if len(group) < _GROUP:
            super().visit(op)
            self.done.add(op)
            return
        for each in sorted(moved, key=self.order.__getitem__):
            self.visit(each)
        self.builder.span = op.span or self.builder.span
        numerators = self.values([each.operands[0] for each in group])
        quotients = self.divided(numerators, *self.values(op.operands[1:]))
        self.bind([each.result for each in group], quotients)
        self.done.update(group)

    def group_from(self, first: Op) -> tuple[list[Op], set[Op]]:
        """The next divisions that can join this one, and what must move up for them."""
        waiting = self.waiting.get((first.result.block, first.operands[1]))
        while waiting and waiting[0] in self.done:
            waiting.popleft()
        group, moved = list[Op](), set[Op]()
        for op in waiting or ():
            if len(group) == _GROUP or (needed := self.needed_for(op.operands[0], op)) is None:
                break
            group.append(op)
            moved.update(needed)
        return group, moved

    def needed_for(self, value: Value, user: Op) -> list[Op] | None:
        """The block's operations that are yet to compute a value, or None if they cannot move."""
        values, needed = [value], list[Op]()
        for each in values:
            op = each.op
            if op is None or each.block is not user.result.block or op in self.done or op in needed:
                continue
            if not op.kind.pure or _divides(op) or len(needed) == _MOST_MOVED:
                return None
            needed.append(op)
            values += op.operands
        return needed

    def divided(self, numerators: Sequence[Value], divisor: Value) -> list[Value]:
        """An overflow on the way, or an operand that is not finite, fails the test as NaN."""
        make, (reciprocal, least) = self.builder.op, self.prepare(divisor)
        quotients = []
        for numerator in numerators:
            guess = make(ops.MUL, numerator, reciprocal)
            remainder = make(ops.FMA, make(ops.NEG, divisor), guess, numerator)
            quotients.append(make(ops.FMA, remainder, reciprocal, guess))
        sure, *others = (make(ops.LE, least, make(ops.ABS, each)) for each in quotients)
        return self.builder.branch(
            self.builder.fold(ops.AND, sure, others),
            lambda: quotients,
            lambda: [make(ops.DIV, numerator, divisor) for numerator in numerators],
        )
