"""Barrier objects, at which some planes arrive and others wait.

A device without signals has no roles either. All its planes then wait at the same place, after
every arrival that could end the wait, so a cube barrier does the same.
"""

from __future__ import annotations

from dataclasses import dataclass

from cubelet.errors import CompileError
from cubelet.ir import types
from cubelet.ir.nodes import FALSE, Storage, Value
from cubelet.ir.tiles import ARRIVE, RESET, WAIT
from cubelet.ir.types import Space
from cubelet.lang.trace import Dynamic, current, intrinsic
from cubelet.lang.values.arithmetic import constant_integer
from cubelet.std.matrices.groups import barrier, holders, meet, own_group
from cubelet.std.matrices.indices import Index, sharing
from cubelet.std.matrices.tiles import Shared, checked_index

_NAME = "a row of barriers"


@dataclass(frozen=True)
class Barriers:
    """Each goes through phases, from 0. A phase ends when enough planes have arrived."""

    _memory: Shared

    @intrinsic
    def __len__(self) -> int:
        return self._memory.storage.count

    @intrinsic
    def arrive(self, index: Dynamic) -> None:
        """Count this plane in. Its earlier writes become visible to whoever waits for the phase."""
        with sharing():
            at = checked_index(_NAME, index, len(self))
            meet(None, "arriving at a barrier", [at])
            self._arrive(at, wrote=True)

    @intrinsic
    def wait(self, index: Dynamic, phase: Dynamic) -> None:
        """Wait for a phase to end. The next one must not end first. Phase -1 has always ended."""
        with sharing():
            at, number = checked_index(_NAME, index, len(self)), Index.of(phase, "a phase")
            meet(own_group(), "waiting at a barrier", [at, number])
            self._wait(at, number)

    def _place(self, at: Index) -> list[Value]:
        return [self._memory.storage, at.value]

    def _arrive(self, at: Index, wrote: bool) -> None:
        if current().hardware.signals:
            current().builder.emit(ARRIVE, self._place(at), (), wrote)

    def _wait(self, at: Index, phase: Index) -> None:
        trace = current()
        if not trace.hardware.signals:
            return barrier(own_group())
        (endless,) = trace.builder.emit(WAIT, [*self._place(at), phase.value], [types.BOOL])
        trace.fault(
            endless if trace.hardware.sees_deadlocks else FALSE,
            lambda n: f"the wait for phase {n[1]} of barrier {n[0]} never ends",
            [at.value, phase.value],
            "every step of a pipeline is filled before its wait, and released before its slot is "
            "filled again",
        )


def new_barriers(count: int, *planes: int) -> list[Barriers]:
    """A row of `count` for each number of planes."""
    trace, cube = current(), holders("cube", "making barriers")
    for number in planes:
        if not 0 < number <= trace.grid.planes:
            raise CompileError(f"a barrier cannot wait for {number} of {trace.grid.planes} planes")
    if not 0 < count <= 1 << 10:
        raise CompileError(f"there cannot be {count} barriers")
    rows = [Storage(types.U64, Space.SHARED, count) for _ in planes]
    meet(cube, "making barriers")
    if trace.hardware.signals:
        barrier(cube)
        for row, number in zip(rows, planes, strict=True):
            trace.builder.emit(RESET, [row], (), number)
        barrier(cube)
    return [Barriers(Shared(row)) for row in rows]


def plane_count(planes: Dynamic) -> int:
    """By default, all the cube's."""
    holders("cube", "making barriers")
    return (
        current().grid.planes if planes is None else constant_integer(planes, "a number of planes")
    )


@intrinsic
def barriers(count: Dynamic, planes: Dynamic = None) -> Barriers:
    """A row of barriers, whose phases each end when `planes` have arrived: by default, all."""
    return new_barriers(constant_integer(count, "the number of barriers"), plane_count(planes))[0]
