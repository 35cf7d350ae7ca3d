"""Imports wgpu on first use, and lists its adapters.

A forked child inherits neither the driver's threads nor its mappings, so it never calls wgpu,
not even to release what it inherited.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import sys
import threading
import weakref
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

from cubelet import host
from cubelet.errors import DeviceError

# wgpu is optional, so its objects cannot be named in annotations.
Handle: TypeAlias = Any
T = TypeVar("T")
_Replies: TypeAlias = SimpleQueue[memoryview | Exception]

_PREFERENCE = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}
_owned: weakref.WeakSet[object] = weakref.WeakSet()
_started = _forked = False


def check_process() -> None:
    if _forked:
        raise DeviceError(
            "WebGPU cannot be used in a process forked from one that had started it",
            hint="use the 'spawn' start method: multiprocessing.get_context('spawn')",
        )


def owned(handle: T) -> T:
    """Note an object of wgpu's that outlives the call that made it."""
    _owned.add(handle)
    return handle


@functools.cache
def wgpu() -> Handle:
    # wgpu asks for the Vulkan loader by its usual name, and gets one that is already loaded.
    if loader := os.environ.get("CUBELET_VULKAN_LOADER"):
        with contextlib.suppress(OSError):
            ctypes.CDLL(loader)
    try:
        importlib.import_module("wgpu.backends.wgpu_native")
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(
            f"the webgpu device needs the wgpu package: {error}", "pip install 'cubelet[webgpu]'"
        ) from None
    return sys.modules["wgpu"]


def tick_seconds(queue: Handle) -> float:
    """wgpu's timestamps are in the driver's own ticks, and only its C interface has their size."""
    nanoseconds: float = _native().lib.wgpuQueueGetTimestampPeriod(queue._internal)
    return nanoseconds * 1e-9


def idle(device: Handle) -> bool:
    """Whether all submitted work has finished. Only the C interface tells without waiting."""
    native = _native()
    return bool(native.lib.wgpuDevicePoll(device._internal, False, native.ffi.NULL))


class Reader:
    """Reads buffers on a thread of its own, where Ctrl-C does not arrive.

    wgpu waits on a `threading.Event`. An exception there can leave the event's lock held, and
    wgpu's polling thread then waits for that lock for ever. A `SimpleQueue` has no such lock.
    """

    def __init__(self, queue: Handle) -> None:
        self._queue = queue
        self._requests = SimpleQueue[tuple[Handle, int, int, _Replies]]()
        threading.Thread(target=self._serve, name="cubelet-webgpu", daemon=True).start()

    def read(self, buffer: Handle, offset: int, nbytes: int) -> memoryview:
        replies: _Replies = SimpleQueue()
        self._requests.put((buffer, offset, nbytes, replies))
        if isinstance(reply := replies.get(), Exception):
            raise reply
        return reply

    def _serve(self) -> None:
        while True:
            self._answer(*self._requests.get())

    def _answer(self, buffer: Handle, offset: int, nbytes: int, replies: _Replies) -> None:
        try:
            replies.put(self._queue.read_buffer(buffer, offset, nbytes))
        except Exception as error:
            replies.put(error)


def _native() -> Handle:
    return sys.modules["wgpu.backends.wgpu_native"]


def adapters() -> list[Handle]:
    """The best first. Those that go through OpenGL lack too much, and are left out."""
    check_process()
    found = _enumerate()
    if not found:
        raise DeviceError(
            "wgpu found no adapter", "install a Vulkan, Metal or Direct3D 12 driver for your GPU"
        )
    return found


@functools.cache
def _enumerate() -> list[Handle]:
    global _started
    gpu, _started = wgpu().gpu, True
    # Merely loading an OpenGL driver can crash a forked child at its exit. If the program has
    # started wgpu itself, it is too late to choose.
    with contextlib.suppress(RuntimeError):
        extras = importlib.import_module("wgpu.backends.wgpu_native.extras")
        extras.set_instance_extras(backends=["Primary"])
    found = [owned(adapter) for adapter in gpu.enumerate_adapters_sync()]
    usable = [each for each in found if each.info["backend_type"] in ("Vulkan", "Metal", "D3D12")]
    return sorted(usable, key=lambda each: _PREFERENCE.get(each.info["adapter_type"], 2))


def _after_fork() -> None:
    global _forked
    _forked = _started
    if _started:
        host.skip_native_exit_handlers()
    for handle in list(_owned):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))


host.after_fork(_after_fork)
