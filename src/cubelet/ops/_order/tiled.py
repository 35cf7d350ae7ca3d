"""Radix sorting for a GPU: a cube orders a tile by one digit, in shared memory.

Each plane has a stretch of the tile, which it takes a lane's worth at a time. Lanes find their
equals by ballots, so the work is the same whatever the keys are. The places past the end of a line
count as having the last digit, and as the sort is stable they stay at the end.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from cubelet.devices.device import Device
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import DType, i32, u32
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum, minimum, where
from cubelet.lang.values.casts import cast
from cubelet.lang.values.planes import plane_ballot, plane_shuffle, sync_cube, sync_plane
from cubelet.lang.values.positions import (
    CUBE_DIM,
    CUBE_POS,
    PLANE_COUNT,
    PLANE_DIM,
    PLANE_POS,
    UNIT_POS,
    UNIT_POS_PLANE,
)
from cubelet.lang.values.storage import shared
from cubelet.ops._order.keys import Order, digit_of
from cubelet.ops._order.lines import Lines, cube_units, launch
from cubelet.ops._planning import power_up
from cubelet.std.bits import popcount
from cubelet.std.cubes import cube_exclusive_sum

_COUNTERS = 2048
# How many elements a unit can hold, from the best down.
_ITEMS = (16, 12, 8, 4, 2, 1)
# More than this would leave room for too few cubes on a processor.
_SHARED_BYTES = 48 << 10


@dataclass(frozen=True)
class Plan:
    order: Order
    # The type in which labels wait in shared memory, if they are wanted.
    labels: DType | None
    width: int
    units: int
    items: int

    @property
    def radix(self) -> int:
        return 1 << self.width

    @property
    def tile(self) -> int:
        return self.units * self.items


@functools.cache
def largest_plan(device: Device, order: Order, labels: DType | None) -> Plan:
    units, room = cube_units(device), min(_SHARED_BYTES, device.max_shared_bytes)
    planes = units // device.plane_dim
    # Each plane has a counter for each digit, so many planes need narrow digits.
    radix = min(256, _COUNTERS // planes)
    left = room - (4 * planes + 16) * radix - 8 * planes - 256
    each = order.unsigned.itemsize + (labels.itemsize if labels else 0)
    items = next(items for items in _ITEMS if units * items * each <= left)
    return Plan(order, labels, radix.bit_length() - 1, units, items)


@func
def equals(digit: Dynamic, width: int) -> tuple[Dynamic, Dynamic]:
    """How many of the plane's lanes have this lane's digit: below it, and in all.

    A digit goes in pieces. Lane n works out which lanes have the piece n, and each lane then asks
    the one for its own piece. That takes half the instructions of comparing with its own bits.
    """
    if PLANE_DIM == 1:
        return i32(0), i32(1)
    piece, lane = min(4, PLANE_DIM.bit_length() - 1), u32(UNIT_POS_PLANE)
    everyone = [u32((1 << min(PLANE_DIM, 32)) - 1)] * -(-PLANE_DIM // 32)
    masks = everyone
    for first in unroll(range(0, width, piece)):
        having = everyone
        for bit in unroll(range(min(piece, width - first))):
            votes, flip = plane_ballot(digit & 1 << first + bit != 0), (lane >> bit & 1) - 1
            having = [mask & (votes[k] ^ flip) for k, mask in enumerate(having)]
        asked = digit >> first & (1 << piece) - 1
        masks = [a & plane_shuffle(b, asked) for a, b in zip(masks, having, strict=True)]
    lower = [(u32(1) << u32(maximum(UNIT_POS_PLANE - 32 * k, 0))) - 1 for k in range(len(masks))]
    below = sum(popcount(mask & lanes) for mask, lanes in zip(masks, lower, strict=True))
    return below, sum(popcount(mask) for mask in masks)


@func
def _places(digits: list[Dynamic], counters: Tensor, plan: Plan) -> list[Dynamic]:
    """Where the unit's elements go in the tile. `counters[0]` is left with where digits start."""
    own = counters[PLANE_POS]
    for start in unroll(range(0, plan.radix, PLANE_DIM)):
        own[start + UNIT_POS_PLANE] = 0
    ranks = []
    for digit in digits:
        below, total = equals(digit, plan.width)
        sync_plane()
        earlier = own[digit]
        sync_plane()
        if below == 0:
            own[digit] = earlier + total
        # One register holds both until they are needed again.
        ranks.append(earlier + below << 16 | digit)
    sync_cube()
    # The counts become starts: digit by digit, and within a digit plane by plane.
    share = -(-plan.radix // CUBE_DIM)
    cells = [(plane, UNIT_POS * share + k) for k in range(share) for plane in range(PLANE_COUNT)]
    has_digits = CUBE_DIM <= plan.radix or UNIT_POS < plan.radix
    counts = [counters[cell] if has_digits else i32(0) for cell in cells]
    start = cube_exclusive_sum(sum(counts))
    if has_digits:
        for cell, count in zip(cells, counts, strict=True):
            counters[cell] = start
            start += count
    sync_cube()
    return [own[rank & 0xFFFF] + (rank >> 16) for rank in ranks]


@func
def _spots(plan: Plan) -> list[Dynamic]:
    """The positions in a tile of the elements that this unit ranks."""
    first = PLANE_POS * PLANE_DIM * plan.items + UNIT_POS_PLANE
    return [first + k * PLANE_DIM for k in range(plan.items)]


@func
def _read(row: Tensor, first: Dynamic, stop: Dynamic, plan: Plan) -> list[Dynamic]:
    """This unit's elements of the tile that starts at `first`."""
    start = first + _spots(plan)[0]
    steps = range(0, plan.items * PLANE_DIM, PLANE_DIM)
    return [row[start + step] if step < stop - start else row.dtype(0) for step in steps]


@func
def _words(row: Tensor, first: Dynamic, stop: Dynamic, plan: Plan) -> list[Dynamic]:
    return [plan.order.word(element) for element in _read(row, first, stop, plan)]


@func
def _digits(words: list[Dynamic], filled: Dynamic, shift: Dynamic, plan: Plan) -> list[Dynamic]:
    left = filled - _spots(plan)[0]
    digits = [digit_of(plan.order.key(word), shift, plan.radix) for word in words]
    return [where(k * PLANE_DIM < left, digit, plan.radix - 1) for k, digit in enumerate(digits)]


def _sort(source: Lines, target: Lines, bits: int, plan: Comptime[Plan]) -> None:
    """All passes over a line that fits in the tile."""
    order, x, length = plan.order, source.elements[CUBE_POS], source.shape[1]
    counters = shared((PLANE_COUNT, plan.radix), i32)
    words = shared(plan.tile, order.unsigned)
    origins: Dynamic = plan.labels and shared(plan.tile, i32)
    for spot, word in zip(_spots(plan), _words(x, 0, length, plan), strict=True):
        words[spot] = word
        if plan.labels:
            origins[spot] = i32(spot)
    for shift in range(0, bits, plan.width):
        held = [words[spot] for spot in _spots(plan)]
        came = [origins[spot] if plan.labels else 0 for spot in _spots(plan)]
        places = _places(_digits(held, length, shift, plan), counters, plan)
        for place, word, origin in zip(places, held, came, strict=True):
            words[place] = word
            if plan.labels:
                origins[place] = origin
        sync_cube()
    for place in range(UNIT_POS, target.shape[1], CUBE_DIM):
        label = plan.labels and source.label(CUBE_POS, origins[place])
        target.put(CUBE_POS, place, order.element(words[place]), label)


def _move(
    source: Lines, target: Lines, ends: Tensor, chunk: int, shift: int, plan: Comptime[Plan]
) -> None:
    """One pass over one chunk of a line. Ordering each tile first makes the writes runs."""
    order, chunks = plan.order, ends.shape[1] // plan.radix
    line, part = divmod(CUBE_POS, chunks)
    counters = shared((PLANE_COUNT, plan.radix), i32)
    words = shared(plan.tile, order.unsigned)
    labels: Dynamic = plan.labels and shared(plan.tile, plan.labels)
    # For each digit: its next free place in the line, and how far that is from its tile's places.
    free, offsets = shared(plan.radix, ends.dtype), shared(plan.radix, ends.dtype)
    for digit in range(UNIT_POS, plan.radix, CUBE_DIM):
        cell = digit * chunks + part
        free[digit] = ends[line, cell - 1] if cell else 0
    x, stop = source.elements[line], minimum(source.shape[1], (part + 1) * chunk)
    held = _words(x, part * chunk, stop, plan)
    for first in range(part * chunk, stop, plan.tile):
        filled = minimum(stop - first, plan.tile)
        places = _places(_digits(held, filled, shift, plan), counters, plan)
        for place, word in zip(places, held, strict=True):
            words[place] = word
        if plan.labels:
            came = [first + spot for spot in _spots(plan)]
            if source.labels is not None:
                came = _read(source.labels[line], first, stop, plan)
            for place, label in zip(places, came, strict=True):
                labels[place] = cast(label, plan.labels)
        # The next tile is on its way while this one is written.
        held = _words(x, first + plan.tile, stop, plan)
        for digit in range(UNIT_POS, plan.radix, CUBE_DIM):
            offsets[digit] = free[digit] - counters[0, digit]
            end = counters[0, digit + 1] if digit + 1 < plan.radix else i32(filled)
            free[digit] = offsets[digit] + end
        sync_cube()
        for step in unroll(range(0, plan.tile, CUBE_DIM)):
            if (spot := step + UNIT_POS) < filled:
                place = offsets[digit_of(order.key(words[spot]), shift, plan.radix)] + spot
                target.put(line, place, order.element(words[spot]), plan.labels and labels[spot])


def sort_lines(source: Lines, target: Lines, bits: int, plan: Plan, device: Device) -> None:
    """The cube is the smallest that holds a line, of a few sizes."""
    count, length = source.shape
    room = power_up(length)
    units = min(max(room // min(8, plan.items), device.plane_dim), plan.units)
    plan = Plan(plan.order, plan.labels, plan.width, units, min(-(-room // units), plan.items))
    launch(_sort, count, units, plan, source, target, bits)


def move(source: Lines, target: Lines, ends: Dynamic, chunk: int, shift: int, plan: Plan) -> None:
    cubes = ends.size // plan.radix
    launch(_move, cubes, plan.units, plan, source, target, ends.value, chunk, shift)
