"""Paths through a kernel: their state, how they fork, and how they meet again.

A path's state maps cells to values. A cell is a variable or the content of a list, so forking
copies one dict, and meeting unifies the cells that changed. Lists stay real Python lists, whose
content is rewritten whenever the evaluator turns to another path.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NoReturn, TypeAlias

from cubelet.errors import CompileError, Span
from cubelet.ir.nodes import Global, Value, const, next_serial
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.evaluator.graph import Exit, Fork, Label, Node, Scope
from cubelet.lang.trace import Dynamic, Trace
from cubelet.lang.values.casts import convert, joint_type, promoted
from cubelet.lang.values.runtime import Scalar, Unusable, is_provisional, resolved
from cubelet.lang.values.structs import ANYTHING, Mismatch, Unifier, unify, unify_rows

MAX_NESTING = 400


@dataclass(eq=False)
class Cell:
    """A variable, or with `holds` the content of a list.

    A stand-in is a list that is one of several others at run time. Its `twins` are those and
    their other stand-ins. Where it is known when it is which, `choices` says so.
    """

    name: str
    holds: list[Dynamic] | None = None
    twins: set[Cell] = field(default_factory=set)
    variable: str | None = None
    stands_in: bool = False
    choices: Sequence[tuple[Value, Cell]] = ()

    def aliases(self) -> set[Cell]:
        """The other lists that may be this same list at run time."""
        return {twin for twin in self.twins - {self} if self.stands_in or twin.stands_in}


State: TypeAlias = dict[Cell, Dynamic]


@dataclass
class Path:
    """A path that is set aside. One that has raised has no state."""

    node: Node
    state: State | None


class PathEnded(BaseException):
    """The current path has left; nothing after this point runs on it."""


class Join(Label):
    """A place where paths will meet. `construct` names it in messages."""

    def __init__(self, flow: Flow, construct: str) -> None:
        span = flow.trace.builder.span
        self.construct = f"the {construct} on line {span.line}" if span else f"the {construct}"
        self.start = flow.node
        self.state = dict(flow.state)
        self.serial = next_serial()
        self.arrivals: list[Path] = []
        self.outer_arrivals = flow.count_arrivals()


def unassigned(cell: Cell, construct: str) -> Unusable:
    return Unusable(
        f"{cell.name} is not assigned on every path that reaches this line",
        f"give {cell.name} a value before {construct}",
    )


class Flow:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.root = self.node = Node(object(), None, 0, trace.builder.block)
        self.state: State = {}
        self.joins: list[Join] = []
        self.lists: dict[int, Cell] = {}
        # Objects with a stand-in that would miss a change to them.
        self.frozen: dict[int, object] = {}
        # Whether the IR being emitted will be thrown away, once a loop's types are known.
        self.probing = False
        # Whether loops assume that what they assign by name changes.
        self.seeding = True
        # How many more loops may guess their types wrongly. Each can double the work.
        self.guesses = 3
        self.terminations = 0
        self.abandoned: list[Path] = []
        self._rewritten: set[Cell] = set()
        self.go(self.node)

    @property
    def unconditional(self) -> bool:
        """Whether every unit reaches this point."""
        return self.node.control is self.root.control

    def go(self, node: Node, state: State | None = None) -> None:
        """Turn to another path."""
        self.node, self.trace.builder.block = node, node.block
        if state is not None:
            self.state = state
            for cell in self._rewritten:
                if cell.holds is not None and cell in state:
                    cell.holds[:] = state[cell]

    def nested(self, node: Node, loop: object = None) -> Node:
        if node.depth >= MAX_NESTING:
            raise CompileError(
                f"run-time branches and loops are nested more than {MAX_NESTING} deep",
                "each run-time 'break' or 'return' nests what follows it; unroll less",
            )
        return Node(object(), loop or node.loop, node.depth + 1)

    def count_arrivals(self) -> int:
        """How many paths have left for a construct that is still open, or ended their unit."""
        return self.terminations + sum(len(join.arrivals) for join in self.joins)

    def own_list(self, items: list[Dynamic]) -> list[Dynamic]:
        """Take a new list into the state."""
        cell = self.lists[id(items)] = Cell("a list", items)
        self.state[cell] = tuple(items)
        return items

    def content(self, items: list[Dynamic], state: State) -> Sequence[Dynamic]:
        cell = self.lists.get(id(items))
        found: Sequence[Dynamic] = state.get(cell, items) if cell is not None else items
        return found

    def set_content(self, cell: Cell, items: Sequence[Dynamic], state: State) -> None:
        state[cell] = tuple(items)
        self._rewritten.add(cell)
        if state is self.state and cell.holds is not None:
            cell.holds[:] = state[cell]

    def changed_list(self, cell: Cell) -> None:
        """Record what was just done to a list."""
        resized = len(cell.holds or ()) != len(self.state.get(cell, ()))
        self.set_content(cell, cell.holds or (), self.state)
        lost = Unusable(
            "this list may or may not be one that was changed, depending on a run-time value",
            "copy the list, or use cb.local for an array with run-time indices",
        )
        for twin in cell.aliases() & self.state.keys():
            if resized:
                raise CompileError(
                    "a list's length cannot change once a run-time value has chosen between it "
                    "and another",
                    "change a copy of the list",
                )
            self.set_content(twin, [lost] * len(self.state[twin]), self.state)

    def freeze(self, objects: Sequence[Dynamic]) -> None:
        self.frozen.update((id(value), value) for value in objects)

    def stand_in(self, items: list[Dynamic], options: Sequence[Dynamic]) -> list[Dynamic]:
        """Make `items` a list that is one of `options` at run time."""
        cells = [self.lists.get(id(option)) for option in options if option is not ANYTHING]
        if None in cells:
            # It may be a list from outside, which must not change.
            aliases = [twin.holds for cell in cells if cell for twin in cell.aliases()]
            self.freeze([items, *options, *aliases])
            return items
        if id(items) not in self.lists:
            self.own_list(items)
        self.lists[id(items)].stands_in = True
        if any(id(option) in self.frozen for option in options):
            self.freeze([items])
        twins = {self.lists[id(items)]}.union(*(cell.twins | {cell} for cell in cells if cell))
        for twin in twins:
            twin.twins = twins
        return items

    def attempt(self, run: Callable[[], object]) -> bool:
        """Run part of the current path, and say whether the path goes on."""
        try:
            run()
        except PathEnded:
            return False
        return True

    def leave(self, join: Join) -> NoReturn:
        join.arrivals.append(Path(self.node, self.state))
        raise PathEnded

    def abandon(self) -> NoReturn:
        """End a path that has raised. Its units rejoin the others at once, as barriers need."""
        self.joins[-1].arrivals.append(Path(self.node, None))
        raise PathEnded

    def split(self, condition: Value) -> Path:
        """Go on where `condition` holds, and return the other path."""
        then, otherwise = self.nested(self.node), self.nested(self.node)
        self.node.end = Fork(condition, then, otherwise, self.trace.builder.span)
        other = Path(otherwise, dict(self.state))
        self.go(then)
        return other

    def choose(
        self,
        construct: str,
        condition: Value,
        then: Callable[[], object],
        otherwise: Callable[[], object],
    ) -> None:
        """Run each function on its own side of a run-time condition."""

        def both(join: Join) -> None:
            other = self.split(condition)
            self.arrive(join, then)
            self.go(other.node, other.state)
            otherwise()

        self.within(construct, both)

    def arrive(self, join: Join, run: Callable[[], object]) -> None:
        if self.attempt(run):
            join.arrivals.append(Path(self.node, self.state))

    def within(self, construct: str, run: Callable[[Join], object]) -> None:
        """Run a construct, whose paths then meet: those that finish and those that leave for it."""
        span = self.trace.builder.span
        join = Join(self, construct)
        self.joins.append(join)
        self.arrive(join, lambda: run(join))
        self.joins.pop()
        self.trace.builder.span = span
        self._meet(join)

    def _meet(self, join: Join) -> None:
        paths, start = join.arrivals, join.start
        if all(path.state is None for path in paths):
            (self.joins[-1].arrivals if self.joins else self.abandoned).extend(paths)
            raise PathEnded
        if len(paths) == 1 and paths[0].node.loop is start.loop:
            # Nothing meets, so the rest of the kernel simply stands on the one path.
            self.go(paths[0].node, paths[0].state)
            return
        escaped = self.count_arrivals() != join.outer_arrivals
        rest = self.nested(start) if escaped else Node(start.control, start.loop, start.depth)
        meeting = _Meeting(self, join)
        state = meeting.run()
        for path, values in zip(paths, meeting.payloads, strict=True):
            path.node.end = Exit(join, values)
        assert start.end is not None
        start.end = Scope(join, start.end, meeting.results, rest)
        self.go(rest, state)


def same_scalar(options: Sequence[Dynamic]) -> bool:
    first = options[0]
    return all(
        isinstance(option, Scalar) and option._value is first._value and option.dtype is first.dtype
        for option in options
    )


def merged_type(options: Sequence[Dynamic]) -> tuple[DType, bool]:
    """The type that numbers have where they meet, and whether it is provisional."""
    real = [resolved(option) for option in options if option is not ANYTHING]
    dtype, provisional = joint_type(real), is_provisional(real)
    if not provisional:
        for option in real:
            if isinstance(option, int):
                convert(option, dtype)
    return dtype, provisional


def hand_over(flow: Flow, node: Node, number: Dynamic, dtype: DType) -> Value:
    """A number in the type it has after the meeting, converted at the end of its own path."""
    if number is ANYTHING:
        return const(dtypes.lowered(dtype), 0)
    flow.go(node)
    return promoted(number, dtype)


def unify_cell(cell: Cell, options: list[Dynamic], unifier: Unifier, span: Span | None) -> Dynamic:
    """What a cell holds where paths meet. A disagreement is an error only if it is read."""
    if cell.holds is None:
        try:
            return unify(options, unifier)
        except Mismatch as mismatch:
            return Unusable(f"{cell.name} is {mismatch}", mismatch.hint)
    lengths = {len(option) for option in options if option is not ANYTHING}
    if len(lengths) > 1:
        raise CompileError(
            "a list's length cannot change under run-time control",
            "build the list in an unrolled loop, or use cb.local and a count",
            span,
        )
    element = Cell("an element of this list")
    columns = ([o if o is ANYTHING else o[k] for o in options] for k in range(lengths.pop()))
    return tuple(unify_cell(element, column, unifier, span) for column in columns)


def _changed(state: State, before: State) -> Iterator[Cell]:
    # A long kernel has thousands of cells at each of its branches, so this loop stays in C.
    earlier = map(before.get, state, itertools.repeat(ANYTHING))
    return itertools.compress(state, map(operator.is_not, state.values(), earlier))


class _Meeting:
    """Unifies the states of the paths that arrive at a join."""

    def __init__(self, flow: Flow, join: Join) -> None:
        self.flow, self.join, self.freeze = flow, join, flow.freeze
        self.results: list[Value] = []
        self.payloads: list[list[Value]] = [[] for _ in join.arrivals]
        self.name: str | None = None

    def run(self) -> State:
        flow, before = self.flow, self.join.state
        states = [path.state for path in self.join.arrivals]
        real = [state for state in states if state is not None]
        changed = dict.fromkeys(cell for state in real for cell in _changed(state, before))
        state = flow.state = dict(before)
        for cell in before.keys() - real[0].keys():
            del state[cell]
        for cell in changed:
            if all(cell in other for other in real):
                self.name = cell.variable
                options = [ANYTHING if other is None else other[cell] for other in states]
                state[cell] = unify_cell(cell, options, self, flow.trace.builder.span)
                if cell.holds is not None:
                    flow.set_content(cell, state[cell], state)
            elif cell.holds is None:
                state[cell] = unassigned(cell, self.join.construct)
        return state

    def number(self, options: list[Dynamic]) -> Dynamic:
        real = [option for option in options if option is not ANYTHING]
        first = real[0]
        if same_scalar(real):
            value = first._value
            if isinstance(value, Global) or value.serial < self.join.serial:
                return first
        dtype, provisional = merged_type(options)
        for path, payload, option in zip(self.join.arrivals, self.payloads, options, strict=True):
            payload.append(hand_over(self.flow, path.node, option, dtype))
        self.results.append(Value(dtypes.lowered(dtype), self.name))
        return Scalar(self.results[-1], dtype, provisional)

    def lists(self, options: list[Dynamic]) -> Dynamic:
        real = [option for option in options if option is not ANYTHING]
        if all(option is real[0] for option in real):
            return real[0]
        rows = [
            ANYTHING if path.state is None else self.flow.content(option, path.state)
            for option, path in zip(options, self.join.arrivals, strict=True)
        ]
        return self.flow.stand_in(unify_rows(rows, self), options)
