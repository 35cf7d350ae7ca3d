"""Attention for very few queries, whose speed is that of reading the keys and the values once.

Each plane takes one query and a part of the keys. Its lanes share a head, and all have each score.
"""

from __future__ import annotations

import math

from cubelet import tile
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum, where
from cubelet.lang.values.planes import plane_elect
from cubelet.lang.values.positions import CUBE_POS, PLANE_POS, coords
from cubelet.ops._attention.plans import Plan
from cubelet.ops._attention.problem import Problem
from cubelet.ops._batches import ceil_div, unravel, window
from cubelet.runtime.kernel import kernel
from cubelet.std.maths import exp


@func
def decode(problem: Problem, parts: Tensor, plan: Comptime[Plan]) -> None:
    """A row of `parts` gets a part's weighted values, then its top score and its total weight."""
    # Neighbouring cubes have neighbouring heads, which may share their keys in the cache.
    queries, count, sums = math.prod(problem.out.shape[:-1]), parts.shape[1], problem.sums
    group, number = divmod(CUBE_POS, queries)
    (*rest, row), part = unravel(number, problem.out.shape[:-1]), group * plan.planes + PLANE_POS
    batch, seen = tuple(rest), problem.seen_by(row)
    each = ceil_div(ceil_div(seen, plan.keys), count) * plan.keys
    first, last = part * each, min((part + 1) * each, seen)

    def rows(x: Dynamic, start: Dynamic, shape: tuple[int, int], inside: bool = False) -> Dynamic:
        return window(x, (*problem.source(x, batch), start, 0), shape, "undefined" if inside else 0)

    def lanes(shape: tuple[int, int], axis: int) -> Dynamic:
        return tile.PlaneVector.full(shape, 0, sums, axis, plan.run)

    def advance(state: Dynamic, start: Dynamic, edge: bool) -> Dynamic:
        inside = plan.fills_heads and not edge
        keys = rows(problem.key, start, (plan.keys, plan.depth), inside).T
        scores = tile.Registers.full((1, plan.keys), 0, sums)
        scores = tile.mma(own, lanes(keys.shape, 0).copy(keys), scores)
        if edge or not problem.plain:
            scores = problem.masked(scores, batch, row, start)
        weights, state = state.step(scores, problem.late_scale)
        return state.add(weights, rows(problem.value, start, (plan.keys, plan.width), inside))

    own = lanes((1, plan.depth), 1).copy(rows(problem.query, row, (1, plan.depth)))
    top, total = (tile.Registers.full((1, 1), value, sums) for value in (-math.inf, 0))
    state = tile.Softmax(top, total, lanes((1, plan.width), 1))
    whole = first + max(last - first, 0) // plan.keys * plan.keys
    for start in range(first, whole, plan.keys):
        state = advance(state, start, False)
    if whole < last:
        state = advance(state, whole, True)
    state.values.store(window(parts, (number, part, 0), (1, plan.width)))
    if plane_elect():
        parts[number, part, -2], parts[number, part, -1] = state.top[0, 0], state.total[0, 0]


@kernel
def join(parts: Tensor, out: Tensor, scale: float) -> None:
    """In order, so that every run gives the same bits."""
    *index, column = coords()
    number = 0
    for at, size in zip(index, out.shape[:-1], strict=True):
        number = number * size + at
    top, total, value = parts.dtype(-math.inf), parts.dtype(0), parts.dtype(0)
    for part in parts[number]:
        top = maximum(top, part[-2])
    for part in parts[number]:
        weight = exp((part[-2] - where(top == -math.inf, 0, top)) * scale)
        total, value = total + weight * part[-1], value + weight * part[column]
    out[coords()] = where(total == 0, 0, value / total)
