"""Launches on the host's processors. They use host memory in place and return when done."""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_int64, c_void_p

from cubelet import host
from cubelet.devices.cpu import interrupts
from cubelet.devices.cpu.pool import Pool, thread_count
from cubelet.devices.device import CompilingDevice, Device
from cubelet.devices.native.library import Library
from cubelet.devices.work import Faults, Uses
from cubelet.errors import DeviceError, Error
from cubelet.targets.llvm.kernel import NO_MEMORY, STOPPED
from cubelet.targets.llvm.machine import host_machine
from cubelet.targets.llvm.memory import RECORD_BYTES
from cubelet.targets.llvm.target import CpuTarget
from cubelet.targets.target import Artifact

_Kernel = ctypes.CFUNCTYPE(c_void_p, c_char_p, c_int64, c_int64)


class _Program:
    def __init__(self, artifact: Artifact, pool: Pool) -> None:
        self._library = Library(artifact.code, "kernel", "first")
        self._address = self._library.address("kernel")
        self._kernel, self._pool = _Kernel(self._address), pool
        # With no argument types, ctypes passes bytes and an int as they are, in half the time.
        self._first = ctypes.CFUNCTYPE(c_void_p)(self._library.address("first"))
        self._alone, self._grain = artifact.facts["alone"], artifact.facts["grain"]
        self._stops, self._brief = artifact.facts["stops"], artifact.facts["brief"]

    def launch(
        self, arguments: bytes, extents: tuple[int, ...], count: int, faults: Faults, uses: Uses
    ) -> None:
        if self._stops:
            arguments += interrupts.NEVER if count <= self._brief else interrupts.flag()
        if count <= self._alone:
            record = self._first(arguments, count)
        elif self._pool.threads == 1:
            record = self._kernel(arguments, 0, count)
        else:
            record = self._pool.share(self._address, arguments, count, self._grain)
        if record:
            raise _error(record, faults)


def _error(record: int, faults: Faults) -> Error | KeyboardInterrupt:
    if record == STOPPED:
        # Python has raised its own by now, unless that was swallowed, as in a finaliser.
        return KeyboardInterrupt()
    if record == NO_MEMORY:
        return DeviceError(f"there is no memory left for the arrays of kernel '{faults.kernel}'")
    site, *words = (c_int64 * (RECORD_BYTES // 8)).from_address(record)
    ctypes.CFUNCTYPE(None, c_void_p)(host.c_function("free"))(record)
    return faults.error(site - 1, words)


class CpuDevice(CompilingDevice):
    forward_progress = True
    _dlpack_type = 1
    _launches_quickly = True

    def __init__(self) -> None:
        machine, self._pool = host_machine(), Pool(thread_count())
        threads = self._pool.threads
        description = f"{machine.cpu}, {threads} thread{'s' * (threads > 1)}"
        super().__init__("cpu", description, CpuTarget(machine), None)
        self.processors = threads

    def _sync(self) -> None:
        """Every launch has finished by the time it returns."""

    def _load(self, artifact: Artifact) -> _Program:
        return _Program(artifact, self._pool)


def count_devices() -> int:
    return 1


def open_device(number: int) -> Device:
    if number:
        raise DeviceError(
            f"there is no device cpu:{number}", "all processors are the one device 'cpu'"
        )
    return CpuDevice()
