"""The strategy for a GPU when the order of the terms matters, and there are few lines.

A stable sort of the index brings each bin's terms together as a run. Lines that have one index
are the columns of a group, which is sorted once. A key is a row-major position in the target,
leaving out the columns.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from cubelet.lang import dtypes
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, with_checks
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.atomics import atomic_store
from cubelet.lang.values.positions import ABSOLUTE_POS
from cubelet.ops._axes import divisors, unravel
from cubelet.ops._copies import fill
from cubelet.ops._indices import checked
from cubelet.ops._launching import kernel_for
from cubelet.ops._numbers import count_type
from cubelet.ops._operands import Operand
from cubelet.ops._order.radix import sort_pairs
from cubelet.ops._planning import VECTOR_BYTES
from cubelet.ops._scatter.problem import MOST_STEPS, Problem, key_at
from cubelet.ops._scatter.rules import Rule
from cubelet.std.division import FastDivmod

# A unit loads this many terms before it looks at any.
_BATCH = 8
_LEAST_BATCHES = 4
_MOST_BATCHES = 1024
# Enough to fill a GPU. Each may leave one vector for the next round.
_UNITS = 1 << 17
_NO_KEY = -1
_TRAVELLING = (dtypes.f32, dtypes.i32, dtypes.u32)


@dataclass(frozen=True)
class _Rows:
    """A tensor whose first axes, which `sizes` unravels, number its rows."""

    tensor: Tensor
    sizes: tuple[FastDivmod | None, ...]

    @func
    def at(self, row: Dynamic, column: tuple[Dynamic, ...]) -> tuple[Dynamic, ...]:
        return (*unravel(dtypes.index(row), self.sizes), *column)

    @func
    def vectors(self, width: int) -> Dynamic:
        return self.tensor.vectors(width) if width > 1 else self.tensor


def _make_keys(
    keys: Tensor,
    failed: Tensor,
    index: Tensor,
    sizes: tuple[FastDivmod | None, ...],
    shape: tuple[int, ...],
    axis: Comptime[int],
    shown_axis: int,
    last_key: int,
) -> None:
    """`last_key` is here to make `cb.index` wide enough."""
    at = unravel(ABSOLUTE_POS, sizes)
    position, inside = checked(index[at], shape[axis], shown_axis)
    keys[ABSOLUTE_POS] = key_at(at, axis, position, shape)
    if not inside:
        atomic_store(failed, (), 1)


def _fold_chunks(
    out: _Rows,
    src: _Rows,
    keys: Tensor,
    positions: Dynamic,
    carried_keys: Tensor,
    carried: _Rows,
    failed: Tensor,
    units: tuple[FastDivmod | None, ...],
    span: int,
    scale: Dynamic,
    width: Comptime[int],
    rule: Comptime[Rule],
    is_first: Comptime[bool],
) -> None:
    """A unit folds the runs in a chunk, and stores those that begin there.

    What it has of an earlier chunk's run is carried to the next round. Without `positions`, the
    terms are in the order of the keys.
    """
    chunk, *rest = unravel(ABSOLUTE_POS, units)
    column, start = tuple(rest), chunk * span
    stop = min(start + span, len(keys))
    targets, sources = out.vectors(width), src.vectors(width)
    unfinished = where(start > 0, keys[max(start - 1, 0)], _NO_KEY)
    if sum(column) == 0:
        carried_keys[chunk] = where(keys[start] == unfinished, unfinished, _NO_KEY)

    def term(slot: Dynamic) -> Dynamic:
        value = sources[src.at(slot if positions is None else positions[slot], column)]
        return rule.term(value, scale) if is_first else value

    def store(key: Dynamic, total: Dynamic) -> None:
        if key == unfinished:
            carried.vectors(width)[carried.at(chunk, column)] = total
        elif key != _NO_KEY:
            target = out.at(key, column)
            targets[target] = rule.function(targets[target], total)

    if failed[()]:
        return
    held, total = keys[start], term(start)
    for first in range(start, stop, _BATCH):
        slots = [min(first + k, stop - 1) for k in range(_BATCH)]
        for k, (key, value) in enumerate([(keys[slot], term(slot)) for slot in slots]):
            if key != held:
                store(held, total)
                held, total = key, value
            elif start < first + k < stop:
                total = rule.function(total, value)
    store(held, total)


def _walk_runs(
    out: _Rows,
    src: _Rows,
    keys: Tensor,
    positions: Tensor,
    failed: Tensor,
    units: tuple[FastDivmod | None, ...],
    rule: Comptime[Rule],
) -> None:
    """The unit at the head of each run applies its terms one by one."""
    slot, *rest = unravel(ABSOLUTE_POS, units)
    key, column = keys[slot], tuple(rest)
    if not failed[()] and (slot == 0 or keys[slot - 1] != key):
        target = out.at(key, column)
        while slot < len(keys) and keys[slot] == key:
            value = src.tensor[src.at(positions[slot], column)]
            out.tensor[target] = with_checks(rule.function, out.tensor[target], value)
            slot += 1


def _rows(x: Operand, axes: int) -> _Rows:
    return _Rows(x.value, divisors(x.shape[:axes]))


def _vector_width(out: Operand, src: Operand) -> int:
    width = min(VECTOR_BYTES // max(out.dtype.itemsize, src.dtype.itemsize), 4)
    return width if out.strides[-1] == src.strides[-1] == 1 and not src.shape[-1] % width else 1


def by_sorting(problem: Problem) -> None:
    problem = problem.arranged()
    shared, rule, kind = problem.shared_axes, problem.rule, problem.kind
    own = [k for k in range(problem.index.ndim) if k not in shared]
    index = problem.index.permute(own)
    out, src = problem.out.permute(own + shared), problem.src.permute(own + shared)
    columns, last_key = src.shape[len(own) :], math.prod(out.shape[: len(own)]) - 1
    keys = out.new((index.size,), count_type(last_key))
    # A bad index has no key, so once there has been one nothing is stored.
    failed = fill(out.new((), dtypes.i32), 0).value
    kernel_for(_make_keys, (index.dtype, index.ndim, problem.axis)).over(index.size)(
        keys.value,
        failed,
        index.value,
        divisors(index.shape),
        out.shape[: len(own)],
        own.index(problem.axis),
        problem.shown_axis,
        last_key,
    )
    # Terms as small as their positions go with the keys, which saves fetching them at random.
    travel = rule.is_associative and not columns and src.dtype in _TRAVELLING
    terms = src.view((src.size,)) if travel else None
    keys, labels = sort_pairs(keys, max(last_key.bit_length(), 1), terms)
    targets, sources = _rows(out, len(own)), _rows(src, len(own))
    if not rule.is_associative:
        window = MOST_STEPS if problem.length > MOST_STEPS else index.size
        for start in range(0, index.size, window):
            units = (min(window, index.size - start), *columns)
            part = (x.narrow(0, start, units[0]).value for x in (keys, labels))
            kernel_for(_walk_runs, kind).over(math.prod(units))(
                targets, sources, *part, failed, divisors(units), rule
            )
        return
    width = _vector_width(out, src) if columns and rule.dtype is not dtypes.e2m1x2 else 1
    vectors = (*columns[:-1], columns[-1] // width) if columns else ()
    order, scale, is_first = labels.value, problem.scale, True
    if terms is not None:
        order, sources = None, _rows(labels, 1)
    while True:
        batches = -(-keys.size * math.prod(vectors) // (_BATCH * _UNITS))
        span = _BATCH * min(max(batches, _LEAST_BATCHES), _MOST_BATCHES)
        chunks = -(-keys.size // span)
        carried_keys = keys.new((chunks,))
        carried = _rows(out.new((chunks, *columns), rule.partial_type), 1)
        units = (chunks, *vectors)
        kernel_for(_fold_chunks, (kind, width, order is None, is_first)).over(math.prod(units))(
            targets, sources, keys.value, order, carried_keys.value, carried, failed,
            divisors(units), span, scale, width, rule, is_first,
        )  # fmt: skip
        if chunks == 1:
            return
        keys, sources, order, scale, is_first = carried_keys, carried, None, None, False
