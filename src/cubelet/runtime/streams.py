"""Streams, whose launches may overlap, and the events that mark a place in one."""

from __future__ import annotations

from typing import Self

from cubelet.devices import deferred
from cubelet.devices.device import Device, chosen_queues
from cubelet.errors import LaunchError
from cubelet.lang.values.runtime import describe
from cubelet.runtime import observers, placement
from cubelet.runtime.tracebacks import entry_point


def _refuse_in_graph(what: str) -> None:
    if observers.recording.get() is not None:
        raise LaunchError(
            f"{what} cannot be part of a graph", "use it around graph.replay() instead"
        )


class Event:
    """Marks the end of what has been launched so far on a device's current stream."""

    __module__ = "cubelet"

    @entry_point
    def __init__(self, device: Device | str | None = None) -> None:
        _refuse_in_graph("an event")
        self.device = placement.device(device)
        deferred.finish()
        self._stamp = self.device._stamp()

    def __repr__(self) -> str:
        return f"<cubelet event on {self.device}>"

    @entry_point
    def done(self) -> bool:
        """Whether the device has got this far. It does not wait."""
        return self._stamp.done()

    @entry_point
    def sync(self) -> None:
        """Wait until it has."""
        self._stamp.seconds()

    @entry_point
    def since(self, earlier: Event) -> float:
        """The seconds from another event of the same device to this one. It waits for both."""
        if _event(earlier).device is not self.device:
            raise LaunchError(f"{earlier.device} and {self.device} do not share a clock")
        return self._stamp.seconds() - earlier._stamp.seconds()


def _event(value: object) -> Event:
    if not isinstance(value, Event):
        raise LaunchError(f"this takes a cb.Event, not {describe(value)}")
    return value


class Stream:
    """Inside `with stream:` its device is the default, and launches there go on this stream.

    Launches on different streams may overlap, unless one writes an array that the other uses.
    """

    __module__ = "cubelet"

    @entry_point
    def __init__(self, device: Device | str | None = None) -> None:
        self.device = placement.device(device)
        self._queue = self.device._new_queue()

    def __repr__(self) -> str:
        return f"<cubelet stream on {self.device}>"

    def __enter__(self) -> Self:
        deferred.finish()
        self.device.__enter__()
        chosen_queues.set((*chosen_queues.get(), (self.device, self._queue)))
        return self

    def __exit__(self, *_: object) -> None:
        chosen_queues.set(chosen_queues.get()[:-1])
        self.device.__exit__()
        deferred.finish()

    @entry_point
    def record(self) -> Event:
        """An event at the end of this stream's launches so far."""
        with self:
            return Event(self.device)

    @entry_point
    def wait(self, event: Event) -> None:
        """Hold this stream's later launches back until the event is done."""
        _refuse_in_graph("a wait")
        if _event(event).device is not self.device:
            return event.sync()
        with self:
            self.device._follow(event._stamp)

    @entry_point
    def sync(self) -> None:
        """Wait for this stream's launches so far."""
        self.record().sync()
