"""The sliding window's kernels. Each result combines the taps of a box, with one side an axis.

Tensors come with their axes in memory order. A box can be cut into parts along one axis, each of
which leaves its state in `partials` for `join`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.casts import cast
from cubelet.lang.values.positions import (
    CUBE_POS,
    PLANE_COUNT,
    PLANE_DIM,
    PLANE_POS,
    UNIT_POS_PLANE,
    coords,
)
from cubelet.ops._axes import unravel
from cubelet.ops._sampling.reducers import Reducer, State
from cubelet.ops._sampling.taps import Between, Sliding, Taps
from cubelet.ops._teams import across_plane
from cubelet.std.division import FastDivmod

Position = tuple[Dynamic, ...]


@dataclass(frozen=True)
class Walk:
    """An axis whose taps are None passes through: it is read at the result's own coordinate."""

    taps: tuple[Taps | None, ...]
    # In place of the last axis's taps, if a unit makes a run of results: those of each.
    phases: tuple[Sliding, ...]
    windows: tuple[Sliding | Between | None, ...]
    # What a step along each axis adds to an element's index.
    places: tuple[int | None, ...]
    part_size: int
    # No number in a tap's arithmetic is larger. As an argument, it makes `cb.index` wide enough.
    reach: int
    split_axis: Comptime[int | None]
    # The axis whose taps the lanes of a plane share.
    shared_axis: Comptime[int | None]
    # A tap outside an axis is read from its start and dropped, which needs no branch. Along the
    # lanes of a SIMD register that would be a gather, so this axis has a branch.
    masked_axis: Comptime[int | None]
    backward: Comptime[bool]

    @func
    def index(self, at: Position) -> Dynamic:
        pairs = zip(at, self.places, strict=True)
        return int(sum(k * place for k, place in pairs if place is not None))

    @func
    def counted(self, at: Position) -> Dynamic:
        pairs = zip(at, self.windows, strict=True)
        return math.prod(float(window.counted(k)) for k, window in pairs if window is not None)


@dataclass(frozen=True)
class _Box:
    """One result's taps. `origin` is its position `at`, but in a run it counts runs."""

    walk: Walk
    reducer: Reducer
    sources: tuple[Tensor, ...]
    at: Position
    origin: Position
    part: Dynamic

    @func
    def reduce(self, state: State, position: Position = (), exists: Dynamic = True) -> State:
        """Combine into `state` the taps whose first coordinates are `position`."""
        walk, axis = self.walk, len(position)
        if axis == len(self.at):
            element, window = (self.at, position) if walk.backward else (position, self.at)
            values = tuple(x[position] for x in self.sources)
            item = self.reducer.item(values, walk.index(element), walk.counted(window))
            return self.reducer.combine(state, item) if exists else state
        taps = walk.taps[axis]
        if taps is None:
            return self.reduce(state, (*position, self.at[axis]), exists)
        start, stop = taps.span(self.origin[axis])
        if taps.unrolled is not None:
            for k in unroll(range(taps.unrolled)):
                where, inside = taps.tap(self.origin[axis], start + k)
                if axis != walk.masked_axis:
                    state = self.reduce(state, (*position, where if inside else 0), exists & inside)
                elif inside:
                    state = self.reduce(state, (*position, where), exists)
            return state
        if axis == walk.split_axis:
            start += self.part * walk.part_size
            stop = min(stop, start + walk.part_size)
        lane, step = (UNIT_POS_PLANE, PLANE_DIM) if axis == walk.shared_axis else (0, 1)
        for t in range(start + lane, stop, step):
            where, inside = taps.tap(self.origin[axis], t)
            if inside:
                state = self.reduce(state, (*position, where), exists)
        return state


@func
def _store(
    walk: Walk, reducer: Reducer, targets: tuple[Tensor, ...], at: Position, state: State
) -> None:
    results = reducer.results(state, None if walk.backward else walk.counted(at))
    for target, value in zip(targets, results, strict=True):
        target[at] = cast(value, target.dtype)


