"""Which earlier accesses a unit is ordered after: by barriers, and by release and acquire.

Time is one counter for the whole launch. What a unit knows is a set of facts of the form "all that
this unit, or this cube, did before that time". Barriers keep theirs in arrays. Atomics are rarer
and reach across cubes, so theirs are in dictionaries, consulted only where barriers do not suffice.
"""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from cubelet.devices.check.units import Batch
from cubelet.ir.attributes import Atomic, AtomicKind, Order
from cubelet.ir.nodes import Lanes, Op

# A stamp is a time, and below it the number of the operation that acted then. 0 is never.
_SITE_BITS = 24
_END_OF_TIME = 1 << 62

# For each chain, how many of its releases have been acquired. Never changed once made.
_Known: TypeAlias = "dict[_Chain, int]"


class _Chain:
    """The releases on one element, in order. An acquire sees all of them so far."""

    __slots__ = ("facts", "inherited", "length")

    def __init__(self) -> None:
        self.length = 0
        # For a unit, or the complement of a cube's number: places in the chain, with times.
        self.facts: dict[int, list[tuple[int, int]]] = {}
        self.inherited: _Known = {}

    def covers(self, who: int, stamp: int, length: int) -> bool:
        facts = self.facts.get(who, [])
        seen = bisect.bisect_left(facts, (length, 0))
        return seen > 0 and stamp < facts[seen - 1][1]

    def add(self, who: int, time: int) -> None:
        if time and not self.covers(who, time - 1, self.length + 1):
            self.facts.setdefault(who, []).append((self.length, time))


def _joined(parts: Iterable[_Known]) -> _Known:
    distinct = [part for part in {id(part): part for part in parts}.values() if part]
    if len(distinct) == 1:
        return distinct[0]
    whole: _Known = {}
    for part in distinct:
        whole.update({chain: n for chain, n in part.items() if n > whole.get(chain, 0)})
    return whole


