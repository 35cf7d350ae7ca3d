"""The strategy for a CPU: loops in index order, of which no two write the same element.

Loops differ in their group of lines, their block of columns, the bins that they own, or their part
of the axis. Each part but the first has a private copy of the target, and the copies are merged in
order. Only the number of parts affects the result's bits, so the thread count must not change it.
"""

from __future__ import annotations

import math

from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.positions import ABSOLUTE_POS
from cubelet.ops._axes import Shape, divisors, merged, stretch
from cubelet.ops._copies import fill
from cubelet.ops._launching import kernel_for
from cubelet.ops._map import map_into
from cubelet.ops._operands import Operand
from cubelet.ops._planning import power_down, processors
from cubelet.ops._scatter.batches import Owners
from cubelet.ops._scatter.loops import Places, Share, scatter_batches
from cubelet.ops._scatter.problem import Problem
from cubelet.ops._scatter.rules import Rule
from cubelet.std.division import FastDivmod

_SCRATCH_BYTES = 1 << 20
# The fewest terms that are worth a loop of their own, and the most loops that are worth copies.
_LEAST_TERMS = 1 << 16
_MOST_LOOPS = 64
# A copy is filled and merged, which takes this many terms for each bin to repay.
_TERMS_A_BIN = 4
# The columns of a block, if they follow one index and if each has its own.
_ROW_BLOCK, _COLUMN_BLOCK = 8192, 128
# Two threads that write within this distance of each other contend for cache lines.
_APART_BYTES = 128
# An owner's runs are this long, unless that leaves it too few to even out the work.
_RUN_BYTES, _RUNS_EACH = 1 << 16, 8
# Each owner reads the whole index, so for single terms more than this many gain nothing.
_MOST_OWNERS = 8
# How far ahead a loop asks the cache for single terms, and for rows.
_TERMS_AHEAD, _ROW_BYTES_AHEAD = 512, 4096


def _merge_copies(copies: Tensor, rule: Comptime[Rule]) -> None:
    total = copies[0, ABSOLUTE_POS]
    for part in range(1, len(copies)):
        total = rule.function(total, copies[part, ABSOLUTE_POS])
    copies[0, ABSOLUTE_POS] = total


@func
def _merged(old: Dynamic, new: Dynamic, function: Dynamic) -> Dynamic:
    return function(old, new)


def _copy_size(span: int, rule: Rule) -> int:
    """Small copies are kept apart. Large ones seldom meet at their ends."""
    gap = _APART_BYTES // rule.partial_type.itemsize
    return span + gap * (span < 64 * gap)


def _parts(problem: Problem, span: int, loops: int) -> int:
    """A power of two, since most thread counts are."""
    rule = problem.rule
    if not rule.has_identity:
        return 1
    return power_down(
        min(
            1 + _SCRATCH_BYTES // (_copy_size(span, rule) * rule.partial_type.itemsize),
            problem.src.size // max(loops * _LEAST_TERMS, _TERMS_A_BIN * span),
            _MOST_LOOPS // loops,
        )
    )


def _owners(problem: Problem, loops: int) -> Owners:
    """They take the threads that the other loops leave idle."""
    size, columns = problem.out.dtype.itemsize, problem.src.shape[-1] if problem.has_rows else 1
    step = abs(problem.out.strides[problem.axis])
    reach = problem.bins * step
    count = power_down(
        min(
            processors(problem.device) // loops,
            problem.src.size // loops // _LEAST_TERMS,
            reach * size // (_APART_BYTES * _RUNS_EACH),
            problem.bins,
            _MOST_OWNERS * columns,
        )
    )
    run = min(reach // (count * _RUNS_EACH), max(_RUN_BYTES // size, _RUNS_EACH * step))
    return Owners(count, min(max(run, step, 1).bit_length() - 1, 31))


def _places(problem: Problem, origin: int, shape: Shape) -> Places:
    """`shape` is the index's, without the axis of a row."""
    strides, axis = problem.out.strides, problem.axis
    sizes, (steps,) = merged(shape, [[step * (k != axis) for k, step in enumerate(strides)]])
    column_step = strides[-1] if problem.has_rows and strides[-1] != 1 else None
    sizes, steps = (sizes, steps) if any(steps) else ((), ())
    return Places(origin, problem.bins, strides[axis], column_step, divisors(sizes), steps)


def _flattened(index: Operand, src: Operand) -> list[Operand]:
    """With the longest last axis that the index can have, to fill the lanes."""
    rank = index.ndim
    sizes, strides = merged(index.shape, [index.strides, src.strides])
    return [
        x.strided((*(sizes or (1,)), *x.shape[rank:]), (*(steps or (1,)), *x.strides[rank:]))
        for x, steps in zip((index, src), strides, strict=True)
    ]


def _blocks(problem: Problem) -> int:
    """Of columns. The last axis is not cut if it is the indexed one."""
    columns = problem.src.shape[-1] if problem.axis < problem.src.ndim - 1 else 1
    return -(-columns // _ROW_BLOCK) if problem.has_rows else max(columns // _COLUMN_BLOCK, 1)


def _group(problem: Problem, index: Operand, blocks: int) -> int:
    """The indices in as many slabs as are worth a loop. The leading axes number the slabs."""
    slabs = math.prod(index.shape[: problem.axis])
    together = min(-(-_LEAST_TERMS * slabs * blocks // problem.src.size), slabs)
    return together * (index.size // slabs)


def _ahead(index: Operand, block: int) -> Shape:
    """Along the last axis, unless a block has only some of that."""
    if block < index.shape[-1]:
        return *[0] * (index.ndim - 2), -(-_TERMS_AHEAD // block), 0
    return *[0] * (index.ndim - 1), _TERMS_AHEAD


def privatised(problem: Problem) -> None:
    problem = problem.arranged()
    out, src, rule, rows = problem.out, problem.src, problem.rule, problem.has_rows
    index = problem.index.select(-1, 0) if rows else problem.index
    lowest, highest = stretch(out.shape, out.strides)
    span, lanes = highest + 1, problem.device.plane_dim
    places, blocks = _places(problem, -lowest, index.shape), _blocks(problem)
    group = _group(problem, index, blocks)
    groups = -(-index.size // group)
    parts = _parts(problem, span, groups * blocks)
    owners = _owners(problem, parts * groups * blocks)
    if rows or blocks == 1:
        index, src = _flattened(index, src)
    block = -(-src.shape[-1] // (blocks * lanes)) * lanes
    grid = parts, groups, -(-src.shape[-1] // block), owners.count
    share = Share(
        cubes=divisors(grid),
        part=-(-group // parts),
        group=group,
        block=block,
        lines=divisors(index.shape[:-1]),
        length=FastDivmod(index.shape[-1]),
        ahead=_ahead(index, index.shape[-1] if rows else block),
        rows_ahead=-(-_ROW_BYTES_AHEAD // max(block * src.dtype.itemsize, 64)),
    )
    copies = None
    if parts > 1:
        copies = fill(
            out.new((parts - 1, _copy_size(span, rule)), rule.partial_type), rule.identity
        )
    kind = problem.kind, rows, index.ndim, len(places.steps), parts > 1
    kernel_for(scatter_batches, kind)[math.prod(grid), lanes](
        out.strided((span,), (1,), lowest).value,
        copies and copies.value,
        index.value,
        src.value,
        share,
        owners,
        places,
        problem.shown_axis,
        problem.scale,
        rule,
    )
    if copies is not None:
        if parts > 2:
            kernel_for(_merge_copies, rule).over(span)(copies.value, rule)
        map_into(_merged, out, out, copies.strided(out.shape, out.strides, -lowest), rule.function)
