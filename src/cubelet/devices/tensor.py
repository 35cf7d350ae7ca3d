"""Tensors whose memory Cubelet holds."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from cubelet.devices.device import Allocation, Device
from cubelet.ir.nodes import Lanes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic


@dataclass(slots=True, eq=False)
class Borrowed:
    """Memory that another library's tensor, `owner`, keeps."""

    owner: object
    address: int


class DeviceTensor(abc.ABC):
    """What a launch, and the kernel library, need of a `cb.Array`. Strides count elements.

    Reading `_address` or `_allocation` launches any work on it that was put off. They then stay
    as they are until the array is next assigned to, or for good once it is pinned.
    """

    __slots__ = ("__weakref__",)

    # `cb.Array`, for the layers that cannot import it.
    _concrete: ClassVar[type[DeviceTensor]]

    @property
    @abc.abstractmethod
    def device(self) -> Device: ...

    @property
    @abc.abstractmethod
    def dtype(self) -> DType: ...

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    @abc.abstractmethod
    def strides(self) -> tuple[int, ...]: ...

    @property
    @abc.abstractmethod
    def _address(self) -> int: ...

    @property
    @abc.abstractmethod
    def _writable(self) -> bool: ...

    @property
    @abc.abstractmethod
    def _allocation(self) -> Allocation: ...

    @abc.abstractmethod
    def numpy(self) -> Lanes: ...

    @classmethod
    @abc.abstractmethod
    def _new(cls, device: Device, dtype: DType, shape: tuple[int, ...]) -> DeviceTensor:
        """A tensor whose elements have not been set."""

    @classmethod
    @abc.abstractmethod
    def _borrow(cls, tensor: Dynamic, allocation: Allocation | None = None) -> DeviceTensor:
        """A tensor over the memory that a `TensorArgument` describes."""

    @abc.abstractmethod
    def _view(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> DeviceTensor:
        """Other elements of the same memory, from the one `offset` elements after the first."""

    def _pin(self) -> None:  # noqa: B027
        """Keep it at its address, and make every write to it at once."""

    def _updated(self, update: Callable[..., object], *others: Dynamic) -> DeviceTensor | None:
        """What `update(self, *others, out=...)` will give, or None if that cannot be put off.

        Waiting shows whether this tensor is still wanted. If it is not, it can be `out`.
        """
        return None


def pin(tensor: object) -> None:
    if isinstance(tensor, DeviceTensor):
        tensor._pin()
