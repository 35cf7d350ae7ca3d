"""The schedules in which each plane, or each unit, multiplies its own partition of a tile."""

from __future__ import annotations

import dataclasses
import itertools

from cubelet import tile
from cubelet.lang.annotations import Comptime
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.positions import (
    CUBE_POS,
    PLANE_DIM,
    PLANE_POS,
    UNIT_POS_PLANE,
)
from cubelet.lang.values.storage import local
from cubelet.ops._batches import ceil_div, window
from cubelet.ops._matmul.plans import Plan, Schedule
from cubelet.ops._matmul.tasks import Product
from cubelet.std.matrices.pipelines import pipeline

# Steps of the depth that share their addresses.
_UNROLLED = 4


@func
def own_tiles(area: Dynamic, plan: Plan, shape: tuple[int, int], tiles: tuple[int, int]) -> Dynamic:
    """This plane's or unit's partition of a shared tile or a window."""
    assert plan.share is not None
    by_units = plan.share.by_units
    stage = tile.Stage(
        area, shape, tiles, (by_units and plan.schedule is not Schedule.BLOCKED, by_units)
    )
    across = plan.columns // (plan.share.tile[1] * plan.share.tiles[1])
    if by_units:
        return stage.partition(tile.UnitPartitioner(), 0, PLANE_DIM, across)
    return stage.partition(tile.PlanePartitioner(), PLANE_POS, PLANE_DIM, across)


@func
def zero_sums(plan: Plan) -> Dynamic:
    assert plan.share is not None
    shape = plan.share.tile[:2]
    like = (tile.Registers if plan.share.by_units else tile.Fragment).full(shape, 0, plan.sums)
    return tile.Partition.of(like.copy(tile.Zeros(shape, plan.sums)), plan.share.tiles)


@func
def add_products(plan: Plan, left: Dynamic, right: Dynamic, sums: Dynamic) -> Dynamic:
    assert plan.share is not None
    (rows, columns, deep), (m, n) = plan.share.tile, plan.share.tiles
    for k in range(plan.depth // deep):
        a = own_tiles(left.part((0, k), (plan.rows, deep)), plan, (rows, deep), (m, 1))
        b = own_tiles(right.part((k, 0), (deep, plan.columns)), plan, (deep, columns), (1, n))
        sums = tile.mma(a, b, sums)
    return sums


@func
def _finish(product: Product, plan: Plan, task: Dynamic, sums: Dynamic) -> None:
    targets = own_tiles(product.target(plan, task), plan, sums[0, 0].shape, sums.tiles)
    sums.each(lambda one, target: product.finish(task, one, target), targets)


@func
def _added(first: Dynamic, second: Dynamic) -> Dynamic:
    return first.each(lambda a, b: a.map(lambda _i, _j, x, y: x + y, b), second)


@func
def pipelined(product: Product, plan: Comptime[Plan]) -> None:
    """A cube for each task. All its planes copy the tiles, a few steps before they multiply."""
    pipe, task = pipeline(plan.stages, *product.sources(plan)), product.task(plan, CUBE_POS)
    sums, aside, ahead = zero_sums(plan), zero_sums(plan) if plan.stretch else None, plan.stages - 1
    for step in range(-ahead, task.steps):
        if step + ahead < task.steps:
            pipe.fill(step + ahead, *product.starts(plan, task, step + ahead))
        if step >= 0:
            left, right = map(tile.Shared, pipe.wait(step))
            sums = add_products(plan, left, right, sums)
            pipe.release(step)
            if plan.stretch and (step + 1) % plan.stretch == 0:
                sums, aside = zero_sums(plan), _added(aside, sums)
    _finish(product, plan, task, _added(aside, sums) if plan.stretch else sums)


@func
def blocked(product: Product, plan: Comptime[Plan]) -> None:
    """For SIMD planes, which take turns at a block of `b` while it is in the nearest cache.

    Each reads its rows of `a` where they are, and the next cache keeps those for the other strips.
    A row past the end repeats the last, and is dropped. Each step's products are summed afresh, so
    that a long sum does not swallow small terms.
    """
    assert plan.share is not None
    task, (m, n) = product.task(plan, CUBE_POS), plan.share.tiles
    strip = dataclasses.replace(plan, columns=plan.columns // plan.strips)
    strips = min(ceil_div(product.b.shape[-1] - task.column, strip.columns), plan.strips)
    pipe, totals = pipeline(1, product.sources(strip)[1]), local((plan.strips, m, n), plan.sums)
    rows = [min(task.row + PLANE_POS * m + i, product.a.shape[-2] - 1) for i in range(m)]

    def multiply(sums: Dynamic, step: Dynamic, block: Dynamic, k: Dynamic, deep: int) -> Dynamic:
        *batch, _, first = product.starts(plan, task, step)[0]
        lefts = [window(product.a, (*batch, i, first), (1, plan.depth), "undefined") for i in rows]
        a = [tuple(left.part((0, k * deep + j), (1, 1)) for j in range(deep)) for left in lefts]
        b = own_tiles(block.part((k, 0), (deep, strip.columns)), strip, (1, 1), (deep, n))
        return tile.mma(tile.Partition(tuple(a), "unit"), b, sums)

    for step in range(task.steps):
        depth = min(product.depth - task.depth - step * plan.depth, plan.depth)
        for number in range(strips):
            turn = step * strips + number
            *corner, column = product.starts(plan, task, step)[1]
            pipe.fill(turn, (*corner, column + number * strip.columns))
            block = tile.Shared(pipe.wait(turn)[0])
            if task.row + PLANE_POS * m < product.a.shape[-2]:
                sums = zero_sums(plan)
                for k in range(depth // _UNROLLED):
                    sums = multiply(sums, step, block, k, _UNROLLED)
                for k in range(depth - depth % _UNROLLED, depth):
                    sums = multiply(sums, step, block, k, 1)
                for i, j in unroll(itertools.product(range(m), range(n))):
                    totals[number, i, j] += sums[i, j][0, 0]
            pipe.release(turn)
    height = min(product.a.shape[-2] - task.row - PLANE_POS * m, m)
    for row in range(height):
        for number in range(strips):
            for j in unroll(range(n)):
                spot = PLANE_POS * m + row, (number * n + j) * PLANE_DIM + UNIT_POS_PLANE
                target = product.target(plan, task).part(spot, (1, 1))
                product.finish(task, tile.Registers(((totals[number, row, j],),)), target)
