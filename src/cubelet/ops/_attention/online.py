"""Attention for a block of queries, in one pass over the keys."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cubelet import tile
from cubelet.lang.annotations import Comptime
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.positions import CUBE_POS
from cubelet.ops._attention.plans import Plan
from cubelet.ops._attention.problem import Problem
from cubelet.ops._batches import ceil_div, rolling, unravel, window
from cubelet.std.matrices.groups import roles
from cubelet.std.matrices.pipelines import pipeline


@dataclass(frozen=True)
class _Feed:
    """The tiles of one matrix of a batch, from row `first` down, perhaps through a pipeline."""

    x: Dynamic
    batch: tuple[Dynamic, ...]
    first: Dynamic
    shape: tuple[int, int]
    pipe: Dynamic

    @func
    def fetch(self, step: Dynamic) -> None:
        if self.pipe is not None:
            self.pipe.fill(step, (*self.batch, self.first + step * self.shape[0], 0))

    @func
    def take(self, step: Dynamic, row: Dynamic, boundary: Dynamic = 0) -> Dynamic:
        if self.pipe is not None:
            return tile.Shared(self.pipe.wait(step)[0])
        return window(self.x, (*self.batch, row, 0), self.shape, boundary)

    @func
    def release(self, step: Dynamic) -> None:
        if self.pipe is not None:
            self.pipe.release(step)


@func
def attend(problem: Problem, plan: Comptime[Plan]) -> None:
    *batches, length, _ = problem.out.shape
    blocks = ceil_div(length, plan.queries)
    matrix, block = divmod(CUBE_POS, blocks)
    # The last queries may see the most keys, so they start first.
    batch, top = unravel(matrix, batches), (blocks - 1 - block) * plan.queries
    steps = ceil_div(problem.seen_by(top + plan.queries - 1), plan.keys)
    whole_steps = problem.seen_by(top) // plan.keys

    def feed(x: Dynamic, first: Dynamic, shape: tuple[int, int], stages: int) -> _Feed:
        pipe = None
        if plan.stages:
            producers = plan.producers or None
            pipe = pipeline(stages, rolling(x, shape), producers=producers, consumers=plan.planes)
        return _Feed(x, problem.source(x, batch), first, shape, pipe)

    queries = feed(problem.query, top, (plan.queries, plan.depth), 1)
    keys = feed(problem.key, 0, (plan.keys, plan.depth), plan.stages)
    values = feed(problem.value, 0, (plan.keys, plan.width), plan.stages)

    def full(columns: int, value: float = 0) -> Dynamic:
        return tile.Fragment.full((plan.queries, columns), value, problem.sums, "group")

    def advance(state: Dynamic, own: Dynamic, step: Dynamic) -> Dynamic:
        new, boundary = step * plan.keys, "undefined" if plan.steps_back else 0
        start = min(new, problem.key.shape[-2] - plan.keys) if plan.steps_back else new
        if not plan.producers:
            keys.fetch(step)
            values.fetch(step)
        scores = tile.mma(own, keys.take(step, start, boundary).T, full(plan.keys))
        keys.release(step)
        if not problem.plain or step >= whole_steps:
            done = new - start if plan.steps_back else None
            scores = problem.masked(scores, batch, top, start, done)
        weights, state = state.step(scores, problem.late_scale)
        state = state.add(weights.cast(problem.value.dtype), values.take(step, start, boundary))
        values.release(step)
        return state

    def consume() -> None:
        state = tile.Softmax(full(1, -math.inf), full(1), full(plan.width))
        own = state.values.operand(queries.take(0, top), "a")
        for step in range(steps):
            state = advance(state, own, step)
        state.result().store(window(problem.out, (*batch, top, 0), (plan.queries, plan.width)))

    def produce() -> None:
        queries.fetch(0)
        for step in range(steps):
            keys.fetch(step)
            values.fetch(step)

    if plan.producers:
        roles((plan.planes, consume), (plan.producers, produce))
    else:
        queries.fetch(0)
        consume()
