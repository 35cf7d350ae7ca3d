"""Writes one LLVM function as text."""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from cubelet.ir import types
from cubelet.ir.nodes import Const
from cubelet.ir.types import Type

# A list of lines, in which a nested list is a place that can still be added to.
Lines: TypeAlias = list["str | Lines"]


@dataclass(frozen=True, slots=True)
class Operand:
    """A scalar, or with `lanes` a vector, of the LLVM type `element`."""

    element: str
    lanes: int
    name: str

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def suffix(self) -> str:
        """The type as intrinsics name it."""
        element = {"float": "f32", "double": "f64", "ptr": "p0"}.get(self.element, self.element)
        return f"v{self.lanes}{element}" if self.lanes else element

    def like(self, name: object) -> Operand:
        """A constant of the same type, in every lane."""
        text = f"splat ({self.element} {name})" if self.lanes else str(name)
        return Operand(self.element, self.lanes, text)

    def of(self, element: str) -> Operand:
        """The same shape with another element type."""
        return Operand(element, self.lanes, "")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def element_type(type: Type) -> str:
    """Narrow floats are held as their bits, since few processors compute on them."""
    if not type.is_scalar:
        return "ptr"
    return {types.F32: "float", types.F64: "double"}.get(type) or f"i{type.bits}"


def literal(value: Const) -> str:
    if value.type is types.F64:
        return f"0x{value.bits:016X}"
    if value.type is types.F32:
        # LLVM spells a float as the double of the same value; a NaN keeps its payload.
        bits = (value.bits >> 31 << 63) | 0x7FF << 52 | (value.bits & 0x7FFFFF) << 29
        if value.number == value.number:
            (bits,) = struct.unpack("<Q", struct.pack("<d", value.number))
        return f"0x{bits:016X}"
    return str(value.bits)


def number(value: int, element: str = "i32") -> Operand:
    return Operand(element, 0, str(value))


def numbers(values: Iterable[object], element: str = "i32") -> Operand:
    items = [f"{element} {value}" for value in values]
    return Operand(element, len(items), f"<{', '.join(items)}>")


def zero(like: Operand) -> Operand:
    return Operand(like.element, like.lanes, "zeroinitializer")


class Phi:
    def __init__(self, writer: Writer, like: Operand) -> None:
        self.value = writer.fresh(like)
        self._parts: list[str] = []
        self._place = writer.reserve()

    def add(self, value: Operand, block: str) -> None:
        self._parts.append(f"[{value.name}, %{block}]")
        self._place[:] = [f"{self.value.name} = phi {self.value.type} {', '.join(self._parts)}"]


