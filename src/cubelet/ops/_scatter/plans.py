"""Chooses the strategy for a scatter."""

from __future__ import annotations

from collections.abc import Callable

from cubelet.ops._planning import processors
from cubelet.ops._scatter import atomics, turns
from cubelet.ops._scatter.private import privatised
from cubelet.ops._scatter.problem import Problem
from cubelet.ops._scatter.sorting import by_sorting
from cubelet.ops._scatter.walk import walk

# A line with fewer terms than this is not worth a loop of its own, or a cube's barriers.
_SHORT_LINE = 16
# A GPU walks this far in the time that the launches of a sort take.
_SHORT_WALK = 512
# A plane takes a line that has this many terms for each lane.
_LEAST_TURNS = 4
# The lines for each processor at which a walk overtakes a sort, and at which it fills a GPU.
_LINES_TO_BEAT_SORTING = 64
_LINES_TO_FILL = 1024


def choose(problem: Problem, deterministic: bool) -> Callable[[Problem], None]:
    if problem.device.is_simd:
        return privatised
    neat, can_walk = problem.arranged(), problem.scale is None
    # Otherwise a walk's neighbouring units read neighbouring elements.
    along_memory = neat.axis == neat.index.ndim - 1 and neat.length >= _SHORT_LINE
    each = neat.lines // processors(problem.device)
    # Even the least of some floats depends on their order, if they are zeros or NaNs.
    free = not (deterministic and problem.rule.dtype.is_float) and atomics.has_atomics(problem)
    along_memory |= free and neat.axis == neat.index.ndim - 1 and neat.length > 1
    if can_walk and not along_memory and (each >= _LINES_TO_FILL or neat.length < _SHORT_LINE):
        return walk
    if free:
        return atomics.in_shared_memory if atomics.suits_shared_memory(neat) else atomics.atomic
    long = neat.length >= _LEAST_TURNS * problem.device.plane_dim > _LEAST_TURNS
    if along_memory and long and each >= 1 and turns.suits(neat):
        return turns.in_turns
    suits = neat.length <= _SHORT_WALK or (each >= _LINES_TO_BEAT_SORTING and not neat.shared_axes)
    return walk if can_walk and suits else by_sorting
