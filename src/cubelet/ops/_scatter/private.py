"""The strategy for a CPU: plain loops in index order, of which no two write the same element.

Loops differ in their line, their block of columns, the bins that they own, or their part of the
axis. Each part but the first has a private copy of the target, and the copies are merged in order.
Only the number of parts affects the result's bits, so it must not depend on the thread count.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from cubelet.lang import dtypes
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, with_checks
from cubelet.lang.values.positions import ABSOLUTE_POS, CUBE_DIM, CUBE_POS, UNIT_POS
from cubelet.ops._axes import divisors, unravel
from cubelet.ops._copies import fill
from cubelet.ops._indices import checked, is_inside
from cubelet.ops._launching import kernel_for
from cubelet.ops._map import map_into
from cubelet.ops._planning import processors
from cubelet.ops._scatter.problem import Problem
from cubelet.ops._scatter.rules import Rule
from cubelet.runtime.dlpack import packed
from cubelet.std.division import FastDivmod

_SCRATCH_BYTES = 1 << 20
# The fewest terms that are worth a loop of their own, and the most loops that are worth copies.
_LEAST_TERMS = 1 << 15
_MOST_LOOPS = 64
_BLOCK_COLUMNS = 1024
# Two threads that write within this distance of each other contend for cache lines.
_APART_BYTES = 128
# An owner has runs of at least 2 ** this many neighbouring bins. Two runs can meet within a line
# of the cache, so they are longer if each owner still has this many, which evens out the work.
_OWNED_BITS, _RUNS_EACH = 3, 8


@dataclass(frozen=True)
class _Share:
    """The work of one loop. `owners` is a power of two, and so is a run of bins, by its bits."""

    start: int
    stop: int
    first_column: int
    last_column: int
    owner: int
    owners: int
    run_bits: int


@func
def _loop(
    out: Dynamic,
    index: Dynamic,
    src: Dynamic,
    share: _Share,
    axis: int,
    scale: Dynamic,
    rule: Rule,
) -> None:
    """Over one line, or over neighbouring lines as columns, which may have one index."""

    def apply(target: Dynamic, source: Dynamic) -> None:
        out[target] = with_checks(rule.function, out[target], rule.term(src[source], scale))

    def follow(source: tuple[Dynamic, ...], stray: Dynamic) -> Dynamic:
        position = index[source]
        if not is_inside(position, len(out)):
            return position
        apply((position, *source[1:]), source)
        return stray

    # A bad index is reported after the loop, which keeps that short.
    stray = index.dtype(0)
    first, last = share.first_column, share.last_column
    for k in range(share.start, share.stop):
        if src.ndim == 1:
            stray = follow((k,), stray)
        elif index.ndim == 2:
            for column in range(first + UNIT_POS, last, CUBE_DIM):
                stray = follow((k, column), stray)
        elif not is_inside(row := index[k], len(out)):
            stray = row
        elif dtypes.index(row) >> share.run_bits & share.owners - 1 == share.owner:
            for column in range(first + UNIT_POS, last, CUBE_DIM):
                apply((row, column), (k, column))
    checked(stray, len(out), axis)


def _scatter_parts(
    out: Tensor,
    copies: Dynamic,
    index: Tensor,
    src: Tensor,
    loops: tuple[FastDivmod | None, ...],
    span: int,
    width: int,
    owners: int,
    run_bits: int,
    axis: int,
    scale: Dynamic,
    rule: Comptime[Rule],
) -> None:
    part, *outer, block, owner = unravel(CUBE_POS, loops)
    line, start, first = (*outer, ...), part * span, block * width
    stop, last = min(start + span, len(index[line])), min(first + width, src.shape[-1])
    share = _Share(start, stop, first, last, owner, owners, run_bits)
    if copies is None or part == 0:
        _loop(out[line], index[line], src[line], share, axis, scale, rule)
    else:
        _loop(copies[part - 1][line], index[line], src[line], share, axis, scale, rule)


def _merge_copies(copies: Tensor, rule: Comptime[Rule]) -> None:
    total = copies[0, ABSOLUTE_POS]
    for part in range(1, len(copies)):
        total = rule.function(total, copies[part, ABSOLUTE_POS])
    copies[0, ABSOLUTE_POS] = total


@func
def _merged(old: Dynamic, new: Dynamic, function: Dynamic) -> Dynamic:
    return function(old, new)


def _copy_size(problem: Problem) -> int:
    """Small copies are kept apart. Large ones seldom meet at their ends."""
    gap = _APART_BYTES // problem.rule.partial_type.itemsize
    return problem.out.size + gap * (problem.out.size < 64 * gap)


def _parts(problem: Problem, loops: int) -> int:
    """A power of two, since most thread counts are."""
    if not problem.rule.has_identity:
        return 1
    most = min(
        1 + _SCRATCH_BYTES // (_copy_size(problem) * problem.rule.partial_type.itemsize),
        problem.src.size // loops // _LEAST_TERMS,
        problem.length // (2 * problem.bins),
        _MOST_LOOPS // loops,
    )
    return 1 << max(most, 1).bit_length() - 1


def _owners(problem: Problem, loops: int) -> int:
    """Each owner reads the whole index, which pays only if rows are long."""
    if not problem.has_rows or problem.src.shape[-1] * problem.src.dtype.itemsize < _APART_BYTES:
        return 1
    most = min(
        processors(problem.device) // loops,
        problem.src.size // loops // _LEAST_TERMS,
        problem.bins >> _OWNED_BITS,
    )
    return 1 << max(most, 1).bit_length() - 1


def privatised(problem: Problem) -> None:
    problem = problem.arranged()
    rule, rank = problem.rule, problem.src.ndim
    has_columns = problem.axis < rank - 1
    axis = rank - 1 - has_columns
    out, index, src = (
        x.move(problem.axis, axis) for x in (problem.out, problem.index, problem.src)
    )
    columns = src.shape[-1] if has_columns else 1
    blocks, lanes = -(-columns // _BLOCK_COLUMNS), problem.device.plane_dim
    grid = (*src.shape[:axis], blocks)
    parts = _parts(problem, math.prod(grid))
    owners = _owners(problem, parts * math.prod(grid))
    grid = (parts, *grid, owners)
    copies = None
    if parts > 1:
        room = fill(out.new((parts - 1, _copy_size(problem)), rule.partial_type), rule.identity)
        copies = room.strided((parts - 1, *out.shape), (room.strides[0], *packed(out.shape)))
    # A cube of one unit is a scalar loop, and a cube of one plane moves a register at a time.
    units = lanes if problem.has_rows and columns >= lanes else 1
    kind = problem.kind, problem.has_rows, units, parts > 1
    kernel_for(_scatter_parts, kind)[math.prod(grid), units](
        out.value,
        copies and copies.value,
        (index.select(-1, 0) if problem.has_rows else index).value,
        src.value,
        divisors(grid),
        -(-problem.length // parts),
        -(-columns // (blocks * lanes)) * lanes,
        owners,
        max((problem.bins // (owners * _RUNS_EACH)).bit_length() - 1, _OWNED_BITS),
        problem.shown_axis,
        problem.scale,
        rule,
    )
    if copies is not None:
        if parts > 2:
            kernel_for(_merge_copies, rule).over(out.size)(room.value, rule)
        map_into(_merged, out, out, copies.select(0, 0), rule.function)
