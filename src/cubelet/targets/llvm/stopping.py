"""Where a kernel looks at the flag that asks it to stop, which Ctrl-C sets.

The flag's address follows the arguments, and only a kernel that looks at it needs one.
"""

from __future__ import annotations

from cubelet.ir import ops
from cubelet.ir.attributes import LoopNote
from cubelet.ir.nodes import Op
from cubelet.targets.llvm.text import Operand, Writer, number, zero

# Beside this many operations, one more costs nothing that could be measured.
_LONG_BODY = 512


def may_run_long(loop: Op) -> bool:
    """False for a short counted loop over memory.

    That is where kernels spend their time, and its 32-bit counter ends it soon enough.
    """
    (body,) = loop.regions
    kinds = [op.kind for op in body.walk()]
    # A lowered `for` has its counter first.
    wide = any(counter.type.bits == 64 for counter in body.arguments[:1])
    over_memory = ops.LOAD in kinds or ops.STORE in kinds
    short = ops.LOOP not in kinds and len(kinds) < _LONG_BODY
    return loop.attribute is LoopNote.WHILE or wide or not (over_memory and short)


class Stopping:
    """`label` is the block that a stopped kernel goes to, and `flag` is set at its start."""

    flag: Operand

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.label = writer.label("stopped")

    def look(self) -> None:
        writer = self._writer
        asked = writer.value(number(0), f"load atomic i32, {self.flag} monotonic, align 4")
        going = writer.label("going")
        writer.branch(writer.compare("icmp ne", asked, zero(asked)), self.label, going, rarely=True)
        writer.start(going)
