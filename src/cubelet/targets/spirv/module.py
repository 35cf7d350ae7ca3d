"""Assembles a SPIR-V module with one entry point. Types and constants are made once each."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence

from cubelet.targets.spirv.grammar import (
    GLSL,
    AddressingModel,
    Capability,
    Decoration,
    ExecutionMode,
    ExecutionModel,
    MemoryModel,
    Op,
    StorageClass,
)

_MAGIC, _VERSION = 0x07230203, 0x00010600
_LONGEST_NAME = 200


def _text(text: str) -> tuple[int, ...]:
    raw = text[:_LONGEST_NAME].encode(errors="replace").replace(b"\0", b"?") + b"\0"
    raw += bytes(-len(raw) % 4)
    return struct.unpack(f"<{len(raw) // 4}I", raw)


def _instruction(op: Op, *operands: int) -> list[int]:
    return [len(operands) + 1 << 16 | op, *operands]


class Module:
    def __init__(self, *, debug_names: bool) -> None:
        self._debug_names = debug_names
        self._bound = 1
        self.capabilities = dict.fromkeys(
            (
                Capability.Shader,
                Capability.VulkanMemoryModel,
                Capability.PhysicalStorageBufferAddresses,
            )
        )
        self.extensions: dict[str, None] = {}
        self._modes: dict[tuple[int, ...], None] = {}
        self._interface: list[int] = []
        self._unique: dict[tuple[int, ...], int] = {}
        self._glsl = 0
        self._names: list[int] = []
        self._annotations: list[int] = []
        self._declarations: list[int] = []
        self._variables: list[int] = []
        self._functions: list[int] = []
        self.code: list[int] = []
        self._main, self.block = self.new_id(), self.new_id()
        self._entry = self.block

    def new_id(self) -> int:
        self._bound += 1
        return self._bound - 1

    def require(self, capability: Capability | None, extension: str | None = None) -> None:
        if capability is not None:
            self.capabilities[capability] = None
        if extension is not None:
            self.extensions[extension] = None

    def mode(self, mode: ExecutionMode, *operands: int) -> None:
        self._modes[mode, *operands] = None

    def name(self, id: int, name: str | None, member: int | None = None) -> None:
        if self._debug_names and name:
            place = (Op.Name, id) if member is None else (Op.MemberName, id, member)
            self._names += _instruction(*place, *_text(name))

    def decorate(self, id: int, decoration: Decoration, *operands: int) -> None:
        self._annotations += _instruction(Op.Decorate, id, decoration, *operands)

    def type(self, op: Op, *operands: int) -> int:
        key = (op, *operands)
        if key not in self._unique:
            self._unique[key] = self.new_id()
            self._declarations += _instruction(op, self._unique[key], *operands)
        return self._unique[key]

    def block_type(self, members: Iterable[tuple[int, int, str | None]]) -> int:
        """A struct in a buffer or in push constants, from each member's type, offset and name."""
        id, types = self.new_id(), []
        for k, (type, offset, name) in enumerate(members):
            types.append(type)
            self._annotations += _instruction(Op.MemberDecorate, id, k, Decoration.Offset, offset)
            self.name(id, name, k)
        self._declarations += _instruction(Op.TypeStruct, id, *types)
        self.decorate(id, Decoration.Block)
        return id

    def constant(self, op: Op, type: int, *words: int) -> int:
        key = (op, type, *words)
        if key not in self._unique:
            self._unique[key] = self.new_id()
            self._declarations += _instruction(op, type, self._unique[key], *words)
        return self._unique[key]

    def variable(self, type: int, storage: StorageClass) -> int:
        pointer, id = self.type(Op.TypePointer, storage, type), self.new_id()
        if storage is StorageClass.Function:
            self._variables += _instruction(Op.Variable, pointer, id, storage)
        else:
            self._declarations += _instruction(Op.Variable, pointer, id, storage)
            self._interface.append(id)
        return id

    def do(self, op: Op, *operands: int) -> None:
        self.code += _instruction(op, *operands)

    def value(self, op: Op, type: int, *operands: int) -> int:
        id = self.new_id()
        self.code += _instruction(op, type, id, *operands)
        return id

    def extended(self, instruction: GLSL, type: int, *operands: int) -> int:
        self._glsl = self._glsl or self.new_id()
        return self.value(Op.ExtInst, type, self._glsl, instruction, *operands)

    def start(self, label: int) -> None:
        self.do(Op.Label, label)
        self.block = label

    def jump(self, label: int) -> int:
        """End the current block, and give its label."""
        self.do(Op.Branch, label)
        return self.block

    def function(self, returns: int, write: Callable[[], Sequence[tuple[int, int]]]) -> int:
        """Another function. `write` ends its code, and gives each parameter's type and id."""
        outer, id, entry = (self.code, self.block), self.new_id(), self.new_id()
        self.code, self.block = [], entry
        parameters = write()
        signature = self.type(Op.TypeFunction, returns, *(type for type, _ in parameters))
        self._functions += _instruction(Op.Function, returns, id, 0, signature)
        for parameter in parameters:
            self._functions += _instruction(Op.FunctionParameter, *parameter)
        self._functions += _instruction(Op.Label, entry) + self.code + _instruction(Op.FunctionEnd)
        self.code, self.block = outer
        return id

    def finish(self, name: str) -> bytes:
        void = self.type(Op.TypeVoid)
        signature = self.type(Op.TypeFunction, void)
        self.name(self._main, name)
        parts = [
            *(_instruction(Op.Capability, capability) for capability in self.capabilities),
            *(_instruction(Op.Extension, *_text(extension)) for extension in self.extensions),
            _instruction(Op.ExtInstImport, self._glsl, *_text("GLSL.std.450"))
            if self._glsl
            else [],
            _instruction(
                Op.MemoryModel, AddressingModel.PhysicalStorageBuffer64, MemoryModel.Vulkan
            ),
            _instruction(
                Op.EntryPoint,
                ExecutionModel.GLCompute,
                self._main,
                *_text("main"),
                *self._interface,
            ),
            *(_instruction(Op.ExecutionMode, self._main, *mode) for mode in self._modes),
            self._names,
            self._annotations,
            self._declarations,
            _instruction(Op.Function, void, self._main, 0, signature),
            _instruction(Op.Label, self._entry),
            self._variables,
            self.code,
            _instruction(Op.Return),
            _instruction(Op.FunctionEnd),
            self._functions,
        ]
        words = [_MAGIC, _VERSION, 0, self._bound, 0, *(word for part in parts for word in part)]
        return struct.pack(f"<{len(words)}I", *words)
