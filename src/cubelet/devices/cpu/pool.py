"""The threads that share a launch with its caller.

Each worker enters native code once and stays there, without the GIL. It looks for work for a
moment after each launch and then sleeps on one of CPython's own portable locks.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.resources
import os
from _thread import start_new_thread
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int64, c_void_p

from cubelet import host
from cubelet.devices.native.library import Library, keep_forever, permanent
from cubelet.errors import DeviceError

# About 100 microseconds of yielding: enough to bridge launches that follow one another.
_SPINS = 400
_MOST_THREADS = 1024

Share = Callable[[int, bytes, int, int], int | None]


class _Worker(ctypes.Structure):
    _fields_ = (("asleep", c_int64), ("lock", c_void_p), ("number", c_int64))


class _Pool(ctypes.Structure):
    _fields_ = (
        ("job", c_int64 * 10),
        ("count", c_int64),
        ("workers", ctypes.POINTER(_Worker)),
        ("spins", c_int64),
        ("functions", c_void_p * 4),
        # As many as pool.ll declares.
        ("homes", c_int64 * 16 * 32),
    )


def thread_count() -> int:
    text = os.environ.get("CUBELET_THREADS")
    if not text:
        return min(host.processors(), _MOST_THREADS)
    if not text.strip().isdecimal() or not 0 < int(text) <= _MOST_THREADS:
        raise DeviceError(
            f"CUBELET_THREADS must be a number from 1 to {_MOST_THREADS}, not {text!r}"
        )
    return int(text)


@functools.cache
def _library() -> Library:
    text = importlib.resources.files(__package__).joinpath("pool.ll").read_text()
    return permanent(text, "share", "serve")


def _start(threads: int) -> Share:
    library, workers = _library(), (_Worker * (threads - 1))()
    names = ("PyThread_acquire_lock", "PyThread_release_lock", "sched_yield", "free")
    pool = _Pool(count=len(workers), workers=workers, spins=_SPINS)
    pool.functions[:] = [host.c_function(name) for name in names]
    keep_forever(pool)
    new_lock = ctypes.PYFUNCTYPE(c_void_p)(host.c_function("PyThread_allocate_lock"))
    acquire = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int)(pool.functions[0])
    serve = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)(library.address("serve"))
    for number, worker in enumerate(workers, start=1):
        worker.lock, worker.number = new_lock(), number
        acquire(worker.lock, 0)
        try:
            start_new_thread(serve, (ctypes.addressof(pool), ctypes.addressof(worker)))
        except RuntimeError:
            break  # The launch is right with however many threads the system allows.
    share = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_char_p, c_int64, c_int64)
    return functools.partial(share(library.address("share")), ctypes.addressof(pool))


class Pool:
    """`share(kernel, arguments, total, grain)` runs a launch. The threads start with the first."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._reset()
        host.after_fork(self._reset)

    def _reset(self) -> None:
        self._started: Share | None = None
        self.share: Share = self._first

    def _first(self, kernel: int, arguments: bytes, total: int, grain: int) -> int | None:
        with host.back_end_lock:
            self.share = self._started = self._started or _start(self.threads)
        return self.share(kernel, arguments, total, grain)
