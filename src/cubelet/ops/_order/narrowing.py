"""Keeps the first k elements of lines, in their old order, where k is too many for one cube.

The k-th key is found a digit at a time from the top, with a launch for each digit. Each cube then
counts what its chunk has before that key and at it, and so learns where its elements go.
"""

from __future__ import annotations

from cubelet.devices.device import Device
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import i32
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import minimum
from cubelet.lang.values.atomics import atomic_add
from cubelet.lang.values.casts import cast
from cubelet.lang.values.planes import sync_cube
from cubelet.lang.values.positions import CUBE_DIM, CUBE_POS, UNIT_POS, UNIT_POS_PLANE
from cubelet.lang.values.storage import shared
from cubelet.ops._launching import kernel_for
from cubelet.ops._numbers import count_type
from cubelet.ops._order.keys import Order, digit_of
from cubelet.ops._order.lines import Lines, cube_units, launch
from cubelet.ops._order.thresholds import RADIX, WIDTH, digit_holding, keep_up_to
from cubelet.ops._reduction.call import reduce_into
from cubelet.ops._reduction.folds import sums
from cubelet.ops._scan.call import sums_into
from cubelet.std.cubes import cube_sum

_CUBES, _LEAST_CHUNK, _MOST_CHUNK = 512, 4096, 1 << 22


@func
def _known(totals: Tensor, turns: Dynamic, k: Dynamic, order: Order) -> tuple[Dynamic, Dynamic]:
    """The k-th key's first digits, and its rank among the keys that share them."""
    prefix, rank = order.unsigned(0), cast(k, totals.dtype)
    for turn in range(turns):
        digit, rank, _ = digit_holding(rank, totals[turn])
        prefix = prefix << WIDTH | cast(digit, order.unsigned)
    return prefix, rank


def _count_digits(
    x: Tensor, totals: Tensor, counts: Tensor, chunk: int, k: int, turn: int, order: Comptime[Order]
) -> None:
    line, part = divmod(CUBE_POS, counts.shape[1])
    prefix, _ = _known(totals[line], turn, k, order)
    bins, shift = shared(RADIX, i32), WIDTH * (totals.shape[1] - 1 - turn)
    for digit in range(UNIT_POS, RADIX, CUBE_DIM):
        bins[digit] = 0
    sync_cube()
    for i in range(part * chunk + UNIT_POS, minimum(x.shape[1], (part + 1) * chunk), CUBE_DIM):
        key = order.key_of(x[line, i])
        if key >> shift >> WIDTH == prefix:
            atomic_add(bins, digit_of(key, shift, RADIX), 1)
    sync_cube()
    for digit in range(UNIT_POS, RADIX, CUBE_DIM):
        counts[line, part, digit] = bins[digit]


def _tally(
    x: Tensor, totals: Tensor, tallies: Tensor, chunk: int, k: int, order: Comptime[Order]
) -> None:
    line, part = divmod(CUBE_POS, tallies.shape[2])
    last, _ = _known(totals[line], totals.shape[1], k, order)
    below, tied = i32(0), i32(0)
    for i in range(part * chunk + UNIT_POS, minimum(x.shape[1], (part + 1) * chunk), CUBE_DIM):
        key = order.key_of(x[line, i])
        below, tied = below + (key < last), tied + (key == last)
    for kind, count in unroll(enumerate([cube_sum(below), cube_sum(tied)])):
        if UNIT_POS == 0:
            tallies[line, kind, part] = count


def _keep(
    source: Lines, target: Lines, totals: Tensor, ends: Tensor, chunk: int, order: Comptime[Order]
) -> None:
    line, part = divmod(CUBE_POS, ends.shape[2])
    last, ties = _known(totals[line], totals.shape[1], target.shape[1], order)
    x = source.elements[line, part * chunk : (part + 1) * chunk]
    below, tied = [ends[line, kind, part - 1] if part else ends.dtype(0) for kind in range(2)]
    tied = minimum(tied, ties)

    def keep(first: Dynamic, place: Dynamic) -> None:
        at = first + UNIT_POS_PLANE
        target.put(line, below + tied + place, x[at], source.label(line, part * chunk + at))

    def keys(first: Dynamic) -> Dynamic:
        return order.key_of(x[first + UNIT_POS_PLANE])

    keep_up_to(keys, keep, len(x), last, last, i32(minimum(ties - tied, len(x))))


def keep_first(source: Lines, target: Lines, order: Order, device: Device) -> None:
    x, (count, length), k = source.elements, source.shape, target.shape[1]
    chunk = min(max(-(-length // -(-_CUBES // count)), _LEAST_CHUNK), _MOST_CHUNK)
    chunks, dtype = -(-length // chunk), count_type(length)
    cubes, units = count * chunks, device.plane_dim if device.is_simd else cube_units(device)
    totals = x.new((count, -(-order.bits // WIDTH), RADIX), dtype)
    counts, ends = x.new((count, chunks, RADIX), dtype), x.new((count, 2, chunks), dtype)
    for turn in range(totals.shape[1]):
        counter = kernel_for(_count_digits, order)[cubes, units]
        counter(x.value, totals.value, counts.value, chunk, k, turn, order)
        reduce_into(sums(dtype), [totals.narrow(1, turn, 1)], [counts], (1,))
    kernel_for(_tally, order)[cubes, units](x.value, totals.value, ends.value, chunk, k, order)
    sums_into(ends, ends, 2)
    launch(_keep, cubes, units, order, source, target, totals.value, ends.value, chunk)
