"""How IR values are held in CUDA C++.

Each type has the IR's own name. A float narrower than f32 is an unsigned integer, its bits.
"""

from __future__ import annotations

import math
import re

from cubelet.ir import types
from cubelet.ir.nodes import Const, Op, Operation, Undefined, Value, integer
from cubelet.ir.types import BOOL, F32, F64, I32, I64, U32, U64, Type
from cubelet.targets.clike.printer import Printer

TYPES = """\
using i8 = signed char; using i16 = short; using i32 = int; using i64 = long long;
using u8 = unsigned char; using u16 = unsigned short; using u32 = unsigned;
using u64 = unsigned long long; using f32 = float; using f64 = double;"""
INLINE = "__device__ __forceinline__"

_SUFFIXES = {I32: "", U32: "u", I64: "ll", U64: "ull", F32: "f", F64: ""}


def held(type: Type) -> Type:
    return types.unsigned(8 * type.size) if type.is_float and type.bits < 32 else type


def reinterpret(text: str, source: Type, target: Type) -> str:
    source, target = held(source), held(target)
    if source is target:
        return text
    if source.is_float or target.is_float:
        return f"__builtin_bit_cast({target}, {text})"
    return f"{target}({text})"


def made_from(value: Value | None, kind: Operation) -> Value | None:
    """The first operand of the operation that made the value, if that is of this kind."""
    return operands[0] if value is not None and (operands := value.made_by(kind)) else None


def shifted_by_16(value: Value | None, kind: Operation) -> Value | None:
    operands = None if value is None else value.made_by(kind)
    return operands[0] if operands and integer(operands[1]) == 16 else None


def _quoted(path: str) -> str:
    """A string literal that nothing in `path` can end. NVRTC copies it into PTX unescaped."""
    raw = re.sub(r'[\x00-\x1f"?]', "_", path.replace("\\", "/")).encode(errors="replace")
    return '"' + "".join(chr(b) if b < 127 else f"\\{b:03o}" for b in raw) + '"'


class Values(Printer):
    def __init__(self) -> None:
        super().__init__()
        # Definitions that come before the kernel, in order.
        self.helpers: dict[str, None] = {}
        self._place: tuple[str, int] | None = None

    def require(self, *helpers: str) -> None:
        self.helpers.update(dict.fromkeys(helpers))

    def literal(self, value: Const | Undefined) -> str:
        type = held(value.type)
        if not isinstance(value, Const):
            return f"{type}(0)"
        if type is BOOL:
            return str(value.number).lower()
        if type.bits < 32:
            return f"{type}({value.bits:#x})" if value.type.is_float else f"{type}({value.number})"
        if not math.isfinite(value.number):
            word = types.unsigned(type.bits)
            return reinterpret(f"{value.bits:#x}{_SUFFIXES[word]}", word, type)
        if type.is_signed and value.number == type.lowest:
            return f"({value.number + 1}{_SUFFIXES[type]} - 1)"
        text = f"{value.number!r}{_SUFFIXES[type]}"
        return f"({text})" if text.startswith("-") else text

    def constant(self, name: str, type: Type, expression: str) -> str:
        return f"const {held(type)} {name} = {expression};"

    def variable(self, name: str, type: Type, expression: str | None) -> str:
        return f"{held(type)} {name} = {expression or 0};"

    def forever(self) -> str:
        return "for (;;)"

    def begin(self, op: Op) -> None:
        if op.span is not None:
            span = op.span.visible()[0]
            if self._place != (span.file, span.line):
                self._place = span.file, span.line
                self.lines.append(f"#line {span.line} {_quoted(span.file)}")
