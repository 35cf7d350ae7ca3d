"""Spells plane operations and barriers, and keeps the mask of the active lanes that they need.

A warp's threads part and meet as they like, so `__activemask()` may be any part of the lanes that
took the same branches. Those are counted with a ballot at each branch and loop that divides a plane
and has a plane operation inside. An operation then waits for all the lanes of its mask.
"""

from __future__ import annotations

from collections.abc import Callable

from cubelet.errors import CompileError
from cubelet.ir import ops, reference, types
from cubelet.ir.attributes import Reduction, Scope
from cubelet.ir.nodes import Block, Effect, Function, Op, Operation, const
from cubelet.ir.products import PLANE_PRODUCT
from cubelet.ir.queries import is_cube_barrier
from cubelet.ir.tiles import Group
from cubelet.ir.types import U32
from cubelet.passes.uniformity import Level, Uniformity
from cubelet.targets.clike.printer import Spelling
from cubelet.targets.cuda.arithmetic import wrapping
from cubelet.targets.cuda.profile import PLANE_DIM
from cubelet.targets.cuda.values import INLINE, Values, held

LANE = f"threadIdx.x % {PLANE_DIM}"

_BEFORE = f"""\
// The nearest lane of the mask below this one, or else this one.
{INLINE} u32 lane_before(u32 mask) {{
    const u32 lane = {LANE}, below = mask & ((1u << lane) - 1);
    return below ? 31 - __clz(below) : lane;
}}"""
_INCLUSIVE = f"""\
template <class T, class F> {INLINE} T plane_inclusive(u32 mask, T v, F combine) {{
    const u32 lane = {LANE};
    u32 from = lane_before(mask);
    for (u32 reach = 1; reach < 32; reach *= 2) {{
        if (mask == ~0u) from = lane < reach ? lane : lane - reach;
        const T other = __shfl_sync(mask, v, from);
        if (from != lane) v = combine(other, v);
        if (mask != ~0u) {{
            const u32 further = __shfl_sync(mask, from, from);
            from = further == from ? lane : further;
        }}
    }}
    return v;
}}"""
_EXCLUSIVE = f"""\
template <class T, class F> {INLINE} T plane_exclusive(u32 mask, T v, F combine, T none) {{
    const u32 from = lane_before(mask);
    v = __shfl_sync(mask, plane_inclusive(mask, v, combine), from);
    return from == {LANE} ? none : v;
}}"""
_REDUCE = f"""\
template <class T, class F> {INLINE} T plane_reduce(u32 mask, T v, F combine) {{
    if (mask != ~0u) return __shfl_sync(mask, plane_inclusive(mask, v, combine), 31 - __clz(mask));
    for (u32 reach = 16; reach; reach /= 2) v = combine(v, __shfl_xor_sync(mask, v, reach));
    return v;
}}"""
_HELPERS = {
    ops.PLANE_INCLUSIVE: (_BEFORE, _INCLUSIVE),
    ops.PLANE_EXCLUSIVE: (_BEFORE, _INCLUSIVE, _EXCLUSIVE),
    ops.PLANE_REDUCE: (_BEFORE, _INCLUSIVE, _REDUCE),
}
_GROUP_BARRIERS = 15
_ARITHMETIC = {Reduction.SUM: ops.ADD, Reduction.PROD: ops.MUL}


def _needs_mask(op: Op) -> bool:
    convergent = op.kind.effects is Effect.CONVERGENT and op.kind not in (
        ops.ASSUME_UNIFORM,
        PLANE_PRODUCT,
    )
    return convergent or (op.kind is ops.BARRIER and op.attribute is Scope.PLANE)


