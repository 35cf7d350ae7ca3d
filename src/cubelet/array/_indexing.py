"""NumPy's indexing and assignment.

Indices that the host knows are checked there. Those in arrays are checked by the kernel that uses
them, which runs at once, so that on the CPU the fault is raised by the line that made it.
"""

from __future__ import annotations

import contextlib
import functools
import numbers
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from cubelet import ops
from cubelet.array._array import Array, common_device, wrap
from cubelet.array._creation import asarray
from cubelet.array._elementwise import add, bitwise_and, greater_equal, less, where
from cubelet.array._errors import IndexFault, KeyIndexError, KindError, ShapeError, public
from cubelet.array._forms import Form
from cubelet.array._manipulation import stack
from cubelet.array._operations import (
    assign,
    broadcast,
    converted,
    require_array,
    require_writable,
)
from cubelet.array._pairs import Complex, from_parts, parts, partwise
from cubelet.array._promotion import default_integer
from cubelet.array._types import cast, copy_of
from cubelet.array._views import (
    axis_of,
    broadcast_to,
    moveaxis,
    replaced,
    reshape,
    sliced,
    view,
)
from cubelet.errors import KernelFault
from cubelet.lang import dtypes
from cubelet.lang.trace import Dynamic
from cubelet.ops._indexing.gathers import take_at
from cubelet.ops._indices import check_all
from cubelet.ops._operands import operand

_BASIC = frozenset((int, slice, type(None), type(...)))


@contextlib.contextmanager
def _index_faults(x: Array) -> Iterator[None]:
    """On a device with its own memory, a fault that is raised here is an earlier launch's."""
    try:
        yield
    except KernelFault as fault:
        if x.device._memory is not None:
            raise
        raise IndexFault(fault.message, fault.hint) from None


def _item(item: Dynamic) -> Dynamic:
    """A basic item, or an array of integers or bools, which is NumPy's if the host has it."""
    if type(item) in _BASIC:
        return item
    if isinstance(item, numbers.Integral) and not isinstance(item, bool):
        return operator.index(item)
    if isinstance(item, Array):
        if not isinstance(item, Complex) and not item.dtype.is_float:
            return item
    elif not isinstance(item, str):
        with contextlib.suppress(ValueError):
            found = np.asarray(item, None if np.size(item) or hasattr(item, "dtype") else np.intp)
            if found.dtype.kind in "biu":
                return found
        with contextlib.suppress(TypeError):
            return operator.index(item)
    raise KeyIndexError(f"{item!r} is not an int, a slice, None, ... or an array of ints or bools")


def _is_mask(item: Dynamic) -> bool:
    return type(item) not in _BASIC and dtypes.find_dtype(item.dtype) is dtypes.bool_


def _width(item: Dynamic) -> int:
    """How many axes it indexes."""
    return item.ndim if _is_mask(item) else item is not None and item is not ...


class _Selection:
    """`source` is a view with an axis for each of `indices`, together from `axis` on.

    The indices have one shape, which takes the place of those axes in `shape`.
    """

    def __init__(self, x: Array, items: Sequence[Dynamic]) -> None:
        spare, basic, found = x.ndim - sum(map(_width, items)), list[Dynamic](), {}
        if spare < 0:
            raise KeyIndexError(f"too many indices for an array of shape {x.shape}")
        # The next axis of `x`, and of the view.
        axis = place = 0
        for item in items:
            if type(item) in _BASIC:
                basic.append(item)
                place += spare if item is ... else type(item) is not int
            else:
                for index in _indices(x, item, axis):
                    basic.append(slice(None) if _width(item) else None)
                    found[place], place = index, place + 1
            axis += spare if item is ... else _width(item)
        # An int counts too. If anything parts them, the indices' axes come first.
        advanced = [k for k, item in enumerate(items) if type(item) not in _BASIC - {int}]
        self.axis = min(found) if advanced[-1] - advanced[0] < len(advanced) else 0
        end = self.axis + len(found)
        self.source = moveaxis(view(x, basic), tuple(found), tuple(range(self.axis, end)))
        try:
            shape = broadcast([index.shape for index in found.values()])
        except ShapeError as error:
            raise KeyIndexError(f"as indices, {error.message}") from None
        self.indices = [broadcast_to(index, shape) for index in found.values()]
        self.shape = (*self.source.shape[: self.axis], *shape, *self.source.shape[end:])
        if 0 in self.shape and 0 not in shape:
            # No kernel will look at them, but NumPy still refuses one that is out of range.
            for axis, index in enumerate(found.values(), self.axis):
                size = self.source.shape[axis]
                with _index_faults(x):
                    check_all(operand(_from_front(index, size), "an index"), size, axis)


def _indices(x: Array, item: Dynamic, axis: int) -> Sequence[Array]:
    """One for each axis that an array in a key indexes. A lone bool indexes a new axis."""
    if isinstance(item, Array):
        common_device([x, item])
    if _is_mask(item):
        if item.shape != x.shape[axis : axis + item.ndim]:
            raise KeyIndexError(
                f"a mask of shape {item.shape} does not fit axis {axis} of the shape {x.shape}"
            )
        if isinstance(item, Array):
            return ops.nonzero(item if item.ndim else reshape(item, (1,)))
        found = np.nonzero(np.atleast_1d(item))
    elif isinstance(item, Array):
        return [item]
    else:
        size, found = x.shape[axis], (item,)
        for index in map(int, (item.min(), item.max()) if item.size else ()):
            if not -size <= index < size:
                raise KeyIndexError(f"index {index} is out of range for axis {axis} of size {size}")
    return [asarray(index, dtype=default_integer(x.device), device=x.device) for index in found]


