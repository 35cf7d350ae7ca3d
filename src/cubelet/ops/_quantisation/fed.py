"""The schedule for a few 16-bit rows, on matrix hardware whose operands are a plane's registers.

Weights are decoded straight into the left operand, exactly, and the rows are the right one. Any
order of the depth will do if both have it, so the four lanes that share a weight's row each take
one run of memory. Those four runs are a chunk, which lies within a block and is scaled as one.

A step is four chunks, and each lane of such a quad reads the scale of one. It also gets two columns
of every product. So with two rows or fewer, one right operand serves the whole step: each pair of
its columns is another chunk of the rows, and a lane keeps only the product with its own chunk.
Each quad can then take any chunk, so four of them read one row, in whole lines of the cache.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from operator import add

from cubelet.devices.device import Device
from cubelet.ir.products import STRIP
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import DType, f32, lowered
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.planes import plane_shuffle, sync_cube, sync_plane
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
from cubelet.ops._planning import VECTOR_BYTES, interned, processors
from cubelet.ops._quantisation.formats import Format
from cubelet.ops._quantisation.weights import Weights
from cubelet.ops._teams import choose, tree
from cubelet.std.matrices.matrix import Matrix
from cubelet.std.matrices.products import mma

# The lanes that share a row of a matrix, and how many rows a plane has side by side.
_QUAD, _HALF = 4, STRIP // 2
_MOST_ROWS, _MOST_PLANES, _LEAST_RUN = 32, 16, 4
# The planes that a processor holds, given this kernel's registers, by a cube's strips.
_RESIDENT_PLANES = {1: 16, 2: 12}


@dataclass(frozen=True)
class Feeding:
    """A cube makes `rows` by `columns` of the result, and its planes share the depth."""

    format: Format
    rows: int
    columns: int
    planes: int
    run: int

    @property
    def length(self) -> int:
        """Of a run, in weights."""
        return self.run * self.format.per_byte

    @func
    def chunk(self, turn: Dynamic) -> Dynamic:
        """Of a step, the one that this quad reads in a turn. It is its own inverse."""
        return UNIT_POS_PLANE // _QUAD % _QUAD ^ turn if self.rows < _HALF else turn

    @func
    def column(self, turn: Dynamic) -> Dynamic:
        """Of half a strip, the one whose weights this quad reads in a turn."""
        quad = UNIT_POS_PLANE // _QUAD
        return quad - quad % _QUAD + turn if self.rows < _HALF else quad


def feeding(
    format: Format, sizes: tuple[int, int, int], block: int | None, dtype: DType, device: Device
) -> Feeding | None:
    """`sizes` are the rows, the columns and the depth. None if this schedule does not suit."""
    count, width, depth = sizes
    run, left = divmod(math.gcd(depth, block or 0), _QUAD * format.per_byte)
    run = math.gcd(run, VECTOR_BYTES)
    native = lowered(dtype) in device._target.capabilities.matrices.plane_products
    if not native or dtype.itemsize != 2 or left or run < _LEAST_RUN or count > _MOST_ROWS:
        return None
    strips = 1 if count <= 2 else 2
    rows, columns = next((n for n in (2, _HALF) if count <= n), STRIP), strips * STRIP
    cubes = -(-width // columns) * -(-count // rows)
    neighbours = -(-cubes // processors(device))
    steps = -(-depth // (_QUAD * _QUAD * run * format.per_byte))
    planes = max(min(_RESIDENT_PLANES[strips] // neighbours, _MOST_PLANES // strips, steps), 1)
    return interned(Feeding(format, rows, columns, planes, run))


@func
def _products(
    plan: Feeding, runs: list[Dynamic], given: list[list[Dynamic]], mask: Dynamic
) -> list[Dynamic]:
    """This lane's sums over a chunk, for each of its weights' rows in turn."""
    dtype, depth, sums = given[0][0].dtype, _QUAD * plan.length, []
    order = plan.format.paired_order(plan.length)
    values = [line[k] for line in given for k in order]
    values += [dtype(0)] * (2 * plan.length - len(values))
    right = Matrix.full((depth, STRIP), 0, dtype, "b").with_elements(values)
    for upper, lower in zip(runs[::2], runs[1::2], strict=True):
        values = [v for run in (upper, lower) for v in plan.format.paired(run, dtype, mask)]
        left = Matrix.full((STRIP, depth), 0, dtype, "a").with_elements(values)
        found = mma(left, right, Matrix.full((STRIP, STRIP), 0, f32)).elements()
        sums += [found[start + k][2] for start in (0, 4) for k in range(2 * len(given))]
    return sums


@func
def _step(
    plan: Feeding,
    lines: list[Dynamic],
    weights: Weights,
    left: Dynamic,
    first: Dynamic,
    sums: list[Dynamic],
) -> list[Dynamic]:
    """Adds the products of the four chunks from `first`. Past the end it rereads the last one."""
    chunks, each = len(lines[0]) // (_QUAD * plan.length), 2 * len(lines)
    quad, member = divmod(UNIT_POS_PLANE, _QUAD)

    def number(turn: Dynamic) -> Dynamic:
        return min(first + turn, chunks - 1) * _QUAD + member

    def given(turn: Dynamic) -> list[list[Dynamic]]:
        start = number(turn) * plan.length
        return [[line[start + k] for k in range(plan.length)] for line in lines]

    def added(turn: Dynamic, parts: list[Dynamic], factors: list[Dynamic]) -> list[Dynamic]:
        totals = [sums[spot] + part * factors[spot // each] for spot, part in enumerate(parts)]
        return list(choose(first + turn < chunks, totals, sums))

    def columns(turn: Dynamic) -> list[Dynamic]:
        return [weights.row(left + plan.column(turn) + j) for j in range(0, plan.columns, _HALF)]

    runs = [
        [weights.run(at, number(plan.chunk(turn)), plan.run) for at in columns(turn)]
        for turn in range(_QUAD)
    ]
    own = plan.chunk(member)
    scales = [f32(weights.scale(at, number(member) * plan.length)) for at in columns(own)]
    # Otherwise NVIDIA's assembler puts off the later loads, to save registers.
    sync_plane()
    if plan.rows < _HALF:
        right = given(quad // 2)
        kept, *others = [_products(plan, some, right, weights.mask) for some in runs]
        for turn, parts in unroll(enumerate(others, 1)):
            kept = list(choose(own == turn, parts, kept))
        return added(member, kept, scales)
    for turn, some in unroll(enumerate(runs)):
        factors = [plane_shuffle(scale, quad * _QUAD + turn) for scale in scales]
        sums = added(turn, _products(plan, some, given(turn), weights.mask), factors)
    return sums


def fed(x: Tensor, weights: Weights, bias: Dynamic, out: Tensor, plan: Comptime[Feeding]) -> None:
    top, left, batch = CUBE_POS_Y * plan.rows, CUBE_POS_X * plan.columns, x.shape[:-1]
    count, (quad, member) = math.prod(batch), divmod(UNIT_POS_PLANE, _QUAD)
    tops = [top + quad % plan.rows + i for i in range(0, plan.rows, _HALF)]
    lines = [x[*unravel(min(row, count - 1), batch), :] for row in tops]
    each, slots = 2 * len(lines), _HALF * len(lines)
    sums = [f32(0)] * (each * plan.columns // _HALF)
    for first in range(
        PLANE_POS * _QUAD, x.shape[-1] // (_QUAD * plan.length), PLANE_COUNT * _QUAD
    ):
        sums = _step(plan, lines, weights, left, first, sums)
    own = plan.column(plan.chunk(member))
    partial = shared((PLANE_COUNT, slots, plan.columns + 1), f32)
    for spot, total in unroll(enumerate(sums)):
        j, i = divmod(spot, each)
        partial[PLANE_POS, i // 2 * _HALF + 2 * member + i % 2, j * _HALF + own] = total
    sync_cube()
    for start in unroll(range(0, plan.rows * plan.columns, CUBE_DIM)):
        i, j = divmod(start + UNIT_POS, plan.columns)
        if (column := left + j) < out.shape[-1] and i < min(plan.rows, count - top):
            places = [(p, i + k, j) for p in range(PLANE_COUNT) for k in range(0, slots, plan.rows)]
            total = tree([partial[place] for place in places], add) * plan.format.gain
            total = total if bias is None else total + f32(bias[column])
            out[*unravel(top + i, batch), column] = total
