"""Normalises the lines of a tensor, in one kernel where that fills the device."""

from __future__ import annotations

import math

from cubelet.devices.device import Device
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.casts import cast
from cubelet.lang.values.storage import shared
from cubelet.ops import _staffing
from cubelet.ops._axes import Shape
from cubelet.ops._copies import reshaped
from cubelet.ops._normalisation.plans import Holding, Strategy, choose, holding, sweeping
from cubelet.ops._normalisation.rows import Row, Streamed, held
from cubelet.ops._normalisation.swept import Sweeping, Swept, begin_sweep
from cubelet.ops._numbers import working_type
from cubelet.ops._operands import Operand
from cubelet.ops._staffing import by_lines, team_of
from cubelet.ops._teams import Scope, Tasks, Team
from cubelet.runtime.placement import place


def _lines_in_runs(
    norm: Dynamic,
    x: Tensor,
    out: Tensor,
    weight: Dynamic,
    bias: Dynamic,
    tasks: Tasks,
    length: int,
    plan: Comptime[Holding | Sweeping],
) -> None:
    line, dtype = plan.team.task(tasks), working_type(x.dtype)
    source, target = (x, out) if plan.packed else (x[line], out[line])
    origin = tasks.number(line) * length if plan.packed else 0
    if isinstance(plan, Sweeping):
        sweep = begin_sweep(plan, lambda j: source[j], x.dtype, origin, length)
        row: Row = Swept(plan.team, target, length, dtype, sweep)
    else:
        window = (origin, length) if plan.packed else None
        row = held(plan.team, plan.sure, source, target, dtype, window)
    norm.of_row(row, weight, bias)


def _stream_lines(
    norm: Dynamic,
    x: Tensor,
    out: Tensor,
    weight: Dynamic,
    bias: Dynamic,
    tasks: Tasks | None,
    team: Comptime[Team],
    spare: Comptime[int],
) -> None:
    line, dtype = team.task(tasks), working_type(x.dtype)
    source, target = x[line], out[line]
    room = shared(spare, dtype) if spare else target
    row = Streamed(team, target, len(target), dtype, lambda j: cast(source[j], dtype), room)
    norm.of_row(row, weight, bias)


def _spare(x: Operand, team: Team, device: Device) -> int:
    """On the CPU, a narrow line's values wait in the cube's own memory if they fit."""
    room = device.max_shared_bytes // 4
    narrow = x.dtype is not working_type(x.dtype) and x.shape[-1] <= room
    return room if narrow and device.is_simd and team.scope is Scope.PLANE else 0


def _has_quick_exp(device: Device) -> bool:
    """Whether `fast_math` gives the hardware's own, on a driver that minds infinities and NaN."""
    return not device.is_simd and not device._target.capabilities.reassociates


def normalise(
    norm: Dynamic,
    target: Operand,
    x: Operand,
    axes: Shape,
    weight: Operand | None,
    bias: Operand | None,
) -> None:
    """`axes` are neighbours, and a weight or a bias has their shape. The target may be `x`."""
    if not x.size:
        return
    device, length = place([x.whole, target.whole]), math.prod(x.shape[k] for k in axes)
    shape = (*x.shape[: axes[0]], length, *x.shape[axes[-1] + 1 :])
    if (source := x.view(shape)) and (result := target.view(shape)):
        source, result = by_lines([source, result], axes[:1])
        team = team_of(_staffing.best_scope(source, source.ndim - 1, device), device, 1, 4)
        if (strategy := choose(source, result, team, device)) is not Strategy.PASSES:
            affine = [v and reshaped(v, (length,)).value for v in (weight, bias)]
            lines, kind = source.shape[:-1], (type(norm), x.dtype)
            fast = _has_quick_exp(device) and norm.tolerates_fast_math(target.dtype)
            if strategy is not Strategy.STREAMED:
                plan = (
                    holding([source, result], device)
                    if strategy is Strategy.HELD
                    else sweeping([source, result], device, weight is not None or bias is not None)
                )
                assert plan is not None
                pair = [(v.flattest() if plan.packed else v).value for v in (source, result)]
                launch, tasks = plan.team.launch(_lines_in_runs, lines, (*kind, plan), fast)
                launch(norm, *pair, *affine, tasks, length, plan)
            else:
                launch, tasks = team.launch(_stream_lines, lines, kind, fast)
                spare = _spare(source, team, device)
                launch(norm, source.value, result.value, *affine, tasks, team, spare)
            return
    norm.in_passes(target, x, axes, weight, bias)
