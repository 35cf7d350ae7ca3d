"""The schedule for SIMD planes, which take turns at a block of `b` while it is in the cache.

A block is a few strips, each packed and as wide as a plane's sums. A plane reads its rows of `a`
where they are, and the nearest cache keeps those from one strip to the next. A row or a column past
the end repeats the last, and is dropped.
"""

from __future__ import annotations

import dataclasses
import itertools

from cubelet import tile
from cubelet.lang.annotations import Comptime
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.hints import prefetch
from cubelet.lang.values.planes import sync_cube
from cubelet.lang.values.positions import CUBE_POS, PLANE_DIM, PLANE_POS, UNIT_POS_PLANE
from cubelet.lang.values.storage import local
from cubelet.ops._batches import ceil_div, window
from cubelet.ops._matmul.partitioned import own_tiles, zero_sums
from cubelet.ops._matmul.plans import Plan
from cubelet.ops._matmul.tasks import Product
from cubelet.ops._transposing import turned
from cubelet.std.matrices.tiles import shared_tile

# Steps of the depth that share their addresses.
_UNROLLED = 4
# The lines of a block are too far apart for a processor's own prefetcher.
_LINES_AHEAD = 4


@func
def _fill(
    block: Dynamic, strips: Dynamic, depth: Dynamic, b: Dynamic, start: Dynamic, plan: Plan
) -> None:
    """Lanes follow the lines of `b`. If those run along the depth, squares turn in registers."""
    (*batch, top, left), width = start, plan.columns // plan.strips
    lane, firsts = UNIT_POS_PLANE, range(0, width, PLANE_DIM)

    def element(k: Dynamic, column: Dynamic) -> Dynamic:
        return plan.sums(b[*batch, top + k, min(left + column, b.shape[-1] - 1)])

    if not plan.turns:
        for k in range(PLANE_POS, depth, plan.planes):
            for number in range(strips):
                for j in unroll(firsts):
                    column = number * width + j + lane
                    prefetch(b, (*batch, top + k + _LINES_AHEAD, left + column))
                    block[number][k, j + lane] = element(k, column)
        return
    down = ceil_div(depth, PLANE_DIM)
    # Planes run one after another, so each goes on where the last left off.
    share = ceil_div(squares := strips * len(firsts) * down, plan.planes)
    for square in range(PLANE_POS * share, min(PLANE_POS * share + share, squares)):
        column, k = (at * PLANE_DIM for at in divmod(square, down))
        lines = [element(min(k + lane, depth - 1), column + j) for j in range(PLANE_DIM)]
        for i, line in unroll(enumerate(turned(lines))):
            block[column // width][k + i, column % width + lane] = line


@func
def blocked(product: Product, plan: Comptime[Plan]) -> None:
    """Each step's products are summed afresh, so that a long sum does not swallow small terms."""
    assert plan.share is not None
    task, (m, n) = product.task(plan, CUBE_POS), plan.share.tiles
    strip = dataclasses.replace(plan, columns=plan.columns // plan.strips)
    strips = min(ceil_div(product.b.shape[-1] - task.column, strip.columns), plan.strips)
    block = shared_tile((plan.depth, strip.columns), plan.sums, plan.strips)
    totals, top = local((plan.strips, m, n), plan.sums), task.row + PLANE_POS * m
    rows = [min(top + i, product.a.shape[-2] - 1) for i in range(m)]
    # With each of several strips, a plane asks for this many of the next plane's rows.
    asked = ceil_div(m, plan.strips) if plan.strips > 1 else 0

    def multiply(sums: Dynamic, step: Dynamic, number: Dynamic, k: Dynamic, deep: int) -> Dynamic:
        *batch, _, first = product.starts(plan, task, step)[0]
        for i in unroll(range(asked)):
            prefetch(product.a, (*batch, top + m + number * asked + i, first + k * deep))
        lefts = [window(product.a, (*batch, i, first), (1, plan.depth), "undefined") for i in rows]
        a = [tuple(left.part((0, k * deep + j), (1, 1)) for j in range(deep)) for left in lefts]
        lines = tile.Shared(block[number]).part((k, 0), (deep, strip.columns))
        b = own_tiles(lines, strip, (1, 1), (deep, n))
        return tile.mma(tile.Partition(tuple(a), "unit"), b, sums)

    for step in range(task.steps):
        depth = min(product.depth - task.depth - step * plan.depth, plan.depth)
        _fill(block, strips, depth, product.b, product.starts(plan, task, step)[1], plan)
        sync_cube()
        for number in range(strips if top < product.a.shape[-2] else 0):
            sums = zero_sums(plan)
            for k in range(depth // _UNROLLED):
                sums = multiply(sums, step, number, k, _UNROLLED)
            for k in range(depth - depth % _UNROLLED, depth):
                sums = multiply(sums, step, number, k, 1)
            for i, j in unroll(itertools.product(range(m), range(n))):
                totals[number, i, j] += sums[i, j][0, 0]
        sync_cube()
    for row in range(min(product.a.shape[-2] - top, m)):
        for number in range(strips):
            for j in unroll(range(n)):
                spot = PLANE_POS * m + row, (number * n + j) * PLANE_DIM + UNIT_POS_PLANE
                target = product.target(plan, task).part(spot, (1, 1))
                product.finish(task, tile.Registers(((totals[number, row, j],),)), target)
