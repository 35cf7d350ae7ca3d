"""Other shapes and orders of an array's own elements."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from cubelet.array._array import Array, wrap
from cubelet.array._errors import AxisError, KeyIndexError, KindError, ShapeError, public
from cubelet.array._forms import Form, fresh, picked
from cubelet.array._operations import any_array, broadcast, copied, require_array, stretched
from cubelet.array._pairs import partwise
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape, restrided
from cubelet.runtime.dlpack import packed
from cubelet.runtime.tensors import is_contiguous


def integers(values: Dynamic, name: str) -> Shape:
    """One integer stands for a tuple of one."""
    try:
        return tuple(map(operator.index, values if isinstance(values, tuple | list) else [values]))
    except TypeError:
        raise KindError(f"'{name}' must be an int or a tuple of ints, not {values!r}") from None


def axes_of(axes: Dynamic, rank: int, name: str = "axis") -> Shape:
    """As positions from the front, in the order given. None is all of them."""
    if axes is None:
        return tuple(range(rank))
    given = integers(axes, name)
    if any(not -rank <= axis < rank for axis in given):
        raise AxisError(f"'{name}' is {axes!r}, but there are {rank} axes")
    found = tuple(axis % rank for axis in given)
    if len(set(found)) < len(found):
        raise ShapeError(f"'{name}' is {axes!r}, which names an axis twice")
    return found


def axis_of(axis: Dynamic, rank: int, name: str = "axis") -> int:
    if axis is None or isinstance(axis, tuple | list):
        raise KindError(f"'{name}' must be one int, not {axis!r}")
    return axes_of(axis, rank, name)[0]


def shape_of(shape: Dynamic) -> Shape:
    if min(sizes := integers(shape, "shape"), default=0) < 0:
        raise ShapeError(f"{sizes} is not a shape")
    return sizes


def replaced(shape: Shape, axis: int, *sizes: int) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


@public
@partwise
def reshape(x: Array, /, shape: Sequence[int], *, copy: bool | None = None) -> Array:
    """A view if strides can give the shape, and otherwise a copy. One size may be -1."""
    sizes = integers(shape, "shape")
    found = None if copy else _reshaped(require_array(x)._form, sizes)
    if found is None:
        if copy is False:
            raise ShapeError(f"this array of shape {x.shape} has no view of shape {sizes}")
        x = copied(require_array(x), fresh(x.device, x.dtype, x.shape))
        found = _reshaped(x._form, sizes)
        assert found is not None
    return wrap(found, x._cell)


@functools.lru_cache(maxsize=1 << 12)
def _reshaped(x: Form, given: Shape) -> Form | None:
    shape, known = given, math.prod(size for size in given if size != -1)
    if given.count(-1) == 1 and known > 0:
        shape = tuple(x.size // known if size == -1 else size for size in given)
    if math.prod(shape) != x.size or min(shape, default=0) < 0:
        raise ShapeError(f"an array of shape {x.shape} cannot take the shape {given}")
    whole = is_contiguous(x.shape, x.strides)
    strides = packed(shape) if whole else restrided(x.shape, x.strides, shape)
    return None if strides is None else x.viewed(shape, strides)


@public
@partwise
def permute_dims(x: Array, /, axes: Sequence[int]) -> Array:
    """Axis k of the view is `axes[k]` of `x`."""
    return wrap(_permuted(require_array(x)._form, integers(axes, "axes")), x._cell)


@functools.lru_cache(maxsize=1 << 12)
def _permuted(x: Form, axes: Shape) -> Form:
    if len(order := axes_of(axes, len(x.shape), "axes")) != len(x.shape):
        raise ShapeError(f"{axes} is not an order of the axes of an array of shape {x.shape}")
    return x.viewed(picked(x.shape, order), picked(x.strides, order))


@public
@partwise
def broadcast_to(x: Array, /, shape: Sequence[int]) -> Array:
    """A view, which is read-only if any element repeats."""
    own, sizes = require_array(x)._form, shape_of(shape)
    alone = math.prod(sizes) <= own.size
    return wrap(own.viewed(sizes, stretched(own, sizes), writable=alone), x._cell)


@public
def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """The shape to which they all broadcast."""
    return broadcast([shape_of(shape) for shape in shapes])


@public
def broadcast_arrays(*arrays: Array) -> tuple[Array, ...]:
    """Views that all have one shape."""
    shape = broadcast([any_array(x).shape for x in arrays])
    return tuple(broadcast_to(x, shape) for x in arrays)


@public
def expand_dims(x: Array, /, axis: int | tuple[int, ...] = 0) -> Array:
    """A view with an axis of size 1 at each of these positions among its own."""
    added = integers(axis, "axis")
    new, sizes = axes_of(added, rank := any_array(x).ndim + len(added)), iter(x.shape)
    return reshape(x, tuple(1 if k in new else next(sizes) for k in range(rank)))


@public
def squeeze(x: Array, /, axis: int | tuple[int, ...]) -> Array:
    """A view without these axes, which have size 1."""
    gone = axes_of(integers(axis, "axis"), any_array(x).ndim)
    if any(x.shape[k] != 1 for k in gone):
        raise ShapeError(f"axis {axis} of an array of shape {x.shape} does not have size 1")
    return reshape(x, tuple(size for k, size in enumerate(x.shape) if k not in gone))


@public
def moveaxis(
    x: Array, source: int | tuple[int, ...], destination: int | tuple[int, ...], /
) -> Array:
    """A view with these axes moved, and the others in their order."""
    moved = axes_of(integers(source, "source"), any_array(x).ndim, "source")
    places = axes_of(integers(destination, "destination"), x.ndim, "destination")
    if len(moved) != len(places):
        raise ShapeError(f"the axes {source} cannot go to the positions {destination}")
    others = (k for k in range(x.ndim) if k not in moved)
    order = [moved[places.index(k)] if k in places else next(others) for k in range(x.ndim)]
    return permute_dims(x, order)


@public
def matrix_transpose(x: Array, /) -> Array:
    """A view with the last two axes exchanged."""
    if any_array(x).ndim < 2:
        raise ShapeError(f"an array of shape {x.shape} is not made of matrices")
    return permute_dims(x, (*range(x.ndim - 2), -1, -2))


@public
def flip(x: Array, /, *, axis: int | tuple[int, ...] | None = None) -> Array:
    """A view that runs backwards along these axes, or all."""
    axes = axes_of(axis, any_array(x).ndim)
    return view(x, [slice(None, None, -1 if k in axes else 1) for k in range(x.ndim)])


@public
def unstack(x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
    """A view for each position along an axis."""
    axis = axis_of(axis, any_array(x).ndim)
    return tuple(along(x, axis, k) for k in range(x.shape[axis]))


@partwise
def view(x: Array, key: Sequence[Dynamic]) -> Array:
    return wrap(sliced(x._form, key), x._cell)


def along(x: Array, axis: int, item: int | slice) -> Array:
    return view(x, (*[slice(None)] * axis, item))


def sliced(x: Form, key: Sequence[Dynamic]) -> Form:
    """The view for a key of Python ints, slices, None and at most one `...`."""
    spare = len(x.shape) - len(key) + key.count(None) + (dots := key.count(...))
    if spare < 0:
        raise KeyIndexError(f"too many indices for an array of shape {x.shape}")
    if dots > 1:
        raise KeyIndexError("a key can have only one ...")
    shape: list[int] = []
    strides: list[int] = []
    axis = offset = 0
    for item in key:
        if item is None:
            shape.append(1)
            strides.append(0)
        elif item is ...:
            shape += x.shape[axis : axis + spare]
            strides += x.strides[axis : axis + spare]
            axis += spare
        else:
            size, stride, axis = x.shape[axis], x.strides[axis], axis + 1
            if type(item) is slice:
                chosen = _range(item, size)
                shape.append(len(chosen))
                strides.append(stride * (chosen.step if len(chosen) > 1 else 1))
                offset += stride * chosen.start
            elif -size <= item < size:
                offset += stride * (item % size)
            else:
                raise KeyIndexError(
                    f"index {item} is out of range for axis {axis - 1} of size {size}"
                )
    return x.viewed((*shape, *x.shape[axis:]), (*strides, *x.strides[axis:]), offset)


def _range(item: slice, size: int) -> range:
    try:
        return range(size)[item]
    except TypeError:
        raise KindError(f"the parts of {item} must be integers or None") from None
    except ValueError:
        raise ShapeError("the step of a slice cannot be 0") from None
