"""The `vulkan` device: launches on a context, and the faults that they report."""

from __future__ import annotations

import ctypes
import dataclasses
import struct
import threading
from collections.abc import Callable, Sequence

from cubelet.devices.device import CompilingDevice, Device, MemoryUsage
from cubelet.devices.faults import MOST_UNSYNCED, recorded_fault, report_at_exit
from cubelet.devices.memory import BufferMemory
from cubelet.devices.vulkan.adapter import Adapter, adapters
from cubelet.devices.vulkan.context import Context
from cubelet.devices.vulkan.pipeline import Pipeline
from cubelet.devices.vulkan.probe import inexact_conversions
from cubelet.devices.vulkan.recording import Dispatch
from cubelet.devices.work import NO_USES, Faults, Stamp, Step, Uses
from cubelet.errors import DeviceError, debugging
from cubelet.ir.products import MatrixHardware
from cubelet.passes.reporting import RECORD_WORDS
from cubelet.passes.widening import Tiling
from cubelet.targets.spirv.header import pack_header
from cubelet.targets.spirv.profile import EMULATED, Profile
from cubelet.targets.spirv.target import VulkanTarget
from cubelet.targets.target import Artifact


def profile_of(adapter: Adapter) -> Profile:
    independent = adapter.denorm_independence == adapter.rounding_independence == "all"
    limits = (
        adapter.subgroup_size,
        adapter.max_cube_dim,
        adapter.shared_bytes,
        adapter.push_constant_bytes,
    )
    matrices = MatrixHardware(
        fixed=adapter.fixed_matrices,
        flexible=adapter.flexible_matrices,
        longest_side=adapter.longest_matrix_side,
        reserved_bytes=adapter.matrix_shared_bytes,
    )
    profile = Profile(adapter.features, independent, *limits, matrices=matrices)
    if adapter.kind == "software":
        # Mesa's ignores the conditions of branches nested more than 80 deep, and takes a
        # subgroup's barrier for the whole workgroup's.
        return dataclasses.replace(profile, max_nesting=70, lockstep=True, speculates=True)
    return profile


class _FaultRecord:
    """The first fault since the last was raised, in memory that the host polls."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.claim, self.record = context.allocate(4), context.allocate_mapped(4 * RECORD_WORDS)
        context.zero(self.claim)
        self.words = (ctypes.c_uint32 * RECORD_WORDS).from_address(self.record.pointer)
        self.kernels: dict[int, Faults] = {}
        # Held while a launch is recorded, so that a sync knows which kernels it has waited for.
        self.lock = threading.RLock()

    def sync(self) -> None:
        with self._context.calling, self.lock:
            self._context.sync()
            kernels, self.kernels = self.kernels, {}
            if not self.words[0]:
                return
            words = list(self.words)
            ctypes.memset(self.words, 0, ctypes.sizeof(self.words))
            self._context.zero(self.claim)
        raise recorded_fault(words, kernels)

    def poll(self) -> None:
        """Raise a fault that has already been recorded."""
        with self._context.calling:
            if self.words[0]:
                self.sync()


class _Program:
    def __init__(self, context: Context, faults: _FaultRecord, artifact: Artifact) -> None:
        self._context, self._faults, facts = context, faults, artifact.facts
        self._pipeline, self._indirect = context.pipeline(artifact.code), facts["indirect"]
        self._tiling = Tiling.from_facts(facts)
        self._tables = context.allocate(len(artifact.tables)) if artifact.tables else None
        if self._tables is not None:
            data = ctypes.create_string_buffer(artifact.tables)
            context.upload(self._tables, 0, ctypes.addressof(data), len(artifact.tables))
        self._addresses = (
            faults.claim.address,
            faults.record.address,
            self._tables.address if self._tables else 0,
        )

    def launch(
        self, arguments: bytes, extents: tuple[int, ...], count: int, faults: Faults, uses: Uses
    ) -> None:
        context, record = self._context, self._faults
        with context.calling, record.lock:
            if record.words[0] or len(record.kernels) > MOST_UNSYNCED:
                record.sync()
            record.kernels[faults.number] = faults
            self.split(arguments, extents, count, faults, context.dispatch)

    def split(
        self,
        arguments: bytes,
        extents: tuple[int, ...],
        count: int,
        faults: Faults,
        dispatch: Callable[[Pipeline, bytes, int, object], None],
    ) -> None:
        """Turn a launch into dispatches that are within the device's limits."""
        cubes = self._tiling.cubes(extents) if self._tiling else count
        most = self._context.adapter.max_group_count
        for first in range(0, cubes, most):
            push = (
                pack_header(*self._addresses, first & 0xFFFFFFFF, first >> 32, faults.number, 0)
                + arguments
            )
            stash = self._context.stash(push) if self._indirect else None
            push = struct.pack("<Q", stash.address) if stash else push
            dispatch(self._pipeline, push, min(cubes - first, most), stash)


