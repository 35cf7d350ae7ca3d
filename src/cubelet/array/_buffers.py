"""The memory behind arrays, and who else can see it. Nothing here is lazy."""

from __future__ import annotations

import ctypes
import math
import sys
from typing import Self

import numpy as np

from cubelet import host
from cubelet.array._fusion.nodes import Input
from cubelet.devices import spare
from cubelet.devices.device import Allocation, Device
from cubelet.devices.tensor import Borrowed, DeviceTensor
from cubelet.errors import DeviceError
from cubelet.ir.nodes import Lanes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.runtime import dlpack, observers
from cubelet.runtime.staging import host_view
from cubelet.runtime.tensors import TensorArgument, is_contiguous

_CACHE_LINE = 64
_WORDS = host.array_words()
# Stands for the holders of memory that cannot be counted.
_ANYONE = object()


def _holders(watched: Borrowed) -> int:
    return sys.getrefcount(watched.owner)


_NOBODY_ELSE = _holders(Borrowed(object(), 0))


class Buffer(DeviceTensor):
    """A plain tensor. An array's own has one axis, and starts at its lowest address.

    `watched` has the object that every other library with a view of the memory must hold. `node` is
    what stands for it on a tape, once it has been on one.
    """

    __slots__ = (
        "_address",
        "_allocation",
        "_writable",
        "device",
        "dtype",
        "node",
        "pinned",
        "shape",
        "strides",
        "watched",
    )

    device: Device
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    _address: int
    _allocation: Allocation
    _writable: bool

    def __init__(
        self,
        device: Device,
        dtype: DType,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        allocation: Allocation,
        address: int,
        writable: bool = True,
    ) -> None:
        self.device, self.dtype, self.shape, self.strides = device, dtype, shape, strides
        self._allocation, self._address, self._writable = allocation, address, writable
        self.pinned = False
        self.node: Input | None = None
        self.watched: Borrowed | None = None

    @classmethod
    def _new(cls, device: Device, dtype: DType, shape: tuple[int, ...]) -> Self:
        allocation = allocate(device, math.prod(shape) * dtype.itemsize)
        return cls(device, dtype, shape, dlpack.packed(shape), allocation, allocation.address)

    @classmethod
    def _borrow(cls, tensor: Dynamic, allocation: Allocation | None = None) -> Self:
        """All the memory from the tensor's lowest element to its highest."""
        start, end = tensor.bounds()
        owner = tensor.owner
        while isinstance(owner, np.ndarray) and isinstance(owner.base, np.ndarray):
            owner = owner.base
        held, size = Borrowed(owner, start), (end - start) // tensor.dtype.itemsize
        place = allocation or held, start, tensor.read_only is None
        buffer = cls(tensor.device, tensor.dtype, (size,), (1,), *place)
        counted = allocation is None and isinstance(owner, np.ndarray) and owner.flags.owndata
        buffer.watched = held if counted else Borrowed(_ANYONE, start)
        return buffer

    def _view(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Self:
        # A device orders the work on a buffer by its allocation, so the view keeps the same one.
        place = self._allocation, self._address + offset * self.dtype.itemsize, self._writable
        return type(self)(self.device, self.dtype, shape, strides, *place)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_shared(self) -> bool:
        """Whether another library can read or write it now, unseen."""
        return self.watched is not None and _holders(self.watched) > _NOBODY_ELSE

    @property
    def is_private(self) -> bool:
        """Whether its array is all that relies on its address."""
        return self._writable and not (self.pinned or self.is_shared)

    def loan(self) -> object:
        """What another library's view must hold. It counts as shared until all are dropped."""
        self.watched = self.watched or Borrowed(object(), self._address)
        return self._allocation, self.watched.owner

    def contents(self) -> bytes:
        """Only of host memory."""
        return ctypes.string_at(self._address, self.nbytes)

    def numpy(self) -> Lanes:
        observers.refuse_reading()
        layout = self.shape, self.strides, self._address
        tensor = TensorArgument(self, self.dtype, *layout, self.device, None)
        if (memory := self.device._memory) is None:
            return host_view(tensor, self._address).copy()
        start, end = tensor.bounds()
        offset = start - self._allocation.address
        if is_contiguous(self.shape, self.strides):
            result = np.empty(self.shape, self.dtype.dtype)
            memory.download(self._allocation, offset, result.ctypes.data, result.nbytes)
            return result
        landing = np.empty(end - start, np.uint8)
        memory.download(self._allocation, offset, landing.ctypes.data, end - start)
        return host_view(tensor, landing.ctypes.data + self._address - start).copy()


def allocate(device: Device, nbytes: int, *, zeroed: bool = False) -> Allocation:
    if (memory := device._memory) is not None:
        allocation = memory.allocate(nbytes)
        if zeroed:
            memory.zero(allocation)
        return allocation
    try:
        if nbytes >= spare.LEAST_BYTES and not zeroed:
            raw: Dynamic = spare.Block(nbytes + _CACHE_LINE)
            address = raw.address
        else:
            if nbytes >= spare.LEAST_BYTES:
                spare.release()
            raw = (np.zeros if zeroed else np.empty)(nbytes + _CACHE_LINE, np.uint8)
            address = raw.ctypes.data if _WORDS is None else _WORDS[id(raw) >> 3]
    except (MemoryError, ValueError):
        raise DeviceError(f"{device} is out of memory for an array of {nbytes} bytes") from None
    return Borrowed(raw, address + -address % _CACHE_LINE)


def vector(device: Device, dtype: DType, size: int, *, zeroed: bool = False) -> Buffer:
    allocation = allocate(device, size * dtype.itemsize, zeroed=zeroed)
    return Buffer(device, dtype, (size,), (1,), allocation, allocation.address)


def holding(data: bytes, device: Device, dtype: DType) -> Buffer:
    """Only in host memory."""
    buffer = vector(device, dtype, len(data) // dtype.itemsize)
    ctypes.memmove(buffer._address, data, len(data))
    return buffer
