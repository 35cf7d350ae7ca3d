"""`while` and `for`: unrolled loops, and run-time loops with the values they carry.

What a run-time loop carries, and in which types, is found by probing: the body is evaluated
and its IR thrown away, until the state at the top stops changing. Loops nested in a probe run
once each, so the cost grows with the square of the nesting depth and never doubles per level.
Where the variables that the body assigns all have types already, the first pass guesses that those
hold, and is kept if they do.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn

from cubelet.errors import CompileError
from cubelet.ir import ops
from cubelet.ir.nodes import Value, const, integer
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.evaluator import access, expressions, natives, statements
from cubelet.lang.evaluator.flow import (
    Cell,
    Join,
    Path,
    PathEnded,
    State,
    hand_over,
    merged_type,
    same_scalar,
    unassigned,
    unify_cell,
)
from cubelet.lang.evaluator.frames import Frame, bindings
from cubelet.lang.evaluator.graph import Exit, Node, Repeat
from cubelet.lang.trace import Dynamic, emit, intrinsic, tracing
from cubelet.lang.values.arithmetic import constant_integer
from cubelet.lang.values.casts import convert
from cubelet.lang.values.records import Records
from cubelet.lang.values.runtime import (
    Runtime,
    Scalar,
    Unusable,
    describe,
    is_number,
    kind_of,
)
from cubelet.lang.values.structs import ANYTHING, fields, is_static, rebuild, unify_rows
from cubelet.lang.values.tensors import TensorValue

_MAX_PROBES = 64


@dataclass(eq=False, repr=False)
class RuntimeRange(Runtime):
    described = "a range with run-time bounds"
    start: Dynamic
    stop: Dynamic
    step: Dynamic
    # Whether it gives its numbers last to first. Its step is then 1.
    mirrored: bool = False

    def _example(self) -> object:
        return iter(()) if self.mirrored else range(0)

    def __iter__(self) -> NoReturn:
        raise CompileError(
            "a range with run-time bounds cannot be unrolled",
            "loop over it with a 'for' statement, or make its bounds compile-time with cb.Comptime",
        )


@dataclass(frozen=True)
class _Unrolled:
    iterable: range | RuntimeRange

    def __iter__(self) -> Iterator[Dynamic]:
        return iter(self.iterable)


@intrinsic
def unroll(iterable: Dynamic) -> Dynamic:
    """Have a `for` over this iterable unrolled, so that its variable is a compile-time value."""
    return (
        _Unrolled(iterable)
        if tracing() and isinstance(iterable, range | RuntimeRange)
        else iterable
    )


def while_(frame: Frame, node: ast.While) -> None:
    def loop(breaks: Join) -> None:
        def finish() -> NoReturn:
            outer = frame.loops.pop()
            try:
                statements.execute(frame, node.orelse)
            finally:
                frame.loops.append(outer)
            frame.flow.leave(breaks)

        def body() -> None:
            holds = expressions.test(frame, node.test)
            statements.branch(frame, "'while'", holds, lambda: None, finish)
            statements.execute(frame, node.body)

        _Loop(frame, node, breaks, body).run()

    frame.flow.within("'while'", loop)


def for_(frame: Frame, node: ast.For) -> None:
    iterable = expressions.evaluate(frame, node.iter)
    frame.at(node.iter)

    def loop(breaks: Join) -> None:
        if isinstance(iterable, TensorValue) or (isinstance(iterable, Records) and iterable._rank):
            whole = RuntimeRange(0, iterable._length(), 1)
            _count(frame, node, breaks, whole, lambda i: access.get_item(frame, iterable, i))
        elif isinstance(iterable, RuntimeRange) or (isinstance(iterable, range) and iterable):
            _count(frame, node, breaks, iterable, lambda i: i)
        else:
            inner = iterable.iterable if isinstance(iterable, _Unrolled) else iterable
            for item in natives.iterations(frame, inner):
                frame.at(node.iter)
                frame.flow.within("'for'", functools.partial(_iteration, frame, node, breaks, item))
        statements.execute(frame, node.orelse)

    frame.flow.within("'for'", loop)


def _iteration(frame: Frame, node: ast.For, breaks: Join, item: Dynamic, continues: Join) -> None:
    statements.assign(frame, node.target, item)
    frame.loops.append((breaks, continues))
    try:
        statements.execute(frame, node.body)
    finally:
        frame.loops.pop()


def _counter_type(bounds: list[Dynamic]) -> DType:
    for bound in bounds:
        kind = kind_of(bound)
        if kind is float or (isinstance(kind, DType) and kind.is_float):
            raise CompileError(
                f"range() takes integers, not {describe(bound)}", "convert it with int(x)"
            )
    strong = [kind for kind in map(kind_of, bounds) if isinstance(kind, DType)]
    if strong:
        return dtypes.promote(strong, arithmetic=True)
    fits = all(not isinstance(bound, int) or dtypes.holds(dtypes.index, bound) for bound in bounds)
    return dtypes.index if fits else dtypes.i64


def _count(
    frame: Frame,
    node: ast.For,
    breaks: Join,
    span: range | RuntimeRange,
    item: Callable[[Scalar], Dynamic],
) -> None:
    numbers = [span.start, span.stop, span.step]
    dtype, trace = _counter_type(numbers), frame.evaluation.trace
    bounds = [convert(number, dtype) for number in numbers]
    if integer(bounds[2]) == 0:
        raise CompileError("the step of a range cannot be zero")
    if trace.checked:
        zero = emit(ops.EQ, bounds[2], const(bounds[2].type, 0))
        trace.fault(zero, lambda _: "the step of a range is zero")
        for number in () if dtype.is_signed else numbers:
            if isinstance(number, Scalar) and number.dtype is dtypes.index:
                trace.fault(
                    (number < 0)._value,
                    lambda n: f"a range that counts in {dtype} cannot take {n[0]}",
                    [number._value],
                )
    counter = Value(bounds[0].type, node.target.id if isinstance(node.target, ast.Name) else None)

    def body() -> None:
        value = Scalar(counter, dtype)
        if isinstance(span, RuntimeRange) and span.mirrored:
            value = Scalar(bounds[1], dtype) - 1 - (value - Scalar(bounds[0], dtype))
        statements.assign(frame, node.target, item(value))
        statements.execute(frame, node.body)

    _Loop(frame, node, breaks, body).run(counter, bounds, runs=isinstance(span, range))


def reversed_range(span: RuntimeRange) -> RuntimeRange:
    if constant_integer(span.step, "the step of a reversed range") != 1:
        raise CompileError("only a run-time range with a step of 1 can be reversed")
    if span.mirrored or _counter_type([span.start, span.stop]) is not dtypes.index:
        # One below the start may not fit the counter's type.
        return RuntimeRange(span.start, span.stop, 1, not span.mirrored)
    return RuntimeRange(span.stop - 1, span.start - 1, -1)


@functools.lru_cache(maxsize=1024)
def _last_reads(definition: ast.AST) -> dict[str, int]:
    """The last line on which each name is read."""
    lines: dict[str, int] = {}
    for node in ast.walk(definition):
        if isinstance(node, ast.Name):
            lines[node.id] = max(lines.get(node.id, 0), node.lineno)
    return lines


def _is_typed(value: Dynamic) -> bool:
    """Whether it is a run-time number of a settled type, or a tuple or struct of such."""
    if isinstance(value, Scalar):
        return not value._provisional
    parts = None if isinstance(value, list) else fields(value)
    varying = [part for part in parts or () if isinstance(part, list) or not is_static(part)]
    return bool(varying) and all(map(_is_typed, varying))


def _keeps_some(seeded: Dynamic, first: Dynamic, ends: Sequence[Dynamic]) -> bool:
    """Whether a value that was seeded for `first` has a number that no path changes."""
    if isinstance(seeded, Scalar):
        return all(
            end is seeded or (isinstance(first, Scalar) and same_scalar([first, end]))
            for end in ends
        )
    rows = [fields(value) or [] for value in (seeded, first, *ends)]
    if len(set(map(len, rows))) > 1:
        return True
    columns = zip(*rows, strict=True)
    return any(own is not old and _keeps_some(own, old, others) for own, old, *others in columns)


class _Loop:
    """Builds one run-time loop. `top` is the state at the top of its body."""

    def __init__(
        self, frame: Frame, node: ast.While | ast.For, breaks: Join, body: Callable[[], None]
    ) -> None:
        self.frame, self.node, self.breaks, self.body = frame, node, breaks, body
        self.flow, self.freeze = frame.flow, frame.flow.freeze
        self.span = frame.evaluation.trace.builder.span
        self.entry = Path(self.flow.node, self.flow.state)
        self.top: State = dict(self.flow.state)
        roots = [node.target if isinstance(node, ast.For) else node.test, *node.body]
        self.assigned = {
            name: cell for name in bindings(*roots).names if (cell := frame.find(name))
        }
        # The cells that the loop changes, and what stands for their numbers at the top.
        self.varying: set[Cell] = set()
        self.placeholders: dict[Value, Scalar] = {}
        # Lists that are a different list on each iteration, and so are followed by name only.
        self.stand_ins: dict[int, list[Dynamic]] = {}
        # While a path is absorbed: its state, and its number for each placeholder.
        self.other: State = {}
        self.found: dict[Value, Dynamic] = {}
        self.changed = False
        self.name: str | None = None

    def run(
        self, counter: Value | None = None, bounds: Sequence[Value] = (), runs: bool = False
    ) -> None:
        """`runs` says that the body is known to run at least once."""
        flow, nested, seeding = self.flow, self.flow.probing, self.flow.seeding
        seeded = self.seed() if seeding else set()
        marks = [len(join.arrivals) for join in flow.joins]
        careful = False
        final = guessed = seeding and not nested and flow.guesses > 0 and self.guess(seeded)
        first_error: CompileError | None = None
        for probe in range(_MAX_PROBES):
            flow.probing, before = not final, dict(self.top)
            try:
                start, continues = self.iterate()
            except CompileError as error:
                if first_error is not None:
                    raise first_error from first_error.__cause__
                if nested or probe or not seeding:
                    raise
                # The body may need at compile time a variable that only a dead branch assigns.
                error.span = error.span or flow.trace.builder.span
                flow.seeding, final, first_error = False, False, error
                self.unseed(seeded, [])
                self.forget(marks)
                continue
            flow.probing, self.changed = nested, False
            missed = guessed and not probe
            if not nested and self.unseed(seeded, continues.arrivals):
                # Its paths have what stood for those values, and so tell nothing.
                self.forget(marks)
                flow.guesses, final = flow.guesses - missed, False
                continue
            handed = [self.absorb(path) for path in (*continues.arrivals, self.entry)]
            if nested or (final and not self.changed):
                break
            self.forget(marks)
            flow.guesses -= missed
            careful |= final and not missed
            weak = [self.placeholders[v] for v in handed[-1] if self.placeholders[v]._provisional]
            final = not (self.changed and (careful or weak))
            for scalar in weak if final else ():
                scalar._provisional = False
        else:
            raise CompileError("the types of this loop's variables never settle", span=self.span)
        flow.seeding = seeding
        for path in self.breaks.arrivals if nested else ():
            # This loop is not run again, so its exits take the types that it has just found.
            for cell in self.varying:
                if path.state is not None and path.state.get(cell) is before.get(cell):
                    path.state[cell] = self.top[cell]
        self.build(start, continues, handed, counter, bounds, runs)

    def forget(self, marks: list[int]) -> None:
        """Drop the paths of a probe: `marks` counts the earlier arrivals at each open join."""
        del self.flow.joins[len(marks) :]
        for join, mark in zip(self.flow.joins, marks, strict=True):
            del join.arrivals[mark:]

    def seed(self) -> set[Cell]:
        """Make run-time values of the numbers that the body assigns by name."""
        for name, cell in self.assigned.items():
            if is_number(value := self.top.get(cell)):
                self.name, kind = name, kind_of(value)
                self.top[cell] = self.placeholder(
                    dtypes.promote([kind]), not isinstance(kind, DType)
                )
                self.varying.add(cell)
        return set(self.varying)

    def guess(self, seeded: set[Cell]) -> bool:
        """Seed tuples and structs too, if every variable then has a type that may well last."""
        live = {cell: self.top[cell] for cell in self.assigned.values() if cell in self.top}
        live = {cell: value for cell, value in live.items() if not isinstance(value, Unusable)}
        if not all(map(_is_typed, live.values())):
            return False
        for cell in [cell for cell in live if cell not in seeded]:
            self.name = cell.variable
            self.top[cell] = self.stand_for(live[cell])
            self.varying.add(cell)
            seeded.add(cell)
        return True

    def stand_for(self, value: Dynamic) -> Dynamic:
        if isinstance(value, Scalar):
            return self.placeholder(value.dtype, False)
        if is_static(value):
            return value
        return rebuild(value, [self.stand_for(part) for part in fields(value) or ()])

    def unseed(self, seeded: set[Cell], paths: Sequence[Path]) -> bool:
        """Give back any that turn out not to change, as when assigned in a dead branch."""
        assert self.entry.state is not None
        states = [path.state for path in paths if path.state is not None]
        found = False
        while seeded:
            cell = seeded.pop()
            own, first = self.top[cell], self.entry.state[cell]
            if _keeps_some(own, first, [state.get(cell) for state in states]):
                self.top[cell], found = first, True
                self.varying.remove(cell)
        return found

    def placeholder(self, dtype: DType, provisional: bool) -> Scalar:
        value = Value(dtypes.lowered(dtype), self.name)
        self.placeholders[value] = Scalar(value, dtype, provisional)
        return self.placeholders[value]

    def iterate(self) -> tuple[Node, Join]:
        flow, builder = self.flow, self.flow.trace.builder
        start = flow.nested(self.entry.node, loop=self)
        flow.go(start, dict(self.top))
        continues = Join(flow, "loop")
        flow.joins.append(continues)
        self.frame.loops.append((self.breaks, continues))
        try:
            flow.arrive(continues, self.body)
        finally:
            self.frame.loops.pop()
        flow.joins.pop()
        builder.span = self.span
        return start, continues

    def absorb(self, path: Path) -> dict[Value, Dynamic]:
        """Widen `top` to take a path's state too, and say what each placeholder is on that path."""
        self.found = {}
        if path.state is None:
            return self.found
        self.other, self.flow.state = path.state, self.top
        self.flow.go(path.node)
        for cell, old in list(self.top.items()):
            new = self.other.get(cell, old)
            if (new is old and cell not in self.varying) or id(cell.holds) in self.stand_ins:
                continue
            self.varying.add(cell)
            self.name = cell.variable
            merged = unify_cell(cell, [old, new], self, self.span)
            if cell.holds is None:
                self.changed |= merged is not old
                self.top[cell] = merged
            else:
                self.refill(cell.holds, merged)
        return self.found

    def refill(self, items: list[Dynamic], merged: Sequence[Dynamic]) -> None:
        old = self.flow.content(items, self.top)
        self.changed |= any(a is not b for a, b in zip(old, merged, strict=True))
        if (cell := self.flow.lists.get(id(items))) is None:
            items[:] = merged
        else:
            self.flow.set_content(cell, merged, self.top)

    def number(self, options: list[Dynamic]) -> Dynamic:
        old, new = options
        ours = isinstance(old, Scalar) and old._value in self.placeholders
        if not ours and same_scalar(options):
            return old
        dtype, provisional = merged_type(options)
        fits = ours and (old.dtype, old._provisional) == (dtype, provisional)
        scalar = (
            old if fits and old._value not in self.found else self.placeholder(dtype, provisional)
        )
        self.found[scalar._value] = new
        return scalar

    def lists(self, options: list[Dynamic]) -> Dynamic:
        old, new = options
        ours = id(old) in self.stand_ins
        if old is new and not ours:
            return old
        merged = unify_rows(
            [self.flow.content(old, self.top), self.flow.content(new, self.other)], self
        )
        if ours:
            self.refill(old, merged)
        items = self.flow.stand_in(old if ours else merged, options)
        self.stand_ins[id(items)] = items
        return items

    def build(
        self,
        start: Node,
        continues: Join,
        handed: list[dict[Value, Dynamic]],
        counter: Value | None,
        bounds: Sequence[Value],
        runs: bool,
    ) -> None:
        flow, entry, paths = self.flow, self.entry.node, [*continues.arrivals, self.entry]
        carried, state = list(handed[-1]), dict(self.top)
        for name, cell in self.assigned.items():
            if cell not in state or isinstance(state[cell], Unusable):
                late = self.left_behind(name, cell, paths, handed) if runs else None
                if late is not None:
                    carried.append(late._value)
                state[cell] = (
                    late
                    if late is not None
                    else state.get(cell) or unassigned(cell, self.breaks.construct)
                )
        values = [
            [
                hand_over(flow, path.node, found.get(v, ANYTHING), self.placeholders[v].dtype)
                for v in carried
            ]
            for path, found in zip(paths, handed, strict=True)
        ]
        for path, nexts in zip(continues.arrivals, values, strict=False):
            path.node.end = Exit(continues, nexts)
        if counter is None:
            entry.end = Repeat(continues, carried, values[-1], start, self.span)
            raise PathEnded
        escaped = flow.count_arrivals() != continues.outer_arrivals
        rest = flow.nested(entry) if escaped else Node(entry.control, entry.loop, entry.depth)
        entry.end = Repeat(
            continues, [counter, *carried], values[-1], start, self.span, bounds, carried, rest
        )
        flow.go(rest, state)

    def left_behind(
        self, name: str, cell: Cell, paths: list[Path], handed: list[dict[Value, Dynamic]]
    ) -> Scalar | None:
        """Carry a number that the body assigns first, if the code after the loop reads it."""
        definition = self.frame.definition
        if definition is None or _last_reads(definition)[name] <= (self.node.end_lineno or 0):
            return None
        numbers = [ANYTHING if path.state is None else path.state.get(cell) for path in paths[:-1]]
        real = [number for number in numbers if number is not ANYTHING]
        if not real or not all(map(is_number, real)):
            return None
        try:
            scalar = self.placeholder(*merged_type(numbers))
        except CompileError:
            return None
        for found, number in zip(handed, numbers, strict=False):
            found[scalar._value] = number
        return scalar
