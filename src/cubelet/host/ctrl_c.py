"""The native handler of Ctrl-C, and a way to hold Ctrl-C back while llvmlite runs.

A handler that another library has installed is left alone, since it could not be put back.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import signal
import threading
from collections.abc import Iterator
from ctypes import c_int, c_void_p
from types import FrameType

from cubelet import host

SIGINT = int(signal.SIGINT)
native_handler = ctypes.PYFUNCTYPE(c_void_p)(host.c_function("PyOS_getsig"))
set_native_handler = ctypes.PYFUNCTYPE(c_void_p, c_int, c_void_p)(host.c_function("PyOS_setsig"))
# Cubelet's native handlers, which it installs again whenever it needs them.
own_handlers: set[int] = set()


def gets_signals() -> bool:
    return threading.get_ident() == threading.main_thread().ident


@functools.cache
def pythons_handler() -> int:
    """The C function behind all of Python's handlers, as seen on a signal that nothing uses.

    It is 0 where Python can have none, as in a subinterpreter.
    """
    for number in sorted(map(int, signal.valid_signals()), reverse=True):
        if signal.getsignal(number) == signal.SIG_DFL and not native_handler(number):
            with contextlib.suppress(OSError, ValueError):
                signal.signal(number, signal.default_int_handler)
                found: int = native_handler(number)
                signal.signal(number, signal.SIG_DFL)
                return found
    return 0


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """An exception at the wrong place in llvmlite makes it free an object twice."""
    handler, frames = signal.getsignal(SIGINT), list[FrameType | None]()
    if not (
        callable(handler)
        and gets_signals()
        and native_handler(SIGINT) in (pythons_handler(), *own_handlers)
    ):
        yield
        return
    try:
        signal.signal(SIGINT, lambda _, frame: frames.append(frame))
        yield
    finally:
        signal.signal(SIGINT, handler)
        if frames:
            handler(SIGINT, frames[0])
