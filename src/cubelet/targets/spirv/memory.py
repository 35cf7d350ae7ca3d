"""Spells parameters, loads, stores, atomics and barriers, under Vulkan's memory model."""

from __future__ import annotations

from cubelet.ir import nodes, ops, types
from cubelet.ir.attributes import Atomic, AtomicKind, Order
from cubelet.ir.fragments import EACH, GATHER, SCATTER
from cubelet.ir.nodes import Param, Storage, Value
from cubelet.ir.queries import is_cube_barrier, split_offset
from cubelet.ir.types import Space
from cubelet.targets.spirv.barriers import Barriers
from cubelet.targets.spirv.grammar import (
    BuiltIn,
    Capability,
    Decoration,
    MemoryAccess,
    MemorySemantics,
    Op,
    Scope,
    StorageClass,
)
from cubelet.targets.spirv.header import TABLES, ZERO
from cubelet.targets.spirv.values import Values
from cubelet.targets.target import ArgumentLayout

_BUFFER = StorageClass.PhysicalStorageBuffer
_NARROW_STORAGE = {1: Capability.StorageBuffer8BitAccess, 2: Capability.StorageBuffer16BitAccess}
_ACQUIRE = MemorySemantics.Acquire | MemorySemantics.MakeVisible
_RELEASE = MemorySemantics.Release | MemorySemantics.MakeAvailable
_BOTH = MemorySemantics.AcquireRelease | MemorySemantics.MakeAvailable | MemorySemantics.MakeVisible
_EVERYWHERE = MemorySemantics.UniformMemory | MemorySemantics.WorkgroupMemory
_SEMANTICS = {
    Order.RELAXED: 0,
    Order.ACQUIRE: _ACQUIRE | _EVERYWHERE,
    Order.RELEASE: _RELEASE | _EVERYWHERE,
    Order.ACQ_REL: _BOTH | _EVERYWHERE,
}
# By signedness.
_UPDATES = {
    AtomicKind.LOAD: (Op.AtomicLoad, Op.AtomicLoad),
    AtomicKind.STORE: (Op.AtomicExchange, Op.AtomicExchange),
    AtomicKind.EXCHANGE: (Op.AtomicExchange, Op.AtomicExchange),
    AtomicKind.CAS: (Op.AtomicCompareExchange, Op.AtomicCompareExchange),
    AtomicKind.ADD: (Op.AtomicIAdd, Op.AtomicIAdd),
    AtomicKind.MIN: (Op.AtomicUMin, Op.AtomicSMin),
    AtomicKind.MAX: (Op.AtomicUMax, Op.AtomicSMax),
    AtomicKind.AND: (Op.AtomicAnd, Op.AtomicAnd),
    AtomicKind.OR: (Op.AtomicOr, Op.AtomicOr),
    AtomicKind.XOR: (Op.AtomicXor, Op.AtomicXor),
}