class Ordering:
    def __init__(self) -> None:
        self._time = 0
        self._sites: dict[Op, int] = {}
        self._chains: dict[Hashable, _Chain] = {}

    def begin(self, batch: Batch) -> None:
        self._batch, (cubes, planes, self._lanes) = batch, batch.shape
        self._cube_times = np.zeros(cubes, np.int64)
        self._plane_times = np.zeros(cubes * planes, np.int64)
        self._planes_met = False
        # For barriers that only part of a plane reached: when each lane last heard from each.
        self._lane_times: Lanes | None = None
        self._known: dict[int, _Known] = {}
        # For groups and signals: in each cube, when each plane last heard from each.
        self._heard: Lanes | None = None

    def _tick(self) -> int:
        self._time += 1 << _SITE_BITS
        return self._time

    def stamp(self, op: Op, lasting: bool = False) -> int:
        """No barrier orders a `lasting` access with what follows it."""
        time = _END_OF_TIME if lasting else self._tick()
        return time + self._sites.setdefault(op, len(self._sites))

    def operation(self, stamp: int) -> Op:
        return list(self._sites)[stamp % (1 << _SITE_BITS)]

    def sync_cubes(self, active: Lanes) -> None:
        self._cube_times[active.any(axis=(1, 2))] = self._tick()
        self._share(active, self._batch.width)

    def sync_planes(self, active: Lanes) -> None:
        now, lanes, self._planes_met = self._tick(), self._lanes, True
        rows = active.reshape(-1, lanes)
        whole = (rows == self._batch.exists.reshape(-1, lanes)).all(axis=1)
        self._plane_times[whole] = now
        partial = np.flatnonzero(rows.any(axis=1) & ~whole)
        if len(partial):
            if self._lane_times is None:
                self._lane_times = np.zeros((len(rows), lanes, lanes), np.int64)
            present, times = rows[partial][:, :, None], self._lane_times[partial]
            heard = np.where(rows[partial], now, (times * present).max(axis=1))
            self._lane_times[partial] = np.where(present, heard[:, None], times)
        self._share(active, lanes)

    def _hearing(self) -> Lanes:
        if self._heard is None:
            cubes, planes, _ = self._batch.shape
            self._heard = np.zeros((cubes, planes, planes), np.int64)
        return self._heard

    def release(self, cubes: Lanes, plane: int) -> Lanes:
        """What this plane of each cube has heard from every plane, itself included."""
        heard = self._hearing()
        heard[cubes, plane, plane] = self._tick()
        return np.asarray(heard[cubes, plane])

    def acquire(self, cubes: Lanes, planes: Lanes, news: Lanes) -> None:
        heard = self._hearing()
        heard[cubes, planes] = np.maximum(heard[cubes, planes], news)

    def sync_group(self, active: Lanes) -> None:
        heard, present = self._hearing(), active[:, :, 0]
        news = np.where(present, self._tick(), (heard * present[:, :, None]).max(axis=1))
        heard[present] = np.broadcast_to(news[:, None], heard.shape)[present]
        self._share(active, self._batch.width)

    def _share(self, active: Lanes, size: int) -> None:
        """Pool what was acquired among the active units of each run of `size`."""
        for group in {unit // size for unit in self._known}:
            row = active.reshape(-1, size)[group - self._batch.start // size]
            members = (np.flatnonzero(row) + group * size).tolist()
            known = _joined(self._known.get(unit, {}) for unit in members)
            self._known.update(dict.fromkeys(members if known else (), known))

    def concurrent(self, earlier: Lanes, stamps: Lanes, units: Lanes) -> Lanes:
        """Where no barrier orders the access by `earlier` at `stamps` before `units`, now."""
        apart: Lanes = (stamps != 0) & (earlier != units)
        if not apart.any():
            return apart
        width, lanes = self._batch.width, self._lanes
        own, other = units - self._batch.start, earlier - self._batch.start
        cube = own // width
        apart &= (other // width != cube) | (stamps >= self._cube_times[cube])
        if self._planes_met:
            plane = own // lanes
            times = self._plane_times[plane]
            if self._lane_times is not None:
                times = np.maximum(times, self._lane_times[plane, own % lanes, other % lanes])
            apart &= (other // lanes != plane) | (stamps >= times)
        if self._heard is not None:
            times = self._heard[cube, own % width // lanes, other % width // lanes]
            apart &= (other // width != cube) | (stamps >= times)
        return apart

    def acquired(self, earlier: int, stamp: int, unit: int) -> bool:
        """Whether atomics order that access before `unit`."""
        cube = ~(earlier // self._batch.width)
        return any(
            chain.covers(earlier, stamp, length) or chain.covers(cube, stamp, length)
            for chain, length in self._known.get(unit, {}).items()
        )

    def synchronises(self, atomic: Atomic) -> bool:
        cuts = atomic.kind is AtomicKind.STORE and bool(self._chains)
        return cuts or atomic.order is not Order.RELAXED

    def communicate(
        self, atomic: Atomic, places: Sequence[Hashable], units: Lanes, wrote: Lanes
    ) -> None:
        """Account for an atomic that `units` have just done in turn."""
        now, stores = self._tick(), atomic.kind is AtomicKind.STORE
        acquires = atomic.order in (Order.ACQUIRE, Order.ACQ_REL) and not stores
        releases = atomic.order in (Order.RELEASE, Order.ACQ_REL)
        for place, unit, changed in zip(places, units.tolist(), wrote.tolist(), strict=True):
            if stores:  # It hides the releases before it, which an update would carry on.
                self._chains.pop(place, None)
            chain = self._chains.get(place)
            if acquires and chain is not None:
                news = chain.inherited, {chain: chain.length}
                self._known[unit] = _joined([self._known.get(unit, {}), *news])
            if releases and changed:
                self._release(chain or self._chains.setdefault(place, _Chain()), unit, now)

    def _release(self, chain: _Chain, unit: int, now: int) -> None:
        batch = self._batch
        chain.add(unit, now)
        chain.add(~(unit // batch.width), int(self._cube_times[unit // batch.width - batch.first]))
        if self._planes_met:
            plane, lane = divmod(unit - batch.start, self._lanes)
            times = np.full(self._lanes, self._plane_times[plane])
            if self._lane_times is not None:
                times = np.maximum(times, self._lane_times[plane, lane])
            for other, time in enumerate(times.tolist(), unit - lane):
                chain.add(other, time)
        if self._heard is not None:
            cube, place = divmod(unit - batch.start, batch.width)
            times = np.repeat(self._heard[cube, place // self._lanes], self._lanes)
            for other, time in enumerate(times.tolist(), unit - place):
                chain.add(other, time)
        chain.inherited = _joined([chain.inherited, self._known.get(unit, {})])
        chain.length += 1
