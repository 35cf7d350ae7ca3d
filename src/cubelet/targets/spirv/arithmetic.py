"""Spells the pure operations."""

from __future__ import annotations

from collections.abc import Callable

from cubelet.ir import nodes, ops, types
from cubelet.ir.attributes import Precision
from cubelet.ir.nodes import Operation
from cubelet.passes.hiding import OPAQUE
from cubelet.targets.spirv.grammar import GLSL, Decoration, Op
from cubelet.targets.spirv.header import ZERO
from cubelet.targets.spirv.values import Values

_Spelling = Op | GLSL | None
# By operand kind: float, signed, unsigned, bool.
_DIRECT: dict[Operation, tuple[_Spelling, ...]] = {
    ops.ADD: (Op.FAdd, Op.IAdd, Op.IAdd),
    ops.SUB: (Op.FSub, Op.ISub, Op.ISub),
    ops.MUL: (Op.FMul, Op.IMul, Op.IMul),
    ops.NEG: (Op.FNegate, Op.SNegate, Op.SNegate),
    ops.ABS: (GLSL.FAbs, GLSL.SAbs, Op.CopyObject),
    ops.MIN: (None, GLSL.SMin, GLSL.UMin),
    ops.MAX: (None, GLSL.SMax, GLSL.UMax),
    ops.DIV: (Op.FDiv,),
    ops.FMA: (GLSL.Fma,),
    ops.SQRT: (GLSL.Sqrt,),
    ops.FLOOR: (GLSL.Floor,),
    ops.CEIL: (GLSL.Ceil,),
    ops.TRUNC: (GLSL.Trunc,),
    ops.ROUND: (GLSL.RoundEven,),
    ops.AND: (None, Op.BitwiseAnd, Op.BitwiseAnd, Op.LogicalAnd),
    ops.OR: (None, Op.BitwiseOr, Op.BitwiseOr, Op.LogicalOr),
    ops.XOR: (None, Op.BitwiseXor, Op.BitwiseXor, Op.LogicalNotEqual),
    ops.POPCOUNT: (None, Op.BitCount, Op.BitCount),
    ops.REVERSE_BITS: (None, Op.BitReverse, Op.BitReverse),
    ops.EQ: (Op.FOrdEqual, Op.IEqual, Op.IEqual),
    ops.NE: (Op.FUnordNotEqual, Op.INotEqual, Op.INotEqual),
    ops.LT: (Op.FOrdLessThan, Op.SLessThan, Op.ULessThan),
    ops.LE: (Op.FOrdLessThanEqual, Op.SLessThanEqual, Op.ULessThanEqual),
    ops.IN_BOUNDS: (None, Op.ULessThan, Op.ULessThan),
    ops.IS_NAN: (Op.IsNan,),
    ops.SELECT: (None, None, None, Op.Select),
}
_APPROXIMATE = {
    "exp": GLSL.Exp,
    "exp2": GLSL.Exp2,
    "log": GLSL.Log,
    "log2": GLSL.Log2,
    "sin": GLSL.Sin,
    "cos": GLSL.Cos,
    "rsqrt": GLSL.InverseSqrt,
}
# A driver may otherwise fuse, reorder and cancel these as if they were exact.
_ROUNDING = (ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.FMA)


def column(type: types.Type) -> int:
    return 0 if type.is_float else 3 if type is types.BOOL else 1 if type.is_signed else 2


def spell(values: Values, op: nodes.Op) -> int:
    kind, module, operands = op.kind, values.module, [values[value] for value in op.operands]
    if kind in _OTHERS:
        return _OTHERS[kind](values, op, *operands)
    how = _DIRECT[kind][column(op.operands[0].type)] if kind in _DIRECT else _APPROXIMATE[kind.name]
    assert how is not None
    type = values.type(op.result.type)
    if kind in _ROUNDING and op.result.type.is_float:
        # Some drivers simplify arithmetic on a constant zero as if there were no NaN or infinity.
        zero = nodes.const(op.result.type, 0)
        operands = [_opaque_zero(values, zero) if v is zero else values[v] for v in op.operands]
    result = (
        module.extended(how, type, *operands)
        if isinstance(how, GLSL)
        else module.value(how, type, *operands)
    )
    if kind in _ROUNDING and op.result.type.is_float:
        module.decorate(result, Decoration.NoContraction)
    if op.attribute is Precision.RELAXED:
        module.decorate(result, Decoration.RelaxedPrecision)
    return result


def _invert(values: Values, op: nodes.Op, a: int) -> int:
    type = op.result.type
    result = values.module.value(
        Op.LogicalNot if type is types.BOOL else Op.Not, values.type(type), a
    )
    return values.field(result, type) if type.is_integer and type.bits < 32 else result


def _shift(values: Values, op: nodes.Op, a: int, count: int) -> int:
    type, known = op.result.type, nodes.integer(op.operands[1])
    if known is None:
        count = values.module.value(
            Op.BitwiseAnd, values.type(type), count, values.word(type.bits - 1, type.bits)
        )
    else:
        count = values.word(known % type.bits)
    right = Op.ShiftRightArithmetic if type.is_signed else Op.ShiftRightLogical
    return values.module.value(
        Op.ShiftLeftLogical if op.kind is ops.SHL else right, values.type(type), a, count
    )


