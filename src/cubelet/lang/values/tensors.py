"""Tensors as a kernel sees them: strided views of global, shared, local or constant memory.

A view carries `valid`, which is false once an index that led to it was out of bounds. Every
access through the view is predicated on it, so a fault never reaches memory.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn, Protocol

from cubelet.errors import CompileError
from cubelet.ir import ops, types
from cubelet.ir.attributes import Coordinate, Position
from cubelet.ir.nodes import TRUE, Storage, Value, const, integer
from cubelet.ir.types import Space
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType, lowered
from cubelet.lang.trace import Dynamic, current, emit
from cubelet.lang.values.arithmetic import LIBRARY, both, choose, constant_integer
from cubelet.lang.values.casts import as_scalar, change_type, convert, stored
from cubelet.lang.values.positions import position
from cubelet.lang.values.runtime import (
    VECTOR_LENGTHS,
    Runtime,
    Scalar,
    Vector,
    describe,
    is_number,
    resolved,
)


class FromEnd(int):
    """A negative index written as a literal."""


class Layout(Protocol):
    """Facts about an argument that a kernel is specialised on only if it asks for them."""

    def contiguous(self) -> bool: ...

    def vector_size(self) -> int: ...

    def suits_engines(self) -> bool:
        """Whether rows are apart and start on 16 bytes, and sizes and strides are in 1..2**31."""

    def follows_launch(self) -> int:
        """0, or if an `over` launch meets its elements in order, a divisor of a row's length."""


@dataclass(frozen=True, eq=False)
class View:
    name: str
    dtype: DType
    memory: Value
    offset: Value
    shape: tuple[Value, ...]
    strides: tuple[Value, ...]
    valid: Value = TRUE
    # For a view of vectors: their length, and the stride between their elements.
    vector: tuple[int, Value] | None = None
    layout: Layout | None = None
    # The layout of the argument that this is all of, with its axes in any order.
    whole: Layout | None = None


def _index(number: int) -> Value:
    return const(current().grid.index, number)


def _scaled(offset: Value, steps: Value, stride: Value) -> Value:
    return emit(ops.ADD, offset, emit(ops.MUL, steps, stride))


def _product(values: Sequence[Value]) -> Value:
    return functools.reduce(lambda a, b: emit(ops.MUL, a, b), values, _index(1))


def _integer_value(number: Dynamic, what: str) -> Value:
    """An integer at its own width, or 32 bits if that is less."""
    number = resolved(number)
    if type(number) is not bool and isinstance(number, int):
        type_ = current().grid.index
        type_ = type_ if type_.lowest <= number <= type_.highest else types.I64
        return const(type_, min(max(number, type_.lowest), type_.highest))
    scalar = as_scalar(number) if is_number(number) else None
    if scalar is None or not scalar.dtype.is_integer:
        hint = "convert it with int(x)" if scalar is not None else None
        raise CompileError(f"{what} must be an integer, but this is {describe(number)}", hint)
    return convert(scalar, dtypes.widened(scalar.dtype))


def check_indices(
    name: str, indices: dict[int, Dynamic], shape: Sequence[Value]
) -> tuple[dict[int, Value], Value]:
    """Indices by axis as `cb.index`, and whether all are in bounds. If not, it is a fault."""
    trace = current()
    shown, positions = [], {}
    inside: Value = TRUE
    for axis, number in indices.items():
        value, size = _integer_value(number, "an index"), shape[axis]
        shown.append(value)
        if isinstance(number, FromEnd):
            value = emit(ops.ADD, change_type(size, value.type), value)
        positions[axis] = change_type(value, size.type)
        if trace.checked:
            # Compared at the wider of the two widths, so that narrowing cannot hide a fault.
            wide = value.type if value.type.bits > size.type.bits else size.type
            test = emit(ops.IN_BOUNDS, change_type(value, wide), change_type(size, wide))
            inside = both(inside, test)
    axes = list(indices)

    def describe_fault(numbers: Sequence[int]) -> str:
        found = dict(zip(axes, numbers, strict=False))
        index = ", ".join(str(found.get(axis, ":")) for axis in range(max(axes) + 1))
        index = f"({index})" if max(axes) else index
        return f"index {index} is out of bounds for {name} of shape {tuple(numbers[len(axes) :])}"

    trace.fault(emit(ops.NOT, inside), describe_fault, [*shown, *shape])
    return positions, inside


def _slice_bound(bound: Dynamic, size: Value, low: int) -> Value:
    """A bound by Python's rules: from the end if negative, then clamped to low..size + low."""
    value = _integer_value(bound, "a slice's bound")
    if value.type is not size.type:
        limit = current().grid.limit
        value = emit(ops.MIN, value, const(value.type, min(limit, value.type.highest)))
        if value.type.is_signed:
            value = emit(ops.MAX, value, const(value.type, max(-limit - 1, value.type.lowest)))
        value = change_type(value, size.type)
    value = choose(emit(ops.LT, value, _index(0)), emit(ops.ADD, value, size), value)
    return emit(ops.MIN, emit(ops.MAX, value, _index(low)), emit(ops.ADD, size, _index(low)))


