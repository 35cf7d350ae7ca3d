"""The schedules for matrix hardware, in which tiles of both operands pass through a pipeline."""

from __future__ import annotations

from cubelet.lang.annotations import Comptime
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.positions import CUBE_COUNT, CUBE_POS
from cubelet.ops._matmul.plans import Plan
from cubelet.ops._matmul.tasks import Product
from cubelet.runtime.kernel import kernel
from cubelet.std.matrices.groups import roles
from cubelet.std.matrices.matrix import Matrix
from cubelet.std.matrices.pipelines import pipeline
from cubelet.std.matrices.products import mma


@func
def _zeros(plan: Plan) -> Matrix:
    return Matrix.full((plan.rows, plan.columns), 0, plan.sums, scope="group")


@func
def _multiply(pipe: Dynamic, step: Dynamic, turned: bool, sums: Matrix) -> Matrix:
    left, right = pipe.wait(step)
    a, b = (
        Matrix.borrow(left, "a", "group"),
        Matrix.borrow(right.T if turned else right, "b", "group"),
    )
    sums = mma(a, b, sums)
    pipe.release(step)
    return sums


@kernel
def pipelined(product: Product, plan: Comptime[Plan]) -> None:
    """A cube for each task. All its planes copy the tiles, a few steps before they multiply."""
    pipe, task = pipeline(plan.stages, *product.sources(plan)), product.task(plan, CUBE_POS)
    sums, ahead = _zeros(plan), plan.stages - 1
    for step in range(-ahead, task.steps):
        if step + ahead < task.steps:
            pipe.fill(step + ahead, *product.offsets(plan, task, step + ahead))
        if step >= 0:
            sums = _multiply(pipe, step, product.turned, sums)
    product.finish(task, sums)


@kernel
def specialised(product: Product, plan: Comptime[Plan]) -> None:
    """Each cube takes many tasks. One role copies, and starts the next while one is written."""
    sources, count = product.sources(plan), product.task_count(plan)
    pipe = pipeline(plan.stages, *sources, producers=plan.producers, consumers=plan.planes)

    def produce() -> None:
        done = 0
        for number in range(CUBE_POS, count, CUBE_COUNT):
            task = product.task(plan, number)
            for step in range(task.steps):
                pipe.fill(done + step, *product.offsets(plan, task, step))
            done += task.steps

    def consume() -> None:
        done = 0
        for number in range(CUBE_POS, count, CUBE_COUNT):
            task, sums = product.task(plan, number), _zeros(plan)
            for step in range(done, done + task.steps):
                sums = _multiply(pipe, step, product.turned, sums)
            done += task.steps
            product.finish(task, sums)

    roles((plan.planes, consume), (plan.producers, produce))
