"""The device's one queue: records commands in order and submits them in batches.

A barrier precedes every command and another ends every batch, so each command sees all that
earlier ones wrote, and the host sees what a finished batch wrote. Batches are numbered from 1,
and a timeline semaphore holds the number of the last that finished.

A batch is submitted when the device is idle, when it is full, when someone waits for it, or, by
a background thread, when it has been left open.
"""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from time import perf_counter, sleep

from cubelet.devices.vulkan import api, loader, teardown
from cubelet.devices.vulkan.commands import (
    FULL_BARRIER,
    HOST_BARRIER,
    KERNEL_BARRIER,
    command_buffer,
)
from cubelet.devices.vulkan.connection import Connection
from cubelet.devices.vulkan.pipeline import Pipeline
from cubelet.devices.vulkan.recording import Recording
from cubelet.errors import DeviceError, LaunchError

BATCH_COMMANDS = 128
BATCHES_IN_FLIGHT = 32
# A batch has room for this many more while it is held.
_HELD_COMMANDS = 2048
# A replay counts as this many commands, so that replays too can share a submission.
_REPLAY_COMMANDS = 8

# A submission costs as much as ten dispatches, and tiny kernels leave the device always idle.
# Looking only this often lets a burst of them share submissions.
_POLL_SECONDS = 100e-6
# An open batch is submitted after one to two of these.
_LINGER_SECONDS = 500e-6
# Sleeping in the driver adds an interrupt and a wake-up to the wait, so short waits spin.
_SPIN_SECONDS = 2e-3
# Longer waits return to Python this often, so that Ctrl-C works.
_WAIT_NANOSECONDS = 100_000_000

_COMPUTE_STAGE = api.VK_SHADER_STAGE_COMPUTE_BIT
_COMPUTE_POINT = api.VK_PIPELINE_BIND_POINT_COMPUTE
_ONE_TIME = api.VkCommandBufferBeginInfo(flags=api.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)


class _Batch:
    """A reusable command buffer, with the objects that its commands need alive."""

    def __init__(self, connection: Connection, timeline: int) -> None:
        self.pool, self.commands = command_buffer(
            connection,
            api.VK_COMMAND_BUFFER_LEVEL_PRIMARY,
            api.VK_COMMAND_POOL_CREATE_TRANSIENT_BIT,
        )
        self.signal = api.VkSemaphoreSubmitInfo(
            semaphore=timeline, stageMask=api.VK_PIPELINE_STAGE_2_ALL_COMMANDS_BIT
        )
        buffer = api.VkCommandBufferSubmitInfo(commandBuffer=self.commands)
        self.submission = api.VkSubmitInfo2(
            commandBufferInfoCount=1,
            pCommandBufferInfos=ctypes.pointer(buffer),
            signalSemaphoreInfoCount=1,
            pSignalSemaphoreInfos=ctypes.pointer(self.signal),
        )
        self.serial = 0
        self.room = 0
        self.kept: list[object] = []
        self.bound: Pipeline | None = None
        self.barrier = FULL_BARRIER


