"""Runs a compiled launch, with the copies and the printing that it needs from the host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from cubelet.devices.device import Device
from cubelet.devices.tensor import pin
from cubelet.devices.work import Program, Step
from cubelet.errors import KernelFault
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.printing import LOG_WORDS
from cubelet.runtime import observers
from cubelet.runtime.arguments import Arguments
from cubelet.runtime.specialisation import Specialisation
from cubelet.runtime.staging import Scratch, Staging
from cubelet.runtime.tensors import is_torch, write_marker


@dataclass(frozen=True)
class Execution:
    device: Device
    special: Specialisation
    program: Program
    arguments: Arguments
    count: int
    # The arguments as the program takes them, if they are known already. One that was made by
    # `with_leaves` has no others.
    packed: bytes | None = None

    @property
    def direct(self) -> bool:
        """Whether the launch is all there is to do. One on no device memory waits for its end."""
        homes = [tensor.device for tensor in self.arguments.tensors]
        resident = self.device._memory is None or (bool(homes) and None not in homes)
        return self.special.log is None and resident

    def with_leaves(self, leaves: list[Dynamic], packed: bytes | None = None) -> Execution:
        """The same launch for other tensors and numbers, which must suit its program."""
        arguments = self.arguments.with_leaves(leaves)
        return Execution(self.device, self.special, self.program, arguments, self.count, packed)

    def written_of_torch(self) -> list[object]:
        owners = (self.arguments.leaves[leaf].owner for leaf in self.special.written)
        return [owner for owner in owners if is_torch(owner)]

    def start(self) -> None:
        """Run it, or leave it to the graph that is being recorded."""
        if (recorded := observers.recording.get()) is not None:
            work = self._step() if self.direct else self._run_with_host
            # A PyTorch tensor can be given another storage, and would then free this one.
            owners: list[Dynamic] = [tensor.owner for tensor in self.arguments.tensors]
            storages = [(s := o.untyped_storage(), s.data_ptr()) for o in owners if is_torch(o)]
            for owner in owners:
                pin(owner)
            recorded.append(observers.Recorded(self.device, work, self, storages))
            return
        observers.announce(self)
        if written := self.written_of_torch():
            write_marker()(written)
        if self.direct:
            self._launch()
        else:
            self._run_with_host()

    def _step(self, more: Sequence[int] = ()) -> Step:
        special, arguments = self.special, self.arguments
        written = [arguments.leaves[leaf] for leaf in special.written]
        reads, writes = (
            [tensor.owner for tensor in tensors if tensor.device is not None]
            for tensors in (arguments.tensors, written)
        )
        packed = self.packed or special.packer.pack(*special.values(arguments), *more)
        uses = [owner for owner in reads if not any(owner is w for w in writes)], writes
        return Step(self.program, packed, arguments.extents, self.count, special.faults, uses)

    def _launch(self, more: Sequence[int] = ()) -> None:
        step = self._step(more)
        observers.perform(self.device, step.faults.kernel, step.uses, step.run)

    def _run_with_host(self) -> None:
        device, memory = self.device, self.device._memory
        device._require_waiting("a launch that prints, or takes host arrays,")
        log = Scratch(memory, LOG_WORDS) if self.special.log is not None else None
        # An earlier launch's fault must stop this one from running, not be taken for its own.
        device._sync()
        hosted = [tensor for tensor in self.arguments.tensors if tensor.device is None]
        homes = [tensor.address for tensor in hosted]
        try:
            staging = Staging(memory, hosted) if memory is not None else None
            try:
                self._launch([log.address] if log else [])
                device._sync()
            except KernelFault:
                # What a faulting launch printed, and wrote within bounds, is there afterwards.
                self._collect(staging, log)
                raise
            self._collect(staging, log)
        finally:
            for tensor, address in zip(hosted, homes, strict=True):
                tensor.address = address

    def _collect(self, staging: Staging | None, log: Scratch | None) -> None:
        for tensor in (self.arguments.leaves[leaf] for leaf in self.special.written):
            if staging is not None and tensor.device is None:
                staging.copy_back(tensor)
        if self.special.log is not None and log is not None:
            self.special.log.show(log.read())
