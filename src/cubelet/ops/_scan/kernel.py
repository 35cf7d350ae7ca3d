"""The one scan kernel. It never reorders operands, so the function need not commute."""

from __future__ import annotations

from collections.abc import Callable

from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values import positions
from cubelet.ops._reduction.reducers import Reducer
from cubelet.ops._teams import Scope, State, Tasks, Team, choose, of_each_plane, plane_scan


@func
def _running(first: State, later: list[State], reducer: Reducer) -> list[State]:
    found = [first]
    for state in later:
        found.append(reducer.combine(found[-1], state))
    return found


@func
def _scan_step(
    reducer: Reducer, team: Team, carry: State, items: list[State]
) -> tuple[list[State], State]:
    """The results for this member's items, and the carry into the next step."""
    combine, identity = reducer.combine, reducer.start()
    if team.scope is Scope.UNIT:
        # The carry joins last, so that a long sum is rounded once a step.
        found = [combine(carry, each) for each in _running(items[0], items[1:], reducer)]
        return found, found[-1]
    runs = [items[k : k + team.run] for k in range(0, len(items), team.run)]
    runs = [_running(run[0], run[1:], reducer) for run in runs]
    scans = [plane_scan(run[-1], identity, combine) for run in runs]
    totals = _running(scans[0][2], [total for _, _, total in scans[1:]], reducer)
    if team.scope is Scope.CUBE:
        *before, after = _running(carry, of_each_plane(totals[-1]), reducer)
        for plane, state in enumerate(before):
            carry = choose(positions.PLANE_POS == plane, state, carry)
    else:
        after = combine(carry, totals[-1])
    bases = [carry, *(combine(carry, total) for total in totals[:-1])]
    found = []
    for base, run, (earlier, through, _) in zip(bases, runs, scans, strict=True):
        found += [combine(combine(base, earlier), each) for each in run[:-1]]
        found.append(combine(base, through))
    return found, after


@func
def _places(team: Team, start: Dynamic) -> list[Dynamic]:
    """Each plane takes a stretch of the step to itself, so that planes meet only once in it."""
    if team.scope is not Scope.CUBE:
        return team.places(start)
    own = Team(Scope.PLANE, positions.PLANE_DIM, team.planes, team.run, team.ways)
    return own.places(start + positions.PLANE_POS * own.step)


def scan_parts(
    reducer: Reducer,
    sources: tuple[Tensor, ...],
    targets: tuple[Tensor, ...],
    totals: tuple[Tensor, ...],
    tasks: Tasks | None,
    steps: int,
    team: Comptime[Team],
    reverse: Comptime[bool],
) -> None:
    """Each team scans some `steps` of a line, along the last axis.

    Without `targets` it writes what its part combines to into `totals`, by part and line. With
    them it starts from the totals of the parts before, if there are any.
    """
    part, *line = team.task(tasks)
    length, carry = sources[0].shape[-1], reducer.start()
    start = part * steps * team.step
    stop = min(start + steps * team.step, length)
    if targets and totals and part > 0:
        carry = tuple(x[part - 1, *line] for x in totals)

    def read(j: Dynamic) -> State:
        j = length - 1 - j if reverse else j
        return reducer.load(tuple(x[*line, j] for x in sources), j)

    def advance(base: Dynamic, carry: State, exists: Callable[[Dynamic], Dynamic]) -> State:
        places = _places(team, base)
        items = [read(j) if exists(j) else reducer.start() for j in places]
        found, carry = _scan_step(reducer, team, carry, items)
        for j, state in zip(places, found, strict=True):
            if targets and exists(j):
                for target, value in zip(targets, reducer.finish(state), strict=True):
                    target[*line, length - 1 - j if reverse else j] = value
        return carry

    whole = stop - (stop - start) % team.step
    for base in range(start, whole, team.step):
        carry = advance(base, carry, lambda j: True)
    if not targets:
        # The last part is the only one that can end within a step, and nothing follows it.
        if team.member == 0:
            for total, value in zip(totals, carry, strict=True):
                total[part, *line] = value
    elif whole < stop:
        advance(whole, carry, lambda j: j < stop)
