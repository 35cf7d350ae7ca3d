"""Writes a kernel's module: its control flow, its positions and its execution modes."""

from __future__ import annotations

from collections.abc import Callable

from cubelet.ir import nodes, ops
from cubelet.ir.attributes import Position
from cubelet.ir.fragments import EACH, FOLD
from cubelet.ir.nodes import Block, Effect, Function, Operation, Param
from cubelet.ir.queries import carried, outputs, uses_planes
from cubelet.ir.types import Space
from cubelet.targets.spirv import arithmetic, elements, header, planes
from cubelet.targets.spirv.grammar import BuiltIn, Capability, ExecutionMode, Op
from cubelet.targets.spirv.matrices import Matrices
from cubelet.targets.spirv.memory import Memory
from cubelet.targets.spirv.module import Module
from cubelet.targets.spirv.profile import Profile
from cubelet.targets.spirv.values import Values

_FLOAT_CONTROLS = {
    "SignedZeroInfNanPreserve": (
        Capability.SignedZeroInfNanPreserve,
        ExecutionMode.SignedZeroInfNanPreserve,
    ),
    "RoundingModeRTE": (Capability.RoundingModeRTE, ExecutionMode.RoundingModeRTE),
    "DenormPreserve": (Capability.DenormPreserve, ExecutionMode.DenormPreserve),
}


