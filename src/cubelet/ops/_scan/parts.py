"""The scan in which each team walks a line, or a part of one, and waits for no other."""

from __future__ import annotations

from collections.abc import Callable

from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.casts import cast
from cubelet.ops._reduction.reducers import Reducer
from cubelet.ops._scan.steps import Carry, Line, places_of, scan_step
from cubelet.ops._teams import Tasks, Team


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
    part, *index = team.task(tasks)
    line, state = Line(reducer, sources, targets, tuple(index), reverse), reducer.start()
    start = part * steps * team.step
    stop = min(start + steps * team.step, line.length)
    if targets and totals and part > 0:
        state = tuple(x[part - 1, *index] for x in totals)
    carry = Carry(state, cast(0, reducer.types[0]) if reducer.sums_floats else None)

    def advance(base: Dynamic, carry: Carry, exists: Callable[[Dynamic], Dynamic]) -> Carry:
        places = places_of(team, base)
        found, total = scan_step(reducer, team, carry.value(), line.read(places, exists))
        if targets:
            line.write(places, found, exists)
        return carry.then(total, reducer)

    whole = stop - (stop - start) % team.step
    for base in range(start, whole, team.step):
        carry = advance(base, carry, lambda j: True)
    if not targets:
        # The last part is the only one that can end within a step, and nothing follows it.
        if team.member == 0:
            for total, value in zip(totals, carry.value(), strict=True):
                total[part, *index] = value
    elif whole < stop:
        advance(whole, carry, lambda j: j < stop)
