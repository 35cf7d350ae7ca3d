"""The schedules in which each plane, or each unit, multiplies its own partition of a tile."""

from __future__ import annotations

from cubelet import tile
from cubelet.lang.annotations import Comptime
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.positions import CUBE_POS, PLANE_DIM, PLANE_POS
from cubelet.ops._matmul.plans import Plan, Schedule
from cubelet.ops._matmul.tasks import Product
from cubelet.std.matrices.pipelines import pipeline


@func
def own_tiles(area: Dynamic, plan: Plan, shape: tuple[int, int], tiles: tuple[int, int]) -> Dynamic:
    """This plane's or unit's partition of a shared tile or a window."""
    assert plan.share is not None
    by_units = plan.share.by_units
    # Quantised products on SIMD planes have blocked plans, whose units keep neighbouring rows.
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
