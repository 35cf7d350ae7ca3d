"""Spells the pure operations.

C++ leaves signed overflow undefined, so what can wrap is done in the unsigned type. NVRTC is told
not to fuse anything, so a float operator is exactly one rounded operation.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection

from cubelet.ir import ops, types
from cubelet.ir.nodes import Function, Op, Operation, Value, integer
from cubelet.ir.types import BF16, BOOL, F16, F32, F64, I32, I64, U16, U32, U64, Type
from cubelet.targets.clike.printer import Spelling
from cubelet.targets.cuda.values import INLINE, Values, held, made_from, reinterpret, shifted_by_16

# By the first operand's type.
_FUNCTIONS: dict[Operation, dict[Type, str]] = {
    ops.FMA: {F32: "fmaf", F64: "fma"},
    ops.SQRT: {F32: "sqrtf", F64: "sqrt"},
    ops.FLOOR: {F32: "floorf", F64: "floor"},
    ops.CEIL: {F32: "ceilf", F64: "ceil"},
    ops.TRUNC: {F32: "truncf", F64: "trunc"},
    ops.ROUND: {F32: "rintf", F64: "rint"},
    ops.MUL_HI: {I32: "__mulhi", U32: "__umulhi", I64: "__mul64hi", U64: "__umul64hi"},
    ops.POPCOUNT: {I32: "__popc", U32: "__popc", I64: "__popcll", U64: "__popcll"},
    ops.LEADING_ZEROS: {I32: "__clz", U32: "__clz", I64: "__clzll", U64: "__clzll"},
    ops.REVERSE_BITS: {I32: "__brev", U32: "__brev", I64: "__brevll", U64: "__brevll"},
}
_WRAPPING = {ops.ADD: "+", ops.SUB: "-", ops.MUL: "*"}
_C_NAMES = {F32: "float", F64: "double", I32: "int", U32: "uint", I64: "ll", U64: "ull"}
# What C++ has no way to say without a header: by operation and result, a name and its PTX.
_INSTRUCTIONS = {
    (ops.MIN, F32): ("min_or_nan", "min.NaN.f32"),
    (ops.MAX, F32): ("max_or_nan", "max.NaN.f32"),
    (ops.NARROW, F16): ("to_f16", "cvt.rn.f16.f32"),
    (ops.NARROW, BF16): ("to_bf16", "cvt.rn.bf16.f32"),
    (ops.EXTEND, F32): ("from_f16", "cvt.f32.f16"),
}
_OPAQUE = f"""\
// Keeps arithmetic in 32 bits. NVIDIA's assembler does not wrap a 16-bit negation of -32768.
{INLINE} u32 opaque(u32 a) {{
    u32 r;
    asm("mov.b32 %0, %1;" : "=r"(r) : "r"(a));
    return r;
}}"""
_ROUND_TO_BF16 = f"""\
{INLINE} f32 round_to_bf16(f32 a) {{
    u32 r;
    asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(r) : "f"(a));
    return __uint_as_float(r);
}}"""
_REGISTERS = {F32: "f", F16: "h", BF16: "h"}


def _unsigned(text: str, type: Type) -> str:
    return reinterpret(text, type, types.unsigned(type.bits))


def wrapping(kind: Operation, type: Type, a: str, b: str) -> str:
    if not type.is_signed:
        return f"{a} {_WRAPPING[kind]} {b}"
    return f"{type}({_unsigned(a, type)} {_WRAPPING[kind]} {b})"


def _call(op: Op, *operands: str) -> str:
    return f"{_FUNCTIONS[op.kind][op.operands[0].type]}({', '.join(operands)})"


def _instruction(values: Values, op: Op, *operands: str) -> str:
    result = op.result.type
    if result.is_integer:
        return f"{op.kind.name}({', '.join(operands)})"
    name, instruction = _INSTRUCTIONS[op.kind, result]
    sources = list(zip("ab", (value.type for value in op.operands), strict=False))
    parameters = ", ".join(f"{held(type)} {each}" for each, type in sources)
    inputs = ", ".join(f'"{_REGISTERS[type]}"({each})' for each, type in sources)
    places = ", ".join(f"%{k}" for k in range(len(sources) + 1))
    values.require(
        f"{INLINE} {held(result)} {name}({parameters}) {{\n"
        f"    {held(result)} r;\n"
        f'    asm("{instruction} {places};" : "={_REGISTERS[result]}"(r) : {inputs});\n'
        "    return r;\n}"
    )
    return f"{name}({', '.join(operands)})"


def _cast(values: Values, packed: Collection[Value], op: Op, a: str) -> str:
    source, target = op.operands[0].type, op.result.type
    if (
        16 not in (source.bits, target.bits)
        or max(source.bits, target.bits) == 16
        or op.result in packed
    ):
        return f"{target}({a})"
    values.require(_OPAQUE)
    return f"{target}({'i32' if source.is_signed else 'u32'}(opaque({a})))"


def _bitcast(values: Values, op: Op, a: str) -> str:
    """Either bf16 of a word is extended by one instruction.

    Rounding by way of bf16 is one quick instruction too, where one conversion alone is slow.
    """
    source, target = op.operands[0].type, op.result.type
    bits = made_from(shifted_by_16(op.operands[0], ops.SHL), ops.CAST)
    half, word = made_from(bits, ops.BITCAST), made_from(bits, ops.CAST)
    if bits and word and (word.type, bits.type, source) == (U32, U16, U32):
        both = shifted_by_16(word, ops.SHR)
        text = f"{values[both]} & 0xFFFF0000u" if both else f"{values[word]} << 16"
        return reinterpret(text, source, target)
    wide = made_from(half, ops.NARROW)
    if half and wide and (wide.type, half.type, target) == (F32, BF16, F32):
        values.require(_ROUND_TO_BF16)
        return f"round_to_bf16({values[wide]})"
    return reinterpret(a, source, target)


def narrowed_together(values: Values, low: Value | None, high: Value | None) -> str | None:
    """A word of two 16-bit floats that were each rounded from f32 takes one instruction."""
    a, b = (made_from(half, ops.NARROW) for half in (low, high))
    if not (low and high and a and b) or low.type is not high.type or low.type not in (F16, BF16):
        return None
    if a.type is not F32 or b.type is not F32:
        return None
    name = f"to_{low.type}x2"
    values.require(
        f"{INLINE} u32 {name}(f32 a, f32 b) {{\n    u32 r;\n"
        f'    asm("cvt.rn.{low.type}x2.f32 %0, %2, %1;" : "=r"(r) : "f"(a), "f"(b));\n'
        "    return r;\n}"
    )
    return f"{name}({values[a]}, {values[b]})"


def _or(values: Values, op: Op, a: str, b: str) -> str:
    words = op.operands[0], shifted_by_16(op.operands[1], ops.SHL)
    low, high = (made_from(word, ops.CAST) for word in words)
    if op.result.type is U32 and low and high and low.type is high.type is U16:
        halves = (made_from(bits, ops.BITCAST) for bits in (low, high))
        return narrowed_together(values, *halves) or f"{a} | {b}"
    return f"{a} | {b}"


def _negate(op: Op, a: str) -> str:
    type = op.result.type
    return f"-{a}" if type.is_float else wrapping(ops.SUB, type, "0", a)


def _absolute(op: Op, a: str) -> str:
    type = op.result.type
    if type.is_float:
        return f"{'fabsf' if type is F32 else 'fabs'}({a})"
    return f"{a} < 0 ? {_negate(op, a)} : {a}" if type.is_signed else a


def _shift(op: Op, a: str, count: str) -> str:
    type, known = op.result.type, integer(op.operands[1])
    count = f"({count} & {type.bits - 1})" if known is None else str(known % type.bits)
    return f"{a} >> {count}" if op.kind is ops.SHR else f"{_unsigned(a, type)} << {count}"


def _divide(op: Op, a: str, b: str) -> str:
    type = op.result.type
    a, b = _unsigned(a, type), _unsigned(b, type)
    b = b if integer(op.operands[1]) else f"max({b}, {types.unsigned(type.bits)}(1))"
    return f"{a} {'/' if op.kind is ops.QUOTIENT else '%'} {b}"


def _in_bounds(op: Op, index: str, size: str) -> str:
    type = op.operands[0].type
    return f"{_unsigned(index, type)} < {_unsigned(size, type)}"


def _truncate(op: Op, a: str) -> str:
    return f"__{_C_NAMES[op.operands[0].type]}2{_C_NAMES[op.result.type]}_rz({a})"


_OTHERS: dict[Operation, str | Callable[..., str]] = {
    **dict.fromkeys(_FUNCTIONS, _call),
    **dict.fromkeys(_WRAPPING, lambda op, a, b: wrapping(op.kind, op.result.type, a, b)),
    ops.NEG: _negate,
    ops.ABS: _absolute,
    ops.NOT: lambda op, a: f"{'!' if op.result.type is BOOL else '~'}{a}",
    ops.SHL: _shift,
    ops.SHR: _shift,
    ops.QUOTIENT: _divide,
    ops.REMAINDER: _divide,
    ops.IS_NAN: "{0} != {0}",
    ops.IN_BOUNDS: _in_bounds,
    ops.SELECT: "{0} ? {1} : {2}",
    ops.TO_INTEGER: _truncate,
    ops.TO_INTEGER_UNCHECKED: _truncate,
}


def _only_packed(function: Function) -> set[Value]:
    """Casts that only put 16 bits into a word. Left visible, two conversions become one."""
    casts = {op.result for op in function.body.walk() if op.kind is ops.CAST}
    casts = {value for value in casts if value.made_by(ops.CAST)[0].made_by(ops.BITCAST)}
    for op in function.body.walk():
        casts.difference_update(() if op.kind in (ops.SHL, ops.OR) else op.operands)
        casts.difference_update(*(region.yields for region in op.regions))
    return casts


def spellings(values: Values, function: Function) -> dict[Operation, Spelling]:
    instruction = functools.partial(_instruction, values)
    cast = functools.partial(_cast, values, _only_packed(function))
    casts = {ops.CAST: cast, ops.BITCAST: functools.partial(_bitcast, values)}
    casts[ops.OR] = functools.partial(_or, values)
    return {**_OTHERS, **casts, **{kind: instruction for kind, _ in _INSTRUCTIONS}}
