"""Compiles many kernels at once, by going through their launches without making them.

Python writes each kernel's code in turn, while other threads run the native compiler on the last.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

from cubelet import host
from cubelet.devices.device import Device
from cubelet.runtime import observers
from cubelet.runtime.compiling import compilation
from cubelet.runtime.specialisation import Specialisation


class _Rehearsal:
    def __init__(self, threads: Executor) -> None:
        self.threads = threads
        self.loads: dict[tuple[Specialisation, int], Callable[[], None]] = {}

    def compile(self, special: Specialisation, met: int, device: Device) -> None:
        if (special, met) not in self.loads:
            self.loads[special, met] = special.begin_program(met, device, self.threads)


@contextlib.contextmanager
def rehearsing() -> Iterator[None]:
    """No launch inside it runs, so a read of any result ends it early, and quietly."""
    threads = ThreadPoolExecutor(host.processors(), "cubelet-compiler")
    token = observers.rehearsal.set(rehearsal := _Rehearsal(threads))
    observers.active.append(rehearsal)
    try:
        with contextlib.suppress(observers.Rehearsed):
            yield
        threads.shutdown()
    finally:
        observers.active.remove(rehearsal)
        observers.rehearsal.reset(token)
        # After Ctrl-C, what is being compiled goes on to the disk cache, and nobody waits for it.
        threads.shutdown(wait=False, cancel_futures=True)
    with compilation():
        for load in rehearsal.loads.values():
            load()
