"""Cuts a product into tasks, each a tile of the result over some of the depth."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cubelet.errors import CompileError
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic, with_checks
from cubelet.lang.values.positions import coords
from cubelet.ops._batches import broadcast, ceil_div, rolling, unravel, window
from cubelet.ops._matmul.plans import Plan
from cubelet.runtime.kernel import kernel
from cubelet.tile import Window


@dataclass(frozen=True)
class Epilogue:
    """`function(sum, index, *arguments)` gives the result's element. It may be None."""

    function: Callable[..., Dynamic] | None
    arguments: tuple[Dynamic, ...]

    def __call__(self, value: Dynamic, index: tuple[Dynamic, ...], stored: DType) -> Dynamic:
        if self.function is not None:
            value = with_checks(self.function, value, index, *self.arguments)
        _require_storable(isinstance(value, float), stored)
        return value


def _require_storable(floating: bool, stored: DType) -> None:
    if floating and not stored.is_float:
        raise CompileError(f"the epilogue gives a float, but the result is {stored}", "cast it")


@dataclass(frozen=True)
class Task:
    """It takes `steps` of the plan's depth, from `depth`, for matrix `batch` of the result."""

    batch: tuple[Dynamic, ...]
    row: Dynamic
    column: Dynamic
    depth: Dynamic
    steps: Dynamic


class Product(NamedTuple):
    """`a`, `b` and `out` are the tensors as batches of matrices, so that `out = a @ b`.

    With `turned`, `x2` holds the transposes of its matrices. With `flipped`, `out` is the transpose
    of the result. If the plan splits the depth, the result has a first axis for the parts.
    """

    x1: Tensor
    x2: Tensor
    result: Tensor
    turned: Comptime[bool]
    flipped: Comptime[bool]
    epilogue: Epilogue

    def _sides(self) -> tuple[Dynamic, Dynamic]:
        left = self.x1[None] if self.x1.ndim == 1 else self.x1
        right = self.x2[:, None] if self.x2.ndim == 1 else self.x2.mT if self.turned else self.x2
        return (right.mT, left.mT) if self.flipped else (left, right)

    @property
    def a(self) -> Dynamic:
        return self._sides()[0]

    @property
    def b(self) -> Dynamic:
        return self._sides()[1]

    @property
    def depth(self) -> Dynamic:
        """Either operand may have been padded with zeros."""
        return min(self.a.shape[-1], self.b.shape[-2])

    @property
    def out(self) -> Dynamic:
        out = self.result[..., None] if self.x2.ndim == 1 else self.result
        out = out[..., None, :] if self.x1.ndim == 1 else out
        return out.mT if self.flipped else out

    def _tiles(self, plan: Plan) -> tuple[Dynamic, Dynamic]:
        rows, columns = self.out.shape[-2:]
        down = ceil_div(rows, plan.rows * plan.together) * plan.together
        return down, ceil_div(columns, plan.columns)

    def task_count(self, plan: Plan) -> Dynamic:
        return math.prod((*self.out.shape[:-2], *self._tiles(plan)))

    def task(self, plan: Plan, number: Dynamic) -> Task:
        """Tasks go down bands of a few tiles, so that those running together share operands."""
        batches, (down, across) = self.out.shape[:-2], self._tiles(plan)
        matrix, tile = divmod(number, down * across)
        band, within = divmod(tile, plan.band * across)
        column, row = divmod(within, min(plan.band, down - band * plan.band))
        batch, first = unravel(matrix, batches), 0
        steps = ceil_div(self.depth, plan.depth)
        if plan.splits:
            each = ceil_div(steps, batches[0])
            first = batch[0] * each
            steps = max(min(each, steps - first), 0)
        top = (band * plan.band + row) * plan.rows
        return Task(batch, top, column * plan.columns, first * plan.depth, steps)

    def sources(self, plan: Plan) -> tuple[Dynamic, Dynamic]:
        """For a pipeline."""
        return rolling(self.a, (plan.rows, plan.depth)), rolling(self.b, (plan.depth, plan.columns))

    def starts(self, plan: Plan, task: Task, step: Dynamic) -> tuple[Dynamic, Dynamic]:
        """Where a step's tiles start in `a` and `b`."""
        depth = task.depth + step * plan.depth
        left = (*broadcast(self.a, task.batch, 2), task.row, depth)
        return left, (*broadcast(self.b, task.batch, 2), depth, task.column)

    def windows(
        self, plan: Plan, task: Task, step: Dynamic, boundary: Dynamic = 0
    ) -> tuple[Window, Window]:
        left, right = self.starts(plan, task, step)
        return (
            window(self.a, left, (plan.rows, plan.depth), boundary),
            window(self.b, right, (plan.depth, plan.columns), boundary),
        )

    def whole_steps(self, plan: Plan, task: Task) -> Dynamic:
        """How many of the task's steps have both their tiles inside the operands."""
        rows, columns = self.out.shape[-2:]
        inside = task.row + plan.rows <= rows and task.column + plan.columns <= columns
        return max(min((self.depth - task.depth) // plan.depth, task.steps), 0) * inside

    def target(self, plan: Plan, task: Task) -> Window:
        return window(self.out, (*task.batch, task.row, task.column), (plan.rows, plan.columns))

    def finish(self, task: Task, sums: Dynamic, target: Window) -> None:
        """Write a tile of sums to a part of the task's target."""
        (top, left), (rows, columns) = target.layout.offsets[-2:], self.out.shape[-2:]

        def element(i: Dynamic, j: Dynamic, value: Dynamic) -> Dynamic:
            # What lies past the edge is dropped, but the function must not see its index.
            place = min(top + i, rows - 1), min(left + j, columns - 1)
            sides = zip(place[::-1] if self.flipped else place, (self.x1, self.x2), strict=True)
            index = *task.batch, *(at for at, x in sides if x.ndim > 1)
            return self.epilogue(value, index, self.out.dtype)

        if self.epilogue.function is not None:
            sums = sums.map(element, dtype=self.out.dtype)
        sums.store(target)


@kernel
def add_parts(parts: Tensor, out: Tensor, epilogue: Epilogue) -> None:
    """In order, so that every run gives the same bits."""
    total = parts.dtype(0)
    for part in range(len(parts)):
        total += parts[(part, *coords())]
    out[coords()] = epilogue(total, coords(), out.dtype)
