"""Spells the operations on fragments, as cooperative matrices and tensor addressing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from cubelet.ir import fragments, nodes
from cubelet.ir.fragments import BLOCK, Addressing, Lines, fragment_of
from cubelet.ir.nodes import Operation, Value
from cubelet.ir.types import BOOL
from cubelet.targets.spirv.grammar import (
    Capability,
    CooperativeMatrixLayout,
    CooperativeMatrixOperands,
    MemoryAccess,
    Op,
    TensorAddressingOperands,
    TensorClampMode,
)
from cubelet.targets.spirv.memory import Memory

SECOND_VERSION = "SPV_NV_cooperative_matrix2"
_LAYOUTS = CooperativeMatrixLayout.RowMajorKHR, CooperativeMatrixLayout.ColumnMajorKHR
_SIGNED = (
    CooperativeMatrixOperands.MatrixASignedComponentsKHR
    | CooperativeMatrixOperands.MatrixBSignedComponentsKHR
    | CooperativeMatrixOperands.MatrixCSignedComponentsKHR
    | CooperativeMatrixOperands.MatrixResultSignedComponentsKHR
)
_CLAMPS = {
    None: TensorClampMode.Constant,
    "edge": TensorClampMode.ClampToEdge,
    "wrap": TensorClampMode.Repeat,
    "reflect": TensorClampMode.RepeatMirrored,
    "undefined": TensorClampMode.Undefined,
}


class Matrices:
    def __init__(self, memory: Memory) -> None:
        self.memory, self.values, self.module = memory, memory.values, memory.module

    def rules(self) -> dict[Operation, Callable[[nodes.Op], list[int]]]:
        return {
            fragments.SPLAT: lambda op: [self._apply(Op.CompositeConstruct, op)],
            fragments.RECAST: self._recast,
            fragments.MULTIPLY: self._multiply,
            fragments.READ_TILE: self._read_tile,
            fragments.LOAD_WINDOW: self._load_window,
            fragments.STORE_WINDOW: self._store_window,
            fragments.GATHER: self._gather,
            fragments.SCATTER: self._scatter,
        }

    def _apply(self, instruction: Op, op: nodes.Op, *more: int) -> int:
        operands = (self.values[value] for value in op.operands)
        return self.module.value(instruction, self.values.type(op.result.type), *operands, *more)

    def _recast(self, op: nodes.Op) -> list[int]:
        source, target = fragment_of(op.operands[0]), fragment_of(op.result)
        if source.role != target.role:
            self.module.require(Capability.CooperativeMatrixConversionsNV, SECOND_VERSION)
        return [self._apply(Op.FConvert if target.element.is_float else Op.UConvert, op)]

    def _multiply(self, op: nodes.Op) -> list[int]:
        signed = fragment_of(op.operands[0]).element.is_signed
        return [self._apply(Op.CooperativeMatrixMulAddKHR, op, *[_SIGNED] * signed)]

    def _lines(self, lines: Lines) -> tuple[int, ...]:
        word = self.values.word
        return word(_LAYOUTS[lines.by_columns]), word(lines.pitch), self.memory.sharing

    def _read(self, result: Value, pointer: int, lines: Lines) -> int:
        type = self.values.type(result.type)
        return self.module.value(Op.CooperativeMatrixLoadKHR, type, pointer, *self._lines(lines))

    def _read_tile(self, op: nodes.Op) -> list[int]:
        pointer = self.memory.element(op.operands[0], self.values[op.operands[1]])
        return [self._read(op.result, pointer, op.detail(Lines))]

    def _corners(self, op: nodes.Op, parts: Sequence[Value]) -> Iterator[tuple[Value, int]]:
        """Each fragment of a block, with a pointer to its place in the scratch."""
        values, (scratch, base) = self.values, op.operands[:2]
        starts = itertools.product(*(range(0, BLOCK, n) for n in fragment_of(parts[0]).shape))
        for part, (row, column) in zip(parts, starts, strict=True):
            beyond = values.word(row * BLOCK + column, base.type.bits)
            offset = self.module.value(Op.IAdd, values.type(base.type), values[base], beyond)
            yield part, self.memory.element(scratch, offset)

    def _gather(self, op: nodes.Op) -> list[int]:
        values, memory, (scratch, _, *items) = self.values, self.memory, op.operands
        for offset, item in zip(items[::2], items[1::2], strict=True):
            pointer = memory.element(scratch, values[offset])
            self.module.do(Op.Store, pointer, values[item], memory.sharing)
        memory.synchronise(cube=False)
        made = [self._read(*each, Lines(BLOCK, False)) for each in self._corners(op, op.results)]
        memory.synchronise(cube=False)
        return made

    def _scatter(self, op: nodes.Op) -> list[int]:
        values, memory, count = self.values, self.memory, len(op.results)
        for part, pointer in self._corners(op, op.operands[2:-count]):
            lines = self._lines(Lines(BLOCK, False))
            self.module.do(Op.CooperativeMatrixStoreKHR, pointer, values[part], *lines)
        memory.synchronise(cube=False)
        type = values.type(op.result.type)
        pointers = [memory.element(op.operands[0], values[at]) for at in op.operands[-count:]]
        made = [self.module.value(Op.Load, type, each, memory.sharing) for each in pointers]
        memory.synchronise(cube=False)
        return made

    def _window(self, op: nodes.Op, fill: Value | None) -> list[int]:
        """The operands of an access, from its layout on."""
        values, module, how = self.values, self.module, op.detail(Addressing)
        module.require(Capability.CooperativeMatrixTensorAddressingNV, SECOND_VERSION)
        module.require(Capability.TensorAddressingNV, "SPV_NV_tensor_addressing")
        rank, numbers = len(how.order), [values[value] for value in op.operands[3:]]
        shape, strides, starts, sizes = (numbers[k * rank : (k + 1) * rank] for k in range(4))
        type = module.type(Op.TypeTensorLayoutNV, *map(values.word, (rank, _CLAMPS[how.rule])))
        layout = module.value(Op.CreateTensorLayoutNV, type)
        layout = module.value(Op.TensorLayoutSetDimensionNV, type, layout, *shape)
        layout = module.value(Op.TensorLayoutSetStrideNV, type, layout, *strides)
        if fill is not None and how.rule is None:
            layout = module.value(Op.TensorLayoutSetClampValueNV, type, layout, values[fill])
        spans = itertools.chain(*zip(starts, sizes, strict=True))
        layout = module.value(Op.TensorLayoutSliceNV, type, layout, *spans)
        operands = [layout, MemoryAccess.Aligned | self.memory.sharing, 16]
        if how.order == tuple(range(rank)):
            return [*operands, TensorAddressingOperands.None_]
        sized, order = values[nodes.const(BOOL, False)], map(values.word, how.order)
        view = module.type(Op.TypeTensorViewNV, values.word(rank), sized, *order)
        return [
            *operands,
            TensorAddressingOperands.TensorView,
            module.value(Op.CreateTensorViewNV, view),
        ]

    def _load_window(self, op: nodes.Op) -> list[int]:
        type, pointer = self.values.type(op.result.type), self.memory.words_from(*op.operands[:2])
        rest = self.module.constant(Op.Undef, type), *self._window(op, op.operands[2])
        return [self.module.value(Op.CooperativeMatrixLoadTensorNV, type, pointer, *rest)]

    def _store_window(self, op: nodes.Op) -> list[int]:
        pointer, stored = self.memory.words_from(*op.operands[:2]), self.values[op.operands[2]]
        self.module.do(Op.CooperativeMatrixStoreTensorNV, pointer, stored, *self._window(op, None))
        return []
