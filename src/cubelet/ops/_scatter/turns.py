"""The strategy for a GPU when many lines lie end to end, and the order of the terms matters.

A plane keeps one line's bins in shared memory, and takes a lane's worth of terms at a time. Lanes
that have the same bin take turns, the lowest first, so the result is that of a plain loop.
"""

from __future__ import annotations

from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import i32
from cubelet.lang.trace import Dynamic, with_checks
from cubelet.lang.values.planes import plane_max, sync_plane
from cubelet.lang.values.positions import CUBE_POS, PLANE_DIM, UNIT_POS
from cubelet.lang.values.storage import shared
from cubelet.ops._axes import divisors, unravel
from cubelet.ops._indices import checked
from cubelet.ops._launching import kernel_for
from cubelet.ops._order.tiled import equals
from cubelet.ops._scatter.problem import MOST_STEPS, Problem
from cubelet.ops._scatter.rules import Rule
from cubelet.runtime.shapes import Planes
from cubelet.std.division import FastDivmod

_SHARED_BYTES = 32 << 10
_LOADS_IN_FLIGHT = 8
# Sizes of shared memory are multiples of this many bins, so that targets share kernels.
_GRAIN = 1024


def _scatter_in_turns(
    out: Tensor,
    index: Tensor,
    src: Tensor,
    sizes: tuple[FastDivmod | None, ...],
    axis: int,
    scale: Dynamic,
    capacity: Comptime[int],
    rule: Comptime[Rule],
) -> None:
    line = *unravel(CUBE_POS, sizes), ...
    target, indices, terms = out[line], index[line], src[line]
    bins = shared(capacity, out.dtype)
    for j in range(UNIT_POS, len(target), PLANE_DIM):
        bins[j] = target[j]
    sync_plane()
    for first in range(0, len(terms), _LOADS_IN_FLIGHT * PLANE_DIM):
        spots = [first + k * PLANE_DIM + UNIT_POS for k in range(_LOADS_IN_FLIGHT)]
        loaded = [(indices[k], terms[k]) for k in [min(spot, len(terms) - 1) for spot in spots]]
        sync_plane()
        for spot, (given, value) in zip(spots, loaded, strict=True):
            position, inside = checked(given, len(target), axis)
            own, _ = equals(i32(position), (capacity - 1).bit_length())
            own = own if inside & (spot < len(terms)) else -1
            for turn in range(plane_max(own) + 1):
                if turn == own:
                    term = rule.term(value, scale)
                    bins[position] = with_checks(rule.function, bins[position], term)
                sync_plane()
    for j in range(UNIT_POS, len(target), PLANE_DIM):
        target[j] = bins[j]


def _capacity(problem: Problem) -> int:
    return problem.bins + -problem.bins % _GRAIN


def suits(problem: Problem) -> bool:
    room = min(_SHARED_BYTES, problem.device.max_shared_bytes)
    fits = _capacity(problem) * max(problem.out.dtype.itemsize, 4) <= room
    return fits and problem.bins <= 4 * problem.length and problem.length <= MOST_STEPS // 2


def in_turns(problem: Problem) -> None:
    problem = problem.arranged()
    out, index, src = (x.move(problem.axis, -1) for x in (problem.out, problem.index, problem.src))
    capacity = _capacity(problem)
    kernel_for(_scatter_in_turns, (problem.kind, capacity))[problem.lines, Planes(1)](
        out.value,
        index.value,
        src.value,
        divisors(index.shape[:-1]),
        problem.shown_axis,
        problem.scale,
        capacity,
        problem.rule,
    )
