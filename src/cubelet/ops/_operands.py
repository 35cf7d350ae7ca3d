"""Views of any library's tensors, which cost no copy, and new tensors in the same library."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cubelet.devices.tensor import DeviceTensor
from cubelet.errors import LaunchError
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape, merged, restrided
from cubelet.ops._results import empty_like, require_tensor, taped
from cubelet.runtime import observers
from cubelet.runtime.dlpack import packed
from cubelet.runtime.staging import host_view
from cubelet.runtime.tensors import TensorArgument, is_contiguous, is_cupy, is_torch


@dataclass(slots=True)
class Operand:
    """Elements of `base`, of which the first is `offset` elements from its own first."""

    base: Dynamic
    whole: TensorArgument
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def dtype(self) -> DType:
        return self.whole.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return is_contiguous(self.shape, self.strides)

    @property
    def argument(self) -> TensorArgument:
        """Its place in memory."""
        whole = self.whole
        address = whole.address + self.offset * whole.dtype.itemsize
        layout = self.shape, self.strides, address
        return TensorArgument(whole.owner, whole.dtype, *layout, whole.device, whole.read_only)

    @property
    def value(self) -> Dynamic:
        """What a launch takes. It is of the base's library, so launches use that one's stream.

        PyTorch has no negative strides, so a view that adds one can go only to `map_into`.
        """
        base, whole = self.base, self.whole
        if not self.offset and self.shape == whole.shape and self.strides == whole.strides:
            return base
        layout = self.shape, self.strides, self.offset if self.size else 0
        return taped(_view(base, *layout, whole), _view, base, *layout)

    def new(self, shape: Sequence[int], dtype: DType | None = None) -> Operand:
        """A contiguous tensor that lives where this one does. Its elements have not been set."""
        return operand(empty_like(self.base, tuple(shape), dtype or self.dtype), "a result")

    def numpy(self) -> Dynamic:
        """Its elements on the host, not always as a copy. This waits for the device."""
        observers.refuse_reading()
        value, device = self.value, self.whole.device
        if isinstance(value, DeviceTensor):
            return value.numpy()
        if device is None:
            return host_view(view := self.argument, view.address)
        return np.asarray(DeviceTensor._concrete._borrow(self.argument))

    def strided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Operand:
        """Any view. The caller answers for its staying inside this one."""
        return Operand(self.base, self.whole, tuple(shape), tuple(strides), self.offset + offset)

    def permute(self, axes: Sequence[int]) -> Operand:
        """It may also leave out axes, at their first index."""
        return self.strided([self.shape[k] for k in axes], [self.strides[k] for k in axes])

    def move(self, source: int, target: int) -> Operand:
        """With one axis in another position."""
        axes = list(range(self.ndim))
        axes.insert(target % self.ndim, axes.pop(source))
        return self.permute(axes)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> Operand:
        shape, strides = list(self.shape), list(self.strides)
        assert not length or 0 <= start + (length - 1) * step < shape[axis] > start >= 0
        shape[axis], strides[axis] = length, strides[axis] * step
        return self.strided(shape, strides, start * self.strides[axis] if length else 0)

    def select(self, axis: int, position: int) -> Operand:
        others = [k for k in range(self.ndim) if k != axis % self.ndim]
        return self.narrow(axis, position, 1).permute(others)

    def flip(self, axis: int) -> Operand:
        return self.narrow(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def expand(self, axis: int, size: int = 1) -> Operand:
        """With a new axis, along which the elements repeat."""
        shape, strides, at = list(self.shape), list(self.strides), axis % (self.ndim + 1)
        shape.insert(at, size)
        strides.insert(at, 0)
        return self.strided(shape, strides)

    def broadcast(self, shape: Shape, name: str = "a tensor") -> Operand:
        if shape == self.shape:
            return self
        added = len(shape) - self.ndim
        if added < 0 or any(
            a not in (1, b) for a, b in zip(self.shape, shape[added:], strict=True)
        ):
            raise LaunchError(f"{name} of shape {self.shape} does not broadcast to {shape}")
        kept = (stride * (size != 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return self.strided(shape, (*[0] * added, *kept))

    def flattest(self) -> Operand:
        """The same elements in the same order, with the fewest axes: each costs a division."""
        sizes, (strides,) = merged(self.shape, [self.strides])
        return self.strided(sizes or (1,), strides or (1,))

    def view(self, shape: Sequence[int]) -> Operand | None:
        """The same elements in row-major order with another shape, if strides can say that."""
        assert math.prod(shape) == self.size
        if self.is_contiguous:
            return self.strided(shape, packed(tuple(shape)))
        strides = restrided(self.shape, self.strides, shape)
        return None if strides is None else self.strided(shape, strides)


def _view(
    base: Dynamic, shape: Shape, strides: Shape, offset: int, whole: TensorArgument | None = None
) -> Dynamic:
    if is_torch(base):
        plain = base.detach() if base.requires_grad else base
        return plain.as_strided(shape, strides, base.storage_offset() + offset)
    if isinstance(base, DeviceTensor):
        return base._view(shape, strides, offset)
    if is_cupy(base):
        steps = tuple(stride * base.itemsize for stride in strides)
        return type(base)(shape, base.dtype, base.data + offset * base.itemsize, steps)
    view = Operand(base, whole or require_tensor(base, "x"), shape, strides, offset).argument
    if view.device is not None:
        return DeviceTensor._concrete._borrow(view)
    array = host_view(view, view.address)
    array.flags.writeable = view.read_only is None
    return array


def operand(value: Dynamic, name: str) -> Operand:
    """The argument called `name`, which must be a tensor. A NumPy scalar is one with no axes."""
    value = np.asarray(value) if isinstance(value, np.generic) else value
    whole = require_tensor(value, name)
    return Operand(value, whole, whole.shape, whole.strides)
