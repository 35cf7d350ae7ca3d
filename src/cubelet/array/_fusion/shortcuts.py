"""Spares a long line one read, where a sum needs the line's maximum or its mean.

The sum of `exp(v - max(v))`, or of the squares of `v - mean(v)`, becomes a reduction of `v` itself,
whose state is rescaled or moved as it goes. The two differ as two orders of adding would. That is
not so in 16 bits, where each term's rounding shows, so those are left as they are.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cubelet.array import _kernels
from cubelet.array._fusion import rows
from cubelet.array._fusion.grouping import Access, reads_of
from cubelet.array._fusion.nodes import Deferred, Entry, Layout, Map, Reduce, Square
from cubelet.array._fusion.placements import Placement, row_major
from cubelet.lang.dtypes import DType, f32, f64
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum, where
from cubelet.ops._reduction.reducers import Exponentials, Fold, Reducer, Spread
from cubelet.std import floats, maths
from cubelet.std.maths.exponentials import quick_exp


@dataclass(frozen=True)
class _Powers(Exponentials):
    @func
    def term(self, v: Dynamic) -> Dynamic:
        """The formula's own subtraction rounds each exponent as much."""
        return quick_exp(v)


@func
def _sum_of_powers(_: Dynamic, powers: Dynamic, top: Dynamic) -> Dynamic:
    return where(floats.isfinite(top), powers, math.nan)


@func
def _sum_of_squares(
    count: Dynamic, mean: Dynamic, error: Dynamic, squares: Dynamic, centre: Dynamic, total: Dynamic
) -> Dynamic:
    """The centre is the total times a number, so a term is NaN just if their difference is."""
    gap = floats.unfused(mean - centre) + error
    found = squares + gap * count * gap
    return where(floats.isnan(found) & ~floats.isnan(total - centre), math.inf, found)


class _Shortcut(NamedTuple):
    reducer: Reducer
    function: Callable[..., Dynamic]
    source: Access
    further: tuple[Access, ...]


def shortened(entries: Sequence[Entry]) -> list[Entry]:
    """The same values in the same slots."""
    return [
        _Sum(entries, slot).shortened() if _is_long_sum(entry[0]) else entry
        for slot, entry in enumerate(entries)
    ]


def _is_long_sum(node: Dynamic) -> bool:
    sums = _folds(node, operator.add) and node.dtype in (f32, f64)
    return sums and node.size > 0 and rows.reads_again(node)


def _folds(node: Dynamic, function: Callable[..., Dynamic]) -> bool:
    reducer = node.reducer if isinstance(node, Reduce) else None
    return isinstance(reducer, Fold) and reducer.function is function


class _Sum:
    """What leads to a sum, in a domain that has the axes of its result and then its line's."""

    def __init__(self, entries: Sequence[Entry], slot: int) -> None:
        self.entries, self.slot = entries, slot
        node: Reduce = entries[slot][0]
        self.node, self.kept = node, tuple(size for size in node.shape if size != 1)
        along = (node.source.shape[axis] for axis in node.axes)
        self.domain = [*self.kept, *(size for size in along if size != 1)]
        self.line = tuple(range(len(self.kept), len(self.domain)))

    def shortened(self) -> Entry:
        own = Access(self.slot, row_major(range(len(self.kept)), self.domain))
        terms, node = self._source(own, operator.add), self.node
        found = terms and (self._of_powers(terms) or self._of_squares(terms))
        if not found:
            return self.entries[self.slot]
        layouts = (
            _layout(found.source.place, self.domain),
            *(_layout(each.place, self.kept) for each in found.further),
        )
        fields = node.device, node.dtype, self.kept, layouts, found.reducer, self.line
        return Deferred(*fields, found.function), *(x.slot for x in (found.source, *found.further))

    def _of_powers(self, terms: Access) -> _Shortcut | None:
        match self._operands(terms, maths.exp) or self._operands(terms, _kernels.exp):
            case [gap] if pair := self._operands(gap, operator.sub):
                value, top = pair
                if self._reduces(self._unwidened(top), maximum, value):
                    reducer = _Powers((self.node.dtype,) * 2)
                    return _Shortcut(reducer, _sum_of_powers, value, (top,))
        return None

    def _of_squares(self, terms: Access) -> _Shortcut | None:
        factors = {*self._operands(terms, operator.mul), *self._operands(terms, floats.square)}
        if (power := self._operands(terms, _kernels.power_of_number)) and self._squares(terms):
            factors = {power[0]}
        if len(factors) != 1 or not (pair := self._operands(factors.pop(), operator.sub)):
            return None
        value, centre = pair
        scaled = self._operands(centre, operator.truediv) or sorted(
            self._operands(centre, operator.mul), key=lambda each: each.slot < 0
        )
        if scaled and scaled[1].slot < 0 and self._reduces(scaled[0], operator.add, value):
            reducer = Spread((self.node.dtype,) * 4)
            return _Shortcut(reducer, _sum_of_squares, value, (centre, scaled[0]))
        return None

    def _squares(self, value: Access) -> bool:
        return isinstance(self.entries[value.slot][0], Square)

    def _operands(self, value: Access, function: Callable[..., Dynamic] | None) -> list[Access]:
        """What a map reads, if the value is that function's, wholly in the sum's type."""
        if value.place is None:
            return []
        node, *operands = self.entries[value.slot]
        if not isinstance(node, Map) or node.function is not function:
            return []
        if any(dtype is not self.node.dtype for dtype in (node.dtype, *node.casts)):
            return []
        return reads_of(node, operands, value.place, self.domain, self.line)

    def _unwidened(self, value: Access) -> Access:
        """The value before any casts that lose nothing."""
        while (before := self._operands(value, None)) and self._is_exact(before[0]):
            value = before[0]
        return value

    def _is_exact(self, value: Access) -> bool:
        """Whether it is a float that the sum's type holds."""
        if value.place is None:
            return False
        dtype: DType = self.entries[value.slot][0].dtype
        return dtype.is_float and dtype.itemsize <= self.node.dtype.itemsize

    def _source(self, value: Access, function: Callable[..., Dynamic]) -> Access | None:
        """What is folded along each line, if that gives the value."""
        if value.place is None or not value.place.axes.isdisjoint(self.line):
            return None
        node, *operands = self.entries[value.slot]
        if not _folds(node, function) or node.length != self.node.length:
            return None
        return reads_of(node, operands, value.place, self.domain, self.line)[0]

    def _reduces(self, result: Access, function: Callable[..., Dynamic], value: Access) -> bool:
        source = self._source(result, function)
        if source is None or not (self._is_exact(source) and self._is_exact(result)):
            return False
        return self._unwidened(source) == self._unwidened(value)


def _layout(place: Placement | None, shape: Sequence[int]) -> Layout:
    assert place is not None
    return Layout(tuple(shape), place.strides(len(shape)), place.offset)
