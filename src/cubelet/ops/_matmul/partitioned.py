"""The schedules in which each plane, or each unit, multiplies its own partition of a tile."""

from __future__ import annotations

from cubelet import tile
from cubelet.lang.annotations import Comptime
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.positions import (
    CUBE_POS,
    PLANE_DIM,
    PLANE_POS,
)
from cubelet.ops._matmul.plans import Plan
from cubelet.ops._matmul.tasks import Product
from cubelet.std.matrices.pipelines import pipeline


@func
def _own(area: Dynamic, plan: Plan, shape: tuple[int, int], tiles: tuple[int, int]) -> Dynamic:
    """This plane's or unit's partition of a shared tile or a window."""
    assert plan.share is not None
    stage = tile.Stage(area, shape, tiles, dealt=plan.share.by_units)
    across = plan.columns // (plan.share.tile[1] * plan.share.tiles[1])
    if plan.share.by_units:
        return stage.partition(tile.UnitPartitioner(), 0, PLANE_DIM, across)
    return stage.partition(tile.PlanePartitioner(), PLANE_POS, PLANE_DIM, across)


@func
def _zeros(plan: Plan) -> Dynamic:
    assert plan.share is not None
    shape = plan.share.tile[:2]
    like = (tile.Registers if plan.share.by_units else tile.Fragment).full(shape, 0, plan.sums)
    return tile.Partition.of(like.copy(tile.Zeros(shape, plan.sums)), plan.share.tiles)


@func
def _multiply(plan: Plan, left: Dynamic, right: Dynamic, depth: Dynamic, sums: Dynamic) -> Dynamic:
    assert plan.share is not None
    (rows, columns, deep), (m, n) = plan.share.tile, plan.share.tiles
    for k in range(depth // deep):
        a = _own(left.part((0, k), (plan.rows, deep)), plan, (rows, deep), (m, 1))
        b = _own(right.part((k, 0), (deep, plan.columns)), plan, (deep, columns), (1, n))
        sums = tile.mma(a, b, sums)
    return sums


@func
def _finish(product: Product, plan: Plan, task: Dynamic, sums: Dynamic) -> None:
    targets = _own(product.target(plan, task), plan, sums[0, 0].shape, sums.tiles)
    sums.each(lambda one, target: product.finish(task, one, target), targets)


@func
def pipelined(product: Product, plan: Comptime[Plan]) -> None:
    """A cube for each task. All its planes copy the tiles, a few steps before they multiply."""
    pipe, task = pipeline(plan.stages, *product.sources(plan)), product.task(plan, CUBE_POS)
    sums, ahead = _zeros(plan), plan.stages - 1
    for step in range(-ahead, task.steps):
        if step + ahead < task.steps:
            pipe.fill(step + ahead, *product.starts(plan, task, step + ahead))
        if step >= 0:
            left, right = map(tile.Shared, pipe.wait(step))
            sums = _multiply(plan, left, right, plan.depth, sums)
            pipe.release(step)
    _finish(product, plan, task, sums)


@func
def blocked(product: Product, plan: Comptime[Plan]) -> None:
    """For SIMD planes, which take turns at a block of `b` while it is in the cache.

    Each reads its rows of `a` where they are. A row past the end repeats the last, and is dropped.
    """
    task, sums = product.task(plan, CUBE_POS), _zeros(plan)
    pipe = pipeline(1, product.sources(plan)[1])
    for step in range(task.steps):
        pipe.fill(step, product.starts(plan, task, step)[1])
        left, right = product.windows(plan, task, step, "edge")[0], tile.Shared(pipe.wait(step)[0])
        depth = min(product.depth - task.depth - step * plan.depth, plan.depth)
        sums = _multiply(plan, left, right, depth, sums)
        pipe.release(step)
    _finish(product, plan, task, sums)
