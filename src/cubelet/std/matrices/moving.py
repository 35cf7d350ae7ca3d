"""Chooses how a matrix is held, and moves its elements between the ways."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cubelet.ir.tiles import Group
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType, lowered
from cubelet.lang.trace import Dynamic, current
from cubelet.std.matrices.fixed import Bouncing, products_into
from cubelet.std.matrices.flexible import Flexible, products_for
from cubelet.std.matrices.groups import barrier, meet
from cubelet.std.matrices.holding import Held, Holding, Parts
from cubelet.std.matrices.indices import sharing
from cubelet.std.matrices.spread import Spread
from cubelet.std.matrices.tiles import scratch


def holding_of(shape: tuple[int, int], dtype: DType, role: str, group: Group | None) -> Holding:
    trace, key = current(), (Holding, shape, dtype, role, group)
    if key not in trace.scratch:
        sums = role == "acc" and shape[1] > 1 and dtype in (dtypes.f32, dtypes.i32)
        way: type[Holding] = Bouncing if sums and products_into(lowered(dtype)) else Spread
        way = Flexible if dtype.itemsize <= 4 and products_for(group) else way
        trace.scratch[key] = way(shape, dtype, role, group)
    found: Holding = trace.scratch[key]
    return found


def moved(held: Held, new: Holding) -> Parts:
    """The same elements, held another way."""
    old, parts = held
    if new.matches(old):
        bounces = isinstance(old, Spread) and isinstance(new, Spread) and type(old) is not type(new)
        return new.each(lambda value: value, [held], placed=False) if bounces else parts
    with sharing():
        tile = scratch("move", old.group, old.shape, old.dtype, False)
    meet(old.group, "changing a matrix's role")
    old.write(parts, tile)
    barrier(old.group)
    parts = new.read(tile)
    barrier(old.group)
    return parts


def _spread(held: Held, like: Spread) -> Held:
    """An operand in the pattern of `like`."""
    (holding, _), group = held, like.group
    if like.matches(holding):
        return held
    if holding.shape != like.shape:
        column, holding = (
            Spread(shape, holding.dtype, "acc", group) for shape in (holding.shape, like.shape)
        )
        held = holding, holding.each(lambda v: v, [(column, moved(held, column))], placed=False)
    result = Spread(like.shape, holding.dtype, like.role, group)
    return result, moved(held, result)


def combined(
    result: Holding, function: Callable[..., Dynamic], operands: Sequence[Held], *, placed: bool
) -> Parts:
    """`result.each`, for operands that are held in any way."""
    if all(result.matches(holding) for holding, _ in operands):
        return result.each(function, operands, placed=placed)
    work = Spread(result.shape, result.dtype, result.role, result.group)
    parts = work.each(function, [_spread(held, work) for held in operands], placed=placed)
    return moved((work, parts), result)
