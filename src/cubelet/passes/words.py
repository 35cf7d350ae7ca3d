"""Emulates 8- and 16-bit memory, and atomics on it, with 32-bit words.

Neighbouring elements share a word and may belong to different units, so a store changes its
own bits atomically. An access that covers whole words needs no such care.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubelet.ir import ops
from cubelet.ir.attributes import Atomic, AtomicKind, Order
from cubelet.ir.nodes import Function, Op, Storage, Value, const
from cubelet.ir.rewriter import Rewriter
from cubelet.ir.types import BOOL, I32, U32, Space, Type, memory, unsigned
from cubelet.passes.capabilities import Capabilities

_COMBINE = {
    AtomicKind.ADD: ops.ADD,
    AtomicKind.MIN: ops.MIN,
    AtomicKind.MAX: ops.MAX,
    AtomicKind.AND: ops.AND,
    AtomicKind.OR: ops.OR,
    AtomicKind.XOR: ops.XOR,
}


def pack_into_words(function: Function, target: Capabilities) -> Function:
    """Run after float atomics have become compare-and-swap, and after coalescing."""
    return _Words(function, target).run(function)


class _Words(Rewriter):
    def __init__(self, function: Function, target: Capabilities) -> None:
        super().__init__()
        self.target = target
        self.atomic = {op.operands[0] for op in function.body.walk() if op.kind is ops.ATOMIC}
        self.storage: dict[Storage, Storage] = {}

    def emulated(self, op: Op) -> bool:
        place = op.operands[0]
        size, space = place.memory.element.size, place.memory.space
        if size >= 4:
            return False
        # An array has one type throughout, while an address can be read as any.
        needs_words = op.kind is ops.ATOMIC or (space is Space.SHARED and place in self.atomic)
        whole = op.kind is not ops.ATOMIC and op.detail(int) * size >= 4
        return needs_words or whole or (size, space) not in self.target.narrow_memory

    def addressed(self, storage: Storage) -> bool:
        """Whether it keeps its own type, and is only looked at as words where that is quicker."""
        shared = storage.memory.space is Space.SHARED
        return shared and self.target.wide_shared and storage not in self.atomic

    def rewrite(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.kind not in (ops.LOAD, ops.STORE, ops.ATOMIC) or not self.emulated(op):
            return super().rewrite(op, operands)
        builder, (place, offset, predicate, *items) = self.builder, operands
        type = place.memory.element
        count = 1 if op.kind is ops.ATOMIC else op.detail(int)
        words, index, shift = self.locate(place, offset, whole=count > 1)
        at, width = [words, index, predicate], 8 * type.size
        if op.kind is ops.LOAD:
            total = max(count * width // 32, 1)
            loaded = builder.emit(ops.LOAD, at, [U32] * total, total)
            shifts = [const(U32, k * width % 32) for k in range(count)] if count > 1 else [shift]
            return [self.field(loaded[k * width // 32], s, type) for k, s in enumerate(shifts)]
        if op.kind is ops.ATOMIC:
            return self.update(op.detail(Atomic), at, shift, type, items)
        if count > 1 or place.memory.space is Space.LOCAL:
            parts = [self.placed(item, const(U32, k * width % 32)) for k, item in enumerate(items)]
            each = 32 // width
            packed = [
                builder.fold(ops.OR, parts[k], parts[k + 1 : k + each])
                for k in range(0, count, each)
            ]
            return builder.emit(ops.STORE, at + packed, (), len(packed))
        others = builder.op(ops.NOT, builder.op(ops.SHL, const(U32, (1 << width) - 1), shift))
        builder.emit(ops.ATOMIC, [*at, others], [U32], Atomic(AtomicKind.AND))
        builder.emit(ops.ATOMIC, [*at, self.placed(items[0], shift)], [U32], Atomic(AtomicKind.OR))
        return []

    def locate(self, place: Value, offset: Value, *, whole: bool) -> tuple[Value, Value, Value]:
        """The words, the one that holds an element, and the element's lowest bit in it."""
        make, size, space = self.builder.op, place.memory.element.size, place.memory.space
        each, type = 1 if space is Space.LOCAL else 4 // size, offset.type
        words: Value
        if isinstance(place, Storage) and not self.addressed(place):
            data = place.data + bytes(-len(place.data) % 4)
            words = self.storage.setdefault(
                place, Storage(U32, space, -(-place.count // each), data)
            )
        else:
            words = make(ops.WORDS, place, type=memory(U32, space))
            if not whole:
                lead = make(ops.SHR, make(ops.LEAD, place, type=U32), const(U32, size // 2))
                offset = make(ops.ADD, offset, self.builder.cast(lead, type))
        within = self.builder.cast(make(ops.AND, offset, const(type, each - 1)), U32)
        index = make(ops.SHR, offset, const(type, each.bit_length() - 1))
        return words, index, make(ops.MUL, within, const(U32, 8 * size))

    def field(self, word: Value, shift: Value, type: Type) -> Value:
        builder = self.builder
        bits = builder.cast(builder.op(ops.SHR, word, shift), unsigned(8 * type.size))
        if type is BOOL:
            return builder.op(ops.NE, builder.cast(bits, U32), const(U32, 0))
        return builder.op(ops.BITCAST, bits, type=type)

    def bits(self, value: Value) -> Value:
        builder = self.builder
        if value.type is BOOL:
            return builder.op(ops.SELECT, value, const(U32, 1), const(U32, 0))
        return builder.cast(builder.op(ops.BITCAST, value, type=unsigned(value.type.bits)), U32)

    def placed(self, value: Value, shift: Value) -> Value:
        return self.builder.op(ops.SHL, self.bits(value), shift)

    def update(
        self, how: Atomic, at: list[Value], shift: Value, type: Type, items: list[Value]
    ) -> list[Value]:
        builder, make = self.builder, self.builder.op
        order = how.order if how.kind is AtomicKind.LOAD else Order.RELAXED
        (first,) = builder.emit(ops.ATOMIC, at, [U32], Atomic(AtomicKind.LOAD, order))
        if how.kind is AtomicKind.LOAD:
            return [self.field(first, shift, type)]

        def combined(old: Value) -> Value:
            if how.kind is AtomicKind.CAS:
                return make(
                    ops.SELECT, make(ops.EQ, self.bits(old), self.bits(items[0])), items[1], old
                )
            if how.kind not in _COMBINE:
                return items[0]
            if type is BOOL:
                logical = {AtomicKind.MIN: ops.AND, AtomicKind.MAX: ops.OR}
                return make(logical.get(how.kind, _COMBINE[how.kind]), old, items[0])
            wide = make(_COMBINE[how.kind], builder.cast(old, I32), builder.cast(items[0], I32))
            return builder.cast(wide, type)

        def attempt(word: Value) -> list[Value]:
            old = self.field(word, shift, type)
            changed = make(ops.XOR, self.placed(old, shift), self.placed(combined(old), shift))
            swap = [*at, word, make(ops.XOR, word, changed)]
            (found,) = builder.emit(ops.ATOMIC, swap, [U32], Atomic(AtomicKind.CAS, how.order))
            return [make(ops.NE, found, word), found, old]

        return builder.loop([first], attempt)
