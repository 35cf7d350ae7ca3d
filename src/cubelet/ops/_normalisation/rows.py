"""A line that a team goes over several times: held in registers, or read again for each pass."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add

from cubelet.lang.annotations import Tensor
from cubelet.lang.dtypes import DType
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.casts import cast
from cubelet.ops._reduction.kernel import fold
from cubelet.ops._reduction.reducers import Fold, Item
from cubelet.ops._teams import State, Team, tree

Function = Callable[..., Dynamic]


@func
def _pairwise(function: Function) -> Function:
    return lambda a, b: tuple(function(x, y) for x, y in zip(a, b, strict=True))


@func
def folding(dtype: DType, count: int, function: Function, identity: Dynamic) -> Fold:
    """One function for each of several values."""
    return Fold((dtype,) * count, _pairwise(function), (identity,) * count, True)


@dataclass(frozen=True)
class Row:
    """Its values are of `dtype`, and its results go to `target`."""

    team: Team
    target: Tensor
    length: Dynamic
    dtype: DType

    def own(self, of: Sequence[Function], function: Function, identity: Dynamic) -> State:
        """This member's share of a reduction for each function in `of`."""
        raise NotImplementedError

    def store(self, function: Function) -> None:
        """Writes `function(value, position)`."""
        raise NotImplementedError

    @func
    def reduce(self, of: Function, function: Function = add, identity: float = 0) -> Dynamic:
        """All the `of(value)` combined by a function, on every member."""
        share = self.own((of,), function, cast(identity, self.dtype))
        return self.team.join(share, _pairwise(function))[0]

    @func
    def sums(self, *of: Function) -> State:
        """Several sums, in one pass."""
        return self.team.join(self.own(of, add, self.dtype(0)), _pairwise(add))


@dataclass(frozen=True)
class Near(Row):
    """A row in registers or in the cache, so that a further pass costs little."""

    def summed(self, function: Function) -> tuple[Row, Dynamic]:
        """The row of `function(value)`, and its sum."""
        raise NotImplementedError


@dataclass(frozen=True)
class Held(Near):
    """The line starts at `origin` in the target. A run that `exists` starts at its `first`."""

    origin: Dynamic
    firsts: tuple[Dynamic, ...]
    exists: tuple[Dynamic, ...]
    runs: tuple[tuple[Dynamic, ...], ...]

    @func
    def each(self, function: Callable[[int, int], Dynamic], default: Dynamic) -> Held:
        runs = tuple(
            tuple(function(way, k) for k in range(len(run)))
            if self.exists[way]
            else (default,) * len(run)
            for way, run in enumerate(self.runs)
        )
        return dataclasses.replace(self, runs=runs)

    @func
    def own(self, of: Sequence[Function], function: Function, identity: Dynamic) -> State:
        def share(term: Function) -> Dynamic:
            mapped = self.each(lambda way, k: term(self.runs[way][k]), identity)
            return tree([tree(run, function) for run in mapped.runs], function)

        return tuple(share(term) for term in of)

    @func
    def summed(self, function: Function) -> tuple[Row, Dynamic]:
        mapped = self.each(lambda way, k: function(self.runs[way][k]), self.dtype(0))
        return mapped, mapped.reduce(lambda v: v)

    @func
    def store(self, function: Function) -> None:
        def result(way: int, k: int) -> Dynamic:
            position = self.firsts[way] - self.origin + k
            return cast(function(self.runs[way][k], position), self.target.dtype)

        early = self.each(result, self.target.dtype(0)).runs if self.team.stores_together else ()
        for way, run in unroll(enumerate(self.runs)):
            if self.exists[way]:
                results = early[way] if early else [result(way, k) for k in range(len(run))]
                for k, value in unroll(enumerate(results)):
                    self.target[self.firsts[way] + k] = value


@func
def held(
    team: Team, sure: int, source: Tensor, target: Tensor, dtype: DType, window: Dynamic = None
) -> Held:
    empty = shared_out(team, sure, target, len(target), dtype, window)
    return empty.each(lambda way, k: cast(source[empty.firsts[way] + k], dtype), dtype(0))


@func
def in_runs(team: Team, origin: Dynamic, length: Dynamic) -> tuple[Dynamic, Dynamic, Dynamic]:
    """Where a window's aligned runs start and stop, and this member's place outside them."""
    start = (origin + team.run - 1) // team.run * team.run
    stop = (origin + length) // team.run * team.run
    return start, stop, origin + team.member + where(origin + team.member < start, 0, stop - start)


@func
def shared_out(
    team: Team, sure: int, target: Dynamic, whole: Dynamic, dtype: DType, window: Dynamic = None
) -> Held:
    """A line of zeros: the `whole` of a vector, which is whole runs, or else a `window` on it.

    Every member has its first `sure` runs. In a window the runs start on multiples of their
    length, so that they are still wide accesses, and the few elements outside them go one each.
    """
    origin, length = (0, whole) if window is None else window
    start, stop, edge = (0, length, None) if window is None else in_runs(team, origin, length)
    firsts = team.runs(start)
    exists = [way < sure or first < stop for way, first in enumerate(firsts)]
    runs = [(0,) * team.run] * team.ways
    if window is not None:
        firsts.append(edge)
        exists.append(firsts[-1] < origin + length)
        runs.append((0,))
    return Held(team, target, length, dtype, origin, tuple(firsts), tuple(exists), tuple(runs))


@dataclass(frozen=True)
class Streamed(Near):
    """A run is one element, so that each element is one member's in every pass."""

    read: Function
    # Where values can wait between passes, if that has their type.
    room: Tensor

    @func
    def own(self, of: Sequence[Function], function: Function, identity: Dynamic) -> State:
        def item(j: Dynamic) -> Item:
            value = self.read(j)
            return tuple(term(value) for term in of), j

        return fold(
            folding(self.dtype, len(of), function, identity), self.team, item, 0, self.length
        )

    @func
    def summed(self, function: Function) -> tuple[Row, Dynamic]:
        if self.room.dtype is not self.dtype:
            mapped = dataclasses.replace(self, read=lambda j: function(self.read(j)))
            return mapped, mapped.reduce(lambda v: v)

        def keep(j: Dynamic) -> Dynamic:
            self.room[j] = value = function(self.read(j))
            return value

        total = dataclasses.replace(self, read=keep).reduce(lambda v: v)
        return dataclasses.replace(self, read=lambda j: self.room[j]), total

    @func
    def store(self, function: Function) -> None:
        for j in range(self.team.member, self.length, self.team.width):
            self.target[j] = function(self.read(j), j)
