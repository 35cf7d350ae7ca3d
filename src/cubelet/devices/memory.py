"""The memory of a device whose context has buffers and moves bytes to and from them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, Protocol, TypeVar, cast

from cubelet.devices.device import Allocation

B = TypeVar("B", bound=Allocation)


class Buffers(Protocol[B]):
    def allocate(self, nbytes: int) -> B: ...

    def zero(self, buffer: B) -> None: ...

    def upload(self, buffer: B, offset: int, source: int, nbytes: int) -> None: ...

    def download(self, buffer: B, offset: int, target: int, nbytes: int) -> None: ...


class BufferMemory(Generic[B]):
    """`raise_fault` is called once earlier launches have ended."""

    def __init__(self, buffers: Buffers[B], raise_fault: Callable[[], None]) -> None:
        self._buffers, self._raise_fault = buffers, raise_fault

    def allocate(self, nbytes: int) -> B:
        return self._buffers.allocate(nbytes)

    def zero(self, allocation: Allocation) -> None:
        self._buffers.zero(cast("B", allocation))

    def upload(self, allocation: Allocation, offset: int, source: int, nbytes: int) -> None:
        self._buffers.upload(cast("B", allocation), offset, source, nbytes)

    def download(self, allocation: Allocation, offset: int, target: int, nbytes: int) -> None:
        self._buffers.download(cast("B", allocation), offset, target, nbytes)
        self._raise_fault()