class Queue:
    """Thread-safe. Except for `dispatch` and `replay`, callers hold the connection open."""

    def __init__(self, connection: Connection, layout: int) -> None:
        self._connection = connection
        self._vk = vk = connection.vk
        self._layout = layout
        adapter = connection.adapter
        self._max_groups = adapter.max_group_count
        self._max_push = adapter.push_constant_bytes
        # A software device needs the core that spinning would take.
        self._spin_seconds = 0.0 if adapter.kind == "software" else _SPIN_SECONDS

        handle, timeline = ctypes.c_void_p(), ctypes.c_uint64()
        vk.vkGetDeviceQueue(connection.handle, adapter.physical.queue_family, 0, handle)
        kind = api.VkSemaphoreTypeCreateInfo(semaphoreType=api.VK_SEMAPHORE_TYPE_TIMELINE)
        info = loader.chain(api.VkSemaphoreCreateInfo(), kind)
        result = vk.vkCreateSemaphore(connection.handle, info, None, timeline)
        connection.require(result, "make a semaphore")
        self._handle = handle.value
        self._timeline = timeline

        # Reentrant, because releasing a kept object may run a finaliser that launches a kernel.
        self._lock = threading.RLock()
        self._batches: list[_Batch] = []
        self._spare: list[_Batch] = []
        self._unfinished: deque[_Batch] = deque()
        self._open: _Batch | None = None
        self._submitted = 0
        self._finished = 0
        self._next_poll = 0.0
        self._holds = 0
        self._watched = False
        self._alarm: SimpleQueue[bool] = SimpleQueue()
        threading.Thread(target=self._watch, name="cubelet-vulkan", daemon=True).start()

    def dispatch(self, pipeline: Pipeline, push: bytes, groups: int, keep: object = None) -> None:
        """Run `groups` workgroups after all earlier work, keeping `keep` alive until they end."""
        connection = self._connection
        if connection.failure is not None:
            raise connection.failure()
        size = len(push)
        if size & 3:
            push += bytes(-size & 3)
            size = len(push)
        if size > self._max_push or not 0 <= groups <= self._max_groups:
            raise LaunchError(
                f"a dispatch of {groups} workgroups with {size} bytes of arguments passes the "
                f"device's limits of {self._max_groups} and {self._max_push}"
            )
        vk = self._vk
        with self._lock:
            teardown.enrol()
            batch = self._open or self._begin()
            commands = batch.commands
            batch.kept.append(keep)
            vk.vkCmdPipelineBarrier2(commands, batch.barrier)
            batch.barrier = KERNEL_BARRIER
            if batch.bound is not pipeline:
                batch.bound = None
                batch.kept.append(pipeline)
                vk.vkCmdBindPipeline(commands, _COMPUTE_POINT, pipeline.handle)
                batch.bound = pipeline
            if size:
                vk.vkCmdPushConstants(commands, self._layout, _COMPUTE_STAGE, 0, size, push)
            vk.vkCmdDispatch(commands, groups, 1, 1)
            batch.room -= 1
            if batch.room <= 0 or not self._watched or perf_counter() >= self._next_poll:
                self._advance(batch)

    def replay(self, recording: Recording) -> None:
        """Run a recording after all earlier work, keeping it alive until it ends."""
        connection = self._connection
        if connection.failure is not None:
            raise connection.failure()
        vk = self._vk
        with self._lock:
            teardown.enrol()
            batch = self._open or self._begin()
            batch.kept.append(recording)
            vk.vkCmdPipelineBarrier2(batch.commands, batch.barrier)
            batch.barrier, batch.bound = KERNEL_BARRIER, None
            vk.vkCmdExecuteCommands(batch.commands, 1, recording.commands)
            batch.room -= _REPLAY_COMMANDS
            self._advance(batch)

    def record(self, command: Callable[[int], object], *, start: bool = True) -> int:
        """Record a transfer or query after all earlier work, and return its batch's number.

        `command` receives the command buffer. Without `start`, an idle device is not woken for it.
        """
        with self._lock:
            batch = self._open or self._begin()
            batch.barrier = FULL_BARRIER
            self._vk.vkCmdPipelineBarrier2(batch.commands, FULL_BARRIER)
            command(batch.commands)
            batch.room -= 1
            serial = batch.serial
            if start or batch.room <= 0:
                self._advance(batch)
            return serial

    def flush(self) -> int:
        """Submit all that has been recorded, and return the last batch's number."""
        with self._lock:
            if self._open is not None:
                self._submit(self._open)
            return self._submitted

    def hasten(self) -> None:
        """Submit the open batch now, unless it is held or the device is far behind."""
        with self._lock:
            if self._open is not None and not self._holds:
                if len(self._unfinished) <= BATCHES_IN_FLIGHT // 2:
                    self._submit(self._open)
                else:
                    self._advance(self._open)

    def reached(self, serial: int) -> bool:
        """Whether the batch with this number has finished."""
        if serial > self._submitted:
            self.flush()
        return serial <= self._finished or serial <= self._poll()

    def wait(self, serial: int) -> None:
        """Return when the batch with this number has finished."""
        if serial > self._submitted:
            self.flush()
        if serial > self._finished:
            self._await(serial)
        with self._lock:
            if serial == self._submitted:
                self._next_poll = 0.0
            self._retire(serial)

    def drain(self) -> None:
        self.wait(self.flush())

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep the commands recorded meanwhile in one batch, as far as possible."""
        self._hold(1)
        try:
            yield
        finally:
            self._hold(-1)
            if self._connection.failure is None:
                self.hasten()

    def destroy(self) -> None:
        """Wait for the device and free the queue's objects. The connection has been closed."""
        device = self._connection.handle
        self._alarm.put(False)
        with self._lock:
            self._open = None
            self._vk.vkDeviceWaitIdle(device)
            for batch in self._batches:
                self._vk.vkDestroyCommandPool(device, batch.pool, None)
            self._vk.vkDestroySemaphore(device, self._timeline.value, None)

    def _hold(self, change: int) -> None:
        with self._lock:
            before = bool(self._holds)
            self._holds += change
            if self._open is not None:
                self._open.room += _HELD_COMMANDS * (bool(self._holds) - before)

    def _begin(self) -> _Batch:
        connection = self._connection
        connection.check()
        if self._unfinished:
            self._retire(self._poll())
            if len(self._unfinished) >= BATCHES_IN_FLIGHT:
                self.wait(self._unfinished[0].serial)
            if self._open is not None:  # opened by a finaliser that retiring ran
                return self._open
        if self._spare:
            batch = self._spare.pop()
            result = self._vk.vkResetCommandPool(connection.handle, batch.pool, 0)
            connection.require(result, "reuse a command buffer")
        else:
            batch = _Batch(connection, self._timeline.value)
            self._batches.append(batch)
        result = self._vk.vkBeginCommandBuffer(batch.commands, _ONE_TIME)
        connection.require(result, "begin a command buffer")
        batch.signal.value = batch.serial = self._submitted + 1
        batch.room = BATCH_COMMANDS + _HELD_COMMANDS * bool(self._holds)
        batch.barrier = FULL_BARRIER
        self._open = batch
        self._unfinished.append(batch)
        return batch

    def _advance(self, batch: _Batch) -> None:
        """Submit the open batch if it is full or the device is idle; else have it watched."""
        if batch.room <= 0:
            return self._submit(batch)
        if not self._holds and (now := perf_counter()) >= self._next_poll:
            if self._finished == self._submitted or self._poll() == self._submitted:
                return self._submit(batch)
            self._next_poll = now + _POLL_SECONDS
        if not self._watched:
            self._watched = True
            self._alarm.put(True)

    def _submit(self, batch: _Batch) -> None:
        vk = self._vk
        vk.vkCmdPipelineBarrier2(batch.commands, HOST_BARRIER)
        self._open = None
        self._submitted = batch.serial
        ended = api.VK_SUCCESS
        try:
            ended = vk.vkEndCommandBuffer(batch.commands)
        finally:
            # Even after Ctrl-C: a batch counted but not submitted would hang every later wait.
            result = ended or vk.vkQueueSubmit2(self._handle, 1, batch.submission, 0)
        if result < 0:
            raise self._connection.lose(result)
        self._next_poll = perf_counter() + _POLL_SECONDS

    def _poll(self) -> int:
        """The number of the last batch that has finished."""
        connection, value = self._connection, ctypes.c_uint64()
        result = self._vk.vkGetSemaphoreCounterValue(connection.handle, self._timeline.value, value)
        connection.require(result, "query the device")
        # Some drivers report a lost device only by setting its semaphores to the largest value.
        if value.value > self._submitted:
            raise connection.lose(api.VK_ERROR_DEVICE_LOST)
        return value.value

    def _await(self, serial: int) -> None:
        connection = self._connection
        deadline = perf_counter() + self._spin_seconds
        while self._poll() < serial:
            connection.check()
            if perf_counter() >= deadline:
                info = api.VkSemaphoreWaitInfo(
                    semaphoreCount=1,
                    pSemaphores=ctypes.pointer(self._timeline),
                    pValues=ctypes.pointer(ctypes.c_uint64(serial)),
                )
                result = self._vk.vkWaitSemaphores(connection.handle, info, _WAIT_NANOSECONDS)
                connection.require(result, "wait for the device")

    def _retire(self, finished: int) -> None:
        """Recycle the batches up to a number, and release what they kept."""
        self._finished = max(self._finished, finished)
        released = []
        while self._unfinished and self._unfinished[0].serial <= finished:
            batch = self._unfinished.popleft()
            released.append(batch.kept)
            batch.kept, batch.bound = [], None
            self._spare.append(batch)
        # Finalisers run only here, with the queue in order.
        released.clear()

    def _watch(self) -> None:
        """The background thread: submits a batch that nothing else has submitted for a while."""
        teardown.enrol()
        while self._alarm.get():
            seen = None
            while seen != self._submitted:
                seen = self._submitted
                sleep(_LINGER_SECONDS)
            with self._lock:
                self._watched = False
                if self._connection.failure is None and not self._holds:
                    try:
                        self.flush()
                    except DeviceError:
                        return  # the connection has failed, and tells its next caller
