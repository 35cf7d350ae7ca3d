"""The distinct elements: sort, mark where each run of equals starts, and number the runs."""

from __future__ import annotations

from cubelet.lang.annotations import Tensor
from cubelet.lang.dtypes import DType
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.positions import ABSOLUTE_POS
from cubelet.ops._copies import contiguous, fill, reshaped
from cubelet.ops._launching import kernel_for
from cubelet.ops._map import map_into
from cubelet.ops._numbers import count_type, position_type
from cubelet.ops._operands import Operand, operand
from cubelet.ops._order.keys import order_of
from cubelet.ops._order.lines import Lines
from cubelet.ops._order.radix import sort_lines
from cubelet.ops._replaying import operation
from cubelet.ops._results import as_kind_of
from cubelet.ops._scan.call import sums_into
from cubelet.ops._tuples import UniqueAllResult, UniqueCountsResult, UniqueInverseResult
from cubelet.runtime.placement import place


@func
def _differs(previous: Dynamic, element: Dynamic, dtype: DType) -> Dynamic:
    order = order_of(dtype)
    return (order.key_of(previous) != order.key_of(element)) | order.is_nan(order.word(element))


@func
def _difference(end: Dynamic, start: Dynamic) -> Dynamic:
    return end - start


def _record_runs(ordered: Lines, runs: Tensor, found: tuple[Dynamic, ...], starts: Dynamic) -> None:
    i: Dynamic = ABSOLUTE_POS
    values, indices, inverse = found
    run = runs[i]
    if inverse is not None:
        inverse[ordered.labels[i]] = run
    if i == 0 or runs[i - 1] != run:
        values[run] = ordered.elements[i]
        if indices is not None:
            indices[run] = ordered.labels[i]
        if starts is not None:
            starts[run] = i
    if starts is not None and i == len(runs) - 1:
        starts[run + 1] = len(runs)


def _number_runs(ordered: Operand) -> tuple[Operand, int]:
    """The run that each element is in, and how many there are."""
    size = ordered.size
    runs = ordered.new((size,), count_type(size))
    if not size:
        return runs, 0
    fill(runs.narrow(0, 0, 1), 0)
    neighbours = ordered.narrow(0, 0, size - 1), ordered.narrow(0, 1, size - 1)
    map_into(_differs, runs.narrow(0, 1, size - 1), *neighbours, ordered.dtype)
    sums_into(runs, runs, 0)
    return runs, int(runs.narrow(0, size - 1, 1).numpy()[0]) + 1


def _unique(
    x: Dynamic, *, indices: bool = False, inverse: bool = False, counts: bool = False
) -> UniqueAllResult:
    source = operand(x, "x")
    size, order, index = source.size, order_of(source.dtype), position_type(place([source.whole]))
    positions = count_type(size)
    ordered = Lines(
        source.new((size,)), source.new((size,), positions) if indices or inverse else None
    )
    rows = Lines(*(each and each.expand(0) for each in ordered))
    sort_lines(Lines(reshaped(contiguous(source), (1, size))), rows, order)
    runs, count = _number_runs(ordered.elements)
    found = UniqueAllResult(
        source.new((count,)),
        source.new((count,), index) if indices else None,
        source.new(source.shape, index) if inverse else None,
        source.new((count,), index) if counts else None,
    )
    if size:
        starts = source.new((count + 1,), positions) if counts else None
        flat = (each and reshaped(each, (each.size,)).value for each in found[:3])
        kernel_for(_record_runs, (source.dtype, indices, inverse, counts)).over(size)(
            Lines(*(each and each.value for each in ordered)),
            runs.value,
            tuple(flat),
            starts and starts.value,
        )
        if starts is not None:
            ends = starts.narrow(0, 1, count)
            map_into(_difference, found.counts, ends, starts.narrow(0, 0, count))
    return UniqueAllResult(*(each and as_kind_of(x, each.base) for each in found))


@operation
def unique_values(x: Dynamic, /) -> Dynamic:
    """The distinct elements, ascending. Each NaN is distinct, and -0.0 equals 0.0."""
    return _unique(x).values


@operation
def unique_counts(x: Dynamic, /) -> UniqueCountsResult:
    """The distinct elements, and how often each occurs."""
    found = _unique(x, counts=True)
    return UniqueCountsResult(found.values, found.counts)


@operation
def unique_inverse(x: Dynamic, /) -> UniqueInverseResult:
    """The distinct elements, and for each element of `x` its index among them."""
    found = _unique(x, inverse=True)
    return UniqueInverseResult(found.values, found.inverse_indices)


@operation
def unique_all(x: Dynamic, /) -> UniqueAllResult:
    """The distinct elements, where in the flattened `x` each is first, the inverse and counts."""
    return _unique(x, indices=True, inverse=True, counts=True)
