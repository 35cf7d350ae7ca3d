"""Rewrites the operations that a target lacks in terms of those it has."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from cubelet.errors import CompileError
from cubelet.ir import ops, types
from cubelet.ir.attributes import Atomic, AtomicKind, Reduction
from cubelet.ir.nodes import Function, Instance, Op, Operation, Param, Value, const
from cubelet.ir.rewriter import Rewriter
from cubelet.passes.capabilities import Capabilities
from cubelet.passes.dead_code import remove_dead_code
from cubelet.passes.halves import needs_no_nan_test, share_reciprocals
from cubelet.passes.hiding import conceal, conceal_operands

_COMBINE = {AtomicKind.ADD: ops.ADD, AtomicKind.MIN: ops.MIN, AtomicKind.MAX: ops.MAX}
_IGNORING_NAN: dict[Hashable, Reduction] = {
    Reduction.MIN: Reduction.FAST_MIN,
    Reduction.MAX: Reduction.FAST_MAX,
}


def expand(function: Function, target: Capabilities) -> Function:
    if target.divides_exactly and not function.fast_math:
        function = share_reciprocals(function)
    return remove_dead_code(_Expand(target, function.fast_math).run(function))


class _Expand(Rewriter):
    def __init__(self, target: Capabilities, fast_math: bool, outer: _Expand | None = None) -> None:
        super().__init__(outer.builder if outer else None)
        self.target, self.fast_math, self.nested = target, fast_math, outer is not None

    def visit(self, op: Op) -> None:
        if self.nested:  # What an expansion emits belongs to the line that used it.
            self.bind(op.results, self.rewrite(op, self.values(op.operands)))
        else:
            super().visit(op)

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        kind = op.kind
        if kind is ops.ATOMIC and op.result.type.is_float and op.detail(Atomic).kind in _COMBINE:
            place = op.result.type, operands[0].memory.space
            if (
                op.detail(Atomic).kind is not AtomicKind.ADD
                or place not in self.target.float_atomic_add
            ):
                return self.compare_and_swap(op.detail(Atomic), *operands)
        if kind is ops.PLANE_REDUCE and op.result.type.is_float and op.attribute in _IGNORING_NAN:
            make, (value,) = self.builder.op, operands
            extreme = make(kind, value, attribute=_IGNORING_NAN[op.attribute])
            any_nan = make(ops.PLANE_ANY, make(ops.IS_NAN, value))
            return [make(ops.SELECT, any_nan, const(value.type, math.nan), extreme)]
        if kind.expansion is None or self.target.has(op, self.fast_math):
            if self.nested and self.target.reassociates:
                operands = conceal_operands(self.builder, kind, operands)
            return super().rewrite(op, operands)
        if kind is ops.NARROW and needs_no_nan_test(operands[0], op.result.type, self.target):
            return [self.make(ops.NARROW_UNCHECKED, op.result.type, *operands)]
        instance = Instance(
            tuple(v.type for v in operands), op.result.type, op.attribute, self.fast_math
        )
        inner = _Expand(self.target, self.fast_math, self)
        results = inner.inline(kind.expansion(instance).body, *operands)
        return [conceal(self.builder, r) for r in results] if self.target.reassociates else results

    def make(self, kind: Operation, type: types.Type, *operands: Value) -> Value:
        """An operation of this pass's own, expanded if need be."""
        return self.rewrite(Op(kind, operands, [type]), list(operands))[0]

    def compare_and_swap(self, atomic: Atomic, *operands: Value) -> list[Value]:
        builder, place, type = self.builder, operands[:3], operands[3].type
        wide = types.F32 if type.bits < 32 else type

        def widened(value: Value) -> Value:
            return value if wide is type else self.make(ops.EXTEND, wide, value)

        def bits(value: Value) -> Value:
            word = builder.op(ops.BITCAST, value, type=types.unsigned(type.bits))
            return builder.cast(word, types.unsigned(wide.bits))

        def attempt(old: Value) -> list[Value]:
            new = self.make(_COMBINE[atomic.kind], wide, widened(old), widened(operands[3]))
            new = new if wide is type else self.make(ops.NARROW, type, new)
            swap = Atomic(AtomicKind.CAS, atomic.order)
            (found,) = builder.emit(ops.ATOMIC, [*place, old, new], [type], swap)
            return [builder.op(ops.NE, bits(found), bits(old)), found, found]

        return builder.loop(
            builder.emit(ops.ATOMIC, place, [type], Atomic(AtomicKind.LOAD)), attempt
        )


def check_types(function: Function, target: Capabilities) -> None:
    """Refuse a function that needs a type the target has no way to hold."""
    for op in function.body.walk() if target.missing_types else ():
        for value in (*op.results, *op.operands):
            if value.type in target.missing_types:
                large = function.grid.index is value.type and isinstance(value, Param)
                raise CompileError(
                    f"this device has no {value.type}",
                    "a launch with 2**30 or more elements or units needs it; split the work"
                    if large
                    else f"use {value.type.name[0]}32, or another device",
                    op.span,
                )
