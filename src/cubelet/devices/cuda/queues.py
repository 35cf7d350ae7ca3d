"""CUDA streams, Cubelet's own and other libraries', and the events that pass between them."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from cubelet.devices.cuda import driver
from cubelet.devices.cuda.context import Context
from cubelet.devices.cuda.driver import take
from cubelet.devices.device import Device, chosen_queues

# The handle of the legacy default stream, which is every library's default. It cannot be captured.
DEFAULT = 1
_NON_BLOCKING = 1
_BLOCKED_BY_CAPTURE = 906
_SLEEPING, _UNTIMED = 1, 2
# Elapsed times are f32 milliseconds, so they are taken from a stamp at most this far away.
_ANCHOR_SECONDS = 1.0


@dataclass(unsafe_hash=True)
class Queue:
    """A stream. `owner` is the object of another library that stands for it."""

    handle: int
    owner: object = field(default=None, compare=False)
    of_torch: bool = field(default=False, compare=False)
    # The PyTorch storages whose allocator has been told about this stream, by their `_cdata`.
    told: dict[int, object] = field(default_factory=dict, compare=False)


class Events:
    """Reusable events of one kind. Callers have entered the context."""

    def __init__(self, context: Context, flags: int) -> None:
        self._cu, self._flags = context.cu, flags
        self.spare: list[int] = []

    def record(self, queue: Queue) -> int:
        try:
            event = self.spare.pop()
        except IndexError:
            event = int(take("make an event", self._cu.cuEventCreate(self._flags)))
        take("record an event", self._cu.cuEventRecord(event, queue.handle))
        return event


class Queues:
    def __init__(self, context: Context, device: Device) -> None:
        self.context, self._device = context, device
        self.default = Queue(DEFAULT)
        self.marks = Events(context, _UNTIMED | _SLEEPING)
        self._spare: list[int] = []
        # PyTorch never destroys a stream of its own.
        self.by_torch_handle: dict[int, Queue] = {}
        self.torch_handle: Callable[[int], int] | None = None

    def new(self) -> Queue:
        try:
            handle = self._spare.pop()
        except IndexError:
            with self.context:
                handle = int(take("make a stream", self.context.cu.cuStreamCreate(_NON_BLOCKING)))
        queue = Queue(handle)
        weakref.finalize(queue, self._spare.append, handle)
        return queue

    def foreign(self, handle: int) -> Queue:
        """A stream that is known only by its handle, and only for the moment."""
        return Queue(handle, owner=handle)

    def chosen(self) -> Queue | None:
        """That of the innermost `with cb.Stream():` on this device."""
        for device, queue in reversed(chosen_queues.get()):
            if device is self._device and isinstance(queue, Queue):
                return queue
        return None

    def of_torch(self) -> Queue | None:
        """PyTorch's current stream, if it has started CUDA."""
        if self.torch_handle is None:
            torch = sys.modules.get("torch")
            if not (torch and hasattr(torch, "cuda") and torch.cuda.is_initialized()):
                return None
            # `torch.cuda.current_stream` takes longer than a launch.
            self.torch_handle = torch._C._cuda_getCurrentRawStream
        handle = self.torch_handle(self.context.number)
        if handle not in self.by_torch_handle:
            stream = sys.modules["torch"].cuda.current_stream(self.context.number)
            self.by_torch_handle.setdefault(handle, Queue(handle or DEFAULT, stream, of_torch=True))
        return self.by_torch_handle[handle]

    def of_cupy(self) -> Queue | None:
        cupy = sys.modules.get("cupy")
        if cupy is None or not hasattr(cupy, "cuda"):
            return None
        stream = cupy.cuda.get_current_stream(self.context.number)
        return Queue(stream.ptr, stream) if stream.ptr else self.default

    def current(self) -> Queue:
        """Where work goes that uses no other library's tensors."""
        if chosen_queues.get() and (chosen := self.chosen()):
            return chosen
        queue = self.of_torch() or self.default
        if queue.handle == DEFAULT and "cupy" in sys.modules:
            other = self.of_cupy() or queue
            return queue if other.handle == DEFAULT else other
        return queue

    def capturing(self, queue: Queue) -> bool:
        """Whether the library that owns this stream is recording it as a CUDA graph."""
        if queue.owner is None or queue.handle == DEFAULT:
            return False
        driver.check_process()
        result = self.context.cu.cuStreamIsCapturing(queue.handle)
        if result[0]:
            with self.context:
                result = self.context.cu.cuStreamIsCapturing(queue.handle)
        return bool(take("ask about a stream", result))

    def in_capture(self) -> bool:
        """Whether this thread is inside a library's capture."""
        return any(queue and self.capturing(queue) for queue in (self.of_torch(), self.of_cupy()))

    def follow(self, queue: Queue, others: Iterable[Queue]) -> None:
        """Hold `queue` back until the others have done all that they have now."""
        for other in (other for other in others if other != queue):
            inside, from_inside = self.capturing(queue), self.capturing(other)
            with self.context:
                if inside == from_inside:
                    event = self.marks.record(other)
                    self.hold(queue, event)
                    self.marks.spare.append(event)
                elif inside and (other.handle != DEFAULT or self._default_is_usable()):
                    # No event can cross the edge of a capture, so the host waits instead.
                    take("wait for a stream", self.context.cu.cuStreamSynchronize(other.handle))

    def _default_is_usable(self) -> bool:
        """Not while a stream that follows it by itself is being captured: that would end there.

        Asking the captured stream for its flags would end the capture too.
        """
        result = self.context.cu.cuStreamIsCapturing(DEFAULT)
        return result[0] != _BLOCKED_BY_CAPTURE and not take("ask about a stream", result)

    def hold(self, queue: Queue, event: int) -> None:
        take("order two streams", self.context.cu.cuStreamWaitEvent(queue.handle, event, 0))


class Clock:
    """Gives stamps their times. `check` raises any fault that has been reported."""

    def __init__(self, context: Context, check: Callable[[], None]) -> None:
        self.context, self.check, self.events = context, check, Events(context, 0)
        self._lock = threading.Lock()
        self._anchor: tuple[Stamp, float] | None = None

    def read(self, stamp: Stamp) -> float:
        cu = self.context.cu
        with self.context:
            take("wait for an event", cu.cuEventSynchronize(stamp.event))
            with self._lock:
                anchor, start = self._anchor = self._anchor or (stamp, 0.0)
                elapsed = (
                    take("time events", cu.cuEventElapsedTime(anchor.event, stamp.event)) / 1e3
                )
                if abs(elapsed) > _ANCHOR_SECONDS:
                    self._anchor = stamp, start + elapsed
        return float(start + elapsed)


class Stamp:
    def __init__(self, clock: Clock, queue: Queue) -> None:
        self._clock = clock
        self._seconds: float | None = None
        with clock.context:
            self.event = clock.events.record(queue)
        weakref.finalize(self, clock.events.spare.append, self.event)

    def done(self) -> bool:
        with self._clock.context:
            result = self._clock.context.cu.cuEventQuery(self.event)
        if result[0] != driver.NOT_READY:
            take("ask about an event", result)
        return not result[0]

    def seconds(self) -> float:
        if self._seconds is None:
            self._seconds = self._clock.read(self)
            self._clock.check()
        return self._seconds
