"""Runs a stretch's program with little work for the host.

The first run compiles. The second cuts the steps into legs and records each. From then on a leg is
one allocation for all its own values, and one row of launches.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence

import torch

from cubelet.array._fusion.programs import Allocate, Program, Step
from cubelet.devices.device import Device
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.ops._arenas import Lease, arrange
from cubelet.ops._results import empty_like
from cubelet.ops._tapes import Repeat, Tape
from cubelet.runtime.rehearsals import rehearsing
from cubelet.runtime.supervision import can_repeat
from cubelet.runtime.tensors import address_of
from cubelet.torch._homes import Home

# Legs may add this share to the peak of memory, or this many bytes.
_SPARE_SHARE, _SPARE_BYTES = 12, 1 << 20
# A leg is short, since a GPU that has nothing to do waits for all of it to be got ready.
_MOST_STEPS = 32


class _Leg:
    def __init__(self, steps: Sequence[Step], numbers: Sequence[float]) -> None:
        self._steps, self._numbers = steps, numbers
        made = [each.slot for step in steps for each in step.made]
        self._frees = [slot for step in steps for slot in step.frees]
        self._reads = sorted({k for step in steps for k in step.work.reads}.difference(made))
        self._keeps = sorted(set(made).difference(self._frees))
        self._again: Repeat | None = None
        self._tried = False

    def run(self, values: list[Dynamic], addresses: list[int], home: Home) -> None:
        if self._again is None or not can_repeat():
            return self._run_slowly(values, addresses, home)
        reads = self._reads
        kept = self._again([values[k] for k in reads], [addresses[k] for k in reads], ())
        for slot, x in zip(self._keeps, kept, strict=True):
            values[slot], addresses[slot] = x, address_of(x)
        for slot in self._frees:
            values[slot] = None

    def _run_slowly(self, values: list[Dynamic], addresses: list[int], home: Home) -> None:
        # A recording knows tensors by identity, so it could not tell two that are one.
        distinct = len({id(values[k]) for k in self._reads}) == len(self._reads)
        if self._tried or not (distinct and can_repeat()):
            return _run(self._steps, values, addresses, self._numbers, home.allocate)
        given = [values[k] for k in self._reads]

        def allocate(device: Device, dtype: DType, size: int) -> Dynamic:
            like = next((x for x in given if home.could_have_made(x, device)), None)
            if like is None:
                return home.allocate(device, dtype, size)
            return empty_like(like, (size,), dtype)

        with (tape := Tape(given)).running():
            _run(self._steps, values, addresses, self._numbers, allocate)
        self._again = tape.finish(tuple(values[k] for k in self._keeps))
        self._tried = True


def _run(
    steps: Sequence[Step],
    values: list[Dynamic],
    addresses: list[int],
    numbers: Sequence[float],
    allocate: Allocate,
) -> None:
    for step in steps:
        step.prepare(values, addresses, allocate)
        step.launch(values, addresses, numbers)
        for slot in step.frees:
            values[slot] = None


class Runner:
    """Runs a program whose numbers are always the same."""

    def __init__(self, program: Program, numbers: Sequence[float]) -> None:
        self._program, self._numbers = program, numbers
        self._legs: list[_Leg] | None = None

    def run(self, values: list[Dynamic], addresses: list[int], home: Home) -> None:
        """`values` has each input's tensor in its slot, and ends with the results in theirs."""
        if self._legs is not None:
            for leg in self._legs:
                leg.run(values, addresses, home)
            return
        steps, numbers = self._program.steps, self._numbers
        if any(x.device._compiles_in_threads for step in steps for x in step.made):
            self._rehearse(values.copy(), addresses.copy(), home)
        legs = [_Leg(each, numbers) for each in _cut(steps, values)]
        _run(steps, values, addresses, numbers, home.allocate)
        self._legs = legs

    def _rehearse(self, values: list[Dynamic], addresses: list[int], home: Home) -> None:
        """No input can be freed yet, so results are dropped early to need no more memory."""
        steps = self._program.steps
        last = {slot: step for step in steps for slot in step.slots}
        with rehearsing():
            for step in steps:
                _run([step], values, addresses, self._numbers, home.allocate)
                for slot in (k for k in step.slots if last[k] is step):
                    values[slot] = None


def _leases(steps: Sequence[Step], inputs: Sequence[Dynamic]) -> list[Lease]:
    """When each piece of memory is in use. An input is from before the first step."""
    end = len(steps)
    held = {k: Lease(x.nbytes, -1, end) for k, x in enumerate(inputs) if x is not None}
    done = []
    for number, step in enumerate(steps):
        for x in step.made:
            new = Lease(x.size * x.dtype.itemsize, number, end)
            held[x.slot] = new if x.donor is None else held.pop(x.donor)
        freed = (k for k in step.frees if not isinstance(inputs[k], torch.nn.Parameter))
        done += [held.pop(k)._replace(last=number) for k in freed if k in held]
    return done + list(held.values())


def _cut(steps: Sequence[Step], inputs: Sequence[Dynamic]) -> Iterator[Sequence[Step]]:
    """A leg has all its memory from its start to its end, which must hardly raise the peak."""
    made: dict[int, list[Lease]] = collections.defaultdict(list)
    changes = [0] * (len(steps) + 3)
    for lease in _leases(steps, inputs):
        made[lease.first].append(lease)
        changes[lease.first + 1] += lease.nbytes
        changes[lease.last + 2] -= lease.nbytes
    during = list(itertools.accumulate(changes))[1:]
    limit = max(during) + max(max(during) // _SPARE_SHARE, _SPARE_BYTES)

    def needed(first: int, last: int) -> int:
        own = [lease for number in range(first, last + 1) for lease in made[number]]
        before = during[first] - sum(lease.nbytes for lease in made[first])
        kept = sum(lease.nbytes for lease in own if lease.last > last)
        return before + kept + arrange([lease for lease in own if lease.last <= last])[1]

    start = 0
    while start < len(steps):
        ends = reversed(range(start + 1, min(start + _MOST_STEPS, len(steps))))
        last = next((k for k in ends if needed(start, k) <= limit), start)
        yield steps[start : last + 1]
        start = last + 1
