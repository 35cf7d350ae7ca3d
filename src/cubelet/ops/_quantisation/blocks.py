"""The kernels that convert between numbers and quantised blocks.

They take views whose last two axes are the blocks and the places in a block, so that none of them
has a ragged edge to guard.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from cubelet.devices.device import Device
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import DType, i32
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum
from cubelet.lang.values.planes import plane_max, plane_shuffle_xor
from cubelet.lang.values.positions import CUBE_DIM, CUBE_POS, PLANE_DIM, UNIT_POS, coords
from cubelet.ops._axes import divisors, unravel
from cubelet.ops._launching import kernel_for
from cubelet.ops._map import map_into
from cubelet.ops._operands import Operand
from cubelet.ops._planning import interned
from cubelet.ops._quantisation.formats import Format, in_words, magnitude
from cubelet.ops._quantisation.record import Layout
from cubelet.ops._reduction.call import reduce_into
from cubelet.ops._reduction.reducers import Reducer
from cubelet.ops._staffing import by_lines
from cubelet.ops._teams import State
from cubelet.std.division import FastDivmod

_CUBE_UNITS = 256
# The numbers that a GPU's unit moves at once, and the most that any unit holds.
_RUN, _MOST_HELD = 8, 32


@dataclass(frozen=True)
class Blocks:
    """Blocks of one length. The last axis of `scales` has one element."""

    numbers: Operand
    values: Operand
    scales: Operand
    format: Format

    @staticmethod
    def of(layout: Layout, numbers: Operand, values: Operand, scales: Operand) -> Iterator[Blocks]:
        """The whole blocks, and then the ragged ones."""
        if not numbers.size:
            return
        numbers, values = (
            x.move(layout.axis, -1) if x.ndim else x.expand(0) for x in (numbers, values)
        )
        if layout.block_size is None:
            scales = scales.broadcast((*numbers.shape[:-1], 1))
        else:
            scales = scales.move(layout.axis, -1)
        total, per_byte = numbers.shape[-1], layout.format.per_byte
        size = min(layout.block_size or total, total)
        whole, rest = divmod(total, size)
        for first, count, length in [(0, whole, size), (whole, 1, rest)][: 1 + bool(rest)]:
            yield Blocks(
                _split(numbers, first * size, count, length),
                _split(values, first * size // per_byte, count, -(-length // per_byte)),
                _split(scales, first, count, 1),
                layout.format,
            )

    def in_rows(self) -> list[Dynamic]:
        """The three tensors as a launch takes them, with as few axes before the last as can be."""
        views = by_lines([self.numbers, self.values, self.scales], [self.numbers.ndim - 1])
        return [views[0].value, views[1].value, views[2].select(-1, 0).value]


def _split(x: Operand, start: int, count: int, length: int) -> Operand:
    *others, step = x.strides
    return x.strided((*x.shape[:-1], count, length), (*others, length * step, step), start * step)


@dataclass(frozen=True)
class _Scale(Reducer):
    format: Format
    dtype: DType

    @func
    def start(self) -> State:
        return (i32(0),)

    @func
    def load(self, values: State, position: Dynamic) -> State:
        return (magnitude(values[0]),)

    @func
    def combine(self, a: State, b: State) -> State:
        return (maximum(a[0], b[0]),)

    @func
    def finish(self, state: State) -> State:
        return (self.format.scale(state[0], self.dtype),)


def find_scales(format: Format, scales: Operand, numbers: Operand, axes: tuple[int, ...]) -> None:
    reduce_into(_Scale((i32,), format, scales.dtype), [scales], [numbers], axes)


@func
def _encoded(format: Format, dtype: DType, scale: Dynamic, *numbers: Dynamic) -> Dynamic:
    return format.byte(numbers, scale, dtype)


@func
def _decoded(format: Format, places: str, scale: Dynamic, byte: Dynamic) -> tuple[Dynamic, ...]:
    return tuple(format.numbers(in_words([byte]), 1, scale)[: 1 if places == "first" else None])


def _convert_rows(
    numbers: Tensor,
    values: Tensor,
    scales: Tensor,
    format: Comptime[Format],
    way: Comptime[tuple[bool, int]],
) -> None:
    """A unit takes a run of bytes. It knows that their numbers are adjacent, as a map would not."""
    (*line, turn), (encoding, run), each = coords(), way, format.per_byte
    row, codes, scale = numbers[tuple(line)], values[tuple(line)], scales[tuple(line)]
    if encoding:
        given = [row[turn * run * each + k] for k in range(run * each)]
        for k in tuple(range(run)):
            codes[turn * run + k] = format.byte(given[k * each :][:each], scale, values.dtype)
    else:
        words = in_words([codes[turn * run + k] for k in range(run)])
        for k, x in enumerate(format.numbers(words, run, scale)):
            row[turn * run * each + k] = x


def convert(blocks: Blocks, device: Device, *, encoding: bool) -> None:
    """Make the values from the numbers, or the numbers from the values. The scales are given."""
    numbers, format, each = blocks.numbers, blocks.format, blocks.format.per_byte
    whole, odd = divmod(numbers.shape[-1], each)

    def by_map(first: int, count: int, places: int) -> None:
        codes = blocks.values.narrow(-1, first, count)
        parts = [numbers.narrow(-1, first * each + k, count, each) for k in range(places)]
        if encoding:
            map_into(_encoded, codes, format, codes.dtype, blocks.scales, *parts)
        else:
            map_into(
                _decoded, parts, format, "all" if places == each else "first", blocks.scales, codes
            )

    if whole and numbers.strides[-1] == 1:
        run = 1 if device.is_simd or whole * each % _RUN else _RUN // each
        rows = blocks.in_rows()
        launch = kernel_for(
            _convert_rows, (format, encoding, run, numbers.dtype, blocks.scales.dtype)
        )
        launch.over((*rows[2].shape, whole // run))(*rows, format, (encoding, run))
    else:
        by_map(0, whole, each)
    if odd:
        by_map(whole, 1, odd)


@dataclass(frozen=True)
class _Sharing:
    """`lanes` neighbours hold a block. Each has `turns` runs of `run` numbers."""

    format: Format
    lanes: int
    turns: int
    run: int


def _quantise_held(
    numbers: Tensor,
    values: Tensor,
    scales: Tensor,
    sizes: tuple[FastDivmod | None, ...],
    how: Comptime[_Sharing],
) -> None:
    """Reads each number once, and keeps it in a register until its block's scale is known."""
    task, member = CUBE_POS * (CUBE_DIM // how.lanes) + UNIT_POS // how.lanes, UNIT_POS % how.lanes
    if task >= scales.size:
        return
    line, each = unravel(task, sizes), how.format.per_byte
    runs = [turn * how.lanes + member for turn in range(how.turns)]
    held = [[numbers[line][at * how.run + k] for k in range(how.run)] for at in runs]
    top = max(magnitude(x) for run in held for x in run)
    if how.lanes == PLANE_DIM:
        top = plane_max(top)
    else:
        for level in tuple(range(how.lanes.bit_length() - 1)):
            top = maximum(top, plane_shuffle_xor(top, 1 << level))
    scale = how.format.scale(top, scales.dtype)
    for at, run in zip(runs, held, strict=True):
        for k in tuple(range(how.run // each)):
            byte = how.format.byte(run[k * each :][:each], scale, values.dtype)
            values[line][at * (how.run // each) + k] = byte
    if member == 0:
        scales[line] = scale


def _sharing(blocks: Blocks, block_size: int, device: Device) -> _Sharing | None:
    """None unless the blocks are contiguous, and short ones of the size that was asked for."""
    run = blocks.format.per_byte if device.is_simd else _RUN
    lanes = device.plane_dim if device.is_simd else math.gcd(block_size // run, device.plane_dim)
    turns, rest = divmod(block_size, lanes * run)
    suits = blocks.numbers.shape[-1] == block_size and blocks.numbers.strides[-1] == 1
    if rest or not suits or turns * run > _MOST_HELD:
        return None
    return interned(_Sharing(blocks.format, lanes, turns, run))


def quantise(blocks: Blocks, block_size: int, device: Device) -> None:
    """Make both the scales and the values."""
    if (how := _sharing(blocks, block_size, device)) is None:
        find_scales(blocks.format, blocks.scales, blocks.numbers, (blocks.numbers.ndim - 1,))
        convert(blocks, device, encoding=True)
        return
    rows, units = blocks.in_rows(), min(_CUBE_UNITS, device.max_cube_dim)
    kernel = kernel_for(_quantise_held, (how, blocks.numbers.dtype, blocks.scales.dtype))
    kernel[-(-blocks.scales.size * how.lanes // units), units](
        *rows, divisors(tuple(rows[2].shape)), how
    )
