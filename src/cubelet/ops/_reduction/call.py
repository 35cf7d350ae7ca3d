"""Arranges a reduction's axes, chooses its teams, and cuts long lines into parts."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cubelet.devices.device import Device
from cubelet.ops import _staffing
from cubelet.ops._axes import Shape, by_stride, divisors, merged
from cubelet.ops._operands import Operand
from cubelet.ops._reduction.kernel import Cuts, reduce_parts
from cubelet.ops._reduction.reducers import Reducer, staged
from cubelet.ops._staffing import by_lines
from cubelet.ops._teams import Team
from cubelet.runtime.placement import place
from cubelet.std.division import FastDivmod

# Rows shorter than this would leave lanes idle.
_SHORT_ROW = 32


def reduce_into(
    reducer: Reducer,
    targets: Sequence[Operand],
    sources: Sequence[Operand],
    axes: Shape,
    beside: Sequence[Operand] = (),
) -> None:
    """The sources have one shape. The targets have it too, but with a size of 1 on `axes`.

    So have the tensors `beside` them, whose elements follow the state that is to be finished.
    """
    if not targets[0].size:
        return
    device = place([x.whole for x in (*targets, *sources)])
    views = by_lines([*sources, *targets, *beside], axes)
    kept = views[0].ndim - len(axes)
    sources = _by_rows(views[: len(sources)], kept, ordered=reducer.is_ordered)
    lined = [x.permute(range(kept)).expand(0) for x in views[len(sources) :]]
    targets, beside = lined[: len(targets)], lined[len(targets) :]
    state_bytes = sum(dtype.itemsize for dtype in reducer.types)
    team = _staffing.reducing_team(sources[0], kept, state_bytes, device)
    first, lines = sources[0], sources[0].shape[:kept]
    parts, cuts = _cut(first.shape, kept, team, state_bytes, device)
    stage, states = reducer, targets
    if parts > 1:
        stage = staged(reducer, pauses=True)
        states = [targets[0].new((parts, *lines), dtype) for dtype in reducer.types]
    kind = reducer.kind, parts > 1, first.ndim, first.dtype, states[0].dtype
    launch, tasks = team.launch(reduce_parts, (parts, *lines) if parts > 1 else lines, kind)
    tensors = (tuple(x.value for x in xs) for xs in (sources, states, beside if parts == 1 else ()))
    launch(stage, *tensors, tasks, cuts, team)
    if parts > 1:
        reduce_into(staged(reducer, resumes=True), targets, states, (0,), beside)


def _by_rows(sources: Sequence[Operand], kept: int, *, ordered: bool) -> list[Operand]:
    """Merges the reduced axes, and puts the best to walk last. Positions need them `ordered`."""
    first, axes = sources[0], list(range(kept, sources[0].ndim))
    axes = axes if ordered else by_stride(axes, first.strides)
    sizes, steps = merged(
        [first.shape[k] for k in axes], [[x.strides[k] for k in axes] for x in sources]
    )
    if not sizes or 0 in sizes:
        sizes, steps = (math.prod(sizes),), [(1,)] * len(sources)
    views = [
        x.strided(x.shape[:kept] + sizes, x.strides[:kept] + step)
        for x, step in zip(sources, steps, strict=True)
    ]
    if sizes[-1] < _SHORT_ROW < max(sizes) and not ordered:
        return [x.move(kept + sizes.index(max(sizes)), -1) for x in views]
    return views


def _cut(shape: Shape, kept: int, team: Team, state_bytes: int, device: Device) -> tuple[int, Cuts]:
    row_count, steps = math.prod(shape[kept:-1]), max(1, -(-shape[-1] // team.step))
    wanted = _staffing.parts_wanted(team, math.prod(shape[:kept]), state_bytes, device)
    least = _staffing.least_steps(team, device)
    rows = min(row_count, max(-(-row_count // wanted), -(-least // steps)))
    bands = -(-row_count // rows)
    span = min(steps, max(-(-steps // (wanted // bands)), least))
    pieces = -(-steps // span)
    divisor = FastDivmod(pieces) if bands * pieces > 1 else None
    return bands * pieces, Cuts(divisors(shape[kept:-1]), row_count, rows, divisor, span)
