"""Hides values from a driver's optimiser, which would otherwise change their results."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cubelet.ir import ops
from cubelet.ir.builder import Builder
from cubelet.ir.nodes import Const, Function, Global, Op, Operation, Value, integer
from cubelet.ir.rewriter import Rewriter
from cubelet.ir.types import U16, U32, U64

# Its operand, of which the driver's optimiser may assume nothing.
OPAQUE = Operation("opaque", ops.alike(1, ops.numbers), ops.lanewise(np.asarray))

_ROUNDING = (ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.FMA, ops.SQRT)


def conceal(builder: Builder, value: Value) -> Value:
    """`value`, but a driver cannot merge what computes it with what uses it."""
    if not ops.floats(value.type) or isinstance(value, Const):
        return value
    if value.made_by(OPAQUE) or value.made_by(ops.BITCAST) or value.made_by(ops.LOAD):
        return value
    return builder.op(OPAQUE, value)


def conceal_operands(builder: Builder, kind: Operation, operands: list[Value]) -> list[Value]:
    """The operands with which float arithmetic is done as written, on a driver that reorders it."""
    if kind not in _ROUNDING:
        return operands
    # Drivers multiply out a sum only by a constant, so a step of Horner's rule is safe as it is.
    horner = kind is ops.FMA and not any(isinstance(factor, Const) for factor in operands[:2])
    return [
        value if horner and k < 2 and value.made_by(ops.FMA) else conceal(builder, value)
        for k, value in enumerate(operands)
    ]


def hide_ranges(function: Function) -> Function:
    """Run after every pass that analyses integers.

    NVIDIA's driver (580) miscompiles a 64-bit product with a factor that it knows to be 0 or 1.
    It also takes an unsigned value that was sign-extended for the narrow value it came from, both
    in dividing it and in converting it to a float. And it negates a widened u16 in
    16 bits, where -32768 then fails to wrap.
    """
    everything = list(function.body.walk())
    # Moving bits into place is safe, and is all that a 16-bit float needs.
    used = {v for op in everything if op.kind not in (ops.SHL, ops.OR) for v in op.operands}
    used |= {v for op in everything for region in op.regions for v in region.yields}
    halves = {op for op in everything if _widens_a_half(op) and op.result in used}
    return _Hide(halves).run(function) if halves or any(map(_at_risk, everything)) else function


def _widens_a_half(op: Op) -> bool:
    if op.kind is not ops.CAST or op.operands[0].type is not U16:
        return False
    return op.result.type.is_integer and op.result.type.bits > 16


def _at_risk(op: Op) -> bool:
    if op.kind in (ops.QUOTIENT, ops.REMAINDER):
        return (integer(op.operands[1]) or 0).bit_count() != 1
    if op.kind is ops.MUL and op.result.type.is_integer and op.result.type.bits == 64:
        return not any(isinstance(factor, Const) for factor in op.operands)
    if op.kind is ops.CAST and op.result.type.is_float:
        return op.operands[0].type in (U32, U64)
    return False


class _Hide(Rewriter):
    def __init__(self, halves: set[Op]) -> None:
        super().__init__()
        self.halves = halves

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if _at_risk(op):
            operands = [
                v if isinstance(v, Global) else self.builder.op(OPAQUE, v) for v in operands
            ]
        results = super().rewrite(op, operands)
        return [self.builder.op(OPAQUE, *results)] if op in self.halves else results
