"""Chooses the team that takes each line of a reduction, a scan or a norm, and how lines are cut."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from cubelet.devices.device import Device
from cubelet.lang.dtypes import DType
from cubelet.ops._axes import by_stride, merged
from cubelet.ops._operands import Operand
from cubelet.ops._planning import VECTOR_BYTES, interned, power_up, processors
from cubelet.ops._teams import NARROW, Scope, Team

_CUBE_UNITS, _MOST_PLANES = 256, 32
# On the CPU: the planes or strips to share out, the least elements in one, and a strip's units.
_SIMD_TEAMS, _SIMD_STRIPS, _SIMD_PART, _STRIP = 256, 64, 1 << 14, 1024
# A GPU's processor holds this many units, and several waves of them even out the end.
_RESIDENT_UNITS, _WAVES = 2048, 4
# A unit that is alone on a line of this length keeps twice as many loads in flight.
_LONG_COLUMN = 256
# Scratch memory holds too few parts of this many columns to fill a GPU, so units share each.
_MANY_COLUMNS, _SHARERS, _SHARING_UNITS = 1 << 15, 4, 512
# Those who share each of a few long lines that lie side by side.
_MEMBERS_ABREAST = 64
# A short line has as many members as leaves each about this many elements.
_SHORT_SHARE = 16
# The rest of 1 MiB is for the rounds that join the parts.
SCRATCH_BYTES = 7 << 17


@functools.cache
def team_of(scope: Scope, device: Device, run: int, ways: int, units: int = _CUBE_UNITS) -> Team:
    """`units` is the size of a cube, where that is free to choose."""
    lanes = device.plane_dim
    if scope is Scope.UNIT:
        return interned(Team(scope, 1, 1, 1, run * ways))
    planes = max(1, min(min(units, device.max_cube_dim) // lanes, _MOST_PLANES))
    if scope is Scope.PLANE:
        return interned(Team(scope, lanes, 1 if device.is_simd else planes, run, ways))
    return interned(Team(scope, lanes * planes, planes, run, ways))


def narrowed(team: Team, members: int, device: Device) -> Team:
    """On a GPU, a plane's team as the least part of the plane that has this many members."""
    if team.scope is not Scope.PLANE or device.is_simd:
        return team
    width = min(power_up(members), device.plane_dim)
    return interned(dataclasses.replace(team, width=width, in_a_plane=device.plane_dim // width))


def reducing_team(x: Operand, kept: int, state_bytes: int, device: Device) -> Team:
    """The team for lines that are read once."""
    scope, run, length = best_scope(x, kept, device), run_length(x, device), x.shape[-1]
    if device.is_simd:
        wide = x.strides[kept - 1] == 1 and x.shape[kept - 1] > _STRIP // 4
        if scope is Scope.UNIT and wide and length > NARROW:
            return interned(Team(scope, 1, 1, 1, 8, abreast=_STRIP))
    elif team := length >= _LONG_COLUMN and _for_columns(x, kept, scope, state_bytes, device):
        return team
    elif scope is Scope.PLANE and length < _SHORT_SHARE * device.plane_dim:
        whole = team_of(scope, device, run, max(_SHORT_SHARE // 2 // run, 1))
        return narrowed(whole, length // _SHORT_SHARE, device)
    return team_of(scope, device, run, 8 if run == 1 else 4)


def _for_columns(
    x: Operand, kept: int, scope: Scope, state_bytes: int, device: Device
) -> Team | None:
    """A GPU's team for long lines that lie side by side. Units share very many, or very few."""
    count = x.shape[kept - 1]

    def shared_by(members: int, abreast: int) -> Team | None:
        fits = members * abreast * state_bytes <= device.max_shared_bytes // 2
        team = Team(Scope.UNIT, members, 1, 1, 16, device.plane_dim > 1, abreast)
        return interned(team) if fits else None

    if scope is Scope.UNIT:
        abreast = min(_SHARING_UNITS, device.max_cube_dim) // _SHARERS
        return (count >= _MANY_COLUMNS and shared_by(_SHARERS, abreast)) or shared_by(1, 0)
    if 1 < count < NARROW and _side_by_side(x, kept):
        return shared_by(min(_MEMBERS_ABREAST, device.max_cube_dim // count), count)
    return None


def full_run(dtype: DType) -> int:
    """How many neighbours one unit of a GPU should take, so as to load 16 bytes."""
    return min(VECTOR_BYTES // dtype.itemsize, 8)


def run_length(x: Operand, device: Device) -> int:
    """A full run along the last axis, if every line starts on one."""
    run = full_run(x.dtype)
    aligned = x.strides[-1] == 1 and not any(stride % run for stride in x.strides[:-1])
    return run if aligned and not device.is_simd else 1


def _side_by_side(x: Operand, kept: int) -> bool:
    return 0 < abs(x.strides[kept - 1]) < abs(x.strides[-1])


def best_scope(x: Operand, kept: int, device: Device) -> Scope:
    """Who should take each line along the last axis. The first `kept` axes number the lines."""
    length, lanes = x.shape[-1], device.plane_dim
    if (x.shape[kept - 1] >= NARROW and _side_by_side(x, kept)) or length < max(lanes // 2, 2):
        return Scope.UNIT
    return Scope.PLANE if device.is_simd or length <= 32 * lanes else Scope.CUBE


def by_lines(tensors: Sequence[Operand], axes: Sequence[int]) -> list[Operand]:
    """Views that have these axes last, after as few others as memory allows, but at least one."""
    first = tensors[0]
    others = by_stride([k for k in range(first.ndim) if k not in axes], first.strides)
    lines, steps = merged(
        [first.shape[k] for k in others], [[x.strides[k] for k in others] for x in tensors]
    )
    return [
        x.strided(
            (*(lines or (1,)), *(x.shape[k] for k in axes)),
            (*(step or (0,)), *(x.strides[k] for k in axes)),
        )
        for x, step in zip(tensors, steps, strict=True)
    ]


def parts_wanted(team: Team, lines: int, state_bytes: int, device: Device) -> int:
    """Into how many parts each line should be cut to fill the device, within 1 MiB of states.

    On the CPU it does not depend on the number of threads, so neither do the results.
    """
    most = SCRATCH_BYTES // (lines * state_bytes)
    if device.is_simd:
        teams = _SIMD_TEAMS * (device.plane_dim if team.scope is Scope.UNIT else 1)
        teams = _SIMD_STRIPS * _STRIP if team.in_step else teams
    else:
        teams = _WAVES * _RESIDENT_UNITS * processors(device) // team.width
        if team.scope is Scope.UNIT and most * lines < teams and device.processors > 1:
            # A second wave would be mostly empty, so make one that fits whatever its registers.
            # Where units share a line, that makes a wave for each of them.
            teams = _RESIDENT_UNITS // 2 * processors(device)
    return max(1, min(teams // lines, most))


def least_steps(team: Team, device: Device) -> int:
    """A shorter part would not repay the launch that joins the parts."""
    lanes = (team.abreast or device.plane_dim) if team.scope is Scope.UNIT else 1
    return max(_SIMD_PART // (team.step * lanes), 8) if device.is_simd else 8
