"""The CPU's kernel. A cube is one plane, which lists a batch of terms and then applies them.

The cubes of a launch write different elements, or different copies of the target. `Share` says
which terms each looks at, and `Owners` which of those it applies. If whole rows follow one index,
`src` has one axis more than `index`, and a term is such a row.
"""

from __future__ import annotations

from dataclasses import dataclass

from cubelet.lang import dtypes
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, with_checks
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.hints import prefetch
from cubelet.lang.values.planes import plane_all, sync_plane
from cubelet.lang.values.positions import CUBE_DIM, CUBE_POS, UNIT_POS
from cubelet.ops._axes import Shape, unravel
from cubelet.ops._indices import checked, is_inside
from cubelet.ops._scatter.batches import BATCH, Owners, append, new_list
from cubelet.ops._scatter.rules import Rule
from cubelet.std.division import FastDivmod

Divisors = tuple[FastDivmod | None, ...]
# Single terms are applied this many to a turn of the loop.
_TOGETHER = 4


@dataclass(frozen=True)
class Share:
    """A cube has a part of a group of indices, in row-major order, within a block of columns."""

    # The numbers of parts, groups, blocks and owners.
    cubes: Divisors
    part: int
    group: int
    block: int
    # The index's shape without its last axis, and that axis.
    lines: Divisors
    length: FastDivmod
    # How far ahead to fetch: along each axis of the index, and in the list of rows.
    ahead: Shape
    rows_ahead: int


@dataclass(frozen=True)
class Places:
    """Where a term goes in a vector that spans the target."""

    origin: int
    bins: int
    bin_step: int
    # None stands for 1, so that a row's accesses are known to be vectors.
    column_step: int | None
    # For the axes of the index, among which the indexed one has a step of 0.
    sizes: Divisors
    steps: Shape

    @func
    def of(self, position: Dynamic, bin: Dynamic) -> Dynamic:
        place = self.origin + bin * self.bin_step
        for at, step in unroll(zip(unravel(position, self.sizes), self.steps, strict=False)):
            place += at * step
        return place


def scatter_batches(
    out: Tensor,
    copies: Dynamic,
    index: Tensor,
    src: Tensor,
    share: Share,
    owners: Owners,
    places: Places,
    axis: int,
    scale: Dynamic,
    rule: Comptime[Rule],
) -> None:
    part, group, block, owner = unravel(CUBE_POS, share.cubes)
    start = group * share.group + part * share.part
    stop = min(start + share.part, (group + 1) * share.group, index.size)
    first, last = block * share.block, min((block + 1) * share.block, src.shape[-1])
    has_rows, length = src.ndim > index.ndim, share.length.divisor
    # A row is listed by its position, and a single term by its value.
    held = dtypes.index if has_rows else src.dtype if rule.name is None else rule.partial_type
    lists = targets, terms = new_list(dtypes.index), new_list(held)

    def combine(out: Dynamic, place: Dynamic, term: Dynamic) -> None:
        out[place] = with_checks(rule.function, out[place], term)

    def row(n: Dynamic) -> Dynamic:
        return src[unravel(terms[n], (*share.lines, share.length) if share.lines else (None,))]

    def apply_rows(out: Dynamic, count: Dynamic) -> None:
        for n in range(count):
            later = min(n + share.rows_ahead, count - 1)
            target, source, next_target, next_source = (
                targets[n],
                row(n),
                targets[later],
                row(later),
            )
            for column in range(first + UNIT_POS, last, CUBE_DIM):
                at = column if places.column_step is None else column * places.column_step
                prefetch(out, next_target + at, writing=True)
                prefetch(next_source, column)
                combine(out, target + at, rule.term(source[column], scale))

    def apply(out: Dynamic, count: Dynamic) -> None:
        if has_rows:
            apply_rows(out, count)
        elif UNIT_POS == 0:
            whole = count & -_TOGETHER
            for n in range(0, whole, _TOGETHER):
                for k in unroll(range(_TOGETHER)):
                    combine(out, targets[n + k], terms[n + k])
            for n in range(whole, count):
                combine(out, targets[n], terms[n])
        sync_plane()

    def add(count: Dynamic, at: Shape, position: Dynamic, present: Dynamic) -> Dynamic:
        for x in [index] if has_rows else [index, src]:
            prefetch(x, tuple(a + b for a, b in zip(at, share.ahead, strict=True)))
        bin = index[at] if present else index.dtype(0)
        if not plane_all(inside := is_inside(bin, places.bins)):
            checked(bin, places.bins, axis)
        place = places.of(position, where(inside, dtypes.index(bin), 0))
        term = position if has_rows else rule.term(src[at] if present else src.dtype(0), scale)
        wanted = present & inside & (owners.of(place) == owner)
        return append(lists, count, [place, held(term)], wanted)

    count, last_line = dtypes.index(0), (stop - 1) // share.length
    for line in range(start // share.length, last_line + 1):
        outer, base = unravel(line, share.lines), line * length
        begin = max(start - base, 0 if has_rows else first)
        end = min(stop - base, length if has_rows else last)
        for batch in range(begin, max(end, begin + 1), BATCH):
            size = min(BATCH, end - batch)
            whole = batch + (size & -CUBE_DIM)
            for step in range(batch, whole, CUBE_DIM):
                count = add(count, (*outer, step + UNIT_POS), base + step + UNIT_POS, True)
            if size > 0 and size & CUBE_DIM - 1:
                k = whole + UNIT_POS
                count = add(count, (*outer, k), base + k, k < end)
            if count >= BATCH // 2 or (line == last_line and batch + BATCH >= end):
                if copies is None or part == 0:
                    apply(out, count)
                else:
                    apply(copies[part - 1], count)
                count = 0
