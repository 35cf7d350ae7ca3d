"""A tape's launches in order, with the memory that each takes and gives up.

A program suits every tape with the same entries. From its third run a step skips the library's
planning too, and makes the launches that it recorded with new addresses and numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple

from cubelet.array._buffers import Buffer
from cubelet.array._fusion.grouping import group
from cubelet.array._fusion.launches import Work, work_for
from cubelet.array._fusion.nodes import Entry, Input
from cubelet.array._fusion.shortcuts import shortened
from cubelet.devices.device import Device
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.ops._operands import operand
from cubelet.ops._tapes import Repeat, Tape
from cubelet.runtime import observers
from cubelet.runtime.supervision import can_repeat
from cubelet.runtime.tensors import address_of

# Gives a tensor with one axis of this many elements.
Allocate = Callable[[Device, DType, int], Dynamic]


class _Made(NamedTuple):
    """A value that a step makes: in new memory, or in that of a `donor` which it is done with."""

    slot: int
    donor: int | None
    device: Device
    dtype: DType
    size: int


def picker(slots: Sequence[int]) -> Callable[[list[Dynamic]], Sequence[Dynamic]]:
    """`itemgetter` gives one item bare, so one is taken as a slice."""
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))


class Step:
    """`overwrites` says that doing it twice could give another result."""

    def __init__(self, work: Work, made: list[_Made], frees: list[int]) -> None:
        self.work, self.made, self.frees = work, made, frees
        self.slots = (*work.reads, *work.makes)
        donated = any(each.donor is not None for each in made)
        self.overwrites = work.stores or donated
        self._idle = donated and work.copies
        self._runs = 0
        self._own = picker(self.slots)
        self._again: Repeat | None = None

    def prepare(self, values: list[Dynamic], addresses: list[int], allocate: Allocate) -> None:
        for slot, donor, device, dtype, size in self.made:
            if donor is None:
                values[slot] = x = allocate(device, dtype, size)
                addresses[slot] = x._address if type(x) is Buffer else address_of(x)
            else:
                values[slot], addresses[slot] = values[donor], addresses[donor]

    def launch(self, values: list[Dynamic], addresses: list[int], numbers: Sequence[float]) -> None:
        tensors = [*self._own(values)]
        if self._again is not None and (not observers.active or can_repeat()):
            self._again(tensors, [*self._own(addresses)], numbers)
        elif not self._idle:
            self._plan(tensors, numbers)

    def _plan(self, tensors: list[Dynamic], numbers: Sequence[float]) -> None:
        work = self.work
        operands = {k: operand(x, "an array") for k, x in zip(self.slots, tensors, strict=True)}
        typed = {k: dtype.dtype.type(numbers[k]) for k, dtype in work.numbers.items()}
        # A recording knows tensors by identity, so it could not tell two operands that are one.
        usual = can_repeat() and len(set(map(id, tensors[: len(work.reads)]))) == len(work.reads)
        self._runs += usual
        if self._runs != 2 or not usual:
            return work.launch(operands, typed)
        with (tape := Tape(tensors, typed)).running():
            work.launch(operands, typed)
        self._again = tape.finish(tensors[-1])


class Program:
    """`kept` says which values are wanted afterwards, and which inputs must stay as they are."""

    def __init__(self, entries: Sequence[Entry], kept: Sequence[bool]) -> None:
        nodes, entries = [entry[0] for entry in entries], shortened(entries)
        wanted = [keep and not isinstance(n, Input) for n, keep in zip(nodes, kept, strict=True)]
        works = [work_for(each, entries) for each in group(entries, wanted)]
        last = {slot: work for work in works for slot in (*work.reads, *work.makes)}
        self.results = [slot for slot, want in enumerate(wanted) if want]
        self.unread = [k for k, n in enumerate(nodes) if isinstance(n, Input) and k not in last]
        self.steps: list[Step] = []
        for work in works:
            frees = [k for k in (*work.reads, *work.makes) if last[k] is work and not wanted[k]]
            spare, made = {k for k in frees if not kept[k]}, []
            for slot in work.makes:
                node = nodes[slot]
                twins = (k for own, k in work.twins if own == slot and k in spare)
                alike = (
                    k for k in twins if (nodes[k].dtype, nodes[k].size) == (node.dtype, node.size)
                )
                made.append(_Made(slot, next(alike, None), node.device, node.dtype, node.size))
                spare.discard(made[-1].donor)
            self.steps.append(Step(work, made, frees))
