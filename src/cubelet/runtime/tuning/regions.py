"""Saves and restores the memory of a tensor of any kind, on any device."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from cubelet.devices.device import Device
from cubelet.devices.tensor import Borrowed, DeviceTensor, pin
from cubelet.ir.nodes import Lanes
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.structs import fields, rebuild
from cubelet.runtime.tensors import TensorArgument, as_tensor, is_contiguous, is_torch


def gradient_of(value: Dynamic) -> Dynamic:
    """Asking for that of a PyTorch tensor that cannot have one would warn."""
    return value.grad if is_torch(value) and (value.is_leaf or value.retains_grad) else None


@dataclass(frozen=True, eq=False)
class Region:
    """Where a tensor lies. Strides count bytes, and `device` is None for a host array."""

    owner: Dynamic
    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int
    device: Device | None
    writable: bool

    @property
    def space(self) -> Device | None:
        """The device whose own memory holds it."""
        return self.device if self.device and self.device._memory is not None else None

    @property
    def start(self) -> int:
        return self.address + self._reach(min)

    @property
    def end(self) -> int:
        return self.address + self._reach(max) + self.dtype.itemsize * (0 not in self.shape)

    def _reach(self, side: Callable[[int, int], int]) -> int:
        pairs = zip(self.shape, self.strides, strict=True)
        return 0 if 0 in self.shape else sum(side((n - 1) * stride, 0) for n, stride in pairs)

    def overlaps(self, other: Region) -> bool:
        return self.space is other.space and max(self.start, other.start) < min(self.end, other.end)

    def contains(self, other: Region) -> bool:
        return self.overlaps(other) and self.start <= other.start and other.end <= self.end

    def view(self, raw: Lanes) -> Lanes:
        """The tensor as an array over bytes that `save` gave."""
        return np.ndarray(self.shape, self.dtype, raw, self.address - self.start, self.strides)

    def elements(self, raw: Lanes) -> Lanes:
        """The same, with an axis of stride 0 cut to one element."""
        return self.view(raw)[(*(slice(None if stride else 1) for stride in self.strides), ...)]

    def save(self) -> Lanes:
        """Every byte from its first to its last, once earlier launches have finished."""
        if self.space is None:
            return self._host_bytes().copy()
        raw = np.empty(self.end - self.start, np.uint8)
        self._transfer(raw, upload=False)
        return raw

    def load(self, raw: Lanes, *, gaps: bool = False) -> None:
        """Put saved bytes back. What lies between its elements stays as it is, unless `gaps`."""
        size = self.dtype.itemsize
        packed = is_contiguous(self.shape, tuple(s // size for s in self.strides))
        if not (gaps or (packed and not any(s % size for s in self.strides))):
            opaque = dataclasses.replace(self, dtype=np.dtype(f"V{size}"))
            now = self._host_bytes() if self.space is None else self.save()
            opaque.elements(now)[...] = opaque.elements(raw)
            if self.space is not None:
                self.load(now, gaps=True)
        elif self.space is None:
            self._host_bytes()[...] = raw
        else:
            self._transfer(raw, upload=True)

    def _host_bytes(self) -> Lanes:
        if self.start == self.end:
            return np.empty(0, np.uint8)
        shape, data = (self.end - self.start,), (self.start, False)
        layout = {"version": 3, "data": data, "typestr": "u1", "shape": shape}
        return np.asarray(SimpleNamespace(__array_interface__=layout, owner=self.owner))

    def _transfer(self, raw: Lanes, *, upload: bool) -> None:
        memory, owner = self.device._memory if self.device else None, self.owner
        assert memory is not None
        own = isinstance(owner, DeviceTensor)
        allocation = owner._allocation if own else Borrowed(owner, self.address)
        if raw.size:
            move = memory.upload if upload else memory.download
            move(allocation, self.start - allocation.address, raw.ctypes.data, raw.size)


def from_argument(tensor: TensorArgument) -> Region:
    pin(tensor.owner)
    strides = tuple(stride * tensor.dtype.itemsize for stride in tensor.strides)
    # PyTorch's own operations can write to a tensor that kernels may not.
    writable = tensor.read_only is None or is_torch(tensor.owner)
    layout = tensor.dtype.dtype, tensor.shape, strides, tensor.address
    return Region(tensor.owner, *layout, tensor.device, writable)


def region_of(value: Dynamic, name: str = "a tensor") -> Region | None:
    """None for what is not a tensor. A NumPy array may be of a dtype that kernels lack."""
    if not isinstance(value, np.ndarray):
        tensor = as_tensor(value, name)
        return None if tensor is None else from_argument(tensor)
    if value.dtype.hasobject or not value.itemsize:
        return None
    address, protected = value.__array_interface__["data"]
    return Region(value, value.dtype, value.shape, value.strides, address, None, not protected)


def map_leaves(value: Dynamic, change: Callable[[Dynamic], Dynamic]) -> Dynamic:
    """Rebuild tuples, lists, dicts and frozen dataclasses around their changed leaves."""
    if type(value) is dict:
        return {key: map_leaves(part, change) for key, part in value.items()}
    if (parts := fields(value)) is None:
        return change(value)
    changed = [map_leaves(part, change) for part in parts]
    same = all(new is old for new, old in zip(changed, parts, strict=True))
    return value if same and not isinstance(value, list) else rebuild(value, changed)


def leaves(value: Dynamic) -> list[Dynamic]:
    found: list[Dynamic] = []

    def note(leaf: Dynamic) -> Dynamic:
        found.append(leaf)
        return leaf

    map_leaves(value, note)
    return found
