"""A line too long for a GPU's registers, which a cube reads for each pass in whole vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cubelet.lang.annotations import Tensor
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.casts import cast
from cubelet.ops._normalisation.rows import Function, Row, folding, in_runs
from cubelet.ops._reduction.kernel import fold
from cubelet.ops._reduction.reducers import Item, Reducer
from cubelet.ops._teams import State


@dataclass(frozen=True)
class Swept(Row):
    """The line starts at `origin` in both vectors, and has two runs at least.

    Runs start on multiples of their length. The few elements outside them go one to a member, so
    that each element is one member's in every pass.
    """

    source: Tensor
    origin: Dynamic

    @func
    def _stretches(self) -> tuple[Dynamic, ...]:
        """The runs' start, the whole steps' end, the runs' end, and this member's edge."""
        (start, stop, edge), step = in_runs(self.team, self.origin, self.length), self.team.step
        return start, start + (stop - start) // step * step, stop, edge

    @func
    def _read(self, j: Dynamic) -> Dynamic:
        return cast(self.source[j], self.dtype)

    @func
    def _rest(self, state: State, take: Callable[[State, list[Dynamic]], State]) -> State:
        """Takes this member's places that are outside the whole steps."""
        team, (_, whole, stop, edge) = self.team, self._stretches()
        for first in range(whole + team.member * team.run, stop, team.width * team.run):
            state = take(state, [first + k for k in range(team.run)])
        return take(state, [edge]) if edge < self.origin + self.length else state

    @func
    def share(self, reducer: Reducer, of: Sequence[Function]) -> State:
        """This member's state, of an item for each element with a value for each function."""

        def item(j: Dynamic) -> Item:
            value = self._read(j)
            return tuple(term(value) for term in of), j

        state = fold(reducer, self.team, item, *self._stretches()[:2])
        return self._rest(state, lambda old, places: reducer.absorb(old, [item(j) for j in places]))

    @func
    def own(self, of: Sequence[Function], function: Function, identity: Dynamic) -> State:
        return self.share(folding(self.dtype, len(of), function, identity), of)

    @func
    def store(self, function: Function) -> None:
        def write(state: State, places: list[Dynamic]) -> State:
            results = [function(self._read(j), j - self.origin) for j in places]
            for j, result in unroll(zip(places, results, strict=True)):
                self.target[j] = result
            return state

        start, whole, _, _ = self._stretches()
        for base in range(start, whole, self.team.step):
            write((), self.team.places(base))
        self._rest((), write)
