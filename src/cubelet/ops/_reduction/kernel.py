"""The one reduction kernel. A team reduces part of a line, and the order is the same every time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.planes import sync_cube, sync_plane
from cubelet.ops._axes import unravel
from cubelet.ops._reduction.reducers import Item, Reducer
from cubelet.ops._teams import State, Tasks, Team
from cubelet.std.division import FastDivmod

# A running sum starts afresh after this many steps, so that rounding errors stay small.
_BLOCK = 64


@dataclass(frozen=True)
class Cuts:
    """A line has rows along the last axis. A part is some `rows`, by some `steps` of each.

    Without `pieces` the line is one part.
    """

    sizes: tuple[FastDivmod | None, ...]
    row_count: int
    rows: int
    pieces: FastDivmod | None
    steps: int


@func
def fold(
    reducer: Reducer,
    team: Team,
    read: Callable[[Dynamic], Item],
    start: Dynamic,
    stop: Dynamic,
    exists: Dynamic = True,
) -> State:
    """The state of this member's elements in a range, if its line exists. Each is read once."""
    whole = start + (stop - start) // team.step * team.step

    def read_step(base: Dynamic) -> list[Item]:
        return [read(j) for j in team.places(base)]

    total = fold_steps(reducer, team, read_step, start, whole, exists)
    if exists:
        for j in range(whole + team.member, stop, team.width):
            total = reducer.absorb(total, [read(j)])
    return total


@func
def fold_steps(
    reducer: Reducer,
    team: Team,
    read_step: Callable[[Dynamic], list[Item]],
    start: Dynamic,
    stop: Dynamic,
    exists: Dynamic = True,
) -> State:
    """`fold` for whole steps, given this member's items in the step from each place."""
    total = reducer.start()
    for block in range(start, stop, _BLOCK * team.step):
        state = reducer.start()
        for base in range(block, min(block + _BLOCK * team.step, stop), team.step):
            if exists:
                batch = read_step(base)
                if team.eager:
                    sync_plane()
                state = reducer.absorb(state, batch)
            if team.in_step:
                sync_cube()
        total = reducer.combine(total, state)
    return total


def reduce_parts(
    reducer: Reducer,
    sources: tuple[Tensor, ...],
    targets: tuple[Tensor, ...],
    beside: tuple[Tensor, ...],
    tasks: Tasks | None,
    cuts: Cuts,
    team: Comptime[Team],
) -> None:
    """The sources' axes are the lines', the rows' and one more. The targets' are part and line."""
    part, *line = (0, *team.task(tasks)) if cuts.pieces is None else team.task(tasks)
    length, exists = sources[0].shape[-1], not team.abreast or line[-1] < targets[0].shape[-1]
    band, start, stop = 0, 0, length
    if cuts.pieces is not None:
        band, piece = divmod(part, cuts.pieces) if cuts.sizes else (0, part)
        start = piece * cuts.steps * team.step
        stop = min(start + cuts.steps * team.step, length)

    def of_row(row: Dynamic) -> State:
        at = (*line, *unravel(row, cuts.sizes))
        return fold(
            reducer,
            team,
            lambda j: (tuple(x[*at, j] for x in sources), row * length + j),
            start,
            stop,
            exists,
        )

    if cuts.sizes:
        state = reducer.start()
        for row in range(band * cuts.rows, min((band + 1) * cuts.rows, cuts.row_count)):
            state = reducer.combine(state, of_row(row))
    else:
        state = of_row(0)
    state = team.join(state, reducer.combine)
    if exists and team.member == 0:
        results = reducer.finish(state + tuple(x[part, *line] for x in beside))
        for target, value in zip(targets, results, strict=True):
            target[part, *line] = value
