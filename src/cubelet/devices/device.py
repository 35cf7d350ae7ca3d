"""The interface that every device implements."""

from __future__ import annotations

import abc
import contextlib
import contextvars
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import ClassVar, Protocol, Self

from cubelet import host
from cubelet.devices import deferred, spare
from cubelet.devices.scripts import Script, ScriptedLaunch
from cubelet.devices.work import NO_USES, Chain, Dispatch, HostStamp, Program, Stamp, Step, Uses
from cubelet.ir.nodes import Function
from cubelet.ir.printer import to_text
from cubelet.lang import dtypes
from cubelet.targets import cache
from cubelet.targets.target import Artifact, Staged, Target

# The devices of the `with` blocks that are open, innermost last.
selected: contextvars.ContextVar[tuple[Device, ...]] = contextvars.ContextVar("devices", default=())
# The same for streams, each as its device and what `_new_queue` gave.
chosen_queues: contextvars.ContextVar[tuple[tuple[Device, object], ...]] = contextvars.ContextVar(
    "queues", default=()
)


@dataclass(frozen=True)
class MemoryUsage:
    """Bytes of a device's own memory: in arrays that exist, and taken from the driver in all."""

    __module__ = "cubelet"

    in_use: int
    reserved: int


class Allocation(Protocol):
    """Device memory. Once dropped it is reused only by work queued later."""

    @property
    def address(self) -> int: ...


class OwnMemory(Protocol):
    """A device's memory, where it is not the host's. Transfers are ordered with launches."""

    def allocate(self, nbytes: int) -> Allocation: ...

    def zero(self, allocation: Allocation) -> None: ...

    def upload(self, allocation: Allocation, offset: int, source: int, nbytes: int) -> None: ...

    def download(self, allocation: Allocation, offset: int, target: int, nbytes: int) -> None:
        """Waits, and raises any fault of earlier launches."""