class PlanarValues(Values):
    """`mask` is the text of the active lanes' mask, wherever an operation needs it."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self._users = _mask_users(function.body)
        self._levels = Uniformity(function) if self._users else None
        self._masks: dict[Block, str] = {}
        self._shrinking: set[Block] = set()
        self._groups: dict[Group, int] = {}
        self.before_barrier: Callable[[], None] = lambda: None
        # A statement with which a block starts.
        self.openings: dict[Block, str] = {}
        whole, rest = divmod(function.grid.units, PLANE_DIM)
        self.mask = f"{(1 << (rest or PLANE_DIM)) - 1:#x}u"
        if whole and rest:
            self.mask = f"(threadIdx.x < {whole * PLANE_DIM} ? ~0u : {self.mask})"
        self.spellings |= self._spellings()

    def begin(self, op: Op) -> None:
        super().begin(op)
        if not op.regions or op not in self._users or self._levels is None:
            return
        if self._levels.control(op) is not Level.UNIT:
            return
        if op.kind is ops.IF:
            taken = self.define("active", U32, self._ballot(self[op.operands[0]]))
            masks = taken, f"({self.mask} & ~{taken})"
            self._masks.update(zip(op.regions, masks, strict=True))
        else:
            name = self._masks[op.regions[0]] = self.names.fresh("active")
            self.line(self.variable(name, U32, self.mask))
            self._shrinking.add(op.regions[0])

    def block(self, block: Block) -> None:
        outer, self.mask = self.mask, self._masks.get(block, self.mask)
        if block in self.openings:
            self.line(self.openings[block])
        super().block(block)
        if block in self._shrinking:
            self.line(f"{self.mask} = {self._ballot(self[block.yields[0]])};")
        self.mask = outer

    def _ballot(self, vote: str) -> str:
        return f"__ballot_sync({self.mask}, {vote})"

    def _read(self, op: Op, value: str, lane: str | None = None) -> str:
        value = f"i32({value})" if op.result.type.bits < 32 else value
        return f"__shfl_sync({self.mask}, {value}, {lane or f'__ffs({self.mask}) - 1'})"

    def _combine(self, op: Op, value: str) -> str:
        how, type = op.detail(Reduction), held(op.result.type)
        name = "add" if how is Reduction.SUM else str(how).removeprefix("fast_")
        if op.kind is ops.PLANE_REDUCE and type in (types.I32, U32) and how is not Reduction.PROD:
            return f"__reduce_{name}_sync({self.mask}, {value})"
        self.require(*_HELPERS[op.kind])
        both = wrapping(_ARITHMETIC[how], type, "a", "b") if how in _ARITHMETIC else f"{name}(a, b)"
        arguments = [self.mask, value, f"[]({type} a, {type} b) {{ return {both}; }}"]
        if op.kind is ops.PLANE_EXCLUSIVE:
            arguments.append(self[const(type, reference.identity(how, type))])
        return f"{op.kind.name}({', '.join(arguments)})"

    def _barrier(self, op: Op) -> list[str]:
        if op.attribute is Scope.PLANE:
            self.line(f"__syncwarp({self.mask});")
            return []
        self.before_barrier()
        if is_cube_barrier(op):
            self.line("__syncthreads();")
        else:
            group = op.detail(Group)
            number = self._groups.setdefault(group, len(self._groups) + 1)
            if number > _GROUP_BARRIERS:
                raise CompileError(
                    f"over {_GROUP_BARRIERS} groups of planes use barriers", None, op.span
                )
            self.line(
                f'asm volatile("bar.sync {number}, {group.planes * PLANE_DIM};" ::: "memory");'
            )
        return []

    def _spellings(self) -> dict[Operation, Spelling]:
        return {
            **dict.fromkeys((ops.PLANE_SHUFFLE, ops.PLANE_FIRST), self._read),
            **dict.fromkeys(_HELPERS, self._combine),
            ops.PLANE_ELECT: lambda op: f"{LANE} == __ffs({self.mask}) - 1",
            ops.PLANE_ANY: lambda op, vote: f"__any_sync({self.mask}, {vote})",
            ops.PLANE_BALLOT: lambda op, vote: [self._ballot(vote), "0u", "0u", "0u"],
            ops.BARRIER: self._barrier,
        }


def _mask_users(block: Block) -> set[Op]:
    """The operations that need the mask, and those around them."""
    users: set[Op] = set()
    for op in reversed(list(block.walk())):
        if _needs_mask(op) or any(not users.isdisjoint(region.ops) for region in op.regions):
            users.add(op)
    return users