def _slice(part: slice, size: Value) -> tuple[Value, Value, int]:
    """A slice's first position, length and step."""
    step = 1 if part.step is None else constant_integer(part.step, "a slice's step")
    if not 0 < abs(step) < 1 << 30:
        raise CompileError(f"a slice's step cannot be {step}")
    if part.start is None and part.stop is None and step == 1:
        return _index(0), size, 1
    low = 0 if step > 0 else -1
    ends = (_index(low), emit(ops.ADD, size, _index(low)))[:: 1 if step > 0 else -1]
    start, stop = (
        end if bound is None else _slice_bound(bound, size, low)
        for bound, end in zip((part.start, part.stop), ends, strict=True)
    )
    span = emit(ops.SUB, stop, start) if step > 0 else emit(ops.SUB, start, stop)
    span = emit(ops.ADD, emit(ops.MAX, span, _index(0)), _index(abs(step) - 1))
    return start, emit(ops.QUOTIENT, span, _index(abs(step))), step


def _in_launch_order(view: View, positions: dict[int, Value]) -> bool:
    """Whether this is `x[cb.coords()]` on a packed tensor, which then needs no coordinates."""
    axes = [value.op and value.op.attribute for value in positions.values()]
    if len(axes) < 2 or axes != list(map(Coordinate, range(len(current().grid.extents)))):
        return False
    divisor = view.layout is not None and view.offset is _index(0) and view.layout.follows_launch()
    row = current().grid.extents[-1]
    row.multiple = max(row.multiple, divisor)
    return bool(divisor)


def narrow(view: View, key: Dynamic) -> tuple[View, bool]:
    """The view that `key` selects, and whether that is one element."""
    parts = list(key) if isinstance(key, tuple) else [key]
    rank = len(view.shape)
    dots = [k for k, part in enumerate(parts) if part is Ellipsis]
    used = sum(part is not None and part is not Ellipsis for part in parts)
    if used > rank or len(dots) > 1:
        raise CompileError(
            f"{view.name} has {rank} {'axis' if rank == 1 else 'axes'}, but got {used} indices",
            None if rank else "its one element has the index ()",
        )
    where = dots[0] if dots else len(parts)
    parts[where : where + 1] = [slice(None)] * (rank - used)
    real = [part for part in parts if part is not None]
    indices = {axis: part for axis, part in enumerate(real) if not isinstance(part, slice)}
    positions, inside = check_indices(view.name, indices, view.shape) if indices else ({}, TRUE)
    offset, shape, strides, axis = view.offset, [], [], 0
    for part in parts:
        if part is None:
            shape.append(_index(1))
            strides.append(_index(0))
            continue
        stride = view.strides[axis]
        if isinstance(part, slice):
            first, length, step = _slice(part, view.shape[axis])
            shape.append(length)
            strides.append(stride if step == 1 else emit(ops.MUL, stride, _index(step)))
        else:
            first = positions[axis]
        offset = _scaled(offset, first, stride)
        axis += 1
    if not shape and _in_launch_order(view, positions):
        offset = position(Position.ABSOLUTE)
    whole_rows = tuple(shape) == view.shape[rank - len(shape) :]
    result = dataclasses.replace(
        view,
        offset=offset,
        shape=tuple(shape),
        strides=tuple(strides),
        valid=both(view.valid, inside),
        layout=view.layout if whole_rows else None,
        whole=None,
    )
    return result, not shape and (used > 0 or not dots)


def _offsets(view: View) -> list[Value]:
    if view.vector is None:
        return [view.offset]
    length, stride = view.vector
    return [_scaled(view.offset, stride, _index(k)) for k in range(length)]


def load(view: View) -> Scalar | Vector:
    type, builder = lowered(view.dtype), current().builder
    items = [
        Scalar(builder.emit(ops.LOAD, [view.memory, offset, view.valid], [type], 1)[0], view.dtype)
        for offset in _offsets(view)
    ]
    return items[0] if view.vector is None else Vector(items)


def require_writable(view: View) -> None:
    if view.memory.memory.space is Space.CONSTANT:
        raise CompileError(
            "a kernel cannot change an array from outside it", "pass the array as an argument"
        )


def spread(view: View, value: Dynamic) -> list[tuple[Value, Value]]:
    """The offsets of an element, each with its part of `value` in the tensor's type."""
    offsets = _offsets(view)
    if isinstance(value, Vector) and (view.vector is None or len(value) != len(offsets)):
        raise CompileError(
            f"{describe(value)} does not fit an element of {view.name}",
            f"store it through a view made by .vectors({len(value)})",
        )
    items = list(value) if isinstance(value, Vector) else [value] * len(offsets)
    return [(at, stored(item, view.dtype)) for at, item in zip(offsets, items, strict=True)]


def store(view: View, value: Dynamic) -> None:
    require_writable(view)
    for offset, item in spread(view, value):
        current().builder.emit(ops.STORE, [view.memory, offset, view.valid, item], (), 1)


def element(view: View, key: Dynamic) -> View:
    selected, single = narrow(view, key)
    if not single:
        raise CompileError(
            f"this selects a view of {view.name}, not one element",
            f"give an integer index for each of its {len(view.shape)} axes",
        )
    return selected


