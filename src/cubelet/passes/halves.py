"""Finds where arithmetic on 16-bit floats can take a shorter way to the same numbers.

Each such operation extends its operands to f32 and narrows its result, so a chain of them is
mostly rounding, and a division finds more bits than are kept.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence

from cubelet.ir import ops
from cubelet.ir.nodes import Block, Const, Function, Op, Value, integer
from cubelet.ir.types import BF16, Type
from cubelet.passes.capabilities import Capabilities
from cubelet.passes.preparing import Preparing

_ARITHMETIC = (ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.FMA, ops.NEG, ops.ABS, ops.SQRT, ops.SELECT)
# The search for where a NaN could come from gives up after this many values.
_MOST_SOURCES = 100
# A reciprocal costs about two divisions, so it must serve more.
_FEWEST_QUOTIENTS = 4


def needs_no_nan_test(value: Value, type: Type, target: Capabilities) -> bool:
    """Whether any NaN that an expanded f32 may be has zeros in the bits that `type` drops.

    Rounding such a NaN as if it were a number leaves it as it is.
    """
    if type is not BF16 or not target.keeps_nan_fractions:
        return False
    sources = [value]
    for source in sources:
        if source.op is not None and source.op.kind in _ARITHMETIC:
            sources += [v for v in source.op.operands if v.type.is_float and v not in sources]
        elif not _has_no_long_nan(source):
            return False
        if len(sources) > _MOST_SOURCES:
            return False
    return True


def _has_no_long_nan(value: Value) -> bool:
    if isinstance(value, Const):
        return not math.isnan(value.number) or not value.bits & 0xFFFF
    (bits,) = value.made_by(ops.BITCAST) or (value,)
    shifted = bits.made_by(ops.SHL)
    return bool(shifted) and 16 <= (integer(shifted[1]) or 0) < 32


def share_reciprocals(function: Function) -> Function:
    """Multiplies by a reciprocal where a divisor serves a loop, or several quotients."""
    found = list(_quotients(function.body, frozenset(), frozenset()))
    uses = collections.Counter((halves[1], op.result.block) for op, halves, _ in found)
    chosen = {
        op: halves
        for op, halves, invariant in found
        if invariant or uses[halves[1], op.result.block] >= _FEWEST_QUOTIENTS
    }
    return _ByReciprocals(function, chosen).run(function) if chosen else function


def _quotients(
    block: Block, around: frozenset[Block], outside: frozenset[Block]
) -> Iterator[tuple[Op, list[Value], bool]]:
    """Each narrowing that ends a division in one 16-bit type, its operands, and whether the divisor
    is from one of the blocks `outside` the nearest loop. Those `around` hold this block.
    """
    around |= {block}
    for op in block.ops:
        for region in op.regions:
            yield from _quotients(region, around, outside if op.kind is ops.IF else around)
        if op.kind is ops.NARROW and op.result.type.bits == 16:
            wide = op.operands[0].made_by(ops.DIV)
            halves = [half for value in wide for half in value.made_by(ops.EXTEND)]
            if [half.type for half in halves] == [op.result.type] * 2:
                yield op, halves, bool(outside) and halves[1].block in (None, *outside)


class _ByReciprocals(Preparing):
    def __init__(self, function: Function, chosen: dict[Op, list[Value]]) -> None:
        super().__init__(function, (divisor for _, divisor in chosen.values()))
        self.chosen = chosen

    def prepare(self, value: Value) -> Value:
        """Nothing uses this quotient, but its expansion has the reciprocal."""
        return self.builder.op(ops.BY_RECIPROCAL, value, value)

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op in self.chosen:
            return [self.builder.op(ops.BY_RECIPROCAL, *self.values(self.chosen[op]))]
        return super().rewrite(op, operands)
