"""The driver layer's interface: memory, pipelines and ordered work on one device.

Every method is thread-safe, and all work runs in the order it was recorded. A context lives
until `close` or the interpreter's exit. After that, a fork or a lost device, every method raises
`DeviceError`, and the pointers of mapped buffers must not be followed: `check` tells.
"""

from __future__ import annotations

import atexit
import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from cubelet import host
from cubelet.devices.vulkan import loader
from cubelet.devices.vulkan.adapter import Adapter
from cubelet.devices.vulkan.clock import Clock
from cubelet.devices.vulkan.connection import Connection
from cubelet.devices.vulkan.memory import Buffer, Pool
from cubelet.devices.vulkan.pipeline import Pipeline, Pipelines
from cubelet.devices.vulkan.queue import Queue
from cubelet.devices.vulkan.recording import Dispatch, Recording, Recordings
from cubelet.devices.vulkan.transfer import Transfers
from cubelet.errors import DeviceError

_open: set[Context] = set()


class Context:
    """An open device."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self._connection = connection = Connection(adapter)
        self._pipelines = Pipelines(connection)
        self._queue = Queue(connection, self._pipelines.layout)
        self._local = Pool(connection, self._queue, mapped=False)
        self._mapped = Pool(connection, self._queue, mapped=True)
        self._transfers = Transfers(connection, self._queue, self._local, self._mapped)
        self._recordings = Recordings(connection, self._pipelines.layout)
        self._clock = Clock(connection, self._queue)
        self.stamp = self._clock.stamp
        # Inside `with calling:` no other thread closes the device, or unmaps its memory.
        self.calling = connection
        # Every launch calls these, so they skip a level of forwarding.
        self.allocate = self._local.allocate
        self.dispatch = self._queue.dispatch
        self.replay = self._queue.replay
        _open.add(self)
        # NVIDIA's driver runs threads that can crash if it is unloaded with a device open.
        atexit.register(self.close)

    @property
    def reserved_bytes(self) -> int:
        """Device-local memory taken from the driver, in use or cached."""
        return self._local.reserved_bytes

    def usage(self) -> tuple[int, int]:
        """Bytes of device-local memory in buffers, and those reserved."""
        with self._connection:
            return self._local.usage()

    def allocate_mapped(self, nbytes: int) -> Buffer:
        """Zeroed memory that the host reaches at `.pointer`, with no flushing needed."""
        with self._connection:
            buffer = self._mapped.allocate(nbytes)
            ctypes.memset(buffer.pointer, 0, buffer.nbytes)
            return buffer

    def upload(self, buffer: Buffer, offset: int, host_pointer: int, nbytes: int) -> None:
        """Copy from the host, whose memory is free for reuse on return."""
        with self._connection:
            self._transfers.upload(buffer, offset, host_pointer, nbytes)

    def download(self, buffer: Buffer, offset: int, host_pointer: int, nbytes: int) -> None:
        """Copy to the host, waiting for all earlier work."""
        with self._connection:
            self._transfers.download(buffer, offset, host_pointer, nbytes)
            if not nbytes:
                self._queue.drain()
            self._connection.instance.raise_validation_errors()

    def copy(self, dst: Buffer, dst_offset: int, src: Buffer, src_offset: int, nbytes: int) -> None:
        """Copy within the device. The ranges may overlap."""
        with self._connection:
            self._transfers.copy(dst, dst_offset, src, src_offset, nbytes)

    def zero(self, buffer: Buffer) -> None:
        with self._connection:
            self._transfers.zero(buffer)

    def stash(self, data: bytes) -> Buffer:
        """Place arguments that do not fit in push constants where later dispatches read them."""
        with self._connection:
            return self._transfers.stash(data)

    def pipeline(self, spirv: bytes) -> Pipeline:
        """Compile a module's `main`, whose workgroup is a multiple of the subgroup size."""
        with self._connection:
            return self._pipelines.create(spirv)

    def recording(self, dispatches: Sequence[Dispatch]) -> Recording:
        """What `replay` takes. Nothing runs until then."""
        with self._connection:
            return self._recordings.create(dispatches)

    def sync(self) -> None:
        """Wait for all work. Its writes to mapped memory are then visible."""
        with self._connection:
            self._queue.drain()
            self._recordings.collect()
            self._pipelines.collect()
            self._connection.instance.raise_validation_errors()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Submit the work recorded meanwhile together, unless something waits for it."""
        with self._connection, self._queue.held():
            yield

    def trim(self) -> None:
        """Wait for all work and give cached memory back, for other libraries to use."""
        with self._connection:
            self._local.trim()
            self._mapped.trim()

    def close(self) -> None:
        """Finish all work and destroy the device."""
        if self not in _open:
            return
        _open.remove(self)
        atexit.unregister(self.close)
        with suppress(DeviceError), self._connection:
            self._queue.drain()
        if self._connection.refuse_callers():
            users = self._queue, self._recordings, self._clock
            for part in (*users, self._pipelines, self._local, self._mapped):
                part.destroy()
            self._connection.destroy()


def _after_fork() -> None:
    for context in _open:
        context._connection.failure = loader.forked
    _open.clear()


host.after_fork(_after_fork)
