"""The state of a row of signals, in each cube of a batch."""

from __future__ import annotations

import collections
from dataclasses import dataclass

import numpy as np

from cubelet.devices.check.memory import Array
from cubelet.ir.nodes import Lanes, Op


@dataclass(frozen=True)
class Copy:
    """A copy that has begun. Its elements count as unwritten until a wait for its phase."""

    op: Op
    unit: int
    phase: int
    array: Array
    elements: Lanes


class Signals:
    def __init__(self, cubes: int, planes: int, count: int, needed: int) -> None:
        self._needed = needed
        self._arrivals = np.zeros((cubes, count), np.int64)
        # For each plane, the time before which its accesses are known: so far, and at the last end.
        self._known = np.zeros((cubes, count, planes), np.int64)
        self.published = np.zeros_like(self._known)
        self.copies: dict[tuple[int, int], list[Copy]] = collections.defaultdict(list)

    def ended(self, cubes: Lanes | int, index: Lanes | int) -> Lanes:
        """How many phases have."""
        return np.asarray(self._arrivals[cubes, index] // self._needed)

    def arrive(self, cubes: Lanes, index: Lanes, known: Lanes) -> None:
        """One plane from each of these cubes."""
        self._arrivals[cubes, index] += 1
        self._known[cubes, index] = np.maximum(self._known[cubes, index], known)
        last = self._arrivals[cubes, index] % self._needed == 0
        self.published[cubes[last], index[last]] = self._known[cubes[last], index[last]]

    def land(self, cube: int, index: int, phase: int) -> None:
        copies = self.copies.pop((cube, index), [])
        for copy in copies:
            if copy.phase > phase:
                self.copies[cube, index].append(copy)
            elif copy.array.written is not None:
                copy.array.written[copy.elements] = True
