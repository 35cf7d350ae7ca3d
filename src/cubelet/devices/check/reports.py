"""The wording of each bug that the interpreter finds."""

from __future__ import annotations

from cubelet.devices.check.shadow import Mode
from cubelet.devices.check.units import cube_width
from cubelet.errors import KernelFault
from cubelet.ir.nodes import Grid, Op
from cubelet.ir.tiles import COPY_TILE


class Reports:
    def __init__(self, kernel: str, grid: Grid) -> None:
        self._kernel, self._grid, self._width = kernel, grid, cube_width(grid)

    def unit(self, number: int) -> str:
        if self._grid.cube_dim is None:
            return f"unit {number}"
        return f"unit {number % self._width} of cube {number // self._width}"

    def _fault(self, problem: str, hint: str, *events: tuple[str, Op]) -> KernelFault:
        """The last event's line becomes the error's span."""
        parts = [f"{problem} (in kernel '{self._kernel}')"]
        for caption, op in events[:-1]:
            parts += [f"{caption}:", op.span.render() if op.span else ""]
        caption, op = events[-1]
        return KernelFault("\n\n".join([*parts, f"{caption}:"]), hint, op.span)

    def race(
        self, what: str, earlier: tuple[Op, int, Mode], later: tuple[Op, int, Mode]
    ) -> KernelFault:
        (first, one, did), (second, other, does) = earlier, later
        if self._grid.cube_dim is None:
            hint = "give each unit its own elements, or make both accesses atomic"
        elif one // self._width != other // self._width:
            hint = "no barrier orders two cubes; use atomics for both accesses, or two launches"
        else:
            hint = "put cb.sync_cube() between the two accesses, or make both atomic"
        if first is second and does is Mode.WRITE:
            hint = "let only one unit write each element, or use an atomic"
        if COPY_TILE in (first.kind, second.kind):
            hint = "read a tile only between the wait for its step and its release"
        memory = first.operands[0]
        alias = (
            ""
            if memory is second.operands[0] or not what.endswith(("]", "'"))
            else f" through '{memory.name}'"
        )
        return self._fault(
            f"data race on {what}",
            hint,
            (f"{self.unit(one)} {did.value[1]} it{alias}", first),
            (f"and {self.unit(other)} {does.value[0]} it, with nothing to order the two", second),
        )

    def unwritten(self, what: str, op: Op, unit: int) -> KernelFault:
        return self._fault(
            f"a read of uninitialised shared memory: nothing wrote {what}",
            "shared memory starts undefined; write it, then call cb.sync_cube(), then read it",
            (f"{self.unit(unit)} reads it", op),
        )

    def inactive_lane(
        self, shuffle: Op, reader: int, source: int, use: Op, unit: int
    ) -> KernelFault:
        return self._fault(
            "a value from an inactive lane is used",
            "a lane is inactive if it took another branch or is past the last unit; shuffle "
            "before the branch, or discard the value with a condition",
            (
                f"{self.unit(reader)} read lane {source % self._grid.plane_dim}, "
                f"where {self.unit(source)} was not active",
                shuffle,
            ),
            (f"and {self.unit(unit)} uses the result", use),
        )

    def missing_lane(self, shuffle: Op, reader: int, lane: int, use: Op, unit: int) -> KernelFault:
        return self._fault(
            "a value from a lane outside the plane is used",
            "the width of a plane depends on the device; work lanes out from cb.PLANE_DIM",
            (
                f"{self.unit(reader)} read lane {lane}, but a plane has {self._grid.plane_dim}",
                shuffle,
            ),
            (f"and {self.unit(unit)} uses the result", use),
        )

    def not_uniform(self, op: Op, *sides: tuple[int, object]) -> KernelFault:
        return self._fault(
            "cb.assume_uniform was given a value that is not uniform",
            "every unit of the cube must have the same value; cb.cube_max makes one that is",
            (", but ".join(f"{self.unit(unit)} has {value}" for unit, value in sides), op),
        )

    def missed_barrier(
        self, barrier: Op, present: int, absent: int, promise: KernelFault | None
    ) -> KernelFault:
        error = self._fault(
            "some units of the cube miss a barrier",
            "every unit of the cube must reach it; move it out of the branch or loop",
            (f"{self.unit(present)} waits for {self.unit(absent)}, which never comes", barrier),
        )
        if promise is not None and promise.span is not None:
            problem, event = error.message.split("\n\n")
            sides = promise.message.rpartition("\n\n")[2]
            cause = f"cb.assume_uniform is false, because {sides}"
            message = "\n\n".join([problem, cause, promise.span.render(), f"so {event}"])
            return KernelFault(message, error.hint, error.span)
        return error

    def deadlock(self, loop: Op, unit: int) -> KernelFault:
        return self._fault(
            "a loop waits for ever",
            "a unit may wait only for a cube that started before its own; "
            "within a cube, use cb.sync_cube()",
            (f"{self.unit(unit)} goes round with nothing changing", loop),
        )

    def missed_phase(self, wait: Op, unit: int, phase: int) -> KernelFault:
        return self._fault(
            f"a wait for phase {phase} of a barrier comes after the end of the next",
            "hardware knows only whether a phase is odd, so it would wait for a later one; "
            "wait for each step of a pipeline in turn, and before its release",
            (f"{self.unit(unit)} waits", wait),
        )

    def unfinished_copy(self, copy: Op, unit: int) -> KernelFault:
        return self._fault(
            "the cube ends while a copy may still be writing its shared memory",
            "wait for every step that is filled",
            (f"{self.unit(unit)} began the copy", copy),
        )

    def overflow(self, error: KernelFault, unit: int) -> KernelFault:
        return KernelFault(f"{error.message}\n\nin {self.unit(unit)}:", error.hint, error.span)
