"""Starts the CUDA driver, and turns its statuses into errors.

Handles are kept as plain integers. A forked child never calls the driver.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from cubelet import host
from cubelet.errors import DeviceError
from cubelet.targets.cuda import nvrtc

# cuda-bindings is optional, so what it returns cannot be named in annotations.
Result: TypeAlias = Any

OUT_OF_MEMORY, NOT_READY = 2, 600
_NOT_INITIALISED, _NO_DEVICE = 3, 100
# After any of these the context is unusable: bad addresses and instructions, and the watchdog.
_FATAL = frozenset({700, 702, 710, 714, 715, 716, 717, 718, 719})
# The first driver release that runs the code of each major version of CUDA.
_RELEASES = {12: 525, 13: 580}
_LEGACY_DEFAULT_STREAM = 1
_SPAWN = "use the 'spawn' start method: multiprocessing.get_context('spawn')"

_started = False
# Not empty in a forked child. It is a list so that a launch can test it at no cost.
forked: list[bool] = []


def check_process() -> None:
    if forked:
        raise DeviceError(
            "CUDA cannot be used in a process forked from one that started it", _SPAWN
        )


@functools.cache
def _start() -> Result:
    global _started
    cu = nvrtc.bindings("driver")
    try:
        (status,), (_, version) = cu.cuInit(0), cu.cuDriverGetVersion()
    except (OSError, RuntimeError):
        raise DeviceError(
            "no NVIDIA driver was found", "install the driver for your card; no toolkit is needed"
        ) from None
    _started = True
    if status == _NOT_INITIALISED:
        raise DeviceError("CUDA could not start, as happens after a fork of its process", _SPAWN)
    if status == _NO_DEVICE:
        raise DeviceError(
            "the NVIDIA driver found no card", "see whether CUDA_VISIBLE_DEVICES hides it"
        )
    if status:
        raise DeviceError(f"CUDA could not start ({status.name})", "see what nvidia-smi says")
    needed = nvrtc.version()[0]
    if version // 1000 < needed:
        release = f" to release {_RELEASES[needed]} or later" if needed in _RELEASES else ""
        raise DeviceError(
            f"the NVIDIA driver runs CUDA {version // 1000}.{version % 1000 // 10}, which is too "
            f"old for the NVRTC {needed} that is installed",
            f"update the driver{release}, or use the vulkan device",
        )
    return cu


def api() -> Result:
    """The module `cuda.bindings.driver`, with the driver started."""
    check_process()
    return _start()


def error(status: int, action: str) -> DeviceError:
    """`action` completes "CUDA could not ..."."""
    name = api().CUresult(status).name
    if status in _FATAL:
        return DeviceError(
            f"the CUDA device was lost ({name})",
            "an unchecked kernel, or another library's, may have gone out of bounds or run past "
            "the system's time limit; the device is usable again in a new process",
        )
    if status == OUT_OF_MEMORY:
        return DeviceError(
            f"the CUDA device has too little memory left to {action}",
            "free some arrays, and call device.release_memory() or torch.cuda.empty_cache()",
        )
    return DeviceError(f"CUDA could not {action} ({name})")


def take(action: str, results: Result) -> Result:
    """What a call gave beside its status: the first value, or None."""
    if results[0]:
        raise error(results[0], action)
    return results[1] if len(results) > 1 else None


def address(name: str, version: int) -> int:
    found = api().cuGetProcAddress(name.encode(), version, _LEGACY_DEFAULT_STREAM)
    return int(take(f"find {name}", found))


def direct(name: str, version: int) -> Callable[..., int]:
    """A driver function that takes pointers as they are, for a fraction of the bindings' cost."""
    return ctypes.CFUNCTYPE(ctypes.c_int)(address(name, version))


def _after_fork() -> None:
    if _started:
        forked.append(True)
        host.skip_native_exit_handlers()


host.after_fork(_after_fork)