class Memory:
    def __init__(self, values: Values) -> None:
        self.values, self.module = values, values.module
        everything = list(values.function.body.walk())
        atomics = [op for op in everything if op.kind is ops.ATOMIC]
        # Only accesses marked as not private are ordered by barriers and by atomics.
        ordered = any(op.kind in (ops.BARRIER, GATHER, SCATTER) for op in everything)
        ordered |= any(op.detail(Atomic).order is not Order.RELAXED for op in atomics)
        self.sharing = MemoryAccess.NonPrivatePointer if ordered else MemoryAccess(0)
        self.barriers = Barriers(values.function)
        self._atomic = {op.operands[0] for op in atomics}
        self._wide = values.profile.has("shaderInt64")
        # The type of each shared and local array's elements, as declared.
        self._declared: dict[Value, int] = {}
        # A function of elements cannot see the entry point's variables.
        called = any(op.kind is EACH for op in everything)
        local = StorageClass.Private if called else StorageClass.Function
        self._classes = {Space.SHARED: StorageClass.Workgroup, Space.LOCAL: local}
        self.tables = b""
        self.indirect = False
        self._word_block = 0

    def address_type(self) -> int:
        values = self.values
        return (
            values.integer_type(64) if self._wide else values.vector_type(values.integer_type(), 2)
        )

    def _advance(self, address: int, offset: int, bits: int, scale: int) -> int:
        """An address plus `scale` times a signed offset."""
        values, module, type = self.values, self.module, self.address_type()
        if self._wide:
            offset = offset if bits == 64 else module.value(Op.SConvert, type, offset)
            return module.value(
                Op.IAdd, type, address, module.value(Op.IMul, type, offset, values.word(scale, 64))
            )
        u32 = values.integer_type()
        pair = module.type(Op.TypeStruct, u32, u32)

        def halves(whole: int) -> list[int]:
            return [module.value(Op.CompositeExtract, u32, whole, k) for k in (0, 1)]

        base, step = (
            halves(address),
            halves(module.value(Op.SMulExtended, pair, offset, values.word(scale))),
        )
        low, carry = halves(module.value(Op.IAddCarry, pair, base[0], step[0]))
        high = module.value(Op.IAdd, u32, module.value(Op.IAdd, u32, base[1], step[1]), carry)
        return module.value(Op.CompositeConstruct, type, low, high)

    def _at(self, address: int, type: int) -> int:
        pointer = self.module.type(Op.TypePointer, _BUFFER, type)
        return self.module.value(Op.ConvertUToPtr if self._wide else Op.Bitcast, pointer, address)

    def receive(self, used: list[Param]) -> None:
        """Read the parameters in use, and declare the kernel's own memory."""
        values, module = self.values, self.module
        layout = ArgumentLayout(values.function.params)
        self.indirect = layout.size > values.profile.push_constant_bytes
        members = [
            (
                values.type(p.type) if p.type.is_scalar else self.address_type(),
                layout.offsets[p],
                p.name,
            )
            for p in layout.offsets
            if p in used
        ]
        pushed = [(self.address_type(), 0, "arguments")] if self.indirect else members
        block = module.variable(module.block_type(pushed), StorageClass.PushConstant)
        loaded = []
        for k, (type, _, _) in enumerate(pushed):
            pointer = module.type(Op.TypePointer, StorageClass.PushConstant, type)
            loaded.append(
                module.value(
                    Op.Load, type, module.value(Op.AccessChain, pointer, block, values.word(k))
                )
            )
        for param, (type, offset, _) in zip(
            (p for p in layout.offsets if p in used), members, strict=True
        ):
            if self.indirect:
                pointer = self._at(self._advance(loaded[0], values.word(offset), 32, 1), type)
                size = param.type.size if param.type.is_scalar else 8
                values.ids[param] = module.value(Op.Load, type, pointer, MemoryAccess.Aligned, size)
            else:
                values.ids[param] = loaded.pop(0)
            module.name(values.ids[param], param.name)
        for storage in values.function.storage():
            self._declare(storage)

    def _declare(self, storage: Storage) -> None:
        values, module = self.values, self.module
        element, space = storage.memory.element, storage.memory.space
        if space is Space.CONSTANT:
            start = values.word(len(self.tables))
            values.ids[storage] = self._advance(values[TABLES], start, 32, 1)
            self.tables += storage.data + bytes(-len(storage.data) % 16)
            return
        module.require({1: Capability.Int8, 2: Capability.Int16}.get(element.size))
        as_bits = element.size < 4 or storage in self._atomic
        type = values.integer_type(8 * element.size) if as_bits else values.type(element)
        array = module.type(Op.TypeArray, type, values.word(storage.count))
        self._declared[storage], values.ids[storage] = (
            type,
            module.variable(array, self._classes[space]),
        )
        module.name(values.ids[storage], space.value)

    def words(self, op: nodes.Op) -> list[int]:
        """An address rounded down to a word, or with `lead` the bytes that this takes off."""
        values, module, u32 = self.values, self.module, self.values.integer_type()
        pair = values.vector_type(u32, 2)
        halves = self._reinterpret(values[op.operands[0]], self.address_type(), pair)
        low = module.value(Op.CompositeExtract, u32, halves, 0)
        if op.kind is ops.LEAD:
            return [module.value(Op.BitwiseAnd, u32, low, values.word(3))]
        low = module.value(Op.BitwiseAnd, u32, low, values.word(~3))
        halves = module.value(Op.CompositeInsert, pair, low, halves, 0)
        return [self._reinterpret(halves, pair, self.address_type())]

    def _pointer(self, op: nodes.Op, type: int) -> int:
        values, (memory, offset) = self.values, op.operands[:2]
        if memory not in self._declared:
            address, size = values[memory], memory.memory.element.size
            start, beyond = split_offset(offset)
            for part in [start, *[nodes.const(offset.type, beyond)] * bool(beyond)]:
                address = self._advance(address, values[part], offset.type.bits, size)
            if op.kind is ops.LOAD and values.profile.speculates:
                # An address that the driver takes to differ by lane is read only by active ones.
                lane = values.builtin(BuiltIn.LocalInvocationIndex)
                zero = self.module.value(Op.BitwiseAnd, values.integer_type(), lane, values[ZERO])
                address = self._advance(address, zero, 32, 16)
            return self._at(address, type)
        return self.element(memory, values[offset])

    def element(self, array: Value, offset: int) -> int:
        """A pointer into a shared or local array."""
        space, type = self._classes[array.memory.space], self._declared[array]
        pointer = self.module.type(Op.TypePointer, space, type)
        return self.module.value(Op.AccessChain, pointer, self.values[array], offset)

    def words_from(self, memory: Value, offset: Value) -> int:
        """A pointer to the first of an array of words, which starts at an element of a tensor."""
        values, module, u32 = self.values, self.module, self.values.integer_type()
        if not self._word_block:
            array = module.type(Op.TypeRuntimeArray, u32)
            module.decorate(array, Decoration.ArrayStride, 4)
            self._word_block = module.block_type([(array, 0, None)])
        size = memory.memory.element.size
        address = self._advance(values[memory], values[offset], offset.type.bits, size)
        block, first = self._at(address, self._word_block), values.word(0)
        pointer = module.type(Op.TypePointer, _BUFFER, u32)
        return module.value(Op.AccessChain, pointer, block, first, first)

    def _component(self, op: nodes.Op) -> tuple[int, tuple[int, ...]]:
        """The type in which an access moves each element, and its memory operands."""
        values, memory = self.values, op.operands[0]
        element, space = memory.memory.element, memory.memory.space
        sharing = self.sharing if space in (Space.GLOBAL, Space.SHARED) else MemoryAccess(0)
        if memory in self._declared:
            return self._declared[memory], (sharing,) if sharing else ()
        operands = MemoryAccess.Aligned | sharing, element.size * op.detail(int)
        if element.size >= 4:
            return values.type(element), operands
        self.module.require(_NARROW_STORAGE[element.size])
        return values.integer_type(8 * element.size), operands

    def _reinterpret(self, value: int, source: int, target: int) -> int:
        return value if source == target else self.module.value(Op.Bitcast, target, value)

    def load(self, op: nodes.Op) -> list[int]:
        values, module, element, count = self.values, self.module, op.result.type, op.detail(int)
        component, operands = self._component(op)
        type = values.vector_type(component, count)
        whole = module.value(Op.Load, type, self._pointer(op, type), *operands)
        if element.size < 4:
            return [values.field(module.value(Op.UConvert, values.integer_type(), whole), element)]
        if count > 1:
            return [module.value(Op.CompositeExtract, component, whole, k) for k in range(count)]
        return [self._reinterpret(whole, component, values.type(element))]

    def store(self, op: nodes.Op) -> list[int]:
        values, module, (item, *more) = self.values, self.module, op.operands[3:]
        component, operands = self._component(op)
        type = values.vector_type(component, 1 + len(more))
        if item.type.size < 4:
            whole = module.value(Op.UConvert, component, values.as_word(item))
        elif more:
            whole = module.value(Op.CompositeConstruct, type, *(values[v] for v in (item, *more)))
        else:
            whole = self._reinterpret(values[item], values.type(item.type), component)
        module.do(Op.Store, self._pointer(op, type), whole, *operands)
        return []

    def atomic(self, op: nodes.Op) -> list[int]:
        values, module, how, element = self.values, self.module, op.detail(Atomic), op.result.type
        shared = op.operands[0].memory.space is Space.SHARED
        scope = values.word(Scope.Workgroup if shared else Scope.QueueFamily)
        reading = _SEMANTICS[
            Order.ACQUIRE if how.order in (Order.ACQUIRE, Order.ACQ_REL) else Order.RELAXED
        ]
        # Volatile keeps a load that waits for another cube inside its loop.
        semantics = (
            [reading | MemorySemantics.Volatile]
            if how.kind is AtomicKind.LOAD
            else [_SEMANTICS[how.order]]
        )
        semantics += [reading] * (how.kind is AtomicKind.CAS)
        if element.is_float and how.kind is AtomicKind.ADD:
            capability = (
                Capability.AtomicFloat32AddEXT
                if element is types.F32
                else Capability.AtomicFloat64AddEXT
            )
            module.require(capability, "SPV_EXT_shader_atomic_float_add")
            instruction, type = Op.AtomicFAddEXT, values.type(element)
        else:
            if element.bits == 64:
                values.need(
                    f"shader{'Shared' if shared else 'Buffer'}Int64Atomics", f"atomics on {element}"
                )
                module.require(Capability.Int64Atomics)
            instruction, type = (
                _UPDATES[how.kind][element.is_signed],
                values.integer_type(element.bits),
            )
        # SPIR-V takes the new value before the expected one.
        operands = [
            self._reinterpret(values[v], values.type(element), type) for v in op.operands[:2:-1]
        ]
        old = module.value(
            instruction,
            type,
            self._pointer(op, type),
            scope,
            *map(values.word, semantics),
            *operands,
        )
        return [self._reinterpret(old, type, values.type(element))]

    def barrier(self, op: nodes.Op) -> list[int]:
        self.synchronise(cube=is_cube_barrier(op), light=op in self.barriers.light)
        return []

    def synchronise(self, *, cube: bool, light: bool = False) -> None:
        values = self.values
        scope = values.word(Scope.Workgroup if cube else Scope.Subgroup)
        semantics = values.word(_BOTH | (MemorySemantics.WorkgroupMemory if light else _EVERYWHERE))
        if cube or not values.profile.lockstep:
            self.module.do(Op.ControlBarrier, scope, scope, semantics)
        else:
            self.module.do(Op.MemoryBarrier, scope, semantics)
