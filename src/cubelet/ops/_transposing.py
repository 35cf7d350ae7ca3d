"""Copies in square tiles, so that both tensors are walked along their own innermost axes.

The target's rows are its last axis, and the source runs along the axis before that.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from cubelet.devices.device import Device
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import DType
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, intrinsic
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.casts import cast
from cubelet.lang.values.hints import prefetch
from cubelet.lang.values.planes import plane_shuffle_xor, sync_cube
from cubelet.lang.values.positions import CUBE_DIM, CUBE_POS, PLANE_DIM, UNIT_POS, UNIT_POS_PLANE
from cubelet.lang.values.storage import shared
from cubelet.ops._axes import by_stride, divisors, merged, unravel
from cubelet.ops._launching import kernel_for
from cubelet.ops._operands import Operand
from cubelet.ops._planning import SECTOR_BYTES, power_down
from cubelet.runtime.placement import place
from cubelet.std.division import FastDivmod

# With a side shorter than this, most of a tile would be empty.
_LEAST_SIDE = 8
_SIMD_SIDE, _SIMD_AHEAD = 128, 32
_SIDES, _MOST_LINES, _BYTES_PER_UNIT = (64, 32), 8, 32
# On a GPU a matrix with a side shorter than this goes in strips, if it has this many elements.
_WIDEST_STRIP, _LEAST_STRIP = 16, 1024
_STRIP_UNITS, _STRIP_WAYS = 256, 4
# Rows are written in whole sectors if they are so long that a further tile costs little. Those of
# one-byte elements are not, as their time goes on instructions.
_LEAST_TO_LEAD = 512


@intrinsic
def converted(value: Dynamic, dtype: DType) -> Dynamic:
    return value if value.dtype is dtype else cast(value, dtype)


def _through_shared(
    source: Tensor,
    target: Tensor,
    tiles: tuple[FastDivmod | None, ...],
    side: Comptime[int],
    lead: Comptime[int],
) -> None:
    """With a `lead`, each row's part begins early, a multiple of that from the first element.

    In an aligned target, no two planes then write to one sector of the cache.
    """
    *batch, down, across = unravel(CUBE_POS, tiles)
    top, left, (rows, columns) = down * side, across * side - lead, target.shape[-2:]
    # The extra column puts the elements of a column in different banks.
    tile = shared((lead + side, side + 1), target.dtype)
    line, along = divmod(UNIT_POS, side)
    steps = list(range(0, lead + side, CUBE_DIM // side))
    whole = (top + side <= rows) & (left >= 0) & (left + lead + side <= columns)
    if whole:
        values = [source[*batch, top + along, left + line + k] for k in steps]
    else:
        # Past an edge it reads the nearest element again, so that no branch holds back the loads.
        i = min(top + along, rows - 1)
        values = [source[*batch, i, min(max(left + line + k, 0), columns - 1)] for k in steps]
    for k, value in zip(steps, values, strict=True):
        tile[line + k, along] = converted(value, target.dtype)
    sync_cube()

    def column(i: Dynamic) -> Dynamic:
        start = sum(k * step for k, step in zip((*batch, top + i), target.strides, strict=False))
        return along + lead - start % max(lead, 1)

    if whole:
        own = [(line + k, column(line + k)) for k in steps if k < side]
        for i, j, value in [(i, j, tile[j, i]) for i, j in own]:
            target[*batch, top + i, left + j] = value
    else:
        for i in range(line, min(side, rows - top), CUBE_DIM // side):
            if 0 <= left + (j := column(i)) < columns:
                target[*batch, top + i, left + j] = tile[j, i]


def _lead(target: Operand) -> int:
    """It is a multiple of the lines that a cube reads at once."""
    (*steps, last), size = target.strides, target.dtype.itemsize
    splits = last == 1 and any(step * size % SECTOR_BYTES for step in steps)
    pays = size > 1 and target.shape[-1] >= _LEAST_TO_LEAD
    return max(SECTOR_BYTES // size, _MOST_LINES) if splits and pays else 0


def _copy_squares(target: Operand, source: Operand, device: Device) -> None:
    (*batch, rows, columns), lead = target.shape, _lead(target)
    size = target.dtype.itemsize
    # With room for fewer than four tiles, a processor has too few bytes in flight. A narrow
    # element may take a whole word there, and the tile must then still fit in half of the room.
    room = device.max_shared_bytes // 4 // max(size, 2)
    side = next((n for n in _SIDES if n * (n + 1) <= room and n <= min(rows, columns)), _SIDES[-1])
    tiles = (*batch, -(-rows // side), -(-(columns + lead) // side))
    kernel = kernel_for(_through_shared, (side, lead, len(tiles), source.dtype, target.dtype))
    wanted = side * side * max(size, 4) // _BYTES_PER_UNIT
    units = min(wanted, _MOST_LINES * side, power_down(device.max_cube_dim))
    kernel[math.prod(tiles), units](source.value, target.value, divisors(tiles), side, lead)


def _in_strips(
    source: Tensor,
    target: Tensor,
    tiles: tuple[FastDivmod | None, ...],
    height: int,
    width: FastDivmod,
) -> None:
    """A tile has all of one short axis. It is walked as the target lies, and the cache turns it."""
    *batch, down, across = unravel(CUBE_POS, tiles)
    rows, columns = target.shape[-2:]
    corner = down * height, across * width.divisor
    bottom = min(corner[0] + height, rows)
    steps = [divmod(UNIT_POS + k * CUBE_DIM, width) for k in range(_STRIP_WAYS)]
    places = [(corner[0] + i, corner[1] + j) for i, j in steps]
    values = [source[*batch, min(i, bottom - 1), min(j, columns - 1)] for i, j in places]
    for (i, j), value in zip(places, values, strict=True):
        if (i < bottom) & (j < columns):
            target[*batch, i, j] = converted(value, target.dtype)


def _copy_strips(target: Operand, source: Operand, device: Device) -> None:
    units, (rows, columns) = min(_STRIP_UNITS, device.max_cube_dim), target.shape[-2:]
    long = _STRIP_WAYS * units // min(rows, columns)
    # Whole planes along the long axis keep a tile's accesses on the lines of the cache.
    long -= long % device.plane_dim * (long > device.plane_dim)
    height, width = (rows, long) if rows < columns else (long, columns)
    tiles = (*target.shape[:-2], -(-rows // height), -(-columns // width))
    kernel = kernel_for(_in_strips, (len(tiles), source.dtype, target.dtype))
    kernel[math.prod(tiles), units](
        source.value, target.value, divisors(tiles), height, FastDivmod(width)
    )


@func
def turned(lines: list[Dynamic]) -> list[Dynamic]:
    """Lane i of value j becomes lane j of value i, by swapping ever larger blocks."""
    for level in unroll(range(PLANE_DIM.bit_length() - 1)):
        bit = 1 << level
        lines = [
            where((UNIT_POS_PLANE ^ k) & bit != 0, plane_shuffle_xor(lines[k ^ bit], bit), line)
            for k, line in enumerate(lines)
        ]
    return lines


def _through_registers(
    source: Tensor,
    target: Tensor,
    tiles: tuple[FastDivmod | None, ...],
    side: Comptime[int],
    ahead: Comptime[int],
) -> None:
    """A square has too many lines for a CPU's own prefetcher, so it asks for what lies `ahead`."""
    *batch, down, across = unravel(CUBE_POS, tiles)
    rows, columns = target.shape[-2:]

    def move(top: Dynamic, left: Dynamic, inside: Callable[..., Dynamic]) -> None:
        i, j = top + UNIT_POS, left + UNIT_POS
        corner = source[*batch, top, left]
        lines = [
            source[*batch, i, left + k] if inside(i, left + k) else corner for k in range(PLANE_DIM)
        ]
        for k, line in unroll(enumerate(turned([converted(v, target.dtype) for v in lines]))):
            if inside(top + k, j):
                target[*batch, top + k, j] = line

    for top in range(down * side, min(down * side + side, rows), PLANE_DIM):
        for left in range(across * side, min(across * side + side, columns), PLANE_DIM):
            if top + PLANE_DIM <= rows and left + PLANE_DIM <= columns:
                for k in unroll(range(PLANE_DIM if ahead else 0)):
                    prefetch(source, (*batch, top + ahead, left + k))
                    prefetch(target, (*batch, top + k, left + ahead))
                move(top, left, lambda i, j: True)
            else:
                move(top, left, lambda i, j: (i < rows) & (j < columns))


