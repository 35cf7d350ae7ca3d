"""Finds the first k elements of each line in order, without sorting the rest.

A cube takes a chunk of a line and keeps k of it, in their old order, until few enough are left to
sort. It first finds the least key of each short block. The k blocks that come first by that key
hold all the elements wanted, so only they are read again, whatever the keys are.
"""

from __future__ import annotations

from dataclasses import dataclass

from cubelet.devices.device import Device
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import i32
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import minimum, where
from cubelet.lang.values.planes import (
    plane_min,
    sync_cube,
)
from cubelet.lang.values.positions import (
    CUBE_POS,
    PLANE_COUNT,
    PLANE_DIM,
    PLANE_POS,
    UNIT_POS_PLANE,
)
from cubelet.lang.values.storage import shared
from cubelet.ops._numbers import count_type
from cubelet.ops._order import narrowing, pairwise, rounds
from cubelet.ops._order.keys import Order
from cubelet.ops._order.lines import Lines, cube_units, launch
from cubelet.ops._order.radix import sort_lines
from cubelet.ops._order.thresholds import RADIX, WIDTH, select
from cubelet.runtime.placement import place

_MOST_BLOCKS = 2048
# How many loads a unit has in flight while it reads the blocks.
_LOADS = 8
# On a GPU, one plane takes a chunk of up to this many elements for each lane.
_PLANE_STEPS = 32


@dataclass(frozen=True)
class _Plan:
    order: Order
    # The length of a block, or None if k blocks would be much of the chunk.
    block: int | None
    most_blocks: int


@func
def _find_least(x: Tensor, least: Tensor, block: int, order: Order) -> None:
    steps = block // PLANE_DIM
    group = max(_LOADS // steps, 1)

    def record(number: Dynamic, keys: list[Dynamic]) -> None:
        key = plane_min(min(keys))
        if UNIT_POS_PLANE == 0:
            least[number] = key

    whole = len(x) // (group * block) * group
    for first in range(PLANE_POS * group, whole, PLANE_COUNT * group):
        start = first * block + UNIT_POS_PLANE
        keys = [order.key_of(x[start + k * PLANE_DIM]) for k in range(group * steps)]
        for k in unroll(range(group)):
            record(first + k, keys[k * steps : (k + 1) * steps])
    for number in range(whole + PLANE_POS, (len(x) + block - 1) // block, PLANE_COUNT):
        key = order.unsigned(order.last)
        stop = minimum(len(x), (number + 1) * block)
        for i in range(number * block + UNIT_POS_PLANE, stop, PLANE_DIM):
            key = minimum(key, order.key_of(x[i]))
        record(number, [key])


def _keep_first(
    source: Lines, target: Lines, chunks: int, chunk: int, k: int, plan: Comptime[_Plan]
) -> None:
    order, block = plan.order, plan.block
    line, part = divmod(CUBE_POS, chunks)
    x = source.elements[line, part * chunk : (part + 1) * chunk]
    count, wanted, bound = len(x), minimum(k, len(x)), order.unsigned(order.last)
    bins = shared((-(-order.bits // WIDTH), RADIX), i32)
    if block is not None:
        least = shared(plan.most_blocks, order.unsigned)
        chosen = shared(plan.most_blocks // 2, i32)
        _find_least(x, least, block, order)

        def choose(first: Dynamic, place: Dynamic) -> None:
            chosen[place] = i32(first + UNIT_POS_PLANE)

        blocks = (count + block - 1) // block
        taken = minimum(wanted, blocks)
        tighter = select(
            lambda first: least[first + UNIT_POS_PLANE], choose, blocks, taken, bound, bins, order
        )
        bound = where(taken == wanted, tighter, bound)
        sync_cube()
        count = (taken - 1) * block + minimum(block, count - chosen[taken - 1] * block)

    def position(first: Dynamic) -> Dynamic:
        start = first if block is None else chosen[first // block] * block + first % block
        return start + UNIT_POS_PLANE

    def keep(first: Dynamic, place: Dynamic) -> None:
        at = position(first)
        target.put(line, part * k + place, x[at], source.label(line, part * chunk + at))

    select(lambda first: order.key_of(x[position(first)]), keep, count, wanted, bound, bins, order)


def _blocks(device: Device, order: Order) -> tuple[int, int]:
    """A block's length, and how many of them a chunk has at most."""
    left = device.max_shared_bytes - 4 * RADIX * -(-order.bits // WIDTH) - 1024
    fits = left // (order.unsigned.itemsize + 2)
    return max(64 if device.is_simd else 32, device.plane_dim), min(_MOST_BLOCKS, fits)


def _units(chunk: int, device: Device) -> int:
    alone = device.is_simd or chunk <= _PLANE_STEPS * device.plane_dim
    return device.plane_dim if alone else cube_units(device)


def _is_few(k: int, length: int, device: Device) -> bool:
    """Whether k reads of a cached line beat both selecting by digits and comparing all pairs."""
    return k <= 16 and k * length <= 4096 and length >= max(4 * k, device.plane_dim // 2)


def first_of_lines(source: Lines, target: Lines, order: Order) -> None:
    """What `sort_lines` gives for a target with shorter rows. It must not be empty."""
    x, (count, k) = source.elements, target.shape
    device, labels = place([x.whole]), count_type(source.shape[1])
    block, most_blocks = _blocks(device, order)
    while (length := source.shape[1]) > pairwise.LONGEST and not _is_few(k, length, device):
        chunk = -(-length // -(-length // (block * most_blocks)))
        if 2 * k > chunk:
            if 2 * k <= length:
                kept = Lines(x.new(target.shape), x.new(target.shape, labels))
                narrowing.keep_first(source, kept, order, device)
                source = kept
            break
        chunks = -(-length // chunk)
        shape = count, (chunks - 1) * k + min(k, length - (chunks - 1) * chunk)
        kept = Lines(x.new(shape), x.new(shape, labels))
        plan = _Plan(order, block if 2 * k * block <= chunk else None, most_blocks)
        units = _units(chunk, device)
        launch(_keep_first, count * chunks, units, plan, source, kept, chunks, chunk, k)
        source = kept
    if _is_few(k, length, device):
        rounds.pick(source, target, order, device)
    else:
        sort_lines(source, target, order)
