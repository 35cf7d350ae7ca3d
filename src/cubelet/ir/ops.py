"""The operations of the IR, each with its type rule, effects and reference evaluation.

Maths functions are operations too, but each is defined beside its expansion, in `std`.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cubelet.ir import reference
from cubelet.ir.attributes import Atomic, AtomicKind, Reduction
from cubelet.ir.nodes import (
    Effect,
    Evaluation,
    Lanes,
    Op,
    Operation,
    Reference,
    Value,
    round_to_odd,
)
from cubelet.ir.types import BOOL, F32, U32, Memory, Space, Type

_Rule = Callable[[Op], bool]
_Class = Callable[[Type], bool]


def _types(values: list[Value]) -> list[Type]:
    return [value.type for value in values]


def scalar(type: Type) -> bool:
    return type.is_scalar


def floats(type: Type) -> bool:
    return type.is_float and type.bits >= 32


def integers(type: Type) -> bool:
    return type.is_integer and type.bits >= 32


def numbers(type: Type) -> bool:
    return floats(type) or integers(type)


def _bits(type: Type) -> bool:
    return type.is_integer or type is BOOL


def alike(count: int, allowed: _Class, result: Type | None = None) -> _Rule:
    """The rule for `count` operands of one type, giving that type or `result`."""

    def accepts(op: Op) -> bool:
        type = op.operands[0].type
        fits = allowed(type) and _types(op.operands) == [type] * count
        return fits and _types(op.results) == [result or type]

    return accepts


def lanewise(function: Callable[..., Lanes]) -> Reference:
    """The reference evaluation that applies a NumPy function to each unit's operands."""

    def evaluate(at: Evaluation, /, *operands: Lanes) -> Lanes:
        return np.asarray(function(*operands)).astype(at.type.numpy, copy=False)

    return evaluate


def _unary(name: str, allowed: _Class, function: Callable[..., Lanes]) -> Operation:
    return Operation(name, alike(1, allowed), lanewise(function))


def _binary(
    name: str, allowed: _Class, function: Callable[..., Lanes], *, cheap: bool = True
) -> Operation:
    return Operation(name, alike(2, allowed), lanewise(function), cheap=cheap)


def _symmetric(
    name: str, allowed: _Class, function: Callable[..., Lanes], result: Type | None = None
) -> Operation:
    return Operation(name, alike(2, allowed, result), lanewise(function), commutative=True)


# Float arithmetic may have a `Precision` as its attribute.
# Arithmetic is on 32- and 64-bit types only: narrower ones are for storage.
ADD = _symmetric("add", numbers, np.add)
SUB = _binary("sub", numbers, np.subtract)
MUL = _symmetric("mul", numbers, np.multiply)
NEG = _unary("neg", numbers, np.negative)
ABS = _unary("abs", numbers, np.abs)
MIN = _symmetric("min", numbers, np.minimum)
MAX = _symmetric("max", numbers, np.maximum)
DIV = _binary("div", floats, np.divide, cheap=False)
FMA = Operation("fma", alike(3, floats), lanewise(reference.fma))
SQRT = Operation("sqrt", alike(1, floats), lanewise(np.sqrt), cheap=False)
FLOOR = _unary("floor", floats, np.floor)
CEIL = _unary("ceil", floats, np.ceil)
TRUNC = _unary("trunc", floats, np.trunc)
ROUND = _unary("round", floats, np.rint)
# Its operand, which is not fused with what uses it. It is gone once products are fused.
UNFUSED = _unary("unfused", floats, np.asarray)

# Both floor, and give 0 for a divisor of 0.
FLOOR_DIV = _binary("floor_div", integers, np.floor_divide, cheap=False)
MOD = _binary("mod", integers, np.remainder, cheap=False)
# The hardware's division: operands read as unsigned, any result for a divisor of 0.
QUOTIENT = _binary("quotient", integers, reference.as_unsigned(np.floor_divide), cheap=False)
REMAINDER = _binary("remainder", integers, reference.as_unsigned(np.remainder), cheap=False)
MUL_HI = _symmetric("mul_hi", integers, reference.mul_hi)

AND = _symmetric("and", _bits, np.bitwise_and)
OR = _symmetric("or", _bits, np.bitwise_or)
XOR = _symmetric("xor", _bits, np.bitwise_xor)
NOT = _unary("not", _bits, np.invert)
# The count is taken modulo the width. `shr` is arithmetic on signed types.
SHL = _binary("shl", integers, lambda a, n: a << (n & 8 * a.itemsize - 1))
SHR = _binary("shr", integers, lambda a, n: a >> (n & 8 * a.itemsize - 1))
POPCOUNT = _unary("popcount", integers, reference.as_unsigned(np.bitwise_count))
LEADING_ZEROS = _unary("leading_zeros", integers, reference.as_unsigned(reference.leading_zeros))
REVERSE_BITS = _unary("reverse_bits", integers, reference.as_unsigned(reference.reverse_bits))

