"""Cuts a product into tasks, each a tile of the result over some of the depth."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.positions import coords
from cubelet.ops._matmul.plans import Plan
from cubelet.ops._windows import broadcast, ceil_div, rolling, unravel, window
from cubelet.runtime.kernel import kernel


@dataclass(frozen=True)
class Epilogue:
    """`function(sum, index, *arguments)` gives the result's element. It may be None."""

    function: Callable[..., Dynamic] | None
    arguments: tuple[Dynamic, ...]

    def __call__(self, value: Dynamic, index: tuple[Dynamic, ...]) -> Dynamic:
        return value if self.function is None else self.function(value, index, *self.arguments)


@dataclass(frozen=True)
class Task:
    """It takes `steps` of the plan's depth, from `depth`, for matrix `batch` of the result."""

    batch: tuple[Dynamic, ...]
    row: Dynamic
    column: Dynamic
    depth: Dynamic
    steps: Dynamic


@dataclass(frozen=True)
class Product:
    """`a`, `b` and `out` are the tensors as batches of matrices. `turned` transposes `b`'s.

    If the plan splits the depth, the result has a first axis with the sums of each part.
    """

    x1: Tensor
    x2: Tensor
    result: Tensor
    turned: Comptime[bool]
    epilogue: Epilogue

    @property
    def a(self) -> Dynamic:
        return self.x1[None] if self.x1.ndim == 1 else self.x1

    @property
    def b(self) -> Dynamic:
        return self.x2[:, None] if self.x2.ndim == 1 else self.x2

    @property
    def out(self) -> Dynamic:
        out = self.result[..., None] if self.x2.ndim == 1 else self.result
        return out[..., None, :] if self.x1.ndim == 1 else out

    def finished(
        self, value: Dynamic, batch: tuple[Dynamic, ...], row: Dynamic, column: Dynamic
    ) -> Dynamic:
        """The result's element for a sum."""
        kept = [at for at, x in ((row, self.x1), (column, self.x2)) if x.ndim > 1]
        return self.epilogue(value, (*batch, *kept))

    def task_count(self, plan: Plan) -> Dynamic:
        *batch, rows, columns = self.out.shape
        return math.prod(batch) * ceil_div(rows, plan.rows) * ceil_div(columns, plan.columns)

    def task(self, plan: Plan, number: Dynamic) -> Task:
        """Tasks go down bands of a few tiles, so that those running together share operands."""
        *batches, rows, columns = self.out.shape
        down, across = ceil_div(rows, plan.rows), ceil_div(columns, plan.columns)
        matrix, tile = divmod(number, down * across)
        band, within = divmod(tile, plan.band * across)
        column, row = divmod(within, min(plan.band, down - band * plan.band))
        batch, first = unravel(matrix, batches), 0
        steps = ceil_div(self.a.shape[-1], plan.depth)
        if plan.splits:
            each = ceil_div(steps, batches[0])
            first = batch[0] * each
            steps = max(min(each, steps - first), 0)
        top = (band * plan.band + row) * plan.rows
        return Task(batch, top, column * plan.columns, first * plan.depth, steps)

    def sources(self, plan: Plan) -> tuple[Dynamic, Dynamic]:
        """For a pipeline."""
        right = (plan.columns, plan.depth) if self.turned else (plan.depth, plan.columns)
        return rolling(self.a, (plan.rows, plan.depth)), rolling(self.b, right)

    def offsets(self, plan: Plan, task: Task, step: Dynamic) -> tuple[Dynamic, Dynamic]:
        """Where a step's tiles start in `a` and `b`."""
        depth = task.depth + step * plan.depth
        right = (task.column, depth) if self.turned else (depth, task.column)
        left = (*broadcast(self.a, task.batch, 2), task.row, depth)
        return left, (*broadcast(self.b, task.batch, 2), *right)

    def finish(self, task: Task, sums: Dynamic) -> None:
        """Write a task's matrix of sums."""
        rows, columns = self.out.shape[-2:]

        def element(i: Dynamic, j: Dynamic, value: Dynamic) -> Dynamic:
            # What lies past the edge is dropped, but the function must not see its index.
            row, column = min(task.row + i, rows - 1), min(task.column + j, columns - 1)
            return self.finished(value, task.batch, row, column)

        if self.epilogue.function is not None:
            sums = (
                sums.cast(float) if self.out.dtype.is_float and not sums.dtype.is_float else sums
            ).map(element)
        sums.store(*window(self.out, task.batch, (task.row, task.column), sums.shape))


@kernel
def add_parts(parts: Tensor, out: Tensor, epilogue: Epilogue) -> None:
    """In order, so that every run gives the same bits."""
    total = parts.dtype(0)
    for part in range(len(parts)):
        total += parts[(part, *coords())]
    out[coords()] = epilogue(total, coords())
