"""Spares a read of memory, where a sum needs its line's maximum or mean and the line is not near.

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
from cubelet.array._fusion.nodes import Entry, Layout, Map, Reduce, ReduceThenMap, Square
from cubelet.array._fusion.placements import Placement, row_major
from cubelet.lang.dtypes import DType, f32, f64
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum, where
from cubelet.ops._reduction.reducers import Exponentials, Fold, Item, Reducer, Running, Spread
from cubelet.ops._teams import State
from cubelet.std import floats, maths
from cubelet.std.maths.exponentials import quick_exp

# The array function's own, and the one that PyTorch's operator is lowered to.
_EXPONENTIALS = _kernels.exp, maths.exp


@dataclass(frozen=True)
class _Exponentials(Exponentials):
    @func
    def term(self, v: Dynamic) -> Dynamic:
        """The quick one will do: the formula's subtraction puts as much error in each exponent."""
        return quick_exp(v)


@func
def _sum_of_exponentials(_: Dynamic, total: Dynamic, top: Dynamic) -> Dynamic:
    return where(floats.isfinite(top), total, math.nan)


@dataclass(frozen=True)
class _Squares(Running):
    """The state is 0, or NaN if an element is not finite, and then a spread's."""

    spread: Spread

    @func
    def start(self) -> State:
        return self.typed((0, *self.spread.start()))

    @func
    def combine(self, a: State, b: State) -> State:
        return a[0] + b[0], *self.spread.combine(a[1:], b[1:])

    @func
    def absorb(self, state: State, items: Sequence[Item]) -> State:
        mean = self.spread.mean_of(items)
        return state[0] + (mean - mean), *self.spread.absorb(state[1:], items)


@func
def _sum_of_squares(*values: Dynamic) -> Dynamic:
    """The centre is the total times a number. A NaN that no term would have is an overflow."""
    special, count, mean, error, squares, centre, total = values
    gap = floats.unfused(mean - centre) + error
    found = squares + gap * count * gap
    invalid = floats.isnan(centre) | floats.isnan(special) & floats.isnan(total - centre)
    return where(floats.isnan(found) & ~invalid, math.inf, found)


class _Shortcut(NamedTuple):
    reducer: Reducer
    function: Callable[..., Dynamic]
    source: Access
    further: tuple[Access, ...]


def shortened(entries: Sequence[Entry]) -> list[Entry]:
    """The same values in the same slots."""
    return [
        _Sum(entries, slot).shortened() if _is_costly_sum(entry[0]) else entry
        for slot, entry in enumerate(entries)
    ]


def _is_costly_sum(node: Dynamic) -> bool:
    """Whether it is a sum of wide floats that would take a read of its own."""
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
        found = terms and (self._of_exponentials(terms) or self._of_squares(terms))
        if not found:
            return self.entries[self.slot]
        layouts = (
            _layout(found.source.place, self.domain),
            *(_layout(each.place, self.kept) for each in found.further),
        )
        fields = node.device, node.dtype, self.kept, layouts, found.reducer, self.line
        slots = (each.slot for each in (found.source, *found.further))
        return ReduceThenMap(*fields, found.function), *slots

    def _of_exponentials(self, terms: Access) -> _Shortcut | None:
        gaps = [gap for exp in _EXPONENTIALS for gap in self._operands(terms, exp)]
        if not gaps or not (pair := self._operands(gaps[0], operator.sub)):
            return None
        value, top = pair[0], self._unwidened(pair[1])
        if not self._reduces(top, maximum, value):
            return None
        return _Shortcut(_Exponentials((self.node.dtype,) * 2), _sum_of_exponentials, value, (top,))

    def _of_squares(self, terms: Access) -> _Shortcut | None:
        factors = self._operands(terms, operator.mul) or self._operands(terms, floats.square)
        if isinstance(self.entries[terms.slot][0], Square):
            factors = self._operands(terms, _kernels.power_of_number)[:1]
        pairs = {tuple(self._operands(each, operator.sub)) for each in factors}
        if len(pairs) != 1 or not (pair := pairs.pop()):
            return None
        value, centre = pair
        scaled = self._operands(centre, operator.truediv) or sorted(
            self._operands(centre, operator.mul), key=lambda each: each.slot < 0
        )
        if not scaled or scaled[1].slot >= 0 or not self._is_steady(centre):
            return None
        if not self._reduces(scaled[0], operator.add, value):
            return None
        reducer = _Squares((self.node.dtype,) * 5, Spread((self.node.dtype,) * 4))
        return _Shortcut(reducer, _sum_of_squares, value, (centre, scaled[0]))

    def _is_steady(self, value: Access) -> bool:
        """Whether it is read at one place for each line."""
        return value.place is not None and value.place.axes.isdisjoint(self.line)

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
        if value.place is None or not self._is_steady(value):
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
