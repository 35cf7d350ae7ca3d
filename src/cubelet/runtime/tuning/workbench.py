"""Runs candidates so that the user's data is as it was afterwards, and sees what they write.

Tensor arguments are replaced by copies. Any other tensor has to be used in place, and put back:
those that the function names are saved at the start, and the rest before a launch writes them.
So is a variable to which every run assigns.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from cubelet.devices import deferred
from cubelet.devices.device import Device
from cubelet.errors import Error
from cubelet.ir.nodes import Lanes
from cubelet.lang.trace import Dynamic
from cubelet.runtime import observers
from cubelet.runtime.execution import Execution
from cubelet.runtime.tuning.candidates import Candidate
from cubelet.runtime.tuning.copies import copy_all
from cubelet.runtime.tuning.reach import Reach
from cubelet.runtime.tuning.regions import Region, from_argument, leaves, map_leaves, region_of
from cubelet.runtime.tuning.variables import Variable

Saved = list[tuple[Region, Lanes]]


@dataclass(frozen=True)
class Call:
    """A call without a candidate. `named` has the same arguments, by their parameters' names."""

    function: Callable[..., object]
    arguments: tuple[Dynamic, ...]
    keywords: Mapping[str, Dynamic]
    named: Mapping[str, Dynamic]

    def tensors(self) -> list[tuple[str, Dynamic, Region]]:
        found = {}
        for name, value in self.named.items():
            for leaf in leaves(value):
                if id(leaf) not in found and (region := region_of(leaf, f"'{name}'")):
                    found[id(leaf)] = name, leaf, region
        return list(found.values())

    def reach(self, candidates: Sequence[Candidate]) -> Reach:
        """What its code and its arguments lead to, beside the tensor arguments themselves."""
        reach, given = Reach(hashes=False), {id(leaf) for _, leaf, _ in self.tensors()}
        reach.digest(self.function)
        for name, value in (pair for named in (self.named, *candidates) for pair in named.items()):
            reach.digest([leaf for leaf in leaves(value) if id(leaf) not in given], name)
        for name, tensor, _ in self.tensors():
            reach.gradient(tensor, name)
        return reach


def writable_tensors(reach: Reach) -> list[tuple[str, Region]]:
    """Each with the variable that leads to it."""
    found: dict[int, tuple[str, Region]] = {}
    for name, tensor in reach.tensors:
        # What no launch could take either.
        with contextlib.suppress(Error):
            if (region := region_of(tensor)) is not None and region.writable:
                found.setdefault(id(tensor), (name, region))
    return list(found.values())


@contextlib.contextmanager
def watching(watch: Callable[[Execution], None]) -> Iterator[None]:
    token = observers.watchers.set((*observers.watchers.get(), watch))
    observers.active.append(watch)
    try:
        yield
    finally:
        observers.active.remove(watch)
        observers.watchers.reset(token)


def regions_at(execution: Execution, places: Collection[int]) -> list[Region]:
    return [from_argument(execution.arguments.leaves[leaf]) for leaf in places]


def restore(saved: Saved) -> None:
    """Last to first, so that the earliest content wins where regions overlap."""
    for region, raw in reversed(saved):
        region.load(raw)


@dataclass(eq=False)
class Slot:
    """A tensor that outlives a trial. One found only by watching launches has no `name`."""

    name: str | None
    region: Region
    is_copy: bool
    start: Lanes
    # Whether any trial writes it, and whether any launch reads it.
    written: bool = False
    read: bool = False
    # What it held before a trial filled it in, as a cache is, once and for all.
    blank: Lanes | None = None

    def differs(self) -> bool:
        now, then = self.region.save(), self.start
        if np.array_equal(now, then):
            return False
        return self.region.elements(now).tobytes() != self.region.elements(then).tobytes()


@dataclass
class Run:
    """`others` has what each tensor but the copies held before a launch first wrote to it."""

    returned: Dynamic = None
    devices: list[Device] = field(default_factory=list)
    launches: int = 0
    written: set[Slot] = field(default_factory=set)
    others: Saved = field(default_factory=list)
    # Whether the host changed a tensor before the first launch.
    early: bool = False


