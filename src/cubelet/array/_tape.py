"""Puts array operations off, and launches them once anything could tell.

Each thread lists its operations on a tape. A tape runs whole: when a value on it is read, when
memory that it reads may be written, when it has grown long, or when a device is waited for.
It runs in the context in which it began, so that its launches go to that stream or graph.

Python raises Ctrl-C only at a call or a loop. So neither comes between the changes to a tape's
`entries` and its `cells`, which must stay in step.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
import weakref
from collections.abc import Iterator, Sequence

from cubelet import host
from cubelet.array._buffers import Buffer, holding, vector
from cubelet.array._fusion.nodes import Call, Entry, Input, Map, Node, shared
from cubelet.array._fusion.programs import Program, Step
from cubelet.devices import deferred
from cubelet.errors import CompileError, DeviceError, Error, KernelFault, LaunchError
from cubelet.lang.trace import Dynamic
from cubelet.ops._planning import VECTOR_BYTES
from cubelet.runtime import dynamo, observers

# A tape this long ends before its first operation comes again, which is most often where a loop
# does, so that the next tape is the same. At twice the length it ends anyway.
_LONG = 128
# It also ends if it alone keeps this many inputs, of this many bytes together.
_ORPHANS, _ORPHAN_BYTES = 4, 32 << 20
# Host memory that another library can write is copied up to this size, and else read at once.
_SNAPSHOT_BYTES = 256 << 10
_MOST_PROGRAMS = 1024

_lock = host.fork_lock()
_recording = observers.recording.get
_programs: dict[tuple[tuple[Entry, ...], tuple[bool, ...]], Program] = {}
# The tapes that have entries and have not run to their end, oldest first.
_waiting: dict[Tape, None] = {}
_CLOSED = object()


class Cell:
    """What an array and its views share: a `buffer`, or else a `slot` on a `tape`.

    With neither, its value could not be computed, and `error` says why.
    """

    __slots__ = ("__weakref__", "buffer", "error", "slot", "tape")

    slot: int
    error: Error

    def __init__(self, buffer: Buffer | None = None) -> None:
        self.buffer = buffer
        self.tape: Tape | None = None

    def read(self) -> Buffer:
        """Its memory, which the caller must not write."""
        while (buffer := self.buffer) is None:
            with _lock:
                if (tape := self.tape) is not None:
                    tape.run()
                    if self.tape is tape:
                        raise LaunchError("an array cannot be read while it is being computed")
                elif self.buffer is None:
                    raise type(self.error)(self.error.message, self.error.hint, self.error.span)
        return buffer

    def claim(self) -> Buffer:
        """Its memory, which no operation is still to read."""
        buffer = self.buffer or self.read()
        if _waiting:
            _finish_readers(buffer, None)
        return buffer


# For an entry that has no value.
_NO_CELL = weakref.ref(Cell())


class Tape:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.numbers: list[float] = []
        # For each entry: its cell, and an input's buffer.
        self.cells: list[weakref.ref[Cell]] = []
        self.inputs: dict[Buffer, int] = {}
        self.graph: object = _recording()
        self.limit: float = _LONG
        self._context = contextvars.copy_context()
        self._snapshots: dict[Buffer, tuple[bytes, int]] = {}
        self._held = 0
        self._execution: _Execution | None = None
        self._running = False
        # Whether it must run as soon as the operation being added is on it.
        self.urgent = False

    def admit(self, cell: Cell) -> int:
        """The slot of a cell that is not pending on this tape."""
        buffer = cell.buffer or cell.read()
        if buffer.watched is not None and self.graph is None and buffer.is_shared:
            if buffer.device._memory is None and buffer.nbytes <= _SNAPSHOT_BYTES:
                return self._snapshot(buffer)
            self.urgent = True
        slot = self.inputs.get(buffer)
        return self.add_input(buffer, cell) if slot is None else slot

    def add_input(self, buffer: Buffer, cell: Cell) -> int:
        if (node := buffer.node) is None:
            form = buffer.device, buffer.dtype, buffer.shape, (), buffer._address % VECTOR_BYTES
            node = buffer.node = shared(Input, *form)
        link = weakref.ref(cell)
        slot = self.inputs[buffer] = len(self.entries)
        self.entries += ((node,),)
        self.cells.append(link)
        self._held += node.nbytes
        if self._held > _ORPHAN_BYTES and len(self.inputs) > _ORPHANS:
            sizes = [x.nbytes for x, k in self.inputs.items() if self._is_orphan(x, k)]
            self.urgent |= len(sizes) >= _ORPHANS and sum(sizes) > _ORPHAN_BYTES
        return slot

    def _snapshot(self, buffer: Buffer) -> int:
        data, known = buffer.contents(), self._snapshots.get(buffer)
        if known is None or known[0] != data:
            copy = holding(data, buffer.device, buffer.dtype)
            known = self._snapshots[buffer] = data, self.add_input(copy, Cell(copy))
        return known[1]

    def _is_orphan(self, buffer: Buffer, slot: int) -> bool:
        return (cell := self.cells[slot]()) is None or cell.buffer is not buffer

    def may_read(self, buffer: Buffer) -> bool:
        return buffer in self.inputs or self._execution is not None

    def run(self) -> None:
        """If an exception stops it, the next call goes on from there."""
        with _lock:
            if self._running or self not in _waiting:
                return
            self._running = True
            try:
                self._context.run(dynamo.untraced, self._run)
            finally:
                self._running = False

    def _run(self) -> None:
        if self._execution is None:
            self._execution = self._begin()
            # From here only the execution keeps an input, and it drops each after its last use.
            self.inputs, self._snapshots = {}, {}
        execution = self._execution
        execution.resume()
        for slot in execution.program.results:
            cell = self.cells[slot]()
            if cell is not None and cell.tape is self and cell.slot == slot:
                if (buffer := execution.values[slot]) is None:
                    cell.error = execution.errors[slot]
                elif execution.recorded:
                    buffer.pinned = True
                cell.buffer, cell.tape = buffer, None
        del _waiting[self]
        self._execution = None
        if execution.unstored is not None:
            raise execution.unstored

    def _begin(self) -> _Execution:
        self.graph, recorded = _CLOSED, _recording() is not None
        kept = [
            (cell := link()) is not None and cell.tape is self and cell.slot == slot
            for slot, link in enumerate(self.cells)
        ]
        values: list[Dynamic] = [None] * len(kept)
        addresses = [0] * len(kept)
        for buffer, slot in self.inputs.items():
            values[slot], addresses[slot] = buffer, buffer._address
            buffer.pinned |= recorded
            kept[slot] = not (self._is_orphan(buffer, slot) and self._is_last_to_read(buffer))
        key = tuple(self.entries), tuple(kept)
        if (program := _programs.get(key)) is None:
            if len(_programs) >= _MOST_PROGRAMS:
                del _programs[next(iter(_programs))]
            program = _programs[key] = Program(*key)
        for slot in program.unread:
            values[slot] = None
        return _Execution(program, values, addresses, self.numbers, recorded)

    def _is_last_to_read(self, buffer: Buffer) -> bool:
        others = (tape for tape in _waiting if tape is not self)
        return buffer.is_private and not any(tape.may_read(buffer) for tape in others)


class _Execution:
    """A step that fails spoils only its own values and those made from them."""

    def __init__(
        self,
        program: Program,
        values: list[Dynamic],
        addresses: list[int],
        numbers: list[float],
        recorded: bool,
    ) -> None:
        self.program, self.values, self.addresses = program, values, addresses
        self.numbers, self.recorded = numbers, recorded
        self.errors: dict[int, Error] = {}
        self.unstored: Error | None = None
        self._done = 0

    def resume(self) -> None:
        values, errors = self.values, self.errors
        for step in self.program.steps[self._done :]:
            try:
                if errors and (spoilt := errors.keys() & step.work.reads):
                    self._fail(step, errors[min(spoilt)])
                else:
                    step.prepare(values, self.addresses, vector)
                    step.launch(values, self.addresses, self.numbers)
                self._done += 1
            except (CompileError, DeviceError, LaunchError) as error:
                self._fail(step, error)
                self._done += 1
            except BaseException as error:
                # A fault is an earlier launch's, and stops the one that finds it from running.
                faulted = isinstance(error, KernelFault)
                recurs = isinstance(error, Exception) and not faulted
                if recurs or (step.overwrites and not (faulted and step.work.single)):
                    cause = f"computing this array was cut short by {type(error).__name__}"
                    self._fail(step, DeviceError(cause, "compute it again"))
                    self._done, self.unstored = self._done + 1, None
                raise
            for slot in step.frees:
                values[slot] = None

    def _fail(self, step: Step, error: Error) -> None:
        error.__traceback__ = None
        self.unstored = error if step.work.stores else self.unstored
        for slot in step.work.makes:
            self.values[slot], self.errors[slot] = None, error


class _Current(threading.local):
    def __init__(self) -> None:
        self.tape = Tape()
        self.tape.graph = _CLOSED


_current = _Current()


def record(node: Node, operands: Sequence[Dynamic], cell: Cell | None = None) -> Cell:
    """Add an operation on cells and numbers. Its value goes to `cell`, or else to a new one."""
    with _lock:
        tape = _current.tape
        entries = tape.entries
        if tape.graph is not _recording() or len(entries) >= tape.limit:
            entries = (tape := _next_tape(node)).entries
        entry: list[Dynamic] = [node]
        for x in operands:
            if type(x) is not Cell:
                entry.append(~len(tape.numbers))
                tape.numbers.append(x)
            else:
                entry.append(x.slot if x.tape is tape else tape.admit(x))
        if tape.graph is _CLOSED:
            # Computing an operand from another tape waited for a device, which ran this one too.
            return record(node, operands, cell)
        if cell is None:
            cell = Cell()
        link, whole = weakref.ref(cell), tuple(entry)
        cell.slot, cell.tape, cell.buffer = len(entries), tape, None
        entries += (whole,)
        tape.cells.append(link)
        if tape.urgent:
            tape.run()
    return cell


def _next_tape(node: Node | None) -> Tape:
    tape = _current.tape
    if tape.graph is _recording() and len(tape.entries) < 2 * tape.limit:
        first = next((entry[0] for entry in tape.entries if type(entry[0]) is not Input), None)
        if len(tape.entries) < tape.limit or node is not first:
            return tape
    if tape in _waiting:
        tape.run()
    tape = _current.tape = Tape()
    _waiting[tape] = None
    return tape


def store(node: Map, value: Cell | float, target: Cell) -> None:
    """Write to part of a cell, now."""
    with _lock:
        tape = _next_tape(None)
        if target.tape is not tape:
            _finish_readers(target.read(), tape)
        operands = [~len(tape.numbers)]
        if isinstance(value, Cell):
            operands = [value.slot if value.tape is tape else tape.admit(value)]
        else:
            tape.numbers.append(value)
        if tape.graph is _CLOSED:
            return store(node, value, target)
        if (buffer := target.buffer) is None:
            operands.append(target.slot)
        else:
            operands.append(
                tape.inputs[buffer] if buffer in tape.inputs else tape.add_input(buffer, target)
            )
        tape.entries += ((node, *operands),)
        tape.cells.append(_NO_CELL)
        tape.run()


def call(node: Call, operands: Sequence[Cell], results: Sequence[Node]) -> list[Cell]:
    """The entries of a call and of its results must be neighbours."""
    with _lock:
        tape = _current.tape
        if tape.graph is not _recording() or len(tape.entries) >= tape.limit:
            tape = _next_tape(node)
        slots = [x.slot if x.tape is tape else tape.admit(x) for x in operands]
        if tape.graph is _CLOSED:
            return call(node, operands, results)
        cells, first = list[Cell](), len(tape.entries)
        entries: list[Entry] = [(node, *slots)]
        links = [_NO_CELL]
        for result in results:
            cells.append(cell := Cell())
            cell.slot, cell.tape = first + len(entries), tape
            links.append(weakref.ref(cell))
            entries.append((result, first))
        tape.entries += entries
        tape.cells += links
        if tape.urgent:
            tape.run()
    return cells


def history(
    cell: Cell, operands: Sequence[Cell]
) -> tuple[list[Entry], list[float], list[int | None]] | None:
    """For a pending value: the entries up to its own, their numbers, and the operands' slots."""
    with _lock:
        if (tape := cell.tape) is None:
            return None
        inputs: dict[Dynamic, int] = tape.inputs
        slots = [x.slot if x.tape is tape else inputs.get(x.buffer) for x in operands]
        return tape.entries[: cell.slot + 1], tape.numbers, slots


