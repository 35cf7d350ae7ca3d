"""Chooses how to normalise lines: each in registers, each in several reads, or all in passes."""

from __future__ import annotations

import enum
import math

from cubelet.devices.device import Device
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.casts import cast
from cubelet.lang.values.storage import shared
from cubelet.ops import _teams
from cubelet.ops._axes import Shape
from cubelet.ops._copies import reshaped
from cubelet.ops._normalisation.rows import Streamed, held
from cubelet.ops._numbers import working_type
from cubelet.ops._operands import Operand
from cubelet.ops._teams import Scope, Tasks, Team, by_lines, run_length, team_of
from cubelet.runtime.placement import place

# Bytes of a line for each unit: what to aim at, and what registers can take.
_SHARE, _MOST_SHARE = 64, 128
_MOST_UNITS = 512
# Passes must bring this much more parallelism, on lines at least this long.
_LEAST_PARTS, _LONG_LINE = 64, 1 << 16


class Strategy(enum.Enum):
    HELD = enum.auto()
    STREAMED = enum.auto()
    PASSES = enum.auto()


def _normalise_lines(
    norm: Dynamic,
    x: Tensor,
    out: Tensor,
    weight: Dynamic,
    bias: Dynamic,
    tasks: Tasks | None,
    team: Comptime[Team],
    holds: Comptime[bool],
    spare: Comptime[int],
) -> None:
    line, dtype = team.task(tasks), working_type(x.dtype)
    source, target = x[line], out[line]
    if holds:
        norm.of_row(held(team, source, target, dtype), weight, bias)
    else:
        room = shared(spare, dtype) if spare else target
        norm.of_row(
            Streamed(team, target, dtype, lambda j: cast(source[j], dtype), room), weight, bias
        )


def _holder(x: Operand, device: Device) -> Team:
    """The smallest team, in powers of two, whose step covers a line."""
    length, run = x.shape[-1], run_length(x, device)
    run = 1 if length % run else run
    units = 1 << (-(-length * working_type(x.dtype).itemsize // _SHARE) - 1).bit_length()
    if units <= device.plane_dim:
        scope, units = Scope.PLANE, 4 * device.plane_dim
    else:
        scope, units = Scope.CUBE, min(units, _MOST_UNITS)
    runs = -(-length // team_of(scope, device, run, 1, units).step)
    return team_of(scope, device, run, 1 << (runs - 1).bit_length(), units)


def _spare(x: Operand, team: Team, device: Device) -> int:
    """On the CPU, a narrow line's values wait in the cube's own memory if they fit."""
    room = device.max_shared_bytes // 4
    narrow = x.dtype is not working_type(x.dtype) and x.shape[-1] <= room
    return room if narrow and device.is_simd and team.scope is Scope.PLANE else 0


def choose(x: Operand, streamer: Team, device: Device) -> Strategy:
    lines, length = math.prod(x.shape[:-1]), x.shape[-1]
    if not device.is_simd and streamer.scope is not Scope.UNIT:
        team = _holder(x, device)
        if team.run * team.ways * working_type(x.dtype).itemsize <= _MOST_SHARE:
            return Strategy.HELD
    few = _teams.parts_wanted(streamer, lines, 1, device) >= _LEAST_PARTS
    long = length * device.plane_dim >= _LONG_LINE * min(streamer.width, device.plane_dim)
    return Strategy.PASSES if few and long else Strategy.STREAMED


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
        team = team_of(_teams.best_scope(source, source.ndim - 1, device), device, 1, 4)
        if (strategy := choose(source, team, device)) is not Strategy.PASSES:
            holds = strategy is Strategy.HELD
            team = _holder(source, device) if holds else team
            affine = [v and reshaped(v, (length,)).value for v in (weight, bias)]
            launch, tasks = team.launch(_normalise_lines, source.shape[:-1], (type(norm), x.dtype))
            spare = _spare(source, team, device)
            launch(norm, source.value, result.value, *affine, tasks, team, holds, spare)
            return
    norm.in_passes(target, x, axes, weight, bias)
