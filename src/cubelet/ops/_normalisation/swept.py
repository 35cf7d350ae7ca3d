"""A line too long for a GPU's registers, which a cube reads for each pass in whole vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cubelet.lang.dtypes import DType
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.casts import cast
from cubelet.lang.values.storage import shared
from cubelet.ops._normalisation.rows import Function, Row, folding, in_runs
from cubelet.ops._reduction.kernel import fold
from cubelet.ops._reduction.reducers import Item, Reducer
from cubelet.ops._teams import State, Team


@dataclass(frozen=True)
class Sweep:
    """The places of a line that starts at `origin` in a vector, and has two runs at least.

    Runs start on multiples of their length. The few elements outside them go one to a member, so
    that each element is one member's in every pass.
    """

    team: Team
    origin: Dynamic
    length: Dynamic

    @func
    def _stretches(self) -> tuple[Dynamic, ...]:
        """The runs' start, the whole steps' end, the runs' end, and this member's edge."""
        (start, stop, edge), step = in_runs(self.team, self.origin, self.length), self.team.step
        return start, start + (stop - start) // step * step, stop, edge

    @func
    def fold(self, reducer: Reducer, read: Callable[[Dynamic], State]) -> State:
        """This member's state, of the values that are read at each of its places."""

        def item(j: Dynamic) -> Item:
            return read(j), j - self.origin

        team, (start, whole, stop, edge) = self.team, self._stretches()
        state = fold(reducer, team, item, start, whole)
        for first in range(whole + team.member * team.run, stop, team.width * team.run):
            state = reducer.absorb(state, [item(first + k) for k in range(team.run)])
        # The edge may come before the runs.
        if edge < self.origin + self.length:
            state = reducer.combine(state, reducer.absorb(reducer.start(), [item(edge)]))
        return state

    @func
    def map(self, read: Function, write: Callable[[Dynamic, Dynamic], None]) -> None:
        """Writes what is read at each place. A step's reads come first, so that they overlap.

        It goes backwards, as the cache may still have what a fold read last.
        """

        def take(places: list[Dynamic]) -> None:
            for j, result in unroll([(j, read(j)) for j in places]):
                write(j, result)

        team, (start, whole, stop, edge) = self.team, self._stretches()
        for first in range(whole + team.member * team.run, stop, team.width * team.run):
            take([first + k for k in range(team.run)])
        if edge < self.origin + self.length:
            take([edge])
        for done in range(team.step, whole - start + 1, team.step):
            take(team.places(whole - done))

    @func
    def near(self, read: Function, dtype: DType, room: int) -> Function:
        """With `room` for the line and a run more, a `read` of a copy in shared memory."""
        if not room:
            return read
        copy, base = shared(room, dtype), self.origin // self.team.run * self.team.run

        def write(j: Dynamic, value: Dynamic) -> None:
            copy[j - base] = value

        self.map(read, write)
        return lambda j: copy[j - base]


@dataclass(frozen=True)
class Swept(Row):
    """`source` gives the element at a place of the sweep, as the target takes it."""

    sweep: Sweep
    source: Function

    @func
    def _read(self, j: Dynamic) -> Dynamic:
        return cast(self.source(j), self.dtype)

    @func
    def share(self, reducer: Reducer, of: Sequence[Function]) -> State:
        """This member's state, of an item for each element with a value for each function."""

        def terms(j: Dynamic) -> State:
            value = self._read(j)
            return tuple(term(value) for term in of)

        return self.sweep.fold(reducer, terms)

    @func
    def own(self, of: Sequence[Function], function: Function, identity: Dynamic) -> State:
        return self.share(folding(self.dtype, len(of), function, identity), of)

    @func
    def store(self, function: Function) -> None:
        def write(j: Dynamic, result: Dynamic) -> None:
            self.target[j] = result

        self.sweep.map(lambda j: function(self._read(j), j - self.sweep.origin), write)