@func
def _store_part(partials: tuple[Tensor, ...], at: Position, part: Dynamic, state: State) -> None:
    for partial, value in zip(partials, state, strict=True):
        partial[(*at, part)] = value


def by_units(
    walk: Walk, reducer: Reducer, targets: tuple[Tensor, ...], sources: tuple[Tensor, ...]
) -> None:
    """A unit for each result, or for each part of one."""
    part, at = (None, coords()) if walk.split_axis is None else (coords()[0], coords()[1:])
    state = _Box(walk, reducer, sources, at, at, part).reduce(reducer.start())
    if part is None:
        _store(walk, reducer, targets, at, state)
    else:
        _store_part(targets, at, part, state)


def by_runs(
    walk: Walk, reducer: Reducer, targets: tuple[Tensor, ...], sources: tuple[Tensor, ...]
) -> None:
    """A unit for each run of results along the last axis, which has one of each phase."""
    origin, run = coords(), len(walk.phases)
    spots = [(*origin[:-1], origin[-1] * run + k) for k in range(run)]
    walks = [replace(walk, taps=(*walk.taps[:-1], phase)) for phase in walk.phases]
    states = [
        _Box(walks[k], reducer, sources, spots[k], origin, None).reduce(reducer.start())
        for k in range(run)
    ]
    # Stores under one condition merge into a wide one.
    if spots[-1][-1] < targets[0].shape[-1]:
        for k in unroll(range(run)):
            _store(walk, reducer, targets, spots[k], states[k])
    else:
        for k in unroll(range(run - 1)):
            if spots[k][-1] < targets[0].shape[-1]:
                _store(walk, reducer, targets, spots[k], states[k])


def by_planes(
    walk: Walk,
    reducer: Reducer,
    targets: tuple[Tensor, ...],
    sources: tuple[Tensor, ...],
    sizes: tuple[FastDivmod | None, ...],
) -> None:
    """A plane for each result, or for each part of one. `sizes` are those of the targets."""
    if (task := CUBE_POS * PLANE_COUNT + PLANE_POS) < targets[0].size:
        spot = unravel(task, sizes)
        at, part = (spot, None) if walk.split_axis is None else (spot[:-1], spot[-1])
        state = _Box(walk, reducer, sources, at, at, part).reduce(reducer.start())
        state = across_plane(state, reducer.combine)
        if UNIT_POS_PLANE == 0:
            if part is None:
                _store(walk, reducer, targets, at, state)
            else:
                _store_part(targets, at, part, state)


def join(
    walk: Walk,
    reducer: Reducer,
    targets: tuple[Tensor, ...],
    partials: tuple[Tensor, ...],
    sizes: tuple[FastDivmod | None, ...],
) -> None:
    """A plane combines the parts of each result."""
    if (task := CUBE_POS * PLANE_COUNT + PLANE_POS) < targets[0].size:
        at, state = unravel(task, sizes), reducer.start()
        for part in range(UNIT_POS_PLANE, partials[0].shape[-1], PLANE_DIM):
            pairs = zip(partials, state, strict=True)
            state = reducer.combine(state, tuple(cast(x[(*at, part)], v.dtype) for x, v in pairs))
        state = across_plane(state, reducer.combine)
        if UNIT_POS_PLANE == 0:
            _store(walk, reducer, targets, at, state)


def check_indices(walk: Walk, indices: Tensor, lengths: tuple[FastDivmod | None, ...]) -> None:
    """A gather would pass over an index that is not in its own window, so that is a fault."""
    at = coords()
    index, end = indices[at], 1
    for length in lengths:
        end *= 1 if length is None else length.divisor
    valid = (index >= 0) & (index < end)
    for k, window, place, length in zip(at, walk.windows, walk.places, lengths, strict=True):
        if place is not None and length is not None:
            position = (int(index) if valid else 0) // place % length
            valid &= position == k if window is None else window.holds(k, position)
    assert valid | (index == -1), f"'indices' holds {index}, which is not in its own window"
