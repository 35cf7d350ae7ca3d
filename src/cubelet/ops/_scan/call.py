"""Chooses a scan's teams. Few long lines are cut into parts, whose totals are scanned first.

That reads them twice, so on a GPU lines that outgrow the cache are chained instead.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from cubelet.ops import _staffing
from cubelet.ops._operands import Operand
from cubelet.ops._planning import processors
from cubelet.ops._reduction.folds import fold
from cubelet.ops._reduction.reducers import Reducer, staged
from cubelet.ops._scan import chained, short
from cubelet.ops._scan.parts import scan_parts
from cubelet.ops._staffing import by_lines, run_length, team_of
from cubelet.ops._teams import Scope
from cubelet.runtime.placement import place

# Parts read the source twice, so they must bring at least this much more parallelism.
_LEAST_PARTS = 16
# A line that has a processor to itself waits for each of its steps, so it takes fewer and larger.
_LARGE_CUBE, _LARGE_STEPS = 1024, 4


def scan_into(
    reducer: Reducer,
    targets: Sequence[Operand],
    sources: Sequence[Operand],
    axis: int,
    *,
    reverse: bool = False,
) -> None:
    """All have one shape. A target may be a source, but must not otherwise overlap one."""
    if not targets[0].size:
        return
    device = place([x.whole for x in (*targets, *sources)])
    views = by_lines([*sources, *targets], (axis,))
    if short.suits(views, device):
        short.scan_short(reducer, views[len(sources) :], views[: len(sources)], reverse, device)
        return
    first, (*lines, length) = views[0], views[0].shape
    scope, run = _staffing.best_scope(first, len(lines), device), run_length(first, device)
    team = team_of(scope, device, 2 if scope is Scope.UNIT else run, 2 if run > 4 else 4)
    if scope is Scope.PLANE and length < team.step:
        team = team_of(scope, device, run, 1)
    state_bytes = sum(dtype.itemsize for dtype in reducer.types)
    wanted = _staffing.parts_wanted(team, math.prod(lines), state_bytes, device)
    steps = -(-length // team.step)
    span = max(-(-steps // wanted), _staffing.least_steps(team, device))
    span = span if -(-steps // span) >= _LEAST_PARTS else steps
    parts, values = -(-steps // span), tuple(x.value for x in views)
    idle = scope is Scope.CUBE and math.prod(lines) <= processors(device)
    if idle and parts == 1 and steps >= _LARGE_STEPS and state_bytes <= 4:
        team = team_of(scope, device, team.run, team.ways, _LARGE_CUBE)
    inputs, outputs = values[: len(sources)], values[len(sources) :]
    kind, carries = (type(reducer), first.dtype, views[-1].dtype, reverse, parts > 1), ()
    if parts > 1 and scope is Scope.CUBE and (tiler := chained.team_for(reducer, first, device)):
        chained.scan_chained(reducer, inputs, outputs, views[-1], tiler, reverse, kind)
        return
    if parts > 1:
        totals = [targets[0].new((parts - 1, *lines), dtype) for dtype in reducer.types]
        carries = tuple(x.value for x in totals)
        launch, tasks = team.launch(scan_parts, totals[0].shape, kind)
        launch(reducer, inputs, (), carries, tasks, span, team, reverse)
        scan_into(staged(reducer, resumes=True, pauses=True), totals, totals, 0)
    launch, tasks = team.launch(scan_parts, (parts, *lines), kind)
    launch(reducer, inputs, outputs, carries, tasks, span, team, reverse)


def sums_into(target: Operand, source: Operand, axis: int) -> None:
    """Inclusive sums in the target's type, or in f32 if that is a narrower float."""
    # Adding -0.0 changes nothing, not even the sign of a zero.
    scan_into(fold(operator.add, -0.0, target.dtype), [target], [source], axis % source.ndim)
