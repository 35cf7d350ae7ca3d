"""The smallest C-like target, as docs/contributing.md walks through it. It is no part of Cubelet.

It writes C for one thread of a kernel, to be called for each in turn. So a plane is one unit, an
atomic is a plain access, and there are no barriers, nor shared or local memory.
"""

from __future__ import annotations

import dataclasses

from cubelet.errors import CompileError
from cubelet.ir import ops
from cubelet.ir.attributes import Atomic, AtomicKind, Position
from cubelet.ir.nodes import Const, Function, Op, Param, Undefined
from cubelet.ir.types import BOOL, F64, I32, I64, U32, U64, Space, Type, memory
from cubelet.passes.capabilities import Capabilities, forms
from cubelet.passes.gpu import lower_for_gpu
from cubelet.passes.pipeline import optimise
from cubelet.targets.clike.printer import Printer

# What is not listed as native is expanded before the printer sees it: all of the maths, signed
# division and the small floats. Those expansions rest on these few, which every target must have.
CAPABILITIES = Capabilities(
    plane_dim=1,
    max_cube_dim=1024,
    shared_bytes=0,
    vector_bytes=4,
    needs_alignment=False,
    max_nesting=100,
    missing_types=frozenset({I64, U64, F64}),
    native=forms("min max popcount leading_zeros reverse_bits mul_hi", (I32, U32)),
    approximate=frozenset(),
    narrow_memory=frozenset((size, Space.GLOBAL) for size in (1, 2)),
    float_atomic_add=frozenset(),
)
HEADER = (
    Param(memory(U32, Space.GLOBAL), "fault_claim"),
    Param(memory(U32, Space.GLOBAL), "fault_record"),
    Param(U32, "kernel"),
)
# Compile with -fwrapv, so that integers wrap, and -ffp-contract=off.
_PRELUDE = """\
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
typedef int8_t i8; typedef int16_t i16; typedef int32_t i32; typedef float f32;
typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32;
#define BITS(to, from, x) ((union { from a; to b; }){x}.b)
static u32 reversed(u32 x, int n) { return n ? (x & 1) << (n - 1) | reversed(x >> 1, n - 1) : 0; }
"""


def _name(type: Type) -> str:
    """A small float is held as its bits."""
    if not type.is_scalar:
        return f"{_name(type.element)}*"
    return f"u{type.bits}" if type.is_float and type.bits < 32 else str(type)


def _bitcast(op: Op, a: str) -> str:
    return f"BITS({_name(op.result.type)}, {_name(op.operands[0].type)}, {a})"


class CPrinter(Printer):
    def __init__(self) -> None:
        super().__init__()
        functions = {ops.SQRT: "sqrtf", ops.FLOOR: "floorf", ops.CEIL: "ceilf", ops.ROUND: "rintf"}
        self.spellings |= {kind: name + "({0})" for kind, name in functions.items()}
        # The declaration of the result converts it.
        self.spellings |= dict.fromkeys((ops.CAST, ops.TO_INTEGER_UNCHECKED), "{0}")
        self.spellings |= {
            ops.TRUNC: "truncf({0})",
            ops.FMA: "fmaf({0}, {1}, {2})",
            ops.MIN: "{0} < {1} ? {0} : {1}",
            ops.MAX: "{0} > {1} ? {0} : {1}",
            ops.POPCOUNT: "__builtin_popcount({0})",
            ops.LEADING_ZEROS: "{0} ? __builtin_clz({0}) : 32",
            ops.REVERSE_BITS: "reversed({0}, 32)",
            ops.MUL_HI: "(uint64_t)(int64_t){0} * (uint64_t)(int64_t){1} >> 32",
            ops.NEG: "-{0}",
            ops.ABS: lambda op, a: f"{'fabsf' if op.result.type.is_float else 'abs'}({a})",
            ops.NOT: lambda op, a: f"{'!' if op.result.type is BOOL else '~'}{a}",
            ops.SHL: "(u32){0} << ({1} & 31)",
            ops.SHR: "{0} >> ({1} & 31)",
            ops.QUOTIENT: "{1} ? (u32){0} / (u32){1} : 0",
            ops.REMAINDER: "{1} ? (u32){0} % (u32){1} : 0",
            ops.IS_NAN: "{0} != {0}",
            ops.IN_BOUNDS: "(u32){0} < (u32){1}",
            ops.SELECT: "{0} ? {1} : {2}",
            ops.BITCAST: _bitcast,
            ops.POSITION: lambda op: "cube" if op.attribute is Position.CUBE else "unit",
            ops.LOAD: lambda op, x, at, _: [f"{x}[{at} + {k}]" for k in range(op.attribute)],
            ops.STORE: self._store,
            ops.ATOMIC: self._atomic,
        }

    def literal(self, value: Const | Undefined) -> str:
        bits = value.bits if isinstance(value, Const) else 0
        return (
            f"BITS(f32, u32, {bits})"
            if str(value.type) == "f32"
            else f"({_name(value.type)}){bits}"
        )

    def constant(self, name: str, type: Type, expression: str) -> str:
        return f"const {_name(type)} {name} = {expression};"

    def variable(self, name: str, type: Type, expression: str | None) -> str:
        return f"{_name(type)} {name} = {expression or 0};"

    def forever(self) -> str:
        return "for (;;)"

    def _store(self, op: Op, x: str, at: str, _: str, *values: str) -> list[str]:
        for k, value in enumerate(values):
            self.line(f"{x}[{at} + {k}] = {value};")
        return []

    def _atomic(self, op: Op, x: str, at: str, _: str, *values: str) -> str:
        """Only the two that reporting a fault takes."""
        kind, old = op.detail(Atomic).kind, self.define("old", op.result.type, f"{x}[{at}]")
        if kind is AtomicKind.CAS:
            self.line(f"if ({old} == {values[0]}) {x}[{at}] = {values[1]};")
        elif kind is not AtomicKind.LOAD:
            raise CompileError(f"this target has no atomic {kind}", None, op.span)
        return old


def to_c(function: Function) -> tuple[str, dict[str, int]]:
    """A function `run(cube, unit, parameters...)`, and an `over` launch's `Tiling` as facts."""
    function = dataclasses.replace(optimise(function), params=HEADER + function.params)
    function, tiling = lower_for_gpu(function, CAPABILITIES, *HEADER)
    printer = CPrinter()
    printer.texts |= {param: printer.names.fresh(param.name) for param in function.params}
    parameters = "".join(f", {_name(param.type)} {printer[param]}" for param in function.params)
    with printer.braces(f"void run(i32 cube, i32 unit{parameters})"):
        printer.block(function.body)
    return _PRELUDE + "\n".join(printer.lines) + "\n", tiling
