"""Tensor layouts: a shape and strides over a tensor's memory, a window, and a rule for the edge."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from cubelet import pickles
from cubelet.errors import CompileError, LaunchError
from cubelet.ir import ops
from cubelet.ir.nodes import const, integer
from cubelet.lang import dtypes
from cubelet.lang.trace import Dynamic, current, emit, intrinsic, tracing
from cubelet.lang.values.arithmetic import LIBRARY
from cubelet.lang.values.casts import stored
from cubelet.lang.values.runtime import Scalar, describe, is_number, resolved
from cubelet.lang.values.tensors import TensorValue
from cubelet.std.matrices.indices import Index, sharing
from cubelet.std.matrices.windows import Window

_MOST_AXES = 5
_RULES = ("edge", "wrap", "reflect", "undefined")


def _refuse(problem: str, hint: str | None = None) -> NoReturn:
    raise (CompileError if tracing() else LaunchError)(problem, hint)


def _as_index(number: Scalar, far_will_do: bool) -> Scalar:
    """One that is too large is put outside any layout, and is a fault unless that will do."""
    if number.dtype is dtypes.index or dtypes.is_narrow(number.dtype):
        return Index.of(number).scalar
    trace, value = current(), number._value
    near = emit(ops.MIN, value, const(value.type, min(trace.grid.limit, value.type.highest)))
    near = emit(ops.MAX, near, const(value.type, max(-trace.grid.limit, value.type.lowest)))
    if trace.checked and not far_will_do:
        trace.fault(emit(ops.NE, near, value), lambda n: f"{n[0]} does not fit cb.index", [value])
    return Index.of(Scalar(near, number.dtype)).scalar


def _integers(
    given: Dynamic, what: str, rank: int | None = None, far_will_do: bool = False
) -> tuple[Dynamic, ...]:
    items = [resolved(item) for item in (given if isinstance(given, tuple | list) else [given])]
    if rank is not None and len(items) != rank:
        _refuse(f"the layout has rank {rank}, but got {len(items)} {what}")
    for item in items:
        if not (item.dtype.is_integer if isinstance(item, Scalar) else _is_int(item)):
            _refuse(f"a layout's {what} must be integers, but one is {describe(item)}")
        if tracing() and not isinstance(item, Scalar) and not dtypes.holds(dtypes.index, item):
            _refuse(f"{item} does not fit cb.index", "pass it as an argument")
    return tuple(_as_index(n, far_will_do) if isinstance(n, Scalar) else int(n) for n in items)


def _is_int(item: object) -> bool:
    return isinstance(item, numbers.Integral) and not isinstance(item, bool)


def _sizes(given: Dynamic, rank: int | None = None) -> tuple[Dynamic, ...]:
    sizes = _integers(given, "sizes", rank)
    if any(isinstance(size, int) and size < 0 for size in sizes):
        _refuse("a layout's sizes cannot be negative")
    return sizes


@dataclass(frozen=True)
class TensorLayout:
    """Addresses memory from a tensor's first element. It is packed unless it is given strides.

    A store outside `shape` is dropped. A load there gives `boundary` if that is a number, or else
    the element that "edge", "wrap" or "reflect" picks. "undefined" promises that there is none.
    """

    __module__ = "cubelet"

    shape: tuple[Dynamic, ...]
    strides: Dynamic = None
    boundary: Dynamic = 0
    # The window: where it starts, and its sizes.
    offsets: tuple[Dynamic, ...] = dataclasses.field(init=False)
    sizes: tuple[Dynamic, ...] = dataclasses.field(init=False)

    @intrinsic
    def __post_init__(self) -> None:
        shape, boundary = _sizes(self.shape), resolved(self.boundary)
        if not 0 < len(shape) <= _MOST_AXES:
            _refuse(f"a layout has rank 1 to {_MOST_AXES}, not {len(shape)}", "merge some axes")
        if not (boundary in _RULES if isinstance(boundary, str) else is_number(boundary)):
            _refuse(f"a boundary is a number or one of {_RULES}, not {describe(boundary)}")
        packed = (functools.reduce(operator.mul, shape[k + 1 :], 1) for k in range(len(shape)))
        given = tuple(packed) if self.strides is None else self.strides
        _fill(
            self, shape, _integers(given, "strides", len(shape)), boundary, (0,) * len(shape), shape
        )

    def __reduce__(self) -> pickles.Reduced:
        return pickles.reduced("layout", *dataclasses.astuple(self))

    @intrinsic
    def slice(self, offsets: Dynamic, sizes: Dynamic) -> TensorLayout:
        """A window. Offsets add to those of this one, and may be negative."""
        rank = len(self.shape)
        starts = tuple(map(operator.add, self.offsets, _integers(offsets, "offsets", rank)))
        return _made(self.shape, self.strides, self.boundary, starts, _sizes(sizes, rank))

    def _place(self, index: Dynamic) -> list[Index]:
        repeats = isinstance(self.boundary, str) and self.boundary in ("wrap", "reflect")
        return list(map(Index.of, _integers(index, "indices", len(self.shape), not repeats)))

    @intrinsic
    def read(self, x: Dynamic, index: Dynamic) -> Dynamic:
        """One element of `x`, at an index counted from the window's start."""
        with sharing():
            places = self._place(index)
            return Scalar(window_on(x, self).load([places])[0], x.dtype)

    @intrinsic
    def write(self, x: Dynamic, index: Dynamic, value: Dynamic) -> None:
        """Store one element, as `read` would find it. Outside the shape it is dropped."""
        with sharing():
            places = self._place(index)
            window_on(x, self).store([places], [stored(value, x.dtype)])


def _fill(layout: TensorLayout, *parts: Dynamic) -> TensorLayout:
    for field, part in zip(dataclasses.fields(layout), parts, strict=True):
        object.__setattr__(layout, field.name, part)
    return layout


@pickles.reader("layout")
def _made(*parts: Dynamic) -> TensorLayout:
    return _fill(object.__new__(TensorLayout), *parts)


def _layout_of(x: TensorValue, boundary: Dynamic) -> TensorLayout:
    return TensorLayout(x.shape, x.strides, boundary)


LIBRARY["layout"] = _layout_of


def window_on(x: Dynamic, layout: Dynamic) -> Window:
    if not isinstance(x, TensorValue) or x._view.vector is not None:
        raise CompileError(f"a layout addresses a tensor of numbers, not {describe(x)}")
    if not isinstance(layout, TensorLayout):
        raise CompileError(
            f"a window is a cb.TensorLayout, not {describe(layout)}",
            "write x.layout().slice(offsets, sizes)",
        )
    parts = layout.shape, layout.strides, layout.offsets, layout.sizes
    shape, strides, offsets, sizes = (tuple(map(Index.of, part)) for part in parts)
    return Window(x._view, shape, strides, offsets, sizes, layout.boundary)


def known_sizes(layout: TensorLayout) -> Sequence[int | None]:
    return [integer(Index.of(size).value) for size in layout.sizes]


def matrix_shape(layout: TensorLayout, order: Sequence[int]) -> tuple[int, int]:
    """The shape of a window whose last axis is its columns, for a caller that gave none."""
    sizes = [size for axis in order if (size := known_sizes(layout)[axis]) is not None]
    if len(sizes) < len(order):
        raise CompileError(
            "the window's sizes are not known at compile time",
            "slice the layout with constant sizes",
        )
    return math.prod(sizes[:-1]), sizes[-1]
