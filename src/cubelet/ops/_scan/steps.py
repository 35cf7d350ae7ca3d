"""One step of a team along a line. It never reorders operands, so a function need not commute."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values import positions
from cubelet.ops._reduction.reducers import Reducer
from cubelet.ops._teams import Scope, State, Team, choose, of_each_plane, plane_scan


@func
def _running(first: State, later: list[State], reducer: Reducer) -> list[State]:
    found = [first]
    for state in later:
        found.append(reducer.combine(found[-1], state))
    return found


@func
def scan_step(
    reducer: Reducer, team: Team, carry: State, items: list[State]
) -> tuple[list[State], State]:
    """The results for this member's items, and what the step's own items combine to."""
    combine, identity = reducer.combine, reducer.start()
    if team.scope is Scope.UNIT:
        # The carry joins last, so that each result is rounded once at its magnitude.
        own = _running(items[0], items[1:], reducer)
        return [combine(carry, each) for each in own], own[-1]
    runs = [items[k : k + team.run] for k in range(0, len(items), team.run)]
    runs = [_running(run[0], run[1:], reducer) for run in runs]
    scans = [plane_scan(run[-1], identity, combine) for run in runs]
    totals = _running(scans[0][2], [total for _, _, total in scans[1:]], reducer)
    whole = totals[-1]
    if team.scope is Scope.CUBE:
        *before, whole = _running(identity, of_each_plane(whole), reducer)
        offset = identity
        for plane, state in enumerate(before):
            offset = choose(positions.PLANE_POS == plane, state, offset)
        carry = combine(carry, offset)
    bases = [carry, *(combine(carry, total) for total in totals[:-1])]
    found = []
    for base, run, (earlier, through, _) in zip(bases, runs, scans, strict=True):
        found += [combine(combine(base, earlier), each) for each in run[:-1]]
        found.append(combine(base, through))
    return found, whole


@dataclass(frozen=True)
class Carry:
    """What the steps so far combine to. A sum of floats also keeps what rounding has `lost`.

    Without that its error would grow with the number of steps.
    """

    state: State
    lost: Dynamic = None

    @func
    def value(self) -> State:
        if self.lost is None:
            return self.state
        # An infinite sum has lost NaN, and adding zero could change the sign of a zero.
        return choose(abs(self.lost) > 0, (self.state[0] + self.lost,), self.state)

    @func
    def then(self, total: State, reducer: Reducer) -> Carry:
        state = reducer.combine(self.state, total)
        if self.lost is None:
            return Carry(state)
        taken = state[0] - self.state[0]
        return Carry(state, self.lost + ((self.state[0] - (state[0] - taken)) + (total[0] - taken)))


@func
def places_of(team: Team, start: Dynamic) -> list[Dynamic]:
    """Each plane takes a stretch of the step to itself, so that planes meet only once in it."""
    if team.scope is not Scope.CUBE:
        return team.places(start)
    own = Team(Scope.PLANE, positions.PLANE_DIM, team.planes, team.run, team.ways)
    return own.places(start + positions.PLANE_POS * own.step)


@dataclass(frozen=True)
class Line:
    """The line at `index` of each tensor. Places count from its end if `reverse`."""

    reducer: Reducer
    sources: tuple[Tensor, ...]
    targets: tuple[Tensor, ...]
    index: tuple[Dynamic, ...]
    reverse: Comptime[bool]

    @property
    def length(self) -> Dynamic:
        return self.sources[0].shape[-1]

    @func
    def read(self, places: list[Dynamic], exists: Callable[[Dynamic], Dynamic]) -> list[State]:
        return [self._load(j) if exists(j) else self.reducer.start() for j in places]

    @func
    def write(
        self, places: list[Dynamic], states: list[State], exists: Callable[[Dynamic], Dynamic]
    ) -> None:
        for j, state in zip(places, states, strict=True):
            if exists(j):
                for target, value in zip(self.targets, self.reducer.finish(state), strict=True):
                    target[*self.index, self._position(j)] = value

    @func
    def _position(self, place: Dynamic) -> Dynamic:
        return self.length - 1 - place if self.reverse else place

    @func
    def _load(self, place: Dynamic) -> State:
        j = self._position(place)
        return self.reducer.load(tuple(x[*self.index, j] for x in self.sources), j)
