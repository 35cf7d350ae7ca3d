"""Runs a stretch's program with little work for the host.

The first run compiles. The second cuts the steps into legs and records each. From then on a leg is
one allocation for all its own values, and one row of launches.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from cubelet.array._fusion.programs import Allocate, Program, Step
from cubelet.devices.device import Device
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.ops._results import empty_like
from cubelet.ops._tapes import Repeat, Tape
from cubelet.runtime import observers
from cubelet.runtime.rehearsals import rehearsing
from cubelet.runtime.tensors import address_of
from cubelet.targets.target import Staged
from cubelet.torch._homes import Home

# A leg takes its results' memory at its start and lets go of its inputs at its end. It stops before
# it would so hold this much.
_MOST_HELD_BYTES = 16 << 20
# Nor is it long, since a GPU that has nothing to do waits for all of a leg to be got ready.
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
        if self._again is None or observers.active:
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
        if self._tried or observers.active or not distinct:
            return _run(self._steps, values, addresses, self._numbers, home.allocate)
        self._tried, given = True, [values[k] for k in self._reads]

        def allocate(device: Device, dtype: DType, size: int) -> Dynamic:
            like = next((x for x in given if home.could_have_made(x, device)), None)
            if like is None:
                return home.allocate(device, dtype, size)
            return empty_like(like, (size,), dtype)

        with (tape := Tape(given)).running():
            _run(self._steps, values, addresses, self._numbers, allocate)
        self._again = tape.finish(tuple(values[k] for k in self._keeps))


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


class Journey:
    """A program whose numbers are always the same."""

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
        if any(isinstance(x.device._target, Staged) for step in steps for x in step.made):
            self._rehearse(values.copy(), addresses.copy(), home)
        legs = [_Leg(each, numbers) for each in self._cut(values)]
        _run(steps, values, addresses, numbers, home.allocate)
        self._legs = legs

    def _rehearse(self, values: list[Dynamic], addresses: list[int], home: Home) -> None:
        """The inputs must outlast it, so it makes up for them by keeping no result."""
        steps = self._program.steps
        last = {slot: step for step in steps for slot in step.slots}
        with rehearsing():
            for step in steps:
                _run([step], values, addresses, self._numbers, home.allocate)
                for slot in (k for k in step.slots if last[k] is step):
                    values[slot] = None

    def _cut(self, inputs: Sequence[Dynamic]) -> Iterator[list[Step]]:
        results, leg, held = set(self._program.results), list[Step](), 0
        for step in self._program.steps:
            made = sum(x.size * x.dtype.itemsize for x in step.made if x.slot in results)
            if leg and (held + made > _MOST_HELD_BYTES or len(leg) == _MOST_STEPS):
                yield leg
                leg, held = [], 0
            leg.append(step)
            freed = (inputs[slot] for slot in step.frees if inputs[slot] is not None)
            held += made + sum(x.nbytes for x in freed if not isinstance(x, torch.nn.Parameter))
        if leg:
            yield leg