EQ = _symmetric("eq", numbers, np.equal, BOOL)
NE = _symmetric("ne", numbers, np.not_equal, BOOL)
LT = Operation("lt", alike(2, numbers, BOOL), lanewise(np.less))
LE = Operation("le", alike(2, numbers, BOOL), lanewise(np.less_equal))
IS_NAN = Operation("is_nan", alike(1, floats, BOOL), lanewise(np.isnan))
# 0 <= index < size, for a size that is not negative: one unsigned comparison.
IN_BOUNDS = Operation(
    "in_bounds", alike(2, integers, BOOL), lanewise(lambda i, n: (i >= 0) & (i < n))
)
SELECT = Operation(
    "select",
    lambda op: _types(op.operands) == [BOOL, op.result.type, op.result.type],
    lanewise(np.where),
)


def _converts(source: _Class, target: _Class) -> _Rule:
    return lambda op: (
        len(op.operands) == 1 and source(op.operands[0].type) and target(op.result.type)
    )


def _casts(op: Op) -> bool:
    source, target = op.operands[0].type, op.result.type
    if source.is_integer:
        return target.is_integer or (source.bits >= 32 and floats(target))
    return floats(source) and floats(target)


# Between integers (wrapping), and to f32 or f64 (rounding to nearest even).
CAST = Operation("cast", _casts, lanewise(np.asarray))
# To f32, rounding to odd: the first step to any narrower float, so that it rounds only once.
TO_ODD = Operation("to_odd", _converts(numbers, lambda t: t is F32), lanewise(round_to_odd))
# The same from f64, and right for a subnormal result even on a device that flushes those.
TO_TINY_ODD = Operation("to_tiny_odd", TO_ODD.accepts, TO_ODD.reference)
# Rounds an f32 to ten fraction bits.
ROUND_TF32 = Operation("round_tf32", alike(1, lambda t: t is F32), lanewise(reference.round_tf32))
# From f32 to a narrower float, as ml_dtypes does it; and back to f32 or f64.
NARROW = Operation(
    "narrow",
    _converts(lambda t: t is F32, lambda t: t.is_float and t.bits < 32),
    lanewise(np.asarray),
)
EXTEND = Operation(
    "extend", _converts(lambda t: t.is_float and t.bits < 32, floats), lanewise(np.asarray)
)
# To bf16, from a number or from a NaN whose low 16 bits are zeros.
NARROW_UNCHECKED = Operation("narrow_unchecked", NARROW.accepts, NARROW.reference)
# The quotient of two 16-bit floats in f32, narrowed again. Its costly part needs only the divisor.
BY_RECIPROCAL = Operation(
    "by_reciprocal",
    alike(2, lambda t: t.is_float and t.bits == 16),
    lanewise(lambda a, b: a.astype(np.float32) / b.astype(np.float32)),
)
# Truncates and saturates; NaN gives 0.
TO_INTEGER = Operation("to_integer", _converts(floats, integers), reference.to_integer)
# The hardware's conversion: any result for a value that does not fit.
TO_INTEGER_UNCHECKED = Operation(
    "to_integer_unchecked", _converts(floats, integers), reference.to_integer
)
BITCAST = Operation(
    "bitcast",
    lambda op: op.operands[0].type.bits == op.result.type.bits > 1,
    lambda at, *operands: operands[0].view(at.type.numpy),
)

# The attribute is a `Position` or a `Coordinate`.
POSITION = Operation("position", lambda op: not op.operands and integers(op.result.type), None)
# Its operand, which the user promises to be the same throughout the cube.
ASSUME_UNIFORM = Operation(
    "assume_uniform", alike(1, scalar), lanewise(np.asarray), Effect.CONVERGENT
)


def _accesses(op: Op, data: list[Value]) -> bool:
    memory, offset, predicate = _types(op.operands[:3])
    return (
        isinstance(memory, Memory)
        and integers(offset)
        and offset.is_signed
        and predicate is BOOL
        and all(value.type is memory.element for value in data)
    )


def _atomic_accepts(op: Op) -> bool:
    kind = op.detail(Atomic).kind
    count = {AtomicKind.LOAD: 0, AtomicKind.CAS: 2}.get(kind, 1)
    return (
        _accesses(op, op.operands[3:] + op.results)
        and len(op.operands) == 3 + count
        and op.operands[0].memory.space in (Space.GLOBAL, Space.SHARED)
    )


