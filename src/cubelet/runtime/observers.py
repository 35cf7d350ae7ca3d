"""Lets a graph take launches in place of running them, a profile time them, and a tuner watch."""

from __future__ import annotations

import contextlib
import contextvars
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from cubelet.devices.device import Device
from cubelet.devices.work import Stamp, Step, Uses
from cubelet.errors import LaunchError
from cubelet.lang.trace import Dynamic

if TYPE_CHECKING:
    from cubelet.runtime.execution import Execution

# A launch that the device can repeat by itself, or one that needs the host around it.
Work: TypeAlias = Step | Callable[[], None]


@dataclass(frozen=True)
class Recorded:
    """`execution` and `storages` keep the memory that the work uses. Each has its address."""

    device: Device
    work: Work
    execution: Execution
    storages: Sequence[tuple[Dynamic, int]]


@dataclass(frozen=True)
class Timed:
    """A launch or a replay. `queued` is when the host began it, by `time.perf_counter`."""

    device: Device
    name: str
    queued: float
    start: Stamp
    end: Stamp


# Each open graph, profile, watcher or supervisor, in any thread. Generated launchers stand back.
active: list[object] = []
recording: contextvars.ContextVar[list[Recorded] | None] = contextvars.ContextVar(
    "recording", default=None
)
profiles: list[Callable[[Timed], None]] = []
# Called before each timed launch. That is where to read stamps: a fault then stops the launch.
preludes: list[Callable[[Device], None]] = []
# Each is shown every launch that is about to run.
watchers: contextvars.ContextVar[tuple[Callable[[Execution], None], ...]] = contextvars.ContextVar(
    "watchers", default=()
)
# What records a call of the library. It is told of each launch, and spoilt by a read.
tape: contextvars.ContextVar[Dynamic] = contextvars.ContextVar("tape", default=None)
# What takes the thread's launches only to compile them.
rehearsal: contextvars.ContextVar[Dynamic] = contextvars.ContextVar("rehearsal", default=None)


class Rehearsed(Exception):
    """Something tried to read what a launch that was only rehearsed would have written."""


def withholds_launches() -> bool:
    """Whether this thread's launches are taken in without being run."""
    return recording.get() is not None or rehearsal.get() is not None


def refuse_reading() -> None:
    if rehearsal.get() is not None:
        raise Rehearsed
    if (recorder := tape.get()) is not None:
        recorder.spoilt = True
    if recording.get() is not None:
        raise LaunchError(
            "an array cannot be read while a graph is recorded, since no launch has run",
            "read it before the graph, or after graph.replay()",
        )


def announce(execution: Execution) -> None:
    for watch in watchers.get():
        watch(execution)


@contextlib.contextmanager
def watching(
    profile: Callable[[Timed], None], prelude: Callable[[Device], None] = lambda _: None
) -> Iterator[None]:
    """Time the launches of every thread."""
    preludes.append(prelude)
    profiles.append(profile)
    active.append(profile)
    try:
        yield
    finally:
        active.remove(profile)
        profiles.remove(profile)
        preludes.remove(prelude)


def perform(device: Device, name: str, uses: Uses, run: Callable[[], None]) -> None:
    """Call `run`, which queues work on the device and nothing else."""
    if not profiles:
        return run()
    for prelude in list(preludes):
        prelude(device)
    timed = Timed(device, name, time.perf_counter(), *device._around(run, uses))
    for profile in list(profiles):
        profile(timed)
