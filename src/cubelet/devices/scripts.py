"""The source of a generated launcher. The runtime writes its checks, and a device its last step."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeAlias

from cubelet.devices.work import Faults

# Bytes that never change, or the text of a number.
Field: TypeAlias = bytes | str


def tuple_text(items: Iterable[str]) -> str:
    return f"({''.join(item + ', ' for item in items)})"


class Numbers(Protocol):
    """Takes the checks that need only integers. Both sides of `and`, `or` and `if` may run."""

    def assign(self, statements: Iterable[str]) -> None: ...

    def require(self, *tests: str) -> None: ...


@dataclass(frozen=True)
class Submission:
    """A driver's C function, called as `function(record, kernel, [record + arguments_at], NULL)`.

    If that gives other than 0 it has done nothing, and the expression `otherwise` launches.
    """

    function: int
    kernel: int
    arguments_at: int
    otherwise: str


class Script:
    """A function that returns False, having done nothing, if a check fails or raises.

    Otherwise it goes on to its actions, and returns True.
    """

    PARAMETERS = "launch, arguments"
    # Whether `numbers` becomes machine code, which can also read memory.
    native: ClassVar[bool] = False

    def __init__(self) -> None:
        self.checks: list[str] = []
        self.actions: list[str] = []
        self.numbers: Numbers = self
        # The text of a call that leaves the launch to a slower launcher, if there is one.
        self.deferred: str | None = None
        self.preamble: list[str] = []
        errors = IndexError, OverflowError, RuntimeError, ValueError, struct.error
        self._scope: dict[str, object] = {"errors": errors}

    def name(self, value: object) -> str:
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def assign(self, statements: Iterable[str]) -> None:
        self.checks += statements

    def require(self, *tests: str) -> None:
        if tests:
            self.checks.append(f"if not ({' and '.join(tests)}): return False")

    def unpack(self, names: Sequence[str], source: str) -> None:
        self.checks.append(f"[{', '.join(names)}] = {source}")

    def call_unless_in(self, table: str, key: str, function: str, *arguments: str) -> None:
        """An action on a dict. `key` is the text of a number, and the rest are variables."""
        self.actions.append(f"if {key} not in {table}: {function}({', '.join(arguments)})")

    def pack(self, layout: struct.Struct, fields: Sequence[Field]) -> None:
        """End the checks, and give later actions the bytes `packed`."""
        self.checks.append(f"packed = {self.name(layout.pack)}({self._texts(fields)})")

    def submit(self, layout: struct.Struct, fields: Sequence[Field], to: Submission) -> None:
        """End the actions by packing a record and handing it over, without the GIL."""
        # A launch takes a record for itself, since other threads run during the call.
        spare, new = self.name([]), self.name(functools.partial(_slot, layout.size, to))
        self.actions += [
            "try:",
            f" slot = {spare}.pop() if {spare} else {new}()",
            f" {self.name(layout.pack_into)}(slot[0], 0, {self._texts(fields)})",
            "except errors: return False",
            f"failed = {self.name(ctypes.CFUNCTYPE(ctypes.c_int)(to.function))}(*slot[1])",
            f"{spare}.append(slot)",
            f"if failed: return {to.otherwise}",
        ]

    def _texts(self, fields: Sequence[Field]) -> str:
        return ", ".join(field if isinstance(field, str) else self.name(field) for field in fields)

    def define(self) -> Callable[..., bool]:
        tried = "\n  ".join(["try:", *self.checks])
        body = [*self.preamble, tried, "except errors: return False", *self.actions, "return True"]
        made: dict[str, Callable[..., bool]] = {}
        exec("\n ".join([f"def run({self.PARAMETERS}):", *body]), self._scope, made)
        return made["run"]


def _slot(size: int, to: Submission) -> tuple[bytearray, tuple[object, ...]]:
    record = bytearray(size)
    first = ctypes.c_char.from_buffer(record)
    rest = ctypes.c_void_p(ctypes.addressof(first) + to.arguments_at)
    return record, (ctypes.byref(first), ctypes.c_void_p(to.kernel), ctypes.byref(rest), None)


@dataclass(frozen=True)
class ScriptedLaunch:
    """A launch, by the text of its values. `extents` and `count` are variables too.

    `reads` and `writes` have the class of each tensor, and `storages` the number of each PyTorch
    tensor's storage. It has fewer than 2**30 units.
    """

    packer: struct.Struct
    values: Sequence[str]
    faults: Faults
    reads: Mapping[str, type]
    writes: Mapping[str, type]
    storages: Mapping[str, str]

    @property
    def uses(self) -> str:
        return tuple_text(map(tuple_text, (self.reads, self.writes)))
