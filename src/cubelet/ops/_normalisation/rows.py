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
from cubelet.lang.values.casts import cast
from cubelet.ops._reduction.kernel import fold
from cubelet.ops._reduction.reducers import Fold, Item
from cubelet.ops._teams import State, Team, tree

Function = Callable[..., Dynamic]


@func
def _pairwise(function: Function) -> Function:
    return lambda a, b: tuple(function(x, y) for x, y in zip(a, b, strict=True))


@dataclass(frozen=True)
class Row:
    """Its values are of `dtype`, and its results go to `target`."""

    team: Team
    target: Tensor
    dtype: DType

    def own(self, of: Sequence[Function], function: Function, identity: Dynamic) -> State:
        """This member's share of a reduction for each function in `of`."""
        raise NotImplementedError

    def summed(self, function: Function) -> tuple[Row, Dynamic]:
        """The row of `function(value)`, and its sum."""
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
class Held(Row):
    """The line is whole runs, and more than half of one step, unless that has just one way."""

    runs: tuple[tuple[Dynamic, ...], ...]

    @func
    def exists(self, way: int) -> Dynamic:
        return way < self.team.ways // 2 or self.team.runs(0)[way] < len(self.target)

    @func
    def each(self, function: Callable[[int, int], Dynamic], default: Dynamic) -> Held:
        ways, run = range(self.team.ways), range(self.team.run)
        runs = tuple(
            tuple(function(way, k) for k in run) if self.exists(way) else (default,) * len(run)
            for way in ways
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
        for way, first in unroll(enumerate(self.team.runs(0))):
            if self.exists(way):
                results = [function(v, first + k) for k, v in enumerate(self.runs[way])]
                for k, result in unroll(enumerate(results)):
                    self.target[first + k] = result


@func
def held(team: Team, source: Tensor, target: Tensor, dtype: DType) -> Held:
    firsts = team.runs(0)
    empty = Held(team, target, dtype, ())
    return empty.each(lambda way, k: cast(source[firsts[way] + k], dtype), dtype(0))


@dataclass(frozen=True)
class Streamed(Row):
    """A run is one element, so that each element is one member's in every pass."""

    read: Function
    # Where values can wait between passes, if that has their type.
    room: Tensor

    @func
    def own(self, of: Sequence[Function], function: Function, identity: Dynamic) -> State:
        def item(j: Dynamic) -> Item:
            value = self.read(j)
            return tuple(term(value) for term in of), j

        reducer = Fold((self.dtype,) * len(of), _pairwise(function), (identity,) * len(of), True)
        return fold(reducer, self.team, item, 0, len(self.target))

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
        for j in range(self.team.member, len(self.target), self.team.width):
            self.target[j] = function(self.read(j), j)
