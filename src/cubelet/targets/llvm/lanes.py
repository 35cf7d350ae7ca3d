"""The state of emitting one plane's code: each value's form, the mask, and the frame.

A value with a stride is held as one scalar, its value on lane 0. Any other is a vector. Code
under a mask runs only if some lane is active, so uniform work never needs a mask of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from cubelet.ir.nodes import TRUE, Const, Function, Storage, Undefined, Value
from cubelet.ir.types import Space
from cubelet.passes.guesses import Guesses
from cubelet.passes.strides import Strides
from cubelet.targets.llvm.machine import Machine
from cubelet.targets.llvm.prefetching import Relay, distances, relays
from cubelet.targets.llvm.stopping import Stopping
from cubelet.targets.llvm.text import (
    Lines,
    Operand,
    Phi,
    Writer,
    element_type,
    literal,
    number,
    numbers,
    zero,
)

POINTER = Operand("ptr", 0, "")


@dataclass(slots=True)
class Binding:
    """A value's operand, and a place just after its definition for whatever is derived from it."""

    operand: Operand
    tail: Lines
    region: object
    vector: Operand | None = None


@dataclass(frozen=True)
class Allocation:
    pointer: Operand
    nbytes: int
    zeroed: bool


class Lanes:
    def __init__(self, function: Function, strides: Strides, machine: Machine) -> None:
        self.function, self.strides, self.machine = function, strides, machine
        self.count = function.grid.plane_dim
        self.ahead = distances(function, strides, machine)
        self.relays = relays(function, strides)
        # For each relay, its last address and then the bytes to ask ahead.
        self.trails: dict[Relay, Operand] = {}
        # By their operands, their block and their loop over planes.
        self.quotients: dict[tuple[object, ...], Operand] = {}
        self.writer = Writer()
        self.bindings: dict[Value, Binding] = {}
        self.allocations: list[Allocation] = []
        self.mask: Operand | None = None
        # The loop over planes being emitted, and how to reach a value made in another.
        self.region: object = None
        self.fetch: Callable[[Value], Binding] = self.bindings.__getitem__
        self.cube = self.plane = number(0, element_type(function.grid.index))
        self.planes_share_locals = True
        self.stopping = Stopping(self.writer)
        self.fault_record: Operand | None = None
        self._storage: dict[Storage, Operand] = {}

    @functools.cached_property
    def guesses(self) -> Guesses:
        return Guesses(self.function, self.strides)

    def form(self, value: Value) -> Operand:
        return Operand(element_type(value.type), self.count * (self.strides[value] is None), "")

    def bind(self, value: Value, operand: Operand) -> Binding:
        binding = self.bindings[value] = Binding(operand, self.writer.reserve(), self.region)
        return binding

    def _binding(self, value: Value) -> Binding:
        binding = self.bindings.get(value)
        visible = binding is not None and (binding.region is None or binding.region is self.region)
        return binding if binding is not None and visible else self.fetch(value)

    def held(self, value: Value) -> Operand:
        """A value in its own form."""
        if isinstance(value, Const):
            return Operand(element_type(value.type), 0, literal(value))
        if isinstance(value, Undefined):
            return zero(self.form(value))
        return self.storage(value) if isinstance(value, Storage) else self._binding(value).operand

    def vector(self, value: Value) -> Operand:
        stride, like = self.strides[value], Operand(element_type(value.type), self.count, "")
        if stride is None:
            return self.held(value)
        if isinstance(value, Const | Undefined):
            return like.like(literal(value)) if isinstance(value, Const) else zero(like)
        binding = self._binding(value)
        if binding.vector is None:
            with self.writer.at(binding.tail):
                binding.vector = self.stepped(binding.operand, stride)
        return binding.vector

    def stepped(self, first: Operand, stride: int | None) -> Operand:
        vector = self.splat(first)
        if not stride:
            return vector
        steps = numbers((stride * lane for lane in range(self.count)), first.element)
        return self.writer.binary("add", vector, steps)

    def shaped(self, value: Value, like: Operand) -> Operand:
        return self.vector(value) if like.lanes else self.held(value)

    def splat(self, scalar: Operand) -> Operand:
        if scalar.element == "i1" and not self.machine.cheap_masks:
            return self.from_carried(self.splat(self.to_carried(scalar)))
        one = self.writer.insert(Operand(scalar.element, 1, "poison"), scalar, number(0))
        return self.writer.shuffle(one, [0] * self.count)

    def everyone(self) -> Operand:
        """The mask, also where all lanes are active."""
        return self.mask or Operand("i1", self.count, "").like(1)

    def restrict(self, condition: Operand) -> Operand:
        return condition if self.mask is None else self.writer.binary("and", self.mask, condition)

    def where(self, predicate: Value) -> Operand | None:
        """The mask of the active lanes on which `predicate` holds; None for all lanes."""
        return self.mask if predicate is TRUE else self.restrict(self.vector(predicate))

    def bits(self, mask: Operand) -> Operand:
        return self.writer.convert("bitcast", mask, number(0, f"i{mask.lanes}"))

    def to_carried(self, mask: Operand) -> Operand:
        """A mask as it best crosses blocks. Without mask registers, LLVM would pack it in bytes."""
        return (
            mask if self.machine.cheap_masks else self.writer.convert("sext", mask, mask.of("i32"))
        )

    def from_carried(self, mask: Operand) -> Operand:
        return mask if mask.element == "i1" else self.writer.compare("icmp slt", mask, zero(mask))

    def any(self, mask: Operand) -> Operand:
        """Whether any lane is set, in a mask of either form."""
        if mask.lanes > self.machine.lanes and not self.machine.cheap_masks:
            mask, half = self.to_carried(mask), mask.lanes // 2
            low, high = (self.writer.shuffle(mask, range(k, k + half)) for k in (0, half))
            return self.any(self.writer.binary("or", low, high))
        bits = self.bits(self.from_carried(mask))
        return self.writer.compare("icmp ne", bits, zero(bits))

    def lowest(self, bits: Operand) -> Operand:
        return self.writer.intrinsic("cttz", bits, number(1, "i1"))

    def on_first(self, value: Value, mask: Operand) -> Operand:
        """A value on the lowest lane of a mask that is not empty."""
        if self.strides[value] == 0:
            return self.held(value)
        # Any lane but a constant one goes through memory, and the load must wait for the store.
        writer, values = self.writer, self.vector(value)
        first, bits = writer.extract(values, number(0)), self.bits(mask)
        other, after = writer.label("other"), writer.label("after")
        without = writer.compare("icmp eq", writer.binary("and", bits, bits.like(1)), zero(bits))
        usual = writer.branch(without, other, after, rarely=True)
        writer.start(other)
        found = writer.extract(values, self.lowest(bits))
        unusual = writer.jump(after)
        writer.start(after)
        merged = Phi(writer, first)
        merged.add(first, usual)
        merged.add(found, unusual)
        return merged.value

    def allocate(self, nbytes: int, *, zeroed: bool = False) -> Operand:
        self.allocations.append(Allocation(self.writer.fresh(POINTER), nbytes, zeroed))
        return self.allocations[-1].pointer

    def storage(self, storage: Storage) -> Operand:
        """Local memory is laid out as [plane][element][lane]."""
        space, writer = storage.memory.space, self.writer
        per_plane = storage.nbytes * self.count
        planes = 1 if self.planes_share_locals else self.function.grid.planes
        if storage not in self._storage:
            if space is Space.CONSTANT:
                name, data = f"@table{len(self._storage)}", storage.data.hex("\\")
                writer.globals[name] = (
                    f'{name} = private constant [{len(storage.data)} x i8] c"\\{data}", align 64'
                )
                self._storage[storage] = Operand("ptr", 0, name)
            else:
                # LLVM may assume anything of memory that was never written, even that a value
                # read from it is out of bounds just after being checked.
                size = per_plane * planes if space is Space.LOCAL else storage.nbytes
                self._storage[storage] = self.allocate(size, zeroed=space is Space.SHARED)
        if space is Space.LOCAL and planes > 1:
            return writer.offset(f"[{per_plane} x i8]", self._storage[storage], self.plane)
        return self._storage[storage]
