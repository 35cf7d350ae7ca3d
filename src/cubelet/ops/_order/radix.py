"""Chooses how to sort lines, and sorts long ones in passes, from the lowest digit up.

A pass has three steps: count the digits in each chunk of a line, add up the counts to find where
each chunk's share of each digit ends, and move the elements there. No cube waits for another.
"""

from __future__ import annotations

from cubelet.devices.device import Device
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import i32
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.values.arithmetic import minimum
from cubelet.lang.values.atomics import atomic_add
from cubelet.lang.values.planes import sync_cube
from cubelet.lang.values.positions import CUBE_DIM, CUBE_POS, UNIT_POS
from cubelet.lang.values.storage import shared
from cubelet.ops._copies import copy_into
from cubelet.ops._launching import kernel_for
from cubelet.ops._numbers import count_type
from cubelet.ops._operands import Operand
from cubelet.ops._order import pairwise, serial, tiled
from cubelet.ops._order.keys import Order, digit_of, order_of
from cubelet.ops._order.lines import Lines
from cubelet.ops._planning import processors
from cubelet.ops._scan.call import sums_into
from cubelet.runtime.placement import place

# Neighbouring units count apart, so that equal keys do not all queue for one counter.
_COPIES = 8
# How many loads a unit has in flight while it counts.
_LOADS = 8
_MOST_TILES = 64


def _count(
    x: Tensor, counts: Tensor, chunk: int, shift: int, order: Comptime[Order], radix: Comptime[int]
) -> None:
    chunks = counts.shape[1] // radix
    line, part = divmod(CUBE_POS, chunks)
    bins, copy = shared(radix * _COPIES, i32), UNIT_POS % _COPIES
    for cell in range(UNIT_POS, radix * _COPIES, CUBE_DIM):
        bins[cell] = 0
    sync_cube()
    start, stop = part * chunk, minimum(x.shape[1], (part + 1) * chunk)
    whole = stop - (stop - start) % (_LOADS * CUBE_DIM)
    for first in range(start, whole, _LOADS * CUBE_DIM):
        for element in [x[line, first + k * CUBE_DIM + UNIT_POS] for k in unroll(range(_LOADS))]:
            atomic_add(bins, digit_of(order.key_of(element), shift, radix) * _COPIES + copy, 1)
    for i in range(whole + UNIT_POS, stop, CUBE_DIM):
        atomic_add(bins, digit_of(order.key_of(x[line, i]), shift, radix) * _COPIES + copy, 1)
    sync_cube()
    for digit in range(UNIT_POS, radix, CUBE_DIM):
        counts[line, digit * chunks + part] = sum(bins[digit * _COPIES + k] for k in range(_COPIES))


def _chunk(count: int, length: int, tile: int, device: Device) -> int:
    """How much of a line a cube takes in a pass: whole tiles, and enough cubes to even out."""
    cubes = processors(device) * (4 if device.is_simd else 16)
    chunks = -(-cubes // count)
    return tile * min(-(-length // (chunks * tile)), _MOST_TILES)


def _in_passes(
    source: Lines, target: Lines, bits: int, plan: serial.Plan | tiled.Plan, device: Device
) -> None:
    x, (count, length) = source.elements, source.shape
    chunk, shifts = _chunk(count, length, plan.tile, device), range(0, bits, plan.width)
    chunks = -(-length // chunk)
    ends = x.new((count, plan.radix * chunks), count_type(length))
    # The passes go back and forth between two sides, so that the last one ends on the target.
    sides = [target]
    if len(shifts) > 1:
        sides.append(Lines(x.new(x.shape), plan.labels and x.new(x.shape, plan.labels)))
    if len(shifts) > 2 and target.elements is None:
        sides[0] = Lines(x.new(x.shape), target.labels)
    units = device.plane_dim if isinstance(plan, serial.Plan) else plan.units
    counter = kernel_for(_count, (plan.order, plan.radix, units))[count * chunks, units]
    for left, shift in zip(reversed(range(len(shifts))), shifts, strict=True):
        side = sides[left % 2] if left else target
        counter(source.elements.value, ends.value, chunk, shift, plan.order, plan.radix)
        sums_into(ends, ends, 1)
        if isinstance(plan, serial.Plan):
            serial.move(source, side, ends, chunk, shift, plan)
        else:
            tiled.move(source, side, ends, chunk, shift, plan)
        source = side


def _is_short(length: int, bits: int) -> bool:
    """Whether comparing all pairs is less work than the passes are."""
    return length <= min(max(4 * bits, 32), pairwise.LONGEST)


def _plan(source: Lines, target: Lines, order: Order, device: Device) -> serial.Plan | tiled.Plan:
    labels = target.labels and (
        source.labels.dtype if source.labels else count_type(source.shape[1])
    )
    largest = serial.largest_plan if device.is_simd else tiled.largest_plan
    return largest(device, order, labels)


def sort_lines(source: Lines, target: Lines, order: Order, bits: int | None = None) -> None:
    """A stable sort of keys that differ only in their low `bits`. The two must not overlap."""
    if 0 in target.shape:
        return
    x, length = source.elements, source.shape[1]
    device, bits = place([x.whole]), order.bits if bits is None else max(min(bits, order.bits), 1)
    plan = _plan(source, target, order, device)
    if _is_short(length, bits):
        pairwise.sort_lines(source, target, order, device)
    elif length <= plan.tile and isinstance(plan, serial.Plan):
        serial.sort_lines(source, target, plan)
    elif length <= plan.tile and isinstance(plan, tiled.Plan):
        tiled.sort_lines(source, target, bits, plan, device)
    elif target.shape == source.shape:
        _in_passes(source, target, bits, plan, device)
    else:
        whole = Lines(x.new(x.shape), plan.labels and x.new(x.shape, plan.labels))
        _in_passes(source, whole, bits, plan, device)
        for wanted, found in zip(target, whole, strict=True):
            if wanted is not None:
                copy_into(wanted, found.narrow(1, 0, target.shape[1]))


def sort_pairs(keys: Operand, bits: int, labels: Operand | None = None) -> tuple[Operand, Operand]:
    """A vector of integers from 0 to below `2**bits` in stable order, and each one's label.

    Without labels, that is where it was.
    """
    dtype = labels.dtype if labels else count_type(keys.size)
    found = keys.new(keys.shape), keys.new(keys.shape, dtype)
    source, target = (Lines(*(x and x.expand(0) for x in pair)) for pair in ((keys, labels), found))
    sort_lines(source, target, order_of(keys.dtype), bits)
    return found
