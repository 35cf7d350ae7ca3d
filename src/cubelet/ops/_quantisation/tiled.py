"""The schedule for many rows times quantised weights, which decodes a tile at a time.

It makes the result's transpose, `weights @ x.T`. So a tile of weights has lines along the depth, as
they are in memory, and a narrow tile of the result suits a small number of rows.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cubelet import tile
from cubelet.devices.device import Device
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import DType, f32, u32
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.planes import sync_cube
from cubelet.lang.values.positions import (
    CUBE_DIM,
    CUBE_POS,
    PLANE_COUNT,
    PLANE_DIM,
    PLANE_POS,
    UNIT_POS,
    UNIT_POS_PLANE,
)
from cubelet.ops._batches import ceil_div, rolling
from cubelet.ops._matmul import partitioned
from cubelet.ops._matmul.plans import Plan, Schedule, Share
from cubelet.ops._planning import VECTOR_BYTES, interned, processors
from cubelet.ops._quantisation.formats import Format
from cubelet.ops._quantisation.weights import Weights
from cubelet.std.matrices.pipelines import pipeline
from cubelet.std.matrices.tiles import shared_tile

# The rest of shared memory is for barriers, padding, and what the compiler itself puts there.
_USABLE_SHARE = 0.8
# The most runs that a unit loads a step early, and keeps in registers.
_MOST_AHEAD = 4


@dataclass(frozen=True)
class Tiling:
    """The rows of `product` are rows of weights. With no share, its planes hold the sums together.

    Weights are decoded to `dtype`, by runs of `run` bytes. Those of `lanes` units are in one block.
    """

    format: Format
    dtype: DType
    product: Plan
    run: int
    lanes: int

    @property
    def runs(self) -> int:
        """In each row of a tile."""
        return self.product.depth // (self.run * self.format.per_byte)

    @property
    def is_simd(self) -> bool:
        return self.product.schedule is Schedule.BLOCKED

    @func
    def depth_at(self, step: Dynamic, column: Dynamic) -> Dynamic:
        """Any order will do. SIMD planes put the bytes' first halves first, to store whole rows."""
        if self.is_simd:
            column = column % self.runs * self.format.per_byte + column // self.runs
        return step * self.product.depth + column


