"""Checks axes and shapes, merges axes that memory allows to be one, and finds coordinates."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from cubelet.errors import LaunchError
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.positions import ABSOLUTE_POS, coords
from cubelet.lang.values.runtime import describe
from cubelet.runtime import observers
from cubelet.std.division import FastDivmod

Shape: TypeAlias = tuple[int, ...]


def require_integer(value: Dynamic, name: str, least: int | None = None) -> int:
    if hasattr(value, "shape") and (tape := observers.tape.get()) is not None:
        tape.spoilt = True
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or (least is not None and number < least):
        bound = "" if least is None else f" of at least {least}"
        raise LaunchError(f"'{name}' must be an integer{bound}, not {value!r}")
    return number


def require_integers(values: Dynamic, name: str, least: int | None = None) -> Shape:
    """One integer stands for a tuple of one."""
    several = isinstance(values, tuple | list | range) or (
        isinstance(values, np.ndarray) and values.ndim == 1
    )
    return tuple(require_integer(each, name, least) for each in (values if several else [values]))


def require_choice(value: Dynamic, name: str, choices: Sequence[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        given = describe(value)
        raise LaunchError(f"'{name}' must be one of {', '.join(map(repr, choices))}, not {given}")


def per_axis(values: Dynamic, name: str, rank: int, least: int) -> Shape:
    """A window's option. One integer stands for the same on each axis."""
    found = require_integers(values, name, least)
    if len(found) not in (1, rank):
        raise LaunchError(f"'{name}' must be one integer or {rank}, not {values!r}")
    return found * rank if len(found) == 1 else found


def require_axis(axis: Dynamic, shape: Shape, name: str = "axis") -> int:
    """The axis as a position from the front."""
    position = require_integer(axis, name)
    if not -len(shape) <= position < len(shape):
        raise LaunchError(f"{axis!r} is not an axis of a tensor of shape {shape}")
    return position % len(shape)


def require_axes(axes: Dynamic, shape: Shape, name: str = "axis") -> Shape:
    """One axis or several, in the order given. None is all of them."""
    if axes is None:
        return tuple(range(len(shape)))
    found = tuple(require_axis(axis, shape, name) for axis in require_integers(axes, name))
    if len(set(found)) < len(found):
        raise LaunchError(f"{axes!r} names an axis of a tensor of shape {shape} twice")
    return found


def broadcast_shape(*shapes: Shape) -> Shape:
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise LaunchError(f"the shapes {', '.join(map(str, shapes))} do not broadcast") from None


def merged(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[Shape, list[Shape]]:
    """The fewest axes, perhaps none, that walk several tensors of one shape in the same order."""
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis, size in enumerate(shape):
        step = [each[axis] for each in strides]
        if size == 1:
            continue
        if sizes and all(
            outer == inner * size for outer, inner in zip(steps[-1], step, strict=True)
        ):
            sizes[-1], steps[-1] = sizes[-1] * size, step
        else:
            sizes.append(size)
            steps.append(step)
    return tuple(sizes), [tuple(step[k] for step in steps) for k in range(len(strides))]


def restrided(shape: Sequence[int], strides: Sequence[int], wanted: Sequence[int]) -> Shape | None:
    """The strides, if there are any, that give the same elements in row-major order a new shape."""
    sizes, (steps,) = merged(shape, [strides])
    runs, found, left, stride = list(zip(sizes, steps, strict=True)), [], 1, 1
    for size in reversed(wanted):
        if left == 1 and size != 1:
            left, stride = runs.pop()
        if left % size:
            return None
        found.append(stride if size != 1 else 0)
        left, stride = left // size, stride * size
    return tuple(found[::-1])


@functools.lru_cache(maxsize=1024)
def stretch(shape: Shape, strides: Shape) -> tuple[int, int]:
    """The offset of a tensor's lowest element, and how far above that its highest is."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches))


def by_stride(axes: Sequence[int], strides: Shape) -> list[int]:
    """The axes from the outermost in memory to the innermost. Repeating ones come first."""
    return sorted(axes, key=lambda axis: (strides[axis] != 0, -abs(strides[axis])))


@functools.lru_cache(maxsize=1024)
def divisors(shape: Shape) -> tuple[FastDivmod | None, ...]:
    """What `unravel` needs of a shape."""
    return tuple(FastDivmod(size or 1) if axis else None for axis, size in enumerate(shape))


@func
def unravel(position: Dynamic, sizes: tuple[FastDivmod | None, ...]) -> tuple[Dynamic, ...]:
    """The coordinates of a row-major position, given the `divisors` of the shape."""
    inner: tuple[Dynamic, ...] = ()
    for size in sizes[:0:-1]:
        position, coordinate = divmod(position, size)
        inner = (coordinate, *inner)
    return (position, *inner) if sizes else ()


@func
def own_place(sizes: tuple[FastDivmod | None, ...]) -> tuple[Dynamic, ...]:
    """A unit's coordinates in an `over` launch, which with `sizes` has their shape as one axis.

    Its row-major position then follows them. That keeps a packed tensor's accesses in vectors,
    where coordinates that come from divisions would make gathers of them.
    """
    return (*unravel(ABSOLUTE_POS, sizes), ABSOLUTE_POS) if sizes else coords()


def is_one_to_one(shape: Shape, strides: Shape) -> bool:
    """Each axis steps past all that the narrower ones reach."""
    reach = 0
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += stride * (size - 1)
    return True
