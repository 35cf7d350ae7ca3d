"""Merges a unit's loads, or stores, of neighbouring elements into one wide access."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from cubelet.ir import ops
from cubelet.ir.nodes import Block, Effect, Function, Op, Value, const, integer
from cubelet.ir.queries import writes
from cubelet.ir.rewriter import Rewriter
from cubelet.ir.types import Space
from cubelet.passes.capabilities import Capabilities
from cubelet.passes.strides import Multiples

_MOST_ELEMENTS = 16
# Accesses that differ only in a constant: their memory, their offset less that, their predicate.
_Family = tuple[Value, Value, Value]


@dataclass(eq=False)
class _Run:
    """Accesses of consecutive elements, which all happen where `anchor` stands."""

    family: _Family
    first: int
    members: list[Op]
    anchor: Op


def coalesce(function: Function, target: Capabilities) -> Function:
    return _Coalesce(function, target).run(function)


def _locate(op: Op) -> tuple[_Family, int]:
    memory, offset, predicate = op.operands[:3]
    parts = offset.made_by(ops.ADD) or (const(offset.type, 0), offset)
    if (delta := integer(parts[1])) is None:
        return (memory, offset, predicate), 0
    return (memory, parts[0], predicate), delta


class _Coalesce(Rewriter):
    def __init__(self, function: Function, target: Capabilities) -> None:
        super().__init__()
        self.target, self.multiples = target, Multiples(function)
        self.runs: dict[Op, _Run] = {}
        self.loaded: dict[_Run, Sequence[Value]] = {}
        for block in (function.body, *(r for op in function.body.walk() for r in op.regions)):
            self.plan(block)

    def plan(self, block: Block) -> None:
        """Loads move up to the first of their run and stores down to the last, past no alias."""
        loads: dict[_Family, dict[int, Op]] = {}
        stores: dict[_Family, dict[int, Op]] = {}
        spaces = (Space.GLOBAL, Space.SHARED)[: 1 + self.target.wide_shared]
        for op in block.ops:
            if op.kind.pure or op.kind.effects in (Effect.CONVERGENT, Effect.FAULT):
                continue
            simple = op.kind in (ops.LOAD, ops.STORE) and op.operands[0].memory.space in spaces
            family, delta = _locate(op) if simple else (None, 0)
            if op.kind is not ops.STORE or family not in stores or delta in stores[family]:
                self.settle(stores)
            if loads and writes(op):
                self.settle(loads)
            if family is not None:
                (loads if op.kind is ops.LOAD else stores).setdefault(family, {}).setdefault(
                    delta, op
                )
        self.settle(loads)
        self.settle(stores)

    def settle(self, families: dict[_Family, dict[int, Op]]) -> None:
        for family, accesses in families.items():
            order = {op: k for k, op in enumerate(accesses.values())}
            for first in sorted(accesses):
                if (
                    accesses[first] in self.runs
                    or (count := self.length(family, first, accesses)) < 2
                ):
                    continue
                members = [accesses[first + k] for k in range(count)]
                anchor = (min if members[0].kind is ops.LOAD else max)(
                    members, key=order.__getitem__
                )
                self.runs.update(dict.fromkeys(members, _Run(family, first, members, anchor)))
        families.clear()

    def length(self, family: _Family, first: int, accesses: dict[int, Op]) -> int:
        memory, base, _ = family
        count = next(
            k for k in range(_MOST_ELEMENTS + 1) if first + k not in accesses or k == _MOST_ELEMENTS
        )
        if not self.target.needs_alignment:
            return count
        size = memory.memory.element.size
        offset = self.multiples[const(base.type, first)]
        most = min(
            self.multiples[memory], self.multiples[base], offset, self.target.vector_bytes // size
        )
        count = min(1 << count.bit_length() - 1, most)
        return count if count * size >= 4 else 1

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        run = self.runs.get(op)
        if run is None:
            return super().rewrite(op, operands)
        builder, count = self.builder, len(run.members)
        if op is run.anchor:
            memory, base, predicate = self.values(run.family)
            place = [memory, builder.op(ops.ADD, base, const(base.type, run.first)), predicate]
            if op.kind is ops.STORE:
                builder.emit(
                    ops.STORE, place + self.values([m.operands[3] for m in run.members]), (), count
                )
            else:
                self.loaded[run] = builder.emit(ops.LOAD, place, [op.result.type] * count, count)
        return [self.loaded[run][run.members.index(op)]] if op.kind is ops.LOAD else []
