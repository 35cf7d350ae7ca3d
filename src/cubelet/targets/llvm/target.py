"""The passes that a CPU needs, in order."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

from cubelet.host import ctrl_c
from cubelet.ir import ops
from cubelet.ir.nodes import Effect, Function, Param
from cubelet.ir.queries import uses_planes
from cubelet.ir.types import Space
from cubelet.passes.capabilities import Capabilities
from cubelet.passes.coalescing import coalesce
from cubelet.passes.dead_code import remove_dead_code
from cubelet.passes.expand import expand
from cubelet.passes.loops import hoist_invariants, lower_counted_loops
from cubelet.passes.peeling import peel_strided_loops
from cubelet.passes.pipeline import checked, optimise
from cubelet.passes.sweeping import sweep
from cubelet.targets.apart import interruptible, is_large
from cubelet.targets.llvm.kernel import can_stop, write_kernel
from cubelet.targets.llvm.machine import Machine
from cubelet.targets.target import Artifact

# About what it costs to share a launch with other threads, in operations on a register.
_HANDOVER = 20_000


def _assemble(machine: Machine, text: str) -> bytes:
    with ctrl_c.held_back():
        return machine.assemble(text)


@dataclass(frozen=True)
class CpuTarget:
    machine: Machine

    @property
    def capabilities(self) -> Capabilities:
        return self.machine.capabilities

    @property
    def key(self) -> str:
        return self.machine.key

    def with_debug_names(self) -> CpuTarget:
        return self

    def compile(self, function: Function) -> Artifact:
        text, facts = self._lower(function)
        # A copy has none of LLVM's objects, which do not pickle.
        machine = dataclasses.replace(self.machine) if is_large(text) else self.machine
        return Artifact(interruptible(functools.partial(_assemble, machine), text), facts)

    def code(self, function: Function) -> str:
        return self._lower(function)[0]

    def _lower(self, function: Function) -> tuple[str, dict[str, int]]:
        function = checked(expand(optimise(function), self.capabilities))
        grid, span = function.grid, []
        kinds = [op.kind for op in function.body.walk()]
        if grid.cube_dim is None:
            span = [Param(grid.index, name, (0, grid.limit - 1)) for name in ("begin", "end")]
            grain = self.machine.lanes * self._registers_per_value(function)
            function, planes = checked(sweep(function, grain, *span)), 1 / self.machine.lanes
        else:
            grain, planes = 1, grid.planes
        function = hoist_invariants(coalesce(function, self.capabilities))
        function = checked(
            remove_dead_code(lower_counted_loops(checked(peel_strided_loops(function))))
        )
        # A loop may take any time, so two items of work are already worth sharing.
        unbounded = ops.FOR in kinds or ops.LOOP in kinds
        alone = grain if unbounded else max(grain, int(_HANDOVER / (planes * (len(kinds) + 1))))
        facts = {"grain": grain, "alone": alone, "brief": 0 if unbounded else alone}
        facts["stops"] = int(can_stop(function, span))
        return write_kernel(function, self.machine, span), facts

    def _registers_per_value(self, function: Function) -> int:
        """How many registers' worth of an `over` launch's units to run at once.

        A loop is as slow as its chain of dependent operations, unless other units' chains fill
        the gaps. Outside loops the processor overlaps successive planes by itself.
        """
        everything = list(function.body.walk())
        loops = [op for op in everything if op.kind in (ops.FOR, ops.LOOP)]
        scalar = any(
            op.kind.effects & Effect.WRITE and op.kind is not ops.STORE for op in everything
        )
        local = any(storage.memory.space is Space.LOCAL for storage in function.storage())
        if not loops or uses_planes(function) or scalar or local or len(everything) > 400:
            return 1
        words = max(sum(max(a.type.bits // 32, 1) for a in op.regions[0].arguments) for op in loops)
        # Without mask registers, a `while` loop's mask and its kept result crowd the others.
        masks = 2 * (not self.machine.cheap_masks and any(op.kind is ops.LOOP for op in loops))
        if 4 * (words + 1 + masks) <= self.machine.registers:
            return 4
        return 2 if 2 * (words + 1) <= self.machine.registers else 1
