"""Packs what lies at the nonzero elements of a mask, in row-major order.

Cubes count their spans of the mask, a scan of the counts tells each where its output begins, and
a second pass writes it. A cube is one plane, so it needs no barriers.
"""

from __future__ import annotations

from cubelet.devices.device import Device
from cubelet.lang import dtypes
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import i32
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.planes import plane_exclusive_sum, plane_sum
from cubelet.lang.values.positions import CUBE_DIM, CUBE_POS, UNIT_POS
from cubelet.ops._axes import divisors, unravel
from cubelet.ops._launching import kernel_for
from cubelet.ops._numbers import count_type
from cubelet.ops._operands import Operand
from cubelet.ops._planning import VECTOR_BYTES, processors
from cubelet.ops._scan.call import sums_into
from cubelet.std.division import FastDivmod

# A span of the mask is a whole number of blocks, so the compiler knows that it is aligned.
_BLOCK = 1024
_MOST_BLOCKS = 48
_CUBES_PER_PROCESSOR = 64
_LOADS_IN_FLIGHT = 8

Sizes = tuple[FastDivmod | None, ...]


@func
def _is_set(mask: Tensor, sizes: Sizes, position: Dynamic) -> Dynamic:
    value = mask[unravel(position, sizes)]
    narrow = value.dtype.is_float and dtypes.is_narrow(value.dtype)
    return (dtypes.f32(value) if narrow else value) != 0


@func
def _span(mask: Tensor, blocks: int) -> tuple[Dynamic, Dynamic]:
    start = CUBE_POS * blocks * _BLOCK
    return start, min(start + blocks * _BLOCK, mask.size)


@func
def _slots(ends: Tensor) -> tuple[Dynamic, Dynamic]:
    """Where this cube's part of the output starts and stops."""
    return dtypes.index(ends[CUBE_POS - 1]) if CUBE_POS else 0, dtypes.index(ends[CUBE_POS])


@func
def _item(x: Dynamic, sizes: Sizes, position: Dynamic) -> Dynamic:
    return position if x is None else x[unravel(position, sizes)]


def _count(counts: Tensor, mask: Tensor, sizes: Sizes, blocks: int, run: Comptime[int]) -> None:
    """A unit reads a `run` of neighbours at a time."""
    (start, stop), count = _span(mask, blocks), i32(0)
    whole = stop - stop % run
    for first in range(start + UNIT_POS * run, whole, CUBE_DIM * run):
        count += sum(i32(_is_set(mask, sizes, first + k)) for k in range(run))
    for position in range(whole + UNIT_POS, stop, CUBE_DIM):
        count += _is_set(mask, sizes, position)
    count = plane_sum(count)
    if UNIT_POS == 0:
        counts[CUBE_POS] = count


def _pack_in_turn(
    out: Tensor, x: Dynamic, x_sizes: Sizes, mask: Tensor, sizes: Sizes, ends: Tensor, blocks: int
) -> None:
    """Every element is stored and only some are kept, which leaves no branch to mispredict."""
    (position, stop), (slot, end) = _span(mask, blocks), _slots(ends)
    while (slot < end) & (position < stop):
        out[slot] = _item(x, x_sizes, position)
        slot += _is_set(mask, sizes, position)
        position += 1


def _pack_together(
    out: Tensor, x: Dynamic, x_sizes: Sizes, mask: Tensor, sizes: Sizes, ends: Tensor, blocks: int
) -> None:
    (start, stop), (slot, end) = _span(mask, blocks), _slots(ends)
    for first in range(start, stop if slot < end else start, CUBE_DIM * _LOADS_IN_FLIGHT):
        spots = [first + k * CUBE_DIM + UNIT_POS for k in range(_LOADS_IN_FLIGHT)]
        flags = [_is_set(mask, sizes, min(spot, stop - 1)) & (spot < stop) for spot in spots]
        items = [_item(x, x_sizes, min(spot, stop - 1)) for spot in spots]
        for flag, item in zip(flags, items, strict=True):
            mine = slot + plane_exclusive_sum(i32(flag))
            if flag & (mine < end):
                out[mine] = item
            slot += plane_sum(i32(flag))


def _flattest(x: Operand) -> tuple[Dynamic, Sizes]:
    return (flat := x.flattest()).value, divisors(flat.shape)


class Compaction:
    """Making one waits for the device, to learn the `count`."""

    def __init__(self, mask: Operand, like: Operand, device: Device) -> None:
        self.count, self._device = 0, device
        if not mask.size:
            return
        blocks = mask.size // (processors(device) * _CUBES_PER_PROCESSOR * _BLOCK)
        blocks = min(max(blocks, 1), _MOST_BLOCKS)
        self._cubes = -(-mask.size // (blocks * _BLOCK))
        ends = like.new((self._cubes,), count_type(mask.size))
        value, sizes = _flattest(mask)
        self._kind, self._arguments = (mask.dtype, len(sizes)), (value, sizes, ends.value, blocks)
        run = 1 if device.is_simd or len(sizes) > 1 else VECTOR_BYTES // mask.dtype.itemsize
        launch = kernel_for(_count, self._kind)[self._cubes, device.plane_dim]
        launch(ends.value, value, sizes, blocks, run)
        sums_into(ends, ends, 0)
        self.count = int(ends.select(0, self._cubes - 1).numpy())

    def pack(self, out: Operand, x: Operand | None) -> None:
        """The elements of `x`, which has the mask's shape, or else their row-major positions."""
        if not self.count:
            return
        device = self._device
        function, units = _packer(device)
        value, sizes = (None, ()) if x is None else _flattest(x)
        kernel_for(function, (self._kind, out.dtype, len(sizes)))[self._cubes, units](
            out.value, value, sizes, *self._arguments
        )


def _packer(device: Device) -> tuple[Dynamic, int]:
    """The kernel, and the units in its cubes."""
    return (_pack_in_turn, 1) if device.is_simd else (_pack_together, device.plane_dim)