class Device(abc.ABC):
    """Somewhere kernels run. `with device:` makes it the default for host arrays."""

    __module__ = "cubelet"

    # Whether a cube may wait for another that has started.
    forward_progress: ClassVar[bool] = False
    _dlpack_type: ClassVar[int]
    # Whether a launcher's own work is most of a launch, so that compiling it pays.
    _launches_quickly: ClassVar[bool] = False

    def __init__(
        self, name: str, description: str, target: Target, memory: OwnMemory | None
    ) -> None:
        self.name = name
        self.description = description
        self.plane_dim = target.capabilities.plane_dim
        self.max_cube_dim = target.capabilities.max_cube_dim
        self.max_shared_bytes = target.capabilities.shared_bytes
        # The driver keeps this much of that for a kernel whose matrices belong to a whole cube.
        self._reserved_shared_bytes = target.capabilities.matrices.reserved_bytes
        # Whether a plane is the lanes of one SIMD register.
        self.is_simd = target.capabilities.matrices.simd
        # How many cubes it takes to give every part of the device one. Some drivers do not say.
        self.processors = 1
        self._target = target
        self._memory = memory

    def __repr__(self) -> str:
        return f"<cubelet device {self.name}: {self.description}>"

    def __str__(self) -> str:
        return self.name

    def __enter__(self) -> Self:
        selected.set((*selected.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        selected.set(selected.get()[:-1])

    @property
    def has_roles(self) -> bool:
        """Whether kernels on this device can use `cb.roles`."""
        return self._target.capabilities.matrices.signals

    def matrix_scope(self, dtype: object) -> str | None:
        """Who the matrix hardware for this type works for at its best, or None if there is none.

        That is a "plane", a "group" of four planes, or a "cube".
        """
        found, hardware = dtypes.find_dtype(dtype), self._target.capabilities.matrices
        type = (
            None if found in (None, dtypes.f32, dtypes.flex32) else found and dtypes.lowered(found)
        )
        units = {f.units for f in hardware.fixed + hardware.flexible if f.operands is type}
        if type in hardware.group_products:
            return "group"
        return (
            "cube" if any(units) else "plane" if units or type in hardware.plane_products else None
        )

    def supports(self, dtype: object) -> bool:
        """Whether kernels on this device can use the type."""
        found = dtypes.find_dtype(dtype)
        missing = self._target.capabilities.missing_types
        return found is dtypes.index or (found is not None and dtypes.lowered(found) not in missing)

    def sync(self) -> None:
        """Wait for all work so far, and raise the first fault in it."""
        deferred.finish()
        self._sync()

    @abc.abstractmethod
    def _sync(self) -> None:
        """The same for the launches that have been made."""

    @abc.abstractmethod
    def _program(self, function: Function) -> Program:
        """The kernel, ready to launch."""

    @property
    def _compiles_in_threads(self) -> bool:
        return False

    def _begin_program(self, function: Function, threads: Executor) -> Callable[[], Program]:
        """What gives `_program`'s result. Part of the work may go on meanwhile, in a thread."""
        return functools.partial(self._program, function)

    def _write_launch(self, script: Script, program: Program, launch: ScriptedLaunch) -> None:
        """End a generated launcher. With one queue, a launch need not say what it uses."""
        script.pack(launch.packer, launch.values)
        call, faults, uses = map(script.name, (program.launch, launch.faults, NO_USES))
        script.actions.append(f"{call}(packed, extents, count, {faults}, {uses})")

    def memory_usage(self) -> MemoryUsage:
        """Both figures are 0 on a device that works in host memory."""
        return MemoryUsage(0, 0)

    def release_memory(self) -> None:
        """Wait for every launch, and give the driver back what no array is using."""
        spare.release()

    def _stamp(self, uses: Uses = NO_USES) -> Stamp:
        """A stamp on the queue that a launch with these tensors would take."""
        self._sync()
        return HostStamp()

    def _around(self, work: Callable[[], object], uses: Uses = NO_USES) -> tuple[Stamp, Stamp]:
        """Stamps before and after `work`, which queues launches and does nothing else."""
        start = self._stamp(uses)
        work()
        return start, self._stamp(uses)

    def _elapsed(self, work: Callable[[], object]) -> float:
        """The seconds that the device takes over what `work` launches."""
        start = self._stamp()
        work()
        return self._stamp().seconds() - start.seconds()

    def _sequence(self, steps: Sequence[Step]) -> Callable[[], None]:
        """A function that launches the steps in order, each time it is called."""

        def run() -> None:
            for step in steps:
                step.run()

        return run

    def _chain(self, dispatches: Sequence[Dispatch]) -> Chain:
        """Unlike a sequence, it takes new arguments each time."""
        steps = [
            (k, d.program.launch, d.extents, d.count, d.faults) for k, d in enumerate(dispatches)
        ]

        def run(arguments: Sequence[bytes], uses: Uses) -> None:
            for k, launch, extents, count, faults in steps:
                launch(arguments[k], extents, count, faults, uses)

        return run

    def _new_queue(self) -> object:
        """Where there is only one queue, every stream is that one."""
        return None

    def _follow(self, stamp: Stamp) -> None:  # noqa: B027
        """Hold later work on the current queue back until a stamp of this device is done."""

    def _lend(self, allocation: Allocation, stream: int | None) -> None:
        """Get memory ready for another library to use on a stream, numbered as in DLPack."""
        raise BufferError(
            f"an array on {self} can only be exported as a copy on the host: "
            "use .numpy(), or numpy.from_dlpack(x, device='cpu')"
        )

    def _require_waiting(self, what: str) -> None:  # noqa: B027
        """Refuse `what` if the host cannot wait for the device just now."""


class CompilingDevice(Device):
    """A device that runs its target's code, which is cached in memory and on disk."""

    def _program(self, function: Function) -> Program:
        return _cached(self, _Code(self._key(function), lambda: self._target.compile(function)))

    @property
    def _compiles_in_threads(self) -> bool:
        return isinstance(self._target, Staged)

    def _begin_program(self, function: Function, threads: Executor) -> Callable[[], Program]:
        target, key = self._target, self._key(function)
        if not isinstance(target, Staged) or cache.has(key):
            return super()._begin_program(function, threads)
        with host.back_end_lock:
            rest = target.begin(function)
        # Once the main thread has ended no thread is to be had, and this one does the rest.
        with contextlib.suppress(RuntimeError):
            rest = threads.submit(cache.fetch, key, rest).result
        return functools.partial(_cached, self, _Code(key, rest))

    def _key(self, function: Function) -> str:
        parts = [to_text(function), self._target.key]
        if self._target.capabilities.keeps_lines:
            spans = (op.span and op.span.visible()[0] for op in function.body.walk())
            parts += [f"{span.file!r} {span.line}" if span else "" for span in spans]
        return cache.key(*parts)

    @abc.abstractmethod
    def _load(self, artifact: Artifact) -> Program: ...


@dataclass(frozen=True)
class _Code:
    key: str
    make: Callable[[], Artifact] = field(compare=False)


@functools.lru_cache(maxsize=128)
def _cached(device: CompilingDevice, code: _Code) -> Program:
    with host.back_end_lock:
        return device._load(cache.fetch(code.key, code.make))
