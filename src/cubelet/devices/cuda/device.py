"""The `cuda` device: its memory and transfers, and the parts that launch on it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from cubelet.devices import work
from cubelet.devices.cuda import driver
from cubelet.devices.cuda.context import Context
from cubelet.devices.cuda.driver import take
from cubelet.devices.cuda.faults import FaultRecord
from cubelet.devices.cuda.graphs import Replay
from cubelet.devices.cuda.pool import Buffer, Pool
from cubelet.devices.cuda.program import Chain, Program
from cubelet.devices.cuda.queues import DEFAULT, Clock, Queue, Queues, Stamp
from cubelet.devices.cuda.scripted import write_launch
from cubelet.devices.cuda.traffic import Party, Traffic
from cubelet.devices.device import Allocation, CompilingDevice, Device, MemoryUsage
from cubelet.devices.faults import report_at_exit
from cubelet.devices.scripts import Script, ScriptedLaunch
from cubelet.devices.work import NO_USES, Step, Uses
from cubelet.errors import DeviceError, LaunchError
from cubelet.targets.cuda.profile import OLDEST, OPTIONAL, Profile
from cubelet.targets.cuda.target import CudaTarget
from cubelet.targets.target import Artifact


def _refuse_in_capture(queues: Queues, what: str) -> None:
    if queues.in_capture():
        raise LaunchError(
            f"{what} waits for the device, so a CUDA graph cannot capture it",
            "do it before or after the capture",
        )


class _Memory:
    def __init__(self, traffic: Traffic, pool: Pool, record: FaultRecord) -> None:
        self._traffic, self._pool, self._record = traffic, pool, record
        self._context, self._cu = traffic.queues.context, traffic.queues.context.cu

    def allocate(self, nbytes: int) -> Buffer:
        return self._pool.allocate(nbytes)

    def zero(self, allocation: Allocation) -> None:
        assert isinstance(allocation, Buffer)
        with self._traffic.ordered(Party.of(((), [allocation]))) as queue, self._context:
            place = allocation.address, 0, allocation.block.size
            take("clear memory", self._cu.cuMemsetD8Async(*place, queue.handle))

    def upload(self, allocation: Allocation, offset: int, source: int, nbytes: int) -> None:
        copy = functools.partial(self._cu.cuMemcpyHtoDAsync, allocation.address + offset, source)
        self._transfer(((), [allocation]), copy, nbytes)

    def download(self, allocation: Allocation, offset: int, target: int, nbytes: int) -> None:
        copy = functools.partial(self._cu.cuMemcpyDtoHAsync, target, allocation.address + offset)
        self._transfer(([allocation], ()), copy, nbytes)
        self._record.check()

    def _transfer(self, uses: Uses, copy: Callable[[int, int], driver.Result], nbytes: int) -> None:
        """It waits, since the driver reads and writes pinned host memory only later."""
        _refuse_in_capture(self._traffic.queues, "a copy to or from the host")
        with self._traffic.ordered(Party.of(uses)) as queue, self._context:
            if nbytes:
                take("copy memory", copy(nbytes, queue.handle))
            take("copy memory", self._cu.cuStreamSynchronize(queue.handle))


class CudaDevice(CompilingDevice):
    forward_progress = True
    _dlpack_type = 2
    _launches_quickly = True

    def __init__(self, number: int, without: tuple[str, ...]) -> None:
        self._context = context = Context(number)
        major, minor = (context.attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        if 10 * major + minor < OLDEST:
            raise DeviceError(
                f"{context.name} has compute capability {major}.{minor}, "
                f"and the cuda device needs {OLDEST / 10}",
                "use the vulkan device",
            )
        profile = Profile(
            10 * major + minor, context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"), without
        )
        self._queues = queues = Queues(context, self)
        self._traffic, self._record = Traffic(queues), FaultRecord(queues)
        self._pool = Pool(context, lambda: not queues.in_capture())
        self._clock = Clock(context, self._record.check)
        self._programs: dict[tuple[bytes, bytes], Program] = {}
        self._tables: dict[bytes, Buffer] = {}
        memory = _Memory(self._traffic, self._pool, self._record)
        name = f"cuda:{number}" if number else "cuda"
        super().__init__(name, context.name, CudaTarget(profile), memory)
        self.processors = context.attribute("MULTIPROCESSOR_COUNT")
        report_at_exit(self.sync)

    def _sync(self) -> None:
        self._require_waiting("a sync")
        self._context.wait()
        self._record.check()

    def memory_usage(self) -> MemoryUsage:
        return self._pool.usage()

    def release_memory(self) -> None:
        self.sync()
        self._pool.trim()

    def _load(self, artifact: Artifact) -> Program:
        key = artifact.code, artifact.tables
        if key not in self._programs:
            tables = self._place(artifact.tables) if artifact.tables else 0
            self._programs[key] = Program(self._traffic, self._record, artifact, tables)
        return self._programs[key]

    def _write_launch(self, script: Script, program: work.Program, launch: ScriptedLaunch) -> None:
        assert isinstance(program, Program)
        write_launch(script, program, launch)

    def _place(self, tables: bytes) -> int:
        """The address of constant data. It goes by a stream that no capture can be using."""
        if tables not in self._tables:
            buffer, queue, cu = (
                self._pool.allocate(len(tables)),
                self._queues.new(),
                self._context.cu,
            )
            self._traffic.join(buffer.block.users, queue, written=True)
            with self._context:
                copied = cu.cuMemcpyHtoDAsync(buffer.address, tables, len(tables), queue.handle)
                take("copy memory", copied)
                take("copy memory", cu.cuStreamSynchronize(queue.handle))
            self._tables[tables] = buffer
        return self._tables[tables].address

    def _stamp(self, uses: Uses = NO_USES) -> Stamp:
        self._require_waiting("timing")
        return Stamp(self._clock, self._traffic.queue_for(Party.of(uses)))

    def _sequence(self, steps: Sequence[Step]) -> Replay:
        return Replay(self._traffic, self._record, steps)

    def _chain(self, dispatches: Sequence[work.Dispatch]) -> Chain:
        return Chain(self._traffic, self._record, dispatches)

    def _new_queue(self) -> Queue:
        return self._queues.new()

    def _follow(self, stamp: work.Stamp) -> None:
        assert isinstance(stamp, Stamp)
        with self._context:
            self._queues.hold(self._queues.current(), stamp.event)

    def _require_waiting(self, what: str) -> None:
        driver.check_process()
        _refuse_in_capture(self._queues, what)

    def _lend(self, allocation: Allocation, stream: int | None) -> None:
        consumer = None if stream == -1 else self._queues.foreign(stream or DEFAULT)
        self._traffic.lend(Party.of(((), [allocation])), consumer)


def count_devices() -> int:
    return int(take("count the cards", driver.api().cuDeviceGetCount()))


def open_device(number: int, *, without: frozenset[str] = frozenset()) -> Device:
    if number >= (count := count_devices()):
        raise DeviceError(f"there is no device cuda:{number}", f"the driver found {count} in all")
    if unknown := without - {"all", *OPTIONAL}:
        raise DeviceError(
            f"{min(unknown)!r} is not a feature that CUDA can do without",
            f"those are {', '.join(OPTIONAL)}",
        )
    return CudaDevice(number, tuple(name for name in OPTIONAL if without & {name, "all"}))
