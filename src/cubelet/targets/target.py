"""What every target offers, and how a launch's arguments are laid out in memory."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from cubelet.ir import types
from cubelet.ir.nodes import Function, Param
from cubelet.passes.capabilities import Capabilities

_CODES = {
    types.I32: "i",
    types.U32: "I",
    types.I64: "q",
    types.U64: "Q",
    types.F32: "f",
    types.F64: "d",
}


@dataclass(frozen=True)
class Artifact:
    """Compiled code, with the numbers and the constant data that launching it takes."""

    code: bytes
    facts: Mapping[str, int]
    tables: bytes = b""


class Target(Protocol):
    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def key(self) -> str:
        """Everything about this target that the generated code depends on."""

    def with_debug_names(self) -> Target:
        """This target, but keeping the kernel's own names in the code where that is optional."""

    def compile(self, function: Function) -> Artifact: ...

    def code(self, function: Function) -> str | bytes:
        """What `compile` makes, in the form that people and other tools read."""


@runtime_checkable
class Staged(Protocol):
    """A target whose native compiler can run in several threads at once."""

    def begin(self, function: Function) -> Callable[[], Artifact]:
        """Does Python's share of `compile`, and gives the rest."""


@dataclass(frozen=True)
class Exported:
    """Code for another program to launch. `details` are for JSON, under the name of the `api`."""

    api: str
    suffix: str
    entry: str
    header: Sequence[Param]
    artifact: Artifact
    details: Mapping[str, object]


@runtime_checkable
class Exporter(Protocol):
    def export(self, function: Function) -> Exported: ...


class ArgumentLayout:
    """Parameters in order, each aligned to its size. Memory is a 64-bit address."""

    def __init__(self, params: Sequence[Param]) -> None:
        self.offsets: dict[Param, int] = {}
        format, self.size = "<", 0
        for param in params:
            code = _CODES[param.type] if param.type.is_scalar else "Q"
            padding = -self.size % struct.calcsize(code)
            self.offsets[param] = self.size + padding
            format += "x" * padding + code
            self.size += padding + struct.calcsize(code)
        self.packer = struct.Struct(format)
