"""Quicker code for the planes that bear out a guessed stride, beside the code that is always right.

Only active lanes are tested. Lane 0 stands for the others even where it is not one of those.
"""

from __future__ import annotations

from collections.abc import Callable

from cubelet.ir import ops
from cubelet.ir.nodes import Const, Op
from cubelet.targets.llvm.arithmetic import quotients
from cubelet.targets.llvm.lanes import Lanes
from cubelet.targets.llvm.text import Operand, number


class Attempt:
    """What is written between its making and its `finish` runs only while no test has failed."""

    def __init__(self, lanes: Lanes, mask: Operand | None) -> None:
        self._lanes, self._mask, self._general = lanes, mask, lanes.writer.label("general")

    def give_up_if(self, fails: Operand) -> None:
        """A scalar, or a vector of which the mask's lanes count."""
        writer = self._lanes.writer
        if fails.lanes:
            fails = self._lanes.any(
                writer.binary("and", fails, self._mask) if self._mask else fails
            )
        writer.branch(fails, self._general, usual := writer.label("usual"))
        writer.start(usual)

    def finish(self, results: list[Operand], general: Callable[[], list[Operand]]) -> list[Operand]:
        writer = self._lanes.writer
        usual = results, writer.jump(after := writer.label("after"))
        writer.start(self._general)
        other = general(), writer.jump(after)
        writer.start(after)
        return writer.merge([usual, other])


def may_share_quotient(lanes: Lanes, op: Op) -> bool:
    """Whether it divides lanes that lie close together by one number, known only as it runs."""
    if op.kind not in (ops.QUOTIENT, ops.REMAINDER) or isinstance(op.operands[1], Const):
        return False
    varies = lanes.strides[op.result] is None and lanes.strides[op.operands[1]] == 0
    return varies and lanes.guesses[op.result] is not None


def divide(lanes: Lanes, op: Op) -> Operand:
    """LLVM merges no divisions in different blocks, so a `divmod` finds its quotient here."""
    writer, key = lanes.writer, (*op.operands, op.result.block, lanes.region)
    dividends, divisors = map(lanes.vector, op.operands)
    if key not in lanes.quotients:
        lanes.quotients[key] = _shared_quotient(lanes, dividends, lanes.held(op.operands[1]))
    if op.kind is ops.QUOTIENT:
        return lanes.quotients[key]
    return writer.binary("sub", dividends, writer.binary("mul", lanes.quotients[key], divisors))


def _shared_quotient(lanes: Lanes, dividends: Operand, divisor: Operand) -> Operand:
    """One scalar division serves all the lanes that are short of the divisor's next multiple."""
    writer, attempt = lanes.writer, Attempt(lanes, lanes.mask)
    dividends, divisor = writer.frozen(dividends), writer.frozen(divisor)
    attempt.give_up_if(writer.compare("icmp ult", divisor, divisor.like(2 * lanes.count)))
    whole = writer.binary("udiv", writer.extract(dividends, number(0)), divisor)
    floor, ones = writer.binary("mul", whole, divisor), divisor.like(-1)
    rests = writer.binary("sub", dividends, lanes.splat(floor))
    # Past the second of these, a rest is that of a lane below the floor, and has wrapped.
    limits = writer.binary("add", divisor, ones), writer.binary("xor", floor, ones)
    most = lanes.splat(writer.intrinsic("umin", *limits))
    attempt.give_up_if(writer.compare("icmp ugt", rests, most))
    return attempt.finish(
        [lanes.splat(whole)], lambda: [quotients(writer, dividends, lanes.splat(divisor))]
    )[0]
