"""Keeps threads that have called the driver from ending while it destroys a device or an instance.

NVIDIA's driver (580) cleans up after each such thread as it ends, and the two can deadlock.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cubelet import host

# Nothing portable says when a thread that has left Python has ended, so it gets this long.
_ENDING_SECONDS = 0.05
# A fork can leave a held thread behind.
_MOST_SECONDS = 2

_lock = host.fork_lock()
# A list, because `append` and `pop` are atomic and `+=` is not.
_held: list[None] = []
_all_ended = 0.0


class _Farewell:
    """It is dropped by its own thread, just before the driver hears of that thread's end."""

    def __del__(self, finalising: Callable[[], bool] = sys.is_finalizing) -> None:
        global _all_ended
        if not finalising():
            _held.append(None)
            with _lock:
                _all_ended = time.monotonic() + _ENDING_SECONDS
                _held.pop()


class _Caller(threading.local):
    def __init__(self) -> None:
        self.farewell = _Farewell()


_caller = _Caller()


def enrol() -> object:
    """For each thread, before it calls the driver."""
    return _caller.farewell


@contextmanager
def alone() -> Iterator[None]:
    """Threads held meanwhile end before this does, since the driver may be unloaded next."""
    with _lock:
        _let_end()
        yield
    deadline = time.monotonic() + _MOST_SECONDS
    while _held and time.monotonic() < deadline:
        time.sleep(0.001)
    _let_end()


def _let_end() -> None:
    time.sleep(max(_all_ended - time.monotonic(), 0))
