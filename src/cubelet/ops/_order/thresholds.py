"""How one cube finds the key of a given rank, and keeps the keys that come no later."""

from __future__ import annotations

from collections.abc import Callable

from cubelet.lang.annotations import Tensor
from cubelet.lang.dtypes import i32
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import minimum, where
from cubelet.lang.values.atomics import atomic_add
from cubelet.lang.values.casts import cast
from cubelet.lang.values.planes import (
    assume_uniform,
    plane_any,
    plane_broadcast,
    plane_exclusive_sum,
    plane_inclusive_sum,
    plane_sum,
    sync_cube,
)
from cubelet.lang.values.positions import (
    CUBE_DIM,
    PLANE_COUNT,
    PLANE_DIM,
    PLANE_POS,
    UNIT_POS,
    UNIT_POS_PLANE,
)
from cubelet.ops._order.keys import Order, digit_of
from cubelet.std.cubes import cube_exclusive_sum

WIDTH = 8
RADIX = 1 << WIDTH

# Functions of where a plane's lanes start, so that the compiler sees that they read neighbours.
_Keys = Callable[[Dynamic], Dynamic]
_Keep = Callable[[Dynamic, Dynamic], None]


@func
def _stretch(count: Dynamic) -> Dynamic:
    """The steps of this plane, which takes a contiguous share."""
    share = (count + CUBE_DIM - 1) // CUBE_DIM * PLANE_DIM
    return range(PLANE_POS * share, minimum((PLANE_POS + 1) * share, count), PLANE_DIM)


@func
def digit_holding(rank: Dynamic, bins: Tensor) -> tuple[Dynamic, Dynamic, Dynamic]:
    """The digit of the key that has this rank from 1, its rank there, and that digit's count."""
    first, here = 0, bins[UNIT_POS_PLANE]
    while (total := plane_sum(here)) < rank:
        rank, first = rank - total, first + PLANE_DIM
        here = bins[first + UNIT_POS_PLANE]
    through = plane_inclusive_sum(here)
    lane = plane_sum(where(through < rank, 1, 0))
    return first + lane, rank - plane_broadcast(through - here, lane), plane_broadcast(here, lane)


@func
def _threshold(
    keys: _Keys, count: Dynamic, wanted: Dynamic, bound: Dynamic, bins: Tensor, order: Order
) -> tuple[Dynamic, Dynamic, Dynamic]:
    """Radix selection: the keys wanted are those below a range, and the first so many inside it."""
    for turn in unroll(range(bins.shape[0])):
        for digit in range(UNIT_POS, RADIX, CUBE_DIM):
            bins[turn, digit] = 0
    sync_cube()
    low, high, ties = order.unsigned(0), order.unsigned(bound), i32(wanted)
    for turn in range(bins.shape[0]):
        shift = WIDTH * (bins.shape[0] - 1 - turn)
        for first in _stretch(count):
            if first + UNIT_POS_PLANE < count:
                key = keys(first)
                if key - low <= high - low:
                    atomic_add(bins[turn], digit_of(key, shift, RADIX), 1)
        sync_cube()
        digit, ties, inside = digit_holding(ties, bins[turn])
        step = order.unsigned(1) << cast(shift, order.unsigned)
        low += cast(digit, order.unsigned) * step
        high = minimum(high, low + (step - 1))
        if assume_uniform(inside == ties):
            break
    return low, high, ties


@func
def select(
    keys: _Keys,
    keep: _Keep,
    count: Dynamic,
    wanted: Dynamic,
    bound: Dynamic,
    bins: Tensor,
    order: Order,
) -> Dynamic:
    """Keep the first keys in order, none of which is above `bound`, and give a tighter bound."""
    low, high, ties = _threshold(keys, count, wanted, bound, bins, order)
    keep_up_to(keys, keep, count, low, high, ties)
    return high


@func
def keep_up_to(
    keys: _Keys, keep: _Keep, count: Dynamic, low: Dynamic, high: Dynamic, ties: Dynamic
) -> None:
    """Keep the keys below a range, and the first `ties` of those inside it, in their old order."""

    def classes(first: Dynamic) -> tuple[Dynamic, Dynamic]:
        is_below, is_inside = False, False
        if first + UNIT_POS_PLANE < count:
            key = keys(first)
            is_below, is_inside = key < low, key - low <= high - low
        return i32(is_below), i32(is_inside)

    below, inside = i32(0), i32(0)
    if PLANE_COUNT > 1:
        for first in _stretch(count):
            is_below, is_inside = classes(first)
            below, inside = below + is_below, inside + is_inside
        below, inside = (plane_broadcast(cube_exclusive_sum(n), 0) for n in (below, inside))
    for first in _stretch(count):
        is_below, is_inside = classes(first)
        # One sum serves both, as a plane has far fewer than 2**16 lanes.
        both = is_below | where(inside < ties, is_inside << 16, 0)
        if plane_any(both != 0):
            before, total = plane_exclusive_sum(both), plane_sum(both)
            tied = inside + (before >> 16)
            if is_below | is_inside & (tied < ties):
                keep(first, below + (before & 0xFFFF) + minimum(tied, ties))
            below, inside = below + (total & 0xFFFF), inside + (total >> 16)
