"""The `webgpu` device: launches on a context, and the faults that they report."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence

from cubelet.devices.device import CompilingDevice, Device, MemoryUsage
from cubelet.devices.faults import MOST_UNSYNCED, recorded_fault, report_at_exit
from cubelet.devices.memory import BufferMemory
from cubelet.devices.webgpu.clock import Clock
from cubelet.devices.webgpu.context import Context, Dispatch, Pipeline
from cubelet.devices.webgpu.library import Handle, adapters
from cubelet.devices.webgpu.probe import TIMESTAMPS, features_of, profile_of
from cubelet.devices.work import NO_USES, Faults, Stamp, Step, Uses
from cubelet.errors import DeviceError, KernelFault
from cubelet.passes.reporting import RECORD_WORDS
from cubelet.passes.widening import Tiling
from cubelet.targets.target import Artifact
from cubelet.targets.wgsl.header import WRONG_PLANE, pack_header
from cubelet.targets.wgsl.target import WgslTarget, bindings

# A longer launch is split, so that the number of a cube within a dispatch fits 32 bits.
_MOST_CUBES = 1 << 30


class _FaultRecord:
    """The first fault since the last was raised. The word that claims the record follows it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.buffer = context.allocate(4 * RECORD_WORDS + 4)
        # Those launched since the last sync that can write the record.
        self.kernels: dict[int, Faults] = {}

    def sync(self) -> None:
        context, words = self._context, (ctypes.c_uint32 * RECORD_WORDS)()
        with context.calling("wait for the device"):
            if not self.kernels:
                return context.wait()
            context.download(self.buffer, 0, ctypes.addressof(words), ctypes.sizeof(words))
            kernels, self.kernels = self.kernels, {}
            if not words[0]:
                return
            context.zero(self.buffer)
        if words[0] == WRONG_PLANE:
            raise KernelFault(
                f"the driver ran kernel '{kernels[words[1]].kernel}' with planes of {words[2]} "
                "units, which is not the size that it was compiled for",
                "cb.device('webgpu', without='subgroups') has planes of 1, which always work",
            )
        raise recorded_fault(list(words), kernels)

    def expect(self, kernels: dict[int, Faults]) -> None:
        """Note kernels that are about to run. The caller holds the context's lock until they do."""
        if len(self.kernels) > MOST_UNSYNCED:
            self.sync()
        self.kernels |= kernels