class Writer:
    def __init__(self) -> None:
        self.lines: Lines = ["entry:"]
        self.block = "entry"
        self.globals: dict[str, str] = {}
        self._numbers = itertools.count()

    def reserve(self) -> Lines:
        place: Lines = []
        self.lines.append(place)
        return place

    @contextlib.contextmanager
    def at(self, place: Lines) -> Iterator[None]:
        """Write straight-line code at a place reserved earlier."""
        lines, self.lines = self.lines, place
        yield
        self.lines = lines

    def fresh(self, like: Operand) -> Operand:
        return Operand(like.element, like.lanes, f"%v{next(self._numbers)}")

    def do(self, text: str) -> None:
        self.lines.append(text)

    def value(self, like: Operand, text: str) -> Operand:
        result = self.fresh(like)
        self.lines.append(f"{result.name} = {text}")
        return result

    def binary(self, name: str, a: Operand, b: Operand) -> Operand:
        return self.value(a, f"{name} {a}, {b.name}")

    def compare(self, name: str, a: Operand, b: Operand) -> Operand:
        return self.value(a.of("i1"), f"{name} {a}, {b.name}")

    def select(self, condition: Operand, a: Operand, b: Operand) -> Operand:
        return self.value(a, f"select {condition}, {a}, {b}")

    def convert(self, name: str, a: Operand, like: Operand) -> Operand:
        return a if a.type == like.type else self.value(like, f"{name} {a} to {like.type}")

    def frozen(self, value: Operand) -> Operand:
        """Safe to branch on, even where an inactive lane holds poison."""
        return self.value(value, f"freeze {value}")

    def fenced(self, value: Operand) -> Operand:
        """The same integers, at no cost, but LLVM cannot see how they were made."""
        words = Operand("float", value.lanes * int(value.element[1:]) // 32, "")
        floats = self.convert("bitcast", value, words)
        fenced = self.call(f"llvm.arithmetic.fence.{words.suffix}", words, [floats])
        return self.convert("bitcast", fenced, value)

    def shuffle(self, a: Operand, lanes: Iterable[int], b: Operand | None = None) -> Operand:
        order = numbers(lanes)
        return self.value(order.of(a.element), f"shufflevector {a}, {b or zero(a)}, {order}")

    def extract(self, vector: Operand, lane: Operand) -> Operand:
        return self.value(Operand(vector.element, 0, ""), f"extractelement {vector}, {lane}")

    def insert(self, vector: Operand, value: Operand, lane: Operand) -> Operand:
        return self.value(vector, f"insertelement {vector}, {value}, {lane}")

    def offset(self, element: str, pointer: Operand, index: Operand) -> Operand:
        return self.value(index.of("ptr"), f"getelementptr {element}, {pointer}, {index}")

    def load(self, like: Operand, pointer: Operand, align: int = 1) -> Operand:
        return self.value(like, f"load {like.type}, {pointer}, align {align}")

    def store(self, value: Operand, pointer: Operand, align: int = 1) -> None:
        self.do(f"store {value}, {pointer}, align {align}")

    def call(
        self, name: str, like: Operand | None, arguments: Sequence[Operand], flags: str = ""
    ) -> Operand:
        """Call a function or an intrinsic, which returns nothing if `like` is None."""
        returns = "void" if like is None else like.type
        self.globals[name] = f"declare {returns} @{name}({', '.join(a.type for a in arguments)})"
        text = f"call {flags}{returns} @{name}({', '.join(map(str, arguments))})"
        if like is not None:
            return self.value(like, text)
        self.do(text)
        return arguments[0]

    def intrinsic(self, name: str, *arguments: Operand) -> Operand:
        return self.call(f"llvm.{name}.{arguments[0].suffix}", arguments[0], arguments)

    def label(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def jump(self, label: str) -> str:
        """End the current block, and give its name."""
        self.do(f"br label %{label}")
        return self.block

    def branch(self, condition: Operand, then: str, otherwise: str, *, rarely: bool = False) -> str:
        self.do(f"br {condition}, label %{then}, label %{otherwise}{', !prof !0' * rarely}")
        return self.block

    def merge(self, incoming: Sequence[tuple[Sequence[Operand], str]]) -> list[Operand]:
        """At the start of a block, the values that each of the named blocks brings to it."""
        phis = [Phi(self, operand) for operand in incoming[0][0]]
        for operands, block in incoming:
            for phi, operand in zip(phis, operands, strict=True):
                phi.add(operand, block)
        return [phi.value for phi in phis]

    @contextlib.contextmanager
    def when(self, condition: Operand, *, rarely: bool = False) -> Iterator[None]:
        then, after = self.label("then"), self.label("after")
        self.branch(condition, then, after, rarely=rarely)
        self.start(then)
        yield
        self.jump(after)
        self.start(after)

    @contextlib.contextmanager
    def counting(self, start: Operand, stop: Operand) -> Iterator[Operand]:
        """A loop that runs at least once."""
        head, after = self.label("count"), self.label("after")
        before = self.jump(head)
        self.start(head)
        counter = Phi(self, start)
        counter.add(start, before)
        yield counter.value
        following = self.binary("add", counter.value, start.like(1))
        counter.add(following, self.branch(self.compare("icmp slt", following, stop), head, after))
        self.start(after)

    def module(self, header: str) -> str:
        text = [*self.globals.values(), header + " {"]
        pending = [iter(self.lines)]
        while pending:
            for line in pending[-1]:
                if not isinstance(line, str):
                    pending.append(iter(line))
                    break
                text.append(line if line.endswith(":") else "  " + line)
            else:
                pending.pop()
        return "\n".join([*text, "}", '!0 = !{!"branch_weights", i32 1, i32 100000}', ""])