def _products(dtype: DType, device: Device) -> Iterator[Plan]:
    lanes, scope = device.plane_dim, device.matrix_scope(dtype)
    if device.is_simd:
        # Six rows of sums take three quarters of the registers. AVX2, with 8 lanes, has 16.
        for abreast, across in [(4, 2), (1, 2), (1, 1)] if lanes == 8 else [(1, 4), (1, 2), (1, 1)]:
            share, columns = Share(True, (1, 1, 4), (6, across)), abreast * across * lanes
            yield Plan(Schedule.BLOCKED, 192, columns, 128, f32, 32 * abreast, share=share)
    elif scope in ("group", "cube"):
        wide = [(128, 256, 64)] * (scope == "group") + [(128, 128, 64), (64, 64, 128), (64, 64, 64)]
        # A narrow tile is all waiting for memory, so it takes long steps.
        for rows, columns, depth in [*wide, (64, 32, 256), (64, 16, 256), (64, 16, 128)]:
            yield Plan(Schedule.PIPELINED, rows, columns, depth, f32, rows // 16)
    elif scope == "plane":
        for side, count in [(32, 2), (32, 1)] if lanes >= 32 else [(16, 1)]:
            share, size = Share(False, (side, side, 16), (count, count)), 2 * side * count
            yield Plan(Schedule.PIPELINED, size, size, 32, f32, 4, share=share)
    else:
        for down, across in (4, 2), (2, 1), (1, 1):
            share = Share(True, (4, 4, 4), (down, across))
            yield Plan(
                Schedule.PIPELINED, 32 * down, 64 * across, 16, f32, 128 // lanes, share=share
            )


def tilings(format: Format, block: int | None, dtype: DType, device: Device) -> Iterator[Tiling]:
    """Those that fit the device. A `block` of None sets no limit on runs."""
    in_block = (block or 0) // format.per_byte
    decoded = f32 if device.is_simd or device.matrix_scope(dtype) is None else dtype
    for plan in _products(dtype, device):
        if device.is_simd:
            yield Tiling(
                format, decoded, plan, 1, 1 if in_block % device.plane_dim else device.plane_dim
            )
            continue
        room = _USABLE_SHARE * device.max_shared_bytes - plan.rows * plan.depth * decoded.itemsize
        stages = int(room) // (plan.columns * plan.depth * dtype.itemsize)
        units, line = plan.planes * device.plane_dim, plan.depth // format.per_byte
        if stages > 0 and units <= device.max_cube_dim:
            plan = dataclasses.replace(plan, stages=min(stages, 3 if device.has_roles else 1))
            run = math.gcd(in_block, VECTOR_BYTES, line, plan.rows * line // units)
            yield Tiling(format, decoded, plan, run, 1)


def cubes(plan: Tiling, count: int, width: int) -> int:
    return -(-width // plan.product.rows) * -(-count // plan.product.columns)


def cheapest(plans: Iterable[Tiling], count: int, width: int, device: Device) -> Tiling:
    """Decoding a weight costs as much as its products with some more rows, and so does a copy."""

    def cost(plan: Tiling) -> int:
        waves = -(-cubes(plan, count, width) // (1 if device.is_simd else processors(device)))
        return (
            waves
            * (plan.product.rows + 32)
            * (plan.product.columns + (6 if device.is_simd else 96))
        )

    return interned(min(plans, key=cost))


@dataclass(frozen=True)
class _Decoder:
    """Fills `target`, a shared tile, with the rows of weights from `top` on."""

    plan: Tiling
    weights: Weights
    top: Dynamic
    target: Dynamic

    @func
    def fetch(self, step: Dynamic, row: Dynamic, first: Dynamic) -> tuple[list[Dynamic], Dynamic]:
        """The words and the scale of this unit's run, among the `lanes` runs from `first` on."""
        plan, number, start = (
            self.plan,
            self.weights.row(self.top + row),
            step * self.plan.runs + first,
        )
        words = self.weights.run(number, start + UNIT_POS % plan.lanes, plan.run)
        return words, self.weights.scale(number, start * plan.run * plan.format.per_byte)

    @func
    def put(self, row: Dynamic, first: Dynamic, words: list[Dynamic], scale: Dynamic) -> None:
        plan, run = self.plan, first + UNIT_POS % self.plan.lanes
        numbers = plan.format.numbers(words, plan.run, scale, self.weights.mask)
        for k, number in enumerate(numbers):
            if plan.is_simd:
                self.target[row, k * plan.runs + run] = number
            else:
                self.target.part((row, run), (1, len(numbers)))[0, k] = number

    @func
    def put_whole(self, step: Dynamic) -> None:
        plan, rows = self.plan, self.target.shape[0]
        if plan.lanes == 1:
            for spot in range(UNIT_POS, rows * plan.runs, CUBE_DIM):
                row, first = divmod(spot, plan.runs)
                self.put(row, first, *self.fetch(step, row, first))
        else:
            for row in range(PLANE_POS, rows, PLANE_COUNT):
                for first in tuple(range(0, plan.runs, plan.lanes)):
                    self.put(row, first, *self.fetch(step, row, first))

    @func
    def put_ragged(self, step: Dynamic, depth: Dynamic) -> None:
        """The last tile, which has zeros past the end of the depth."""
        (rows, length), format = self.target.shape, self.plan.format
        for spot in range(UNIT_POS, rows * length, CUBE_DIM):
            row = self.weights.row(self.top + spot // length)
            k = self.plan.depth_at(step, spot % length)
            number = f32(0)
            if k < depth:
                element = self.weights.element(format, row, k) * format.gain
                number = element * f32(self.weights.scale(row, k))
            self.target[divmod(spot, length)] = number


@func
def _copy_turned(how: Tiling, target: Dynamic, x: Tensor, top: Dynamic, step: Dynamic) -> None:
    """For SIMD planes. Rows past the end of x repeat the last, so that no load needs a mask."""
    for line in range(PLANE_POS, target.shape[0], PLANE_COUNT):
        k = how.depth_at(step, line)
        for first in tuple(range(0, target.shape[1], PLANE_DIM)):
            j = first + UNIT_POS_PLANE
            number = f32(x[min(top + j, len(x) - 1), min(k, x.shape[1] - 1)])
            target[line, j] = number if k < x.shape[1] else 0


@func
def _zeros(plan: Plan) -> Dynamic:
    if plan.share is None:
        return tile.Fragment.full((plan.rows, plan.columns), 0, f32, "group")
    return partitioned.zero_sums(plan)


@func
def _multiply(plan: Plan, a: Dynamic, b: Dynamic, sums: Dynamic) -> Dynamic:
    return (
        tile.mma(a, b, sums) if plan.share is None else partitioned.add_products(plan, a, b, sums)
    )


@func
def _finish(plan: Plan, sums: Dynamic, bias: Dynamic, target: Dynamic) -> None:
    """`target` is a window on the result's transpose."""

    def store(part: Dynamic, window: Dynamic) -> None:
        if bias is not None:
            left = window.layout.offsets[1]
            part = part.map(lambda i, _, total: total + f32(bias[min(left + i, len(bias) - 1)]))
        part.store(window)

    if plan.share is None:
        store(sums, target)
    else:
        sums.each(store, partitioned.own_tiles(target, plan, sums[0, 0].shape, sums.tiles))


def tiled(x: Tensor, weights: Weights, bias: Dynamic, out: Tensor, how: Comptime[Tiling]) -> None:
    plan, (count, depth), sums = how.product, x.shape, _zeros(how.product)
    # Neighbouring cubes share weights, which are then read from memory once.
    down, across = divmod(CUBE_POS, ceil_div(count, plan.columns))
    top, left = down * plan.rows, across * plan.columns
    decoder = _Decoder(how, weights, top, shared_tile((plan.rows, plan.depth), how.dtype))
    copies = how.is_simd
    if copies:
        right = tile.Shared(shared_tile((plan.depth, plan.columns), how.dtype))
    else:
        pipe = pipeline(plan.stages, rolling(x, (plan.columns, plan.depth)))
    turns = plan.rows * how.runs // CUBE_DIM
    prefetches = 0 < turns <= _MOST_AHEAD and how.lanes == 1
    early = [divmod(UNIT_POS + k * CUBE_DIM, how.runs) for k in range(turns * prefetches)]
    held = [([u32(0)] * ceil_div(how.run, 4), weights.scales.dtype(1)) for _ in early]
    whole, steps, ahead = depth // plan.depth, ceil_div(depth, plan.depth), plan.stages - 1
    for step in range(-max(ahead, 1), steps):
        if not copies and 0 <= step + ahead < steps:
            pipe.fill(step + ahead, (left, (step + ahead) * plan.depth))
        if step == whole:
            decoder.put_ragged(step, depth)
        elif step >= 0 and prefetches:
            for (row, run), fetched in zip(early, held, strict=True):
                decoder.put(row, run, *fetched)
        elif step >= 0:
            decoder.put_whole(step)
        if copies and step >= 0:
            _copy_turned(how, right, x, left, step)
        sync_cube()
        # After the barrier, which would wait for these loads.
        if 0 <= step + 1 < whole:
            held = [decoder.fetch(step + 1, *place) for place in early]
        if step >= 0:
            b = right if copies else tile.Shared(pipe.wait(step)[0]).T
            sums = _multiply(plan, tile.Shared(decoder.target), b, sums)
            if not copies:
                pipe.release(step)
            sync_cube()
    _finish(plan, sums, bias, tile.Window.at(out, (left, top), (plan.columns, plan.rows)).T)
