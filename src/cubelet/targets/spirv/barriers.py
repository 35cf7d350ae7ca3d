"""Finds the cube barriers that need not order tensors.

NVIDIA's driver follows a barrier that does with a fence, which slows a loop over tiles by a tenth.
Until a kernel writes a tensor, all that its barriers owe to tensors is that those reads come before
the later writes. One barrier after the last of them does that.
"""

from __future__ import annotations

from cubelet.ir import ops
from cubelet.ir.nodes import Block, Effect, Function, Op
from cubelet.ir.queries import is_cube_barrier
from cubelet.ir.types import Space
from cubelet.targets.spirv.header import FAULT_CLAIM, FAULT_RECORD


class Barriers:
    """`light` ones order only shared memory. A whole one must follow each operation in `closed`."""

    def __init__(self, function: Function) -> None:
        self.light: set[Op] = set()
        self.closed: set[Op] = set()
        self._start(function.body)

    def _start(self, block: Block) -> None:
        """Nothing is published before this block. If it has a barrier, every unit runs it."""
        last = None
        for op in block.ops:
            if any(map(_publishes, op.walk())):
                for region in op.regions if op.kind is ops.IF else ():
                    self._start(region)
                break
            if found := set(filter(is_cube_barrier, op.walk())):
                self.light |= found
                last = op
        if last in self.light:
            self.light.remove(last)
        elif last is not None:
            self.closed.add(last)


def _publishes(op: Op) -> bool:
    """Whether it writes a tensor or is an atomic. Only the host reads a fault's record."""
    if Effect.WRITE not in op.kind.effects:
        return False
    if op.kind in (ops.STORE, ops.ATOMIC) and op.operands[0] in (FAULT_CLAIM, FAULT_RECORD):
        return False
    return op.kind is not ops.STORE or op.operands[0].memory.space is Space.GLOBAL
