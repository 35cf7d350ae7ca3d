"""Lets Ctrl-C stop a launch on the main thread.

Python's handlers wait for native code to return. So a native one stands in front of Python's own,
and sets a flag that kernels look at. It does so only while Ctrl-C means `KeyboardInterrupt`: a
program that handles the signal itself may go on, and needs its launch finished.
"""

from __future__ import annotations

import ctypes
import functools
import signal
import struct
from ctypes import c_int32, c_void_p
from typing import NamedTuple

from cubelet import host
from cubelet.devices.native.library import permanent
from cubelet.host import ctrl_c

_HANDLER = """
@stop = global i32 0
@pythons = global ptr null

define void @handle(i32 %number) {
  %pythons = load ptr, ptr @pythons
  call void %pythons(i32 %number)
  store atomic i32 1, ptr @stop seq_cst, align 4
  ret void
}
"""
_zero = c_int32()
# The address of a flag that is never set, as a kernel takes it.
NEVER = struct.pack("<Q", ctypes.addressof(_zero))


class _Watch(NamedTuple):
    handler: int
    stop: c_int32
    packed: bytes


@functools.cache
def _watch() -> _Watch:
    with host.back_end_lock:
        library = permanent(_HANDLER, "handle", "stop", "pythons")
    c_void_p.from_address(library.address("pythons")).value = ctrl_c.pythons_handler()
    handler, stop = library.address("handle"), library.address("stop")
    ctrl_c.own_handlers.add(handler)
    return _Watch(handler, c_int32.from_address(stop), struct.pack("<Q", stop))


def flag() -> bytes:
    """The address of the flag for a launch that this thread is about to make."""
    if not ctrl_c.gets_signals():
        return NEVER
    handler, stop, packed = _watch()
    stop.value = 0
    # Any `signal.signal` displaces the handler, and a notebook calls that for each cell.
    if (current := ctrl_c.native_handler(ctrl_c.SIGINT)) != handler:
        raises = signal.getsignal(ctrl_c.SIGINT) is signal.default_int_handler
        if not raises or current != ctrl_c.pythons_handler():
            return NEVER
        ctrl_c.set_native_handler(ctrl_c.SIGINT, handler)
    return packed
