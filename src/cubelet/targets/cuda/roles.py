"""Moves registers from the roles that only copy to those that multiply, on cards that can."""

from __future__ import annotations

from cubelet.ir import ops
from cubelet.ir.nodes import Block, Function
from cubelet.ir.products import GROUP_PLANES, GROUP_PRODUCT
from cubelet.ir.queries import is_role
from cubelet.ir.tiles import Group

_REGISTERS, _MOST_EACH, _GRAIN = 1 << 16, 240, 8
# What a role needs if it only starts copies, and if it also makes them itself.
_FEW, _SOME = 40, 88


def registers_at_start(function: Function) -> int:
    return _REGISTERS // function.grid.units // _GRAIN * _GRAIN


def _last_roles(block: Block) -> dict[Block, Group]:
    """Nothing may follow the roles, since the code there would need its registers back."""
    if not block.ops or not is_role(last := block.ops[-1]):
        return {}
    test = last.operands[0].op
    assert test is not None
    return {last.regions[0]: test.detail(Group), **_last_roles(last.regions[1])}


def register_moves(function: Function) -> dict[Block, str]:
    """The statement with which each role starts."""
    roles, start = _last_roles(function.body), registers_at_start(function)
    planes = [group.planes for group in roles.values()]
    if start >= _MOST_EACH or sum(planes) != function.grid.planes:
        return {}
    kinds = {block: {op.kind for op in block.walk()} for block in roles}
    light = {
        b: _SOME if ops.LOAD in kinds[b] else _FEW for b in roles if GROUP_PRODUCT not in kinds[b]
    }
    if (
        any(n % GROUP_PLANES for n in planes)
        or not 0 < len(light) < len(roles)
        or max(light.values()) >= start
    ):
        return {}
    left = start * sum(planes) - sum(count * roles[block].planes for block, count in light.items())
    heavy = left // sum(group.planes for block, group in roles.items() if block not in light)
    heavy = min(heavy // _GRAIN * _GRAIN, _MOST_EACH)
    return {
        block: f'asm volatile("setmaxnreg.{"dec" if block in light else "inc"}.sync.aligned.u32 '
        f'{light.get(block, heavy)};");'
        for block in roles
    }
