"""Everything that depends on the operating system or on the interpreter's internals."""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import os
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

HUGE_BYTES = 4 << 20

# The names that the Vulkan loader may have, the usual one first.
VULKAN_LOADERS = {
    "win32": ("vulkan-1.dll",),
    "darwin": (
        "libvulkan.1.dylib",
        "/opt/homebrew/lib/libvulkan.1.dylib",
        "/usr/local/lib/libvulkan.1.dylib",
        "libMoltenVK.dylib",
    ),
}.get(sys.platform, ("libvulkan.so.1", "libvulkan.so"))


def _cgroup_quota(
    root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")
) -> float:
    """The processors' worth of time that this process's control groups allow."""
    folders = [root, root / "cpu"]
    try:
        for line in own.read_text().splitlines():
            group = Path(line.rpartition(":")[2].lstrip("/"))
            parts = (group, *group.parents)
            folders += [top / part for top in (root, root / "cpu") for part in parts]
    except OSError:
        pass
    quota = math.inf
    for folder in folders:
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            try:
                allowed, period = (
                    int(n) for name in names for n in (folder / name).read_text().split()
                )
            except (OSError, ValueError):
                continue
            quota = min(quota, allowed / period) if min(allowed, period) > 0 else quota
    return quota


def processors() -> int:
    """How many threads this process can keep busy."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(count or 1, _cgroup_quota())))


def memory_bytes(root: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's memory, or the container's limit if that is lower."""
    limits = [sys.maxsize]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        try:
            limits.append(int((root / name).read_text()))
        except (OSError, ValueError):
            continue
    return min(limits)


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Large new memory is otherwise slowest to touch. NumPy asks for this too; PyTorch does not."""
    if nbytes >= HUGE_BYTES and (advise := _madvise()) is not None:
        lead = -address % mmap.PAGESIZE
        advise(address + lead, nbytes - lead, mmap.MADV_HUGEPAGE)


@functools.cache
def _madvise() -> Callable[[int, int, int], int] | None:
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function


def after_fork(reset: Callable[[], None]) -> None:
    """Have `reset` called in the child of every fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def skip_native_exit_handlers() -> None:
    """End this process, when it exits, without the handlers that C libraries have so far set.

    A forked child has a GPU driver's handlers but not its threads, and would hang in them.
    """
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    if library is not None and hasattr(library, "on_exit"):
        # They run last to first, and the first argument of this one is the exit status.
        library.on_exit(library._exit, None)
        library["__cxa_atexit"](library.fflush, None, None)


def fork_lock() -> threading.RLock:
    """A lock that a fork waits for, so that no child inherits half-finished work.

    Its holder must not run a user's code, which might itself wait for the forking thread.
    """
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


# Held while a back end is imported, opened, or compiles or loads code.
back_end_lock = fork_lock()


def c_function(name: str) -> int:
    """The address of a function of the C library or of Python's C API."""
    library: ctypes.CDLL
    if name.startswith("Py"):
        library = ctypes.pythonapi
    elif sys.platform == "win32":
        library = ctypes.CDLL("kernel32" if name == "sched_yield" else "ucrtbase")
        name = "SwitchToThread" if name == "sched_yield" else name
    else:
        library = ctypes.CDLL(None)
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def calls_machine_code() -> bool:
    """Whether generated code can be a built-in function, and read objects at their `id`."""
    return sys.implementation.name == "cpython" and ctypes.sizeof(ctypes.c_void_p) == 8


def array_words() -> Sequence[int] | None:
    """A view in which `[id(array) >> 3]` is a NumPy array's data address, if that holds here.

    The address is the first field of NumPy's array struct, which is part of its stable ABI.
    Reading it this way takes a twentieth of the time of `array.ctypes.data`.
    """
    if not calls_machine_code():
        return None
    everything = (ctypes.c_char * (1 << 57)).from_address(object.__basicsize__)
    words, sample = memoryview(everything).cast("B").cast("Q"), np.empty(3)[1:]
    return words if words[id(sample) >> 3] == sample.ctypes.data else None


def environment_watcher(name: str) -> Callable[[], object]:
    """A quick function whose result changes when an environment variable does."""
    data = getattr(os.environ, "_data", None)
    if isinstance(data, dict):
        return functools.partial(data.get, os.environ.encodekey(name))
    return functools.partial(os.environ.get, name)
