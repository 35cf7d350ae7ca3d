"""The schedule for a few rows times quantised weights, whose speed is that of reading those once.

The depth is cut into chunks, each within one block. A chunk's products are summed as they are, and
the sum is then scaled, so that a weight costs its decoding and one multiply-add for each row.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from cubelet.devices.device import Device
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import f32
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.planes import plane_sum, sync_cube
from cubelet.lang.values.positions import (
    CUBE_DIM,
    CUBE_POS_X,
    CUBE_POS_Y,
    PLANE_COUNT,
    PLANE_POS,
    UNIT_POS,
    UNIT_POS_PLANE,
)
from cubelet.lang.values.storage import shared
from cubelet.ops._batches import unravel
from cubelet.ops._planning import VECTOR_BYTES, interned, planes_within, power_down, processors
from cubelet.ops._quantisation.formats import Format
from cubelet.ops._quantisation.weights import Weights

_MOST_ROWS, _MOST_TURNS, _MOST_PLANES = 4, 4, 8
# The planes that a GPU's processor holds, given this kernel's registers.
_RESIDENT_PLANES = 16


@dataclass(frozen=True)
class Streaming:
    """A cube makes `rows` by `columns` of the result.

    `lanes` neighbours share a chunk, of which each takes `turns` runs of `run` bytes.
    """

    format: Format
    rows: int
    columns: int
    planes: int
    lanes: int
    turns: int
    run: int

    @property
    def chunk(self) -> int:
        return self.lanes * self.turns * self.run * self.format.per_byte


def streaming(
    format: Format, sizes: tuple[int, int, int], block: int | None, device: Device
) -> Streaming:
    """`sizes` are the rows, the columns and the depth. A `block` of None allows any chunk."""
    (count, width, depth), in_block = sizes, (block or 0) // format.per_byte
    rows = -(-count // -(-count // _MOST_ROWS))
    if device.is_simd:
        # A byte for each lane is one widening load, and a register's weights then have one scale.
        lanes = 1 if in_block % device.plane_dim else device.plane_dim
        turns, columns = math.gcd(in_block // lanes, _MOST_TURNS), 4 if rows < 3 else 2
        return interned(Streaming(format, rows, columns, 1, lanes, turns, 1))
    run, columns = math.gcd(in_block, VECTOR_BYTES), 8 if rows < 3 else 4
    steps = depth // (run * format.per_byte * device.plane_dim)
    room = _RESIDENT_PLANES * processors(device) // (-(-width // columns) * -(-count // rows))
    planes = planes_within(min(room, steps, _MOST_PLANES), device)
    return interned(Streaming(format, rows, columns, power_down(planes), 1, 1, run))


@func
def _of_chunk(
    plan: Streaming, lines: list[Dynamic], weights: Weights, columns: list[Dynamic], chunk: Dynamic
) -> list[Dynamic]:
    """This lane's share of each sum of products, before scaling."""
    sums, length = [f32(0)] * (plan.rows * plan.columns), plan.run * plan.format.per_byte
    for turn in tuple(range(plan.turns)):
        number = (chunk * plan.turns + turn) * plan.lanes + UNIT_POS % plan.lanes
        runs = [weights.run(column, number, plan.run) for column in columns]
        decoded = [plan.format.elements(run, plan.run, weights.mask) for run in runs]
        given = [[f32(line[number * length + k]) for k in range(length)] for line in lines]
        # Every run is needed at once, so that a GPU's assembler does not put off loading some.
        for k in tuple(range(length)):
            products = [numbers[k] * each[k] for numbers in given for each in decoded]
            sums = [total + product for total, product in zip(sums, products, strict=True)]
    return sums


def streamed(
    x: Tensor, weights: Weights, bias: Dynamic, out: Tensor, plan: Comptime[Streaming]
) -> None:
    top, left = CUBE_POS_Y * plan.rows, CUBE_POS_X * plan.columns
    batch, depth = x.shape[:-1], x.shape[-1]
    count = math.prod(batch)
    lines = [x[*unravel(min(top + i, count - 1), batch), :] for i in range(plan.rows)]
    columns = [weights.row(left + j) for j in range(plan.columns)]
    sums, chunks = [f32(0)] * (plan.rows * plan.columns), depth // plan.chunk
    team, teams = UNIT_POS // plan.lanes, CUBE_DIM // plan.lanes
    for chunk in range(team, chunks, teams):
        scales = [f32(weights.scale(column, chunk * plan.chunk)) for column in columns]
        for spot, part in enumerate(_of_chunk(plan, lines, weights, columns, chunk)):
            sums[spot] += part * scales[spot % plan.columns]
    for k in range(chunks * plan.chunk + team, depth, teams):
        for j, column in enumerate(columns):
            weight = weights.element(plan.format, column, k) * f32(weights.scale(column, k))
            for i, line in enumerate(lines):
                sums[i * plan.columns + j] += where(
                    UNIT_POS % plan.lanes == 0, weight * f32(line[k]), 0
                )
    parts, sums = shared((PLANE_COUNT, len(sums)), f32), [plane_sum(each) for each in sums]
    if UNIT_POS_PLANE == 0:
        for spot, each in enumerate(sums):
            parts[PLANE_POS, spot] = each
    sync_cube()
    for spot in range(UNIT_POS, len(sums), CUBE_DIM):
        row, column = top + spot // plan.columns, left + spot % plan.columns
        if row < count and column < out.shape[-1]:
            total = sum(parts[plane, spot] for plane in range(PLANE_COUNT)) * plan.format.gain
            out[*unravel(row, batch), column] = total if bias is None else total + f32(bias[column])
