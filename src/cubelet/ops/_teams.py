"""A team takes a line of a tensor. It is a unit, a plane or a cube, and `_staffing` chooses which.

On a GPU a short line goes to a part of a plane, whose scope is still the plane.

A team walks its line in steps. In each, every member takes `ways` runs of `run` neighbouring
elements, and the members' runs lie side by side, so that accesses are whole vectors.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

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
from cubelet.ops._axes import Shape, divisors, unravel
from cubelet.ops._launching import kernel_for
from cubelet.runtime.kernel import Launch
from cubelet.runtime.shapes import Planes
from cubelet.std.division import FastDivmod

State = tuple[Dynamic, ...]
Combine = Callable[[State, State], State]

# Fewer lines than this side by side would leave most of a plane idle.
NARROW = 8
# Every unit joins this many planes' states by itself. A plane's lanes share out more.
_FEW_PLANES = 8


class Scope(enum.Enum):
    UNIT = enum.auto()
    PLANE = enum.auto()
    CUBE = enum.auto()


@dataclass(frozen=True)
class Tasks:
    """The shape that has an element for each team of a launch."""

    sizes: tuple[FastDivmod | None, ...]
    count: int

    @func
    def number(self, index: Sequence[Dynamic]) -> Dynamic:
        """The row-major position of an index."""
        found = index[0]
        for at, size in zip(index[1:], self.sizes[1:], strict=True):
            assert size is not None
            found = found * size.divisor + at
        return found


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
    # How many teams share a plane.
    in_a_plane: int = 1

    @property
    def in_step(self) -> bool:
        """Whether a cube's units keep together, so that a CPU reads rows in memory's order."""
        return self.abreast > 0 and self.width == 1

    @property
    def stores_together(self) -> bool:
        """Whether a member should find all its results before it stores any.

        A part of a plane fills little of a sector, and a GPU merges only stores that come in a row.
        """
        return self.in_a_plane > 1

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
                (kernel.over(shape), None) if shape[-1] >= NARROW else (kernel.over(count), tasks)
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
        """All the members' states as one, on every member. Each combines them in its own order."""
        if self.scope is Scope.UNIT:
            return state if self.width == 1 else tree(self._of_each_member(state), combine)
        state = across_plane(state, combine, self.in_a_plane)
        if self.scope is Scope.PLANE:
            return state
        planes, lanes = positions.PLANE_COUNT, positions.PLANE_DIM
        if planes > _FEW_PLANES and not lanes % planes:
            (state,) = of_planes(state, [positions.UNIT_POS_PLANE % planes])
            return across_plane(state, combine, lanes // planes)
        joined: State = tree(of_each_plane(state), combine)
        return joined

    @func
    def agreed(self, joined: State) -> State:
        """The first member's: each one's order rounds otherwise, and equal elements must agree."""
        if self.scope is Scope.UNIT:
            return joined
        first = positions.UNIT_POS_PLANE - self.member if self.in_a_plane > 1 else 0
        return tuple(plane_broadcast(v, first) for v in joined)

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
    """The states of all the cube's planes, in order."""
    return of_planes(state, range(positions.PLANE_COUNT))


@func
def of_planes(state: State, planes: Sequence[Dynamic]) -> list[State]:
    """The states that these planes of the cube hold on their first lanes."""
    slots = [shared(positions.PLANE_COUNT, value.dtype) for value in state]
    if positions.UNIT_POS_PLANE == 0:
        for slot, value in zip(slots, state, strict=True):
            slot[positions.PLANE_POS] = value
    sync_cube()
    found = [tuple(slot[plane] for slot in slots) for plane in planes]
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
