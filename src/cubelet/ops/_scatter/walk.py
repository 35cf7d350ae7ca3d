"""The strategy for many lines. One unit takes each and walks it in order, so none can collide."""

from __future__ import annotations

import functools

from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.values.positions import ABSOLUTE_POS
from cubelet.ops._axes import divisors, unravel
from cubelet.ops._scatter.problem import MOST_STEPS, Problem
from cubelet.ops._scatter.rules import Combine, Rule
from cubelet.runtime.kernel import kernel
from cubelet.std.division import FastDivmod


@kernel
def _scatter_lines(
    x: Tensor,
    index: Tensor,
    src: Tensor,
    sizes: tuple[FastDivmod | None, ...],
    axis: Comptime[int],
    combine: Comptime[Combine],
) -> None:
    # The unit's coordinates off the axis.
    line = unravel(ABSOLUTE_POS, sizes)
    before, after = line[:axis], line[axis:]
    for k in range(index.shape[axis]):
        source = (*before, k, *after)
        target = (*before, index[source], *after)
        x[target] = combine(x[target], src[source])


@functools.cache
def _converting(rule: Rule) -> Combine:
    return lambda old, new: rule.function(old, rule.term(new, None))


def walk(problem: Problem) -> None:
    """It takes the user's own axes, because its faults show them. It cannot scale."""
    assert problem.scale is None
    index, src, axis, rule = problem.index, problem.src, problem.axis, problem.rule
    converts = rule.name is not None and src.dtype is not rule.dtype
    combine = _converting(rule) if converts else rule.function
    off_axis = index.shape[:axis] + index.shape[axis + 1 :]
    sizes, out = divisors(off_axis), problem.out.value
    for start in range(0, problem.length, MOST_STEPS):
        steps = min(MOST_STEPS, problem.length - start)
        slabs = (x.narrow(axis, start, steps).value for x in (index, src))
        _scatter_lines.over(problem.lines)(out, *slabs, sizes, axis, combine)