class TensorValue(Runtime):
    """A tensor inside a kernel."""

    __slots__ = ("_view",)
    described, comparing = "a tensor", "index it to get an element"

    def __init__(self, view: View) -> None:
        self._view = view

    def _shown(self, value: Value) -> Dynamic:
        # An argument's strides are constant in some specialisations only; that must not show.
        known = integer(value) if isinstance(self._view.memory, Storage) else None
        return Scalar(value, dtypes.index) if known is None else known

    @property
    def dtype(self) -> DType:
        return self._view.dtype

    @property
    def ndim(self) -> int:
        return len(self._view.shape)

    @property
    def shape(self) -> tuple[Dynamic, ...]:
        return tuple(map(self._shown, self._view.shape))

    @property
    def strides(self) -> tuple[Dynamic, ...]:
        return tuple(map(self._shown, self._view.strides))

    @property
    def size(self) -> Dynamic:
        return self._shown(_product(self._view.shape))

    @property
    def flat(self) -> Flat:
        return Flat(self._view)

    @property
    def T(self) -> TensorValue:
        view = self._view
        return TensorValue(
            dataclasses.replace(
                view, shape=view.shape[::-1], strides=view.strides[::-1], layout=None
            )
        )

    @property
    def mT(self) -> TensorValue:
        """With its last two axes swapped."""
        view = self._view
        if self.ndim < 2:
            raise CompileError(f"a tensor of rank {self.ndim} has no .mT")
        shape, strides = ((*axes[:-2], axes[-1], axes[-2]) for axes in (view.shape, view.strides))
        return TensorValue(dataclasses.replace(view, shape=shape, strides=strides, layout=None))

    @property
    def vector_size(self) -> int:
        layout = self._view.layout
        return 1 if layout is None or not self.ndim else layout.vector_size()

    def vectors(self, n: Dynamic) -> TensorValue:
        view, length = self._view, constant_integer(n, "a vector's length")
        if length not in VECTOR_LENGTHS:
            raise CompileError(f"a vector holds 2, 3, 4, 8 or 16 elements, not {length}")
        if view.vector is not None or not view.shape:
            raise CompileError(f"{view.name} has no axis of scalars to view as vectors")
        size, stride = view.shape[-1], view.strides[-1]
        if current().checked:
            current().fault(
                emit(ops.NE, emit(ops.REMAINDER, size, _index(length)), _index(0)),
                lambda n: (
                    f"vectors of {length} do not divide the last axis of {view.name}, "
                    f"of size {n[0]}"
                ),
                [size],
            )
        shape = (*view.shape[:-1], emit(ops.QUOTIENT, size, _index(length)))
        strides = (*view.strides[:-1], emit(ops.MUL, stride, _index(length)))
        return TensorValue(
            dataclasses.replace(
                view, shape=shape, strides=strides, vector=(length, stride), layout=None, whole=None
            )
        )

    def layout(self, boundary: Dynamic = 0) -> Dynamic:
        """A `cb.TensorLayout` with this tensor's own shape and strides."""
        return LIBRARY["layout"](self, boundary)

    def _length(self) -> Dynamic:
        if not self.ndim:
            raise CompileError(
                f"{self._view.name} has no axes, so it has no len()", "read it with [()]"
            )
        return self.shape[0]

    def __getitem__(self, key: Dynamic) -> Dynamic:
        view, single = narrow(self._view, key)
        return load(view) if single else TensorValue(view)

    def __setitem__(self, key: Dynamic, value: Dynamic) -> None:
        store(element(self._view, key), value)

    def __iter__(self) -> NoReturn:
        raise CompileError(
            "a tensor cannot be unpacked or unrolled",
            "loop over its indices: for i in range(len(x))",
        )


class Flat(Runtime):
    """`x.flat`: a tensor's elements in row-major order."""

    __slots__ = ("_view",)
    described, comparing = "a flat view", TensorValue.comparing

    def __init__(self, view: View) -> None:
        self._view = view

    def _length(self) -> Dynamic:
        return TensorValue(self._view).size

    def _element(self, key: Dynamic) -> View:
        view = self._view
        positions, inside = check_indices(f"{view.name}.flat", {0: key}, [_product(view.shape)])
        rest, offset = positions[0], view.offset
        if len(view.shape) > 1 and view.layout is not None and view.layout.contiguous():
            offset = emit(ops.ADD, offset, rest)
        elif view.shape:
            for size, stride in zip(view.shape[:0:-1], view.strides[:0:-1], strict=True):
                offset = _scaled(offset, emit(ops.REMAINDER, rest, size), stride)
                rest = emit(ops.QUOTIENT, rest, size)
            offset = _scaled(offset, rest, view.strides[0])
        valid = both(view.valid, inside)
        return dataclasses.replace(view, offset=offset, shape=(), strides=(), valid=valid)

    def __getitem__(self, key: Dynamic) -> Dynamic:
        return load(self._element(key))

    def __setitem__(self, key: Dynamic, value: Dynamic) -> None:
        store(self._element(key), value)

    __iter__ = TensorValue.__iter__
