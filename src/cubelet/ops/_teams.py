"""Who takes a line of a tensor: a unit, a plane or a cube. Reductions, scans and norms share it.

On a GPU a short line goes to a part of a plane, whose scope is still the plane.

A team walks its line in steps. In each, every member takes `ways` runs of `run` neighbouring
elements, and the members' runs lie side by side, so that accesses are whole vectors.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cubelet.devices.device import Device
from cubelet.lang.dtypes import DType
from cubelet.lang.evaluator.builtins import terminate
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values import positions
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.planes import (
    plane_broadcast,
    plane_shuffle_up,
    plane_shuffle_xor,
    sync_cube,
)
from cubelet.lang.values.storage import shared
from cubelet.ops._axes import Shape, by_stride, divisors, merged, unravel
from cubelet.ops._launching import kernel_for
from cubelet.ops._operands import Operand
from cubelet.ops._planning import VECTOR_BYTES, interned, processors
from cubelet.runtime.kernel import Launch
from cubelet.runtime.shapes import Planes
from cubelet.std.division import FastDivmod

State = tuple[Dynamic, ...]
Combine = Callable[[State, State], State]

_CUBE_UNITS, _MOST_PLANES = 256, 32
# Fewer lines than this side by side would leave most of a plane idle.
_NARROW = 8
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


class Scope(enum.Enum):
    UNIT = enum.auto()
    PLANE = enum.auto()
    CUBE = enum.auto()


@dataclass(frozen=True)
class Tasks:
    """The shape that has an element for each team of a launch."""

    sizes: tuple[FastDivmod | None, ...]
    count: int


@dataclass(frozen=True)
class Team:
    scope: Scope
    # The team's own units, and the planes of a cube, which may hold several teams.
    width: int
    planes: int
    run: int
    ways: int
    # Whether a step's loads must all be begun first. To save registers, drivers put some off.
    eager: bool = False
    # If not 0, a cube takes this many neighbouring lines, with a member of each side by side.
    abreast: int = 0
    in_a_plane: int = 1

    @property
    def in_step(self) -> bool:
        """Whether a cube's units keep together, so that a CPU reads rows in memory's order."""
        return self.abreast > 0 and self.width == 1

    @property
    def step(self) -> int:
        return self.width * self.run * self.ways

    def launch(
        self,
        function: Callable[..., None],
        shape: Shape,
        kind: tuple[object, ...],
        fast_math: bool = False,
    ) -> tuple[Launch, Tasks | None]:
        """A team for each index of a shape. Launches of one `kind` share a kernel object."""
        count, kernel = math.prod(shape), kernel_for(function, (self, len(shape), kind), fast_math)
        if self.abreast:
            cubes = (*shape[:-1], -(-shape[-1] // self.abreast))
            return kernel[math.prod(cubes), self.abreast * self.width], Tasks(
                divisors(cubes), count
            )
        tasks = Tasks(divisors(shape), count)
        if self.scope is Scope.UNIT:
            return (
                (kernel.over(shape), None) if shape[-1] >= _NARROW else (kernel.over(count), tasks)
            )
        teams = 1 if self.scope is Scope.CUBE else self.planes * self.in_a_plane
        return kernel[-(-count // teams), Planes(self.planes)], tasks

    @func
    def task(self, tasks: Tasks | None) -> tuple[Dynamic, ...]:
        """This team's index. One that has none ends here, unless it goes abreast with others."""
        if tasks is None:
            return tuple(positions.coords())
        if self.abreast:
            *outer, strip = unravel(positions.CUBE_POS, tasks.sizes)
            place = positions.UNIT_POS % self.abreast if self.width > 1 else positions.UNIT_POS
            return *outer, strip * self.abreast + place
        if self.scope is Scope.UNIT:
            return unravel(positions.ABSOLUTE_POS, tasks.sizes)
        teams = self.planes * self.in_a_plane
        if self.scope is Scope.CUBE or teams == 1:
            return unravel(positions.CUBE_POS, tasks.sizes)
        own = positions.PLANE_POS if self.in_a_plane == 1 else positions.UNIT_POS // self.width
        task = positions.CUBE_POS * teams + own
        if task >= tasks.count:
            terminate()
        return unravel(task, tasks.sizes)

    @property
    @func
    def member(self) -> Dynamic:
        if self.scope is Scope.UNIT:
            return positions.UNIT_POS // self.abreast if self.width > 1 else 0
        if self.in_a_plane > 1:
            return positions.UNIT_POS % self.width
        return positions.UNIT_POS if self.scope is Scope.CUBE else positions.UNIT_POS_PLANE

    @func
    def runs(self, start: Dynamic) -> list[Dynamic]:
        """Where this member's runs begin in the step from `start`."""
        return [start + (way * self.width + self.member) * self.run for way in range(self.ways)]

    @func
    def places(self, start: Dynamic) -> list[Dynamic]:
        """This member's elements in the step from `start`, in order."""
        return [first + k for first in self.runs(start) for k in range(self.run)]

    @func
    def join(self, state: State, combine: Combine) -> State:
        """All the members' states as one, on every member."""
        if self.scope is Scope.UNIT:
            return state if self.width == 1 else tree(self._of_each_member(state), combine)
        state = across_plane(state, combine, self.in_a_plane)
        if self.scope is Scope.PLANE:
            return state
        joined: State = tree(of_each_plane(state), combine)
        return joined

    @func
    def _of_each_member(self, state: State) -> list[State]:
        slots = [shared(positions.CUBE_DIM, value.dtype) for value in state]
        for slot, value in zip(slots, state, strict=True):
            slot[positions.UNIT_POS] = value
        sync_cube()
        line = positions.UNIT_POS % self.abreast
        return [tuple(slot[k * self.abreast + line] for slot in slots) for k in range(self.width)]