# (memory, offset, predicate, values...). A load or store moves consecutive elements, and its
# attribute is their number. An atomic's is an `Atomic`, and it gives the old value.
LOAD = Operation(
    "load",
    lambda op: _accesses(op, op.results) and len(op.results) == op.attribute,
    reference.load,
    Effect.READ,
)
STORE = Operation(
    "store",
    lambda op: _accesses(op, op.operands[3:]) and len(op.operands) - 3 == op.attribute,
    reference.store,
    Effect.WRITE,
)
ATOMIC = Operation("atomic", _atomic_accepts, reference.atomic, Effect.READ | Effect.WRITE)
# (memory, offset), which need not be in bounds. The attribute is whether it will be written.
PREFETCH = Operation(
    "prefetch",
    lambda op: op.operands[0].memory.space is Space.GLOBAL and integers(op.operands[1].type),
    None,
    Effect.HINT,
)
# Memory that has an address, as u32, from the word that holds its element 0; and the bytes before
# that element.
WORDS = Operation("words", lambda op: op.result.memory.element is U32, None)
LEAD = Operation("lead", lambda op: op.operands[0].memory.space is Space.GLOBAL, None)
# The attribute is the `Scope` of a plane or the cube, or a `Group`.
BARRIER = Operation("barrier", lambda op: not op.operands, None, Effect.BARRIER)
# (condition, integers...). Reports the integers where the condition holds, and goes on. The
# attribute numbers the site; what it says to the user is not part of the IR.
FAULT_VALUES = 32
FAULT = Operation(
    "fault",
    lambda op: (
        op.operands[0].type is BOOL
        and len(op.operands) <= 1 + FAULT_VALUES
        and all(integers(v.type) for v in op.operands[1:])
    ),
    None,
    Effect.FAULT,
)


def _plane(name: str, accepts: _Rule, evaluate: Reference) -> Operation:
    return Operation(name, accepts, evaluate, Effect.CONVERGENT)


def _reads_lane(op: Op) -> bool:
    return scalar(op.result.type) and _types(op.operands) == [op.result.type, U32]


def _combines(op: Op) -> bool:
    return isinstance(op.attribute, Reduction) and alike(1, numbers)(op)


PLANE_ELECT = _plane("plane_elect", lambda op: op.result.type is BOOL, reference.plane_elect)
PLANE_ANY = _plane("plane_any", alike(1, lambda t: t is BOOL), reference.plane_any)
PLANE_BALLOT = _plane(
    "plane_ballot",
    lambda op: _types(op.operands) == [BOOL] and _types(op.results) == [U32] * 4,
    reference.plane_ballot,
)
# (value, lane), with a lane inside the plane. A broadcast's lane is plane-uniform.
PLANE_SHUFFLE = _plane("plane_shuffle", _reads_lane, reference.plane_shuffle)
PLANE_BROADCAST = _plane("plane_broadcast", _reads_lane, reference.plane_shuffle)
# The value of the lowest active lane.
PLANE_FIRST = _plane("plane_first", alike(1, scalar), reference.plane_first)
# The attribute is a `Reduction`.
PLANE_REDUCE = _plane("plane_reduce", _combines, reference.plane_reduce)
PLANE_INCLUSIVE = _plane("plane_inclusive", _combines, reference.plane_inclusive)
PLANE_EXCLUSIVE = _plane("plane_exclusive", _combines, reference.plane_exclusive)


def _if_accepts(op: Op) -> bool:
    results = _types(op.results)
    return _types(op.operands) == [BOOL] and [_types(r.yields) for r in op.regions] == [results] * 2


def _for_accepts(op: Op) -> bool:
    (body,) = op.regions
    counter, carried = op.operands[0].type, _types(op.results)
    return (
        integers(counter)
        and _types(op.operands) == [counter] * 3 + carried
        and _types(body.arguments) == [counter, *carried]
        and _types(body.yields) == [BOOL, *carried]
    )


def _loop_accepts(op: Op) -> bool:
    (body,) = op.regions
    carried = _types(op.operands)
    return _types(body.arguments) == carried and (
        _types(body.yields) == [BOOL, *carried, *_types(op.results)]
    )


# (condition). Two regions, which yield the results.
IF = Operation("if", _if_accepts, None, Effect.CONTROL)
# (start, stop, step, carried...), counting as Python's `range`; a step of 0 runs nothing. The
# body receives (counter, carried...) and yields (go on, carried...). The last are the results.
FOR = Operation("for", _for_accepts, None, Effect.CONTROL)
# (carried...). The body runs at least once and yields (go on, carried..., results...).
LOOP = Operation("loop", _loop_accepts, None, Effect.CONTROL)
