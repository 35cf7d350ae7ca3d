"""The schedule for SIMD planes, which take turns at a block of `b` while it is in the cache.

A block is a few strips, each packed and as wide as a plane's sums. A plane reads its rows of `a`
where they are, and the nearest cache keeps those from one strip to the next. A row or a column past
the end repeats the last, and is dropped.
"""

from __future__ import annotations

import itertools

from cubelet import tile
from cubelet.lang.annotations import Comptime
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.hints import prefetch
from cubelet.lang.values.planes import sync_cube
from cubelet.lang.values.positions import CUBE_POS, PLANE_DIM, PLANE_POS, UNIT_POS_PLANE
from cubelet.lang.values.storage import local, shared
from cubelet.ops._batches import ceil_div
from cubelet.ops._matmul.plans import Plan
from cubelet.ops._matmul.tasks import Product
from cubelet.ops._transposing import turned

# Steps of the depth that share their addresses.
_UNROLLED = 4
# The lines of a block are too far apart for a processor's own prefetcher.
_LINES_AHEAD = 4
# Rows this far apart share the sets of the nearest cache, which hold only one plane's.
_WAY_BYTES = 4096


@func
def _fill(
    block: Dynamic, strips: Dynamic, depth: Dynamic, b: Dynamic, start: Dynamic, plan: Plan
) -> None:
    """Lanes follow the lines of `b`. If those run along the depth, squares turn in registers."""
    (*batch, top, left), width = start, block.shape[-1]
    lane, firsts = UNIT_POS_PLANE, range(0, width, PLANE_DIM)

    def element(k: Dynamic, column: Dynamic) -> Dynamic:
        return plan.sums(b[*batch, top + k, min(left + column, b.shape[-1] - 1)])

    if not plan.turns:
        for k in range(PLANE_POS, depth, plan.planes):
            for number in range(strips):
                for j in unroll(firsts):
                    column = number * width + j + lane
                    prefetch(b, (*batch, top + k + _LINES_AHEAD, left + column))
                    block[number, k, j + lane] = element(k, column)
        return
    assert plan.depth % PLANE_DIM == 0, "the last square would pass the end of its strip"
    down = ceil_div(depth, PLANE_DIM)
    # Planes run one after another, so each goes on where the last left off.
    share = ceil_div(squares := strips * len(firsts) * down, plan.planes)
    for square in range(PLANE_POS * share, min(PLANE_POS * share + share, squares)):
        column, k = (at * PLANE_DIM for at in divmod(square, down))
        lines = [element(min(k + lane, depth - 1), column + j) for j in range(PLANE_DIM)]
        for i, line in unroll(enumerate(turned(lines))):
            block[column // width, k + i, column % width + lane] = line


@func
def _multiply(sums: Dynamic, rows: Dynamic, k: Dynamic, line: Dynamic) -> Dynamic:
    """Adds the products of element `k` of each row with a line of a strip."""
    right = tuple(line[j + UNIT_POS_PLANE] for j in range(0, len(line), PLANE_DIM))
    left = tuple((row[k],) for row in rows)
    return tile.mma(tile.Registers(left), tile.Registers((right,)), sums)


@func
def blocked(product: Product, plan: Comptime[Plan]) -> None:
    """Each step's products are summed afresh, so that a long sum does not swallow small terms."""
    assert plan.share is not None
    task, (m, n), a, b = product.task(plan, CUBE_POS), plan.share.tiles, product.a, product.b
    strips = min(ceil_div(b.shape[-1] - task.column, n * PLANE_DIM), plan.strips)
    block = shared((plan.strips, plan.depth, n * PLANE_DIM), plan.sums)
    totals, top = local((plan.strips * n, m), plan.sums), task.row + PLANE_POS * m
    # With each of several strips, a plane asks for this many of the next plane's rows.
    asked = ceil_div(m, plan.strips) if plan.strips > 1 else 0
    # If those would evict its own, it asks for its own again.
    ahead = top + m * (a.strides[-2] % (_WAY_BYTES // a.dtype.itemsize) != 0)
    for step in range(task.steps):
        (*batch, _, first), start = product.starts(plan, task, step)
        depth = min(product.depth - first, plan.depth)
        _fill(block, strips, depth, b, start, plan)
        sync_cube()
        rows = [a[*batch, min(top + i, a.shape[-2] - 1)] for i in range(m)]
        for number in range(strips if top < a.shape[-2] else 0):
            sums, whole = tile.Registers.full((m, n), 0, plan.sums), depth - depth % _UNROLLED
            for k in range(0, whole, _UNROLLED):
                for i in unroll(range(asked)):
                    prefetch(a, (*batch, ahead + min(number * asked + i, m - 1), first + k))
                for j in unroll(range(_UNROLLED)):
                    sums = _multiply(sums, rows, first + k + j, block[number, k + j])
            for k in range(whole, depth):
                sums = _multiply(sums, rows, first + k, block[number, k])
            for i, j in unroll(itertools.product(range(m), range(n))):
                totals[number * n + j, i] += sums.rows[i][j]
        sync_cube()
    for row in range(min(a.shape[-2] - top, m)):
        for j in range(strips * n):
            spot = PLANE_POS * m + row, j * PLANE_DIM + UNIT_POS_PLANE
            target = product.target(plan, task).part(spot, (1, 1))
            product.finish(task, tile.Registers(((totals[j, row],),)), target)