class Workbench:
    def __init__(self, call: Call, candidates: Sequence[Candidate]) -> None:
        tensors = call.tensors()
        copies = copy_all([region for _, _, region in tensors])
        self._call = call
        self._twins = {id(leaf): copies[r].owner for _, leaf, r in tensors if r in copies}
        copied = [(name, copies[region]) for name, _, region in tensors if region in copies]
        self.slots = [Slot(name, region, True, region.save()) for name, region in copied]
        reach = call.reach(candidates)
        self.slots += [Slot(name, r, False, r.save()) for name, r in writable_tensors(reach)]
        for twin in self._twins.values():
            reach.gradient(twin, "")
        # Those that every run of some candidate assigns to, and the rest.
        self._state: list[Variable] = []
        self._variables = list(reach.variables.values())
        # What the launches so far could do with strange data.
        self.may_hang = self.unchecked = False

    @property
    def outputs(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.written]

    def reset(self) -> None:
        self._put_back(self.outputs)

    def close(self) -> None:
        """Put back what is the user's, whatever the last trial left."""
        self._put_back([s for s in self.slots if not s.is_copy and (s.written or s.differs())])

    def _put_back(self, slots: Sequence[Slot]) -> None:
        restore([(slot.region, slot.start) for slot in slots])
        for variable in self._state:
            variable.restore()

    def prepared(self, candidate: Candidate) -> Callable[[], object]:
        call = self._call
        arguments, keywords = map_leaves(
            (call.arguments, dict(call.keywords)), lambda leaf: self._twins.get(id(leaf), leaf)
        )
        once = functools.partial(call.function, *arguments, **keywords, **candidate)
        return functools.partial(deferred.completed, once)

    def observe(self, candidate: Candidate, run: Run) -> Run:
        """Fill in `run`, which is then of use even if the candidate fails."""
        try:
            with watching(lambda execution: self._note(execution, run)):
                run.returned = self.prepared(candidate)()
        finally:
            for device in run.devices:
                device.sync()
        return run

    def _note(self, execution: Execution, run: Run) -> None:
        special = execution.special
        if not run.launches:
            run.early = any(slot.differs() for slot in self.outputs)
        run.launches += 1
        run.devices += [execution.device] * (execution.device not in run.devices)
        self.may_hang |= special.may_hang
        self.unchecked |= not special.checked
        for region in regions_at(execution, special.read):
            for slot in self.slots:
                slot.read |= slot.region.overlaps(region)
        for region in regions_at(execution, special.written):
            hit = [slot for slot in self.slots if slot.region.overlaps(region)]
            run.written.update(hit)
            known = any(same_place(region, other) for other, _ in run.others)
            if not known and not any(slot.is_copy for slot in hit):
                run.others.append((region, region.save()))

    def survey(self, candidate: Candidate) -> Dynamic:
        """Learn what a candidate writes, and give what it returns.

        A tensor of the user's that one run writes and the next does not is being filled in once,
        or was made by that run. Putting back its old content would break what keeps it. The same
        goes for a variable.
        """
        first, second, interrupted = Run(), Run(), False
        try:
            return self.observe(candidate, first).returned
        except KeyboardInterrupt:
            interrupted = True
            restore(first.others)
            raise
        finally:
            once = {slot: slot.region.save() for slot in self._touched(first)}
            restore([(slot.region, slot.start) for slot in once])
            assigned = self._take_assignments()
            self.reset()
            if (once or first.others or assigned) and not interrupted:
                # The first run's tensors are still held, so no new one can have their address.
                try:
                    with contextlib.suppress(Exception):
                        self.observe(candidate, second)
                finally:
                    self._settle_variables(assigned)
                    self._settle(first, second, once)

    def _take_assignments(self) -> dict[Variable, object]:
        """The new value of each variable that has one, which gets its old one back."""
        assigned = {variable: variable.read() for variable in self._variables if variable.changed()}
        for variable in assigned:
            variable.restore()
        return assigned

    def _settle_variables(self, first: Mapping[Variable, object]) -> None:
        second = self._take_assignments()
        for variable, value in {**first, **second}.items():
            if variable in first and variable in second:
                self._variables.remove(variable)
                self._state.append(variable)
            else:
                variable.start = value
                variable.write(value)

    def _touched(self, run: Run) -> list[Slot]:
        """Marks the copies among those that a run wrote, and gives the others not yet marked."""
        found = [s for s in self.slots if not s.written and (s in run.written or s.differs())]
        for slot in found:
            slot.written = slot.is_copy
        return [slot for slot in found if not slot.is_copy]

    def _settle(self, first: Run, second: Run, once: Mapping[Slot, Lanes]) -> None:
        again = self._touched(second)
        for slot in [*once, *again]:
            if slot.blank is not None or (slot in once and slot in again):
                slot.written = True
                slot.start = slot.start if slot.blank is None else slot.blank
            elif not slot.written:
                slot.blank, slot.start = (
                    slot.start,
                    once[slot] if slot in once else slot.region.save(),
                )
                slot.region.load(slot.start)
        for region, raw in first.others:
            known = any(same_place(region, slot.region) for slot in self.slots)
            if not known and any(region.overlaps(other) for other, _ in second.others):
                self.slots.append(Slot(None, region, False, raw, written=True))
        self.reset()


def same_place(a: Region, b: Region) -> bool:
    here, there = ((r.space, r.address, r.shape, r.strides, r.dtype.itemsize) for r in (a, b))
    return here == there
