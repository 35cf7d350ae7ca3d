"""A wgpu device and its queue: buffers, transfers and dispatches, all in order.

WebGPU has no addresses, so each buffer gets a number that is never used again, and its address
is that number times 2**32. wgpu keeps a dropped buffer until the work that uses it has ended.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from cubelet.devices.webgpu import library
from cubelet.devices.webgpu.library import Handle, owned
from cubelet.errors import DeviceError, LaunchError

# Transfers go through a temporary buffer of at most this size.
_PIECE_BYTES = 32 << 20
# The host waits after this many submissions, so that what wgpu keeps for them stays bounded.
_MOST_IN_FLIGHT = 512
# Likewise before an allocation, when dropped buffers of this size may be waiting for them.
_MOST_DROPPED_BYTES = 1 << 30
_ARGUMENT_BYTES = 64 << 10


@dataclass(eq=False)
class Buffer:
    """`pristine` says that it still holds the zeros that every buffer starts with."""

    handle: Handle
    address: int
    nbytes: int
    dropped: list[int] = field(repr=False)
    pristine: bool = True

    def __del__(self) -> None:
        self.dropped.append(self.handle.size)


@dataclass(frozen=True)
class Pipeline:
    handle: Handle
    layout: Handle
    immediate_bytes: int


@dataclass(frozen=True)
class Dispatch:
    """`shared` says that its arguments go through the one buffer that any launch may use."""

    pipeline: Pipeline
    group: Handle
    arguments: bytes
    shared: bool
    x: int
    y: int


class Context:
    """Thread-safe. `lock` may be held across calls."""

    def __init__(self, adapter: Handle, features: Sequence[str]) -> None:
        self._wgpu = library.wgpu()
        self._lost: str | None = None
        self.lock = threading.RLock()
        with self.calling("open the device"):
            self._device = owned(adapter.request_device_sync(required_features=list(features)))
            self._queue = self._device.queue
            self._reader = library.Reader(self._queue)
            self._arguments = self._buffer(_ARGUMENT_BYTES, "UNIFORM|COPY_DST|COPY_SRC")
        self.limits: dict[str, int] = self._device.limits
        self.argument_bytes = min(_ARGUMENT_BYTES, self.limits["max-uniform-buffer-binding-size"])
        self._numbers = itertools.count(1)
        self._buffers: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()
        self._in_flight = 0
        # Command buffers are numbered from 1.
        self._recorded = self._finished = 0
        self._holds = 0
        self._held: list[Handle] = []
        self._arguments_held = False
        self._dropped: list[int] = []
        self._used_bytes = self._dropped_bytes = 0

    @contextlib.contextmanager
    def calling(self, action: str) -> Iterator[None]:
        """The way into wgpu. `action` completes "WebGPU could not ..."."""
        # Before the lock, which a fork can leave held.
        library.check_process()
        with self.lock:
            if self._lost is not None:
                raise DeviceError(
                    f"the WebGPU device was lost: {self._lost}",
                    "a kernel may have run past the system's time limit; the device is usable "
                    "again in a new process",
                )
            try:
                yield
            except (self._wgpu.GPUError, RuntimeError) as error:
                cause = str(error).strip()
                if "device is lost" in cause.lower():
                    self._lost = cause
                raise DeviceError(f"WebGPU could not {action}: {cause}") from None

    def _buffer(self, size: int, usage: str) -> Handle:
        return owned(self._device.create_buffer(size=size, usage=usage))

    def allocate(self, nbytes: int) -> Buffer:
        size, most = max(-(-nbytes // 16), 1) * 16, min(self.limits["max-buffer-size"], 1 << 32)
        problem = f"the WebGPU device is out of memory for an array of {nbytes} bytes"
        if size > most:
            raise DeviceError(problem, f"one buffer holds at most {most} bytes; split the array")
        with self.calling("allocate memory"):
            self._count_dropped()
            if self._dropped_bytes > _MOST_DROPPED_BYTES:
                self.wait()
            for last in (False, True):
                try:
                    handle = self._buffer(size, "STORAGE|COPY_DST|COPY_SRC")
                    break
                except self._wgpu.GPUError as error:
                    if "memory" not in str(error).lower():
                        raise
                    if last:
                        raise DeviceError(problem, "free some arrays, or split the work") from None
                    gc.collect()
                    self.wait()
            number = next(self._numbers)
            buffer = self._buffers[number] = Buffer(handle, number << 32, nbytes, self._dropped)
            self._used_bytes += size
            return buffer

    def usage(self) -> tuple[int, int]:
        """Bytes in buffers, without and with the dropped ones that wgpu may still hold."""
        with self.calling("report its memory"):
            self._count_dropped()
            return self._used_bytes, self._used_bytes + self._dropped_bytes

    def _count_dropped(self) -> None:
        while self._dropped:
            size = self._dropped.pop()
            self._used_bytes -= size
            self._dropped_bytes += size if self._in_flight else 0

    def find(self, address: int) -> Buffer:
        return self._buffers[address >> 32]

    def zero(self, buffer: Buffer) -> None:
        with self.calling("clear memory"):
            if not buffer.pristine:
                encoder = self._device.create_command_encoder()
                encoder.clear_buffer(buffer.handle)
                self._submit(encoder)

    def upload(self, buffer: Buffer, offset: int, source: int, nbytes: int) -> None:
        """WebGPU moves whole words, so the bytes that share one with the data are written back."""
        with self.calling("copy to the device"):
            self._flush()
            for start, end, low, high in _pieces(buffer, offset, nbytes):
                data: bytearray | ctypes.Array[ctypes.c_ubyte]
                data = (ctypes.c_ubyte * (end - start)).from_address(source + start - offset)
                if (start, end) != (low, high):
                    padded = bytearray(high - low)
                    if not buffer.pristine:
                        padded[:4] = self._reader.read(buffer.handle, low, 4)
                        padded[-4:] = self._reader.read(buffer.handle, high - 4, 4)
                    padded[start - low : end - low] = memoryview(data)
                    data = padded
                self._queue.write_buffer(buffer.handle, low, data)
                # Until a submission has finished, wgpu holds a copy of all that was written.
                self._in_flight += 1 + _MOST_IN_FLIGHT * (end - start) // (4 * _PIECE_BYTES)
                self._limit()
            buffer.pristine = False

    def download(self, buffer: Buffer, offset: int, target: int, nbytes: int) -> None:
        with self.calling("copy from the device"):
            for start, end, low, high in _pieces(buffer, offset, nbytes):
                data = self._read(buffer.handle, low, high - low)
                part = (ctypes.c_ubyte * (end - start)).from_buffer(data, start - low)
                ctypes.memmove(target + start - offset, part, end - start)

    def wait(self) -> None:
        with self.calling("wait for the device"):
            if self._in_flight:
                # A read ends after all earlier work, and unlike a poll it can be interrupted.
                self._read(self._arguments, 0, 4)

    def reached(self, serial: int) -> bool:
        """Whether a command buffer is known to have ended. Later work can hide that it has."""
        with self.calling("query the device"):
            if serial > self._finished:
                self._flush()
                if library.idle(self._device):
                    self._finished = self._recorded
            return serial <= self._finished

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Submit the work recorded meanwhile together, as far as possible."""
        with self.calling("hold work back"):
            self._holds += 1
        try:
            yield
        finally:
            with self.calling("submit work"):
                self._holds -= 1
                if not self._holds:
                    self._flush()

    def tick_seconds(self) -> float:
        return library.tick_seconds(self._queue)

    def query_set(self, count: int) -> Handle:
        with self.calling("make timestamp queries"):
            return owned(self._device.create_query_set(type="timestamp", count=count))

    def write_timestamp(self, queries: Handle, index: int) -> int:
        """Gives the number of the command buffer."""
        with self.calling("take a timestamp"):
            encoder = self._device.create_command_encoder()
            writes = {"query_set": queries, "end_of_pass_write_index": index}
            encoder.begin_compute_pass(timestamp_writes=writes).end()
            self._submit(encoder)
            return self._recorded

    def read_timestamps(self, queries: Handle, count: int) -> list[int]:
        with self.calling("read timestamps"):
            results = self._buffer(8 * count, "QUERY_RESOLVE|COPY_SRC")
            encoder = self._device.create_command_encoder()
            encoder.resolve_query_set(queries, 0, count, results, 0)
            self._submit(encoder)
            return self._read(results, 0, 8 * count).cast("Q").tolist()

    def pipeline(self, code: str, written: Sequence[bool], immediate_bytes: int = 0) -> Pipeline:
        """Binding 0 is the arguments, unless they are immediate. `written` describes the others."""
        kinds = ["uniform", *("storage" if each else "read-only-storage" for each in written)]
        entries = [
            {"binding": k, "visibility": self._wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for k, kind in enumerate(kinds)
            if k or not immediate_bytes
        ]
        with self.calling("compile a kernel"):
            layout = self._device.create_bind_group_layout(entries=entries)
            handle = self._device.create_compute_pipeline(
                layout=self._device.create_pipeline_layout(
                    bind_group_layouts=[layout], immediate_size=immediate_bytes
                ),
                compute={
                    "module": self._device.create_shader_module(code=code),
                    "entry_point": "main",
                },
            )
            return Pipeline(owned(handle), owned(layout), immediate_bytes)

    def prepare(
        self,
        pipeline: Pipeline,
        arguments: bytes,
        buffers: Sequence[Buffer],
        x: int,
        y: int,
        *,
        lasting: bool = False,
    ) -> Dispatch:
        """Only a `lasting` dispatch can be run along with others."""
        most = self.limits["max-storage-buffer-binding-size"]
        for buffer in buffers:
            if buffer.handle.size > most:
                raise LaunchError(
                    f"a tensor spans {buffer.nbytes} bytes, but this device binds at most {most}",
                    "split the work into smaller arrays",
                )
            buffer.pristine = False
        handles = dict(enumerate((buffer.handle for buffer in buffers), 1))
        shared = not pipeline.immediate_bytes and not lasting
        with self.calling("launch a kernel"):
            if pipeline.immediate_bytes:
                arguments = arguments.ljust(pipeline.immediate_bytes, b"\0")
            elif shared:
                handles[0] = self._arguments
            else:
                data = arguments + bytes(-len(arguments) % 16)
                handles[0] = self._device.create_buffer_with_data(data=data, usage="UNIFORM")
            entries = [
                {"binding": k, "resource": {"buffer": handle, "offset": 0, "size": handle.size}}
                for k, handle in handles.items()
            ]
            group = self._device.create_bind_group(layout=pipeline.layout, entries=entries)
            return Dispatch(pipeline, owned(group) if lasting else group, arguments, shared, x, y)

    def run(self, dispatches: Sequence[Dispatch]) -> None:
        """In one pass. Each dispatch sees what earlier ones wrote."""
        with self.calling("launch a kernel"):
            encoder = self._device.create_command_encoder()
            commands, bound = encoder.begin_compute_pass(), None
            for dispatch in dispatches:
                if bound is not dispatch.pipeline:
                    bound = dispatch.pipeline
                    commands.set_pipeline(bound.handle)
                commands.set_bind_group(0, dispatch.group)
                if size := dispatch.pipeline.immediate_bytes:
                    commands.set_immediates(0, dispatch.arguments, 0, size)
                elif dispatch.shared:
                    # A write takes effect between two submissions, so one buffer serves them all.
                    if self._arguments_held:
                        self._flush()
                    self._queue.write_buffer(self._arguments, 0, dispatch.arguments)
                    self._arguments_held = True
                commands.dispatch_workgroups(dispatch.x, dispatch.y)
            commands.end()
            self._submit(encoder)

    def _submit(self, encoder: Handle) -> None:
        self._held.append(owned(encoder.finish()) if self._holds else encoder.finish())
        self._in_flight += 1
        self._recorded += 1
        if not self._holds:
            self._flush()
        self._limit()

    def _flush(self) -> None:
        held, self._held, self._arguments_held = self._held, [], False
        if held:
            self._queue.submit(held)

    def _read(self, handle: Handle, offset: int, nbytes: int) -> memoryview:
        self._flush()
        data = self._reader.read(handle, offset, nbytes)
        self._in_flight, self._dropped_bytes, self._finished = 0, 0, self._recorded
        self._count_dropped()
        return data

    def _limit(self) -> None:
        if self._in_flight >= _MOST_IN_FLIGHT:
            self.wait()


def _pieces(buffer: Buffer, offset: int, nbytes: int) -> Iterator[tuple[int, int, int, int]]:
    """The start and end of each piece of a transfer, and of the whole words that hold it."""
    if offset < 0 or nbytes < 0 or offset + nbytes > buffer.nbytes:
        raise ValueError(f"{nbytes} bytes at {offset} do not lie in a buffer of {buffer.nbytes}")
    for edge in range(offset & -4, offset + nbytes, _PIECE_BYTES) if nbytes else ():
        start, end = max(edge, offset), min(edge + _PIECE_BYTES, offset + nbytes)
        yield start, end, edge, end + 3 & -4
