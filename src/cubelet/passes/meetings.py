"""The rule that all the units of a scope reach each operation that they do together."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from cubelet.errors import CompileError
from cubelet.ir import ops
from cubelet.ir.attributes import Scope
from cubelet.ir.nodes import Block, Function, Op
from cubelet.ir.queries import is_cube_barrier, is_role, meets
from cubelet.ir.tiles import MEET, Meeting
from cubelet.passes.uniformity import Level, Uniformity


def _meetings(block: Block, around: Sequence[Op]) -> Iterator[tuple[Op, Sequence[Op]]]:
    for op in block.ops:
        if meets(op):
            yield op, around
        for region in op.regions:
            yield from _meetings(region, [*around, op])


def _scope(op: Op) -> Scope:
    return Scope.CUBE if is_cube_barrier(op) else op.detail(Meeting).scope


def missed_meeting(function: Function, diverging: Collection[Op] = ()) -> tuple[Op, Op] | None:
    """One that some units might miss, and what stands around it; or itself, for its operands."""
    found = list(_meetings(function.body, ()))
    levels = Uniformity(function, diverging) if found else None
    for op, around in found:
        assert levels is not None
        scope = _scope(op)
        allowed = Level.PLANE if scope is Scope.PLANE else Level.CUBE
        for outer in around:
            if levels.control(outer) > allowed and not (scope is Scope.GROUP and is_role(outer)):
                return op, outer
        if levels.of(op.operands) > allowed:
            return op, op
    return None


def check_meetings(function: Function) -> None:
    if (found := missed_meeting(function)) is None:
        return
    (op, outer), scope = found, _scope(found[0])
    what = op.detail(Meeting).what if op.kind is MEET else "this barrier"
    if outer is op:
        raise CompileError(
            f"{what} needs values that are the same for every unit of the {scope}",
            "compute them from arguments and CUBE_POS"
            + (" or PLANE_POS" if scope is Scope.PLANE else "")
            + ", or vouch for them with cb.assume_uniform",
            op.span,
        )
    line = f" on line {outer.span.visible()[0].line}" if outer.span else ""
    raise CompileError(
        f"some units of the {scope} may not "
        + (f"take part in {what}" if op.kind is MEET else f"reach {what}"),
        "a role has only some of the cube's planes; use cb.sync_group()"
        if is_role(outer)
        else f"the {'branch' if outer.kind is ops.IF else 'loop'}{line} is not the same for "
        f"every unit; move {'this' if op.kind is MEET else 'the barrier'} out of it and keep units "
        "from returning early, or vouch for its condition with cb.assume_uniform",
        op.span,
    )


def drop_meetings(function: Function) -> Function:
    """Works in place, on a function that nothing else holds."""
    for block in (function.body, *(r for op in function.body.walk() for r in op.regions)):
        block.ops = [op for op in block.ops if op.kind is not MEET]
    return function
