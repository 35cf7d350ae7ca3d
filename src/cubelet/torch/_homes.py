"""Where a compiled model's tensors are while Cubelet works on them."""

from __future__ import annotations

import abc
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from cubelet.array._buffers import Buffer, vector
from cubelet.devices import registry
from cubelet.devices.device import Device
from cubelet.devices.tensor import Borrowed
from cubelet.host import prefer_huge_pages
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.ops._results import torch_type
from cubelet.torch._checksums import checksum


def room_of(tensor: torch.Tensor) -> int:
    """The elements from its first to its last, with those that lie between."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in pairs) if tensor.numel() else 0


def storage_of(tensor: torch.Tensor) -> int:
    """It is equal for tensors that share a storage."""
    identity: int = tensor.untyped_storage()._cdata
    return identity


def _empty(size: int, dtype: torch.dtype, place: str) -> torch.Tensor:
    tensor = torch.empty(size, dtype=dtype, device=place)
    if place == "cpu":
        prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


class Home(abc.ABC):
    """`host` works on the tensors that PyTorch has on the host. A card works on its own."""

    def __init__(self, host: Device) -> None:
        self.host = host

    def device(self, place: torch.device) -> Device | None:
        if place.type == "cuda" and torch.version.hip is None:
            number = torch.cuda.current_device() if place.index is None else place.index
            return registry.open_device(f"cuda:{number}")
        return self.host if place.type == "cpu" else None

    def watching(
        self, compiled: Callable[..., Dynamic], examples: Sequence[Dynamic]
    ) -> Callable[..., Dynamic]:
        return compiled

    def allocate(self, device: Device, dtype: DType, size: int) -> Dynamic:
        return _empty(size, torch_type(dtype), self._place(device))

    def could_have_made(self, x: Dynamic, device: Device) -> bool:
        """Whether what `allocate` gives for a device is of this one's kind."""
        return type(x) in (torch.Tensor, torch.nn.Parameter) and self.device(x.device) is device

    def _place(self, device: Device) -> str:
        return "cpu" if device is self.host else device.name if ":" in device.name else "cuda:0"

    @abc.abstractmethod
    def taken(self, tensor: torch.Tensor) -> tuple[Dynamic, int]:
        """What kernels read for a tensor, and its address."""

    @abc.abstractmethod
    def misalignment(self, tensor: torch.Tensor, unit: int) -> int:
        """The remainder of that address."""

    def given(self, value: Dynamic) -> torch.Tensor:
        """PyTorch's tensor for what `allocate` made."""
        tensor: torch.Tensor = value
        return tensor


class Shared(Home):
    """Kernels use PyTorch's own memory."""

    def taken(self, tensor: torch.Tensor) -> tuple[Dynamic, int]:
        address = tensor.data_ptr()
        if not (address % tensor.element_size() and tensor.is_cpu):
            return tensor, address
        # Weights that are mapped from a file may start at any byte. A launch refuses such a tensor,
        # since it could be for a GPU, but the host's processor reads it all the same.
        layout = dtypes.as_dtype(tensor.dtype), (room_of(tensor),), (1,)
        return Buffer(self.host, *layout, Borrowed(tensor, address), address, False), address

    def misalignment(self, tensor: torch.Tensor, unit: int) -> int:
        return tensor.data_ptr() % unit


@dataclass
class _Resident:
    """The copies of a weight's storage, by device and part, and what they are copies of."""

    copies: dict[tuple[Device, torch.dtype, int, int], Buffer] = field(default_factory=dict)
    checksum: bytes | None = None
    guarded: bool = False


_weights: weakref.WeakKeyDictionary[torch.UntypedStorage, _Resident] = weakref.WeakKeyDictionary()


class Remote(Home):
    """A device with its own memory. Weights stay there until they change on the host."""

    def watching(
        self, compiled: Callable[..., Dynamic], examples: Sequence[Dynamic]
    ) -> Callable[..., Dynamic]:
        positions = [
            k
            for k, x in enumerate(examples)
            if isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")
        ]

        def run(*arguments: Dynamic) -> Dynamic:
            for k in positions:
                if arguments[k].is_cpu and arguments[k].layout == torch.strided:
                    _weights.setdefault(arguments[k].untyped_storage(), _Resident())
            return compiled(*arguments)

        return run

    def allocate(self, device: Device, dtype: DType, size: int) -> Dynamic:
        return (vector if device is self.host else super().allocate)(device, dtype, size)

    def could_have_made(self, x: Dynamic, device: Device) -> bool:
        if device is self.host:
            return isinstance(x, Buffer) and x.device is device
        return super().could_have_made(x, device)

    def misalignment(self, tensor: torch.Tensor, unit: int) -> int:
        return 0 if tensor.is_cpu else tensor.data_ptr() % unit

    def taken(self, tensor: torch.Tensor) -> tuple[Dynamic, int]:
        if not tensor.is_cpu:
            return tensor, tensor.data_ptr()
        if (resident := _weights.get(tensor.untyped_storage())) is not None:
            _refresh(tensor, resident)
        key = self.host, tensor.dtype, int(tensor.storage_offset()), room_of(tensor)
        if resident is None or (buffer := resident.copies.get(key)) is None:
            buffer = vector(self.host, dtypes.as_dtype(tensor.dtype), key[-1])
            assert self.host._memory is not None
            address = constant_address(tensor)
            self.host._memory.upload(buffer._allocation, 0, address, buffer.nbytes)
            if resident is not None:
                resident.copies[key] = buffer
        return buffer, buffer._address

    def given(self, value: Dynamic) -> torch.Tensor:
        if not isinstance(value, Buffer):
            return super().given(value)
        tensor = torch.empty(value.shape, dtype=torch_type(value.dtype), device="cpu")
        assert self.host._memory is not None
        self.host._memory.download(value._allocation, 0, tensor.data_ptr(), value.nbytes)
        return tensor


def constant_address(tensor: torch.Tensor) -> int:
    """`data_ptr` would count as a write."""
    start: int = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return start + int(tensor.storage_offset()) * tensor.element_size()


def _refresh(weight: torch.Tensor, resident: _Resident) -> None:
    """Drop the copies of a weight that has changed.

    Its version would miss a write through `.data`. So its storage is marked as copy-on-write, which
    any write of PyTorch's undoes. Memory that others can write, such as NumPy's or a file's, is
    summed instead.
    """
    storage = weight.untyped_storage()
    if resident.guarded and torch._C._is_cow_tensor(weight):  # type: ignore[attr-defined]
        return
    found = checksum(storage.data_ptr(), storage.nbytes())
    if found != resident.checksum:
        resident.copies.clear()
    resident.checksum = found
    # Beside this tensor and this object, a holder may be a capsule that went to another library.
    alone = torch._C._storage_Use_Count(storage._cdata) <= 2
    resident.guarded = alone and storage.resizable() and not storage.is_shared()
    if resident.guarded:
        torch._lazy_clone(weight.detach())
