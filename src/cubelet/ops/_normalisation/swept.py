"""A line too long for a GPU's registers, which a cube goes over for each pass in whole vectors.

As much of it as fits stays on the chip: its start in shared memory, and its end in registers.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cubelet.lang.annotations import Tensor
from cubelet.lang.dtypes import DType, u16, u32
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, leave_room_for
from cubelet.lang.values.casts import bitcast, cast
from cubelet.lang.values.storage import shared
from cubelet.ops._normalisation.rows import Function, Row, folding, in_runs
from cubelet.ops._reduction.kernel import fold_steps
from cubelet.ops._reduction.reducers import Item, Reducer
from cubelet.ops._teams import State, Team

# A value and its place.
Element = tuple[Dynamic, Dynamic]


@dataclass(frozen=True)
class Sweeping:
    """Shared memory has `room` for so many steps, and each member `holds` so many runs after them.

    `packed` lines are windows on one vector. Any `residents` cubes share a processor.
    """

    team: Team
    packed: bool
    room: int
    holds: int
    residents: int = 0

    def __post_init__(self) -> None:
        # The whole steps go on until the rest can be held, so they would pass a line's end.
        assert self.holds >= self.team.ways


@dataclass(frozen=True)
class _Run:
    """Neighbours that a member holds, if they exist. Numbers of 16 bits go two to a register."""

    first: Dynamic
    exists: Dynamic
    registers: State
    dtype: DType

    @func
    def elements(self) -> list[Element]:
        values = _from_registers(self.registers, self.dtype)
        return [(value, self.first + k) for k, value in enumerate(values)]

    @func
    def mapped(self, function: Function) -> _Run:
        registers = self.registers
        if self.exists:
            values = [function(*each) for each in self.elements()]
            registers = _in_registers(values, self.dtype, run=len(values))
        return dataclasses.replace(self, registers=registers)


def _per_register(dtype: DType, run: int) -> int:
    return 2 if dtype.itemsize == 2 and run > 1 else 1


@func
def _in_registers(values: Sequence[Dynamic], dtype: DType, run: int) -> State:
    """`values` are one or more runs of so many elements."""
    if _per_register(dtype, run) == 1:
        return tuple(values)
    bits = [u32(bitcast(v, u16)) for v in values]
    return tuple(low | high << 16 for low, high in zip(bits[::2], bits[1::2], strict=True))


@func
def _from_registers(registers: State, dtype: DType) -> State:
    if registers[0].dtype is dtype:
        return registers
    return tuple(bitcast(u16(pair >> n), dtype) for pair in registers for n in (0, 16))


@func
def _hold(source: Function, dtype: DType, first: Dynamic, size: int, stop: Dynamic) -> _Run:
    registers = _in_registers([dtype(0)] * size, dtype, size)
    if first < stop:
        registers = _in_registers([source(first + k) for k in range(size)], dtype, size)
    return _Run(first, first < stop, registers, dtype)


@dataclass(frozen=True)
class Sweep:
    """Whole steps go from `start` to `whole`, and those before `far` have a `copy`, as registers.

    This member's later runs are `held`, as is its `edge`, which is an element outside the runs. So
    each element is one member's in every pass.
    """

    team: Team
    source: Function
    dtype: DType
    origin: Dynamic
    start: Dynamic
    far: Dynamic
    whole: Dynamic
    copy: Tensor | None
    held: tuple[_Run, ...]
    edge: _Run

    @func
    def _step(self, base: Dynamic, copied: bool) -> list[Element]:
        """This member's elements in a whole step. They go into the copy, unless `copied`."""
        places, slots = self.team.places(base), self._slots(base)
        if copied and self.copy is not None and base < self.far:
            registers = tuple(self.copy[slot] for slot in slots)
        else:
            registers = _in_registers([self.source(j) for j in places], self.dtype, self.team.run)
        if not copied and self.copy is not None and base < self.far:
            for slot, register in unroll(zip(slots, registers, strict=True)):
                self.copy[slot] = register
        return list(zip(_from_registers(registers, self.dtype), places, strict=True))

    @func
    def _turned(self, base: Dynamic, backwards: bool) -> Dynamic:
        """A pass should go against the one before, as the cache may have what that read last."""
        return self.whole - self.team.step - (base - self.start) if backwards else base

    @func
    def _slots(self, base: Dynamic) -> State:
        """Where the copy has this member's registers of a whole step."""
        if _per_register(self.dtype, self.team.run) == 1:
            return tuple(self.team.places(base - self.start))
        # Counting steps shows the compiler that the runs are aligned.
        team = dataclasses.replace(self.team, run=self.team.run // 2)
        return tuple(team.places((base - self.start) // self.team.step * team.step))

    @func
    def _through_held(self, take: Callable[..., State], state: State) -> State:
        """Takes a step's runs together where all exist."""
        for way in unroll(range(0, len(self.held), self.team.ways)):
            *runs, last = self.held[way : way + self.team.ways]
            if last.exists:
                state = take(state, [each for run in (*runs, last) for each in run.elements()])
            else:
                for run in runs:
                    if run.exists:
                        state = take(state, run.elements())
        return state

    @func
    def fold(
        self, reducer: Reducer, terms: Callable[..., State], copied: bool, backwards: bool = False
    ) -> State:
        """This member's state, of `terms(value, place)`. `copied` says that a fold came before.

        It may then go `backwards`, if the reducer takes elements in any order.
        """

        def read_step(base: Dynamic) -> list[Item]:
            return items(self._step(self._turned(base, backwards), copied))

        def items(elements: Sequence[Element]) -> list[Item]:
            return [(terms(value, j), j - self.origin) for value, j in elements]

        def take(state: State, elements: Sequence[Element]) -> State:
            return reducer.absorb(state, items(elements))

        state = fold_steps(reducer, self.team, read_step, self.start, self.whole)
        state = self._through_held(take, state)
        # The edge may come before the runs.
        if self.edge.exists:
            state = reducer.combine(state, take(reducer.start(), self.edge.elements()))
        return state

    @func
    def mapped(self, function: Function) -> Sweep:
        """After a fold, the line of `function(value, place)`, which has the same type.

        What is on the chip is replaced now. The rest is computed whenever it is read.
        """
        if self.copy is not None:
            for base in range(self.start, min(self.far, self.whole), self.team.step):
                slots, places = self._slots(base), self.team.places(base)
                olds = _from_registers(tuple(self.copy[slot] for slot in slots), self.dtype)
                values = [function(*each) for each in zip(olds, places, strict=True)]
                news = _in_registers(values, self.dtype, self.team.run)
                for slot, register in unroll(zip(slots, news, strict=True)):
                    self.copy[slot] = register
        return dataclasses.replace(
            self,
            source=lambda j: function(self.source(j), j),
            held=tuple(run.mapped(function) for run in self.held),
            edge=self.edge.mapped(function),
        )

    @func
    def each(self, visit: Callable[[Sequence[Element]], None], backwards: bool = True) -> None:
        """After a fold, visits this member's elements, about a step's at a time."""

        def take(state: State, elements: Sequence[Element]) -> State:
            visit(elements)
            return state

        self._through_held(take, ())
        if self.edge.exists:
            visit(self.edge.elements())
        for base in range(self.start, self.whole, self.team.step):
            visit(self._step(self._turned(base, backwards), True))


@func
def begin_sweep(
    plan: Sweeping, source: Function, dtype: DType, origin: Dynamic, length: Dynamic
) -> Sweep:
    """`source` gives the element, of `dtype`, at each place of the line that starts at `origin`.

    The line has two runs at least, and the runs start on multiples of their length.
    """
    team, step = plan.team, plan.team.step
    leave_room_for(plan.residents)
    start, stop, outside = in_runs(team, origin, length)
    last = dataclasses.replace(team, ways=plan.holds)
    whole = start + (max(stop - start - last.step, 0) + step - 1) // step * step
    far = start + plan.room * step
    each = _per_register(dtype, team.run)
    copy = shared(plan.room * step // each, dtype if each == 1 else u32) if plan.room else None
    held = tuple(_hold(source, dtype, first, team.run, stop) for first in last.runs(whole))
    edge = _hold(source, dtype, outside, 1, origin + length)
    return Sweep(team, source, dtype, origin, start, far, whole, copy, held, edge)


@dataclass(frozen=True)
class Swept(Row):
    """Each reduction reads memory afresh, so a norm should make only one."""

    sweep: Sweep

    @func
    def share(self, reducer: Reducer, of: Sequence[Function]) -> State:
        """This member's state, of an item for each element with a value for each function."""
        return self.sweep.fold(
            reducer, lambda v, j: tuple(term(cast(v, self.dtype)) for term in of), False
        )

    @func
    def statistics(self, reducer: Reducer) -> State:
        joined = self.team.join(self.share(reducer, [lambda v: v]), reducer.combine)
        return self.team.agreed(reducer.finish(joined))

    @func
    def own(self, of: Sequence[Function], function: Function, identity: Dynamic) -> State:
        return self.share(folding(self.dtype, len(of), function, identity), of)

    @func
    def store(self, function: Function) -> None:
        def write(elements: Sequence[Element]) -> None:
            origin = self.sweep.origin
            for j, result in [(j, function(cast(v, self.dtype), j - origin)) for v, j in elements]:
                self.target[j] = result

        self.sweep.each(write)
