"""Tensors whose memory Cubelet holds."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import ClassVar, Self

from cubelet.devices.device import Allocation, Device
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic


@dataclass(frozen=True)
class Borrowed:
    """Device memory that another library's tensor, `owner`, keeps."""

    owner: object
    address: int


class DeviceTensor(abc.ABC):
    """What a launch, and the kernel library, need of a `cb.Array`. Strides count elements."""

    __slots__ = (
        "__weakref__",
        "_address",
        "_allocation",
        "_writable",
        "device",
        "dtype",
        "shape",
        "strides",
    )

    device: Device
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    _address: int
    _writable: bool
    _allocation: Allocation

    # `cb.Array`, for the layers that cannot import it.
    _concrete: ClassVar[type[DeviceTensor]]

    def __init_subclass__(cls) -> None:
        if DeviceTensor in cls.__bases__:
            DeviceTensor._concrete = cls

    @classmethod
    @abc.abstractmethod
    def _new(cls, device: Device, dtype: DType, shape: tuple[int, ...]) -> Self:
        """A tensor whose elements have not been set."""

    @classmethod
    @abc.abstractmethod
    def _borrow(cls, tensor: Dynamic) -> Self:
        """A tensor over the device memory that a `TensorArgument` describes."""

    @abc.abstractmethod
    def _view(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Self:
        """Other elements of the same memory, from the one `offset` elements after the first."""
