"""Running sums and products, and differences."""

from __future__ import annotations

from cubelet import ops
from cubelet.array._array import Array
from cubelet.array._creation import ones
from cubelet.array._elementwise import not_equal, subtract
from cubelet.array._errors import ShapeError, public
from cubelet.array._forms import fresh
from cubelet.array._library import later
from cubelet.array._manipulation import concat
from cubelet.array._operations import any_array
from cubelet.array._pairs import from_parts, parts
from cubelet.array._promotion import promoted
from cubelet.array._statistics import complex_products, complex_terms, total_type
from cubelet.array._types import copy_of
from cubelet.array._views import along, axis_of, replaced, shape_of
from cubelet.lang import dtypes
from cubelet.lang.trace import Dynamic


def _axis(x: Array, axis: int | None) -> int:
    if axis is None and x.ndim != 1:
        raise ShapeError(f"'axis' must be given for an array of shape {x.shape}")
    return axis_of(axis or 0, x.ndim)


def _running(function: Dynamic, x: Array, axis: int | None, dtype: Dynamic, initial: bool) -> Array:
    total, axis = total_type(x, dtype), _axis(x, axis)
    promoted([x.dtype], x.device)
    form = fresh(x.device, total, replaced(x.shape, axis, x.shape[axis] + bool(initial)))
    return later(function, [form], x, axis=axis, dtype=total, include_initial=bool(initial))[0]


@public
def cumulative_sum(
    x: Array, /, *, axis: int | None = None, dtype: Dynamic = None, include_initial: bool = False
) -> Array:
    """In the type that `sum` gives. `include_initial` puts a 0 first."""
    terms = complex_terms(x, dtype)
    sources, dtype = ((x,), dtype) if terms is None else (parts(terms), None)
    return from_parts(
        *(_running(ops.cumulative_sum, p, axis, dtype, include_initial) for p in sources)
    )


@public
def cumulative_prod(
    x: Array, /, *, axis: int | None = None, dtype: Dynamic = None, include_initial: bool = False
) -> Array:
    """In the type that `prod` gives. `include_initial` puts a 1 first."""
    if (terms := complex_terms(x, dtype)) is None:
        return _running(ops.cumulative_prod, x, axis, dtype, include_initial)
    axis = _axis(x, axis)
    if include_initial:
        first = ones(replaced(x.shape, axis, 1), dtype=terms.dtype, device=x.device)
        terms = concat([first, terms], axis=axis)
    return complex_products(terms, terms.shape, way=ops.scan, axis=axis)


@public
def diff(
    x: Array,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: Array | None = None,
    append: Array | None = None,
) -> Array:
    """Each element less the one before, `n` times over. For bools, whether they differ."""
    axis, (count,) = axis_of(axis, any_array(x).ndim), shape_of([n])
    pieces = [piece for piece in (prepend, x, append) if piece is not None]
    found = concat(pieces, axis=axis) if len(pieces) > 1 else x if count else copy_of(x)
    step = not_equal if found.dtype is dtypes.bool_ else subtract
    for _ in range(min(count, found.shape[axis] + 1)):
        found = step(along(found, axis, slice(1, None)), along(found, axis, slice(-1)))
    return found