def _copy_in_registers(target: Operand, source: Operand, device: Device) -> None:
    tiles = (*target.shape[:-2], *(-(-size // _SIMD_SIDE) for size in target.shape[-2:]))
    # In a small or flat matrix, asking costs more than it saves.
    pays = target.shape[-2] >= _SIMD_SIDE and target.shape[-1] >= device.plane_dim
    ahead = _SIMD_AHEAD if pays else 0
    kernel = kernel_for(_through_registers, (len(tiles), ahead, source.dtype, target.dtype))
    kernel[math.prod(tiles), device.plane_dim](
        source.value, target.value, divisors(tiles), _SIMD_SIDE, ahead
    )


def tiled_copy(target: Operand, source: Operand) -> bool:
    """Copy, if tiles suit these tensors."""
    if source.strides == target.strides or min(*source.strides, *target.strides) < 0:
        return False
    order = by_stride(range(target.ndim), target.strides)
    target, source = target.permute(order), source.permute(order)
    sizes, (reads, writes) = merged(target.shape, [source.strides, target.strides])
    if not sizes or not reads[-1] or not target.size:
        return False
    inner = by_stride(range(len(sizes)), reads)[-1]
    if inner == len(sizes) - 1:
        return False
    device, (short, long) = place([target.whole, source.whole]), sorted((sizes[inner], sizes[-1]))
    strips = not device.is_simd and short < _WIDEST_STRIP and short * long >= _LEAST_STRIP
    if short < _LEAST_SIDE and not strips:
        return False
    target, source = (
        x.strided(sizes, each).move(inner, -2) for x, each in ((target, writes), (source, reads))
    )
    copy = _copy_strips if strips else _copy_in_registers if device.is_simd else _copy_squares
    copy(target, source, device)
    return True