class _Sequence:
    """Steps in a command buffer. Their programs hold the tables that it reads."""

    def __init__(self, context: Context, faults: _FaultRecord, steps: Sequence[Step]) -> None:
        self._context, self._faults, self._steps = context, faults, steps
        self._kernels = {step.faults.number: step.faults for step in steps}
        dispatches: list[Dispatch] = []
        for step in steps:
            assert isinstance(step.program, _Program)
            launch = step.arguments, step.extents, step.count, step.faults
            step.program.split(*launch, lambda *dispatch: dispatches.append(dispatch))
        self._recording = context.recording(dispatches)

    def run(self) -> None:
        record = self._faults
        with self._context.calling, record.lock:
            if record.words[0] or len(record.kernels) > MOST_UNSYNCED:
                record.sync()
            record.kernels |= self._kernels
            self._context.replay(self._recording)


class VulkanDevice(CompilingDevice):
    _dlpack_type = 7

    def __init__(self, name: str, adapter: Adapter) -> None:
        self._context = Context(adapter)
        self._faults = _FaultRecord(self._context)
        profile = profile_of(adapter)
        inexact = inexact_conversions(self._context, profile)
        target = VulkanTarget(dataclasses.replace(profile, inexact=inexact), debugging())
        memory = BufferMemory(self._context, self._faults.poll)
        super().__init__(name, adapter.name, target, memory)
        report_at_exit(self.sync, self._context.close)

    def _sync(self) -> None:
        self._faults.sync()

    def memory_usage(self) -> MemoryUsage:
        return MemoryUsage(*self._context.usage())

    def release_memory(self) -> None:
        self._context.sync()
        self._context.trim()

    def _stamp(self, uses: Uses = NO_USES) -> Stamp:
        if not self._context.adapter.physical.timestamp_bits:
            return super()._stamp(uses)
        return self._context.stamp(self._faults.poll)

    def _around(self, work: Callable[[], object], uses: Uses = NO_USES) -> tuple[Stamp, Stamp]:
        # The lock keeps other threads' launches from between the stamps.
        with self._context.held(), self._faults.lock:
            return super()._around(work, uses)

    def _elapsed(self, work: Callable[[], object]) -> float:
        # Held, so that the time that Python takes to record the work does not count.
        with self._context.held():
            return super()._elapsed(work)

    def _sequence(self, steps: Sequence[Step]) -> Callable[[], None]:
        return _Sequence(self._context, self._faults, steps).run

    def _load(self, artifact: Artifact) -> _Program:
        return _Program(self._context, self._faults, artifact)


def count_devices() -> int:
    return len(adapters())


def open_device(number: int, *, without: frozenset[str] = frozenset()) -> Device:
    found = adapters()
    if number >= len(found):
        names = ", ".join(f"vulkan:{k} ({adapter.name})" for k, adapter in enumerate(found))
        raise DeviceError(f"there is no device vulkan:{number}", f"this machine has {names}")
    if unknown := without - {"all", *EMULATED}:
        raise DeviceError(
            f"{min(unknown)!r} is not a feature that Vulkan can do without",
            f"those are {', '.join(sorted(EMULATED))}",
        )
    features = found[number].features - (EMULATED if "all" in without else without)
    adapter = dataclasses.replace(found[number], features=features)
    return VulkanDevice(f"vulkan:{number}" if number else "vulkan", adapter)
