"""The array type, and the ways to read one back or to lend it to another library."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from cubelet import pickles
from cubelet.devices.device import Allocation, Device
from cubelet.devices.tensor import Borrowed, DeviceTensor
from cubelet.errors import DeviceError, LaunchError
from cubelet.ir.nodes import Lanes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.ops._results import copy as copy_into
from cubelet.ops._results import require_tensor
from cubelet.runtime import dlpack, observers
from cubelet.runtime.staging import host_view
from cubelet.runtime.tensors import TensorArgument, is_contiguous
from cubelet.runtime.tracebacks import entry_point

_DLPACK_HOST = (1, 0)
_CACHE_LINE = 64
# NumPy's limit, which every array meets when it is read back.
_MOST_AXES = 64


@dataclass(frozen=True)
class HostAllocation:
    """Host memory, as the NumPy array that the `Array` is."""

    array: Lanes
    address: int
    writable: bool


class Array(DeviceTensor):
    """A tensor on a device. Make one with `cb.asarray`, `cb.empty` or `cb.zeros`."""

    __module__ = "cubelet"
    __slots__ = ()

    def __init__(self) -> None:
        raise TypeError("make an Array with cb.asarray, cb.empty or cb.zeros")

    @classmethod
    def _over(
        cls,
        device: Device,
        dtype: DType,
        shape: tuple[int, ...],
        allocation: Allocation,
        strides: Sequence[int] | None = None,
        *,
        writable: bool = True,
    ) -> Self:
        """Element 0 is at the allocation's address."""
        if isinstance(allocation, HostAllocation):
            strides = [stride // dtype.itemsize for stride in allocation.array.strides]
            writable = allocation.writable
        array = object.__new__(cls)
        assign = functools.partial(object.__setattr__, array)
        assign("device", device)
        assign("dtype", dtype)
        assign("shape", shape)
        assign("strides", dlpack.packed(shape) if strides is None else tuple(strides))
        assign("_allocation", allocation)
        assign("_address", allocation.address)
        assign("_writable", writable)
        return array

    def __setattr__(self, name: str, value: object) -> None:
        # Bounds checks trust the shape, the strides and the type.
        raise AttributeError(f"'{name}' of an Array cannot be assigned")

    def __reduce__(self) -> pickles.Reduced:
        # By value, as a NumPy array of bytes, which protocol 5 can send out of band.
        data = self.numpy().reshape(-1).view(np.uint8)
        return pickles.reduced("array", data, self.dtype, self.shape, self.device)

    @classmethod
    def _new(
        cls, device: Device, dtype: DType, shape: tuple[int, ...], *, zeroed: bool = False
    ) -> Self:
        if len(shape) > _MOST_AXES:
            raise LaunchError(f"an array has at most {_MOST_AXES} axes, not {len(shape)}")
        if math.prod(size or 1 for size in shape) * dtype.itemsize >= 1 << 62:
            raise DeviceError(f"{device} is out of memory for an array of shape {shape}")
        nbytes, memory = math.prod(shape) * dtype.itemsize, device._memory
        if memory is not None:
            allocation = memory.allocate(nbytes)
            if zeroed:
                memory.zero(allocation)
            return cls._over(device, dtype, shape, allocation)
        try:
            raw = (np.zeros if zeroed else np.empty)(nbytes + _CACHE_LINE, np.uint8)
        except (MemoryError, ValueError):
            raise DeviceError(f"{device} is out of memory for an array of {nbytes} bytes") from None
        address = raw.ctypes.data
        start = -address % _CACHE_LINE
        view = raw[start : start + nbytes].view(dtype.dtype).reshape(shape)
        return cls._over(device, dtype, shape, HostAllocation(view, address + start, True))

    @classmethod
    def _borrow(cls, tensor: TensorArgument) -> Self:
        assert tensor.device is not None
        layout = tensor.shape, Borrowed(tensor.owner, tensor.address), tensor.strides
        return cls._over(tensor.device, tensor.dtype, *layout, writable=tensor.read_only is None)

    def _view(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Self:
        address, held = self._address + offset * self.dtype.itemsize, self._allocation
        if isinstance(held, HostAllocation):
            part = TensorArgument(held.array, self.dtype, shape, strides, address, None, None)
            held = HostAllocation(host_view(part, address), address, held.writable)
        # A device orders the work on a buffer by its allocation, so the view keeps the same one.
        view = self._over(self.device, self.dtype, shape, held, strides, writable=self._writable)
        object.__setattr__(view, "_address", address)
        return view

    def _copy(self) -> Self:
        """By a launch, so it stays on the device and a graph repeats it."""
        result: Self = copy_into(self, self._new(self.device, self.dtype, self.shape))
        return result

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no len()")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"cb.Array(shape={self.shape}, dtype={self.dtype!r}, device={self.device.name!r})"

    @entry_point
    def numpy(self) -> Lanes:
        """A copy in host memory, once every launch before this call has finished."""
        observers.refuse_reading()
        if isinstance(self._allocation, HostAllocation):
            return self._allocation.array.copy()
        memory, tensor = self.device._memory, require_tensor(self, "x")
        assert memory is not None
        start, end = tensor.bounds()
        offset = start - self._allocation.address
        if is_contiguous(self.shape, self.strides):
            result = np.empty(self.shape, self.dtype.dtype)
            memory.download(self._allocation, offset, result.ctypes.data, result.nbytes)
            return result
        landing = np.empty(end - start, np.uint8)
        memory.download(self._allocation, offset, landing.ctypes.data, end - start)
        return host_view(tensor, landing.ctypes.data + self._address - start).copy()

    @entry_point
    def __array__(self, dtype: Dynamic = None, copy: bool | None = None) -> Lanes:
        observers.refuse_reading()
        if isinstance(self._allocation, HostAllocation):
            return np.array(self._allocation.array.view(), dtype, copy=copy)
        if copy is False:
            raise ValueError(f"an array on {self.device} cannot be read without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device._dlpack_type, int(self.device.name.partition(":")[2] or 0)

    @entry_point
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        here, bits = self.__dlpack_device__(), f"u{self.dtype.itemsize}"
        there = here if dl_device is None else (int(dl_device[0]), dl_device[1])
        if there != here and (there != _DLPACK_HOST or copy is False):
            raise BufferError(f"an array on {self.device} cannot be shared with device {there}")
        if there == _DLPACK_HOST:
            if stream is not None:
                raise BufferError("an array on the host has no stream")
            held, copy = self._allocation, copy or there != here
            view = held.array if isinstance(held, HostAllocation) and not copy else np.asarray(self)
        else:
            source = self._copy() if copy else self
            self.device._lend(source._allocation, stream)
            # NumPy never follows this address, but makes a capsule that keeps the array.
            view, copy = host_view(require_tensor(source, "x"), source._address), False
            view.flags.writeable = source._writable
        capsule = view.view(bits).__dlpack__(max_version=max_version, copy=copy)
        return dlpack.relabel(capsule, self.dtype, there)
