"""The passes that every target starts with."""

from __future__ import annotations

import os

from cubelet.errors import LaunchError
from cubelet.ir.fragments import Fragment
from cubelet.ir.nodes import Function
from cubelet.ir.types import Space
from cubelet.ir.verifier import verify
from cubelet.passes.capabilities import Capabilities
from cubelet.passes.escape import escape_after_faults
from cubelet.passes.meetings import drop_meetings
from cubelet.passes.simplify import fuse_multiply_add, simplify

_LOCAL_BYTES = 1 << 16


def checked(function: Function) -> Function:
    """Verify a pass's result if `CUBELET_VERIFY` is set."""
    if os.environ.get("CUBELET_VERIFY"):
        verify(function)
    return function


def optimise(function: Function, *, reassociates: bool = False) -> Function:
    """The target-independent form of a kernel. `function` is left as it was."""
    function = checked(fuse_multiply_add(checked(simplify(function)), reassociates))
    return checked(drop_meetings(escape_after_faults(function)))


def check_storage(function: Function, target: Capabilities) -> None:
    made = (value.type for op in function.body.walk() for value in op.results)
    reserves = target.matrices.flexible and any(isinstance(t, Fragment) and t.cube for t in made)
    shared = target.shared_bytes - (target.matrices.reserved_bytes if reserves else 0)
    for space, limit in ((Space.SHARED, shared), (Space.LOCAL, _LOCAL_BYTES)):
        arrays = [storage for storage in function.storage() if storage.memory.space is space]
        # Each array is counted with the padding that a driver may put after it.
        total = sum(
            -(-storage.nbytes // storage.alignment) * storage.alignment for storage in arrays
        )
        if total > limit:
            largest, name = max(arrays, key=lambda storage: storage.nbytes), space.value
            use = next(op for op in function.body.walk() if largest in op.operands)
            raise LaunchError(
                f"the kernel uses {total} bytes of {name} memory, but this device has {limit}",
                f"make the {name} arrays smaller; each inlined or unrolled cb.{name} is its own",
                use.span,
            )
