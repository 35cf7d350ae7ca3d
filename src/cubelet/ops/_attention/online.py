"""Attention in one pass over the keys, with a softmax that is corrected for larger scores."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cubelet.lang import dtypes
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum, where
from cubelet.lang.values.positions import CUBE_POS
from cubelet.ops._attention.plans import Plan
from cubelet.ops._windows import broadcast, ceil_div, rolling, unravel, window
from cubelet.runtime.kernel import kernel
from cubelet.std.maths import exp2
from cubelet.std.matrices.groups import roles
from cubelet.std.matrices.matrix import Matrix
from cubelet.std.matrices.pipelines import pipeline
from cubelet.std.matrices.products import mma

_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Problem:
    """Query i sees the keys up to i + `diagonal`, unless that is None."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Dynamic
    out: Tensor
    scale: float
    diagonal: Dynamic
    # Whether the scale is positive and finite, and so can be applied after finding the top score.
    plain_scale: Comptime[bool]

    def source(self, x: Dynamic, batch: tuple[Dynamic, ...]) -> tuple[Dynamic, ...]:
        """The index of the matrix of `x` for one of the result. Heads may share one."""
        if x.ndim == 2:
            return ()
        return broadcast(x, (*batch[:-1], batch[-1] // (self.out.shape[-3] // x.shape[-3])), 2)


@dataclass(frozen=True)
class Softmax:
    """For each query so far: its top score, and the sums of its weights and its weighted values.

    A weight is 2 to the power of a score less the top one.
    """

    top: Matrix
    total: Matrix
    values: Matrix

    def weigh(self, scores: Matrix, scale: Dynamic) -> tuple[Matrix, Softmax]:
        """The weights of more keys, and the state that their weighted values are added to."""
        top = maximum(self.top, scores.row_max() * scale)
        # While a query has seen no key, its weights are 0 and not NaN.
        base = top.map(lambda _, __, score: where(score == -math.inf, 0, score))
        weights, shrink = exp2(scores * scale - base), exp2(self.top - base)
        return weights, Softmax(top, self.total * shrink + weights.row_sum(), self.values * shrink)

    def result(self) -> Matrix:
        return self.values * self.total.map(lambda _, __, total: where(total == 0, 0, 1 / total))


@func
def _attend(problem: Problem, plan: Comptime[Plan]) -> None:
    query, key, value, mask, out = (
        problem.query,
        problem.key,
        problem.value,
        problem.mask,
        problem.out,
    )
    (*batches, length, _), count, diagonal = out.shape, key.shape[-2], problem.diagonal
    blocks = ceil_div(length, plan.queries)
    matrix, block = divmod(CUBE_POS, blocks)
    # The last queries may see the most keys, so they start first.
    batch, top = unravel(matrix, batches), (blocks - 1 - block) * plan.queries
    seen_by_any = count if diagonal is None else max(min(count, top + plan.queries + diagonal), 0)
    seen_by_all = count if diagonal is None else max(min(count, top + 1 + diagonal), 0)
    steps, sums = ceil_div(seen_by_any, plan.keys), dtypes.widened(query.dtype)
    plain = mask is None and problem.plain_scale
    whole_steps = seen_by_all // plan.keys if plain else 0

    def ring(stages: int, x: Dynamic, shape: tuple[int, int]) -> Dynamic:
        return pipeline(
            stages, rolling(x, shape), producers=plan.producers or None, consumers=plan.planes
        )

    queries = ring(1, query, (plan.queries, plan.depth))
    keys = ring(plan.stages, key, (plan.keys, plan.depth))
    values = ring(plan.stages, value, (plan.keys, plan.width))

    def fetch_queries() -> None:
        queries.fill(0, (*problem.source(query, batch), top, 0))

    def fetch(step: Dynamic) -> None:
        keys.fill(step, (*problem.source(key, batch), step * plan.keys, 0))
        values.fill(step, (*problem.source(value, batch), step * plan.keys, 0))

    def masked(i: Dynamic, j: Dynamic, score: Dynamic) -> Dynamic:
        visible = j < count if diagonal is None else j < min(count, i + 1 + diagonal)
        score = score if plain else score * problem.scale
        if mask is not None:
            given = mask[broadcast(mask, (*batch, i, j))]
            if mask.dtype == dtypes.bool_:
                visible &= given
            else:
                score += given
        return where(visible, score, -math.inf)

    def zeros(columns: int, value: float = 0) -> Matrix:
        return Matrix.full((plan.queries, columns), value, sums, scope="group")

    def advance(state: Softmax, own: Matrix, step: Dynamic, edge: bool) -> Softmax:
        if not plan.producers:
            fetch(step)
        scores = mma(own, Matrix.borrow(keys.wait(step)[0].T, "b", "group"), zeros(plan.keys))
        keys.release(step)
        if edge:
            scores = scores.map(lambda i, j, score: masked(top + i, step * plan.keys + j, score))
        weights, state = state.weigh(scores, sums(problem.scale if plain else 1) * _LOG2_E)
        left = weights.cast(value.dtype).as_role("a")
        total = mma(left, Matrix.borrow(values.wait(step)[0], "b", "group"), state.values)
        values.release(step)
        return Softmax(state.top, state.total, total)

    def consume() -> None:
        own = Matrix.borrow(queries.wait(0)[0], "a", "group")
        state = Softmax(zeros(1, -math.inf), zeros(1), zeros(plan.width))
        if plain:
            for step in range(whole_steps):
                state = advance(state, own, step, False)
        for step in range(whole_steps, steps):
            state = advance(state, own, step, True)
        state.result().store(*window(out, batch, (top, 0), (plan.queries, plan.width)))

    def produce() -> None:
        fetch_queries()
        for step in range(steps):
            fetch(step)

    if plan.producers:
        roles((plan.planes, consume), (plan.producers, produce))
    else:
        fetch_queries()
        consume()


exact = kernel(_attend)
# The hardware's own exponential is far closer than a narrow result can show.
rough = kernel(_attend, fast_math=True)
