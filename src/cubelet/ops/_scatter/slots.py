"""Sums a few terms into a large tensor of narrow floats, with one rounding and no copy of it.

Only the bins that get a term are widened. A bin's slot is the place of its first term in the sorted
index, so there are as many slots as terms.
"""

from __future__ import annotations

import math

from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.values.positions import coords
from cubelet.ops._copies import contiguous, reshaped
from cubelet.ops._gather import gather_into
from cubelet.ops._indices import is_inside
from cubelet.ops._launching import kernel_for
from cubelet.ops._numbers import count_type
from cubelet.ops._operands import Operand
from cubelet.ops._order.keys import order_of
from cubelet.ops._order.lines import Lines
from cubelet.ops._order.radix import sort_lines
from cubelet.ops._order.searching import search
from cubelet.ops._scatter import plans
from cubelet.ops._scatter.problem import Problem


def _find_slots(slots: Tensor, index: Tensor, ordered: Tensor) -> None:
    line, k = coords()
    slots[line, k] = search(index[line, k], ordered[line], None, "left", None)


def _store_slots(out: Tensor, wide: Tensor, ordered: Tensor, axis: Comptime[int]) -> None:
    at = coords()
    before, k, after = at[:axis], at[axis], at[axis + 1 :]
    position, previous = ordered[at], ordered[(*before, max(k - 1, 0), *after)]
    if (k == 0 or previous != position) and is_inside(position, out.shape[axis]):
        out[(*before, position, *after)] = wide[at]


def _sorted_and_slots(problem: Problem) -> list[Operand]:
    """Both have the shape of the index. Lines that share it are sorted once."""
    index, axis = problem.index, problem.axis
    for shared in problem.shared_axes:
        index = index.narrow(shared, 0, 1)
    shape = index.move(axis, -1).shape
    rows = contiguous(reshaped(index.move(axis, -1), (math.prod(shape[:-1]), problem.length)))
    ordered, slots = rows.new(rows.shape), rows.new(rows.shape, count_type(problem.length))
    sort_lines(Lines(rows), Lines(ordered), order_of(rows.dtype))
    kernel_for(_find_slots, rows.dtype).over(rows.shape)(slots.value, rows.value, ordered.value)
    return [
        reshaped(x, shape).move(-1, axis).broadcast(problem.index.shape) for x in (ordered, slots)
    ]


def through_slots(problem: Problem, deterministic: bool) -> None:
    out, axis, device, rule = problem.out, problem.axis, problem.device, problem.rule
    ordered, slots = _sorted_and_slots(problem)
    wide = out.new(slots.shape, rule.target_type)
    used = out.strided((*slots.shape[:axis], problem.bins, *slots.shape[axis + 1 :]), out.strides)
    gather_into(wide, used.move(axis, 0).expand(axis + 1), [ordered], problem.shown_axis, device)
    inner = Problem(wide, slots, problem.src, axis, rule, problem.scale, device, problem.shown_axis)
    plans.choose(inner, deterministic)(inner)
    kernel_for(_store_slots, problem.kind).over(wide.shape)(
        out.value, wide.value, ordered.value, axis
    )
