"""Other shapes and orders of an array's own elements."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from cubelet.array._array import Array, wrap
from cubelet.array._errors import AxisError, KeyIndexError, KindError, ShapeError, public
from cubelet.array._forms import Form, fresh, picked
from cubelet.array._operations import copied, require_array, stretched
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


@public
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
def permute_dims(x: Array, /, axes: Sequence[int]) -> Array:
    """Axis k of the view is `axes[k]` of `x`."""
    return wrap(_permuted(require_array(x)._form, integers(axes, "axes")), x._cell)


@functools.lru_cache(maxsize=1 << 12)
def _permuted(x: Form, axes: Shape) -> Form:
    if len(order := axes_of(axes, len(x.shape), "axes")) != len(x.shape):
        raise ShapeError(f"{axes} is not an order of the axes of an array of shape {x.shape}")
    return x.viewed(picked(x.shape, order), picked(x.strides, order))


@public
def broadcast_to(x: Array, /, shape: Sequence[int]) -> Array:
    """A view, which is read-only if any element repeats."""
    own, sizes = require_array(x)._form, integers(shape, "shape")
    if min(sizes, default=0) < 0:
        raise ShapeError(f"{sizes} is not a shape")
    alone = math.prod(sizes) <= own.size
    return wrap(own.viewed(sizes, stretched(own, sizes), writable=alone), x._cell)


def sliced(x: Form, key: Sequence[Dynamic]) -> Form:
    """The view for a key of Python ints, slices, None and at most one `...`."""
    spare = len(x.shape) - sum(item is not None and item is not ... for item in key)
    if spare < 0:
        raise KeyIndexError(f"too many indices for an array of shape {x.shape}")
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
