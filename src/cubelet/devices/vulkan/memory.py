"""Pools of device memory.

Sizes are rounded up to classes. A block (one `VkDeviceMemory` under one `VkBuffer`) serves one
class: many slots of a small one, or a single slot of a large one. A dropped buffer's finaliser
only appends its slot to a list, so it needs no lock and never calls the driver.

The queue runs commands in order, so a free slot can serve later commands at once. The host is
not in that order: a mapped slot is reused, and a block freed, only after the queue has drained.
"""

from __future__ import annotations

import ctypes
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import NoReturn, SupportsIndex

from cubelet.devices.sizes import ALIGNMENT, size_class
from cubelet.devices.vulkan import api, loader
from cubelet.devices.vulkan.adapter import MemoryType
from cubelet.devices.vulkan.connection import Connection
from cubelet.devices.vulkan.queue import Queue
from cubelet.errors import DeviceError

_SLAB_BYTES = 2 << 20
_USAGE = (
    api.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | api.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
    | api.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | api.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_LOCAL = api.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_VISIBLE = api.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | api.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = api.VK_MEMORY_PROPERTY_HOST_CACHED_BIT


@dataclass(frozen=True, slots=True, eq=False)
class _Block:
    buffer: int
    memory: int
    address: int
    pointer: int
    nbytes: int
    slots: int
    slot_bytes: int


_Slot = tuple[_Block, int]


@dataclass(frozen=True, slots=True)
class _SizeClass:
    """Slots ready for use, and those that finalisers gave back: one list unless mapped."""

    free: list[_Slot] = field(default_factory=list)
    dropped: list[_Slot] = field(default_factory=list)


class Buffer:
    """Memory at `address` on the device and, if it is mapped, at `pointer` on the host.

    `nbytes` is the size asked for, rounded up to a positive multiple of 16. Transfers find it at
    `offset` in the `VkBuffer` that `handle` names.
    """

    __slots__ = ("__weakref__", "_home", "_slot", "address", "handle", "nbytes", "offset")

    def __init__(self, slot: _Slot, home: list[_Slot], nbytes: int) -> None:
        self._slot = slot
        self._home = home
        block, self.offset = slot
        self.handle = block.buffer
        self.address = block.address + self.offset
        self.nbytes = nbytes

    @property
    def pointer(self) -> int:
        base = self._slot[0].pointer
        return base + self.offset if base else 0

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        # A copy would give the slot back a second time.
        raise TypeError("device memory cannot be copied or pickled by reference")

    def __del__(self) -> None:
        self._home.append(self._slot)


class Pool:
    """Device-local memory or, if `mapped`, host memory that the device can reach. Thread-safe."""

    def __init__(self, connection: Connection, queue: Queue, *, mapped: bool) -> None:
        self._connection = connection
        self._queue = queue
        self._mapped = mapped
        self._type = self._choose_type()
        self._largest = min(self._type.heap_bytes, connection.adapter.physical.max_buffer_bytes)
        self._lock = threading.RLock()
        self._classes: dict[int, _SizeClass] = {}
        self._blocks: set[_Block] = set()
        self._padding = 0
        self.reserved_bytes = 0

    def allocate(self, nbytes: int) -> Buffer:
        """A buffer with undefined contents, aligned to 256 bytes."""
        self._connection.check()
        if nbytes < 0:
            raise ValueError(f"cannot allocate {nbytes} bytes")
        nbytes = (nbytes + 15) & -16 or 16
        size = size_class(nbytes)
        try:
            slots = self._classes[size]
            return Buffer(slots.free.pop(), slots.dropped, nbytes)
        except (KeyError, IndexError):
            pass
        with self._connection, self._lock:
            return self._allocate_slowly(nbytes, size)

    def usage(self) -> tuple[int, int]:
        """Bytes in the slots that buffers hold, and those reserved."""
        with self._lock:
            total = sum(block.slots * block.slot_bytes for block in list(self._blocks))
            for size, slots in list(self._classes.items()):
                total -= size * (len(slots.free) + len(slots.dropped) * self._mapped)
            return total, self.reserved_bytes

    def trim(self) -> None:
        """Give the blocks that hold no buffer back to the driver. Waits for the device."""
        with self._lock:
            # Finished batches may be all that keeps some buffers alive.
            self._queue.drain()
            taken = [(c, _take(c.free) + _take(c.dropped)) for c in list(self._classes.values())]
            # Other threads may have used and dropped some of these since.
            self._queue.drain()
            for slots, idle in taken:
                counts = Counter(block for block, _ in idle)
                slots.free.extend(slot for slot in idle if counts[slot[0]] < slot[0].slots)
                for block, count in counts.items():
                    if count == block.slots:
                        self._release(block)

    def destroy(self) -> None:
        for block in list(self._blocks):
            self._release(block)

    def _allocate_slowly(self, nbytes: int, size: int) -> Buffer:
        if nbytes > self._largest:
            raise self._exhausted(nbytes, f"a buffer holds at most {_amount(self._largest)}")
        if size not in self._classes:
            free: list[_Slot] = []
            self._classes[size] = _SizeClass(free, [] if self._mapped else free)
        slots = self._classes[size]
        if self._mapped and slots.dropped:
            dropped = _take(slots.dropped)
            self._queue.drain()
            slots.free.extend(dropped)
        slot = _pop(slots.free)
        if slot is None and self._idle_bytes() <= self._type.heap_bytes // 4:
            slot = self._grow(size, slots)
        if slot is None:
            self.trim()
            slot = _pop(slots.free) or self._grow(size, slots)
        if slot is None:
            held = f"{_amount(self.reserved_bytes)} of its {_amount(self._type.heap_bytes)}"
            raise self._exhausted(nbytes, f"Cubelet holds {held}")
        return Buffer(slot, slots.dropped, nbytes)

    def _idle_bytes(self) -> int:
        """Bytes in cached large blocks, which no other class or program can use."""
        classes = list(self._classes.items())
        return sum(size * len(slots.dropped) for size, slots in classes if size > _SLAB_BYTES)

    def _grow(self, size: int, slots: _SizeClass) -> _Slot | None:
        """Add a block to a class and take its first slot, or return None if memory is short."""
        count = 1 if size > _SLAB_BYTES else min(max(_SLAB_BYTES // size, 16), 1024)
        block = self._reserve(size, count)
        if block is not None and block.address % ALIGNMENT and not self._padding:
            # Padding by default would spoil the whole-page sizes that GPU drivers map best.
            self._release(block)
            self._padding = ALIGNMENT
            return self._grow(size, slots)
        if block is None:
            return None
        start = -block.address % ALIGNMENT
        slots.free.extend([(block, start + size * i) for i in range(count - 1, 0, -1)])
        return block, start

    def _reserve(self, size: int, slots: int) -> _Block | None:
        connection = self._connection
        vk, device = connection.vk, connection.handle
        nbytes = min(size * slots, self._largest) + self._padding
        if nbytes > min(self._largest, self._type.heap_bytes - self.reserved_bytes):
            return None
        buffer, memory, pointer = ctypes.c_uint64(), ctypes.c_uint64(), ctypes.c_void_p()
        info = api.VkBufferCreateInfo(size=nbytes, usage=_USAGE)
        result = vk.vkCreateBuffer(device, info, None, buffer)
        if result < 0:
            return self._refused(result)
        needs = api.VkMemoryRequirements()
        vk.vkGetBufferMemoryRequirements(device, buffer.value, needs)
        flags = api.VkMemoryAllocateFlagsInfo(flags=api.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        request = api.VkMemoryAllocateInfo(
            allocationSize=needs.size, memoryTypeIndex=self._type.index
        )
        # Without this, strided reads across many GiB are 20 times slower on NVIDIA's driver.
        own = [api.VkMemoryDedicatedAllocateInfo(buffer=buffer.value)] * (size > _SLAB_BYTES)
        # `maxMemoryAllocationSize` is only what must work: drivers that report 4 GiB grant more.
        result = vk.vkAllocateMemory(device, loader.chain(request, flags, *own), None, memory)
        if result < 0:
            vk.vkDestroyBuffer(device, buffer.value, None)
            return self._refused(result)
        result = vk.vkBindBufferMemory(device, buffer.value, memory.value, 0)
        if result >= 0 and self._mapped:
            result = vk.vkMapMemory(device, memory.value, 0, api.VK_WHOLE_SIZE, 0, pointer)
        if result < 0:
            vk.vkDestroyBuffer(device, buffer.value, None)
            vk.vkFreeMemory(device, memory.value, None)
            return self._refused(result)
        query = api.VkBufferDeviceAddressInfo(buffer=buffer.value)
        address = vk.vkGetBufferDeviceAddress(device, query)
        block = _Block(buffer.value, memory.value, address, pointer.value or 0, nbytes, slots, size)
        self._blocks.add(block)
        self.reserved_bytes += nbytes
        return block

    def _refused(self, result: int) -> _Block | None:
        """No block, since memory is short, unless the device has been lost."""
        if result == api.VK_ERROR_DEVICE_LOST:
            raise self._connection.lose(result)
        return None

    def _release(self, block: _Block) -> None:
        self._blocks.remove(block)
        self.reserved_bytes -= block.nbytes
        self._connection.vk.vkDestroyBuffer(self._connection.handle, block.buffer, None)
        self._connection.vk.vkFreeMemory(self._connection.handle, block.memory, None)

    def _choose_type(self) -> MemoryType:
        connection = self._connection
        # Buffers with the same usage and flags all accept the same types.
        info = api.VkBufferCreateInfo(size=ALIGNMENT, usage=_USAGE)
        query = api.VkDeviceBufferMemoryRequirements(pCreateInfo=ctypes.pointer(info))
        needs = api.VkMemoryRequirements2()
        connection.vk.vkGetDeviceBufferMemoryRequirements(connection.handle, query, needs)
        required = _VISIBLE if self._mapped else _LOCAL
        candidates = [
            memory
            for memory in connection.adapter.physical.memory_types
            if needs.memoryRequirements.memoryTypeBits >> memory.index & 1
            and memory.flags & required == required
            and not memory.flags & ~(_LOCAL | _VISIBLE | _CACHED)
        ]
        if self._mapped:
            # The host reads uncached memory, and a discrete GPU's above all, very slowly.
            return min(candidates, key=lambda m: (not m.flags & _CACHED, m.flags & _LOCAL))
        return min(candidates, key=lambda m: (-m.heap_bytes, m.flags & _VISIBLE))

    def _exhausted(self, nbytes: int, cause: str) -> DeviceError:
        name = self._connection.adapter.name
        return DeviceError(
            f"out of memory on {name}: cannot allocate {_amount(nbytes)}; {cause}",
            hint="drop arrays that are no longer needed, or work on the data in pieces",
        )


def _pop(slots: list[_Slot]) -> _Slot | None:
    # Other threads pop without the lock, so testing the length first would race.
    try:
        return slots.pop()
    except IndexError:
        return None


def _take(slots: list[_Slot]) -> list[_Slot]:
    return list(iter(lambda: _pop(slots), None))


def _amount(nbytes: int) -> str:
    if nbytes >= 1 << 60:
        return f"2**{nbytes.bit_length() - 1} bytes or more"
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >> shift:
            return f"{nbytes / (1 << shift):.1f} {unit}"
    return f"{nbytes} bytes"
