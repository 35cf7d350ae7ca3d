"""Plane operations, as shuffles of a vector. Reductions follow one fixed tree."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cubelet.ir import ops, reference
from cubelet.ir.attributes import Position, Reduction
from cubelet.ir.nodes import Const, Evaluation, Op, Operation, Value, const
from cubelet.ir.nodes import Lanes as Numbers
from cubelet.targets.llvm.lanes import Lanes
from cubelet.targets.llvm.text import Operand, number, zero

# How many operations back a shuffle's source lane is followed.
_DEEPEST = 8


def _combine(lanes: Lanes, op: Op, a: Operand, b: Operand) -> Operand:
    writer, how, type = lanes.writer, op.detail(Reduction), op.result.type
    if how is Reduction.SUM or how is Reduction.PROD:
        return writer.binary("f" * type.is_float + ("add" if how is Reduction.SUM else "mul"), a, b)
    least = how in (Reduction.MIN, Reduction.FAST_MIN)
    if type.is_float:
        return writer.select(writer.compare("fcmp olt" if least else "fcmp ogt", a, b), a, b)
    return writer.intrinsic(("s" if type.is_signed else "u") + ("min" if least else "max"), a, b)


def _terms(lanes: Lanes, op: Op) -> tuple[Operand, Operand]:
    """The operand with the identity on inactive lanes, and that identity."""
    type, value = op.result.type, lanes.vector(op.operands[0])
    identity = lanes.vector(const(type, reference.identity(op.detail(Reduction), type)))
    return value if lanes.mask is None else lanes.writer.select(
        lanes.mask, value, identity
    ), identity


def _reduce(lanes: Lanes, op: Op) -> list[Operand]:
    value, _ = _terms(lanes, op)
    while value.lanes > 1:
        half = value.lanes // 2
        low, high = (lanes.writer.shuffle(value, range(k, k + half)) for k in (0, half))
        value = _combine(lanes, op, low, high)
    return [lanes.writer.extract(value, number(0))]


def _scan(lanes: Lanes, op: Op) -> list[Operand]:
    value, identity = _terms(lanes, op)

    def shifted(distance: int) -> Operand:
        order = (k - distance if k >= distance else lanes.count for k in range(lanes.count))
        return lanes.writer.shuffle(value, order, identity)

    for step in range(lanes.count.bit_length() - 1):
        value = _combine(lanes, op, shifted(1 << step), value)
    return [value if op.kind is ops.PLANE_INCLUSIVE else shifted(1)]


def _by_lane(value: Value, count: int, depth: int = _DEEPEST) -> Numbers | None:
    """An integer or a bool on each lane, if it depends on nothing but the lane's number."""
    if isinstance(value, Const):
        return np.repeat(value.lanes(), count)
    if (op := value.op) is None or not depth or value.type.is_float:
        return None
    if op.kind is ops.POSITION and op.attribute is Position.LANE:
        return np.arange(count, dtype=value.type.numpy)
    if not op.kind.pure or op.kind.reference is None or len(op.results) != 1:
        return None
    operands = []
    for operand in op.operands:
        if (known := _by_lane(operand, count, depth - 1)) is None:
            return None
        operands.append(known)
    with np.errstate(all="ignore"):
        at = Evaluation(value.type, op.attribute, np.ones(count, np.bool_))
        return np.asarray(op.kind.reference(at, *operands))


def _shuffle(lanes: Lanes, op: Op) -> list[Operand]:
    writer, value = lanes.writer, lanes.vector(op.operands[0])
    if lanes.strides[op.result] == 0:
        return [writer.extract(value, lanes.held(op.operands[1]))]
    if (order := _by_lane(op.operands[1], lanes.count)) is not None:
        return [writer.shuffle(value, (int(lane) % lanes.count for lane in order))]
    # LLVM has no shuffle by a run-time vector, but turns this pattern into one instruction.
    sources, result = lanes.vector(op.operands[1]), zero(value)
    sources = writer.binary("and", sources, sources.like(lanes.count - 1))
    for lane in map(number, range(lanes.count)):
        result = writer.insert(result, writer.extract(value, writer.extract(sources, lane)), lane)
    return [result]


def _elect(lanes: Lanes, op: Op) -> list[Operand]:
    writer, bits = lanes.writer, lanes.bits(lanes.everyone())
    lowest = writer.binary("and", bits, writer.binary("sub", zero(bits), bits))
    return [writer.convert("bitcast", lowest, lanes.everyone())]


def _votes(lanes: Lanes, op: Op) -> Operand:
    return lanes.restrict(lanes.vector(op.operands[0]))


def _ballot(lanes: Lanes, op: Op) -> list[Operand]:
    assert lanes.count <= 32
    return [
        lanes.writer.convert("zext", lanes.bits(_votes(lanes, op)), number(0)),
        *[number(0)] * 3,
    ]


def _first(lanes: Lanes, op: Op) -> list[Operand]:
    return [lanes.on_first(op.operands[0], lanes.everyone())]


RULES: dict[Operation, Callable[[Lanes, Op], list[Operand]]] = {
    ops.PLANE_REDUCE: _reduce,
    ops.PLANE_INCLUSIVE: _scan,
    ops.PLANE_EXCLUSIVE: _scan,
    ops.PLANE_SHUFFLE: _shuffle,
    ops.PLANE_ELECT: _elect,
    ops.PLANE_ANY: lambda lanes, op: [lanes.any(_votes(lanes, op))],
    ops.PLANE_BALLOT: _ballot,
    ops.PLANE_FIRST: _first,
    ops.ASSUME_UNIFORM: _first,
}
