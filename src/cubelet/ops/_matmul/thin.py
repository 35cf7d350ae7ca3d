"""The schedule for a few rows times a matrix, whose speed is that of reading the matrix once."""

from __future__ import annotations

from cubelet import tile
from cubelet.lang.annotations import Comptime
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.planes import sync_cube
from cubelet.lang.values.positions import (
    CUBE_DIM,
    CUBE_POS,
    PLANE_POS,
    UNIT_POS,
)
from cubelet.ops._matmul.plans import Plan, Schedule
from cubelet.ops._matmul.tasks import Product
from cubelet.std.matrices.tiles import shared_tile


@func
def _zeros(plan: Plan) -> Dynamic:
    """The lanes share whichever axis of `b` is contiguous."""
    shape = plan.rows, plan.columns
    if plan.schedule is Schedule.INTERLEAVED:
        return tile.Interleaved(tile.Registers.full(shape, 0, plan.sums), plan.run)
    return tile.PlaneVector.full(shape, 0, plan.sums, 1, plan.run)


@func
def thin(product: Product, plan: Comptime[Plan]) -> None:
    """The planes of a cube take turns along the depth, and their sums are added in order."""
    task, sums = product.task(plan, CUBE_POS), _zeros(plan)
    whole = product.whole_steps(plan, task)
    for step in range(PLANE_POS, whole, plan.planes):
        sums = tile.mma(*product.windows(plan, task, step, "undefined"), sums)
    for step in range(whole + PLANE_POS, task.steps, plan.planes):
        sums = tile.mma(*product.windows(plan, task, step), sums)
    parts = shared_tile(sums.shape, plan.sums, count=plan.planes)
    sums.store(tile.Shared(parts[PLANE_POS]))
    sync_cube()
    for spot in range(UNIT_POS, plan.rows * plan.columns, CUBE_DIM):
        index = divmod(spot, plan.columns)
        total = tile.Registers(((sum(parts[k][index] for k in range(plan.planes)),),))
        product.finish(task, total, product.target(plan, task).part(index, (1, 1)))