def can_move(cell: Cell) -> bool:
    """Whether a new value for the whole of it may go to other memory, and so be put off."""
    if (buffer := cell.buffer) is None:
        return cell.tape is None or cell.tape.graph is _recording()
    return buffer.is_private and _recording() is None


def move(value: Cell, target: Cell) -> None:
    """Give the target a value of its own form, which nothing else has."""
    with _lock:
        if (tape := value.tape) is not None:
            tape.cells[value.slot], target.slot = weakref.ref(target), value.slot
        elif value.buffer is None:
            target.error = value.error
        target.tape, target.buffer = tape, value.buffer


def _finish_readers(buffer: Buffer, but: Tape | None) -> None:
    with _lock:
        for tape in [tape for tape in _waiting if tape is not but and tape.may_read(buffer)]:
            tape.run()


def _finish_all() -> None:
    if _waiting:
        with _lock:
            for tape in list(_waiting):
                tape.run()


deferred.finishers.append(_finish_all)


class Untraceable(Exception):
    """An operation needs values, which a trace does not have."""


class Trace(Tape):
    """A tape that never runs. Its entries become a program for tensors that are given later."""

    def __init__(self) -> None:
        super().__init__()
        self.limit = float("inf")

    def placeholder(self, node: Input) -> Cell:
        cell = Cell()
        cell.slot, cell.tape = len(self.entries), self
        self.entries.append((node,))
        self.cells.append(weakref.ref(cell))
        return cell

    def run(self) -> None:
        raise Untraceable

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        before, _current.tape = _current.tape, self
        try:
            yield
        finally:
            _current.tape = before