def _items(key: Dynamic) -> tuple[list[Dynamic], bool]:
    """Also whether they are all basic."""
    items = list(map(_item, key if isinstance(key, tuple) else (key,)))
    return items, _BASIC.issuperset(map(type, items))


def _is_whole_mask(x: Array, items: Sequence[Dynamic]) -> bool:
    mask = items[0]
    whole = len(items) == 1 and isinstance(mask, Array) and _is_mask(mask)
    return whole and mask.shape == x.shape[: mask.ndim]


def _kept(found: Array, key: Sequence[Dynamic]) -> Array:
    """As in NumPy one element is a copy, or `x[0], x[1] = x[1], x[0]` would lose one."""
    return found if found._form.shape or ... in key else copy_of(found)


@functools.lru_cache(maxsize=1 << 12)
def _row(x: Form, index: int) -> Form:
    return sliced(x, (index,))


def get(x: Array, key: Dynamic) -> Array:
    if type(key) is int and type(x) is Array:
        return _kept(wrap(_row(x._form, key), x._cell), ())
    plain = key if type(key) is tuple else (key,)
    if type(x) is Array and _BASIC.issuperset(map(type, plain)):
        return _kept(wrap(sliced(x._form, plain), x._cell), plain)
    items, basic = _items(key)
    if basic:
        return _kept(view(x, items), items)
    if _is_whole_mask(x, items) and items[0].ndim == x.ndim > 0:
        return from_parts(*(ops.masked_select(part, items[0]) for part in parts(x)))
    chosen = _Selection(x, items)
    with _index_faults(x):
        return from_parts(*(take_at(p, chosen.axis, *chosen.indices) for p in parts(chosen.source)))


def _value(x: Array, value: Dynamic, rank: int) -> Array:
    """As an array of the type of `x`, without the leading axes of size 1 that NumPy allows."""
    if isinstance(value, Array):
        common_device([x, value])
    elif isinstance(value, np.ndarray):
        value = asarray(value, device=x.device)
    else:
        value = value.item() if isinstance(value, np.generic) else value
        value = asarray(value, dtype=x.dtype, device=x.device)
    found, spare = cast(value, x.dtype), value.ndim - rank
    droppable = spare > 0 and found.shape[:spare] == (1,) * spare
    return reshape(found, found.shape[spare:]) if droppable else found


def put(x: Array, key: Dynamic, value: Dynamic) -> None:
    require_writable(x)
    items, basic = _items(key)
    if basic:
        target = view(x, items)
        if type(x) is Array and type(value) in (bool, int, float):
            return assign(target, value)
        for pair in zip(parts(target), parts(_value(x, value, target.ndim)), strict=True):
            assign(*pair)
    elif _is_whole_mask(x, items) and _is_one(value):
        mask = reshape(items[0], items[0].shape + (1,) * (x.ndim - items[0].ndim))
        for part, new in zip(parts(x), parts(where(mask, _value(x, value, 0), x)), strict=True):
            assign(part, new, dropped=True)
    else:
        chosen = _Selection(x, items)
        _scatter(chosen, broadcast_to(_value(x, value, len(chosen.shape)), chosen.shape))


def _is_one(value: Dynamic) -> bool:
    return isinstance(value, numbers.Number) or (isinstance(value, Array) and not value.ndim)


def _scatter(chosen: _Selection, values: Array) -> None:
    """Where an index repeats, its last value stays."""
    axis, count, rank = chosen.axis, len(chosen.indices), chosen.indices[0].ndim
    target = moveaxis(chosen.source, tuple(range(axis, axis + count)), tuple(range(count)))
    values = moveaxis(values, tuple(range(axis, axis + rank)), tuple(range(rank)))
    found = [_from_front(*pair) for pair in zip(chosen.indices, target.shape, strict=False)]
    if count > 1:
        index = stack([converted(k, default_integer(k.device)) for k in found], axis=-1)
    else:
        index = reshape(found[0], (*found[0].shape, 1))
    with _index_faults(target):
        for part, new in zip(parts(target), parts(values), strict=True):
            ops.scatter_nd(part, index, new, "set", out=part)


def _from_front(index: Array, size: int) -> Array:
    """One that is out of range stays as it is, for the fault to name."""
    if not index.dtype.is_signed:
        return index
    index = converted(index, default_integer(index.device))
    return where(bitwise_and(less(index, 0), greater_equal(index, -size)), add(index, size), index)


def _require_index(indices: Array) -> Array:
    if not require_array(indices, "indices").dtype.is_integer:
        raise KindError(f"'indices' must hold integers, not {indices.dtype}")
    return indices


@public
@partwise
def take(x: Array, indices: Array, /, *, axis: int | None = None) -> Array:
    """The slices at `indices`, whose axes replace `axis`. Only a vector needs no axis."""
    if require_array(x).ndim != 1 and axis is None:
        raise ShapeError(f"'axis' must be given for an array of shape {x.shape}")
    with _index_faults(x):
        found: Array = ops.take(x, _require_index(indices), axis=axis_of(axis or 0, x.ndim))
    return found


@public
@partwise
def take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Array:
    """Element `p` is `x` at `p` with its `axis` coordinate replaced by `indices[p]`."""
    axis = axis_of(axis, require_array(x).ndim)
    if _require_index(indices).ndim != x.ndim:
        raise ShapeError(f"indices of shape {indices.shape} do not fit the shape {x.shape}")
    broadcast([replaced(x.shape, axis, 1), indices.shape])
    with _index_faults(x):
        found: Array = ops.take_along_axis(x, indices, axis=axis)
    return found
