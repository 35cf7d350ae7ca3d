"""Constant folding, through each operation's reference evaluation, and exact identities."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from cubelet.ir import ops
from cubelet.ir.nodes import (
    FALSE,
    TRUE,
    Const,
    Evaluation,
    Operation,
    Undefined,
    Value,
    const,
    const_from_bits,
    integer,
)
from cubelet.ir.types import BOOL, U16, U32, Type

if TYPE_CHECKING:
    from cubelet.ir.builder import Builder

_ONE_UNIT = np.ones(1, np.bool_)


def evaluate(kind: Operation, operands: Sequence[Const], type: Type, attribute: Hashable) -> Const:
    assert kind.reference is not None
    with np.errstate(all="ignore"):
        result = kind.reference(
            Evaluation(type, attribute, _ONE_UNIT), *(c.lanes() for c in operands)
        )
    return const_from_bits(type, int(np.asarray(result).view(f"u{type.size}")[0]))


def identity(builder: Builder, kind: Operation, operands: list[Value], type: Type) -> Value | None:
    """A simpler value with the same bits, if there is one. A commutative constant comes last."""
    rule = _RULES.get(kind)
    return None if rule is None else rule(builder, type, *operands)


def _split(value: Value) -> tuple[Value, int]:
    """An integer as something plus a constant."""
    if (parts := value.made_by(ops.ADD)) and (number := integer(parts[1])) is not None:
        return parts[0], number
    return value, 0


# Integer constants move outwards, so that neighbouring addresses share all but one addend.
def _add(builder: Builder, type: Type, a: Value, b: Value) -> Value | None:
    if type.is_float:
        return None
    base, offset = _split(a)
    if (number := integer(b)) is not None:
        if number == 0:
            return a
        return builder.op(ops.ADD, base, const(type, offset + number)) if offset else None
    other, more = _split(b)
    if offset or more:
        return builder.op(ops.ADD, builder.op(ops.ADD, base, other), const(type, offset + more))
    return None


def _sub(builder: Builder, type: Type, a: Value, b: Value) -> Value | None:
    if type.is_float:
        return None
    if (number := integer(b)) is not None:
        return builder.op(ops.ADD, a, const(type, -number))
    return const(type, 0) if a is b else None


def _mul(builder: Builder, type: Type, a: Value, b: Value) -> Value | None:
    if not isinstance(b, Const):
        return None
    if b.number == 1:
        return a
    if type.is_float:
        return None
    if b.number == 0:
        return b
    base, offset = _split(a)
    if offset:
        return builder.op(ops.ADD, builder.op(ops.MUL, base, b), const(type, offset * b.number))
    return None


def _and(builder: Builder, type: Type, a: Value, b: Value) -> Value | None:
    if a is b or b is const(type, -1):
        return a
    return b if b is const(type, 0) else None


def _or(builder: Builder, type: Type, a: Value, b: Value) -> Value | None:
    if a is b or b is const(type, 0):
        return a
    return b if b is const(type, -1) else _rejoined(a, b)


def _half_of(value: Value) -> Value | None:
    """The word whose low half this is, with zeros above."""
    (half,) = value.made_by(ops.CAST) or (value,)
    word = half.made_by(ops.CAST) if half.type is U16 else None
    return word[0] if word and word[0].type is value.type is U32 else None


def _rejoined(low: Value, high: Value) -> Value | None:
    """The word that these halves came from, as when 16-bit numbers are only moved."""
    word, raised = _half_of(low), high.made_by(ops.SHL)
    if word is None or not raised or integer(raised[1]) != 16:
        return None
    lowered = (upper := _half_of(raised[0])) and upper.made_by(ops.SHR)
    return word if lowered and lowered[0] is word and integer(lowered[1]) == 16 else None


def _xor(builder: Builder, type: Type, a: Value, b: Value) -> Value | None:
    return a if b is const(type, 0) else None


def _not(builder: Builder, type: Type, a: Value) -> Value | None:
    return inner[0] if (inner := a.made_by(ops.NOT)) else None


def _shift(builder: Builder, type: Type, a: Value, count: Value) -> Value | None:
    return a if integer(count) == 0 else None


def _quotient(builder: Builder, type: Type, a: Value, b: Value) -> Value | None:
    return a if integer(b) == 1 else None


def _remainder(builder: Builder, type: Type, a: Value, b: Value) -> Value | None:
    return const(type, 0) if integer(b) == 1 else None


def _same(builder: Builder, type: Type, a: Value, b: Value) -> Value | None:
    return a if a is b else None


def _reflexive(test: Callable[[int, int], bool]) -> Callable[..., Value | None]:
    def rule(builder: Builder, type: Type, a: Value, b: Value) -> Value | None:
        return const(BOOL, test(0, 0)) if a is b and a.type.is_integer else None

    return rule


def _select(builder: Builder, type: Type, condition: Value, a: Value, b: Value) -> Value | None:
    if condition is TRUE or a is b or isinstance(b, Undefined):
        return a
    if condition is FALSE or isinstance(a, Undefined):
        return b
    if inner := condition.made_by(ops.NOT):
        return builder.op(ops.SELECT, inner[0], b, a)
    if type is not BOOL:
        return None
    if b is FALSE or b is condition:
        return builder.op(ops.AND, condition, a)
    if a is TRUE or a is condition:
        return builder.op(ops.OR, condition, b)
    if a is FALSE:
        return builder.op(ops.AND, builder.op(ops.NOT, condition), b)
    return builder.op(ops.OR, builder.op(ops.NOT, condition), a) if b is TRUE else None


def _cast(builder: Builder, type: Type, a: Value) -> Value | None:
    if a.type is type:
        return a
    inner = a.made_by(ops.CAST)
    if inner and type.is_integer and a.type.bits >= type.bits:
        return (
            builder.op(ops.CAST, inner[0], type=type) if inner[0].type.bits >= type.bits else None
        )
    return None


def _bitcast(builder: Builder, type: Type, a: Value) -> Value | None:
    if a.type is type:
        return a
    if a.type.is_integer and type.is_integer:
        return builder.op(ops.CAST, a, type=type)
    inner = a.made_by(ops.BITCAST)
    return builder.op(ops.BITCAST, inner[0], type=type) if inner else None


_RULES: dict[Operation, Callable[..., Value | None]] = {
    ops.ADD: _add,
    ops.SUB: _sub,
    ops.MUL: _mul,
    ops.AND: _and,
    ops.OR: _or,
    ops.XOR: _xor,
    ops.NOT: _not,
    ops.SHL: _shift,
    ops.SHR: _shift,
    ops.FLOOR_DIV: _quotient,
    ops.QUOTIENT: _quotient,
    ops.MOD: _remainder,
    ops.REMAINDER: _remainder,
    ops.MIN: _same,
    ops.MAX: _same,
    ops.EQ: _reflexive(operator.eq),
    ops.NE: _reflexive(operator.ne),
    ops.LT: _reflexive(operator.lt),
    ops.LE: _reflexive(operator.le),
    ops.SELECT: _select,
    ops.CAST: _cast,
    ops.BITCAST: _bitcast,
}
