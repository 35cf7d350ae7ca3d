"""Reads any kind of tensor as an address, a shape and strides, without copying it."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cubelet.devices import registry
from cubelet.devices.device import Device
from cubelet.devices.tensor import DeviceTensor
from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.runtime import dlpack

# DLPack's number for the stream that CUDA tensors are exported to.
_DEFAULT_STREAM = 1
_SHARED_READ_ONLY = (
    "it is read-only, as it is broadcast, or shares a tensor that is read-only or requires "
    "a gradient; "
    "make it with cb.asarray(x, copy=True)"
)
_NEEDS_GRADIENT = (
    "it requires a gradient, and none would be recorded; "
    "pass its .detach(), or make an operator with cubelet.torch.custom_op"
)


@dataclass(slots=True)
class TensorArgument:
    """Strides count elements. `device` is None for a host array, and `owner` keeps the memory."""

    owner: object
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int
    device: Device | None
    read_only: str | None

    def moved(self, owner: object, address: int) -> TensorArgument:
        layout = self.dtype, self.shape, self.strides
        return TensorArgument(owner, *layout, address, self.device, self.read_only)

    def bounds(self) -> tuple[int, int]:
        """The address of its first byte, and of the one after its last."""
        if 0 in self.shape:
            return self.address, self.address
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        size = self.dtype.itemsize
        below, above = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
        return self.address + below * size, self.address + (above + 1) * size

    def magnitude(self) -> int:
        """The largest number that addressing it involves."""
        start, end = self.bounds()
        sizes = math.prod(size or 1 for size in self.shape)
        return max((end - start) // self.dtype.itemsize, sizes, *map(abs, self.strides))


def is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    expected = 1
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if size != 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True


def as_tensor(value: Dynamic, name: str) -> TensorArgument | None:
    """The tensor that `value` is, or None if it is something else. `name` is for messages."""
    if isinstance(value, np.ndarray):
        return _from_numpy(value, name)
    if isinstance(value, DeviceTensor):
        read_only = None if value._writable else _SHARED_READ_ONLY
        return TensorArgument(
            value, value.dtype, value.shape, value.strides, value._address, value.device, read_only
        )
    if isinstance(value, np.generic | type):
        return None
    if is_torch(value):
        return _from_torch(value, name)
    if is_cupy(value):
        return _from_cupy(value, name)
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(value, name)
    try:
        buffer = memoryview(value)
    except TypeError:
        return None
    except (BufferError, ValueError) as error:
        raise LaunchError(f"{name} could not be read as a buffer: {error}") from None
    try:
        array = np.asarray(buffer)
    except (NotImplementedError, RuntimeError, ValueError):
        raise _unsupported(name, repr(buffer.format)) from None
    return _from_numpy(array, name)


def address_of(tensor: Dynamic) -> int:
    """That of a new tensor's first element. Under PyTorch's transforms it may have none."""
    if isinstance(tensor, DeviceTensor):
        return tensor._address
    if is_torch(tensor):
        try:
            address: int = tensor.data_ptr()
        except RuntimeError:
            address = 0
        if address:
            return address
    found = as_tensor(tensor, "a result")
    assert found is not None
    return found.address


def _unsupported(name: str, dtype: object) -> LaunchError:
    return LaunchError(
        f"{name} has the dtype {dtype}, which kernels cannot use",
        "convert it to bool, an integer type or a real float type",
    )


def _from_numpy(array: Dynamic, name: str) -> TensorArgument:
    if hasattr(array, "mask") and hasattr(array, "filled"):
        raise LaunchError(
            f"{name} is a masked array, whose mask would be ignored", "pass its .filled(...)"
        )
    if not array.dtype.isnative:
        raise LaunchError(
            f"{name} is not in this machine's byte order",
            "pass x.astype(x.dtype.newbyteorder('='))",
        )
    # Unlike `flags.writeable`, this counts the results of `np.broadcast_arrays` as read-only.
    address, protected = array.__array_interface__["data"]
    return _from_bytes(array, name, address, None, "it is read-only" if protected else None)


def _from_cupy(array: Dynamic, name: str) -> TensorArgument:
    return _from_bytes(array, name, array.data.ptr, _card(array.device.id), None)


def _from_bytes(
    array: Dynamic, name: str, address: int, device: Device | None, read_only: str | None
) -> TensorArgument:
    """An array like NumPy's, whose strides count bytes."""
    dtype, size = dtypes.find_dtype(array.dtype), array.itemsize
    if dtype is None:
        raise _unsupported(name, array.dtype)
    pairs = zip(array.shape, array.strides, strict=True)
    if array.size and (address % size or any(stride % size and n > 1 for n, stride in pairs)):
        raise _unaligned(name, size)
    strides = tuple(stride // size for stride in array.strides)
    return TensorArgument(array, dtype, array.shape, strides, address, device, read_only)


def _unaligned(name: str, size: int) -> LaunchError:
    return LaunchError(f"{name} is not aligned to its {size}-byte elements", "pass a copy of it")


def _card(number: int) -> Device:
    return registry.open_device(f"cuda:{number}")


def _elsewhere(name: str, where: object) -> LaunchError:
    return LaunchError(
        f"{name} is in the memory of {where}, which Cubelet has no device for",
        "copy it to the host, and from there with cb.asarray(x, device=...)",
    )


def _from_torch(tensor: Dynamic, name: str) -> TensorArgument:
    if not (tensor.is_cpu or tensor.is_cuda) or (tensor.is_cuda and _is_amd()):
        raise _elsewhere(name, f"'{tensor.device}'")
    dtype = dtypes.find_dtype(tensor.dtype)
    if dtype is None:
        raise _unsupported(name, tensor.dtype)
    try:
        strides, address = tensor.stride(), tensor.data_ptr()
    except RuntimeError:
        strides, address = (), 0
    if tensor.numel() and address % dtype.itemsize:
        raise _unaligned(name, dtype.itemsize)
    if tensor.is_neg() or (tensor.numel() and not address):
        raise LaunchError(
            f"{name} is not a plain strided tensor",
            "pass a dense copy of it; under torch.export or torch.vmap, launch from inside a "
            "cubelet.torch.custom_op",
        )
    read_only = _NEEDS_GRADIENT if tensor.requires_grad else None
    device = _card(tensor.get_device()) if tensor.is_cuda else None
    return TensorArgument(tensor, dtype, tuple(tensor.shape), strides, address, device, read_only)


def is_cupy(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def write_marker() -> Callable[[Sequence[object]], None]:
    """What tells autograd that PyTorch tensors are written, so that it refuses their saved values.

    `torch.autograd.graph.increment_version` does the same in three times as long.
    """
    marker: Callable[[Sequence[object]], None] = sys.modules["torch"]._C._increment_version
    return marker


def _is_amd() -> bool:
    """PyTorch's build for AMD's cards calls them CUDA too."""
    return sys.modules["torch"].version.hip is not None


def _from_dlpack(value: Dynamic, name: str) -> TensorArgument:
    try:
        where = getattr(value, "__dlpack_device__", lambda: (dlpack.HOST, 0))
        kind, number = map(int, where())
        on_card = kind in (dlpack.CUDA, dlpack.CUDA_MANAGED)
        if not on_card and kind not in (dlpack.HOST, dlpack.CUDA_HOST):
            raise _elsewhere(name, f"DLPack device type {kind}")
        device = _card(number) if on_card else None
        tensor = dlpack.Imported(value, _DEFAULT_STREAM if on_card else None)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise LaunchError(f"{name} could not be read through DLPack: {error}") from None
    if tensor.dtype is None:
        kind, bits, lanes = tensor.code
        code = f"with DLPack's code {kind}, {bits} bits and {lanes} lanes"
        raise _unsupported(name, f"complex{bits}" if kind == dlpack.COMPLEX else code)
    if tensor.nbytes and tensor.address % tensor.dtype.itemsize:
        raise _unaligned(name, tensor.dtype.itemsize)
    read_only = None if tensor.writable else "it is read-only"
    if type(value).__module__.partition(".")[0] in ("jax", "jaxlib"):
        read_only = "JAX's arrays are read-only; write to a cb.empty, and pass that to from_dlpack"
    layout = tensor.shape, tensor.strides, tensor.address
    return TensorArgument(tensor, tensor.dtype, *layout, device, read_only)
