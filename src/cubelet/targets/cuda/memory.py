"""Spells loads, stores and atomics, and lays out the arrays that they use.

All shared arrays lie in the one dynamic block, which alone can pass 48 KiB. NVRTC assumes nothing
from the types of pointers, so tensors of different types may overlap.
"""

from __future__ import annotations

import collections
import functools

from cubelet.ir import ops, types
from cubelet.ir.attributes import Atomic, AtomicKind, Order
from cubelet.ir.nodes import Function, Op, Operation, Param, Storage, Value, integer
from cubelet.ir.queries import split_offset
from cubelet.ir.types import BOOL, U8, U32, Space, Type
from cubelet.targets.clike.printer import Spelling
from cubelet.targets.cuda.values import Values, held, made_from, reinterpret

_PACK = "template <class T, int N> struct alignas(N * sizeof(T)) Pack { T at[N]; };"
_UPDATES = {
    AtomicKind.STORE: "atomicExch",
    AtomicKind.EXCHANGE: "atomicExch",
    AtomicKind.CAS: "atomicCAS",
    AtomicKind.ADD: "atomicAdd",
    AtomicKind.MIN: "atomicMin",
    AtomicKind.MAX: "atomicMax",
    AtomicKind.AND: "atomicAnd",
    AtomicKind.OR: "atomicOr",
    AtomicKind.XOR: "atomicXor",
}
_FEWEST_SHARING = 4


def stored(type: Type) -> Type:
    """A bool in memory may be any byte."""
    return U8 if type is BOOL else held(type)


def _split(op: Op) -> tuple[Value, Value, int]:
    """An access's memory, and its offset as a start and a constant.

    Only an atomic reaches part of a word. Any other access to words starts on one, so it is found
    by its first element: the shift to a word's number would give each an address of its own.
    """
    memory, offset = op.operands[:2]
    if memory.memory.space is not Space.GLOBAL:
        return memory, offset, 0
    narrow, shift = made_from(memory, ops.WORDS), offset.made_by(ops.SHR)
    if narrow and shift and op.kind is not ops.ATOMIC:
        assert narrow.memory.element.size << (integer(shift[1]) or 0) == U32.size
        memory, offset = narrow, shift[0]
    return memory, *split_offset(offset)


class Memory:
    def __init__(self, values: Values) -> None:
        self.values = values
        self.shared_bytes = 0
        self.tables = b""
        self._pointers: dict[tuple[Value, Value], str] = {}

    def declare(self, function: Function, tables: str) -> None:
        """`tables` is the address of the constant ones."""
        for storage in sorted(function.storage(), key=lambda storage: -storage.alignment):
            element, space = stored(storage.memory.element), storage.memory.space
            name = self.values.texts[storage] = self.values.names.fresh(space.value)
            if space is Space.LOCAL:
                self.values.line(f"{element} {name}[{max(storage.count, 1)}];")
            else:
                start = self._place(storage, tables)
                self.values.line(f"{element}* const {name} = ({element}*)({start});")
        self._share_pointers(function)

    def _share_pointers(self, function: Function) -> None:
        """Name each address that many accesses start from. NVRTC would redo it in every branch."""
        accesses = (op for op in function.body.walk() if op.kind in (ops.LOAD, ops.STORE))
        starts = collections.Counter(_split(op)[:2] for op in accesses)
        for (memory, start), count in starts.items():
            if count >= _FEWEST_SHARING and isinstance(memory, Param) and start.op is not None:
                self.values.sequels[start.op].append(functools.partial(self._point, memory, start))

    def _point(self, memory: Value, start: Value) -> None:
        values = self.values
        name = self._pointers[memory, start] = values.names.fresh(f"{memory.name}_at")
        sum = f"{values[memory]} + {values[start]}"
        values.line(f"{stored(memory.memory.element)}* const {name} = {sum};")

    def _place(self, storage: Storage, tables: str) -> str:
        if storage.memory.space is Space.CONSTANT:
            start = len(self.tables)
            self.tables += storage.data + bytes(-len(storage.data) % 16)
            return f"(u8*){tables} + {start}"
        if not self.shared_bytes:
            self.values.require(f"extern __shared__ __align__({storage.alignment}) u8 shared[];")
        start = self.shared_bytes
        self.shared_bytes += -(-storage.nbytes // 16) * 16
        return f"shared + {start}"

    def spellings(self) -> dict[Operation, Spelling]:
        return {
            ops.WORDS: self._words,
            ops.LEAD: "u32(u64({0}) & 3)",
            ops.LOAD: self._load,
            ops.STORE: self._store,
            ops.ATOMIC: self._atomic,
        }

    def _words(self, op: Op, memory: str) -> str:
        place = op.operands[0]
        if not isinstance(place, Param) or place.memory.element.size * place.multiple >= 4:
            return f"((u32*){memory})"
        return f"((u32*)((u8*){memory} - (u64({memory}) & 3)))"

    def _element(self, op: Op) -> str:
        values, (memory, start, beyond) = self.values, _split(op)
        if pointer := self._pointers.get((memory, start)):
            element = f"{pointer}[{beyond}]"
        elif beyond:
            element = f"({values[memory]} + {values[start]})[{beyond}]"
        else:
            element = f"{values[memory]}[{values[start]}]"
        return element if memory is op.operands[0] else f"*(u32*)&{element}"

    def _pack(self, op: Op) -> str:
        self.values.require(_PACK)
        return f"Pack<{stored(op.operands[0].memory.element)}, {op.attribute}>"

    def _load(self, op: Op, *_: str) -> list[str]:
        items = [self._element(op)]
        if len(op.results) > 1:
            pack, name = self._pack(op), self.values.names.fresh("pack")
            self.values.line(f"const {pack} {name} = *({pack}*)&{items[0]};")
            items = [f"{name}.at[{k}]" for k in range(len(op.results))]
        return [f"{item} != 0" for item in items] if op.result.type is BOOL else items

    def _store(self, op: Op, *operands: str) -> list[str]:
        items = operands[3:]
        if len(items) == 1:
            self.values.line(f"{self._element(op)} = {items[0]};")
        else:
            self.values.line(f"*({self._pack(op)}*)&{self._element(op)} = {{{', '.join(items)}}};")
        return []

    def _atomic(self, op: Op, *operands: str) -> str:
        """CUDA's own are relaxed, so fences give the other orders."""
        values, how, type = self.values, op.detail(Atomic), op.result.type
        own = how.kind in (AtomicKind.MIN, AtomicKind.MAX) or (
            how.kind is AtomicKind.ADD and type.is_float
        )
        word = type if own else types.unsigned(type.bits)
        place = f"&{self._element(op)}" if word is type else f"({word}*)&{self._element(op)}"
        if how.kind is AtomicKind.LOAD:
            old = f"{word}(*(volatile {word}*){place})"
        else:
            items = (reinterpret(item, type, word) for item in operands[3:])
            old = f"{_UPDATES[how.kind]}({place}, {', '.join(items)})"
        shared = op.operands[0].memory.space is Space.SHARED
        fence = "__threadfence_block();" if shared else "__threadfence();"
        if how.order in (Order.RELEASE, Order.ACQ_REL):
            values.line(fence)
        if how.order in (Order.ACQUIRE, Order.ACQ_REL):
            old = values.define("old", word, old)
            values.line(fence)
        return reinterpret(old, word, type)