@func
def across_plane(state: State, combine: Combine, parts: int = 1) -> State:
    for level in unroll(range((positions.PLANE_DIM // parts).bit_length() - 1)):
        state = combine(state, tuple(plane_shuffle_xor(v, 1 << level) for v in state))
    return state


@func
def of_each_plane(state: State) -> list[State]:
    """The states that the cube's planes hold on their first lanes."""
    slots = [shared(positions.PLANE_COUNT, value.dtype) for value in state]
    if positions.UNIT_POS_PLANE == 0:
        for slot, value in zip(slots, state, strict=True):
            slot[positions.PLANE_POS] = value
    sync_cube()
    found = [tuple(slot[plane] for slot in slots) for plane in range(positions.PLANE_COUNT)]
    # In a loop, the next round must not overwrite what a slower plane is still reading.
    sync_cube()
    return found


@func
def tree(items: Sequence[Dynamic], combine: Callable[..., Dynamic]) -> Dynamic:
    """Combines neighbours in pairs, which keeps the order and shortens the chain of rounding."""
    if len(items) == 1:
        return items[0]
    half = len(items) // 2
    return combine(tree(items[:half], combine), tree(items[half:], combine))


@func
def choose(condition: Dynamic, a: Sequence[Dynamic], b: Sequence[Dynamic]) -> State:
    return tuple(where(condition, x, y) for x, y in zip(a, b, strict=True))


@func
def plane_scan(state: State, identity: State, combine: Combine) -> tuple[State, State, State]:
    """What the lanes before this one combine to; the same with this one; and all the lanes."""
    lane = positions.UNIT_POS_PLANE
    for level in unroll(range(positions.PLANE_DIM.bit_length() - 1)):
        earlier = tuple(plane_shuffle_up(v, 1 << level) for v in state)
        state = choose(lane >= 1 << level, combine(earlier, state), state)
    before = choose(lane > 0, tuple(plane_shuffle_up(v, 1) for v in state), identity)
    return before, state, tuple(plane_broadcast(v, positions.PLANE_DIM - 1) for v in state)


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
    width = min(1 << (max(members, 1) - 1).bit_length(), device.plane_dim)
    return interned(dataclasses.replace(team, width=width, in_a_plane=device.plane_dim // width))


def reducing_team(x: Operand, kept: int, state_bytes: int, device: Device) -> Team:
    """The team for lines that are read once."""
    scope, run = best_scope(x, kept, device), run_length(x, device)
    wide = x.strides[kept - 1] == 1 and x.shape[kept - 1] > _STRIP // 4
    if device.is_simd and scope is Scope.UNIT and wide and x.shape[-1] > _NARROW:
        return interned(Team(scope, 1, 1, 1, 8, abreast=_STRIP))
    if scope is Scope.UNIT and not device.is_simd and x.shape[-1] >= _LONG_COLUMN:
        units = min(_SHARING_UNITS, device.max_cube_dim)
        fits = units * state_bytes <= device.max_shared_bytes // 2
        many = fits and x.shape[kept - 1] >= _MANY_COLUMNS
        sharers, abreast = (_SHARERS, units // _SHARERS) if many else (1, 0)
        return interned(Team(scope, sharers, 1, 1, 16, device.plane_dim > 1, abreast))
    few = x.shape[kept - 1]
    if 1 < few < _NARROW and _side_by_side(x, kept) and x.shape[-1] >= _LONG_COLUMN:
        members = min(_MEMBERS_ABREAST, device.max_cube_dim // few)
        fits = members * few * state_bytes <= device.max_shared_bytes // 2
        if fits and scope is not Scope.UNIT and not device.is_simd:
            return interned(Team(Scope.UNIT, members, 1, 1, 16, device.plane_dim > 1, few))
    team = team_of(scope, device, run, 8 if run == 1 else 4)
    if scope is Scope.PLANE and not device.is_simd and x.shape[-1] < _SHORT_SHARE * team.width:
        team = team_of(scope, device, run, max(_SHORT_SHARE // 2 // run, 1))
        return narrowed(team, x.shape[-1] // _SHORT_SHARE, device)
    return team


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
    if (x.shape[kept - 1] >= _NARROW and _side_by_side(x, kept)) or length < max(lanes // 2, 2):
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
