"""Signals, each a count of the planes that have ever arrived, and roles as coroutines.

One thread runs a whole cube, so nothing here is atomic. A coroutine keeps every value in the frame,
and so its whole state is the number of the label at which it goes on.
"""

from __future__ import annotations

from collections.abc import Callable

from cubelet.ir.nodes import Op, Operation, Storage
from cubelet.ir.tiles import ARRIVE, IN_ROLE, RESET, WAIT, Group
from cubelet.targets.llvm.lanes import Lanes
from cubelet.targets.llvm.text import Operand, number

_COUNT, _FLAG = number(0, "i64"), number(0, "i1")


def _counter(lanes: Lanes, op: Op) -> Operand:
    return lanes.writer.offset("i64", lanes.held(op.operands[0]), lanes.held(op.operands[1]))


def has_ended(lanes: Lanes, wait: Op) -> Operand:
    writer, row = lanes.writer, wait.operands[0]
    resets = (op for op in lanes.function.body.walk() if op.kind is RESET and op.operands[0] is row)
    phase = lanes.held(wait.operands[2])
    phase = phase if phase.element == "i64" else writer.convert("sext", phase, _COUNT)
    phases = writer.binary("add", phase, phase.like(1))
    needed = writer.binary("mul", phases, phase.like(next(resets).detail(int)))
    return writer.compare("icmp sge", writer.load(_COUNT, _counter(lanes, wait)), needed)


def _reset(lanes: Lanes, op: Op) -> list[Operand]:
    (row,) = op.operands
    assert isinstance(row, Storage)
    arguments = [lanes.held(row), number(0, "i8"), number(row.nbytes, "i64"), _FLAG]
    lanes.writer.call("llvm.memset.p0.i64", None, arguments)
    return []


def _arrive(lanes: Lanes, op: Op) -> list[Operand]:
    writer, counter = lanes.writer, _counter(lanes, op)
    writer.store(writer.binary("add", writer.load(_COUNT, counter), _COUNT.like(1)), counter)
    return []


def _starved(lanes: Lanes, op: Op) -> list[Operand]:
    """Whatever else could run has run by now."""
    return [lanes.splat(lanes.writer.binary("xor", has_ended(lanes, op), _FLAG.like(1)))]


def _in_role(lanes: Lanes, op: Op) -> list[Operand]:
    group, plane = op.detail(Group), lanes.held(op.operands[0])
    place = lanes.writer.binary("sub", plane, plane.like(group.first))
    return [lanes.writer.compare("icmp ult", place, plane.like(group.planes))]


RULES: dict[Operation, Callable[[Lanes, Op], list[Operand]]] = {
    RESET: _reset,
    ARRIVE: _arrive,
    WAIT: _starved,
    IN_ROLE: _in_role,
}


class Coroutine:
    def __init__(self, lanes: Lanes, after: str) -> None:
        # 0 unless it has begun and not ended. `after` gives the next coroutine its turn.
        self.state, self.after = lanes.allocate(4, zeroed=True), after
        self.labels: list[str] = []


class Scheduler:
    """Gives each coroutine a turn in order. The code being emitted is part of `current`."""

    def __init__(self, lanes: Lanes) -> None:
        self.lanes, self.writer, self.all = lanes, lanes.writer, list[Coroutine]()
        self.progress, self.stuck = (lanes.allocate(1, zeroed=True) for _ in range(2))
        self.first = self.writer.label("turn")
        self.current = self._new()
        self.writer.store(_FLAG, self.stuck)

    def _new(self) -> Coroutine:
        self.all.append(Coroutine(self.lanes, self.writer.label("turn")))
        return self.all[-1]

    def _resume_at(self, coroutine: Coroutine) -> str:
        coroutine.labels.append(self.writer.label("resume"))
        self.writer.store(number(len(coroutine.labels)), coroutine.state)
        return coroutine.labels[-1]

    def wait_until(self, ready: Callable[[], Operand], *, may_starve: bool) -> None:
        """With `may_starve` it also goes on after a round in which no coroutine could."""
        writer, go_on = self.writer, self.writer.label("ready")
        writer.jump(again := self._resume_at(self.current))
        writer.start(again)
        test = ready()
        if may_starve:
            test = writer.binary("or", test, writer.load(_FLAG, self.stuck))
        writer.branch(test, go_on, self.current.after)
        writer.start(go_on)
        writer.store(_FLAG.like(1), self.progress)
        writer.store(_FLAG, self.stuck)

    def together(self, *bodies: Callable[[], object]) -> None:
        writer, parent = self.writer, self.current
        children = [self._new() for _ in bodies]
        starts, join = [self._resume_at(child) for child in children], writer.label("join")
        writer.jump(join)
        for self.current, start, body in zip(children, starts, bodies, strict=True):
            writer.start(start)
            body()
            writer.store(number(0), self.current.state)
            writer.store(_FLAG.like(1), self.progress)
            writer.jump(self.current.after)
        self.current = parent
        writer.start(join)
        writer.store(_FLAG.like(1), self.progress)

        def all_ended() -> Operand:
            a, b = (writer.load(number(0), child.state) for child in children)
            return writer.compare("icmp eq", writer.binary("or", a, b), number(0))

        self.wait_until(all_ended, may_starve=False)

    def finish(self) -> None:
        writer, done, label = self.writer, self.writer.label("finished"), self.first
        writer.jump(done)
        for coroutine in self.all:
            writer.start(label)
            cases = " ".join(f"i32 {k}, label %{to}" for k, to in enumerate(coroutine.labels, 1))
            state, label = writer.load(number(0), coroutine.state), coroutine.after
            writer.do(f"switch {state}, label %{label} [{cases}]")
        writer.start(label)
        writer.store(
            writer.binary("xor", writer.load(_FLAG, self.progress), _FLAG.like(1)), self.stuck
        )
        writer.store(_FLAG, self.progress)
        writer.jump(self.first)
        writer.start(done)
