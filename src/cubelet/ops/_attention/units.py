"""Attention for SIMD planes. Each unit has a few queries to itself, so no row leaves a lane.

All lanes read the same element of a key or a value, where it is, and nothing is shared.
"""

from __future__ import annotations

import math

from cubelet import tile
from cubelet.lang.annotations import Comptime
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum
from cubelet.lang.values.positions import CUBE_DIM, CUBE_POS, UNIT_POS
from cubelet.lang.values.storage import local
from cubelet.ops._attention.plans import SIDE, Plan
from cubelet.ops._attention.problem import Problem
from cubelet.ops._batches import ceil_div, unravel, window


@func
def _get(array: Dynamic, k: Dynamic) -> Dynamic:
    """The tile at `k` in a row of them."""
    rows = range(array.shape[1])
    return tile.Registers(tuple(tuple(array[k, i, j] for j in range(SIDE)) for i in rows))


@func
def _put(array: Dynamic, k: Dynamic, values: Dynamic) -> None:
    for i, row in enumerate(values.rows):
        for j, value in enumerate(row):
            array[k, i, j] = value


@func
def attend(problem: Problem, plan: Comptime[Plan]) -> None:
    (*batches, length, _), own, sums = problem.out.shape, plan.queries // CUBE_DIM, problem.sums
    matrix, block = divmod(CUBE_POS, ceil_div(length, plan.queries))
    batch, first, scale = unravel(matrix, batches), block * plan.queries, problem.late_scale
    row, boundary = first + UNIT_POS * own, "undefined" if plan.steps_back else 0
    queries, scores, results = (
        local((size // SIDE, own, SIDE), sums) for size in (plan.depth, plan.keys, plan.width)
    )

    def part(x: Dynamic, start: Dynamic, down: Dynamic, across: Dynamic) -> Dynamic:
        place = *problem.source(x, batch), start + down * SIDE, across * SIDE
        return window(x, place, (SIDE, SIDE), boundary)

    zeros = tile.Registers.full((own, SIDE), 0, sums)
    given = window(
        problem.query, (*problem.source(problem.query, batch), row, 0), (own, plan.depth)
    )
    for k in range(len(queries)):
        _put(queries, k, zeros.copy(given.part((0, k), zeros.shape)))
    # Its values are ones, so raising it gives the factor by which `results` shrink.
    top, total, ones = (tile.Registers.full((own, 1), v, sums) for v in (-math.inf, 0, 1))
    for new in range(0, problem.seen_by(first + plan.queries - 1), plan.keys):
        start = min(new, problem.key.shape[-2] - plan.keys) if plan.steps_back else new
        best = top
        for j in range(len(scores)):
            found, left = zeros, start + j * SIDE
            for k in range(len(queries)):
                found = tile.mma(_get(queries, k), part(problem.key, start, j, k).T, found)
            if not problem.plain or new + plan.keys > problem.seen_by(first):
                found = problem.masked(found, batch, row, left, new - left)
            _put(scores, j, found)
            best = best.map(lambda _, __, old, one: maximum(old, one), found.row_max())
        state = tile.Softmax(top, total, ones).raised(best, scale)
        top, total, shrink = state.top, state.total, state.values
        for j in range(len(scores)):
            weights = state.weights(_get(scores, j), scale)
            total = total.map(lambda _, __, old, more: old + more, weights.row_sum())
            _put(scores, j, weights)
        for k in range(len(results)):
            result = _get(results, k).map(lambda _, __, value, by: value * by, shrink)
            for j in range(len(scores)):
                result = tile.mma(_get(scores, j), part(problem.value, start, j, k), result)
            _put(results, k, result)
    target = window(problem.out, (*batch, row, 0), (own, plan.width))
    for k in range(len(results)):
        tile.Softmax(top, total, _get(results, k)).result().store(target.part((0, k), zeros.shape))
