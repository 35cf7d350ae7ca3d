"""Spells the pure operations, on scalars and vectors alike."""

from __future__ import annotations

from collections.abc import Callable

from cubelet.ir import ops
from cubelet.ir.nodes import Const, Op, Operation
from cubelet.ir.types import Type
from cubelet.targets.llvm.text import Operand, Writer, element_type, number, zero

# By operand kind: float, signed, unsigned.
_BINARY = {
    ops.ADD: ("fadd", "add", "add"),
    ops.SUB: ("fsub", "sub", "sub"),
    ops.MUL: ("fmul", "mul", "mul"),
    ops.DIV: ("fdiv", "", ""),
    ops.AND: ("", "and", "and"),
    ops.OR: ("", "or", "or"),
    ops.XOR: ("", "xor", "xor"),
}
_COMPARE = {
    ops.EQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    ops.NE: ("fcmp une", "icmp ne", "icmp ne"),
    ops.LT: ("fcmp olt", "icmp slt", "icmp ult"),
    ops.LE: ("fcmp ole", "icmp sle", "icmp ule"),
    ops.IN_BOUNDS: ("", "icmp ult", "icmp ult"),
    ops.IS_NAN: ("fcmp uno", "", ""),
}
_INTRINSIC = {
    ops.MIN: ("", "smin", "umin"),
    ops.MAX: ("", "smax", "umax"),
    ops.FMA: ("fmuladd", "", ""),
    ops.SQRT: ("sqrt", "", ""),
    ops.FLOOR: ("floor", "", ""),
    ops.CEIL: ("ceil", "", ""),
    ops.TRUNC: ("trunc", "", ""),
    ops.ROUND: ("roundeven", "", ""),
    ops.POPCOUNT: ("", "ctpop", "ctpop"),
    ops.REVERSE_BITS: ("", "bitreverse", "bitreverse"),
}


def column(type: Type) -> int:
    return 0 if type.is_float else 1 if type.is_signed else 2


def spell(writer: Writer, op: Op, operands: list[Operand]) -> Operand:
    kind, type = op.kind, op.operands[0].type
    if kind in _BINARY:
        return writer.binary(_BINARY[kind][column(type)], *operands)
    if kind in _COMPARE:
        return writer.compare(_COMPARE[kind][column(type)], operands[0], operands[-1])
    if kind in _INTRINSIC:
        return writer.intrinsic(_INTRINSIC[kind][column(type)], *operands)
    if kind.name == "rsqrt":
        return _estimate_rsqrt(writer, *operands)
    return _OTHERS[kind](writer, op, *operands)


def _estimate_rsqrt(writer: Writer, a: Operand) -> Operand:
    """These flags let LLVM refine the processor's estimate in place of dividing."""
    root = writer.call(f"llvm.sqrt.{a.suffix}", a, [a], flags="afn ")
    return writer.binary("fdiv afn arcp contract", a.like("1.0"), root)


def _negate(writer: Writer, op: Op, a: Operand) -> Operand:
    return (
        writer.value(a, f"fneg {a}")
        if op.result.type.is_float
        else writer.binary("sub", zero(a), a)
    )


def _absolute(writer: Writer, op: Op, a: Operand) -> Operand:
    if op.result.type.is_float:
        return writer.intrinsic("fabs", a)
    return writer.intrinsic("abs", a, number(0, "i1")) if op.result.type.is_signed else a


def _shift(writer: Writer, op: Op, a: Operand, count: Operand) -> Operand:
    type = op.result.type
    name = "shl" if op.kind is ops.SHL else "ashr" if type.is_signed else "lshr"
    return writer.binary(name, a, writer.binary("and", count, count.like(type.bits - 1)))


def quotients(writer: Writer, a: Operand, b: Operand) -> Operand:
    """Of vectors, as unsigned integers. A divisor of 0 counts as 1."""
    b = writer.intrinsic("umax", b, b.like(1))
    if a.element != "i32":
        return writer.binary("udiv", a, b)
    # There is no vector integer division, but f64 holds every 32-bit quotient exactly enough.
    x, y = (writer.convert("uitofp", operand, a.of("double")) for operand in (a, b))
    return writer.convert("fptoui", writer.binary("fdiv", x, y), a)


def _divide(writer: Writer, op: Op, a: Operand, b: Operand) -> Operand:
    divisor, whole = op.operands[1], op.kind is ops.QUOTIENT
    if a.lanes and not isinstance(divisor, Const):
        found = quotients(writer, a, b)
        return found if whole else writer.binary("sub", a, writer.binary("mul", found, b))
    if not (isinstance(divisor, Const) and divisor.number):
        b = writer.intrinsic("umax", b, b.like(1))
    return writer.binary("udiv" if whole else "urem", a, b)


def _multiply_high(writer: Writer, op: Op, a: Operand, b: Operand) -> Operand:
    extend = "sext" if op.result.type.is_signed else "zext"
    product = writer.binary("mul", *(writer.convert(extend, x, a.of("i64")) for x in (a, b)))
    return writer.convert("trunc", writer.binary("lshr", product, product.like(32)), a)


def _cast(writer: Writer, op: Op, a: Operand) -> Operand:
    source, target = op.operands[0].type, op.result.type
    if source.is_float:
        name = "fpext" if target.bits > source.bits else "fptrunc"
    elif target.is_float:
        name = "sitofp" if source.is_signed else "uitofp"
    else:
        name = "trunc" if target.bits < source.bits else "sext" if source.is_signed else "zext"
    return writer.convert(name, a, a.of(element_type(target)))


def _truncate(writer: Writer, op: Op, a: Operand) -> Operand:
    type = op.result.type
    whole = writer.convert("fptosi" if type.is_signed else "fptoui", a, a.of(element_type(type)))
    return writer.value(whole, f"freeze {whole}")


def _narrow(writer: Writer, op: Op, a: Operand) -> Operand:
    return writer.convert("bitcast", writer.convert("fptrunc", a, a.of("half")), a.of("i16"))


def _extend(writer: Writer, op: Op, a: Operand) -> Operand:
    return writer.convert("fpext", writer.convert("bitcast", a, a.of("half")), a.of("float"))


_OTHERS: dict[Operation, Callable[..., Operand]] = {
    ops.NEG: _negate,
    ops.ABS: _absolute,
    ops.NOT: lambda writer, op, a: writer.binary("xor", a, a.like(-1)),
    ops.SHL: _shift,
    ops.SHR: _shift,
    ops.QUOTIENT: _divide,
    ops.REMAINDER: _divide,
    ops.MUL_HI: _multiply_high,
    ops.LEADING_ZEROS: lambda writer, op, a: writer.intrinsic("ctlz", a, number(0, "i1")),
    ops.SELECT: lambda writer, op, condition, a, b: writer.select(condition, a, b),
    ops.CAST: _cast,
    ops.TO_INTEGER_UNCHECKED: _truncate,
    ops.NARROW: _narrow,
    ops.EXTEND: _extend,
    ops.BITCAST: lambda writer, op, a: writer.convert(
        "bitcast", a, a.of(element_type(op.result.type))
    ),
}
