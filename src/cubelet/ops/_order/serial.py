"""Radix sorting for a CPU: a cube of one unit deals the elements out, one after another."""

from __future__ import annotations

from dataclasses import dataclass

from cubelet.devices.device import Device
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import DType, i32, u16
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum, minimum
from cubelet.lang.values.casts import cast
from cubelet.lang.values.positions import CUBE_POS
from cubelet.lang.values.storage import shared
from cubelet.ops._order.keys import Order, digit_of
from cubelet.ops._order.lines import Lines, launch

_WIDTH = 8
_RADIX = 1 << _WIDTH
_LONGEST = 16384
# A cache line of 32-bit elements.
_RUN = 16


@dataclass(frozen=True)
class Plan:
    order: Order
    labels: DType | None
    # The longest line that a cube sorts by itself.
    tile: int
    width: int = _WIDTH
    radix: int = _RADIX


def largest_plan(device: Device, order: Order, labels: DType | None) -> Plan:
    counters = 4 * _RADIX * -(-order.bits // _WIDTH)
    fits = (device.max_shared_bytes - counters - 256) // (2 * (order.unsigned.itemsize + 2))
    return Plan(order, labels, min(_LONGEST, fits))


def _sort(source: Lines, target: Lines, plan: Comptime[Plan]) -> None:
    """All passes over a line, in cache. A digit that all keys share takes no pass."""
    order, x, length = plan.order, source.elements[CUBE_POS], source.shape[1]
    passes = -(-order.bits // _WIDTH)
    counts = shared((passes, _RADIX), i32)
    keys, origins = shared((2, plan.tile), order.unsigned), shared((2, plan.tile), u16)
    for turn in unroll(range(passes)):
        for digit in range(_RADIX):
            counts[turn, digit] = 0
    for i in range(length):
        keys[0, i], origins[0, i] = (key := order.key_of(x[i])), u16(i)
        for turn in unroll(range(passes)):
            counts[turn, digit_of(key, turn * _WIDTH, _RADIX)] += 1
    side = 0
    for turn in range(passes):
        free, shift = counts[turn], turn * _WIDTH
        if free[digit_of(keys[side, 0], shift, _RADIX)] < length:
            start = i32(0)
            for digit in range(_RADIX):
                free[digit], start = start, start + free[digit]
            for i in range(length):
                key, origin = keys[side, i], origins[side, i]
                place = free[digit := digit_of(key, shift, _RADIX)]
                free[digit] = place + 1
                keys[1 - side, place], origins[1 - side, place] = key, origin
            side = 1 - side
    for place in range(target.shape[1]):
        origin = i32(origins[side, place])
        target.put(CUBE_POS, place, x[origin], source.label(CUBE_POS, origin))


def _move(
    source: Lines, target: Lines, ends: Tensor, chunk: int, shift: int, plan: Comptime[Plan]
) -> None:
    """One pass over one chunk of a line.

    Each digit's elements gather in a run before they go out. Written singly, evenly spread keys
    would have their places a power of two apart, and evict each other from the cache.
    """
    order, chunks = plan.order, ends.shape[1] // _RADIX
    line, part = divmod(CUBE_POS, chunks)
    starts, free = shared(_RADIX, ends.dtype), shared(_RADIX, ends.dtype)
    runs = Lines(*[None if x is None else shared((_RADIX, _RUN), x.dtype) for x in target])

    def send(digit: Dynamic, slot: Dynamic, place: Dynamic) -> None:
        target.put(line, place, *[None if run is None else run[digit, slot] for run in runs])

    def send_rest(digit: Dynamic, first: Dynamic) -> None:
        for place in range(maximum(first, starts[digit]), free[digit]):
            send(digit, place & _RUN - 1, place)

    for digit in range(_RADIX):
        cell = digit * chunks + part
        starts[digit] = free[digit] = ends[line, cell - 1] if cell else 0
    for i in range(part * chunk, minimum(source.shape[1], (part + 1) * chunk)):
        element = source.elements[line, i]
        place = free[digit := digit_of(order.key_of(element), shift, _RADIX)]
        free[digit] = place + 1
        runs.put(digit, place & _RUN - 1, element, source.label(line, i))
        if place & _RUN - 1 == _RUN - 1:
            first = cast(place - (_RUN - 1), int)
            if first < starts[digit]:
                send_rest(digit, first)
            else:
                for slot in unroll(range(_RUN)):
                    send(digit, slot, first + slot)
    for digit in range(_RADIX):
        send_rest(digit, free[digit] & -_RUN)


def sort_lines(source: Lines, target: Lines, plan: Plan) -> None:
    launch(_sort, source.shape[0], 1, plan, source, target)


def move(source: Lines, target: Lines, ends: Dynamic, chunk: int, shift: int, plan: Plan) -> None:
    launch(_move, ends.size // _RADIX, 1, plan, source, target, ends.value, chunk, shift)