def _divide(values: Values, op: nodes.Op, a: int, b: int) -> int:
    type = values.type(op.result.type)
    if not nodes.integer(op.operands[1]):
        b = values.module.extended(GLSL.UMax, type, b, values.word(1, op.result.type.bits))
    return values.module.value(Op.UDiv if op.kind is ops.QUOTIENT else Op.UMod, type, a, b)


def _multiply_high(values: Values, op: nodes.Op, a: int, b: int) -> int:
    module, u32 = values.module, values.integer_type()
    multiply = Op.SMulExtended if op.result.type.is_signed else Op.UMulExtended
    halves = module.value(multiply, module.type(Op.TypeStruct, u32, u32), a, b)
    return module.value(Op.CompositeExtract, u32, halves, 1)


def _leading_zeros(values: Values, op: nodes.Op, a: int) -> int:
    module, u32 = values.module, values.integer_type()
    return module.value(Op.ISub, u32, values.word(31), module.extended(GLSL.FindUMsb, u32, a))


def _opaque(values: Values, word: int) -> int:
    """Drivers cancel a conversion against its inverse unless something unknown stands between."""
    return values.module.value(Op.BitwiseXor, values.integer_type(), word, values[ZERO])


def _opaque_wide(values: Values, word: int) -> int:
    module, type = values.module, values.type(types.U64)
    pair = values.vector_type(values.integer_type(), 2)
    zeros = module.value(Op.CompositeConstruct, pair, values[ZERO], values[ZERO])
    return module.value(Op.BitwiseXor, type, word, module.value(Op.Bitcast, type, zeros))


def _hide(values: Values, op: nodes.Op, a: int) -> int:
    assert op.result.type.is_integer
    return (_opaque if op.result.type.bits == 32 else _opaque_wide)(values, a)


def _opaque_zero(values: Values, zero: nodes.Const) -> int:
    return values.module.value(Op.ConvertUToF, values.type(zero.type), values[ZERO])


def _cast(values: Values, op: nodes.Op, a: int) -> int:
    module, source, target = values.module, op.operands[0].type, op.result.type
    type = values.type(target)
    if target.is_float:
        convert = (Op.FConvert, Op.ConvertSToF, Op.ConvertUToF)[column(source)]
        result = module.value(convert, type, a)
        if source.bits < target.bits:
            return result
        word = values.type(types.unsigned(target.bits))
        hide = _opaque if target.bits == 32 else _opaque_wide
        return module.value(Op.Bitcast, type, hide(values, module.value(Op.Bitcast, word, result)))
    if values.type(source) != type:
        a = module.value(
            Op.SConvert if source.is_signed and target.bits == 64 else Op.UConvert, type, a
        )
    return values.field(a, target) if target.bits < 32 else a


def _truncate(values: Values, op: nodes.Op, a: int) -> int:
    type = op.result.type
    return values.module.value(
        Op.ConvertFToS if type.is_signed else Op.ConvertFToU, values.type(type), a
    )


def _narrow(values: Values, op: nodes.Op, a: int) -> int:
    module, small, count = (
        values.module,
        values.small_type(op.result.type),
        4 // op.result.type.size,
    )
    parts = [
        module.value(Op.FConvert, small, a),
        *[module.constant(Op.ConstantNull, small)] * (count - 1),
    ]
    whole = module.value(Op.CompositeConstruct, values.vector_type(small, count), *parts)
    return _opaque(values, module.value(Op.Bitcast, values.integer_type(), whole))


def _extend(values: Values, op: nodes.Op, a: int) -> int:
    module, source = values.module, op.operands[0].type
    small = values.small_type(source)
    whole = module.value(Op.Bitcast, values.vector_type(small, 4 // source.size), a)
    value = module.value(Op.CompositeExtract, small, whole, 0)
    if source.size == 1:  # Only the conversion to f16 is sure to keep subnormals.
        value = module.value(Op.FConvert, values.float_type(16), value)
    return module.value(Op.FConvert, values.float_type(32), value)


def _bitcast(values: Values, op: nodes.Op, a: int) -> int:
    module, target = values.module, op.result.type
    if target.bits < 32:
        alike = op.operands[0].type.is_signed == target.is_signed and target is not types.BOOL
        return a if alike else values.field(a, target)
    bits = module.value(Op.Bitcast, values.type(target), a)
    # NVIDIA's driver takes masking off the sign for `abs`, which leaves a NaN's sign set.
    return _opaque_wide(values, bits) if op.operands[0].type is types.F64 else bits


_OTHERS: dict[Operation, Callable[..., int]] = {
    ops.NOT: _invert,
    ops.SHL: _shift,
    ops.SHR: _shift,
    ops.QUOTIENT: _divide,
    ops.REMAINDER: _divide,
    ops.MUL_HI: _multiply_high,
    ops.LEADING_ZEROS: _leading_zeros,
    ops.CAST: _cast,
    ops.TO_INTEGER_UNCHECKED: _truncate,
    ops.NARROW: _narrow,
    ops.EXTEND: _extend,
    ops.BITCAST: _bitcast,
    OPAQUE: _hide,
}
