"""Sorting, searching and sets. What has a length that depends on the data waits for it."""

from __future__ import annotations

import numbers

from cubelet import ops
from cubelet.array._array import Array, common_device
from cubelet.array._creation import full
from cubelet.array._elementwise import add, equal, logical_not, minimum, multiply, not_equal
from cubelet.array._errors import KindError, RangeError, ShapeError, public
from cubelet.array._forms import fresh
from cubelet.array._indexing import take
from cubelet.array._library import later
from cubelet.array._manipulation import concat
from cubelet.array._operations import any_array, require_array
from cubelet.array._pairs import Complex, parts
from cubelet.array._promotion import default_integer
from cubelet.array._types import cast, result_type
from cubelet.array._views import along, axis_of, reshape
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.ops._order.keys import order_of
from cubelet.ops._tuples import UniqueAllResult, UniqueCountsResult, UniqueInverseResult


def _sorted(function: Dynamic, x: Array, dtype: DType, axis: int, descending: bool) -> Array:
    order_of(x.dtype)
    options = {"axis": axis_of(axis, x.ndim), "descending": bool(descending)}
    return later(function, [fresh(x.device, dtype, x.shape)], x, **options)[0]


@public
def sort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """NaN is the largest. Equal elements always keep their order."""
    return _sorted(ops.sort, x, require_array(x).dtype, axis, descending)


@public
def argsort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """Where each element of `sort`'s result came from."""
    return _sorted(ops.argsort, x, default_integer(require_array(x).device), axis, descending)


@public
def searchsorted(
    x1: Array, x2: Array | float, /, *, side: str = "left", sorter: Array | None = None
) -> Array:
    """Where each element of `x2` would go in `x1`, or in `x1[sorter]`, which ascends."""
    if require_array(x1, "x1").ndim != 1 or side not in ("left", "right"):
        raise ShapeError(f"there is no search on the {side!r} in an array of shape {x1.shape}")
    x2 = x2 if isinstance(x2, numbers.Real) else require_array(x2, "x2")
    found: Array = ops.searchsorted(x1 if sorter is None else take(x1, sorter), x2, side=side)
    return found


@public
def nonzero(x: Array, /) -> tuple[Array, ...]:
    """For each axis, the coordinates of the elements that are not zero, in row-major order."""
    if not any_array(x).ndim:
        raise ShapeError("an array with no axes has no coordinates")
    return ops.nonzero(not_equal(x, 0) if isinstance(x, Complex) else x)


def _ranks(x: Array) -> Array:
    """Integers that are in the order of these complex numbers, and equal where they are."""
    real, imag = map(ops.unique_inverse, parts(x))
    if real.values.size * imag.values.size > real.inverse_indices.dtype.max:
        raise RangeError(f"there are too many complex numbers to tell apart on {x.device}")
    return add(multiply(real.inverse_indices, imag.values.size), imag.inverse_indices)


@public
def unique_all(x: Array, /) -> UniqueAllResult:
    """The distinct elements, ascending; where each is first; the inverse; and the counts."""
    if not isinstance(any_array(x), Complex):
        return ops.unique_all(x)
    found = ops.unique_all(_ranks(x))
    return found._replace(values=take(reshape(x, (x.size,)), found.indices))


@public
def unique_counts(x: Array, /) -> UniqueCountsResult:
    """The distinct elements, and how often each occurs."""
    found = unique_all(x) if isinstance(any_array(x), Complex) else ops.unique_counts(x)
    return UniqueCountsResult(found.values, found.counts)


@public
def unique_inverse(x: Array, /) -> UniqueInverseResult:
    """The distinct elements, and for each element of `x` its index among them."""
    found = unique_all(x) if isinstance(any_array(x), Complex) else ops.unique_inverse(x)
    return UniqueInverseResult(found.values, found.inverse_indices)


@public
def unique_values(x: Array, /) -> Array:
    """The distinct elements, ascending. Each NaN is distinct."""
    found: Array = (
        unique_all(x).values if isinstance(x, Complex) else ops.unique_values(any_array(x))
    )
    return found


@public
def isin(x1: Dynamic, x2: Dynamic, /, *, invert: bool = False) -> Array:
    """Whether each element of `x1` equals one of `x2`."""
    if not (arrays := [x for x in (x1, x2) if not isinstance(x, numbers.Number)]):
        raise KindError("this takes a cb.Array, not only numbers", "use asarray first")
    device, dtype = common_device(list(map(any_array, arrays))), result_type(x1, x2)
    a, b = (
        cast(x, dtype) if isinstance(x, Array) else full((), x, dtype=dtype, device=device)
        for x in (x1, x2)
    )
    if not (a.size and b.size):
        return full(a.shape, bool(invert), device=device)
    if isinstance(a, Complex):
        ranks = _ranks(concat([a, b], axis=None))
        a, b = (
            reshape(along(ranks, 0, slice(a.size)), a.shape),
            along(ranks, 0, slice(a.size, None)),
        )
    table = sort(reshape(b, (b.size,)))
    found = equal(take(table, minimum(searchsorted(table, a), b.size - 1)), a)
    return logical_not(found) if invert else found
