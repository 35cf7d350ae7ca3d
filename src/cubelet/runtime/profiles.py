"""Times every launch in a block.

Stamps use a device's resources, so they are turned into numbers as the block runs. Reading one
may raise a kernel's fault, which is raised only once: the stamp is kept, and read again later.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from time import perf_counter
from typing import Self, TextIO, TypeAlias

from cubelet.devices import deferred
from cubelet.devices.device import Device
from cubelet.errors import DeviceError, Error, KernelFault, LaunchError
from cubelet.lang.values.runtime import describe
from cubelet.runtime import observers, reports, traces
from cubelet.runtime.observers import Timed
from cubelet.runtime.reports import KernelTime, Sample
from cubelet.runtime.tracebacks import entry_point

# With this many launches unread on a device, those that have ended are read.
_MANY_UNREAD = 256
# With this many, the host waits for the oldest.
_MOST_UNREAD = 1024

_Path: TypeAlias = str | os.PathLike[str]
# A launch, the thread that made it, and when that went on.
_Unread: TypeAlias = tuple[Timed, tuple[int, str], float]


class Profile:
    """The launches of every thread inside `with cb.profile() as profile:`."""

    __module__ = "cubelet"

    def __init__(self, trace: _Path | None = None, show: bool = True) -> None:
        self._trace, self._show = None if trace is None else _destination(trace), show
        self._process = os.getpid()
        self._began: float | None = None
        self._watching = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._unread: dict[Device, deque[_Unread]] = {}
        self._samples: list[Sample] = []

    def __repr__(self) -> str:
        count = len(self._samples) + sum(map(len, list(self._unread.values())))
        return f"<cubelet profile of {count} launch{'es' * (count != 1)}>"

    @entry_point
    def __enter__(self) -> Self:
        if self._began is not None:
            raise LaunchError("a profile is taken only once", "call cb.profile() again")
        deferred.finish()
        self._began = perf_counter()
        self._watching.enter_context(observers.watching(self._add, self._catch_up))
        return self

    @entry_point
    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        with self._watching:
            deferred.finish()
        if os.getpid() != self._process:
            return  # A forked child must not write over its parent's report.
        errors = self._finish()
        if self._show:
            self.show()
        try:
            if self._trace is not None:
                self.save(self._trace)
        except Error as error:
            errors.append(error)
        _raise(errors, failure if isinstance(failure, Exception) else None)

    @property
    @entry_point
    def kernels(self) -> list[KernelTime]:
        """A row for each kernel on each device, the longest first. It waits for the launches."""
        _raise(self._finish())
        return reports.totals(list(self._samples))

    @entry_point
    def show(self, file: TextIO | None = None) -> None:
        """Print `kernels` as a table."""
        reports.show(self.kernels, file)

    @entry_point
    def save(self, path: _Path) -> None:
        """Write a trace in Chrome's JSON format, which Perfetto opens."""
        path = _destination(path)
        _raise(self._finish())
        try:
            with open(path, "w", encoding="utf-8") as file:
                traces.write(list(self._samples), self._began or 0.0, file)
        except OSError as error:
            raise Error(f"the trace could not be written: {error}", "choose another file") from None

    def _add(self, timed: Timed) -> None:
        thread = threading.get_native_id(), threading.current_thread().name
        self._unread.setdefault(timed.device, deque()).append((timed, thread, perf_counter()))

    def _catch_up(self, device: Device) -> None:
        unread = self._unread.get(device)
        # If the lock is taken, another thread is doing this.
        if unread and len(unread) >= _MANY_UNREAD and self._lock.acquire(blocking=False):
            try:
                while unread and (len(unread) >= _MOST_UNREAD or unread[0][0].end.done()):
                    self._read(unread)
            finally:
                self._lock.release()

    def _read(self, unread: deque[_Unread]) -> None:
        timed, thread, returned = unread[0]
        end, start = timed.end.seconds(), timed.start.seconds()
        unread.popleft()
        self._samples.append(
            Sample(timed.name, timed.device, thread, timed.queued, returned, start, max(start, end))
        )

    def _finish(self) -> list[Error]:
        """Read every stamp that can be read, and give the errors that came up."""
        errors: list[Error] = []
        with self._lock:
            for unread in list(self._unread.values()):
                while unread:
                    try:
                        self._read(unread)
                    except KernelFault as fault:
                        errors.append(fault)
                    except DeviceError as error:
                        errors.append(error)
                        unread.clear()
        return errors


@entry_point
def profile(trace: _Path | None = None, *, show: bool = True) -> Profile:
    """`with cb.profile():` times every launch inside it, and then prints a table per kernel.

    `trace` names a file to write for Perfetto. `show=False` prints nothing.
    """
    return Profile(trace, show)


def _raise(errors: list[Error], failure: Exception | None = None) -> None:
    """Raise the first, unless a `failure` is on its way out. The rest become its notes."""
    first = failure or (errors[0] if errors else None)
    if first is None:
        return
    for error in errors:
        if error is not first and str(error) != str(first):
            first.add_note(f"The profile also met a {type(error).__name__}: {error}")
    if failure is None:
        raise first


def _destination(path: object) -> str:
    """Absolute, since the program may change its folder, and checked before a long run."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"a trace goes to a file's path, not to {describe(path)}")
    whole: str = os.path.abspath(path)
    if os.path.isdir(whole):
        raise Error(f"the trace cannot go to {whole}, which is a folder", "name a file in it")
    if not os.path.isdir(folder := os.path.dirname(whole)):
        raise Error(f"there is no folder {folder} for the trace", "create it first")
    return whole
