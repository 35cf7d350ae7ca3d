"""All that is known of an array but its values. Equal forms are mostly one object."""

from __future__ import annotations

import functools
import math

from cubelet.array._fusion.nodes import Layout
from cubelet.devices.device import Device
from cubelet.errors import DeviceError, LaunchError
from cubelet.lang.dtypes import DType
from cubelet.ops._axes import Shape, by_stride
from cubelet.runtime.dlpack import packed
from cubelet.runtime.tensors import is_contiguous

# NumPy's limit, which every array meets when it is read back.
MOST_AXES = 64


class Form:
    """Elements of a buffer of `room` elements, the first at `offset`.

    If they are each of the buffer's once, `order` has the axes from the outermost in memory.
    """

    __slots__ = (
        "device",
        "dtype",
        "layout",
        "offset",
        "order",
        "room",
        "shape",
        "size",
        "strides",
        "writable",
    )

    def __init__(
        self, device: Device, dtype: DType, layout: Layout, room: int, writable: bool
    ) -> None:
        shape, strides, offset = self.layout = layout
        if len(shape) > MOST_AXES:
            raise LaunchError(f"an array has at most {MOST_AXES} axes, not {len(shape)}")
        if math.prod(size or 1 for size in shape) * dtype.itemsize >= 1 << 62:
            raise DeviceError(f"{device} is out of memory for an array of shape {shape}")
        self.device, self.dtype, self.room, self.writable = device, dtype, room, writable
        self.shape, self.strides, self.offset, self.size = shape, strides, offset, math.prod(shape)
        self.order = dense_order(shape, strides) if self.size == room and not offset else None

    def viewed(
        self, shape: Shape, strides: Shape, offset: int = 0, *, writable: bool = True
    ) -> Form:
        """`offset` is from this one's first element."""
        layout = Layout(shape, strides, self.offset + offset if 0 not in shape else 0)
        return form(self.device, self.dtype, layout, self.room, self.writable and writable)


form = functools.lru_cache(maxsize=1 << 13)(Form)


def dense_order(shape: Shape, strides: Shape) -> Shape | None:
    """The axes from the outermost, if the elements leave no gaps and none repeats."""
    axes = tuple(range(len(shape)))
    if is_contiguous(shape, strides):
        return axes
    order = tuple(by_stride(axes, strides))
    return order if is_contiguous(picked(shape, order), picked(strides, order)) else None


def picked(values: Shape, axes: Shape) -> Shape:
    return tuple(values[axis] for axis in axes)


@functools.lru_cache(maxsize=1 << 12)
def fresh(device: Device, dtype: DType, shape: Shape, order: Shape | None = None) -> Form:
    """That of a new array, whose axes lie in this order in memory."""
    strides = packed(shape if order is None else picked(shape, order))
    if order is not None:
        strides = tuple(strides[order.index(axis)] for axis in range(len(shape)))
    return form(device, dtype, Layout(shape, strides, 0), math.prod(shape), True)