class KernelWriter:
    """The function's parameters start with the header, and its cube is whole planes."""

    def __init__(self, function: Function, profile: Profile, *, debug_names: bool) -> None:
        self.function, self.profile = function, profile
        self.module = Module(debug_names=debug_names)
        self.values = Values(function, profile, self.module)
        self.memory = Memory(self.values)
        self.planar = uses_planes(function) or any(
            op.attribute is Position.PLANE for op in function.body.walk()
        )
        self.rules: dict[Operation, Callable[[nodes.Op], list[int]]] = {
            ops.POSITION: self.position,
            ops.IF: self.branch,
            ops.LOOP: self.loop,
            ops.WORDS: self.memory.words,
            ops.LEAD: self.memory.words,
            ops.LOAD: self.memory.load,
            ops.STORE: self.memory.store,
            ops.ATOMIC: self.memory.atomic,
            ops.BARRIER: self.memory.barrier,
            # The branch on these spells them.
            **dict.fromkeys((EACH, FOLD), lambda _: [0]),
            **Matrices(self.memory).rules(),
        }

    def write(self) -> bytes:
        module, profile = self.module, self.profile
        self.memory.receive(self.parameters())
        self.block(self.function.body)
        module.mode(ExecutionMode.LocalSize, self.function.grid.units, 1, 1)
        if self.planar and profile.has("shaderMaximalReconvergence"):
            module.require(None, "SPV_KHR_maximal_reconvergence")
            module.mode(ExecutionMode.MaximallyReconvergesKHR)
        for name, (capability, mode) in _FLOAT_CONTROLS.items():
            widths = [bits for bits in (16, 32, 64) if profile.has(f"shader{name}Float{bits}")]
            if (
                not profile.independent_controls
                and mode is not ExecutionMode.SignedZeroInfNanPreserve
            ):
                widths = widths if len(widths) == 3 and self.values.float_widths else []
            else:
                widths = [bits for bits in widths if bits in self.values.float_widths]
            for bits in widths:
                module.require(capability)
                module.mode(mode, bits)
        return module.finish(self.function.name)

    def parameters(self) -> list[Param]:
        """Those that the code will read, and never none."""
        used = [header.ZERO, header.FIRST_CUBE_LOW]
        used += [header.FIRST_CUBE_HIGH] * (self.function.grid.index.bits == 64)
        used += [header.TABLES for s in self.function.storage() if s.memory.space is Space.CONSTANT]
        for op in self.function.body.walk():
            values = [*op.operands, *(value for region in op.regions for value in region.yields)]
            used += [value for value in values if isinstance(value, Param)]
        return list(dict.fromkeys(used))

    def block(self, block: Block) -> None:
        values = self.values
        for op in block.ops:
            values.span, first = op.span, self.module.new_id()
            if op.kind in self.rules:
                ids = self.rules[op.kind](op)
            elif op.kind is ops.SELECT and not op.result.type.is_scalar:
                ids = self.choose(op)
            elif op.kind.effects is Effect.CONVERGENT:
                ids = planes.spell(values, op)
            else:
                ids = [arithmetic.spell(values, op)]
            for result, id in zip(op.results, ids, strict=True):
                values.ids[result] = id
                self.module.name(id, result.name if id > first else None)
            if op in self.memory.barriers.closed:
                self.memory.synchronise(cube=True)

    def position(self, op: nodes.Op) -> list[int]:
        values, module, u32 = self.values, self.module, self.values.integer_type()
        which, type = op.attribute, values.type(op.result.type)

        def as_index(word: int) -> int:
            return word if type == u32 else module.value(Op.UConvert, type, word)

        if which is Position.CUBE:
            first = values[header.FIRST_CUBE_LOW]
            if type != u32:
                halves = first, values[header.FIRST_CUBE_HIGH]
                first = module.value(
                    Op.Bitcast,
                    type,
                    module.value(Op.CompositeConstruct, values.vector_type(u32, 2), *halves),
                )
            return [
                module.value(Op.IAdd, type, first, as_index(values.builtin(BuiltIn.WorkgroupId, 3)))
            ]
        if not self.planar:
            return [as_index(values.builtin(BuiltIn.LocalInvocationIndex))]
        # Vulkan does not say how invocations are dealt to subgroups, so those number the units.
        module.require(Capability.GroupNonUniform)
        if which is not Position.UNIT:
            builtin = (
                BuiltIn.SubgroupId if which is Position.PLANE else BuiltIn.SubgroupLocalInvocationId
            )
            return [as_index(values.builtin(builtin))]
        width = values.word(self.function.grid.plane_dim)
        before = module.value(Op.IMul, u32, values.builtin(BuiltIn.SubgroupId), width)
        return [
            as_index(
                module.value(
                    Op.IAdd, u32, before, values.builtin(BuiltIn.SubgroupLocalInvocationId)
                )
            )
        ]

    def choose(self, op: nodes.Op) -> list[int]:
        """Only a branch can choose between fragments."""
        sides = Block(), Block()
        sides[0].yields, sides[1].yields = op.operands[1:2], op.operands[2:]
        return self.branch(nodes.Op(ops.IF, op.operands[:1], [op.result.type], None, sides))

    def branch(self, op: nodes.Op) -> list[int]:
        values, module = self.values, self.module
        if op.operands[0].made_by(EACH) or op.operands[0].made_by(FOLD):
            return elements.apply(self.memory, op, self.block)
        merge, origin = module.new_id(), module.block
        labels = [module.new_id() if r.ops or r is op.regions[0] else merge for r in op.regions]
        module.do(Op.SelectionMerge, merge, 0)
        module.do(Op.BranchConditional, values[op.operands[0]], *labels)
        ends = []
        for label, region in zip(labels, op.regions, strict=True):
            if label != merge:
                module.start(label)
                self.block(region)
            ends.append(origin if label == merge else module.jump(merge))
        module.start(merge)
        return [
            module.value(Op.Phi, values.type(result.type), values[a], ends[0], values[b], ends[1])
            for result, a, b in zip(
                op.results, *(region.yields for region in op.regions), strict=True
            )
        ]

    def loop(self, op: nodes.Op) -> list[int]:
        values, module, (body,) = self.values, self.module, op.regions
        head, inside, latch, merge = (module.new_id() for _ in range(4))
        before = module.jump(head)
        module.start(head)
        holes = []
        for argument, first, following in carried(op):
            values.ids[argument] = module.value(
                Op.Phi, values.type(argument.type), values[first], before, 0, latch
            )
            module.name(values.ids[argument], argument.name)
            holes.append((len(module.code) - 2, following))
        module.do(Op.LoopMerge, merge, latch, 0)
        module.jump(inside)
        module.start(inside)
        self.block(body)
        module.jump(latch)
        module.start(latch)
        module.do(Op.BranchConditional, values[body.yields[0]], head, merge)
        for position, following in holes:
            module.code[position] = values[following]
        module.start(merge)
        return [values[value] for value in outputs(op)]