class _Program:
    def __init__(self, context: Context, faults: _FaultRecord, artifact: Artifact) -> None:
        self._context, self._faults, facts = context, faults, artifact.facts
        self._code, self._bindings = artifact.code.decode(), bindings(artifact)
        self._written = [written for _, written in self._bindings]
        self._pipeline = context.pipeline(self._code, self._written, facts["immediate_bytes"])
        self._tiling = Tiling.from_facts(facts)
        self._tables = context.allocate(len(artifact.tables)) if artifact.tables else None
        if self._tables is not None:
            data = ctypes.create_string_buffer(artifact.tables)
            context.upload(self._tables, 0, ctypes.addressof(data), len(artifact.tables))
        record = faults.buffer.address
        tables = self._tables.address if self._tables else 0
        self._addresses = record, record + 4 * RECORD_WORDS, tables

    @functools.cached_property
    def _all_writable(self) -> Pipeline:
        """For tensors that share a buffer but no element: it cannot be bound in both ways."""
        code = self._code.replace("var<storage, read>", "var<storage, read_write>")
        return self._context.pipeline(
            code, [True] * len(self._written), self._pipeline.immediate_bytes
        )

    def launch(
        self, arguments: bytes, extents: tuple[int, ...], count: int, faults: Faults, uses: Uses
    ) -> None:
        context = self._context
        kernels: dict[int, Faults] = {}
        with context.calling("launch a kernel"):
            dispatches = list(self.dispatches(arguments, extents, count, faults, kernels))
            self._faults.expect(kernels)
            for dispatch in dispatches:
                context.run([dispatch])

    def dispatches(
        self,
        arguments: bytes,
        extents: tuple[int, ...],
        count: int,
        faults: Faults,
        kernels: dict[int, Faults],
        *,
        lasting: bool = False,
    ) -> Iterator[Dispatch]:
        """A launch, split where it is long. If it can fault, it is added to `kernels`."""
        context = self._context
        total = self._tiling.cubes(extents) if self._tiling else count
        for first in range(0, total, _MOST_CUBES):
            cubes = min(total - first, _MOST_CUBES)
            rows = -(-cubes // context.limits["max-compute-workgroups-per-dimension"])
            columns = -(-cubes // rows)
            grid = first & 0xFFFFFFFF, first >> 32, cubes, columns
            packed = pack_header(*self._addresses, *grid, faults.number, 0) + arguments
            buffers = [
                context.find(int.from_bytes(packed[place : place + 8], "little"))
                for place, _ in self._bindings
            ]
            if self._faults.buffer in buffers:
                kernels[faults.number] = faults
            both_ways = len(set(zip(buffers, self._written, strict=True))) > len(set(buffers))
            pipeline = self._all_writable if both_ways else self._pipeline
            yield context.prepare(pipeline, packed, buffers, columns, rows, lasting=lasting)


class _Sequence:
    """Steps with their bind groups. WebGPU cannot submit commands twice, so a run encodes them."""

    def __init__(self, context: Context, faults: _FaultRecord, steps: Sequence[Step]) -> None:
        self._context, self._faults = context, faults
        self._kernels: dict[int, Faults] = {}
        self._dispatches: list[Dispatch] = []
        for step in steps:
            assert isinstance(step.program, _Program)
            self._dispatches += step.program.dispatches(
                step.arguments, step.extents, step.count, step.faults, self._kernels, lasting=True
            )

    def run(self) -> None:
        with self._context.calling("replay a graph"):
            self._faults.expect(self._kernels)
            self._context.run(self._dispatches)


class WebGpuDevice(CompilingDevice):
    _dlpack_type = 15

    def __init__(self, name: str, adapter: Handle, *, subgroups: bool) -> None:
        features = features_of(adapter, subgroups=subgroups)
        self._context = Context(adapter, features)
        self._faults = _FaultRecord(self._context)
        self._clock = Clock(self._context, self.sync) if TIMESTAMPS in features else None
        target = WgslTarget(profile_of(adapter, self._context, features))
        memory = BufferMemory(self._context, self._faults.sync)
        super().__init__(name, _describe(adapter), target, memory)
        report_at_exit(self.sync)

    def _sync(self) -> None:
        self._faults.sync()

    def memory_usage(self) -> MemoryUsage:
        return MemoryUsage(*self._context.usage())

    def release_memory(self) -> None:
        # There is no pool: wgpu frees a dropped buffer when the work that uses it has ended.
        self._context.wait()

    def _stamp(self, uses: Uses = NO_USES) -> Stamp:
        return self._clock.stamp() if self._clock else super()._stamp(uses)

    def _around(self, work: Callable[[], object], uses: Uses = NO_USES) -> tuple[Stamp, Stamp]:
        # The lock keeps other threads' launches from between the stamps.
        with self._context.held(), self._context.lock:
            return super()._around(work, uses)

    def _elapsed(self, work: Callable[[], object]) -> float:
        # Held, so that the time that Python takes to encode the work does not count.
        with self._context.held():
            return super()._elapsed(work)

    def _sequence(self, steps: Sequence[Step]) -> Callable[[], None]:
        return _Sequence(self._context, self._faults, steps).run

    def _load(self, artifact: Artifact) -> _Program:
        return _Program(self._context, self._faults, artifact)


def _describe(adapter: Handle) -> str:
    return f"{adapter.info['device']}, through {adapter.info['backend_type']}"


def count_devices() -> int:
    return len(adapters())


def open_device(number: int, *, without: frozenset[str] = frozenset()) -> Device:
    found = adapters()
    if number >= len(found):
        names = ", ".join(f"webgpu:{k} ({_describe(adapter)})" for k, adapter in enumerate(found))
        raise DeviceError(f"there is no device webgpu:{number}", f"this machine has {names}")
    if unknown := without - {"all", "subgroups"}:
        raise DeviceError(
            f"{min(unknown)!r} is not a feature that WebGPU can do without",
            "the only one is subgroups",
        )
    name = f"webgpu:{number}" if number else "webgpu"
    return WebGpuDevice(name, found[number], subgroups=not without)
