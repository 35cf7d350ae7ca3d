"""Copies that join, shift or repeat arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from cubelet import ops
from cubelet.array._array import Array, common_device
from cubelet.array._errors import KindError, ShapeError, public
from cubelet.array._forms import fresh
from cubelet.array._library import later, plan_later
from cubelet.array._operations import MOST_RULES, any_array, require_array
from cubelet.array._pairs import from_parts, parts, partwise
from cubelet.array._types import Element, cast, copy_of, result_type
from cubelet.array._views import (
    axis_of,
    broadcast_to,
    expand_dims,
    integers,
    replaced,
    reshape,
    shape_of,
)
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape

# What joins real arrays of one type, by the axis and their forms. Long lists seldom come again.
_joins: dict[object, Callable[[Sequence[Array]], list[Array]]] = {}
_MOST_PIECES = 16


def _pieces(arrays: Sequence[Array]) -> list[Array]:
    if not isinstance(arrays, tuple | list):
        raise KindError(f"'arrays' must be a tuple or a list, not a {type(arrays).__name__}")
    if not arrays:
        raise ShapeError("there are no arrays to join")
    return [any_array(x, f"arrays[{k}]") for k, x in enumerate(arrays)]


def _concat_into(*pieces: Dynamic, axis: int, out: Dynamic) -> None:
    ops.concat(pieces, axis=axis, out=out)


@functools.lru_cache(maxsize=256)
def _joined(shapes: tuple[Shape, ...], axis: int) -> Shape:
    first = shapes[0]
    for shape in shapes:
        if len(shape) != len(first) or replaced(shape, axis) != replaced(first, axis):
            raise ShapeError(f"shapes {first} and {shape} do not join along axis {axis}")
    return replaced(first, axis, sum(shape[axis] for shape in shapes))


@public
def concat(arrays: Sequence[Array], /, *, axis: int | None = 0) -> Array:
    """The arrays end to end along an axis. With None they are flattened first."""
    plain = type(axis) is int and type(arrays) in (tuple, list) and {*map(type, arrays)} == {Array}
    if (key := plain and (axis, *[x._form for x in arrays])) in _joins:
        return _joins[key](arrays)[0]
    pieces = [reshape(x, (x.size,)) if axis is None else x for x in _pieces(arrays)]
    device = common_device(pieces)
    dtype: Element = pieces[0].dtype
    if any(x.dtype is not dtype for x in pieces):
        dtype = result_type(*pieces)
    axis = axis_of(axis or 0, pieces[0].ndim)
    shape = _joined(tuple(x.shape for x in pieces), axis)
    alike = zip(*(parts(cast(x, dtype)) for x in pieces), strict=True)
    found = (
        later(_concat_into, [fresh(device, xs[0].dtype, shape)], *xs, axis=axis) for xs in alike
    )
    result = from_parts(*(each[0] for each in found))
    if (
        key
        and result.size
        and len(pieces) <= _MOST_PIECES
        and all(x.dtype is dtype for x in pieces)
    ):
        if len(_joins) >= MOST_RULES:
            _joins.clear()
        _joins[key] = plan_later(_concat_into, result._form, *(x._form for x in pieces), axis=axis)
    return result


@public
def stack(arrays: Sequence[Array], /, *, axis: int = 0) -> Array:
    """Arrays of one shape, side by side along a new axis."""
    pieces = _pieces(arrays)
    if (other := next((x.shape for x in pieces if x.shape != pieces[0].shape), None)) is not None:
        raise ShapeError(f"arrays of shapes {pieces[0].shape} and {other} cannot be stacked")
    axis = axis_of(axis, pieces[0].ndim + 1)
    return concat([expand_dims(x, axis) for x in pieces], axis=axis)


@public
@partwise
def roll(
    x: Array, /, shift: int | tuple[int, ...], *, axis: int | tuple[int, ...] | None = None
) -> Array:
    """Moved cyclically along axes, or with None along the row-major order."""
    shifts, form = integers(shift, "shift"), fresh(require_array(x).device, x.dtype, x.shape)
    axes = None if axis is None else tuple(axis_of(k, x.ndim) for k in integers(axis, "axis"))
    if len(shifts) not in (1, 1 if axes is None else len(axes)):
        raise ShapeError(f"the shifts {shift!r} do not match the axes {axis!r}")
    return later(ops.roll, [form], x, shift=shifts, axis=axes)[0]


@public
@partwise
def repeat(x: Array, repeats: int | Array, /, *, axis: int | None = None) -> Array:
    """Each element so many times in a row. An array of counts is read at once."""
    x = reshape(x, (require_array(x).size,)) if axis is None else x
    axis = axis_of(axis or 0, x.ndim)
    size = x.shape[axis]
    if isinstance(repeats, Array):
        if not require_array(repeats, "repeats").dtype.is_integer:
            raise KindError(f"'repeats' must hold integers, not {repeats.dtype}")
        found: Array = ops.repeat(x, broadcast_to(repeats, (size,)), axis=axis)
        return found
    (count,) = shape_of([repeats])
    spread = broadcast_to(expand_dims(x, axis + 1), replaced(x.shape, axis, size, count))
    return reshape(copy_of(spread), replaced(x.shape, axis, size * count))


@public
def tile(x: Array, repetitions: tuple[int, ...], /) -> Array:
    """Whole copies end to end, so many along each of the last axes."""
    counts = shape_of(repetitions)
    rank = max(any_array(x).ndim, len(counts))
    pairs = list(zip(*((1,) * (rank - len(s)) + s for s in (counts, x.shape)), strict=True))
    spaced = reshape(x, [n for _, size in pairs for n in (1, size)])
    spread = broadcast_to(spaced, [n for pair in pairs for n in pair])
    return reshape(copy_of(spread), [count * size for count, size in pairs])
