"""Loads a cubin and launches it."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Iterator, Sequence

from cubelet.devices.cuda import driver
from cubelet.devices.cuda.driver import forked, take
from cubelet.devices.cuda.faults import FaultRecord
from cubelet.devices.cuda.tensor_maps import encoded
from cubelet.devices.cuda.traffic import Party, Traffic
from cubelet.devices.work import Dispatch, Faults, Uses
from cubelet.errors import DeviceError
from cubelet.passes.widening import Tiling
from cubelet.targets.cuda.header import HEADER, PART_CUBES
from cubelet.targets.cuda.tensor_maps import from_bytes
from cubelet.targets.target import ArgumentLayout, Artifact

# A CUlaunchConfig: the number of cubes, the rest of the shape, the stream, and no attributes.
CONFIG = struct.Struct("<I28sQ16x")
Pointers = ctypes.c_char_p * 1
_pack_header = ArgumentLayout(HEADER).packer.pack
_STATIC_SHARED_BYTES = 48 << 10
# Sets of arguments whose tensor maps are kept.
_MOST_REMEMBERED = 1024


class Program:
    """It is never unloaded, since another library's graph may hold a launch of it."""

    def __init__(
        self, traffic: Traffic, record: FaultRecord, artifact: Artifact, tables: int
    ) -> None:
        self.traffic, self.record, self._context = traffic, record, traffic.queues.context
        cu, facts = self._context.cu, artifact.facts
        self.threads, self.shared_bytes = facts["threads"], facts["shared_bytes"]
        self.shape = struct.pack("<6I4x", 1, 1, self.threads, 1, 1, self.shared_bytes)
        entry, maps, cubin = artifact.code.split(b"\0", 2)
        self.maps = from_bytes(maps)
        self._pointers = functools.lru_cache(_MOST_REMEMBERED)(
            lambda p: Pointers(self._complete(p))
        )
        with self._context:
            module = take("load a kernel", cu.cuModuleLoadData(cubin))
            self.function = int(take("find a kernel", cu.cuModuleGetFunction(module, entry)))
            if self.shared_bytes > _STATIC_SHARED_BYTES:
                limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                raised = cu.cuFuncSetAttribute(self.function, limit, self.shared_bytes)
                take("give a kernel its shared memory", raised)
            if facts["registers"]:
                self._require_registers(facts["registers"])
        self.tiling = Tiling.from_facts(facts)
        self._addresses = record.claim, record.address, tables
        self.argument_bytes = facts["argument_bytes"]
        self._pointer = ctypes.c_void_p(self.function)
        self.entry = driver.address("cuLaunchKernelEx", 11060)
        self._launch = ctypes.CFUNCTYPE(ctypes.c_int)(self.entry)

    def _require_registers(self, count: int) -> None:
        """A role would wait for ever for registers that the cube does not have."""
        cu = self._context.cu
        asked = cu.cuFuncGetAttribute(
            cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, self.function
        )
        if (found := take("count a kernel's registers", asked)) < count:
            raise DeviceError(
                f"NVRTC gave a kernel with roles {found} registers a unit, not {count}",
                "pip install --upgrade nvidia-cuda-nvrtc",
            )

    def launch(
        self, arguments: bytes, extents: tuple[int, ...], count: int, faults: Faults, uses: Uses
    ) -> None:
        Chain(self.traffic, self.record, [Dispatch(self, extents, count, faults)])(
            [arguments], uses
        )

    def launch_mapped(self, packed: bytes, cubes: int, stream: int) -> int:
        """One grid, on a stream that needs no ordering. Gives the driver's status."""
        config = CONFIG.pack(cubes, self.shape, stream)
        status: int = self._launch(config, self._pointer, self._pointers(packed), None)
        return status

    def header(self, faults: Faults, part: int = 0) -> bytes:
        return _pack_header(*self._addresses, faults.number, part)

    def parts(
        self, arguments: bytes, extents: tuple[int, ...], count: int, faults: Faults
    ) -> Iterator[tuple[bytes, int]]:
        """The arguments and the cubes of each grid that makes up a launch."""
        for header, cubes in self.grids(extents, count, faults):
            yield self._complete(header + arguments), cubes

    def grids(
        self, extents: tuple[int, ...], count: int, faults: Faults
    ) -> Iterator[tuple[bytes, int]]:
        """The same, with only what goes before the kernel's own arguments."""
        cubes = self.tiling.cubes(extents) if self.tiling else count
        for part, first in enumerate(range(0, cubes, PART_CUBES)):
            yield self.header(faults, part), min(cubes - first, PART_CUBES)

    def submit(self, packed: bytes, cubes: int, stream: int) -> None:
        """One grid, whose arguments start with their header."""
        if self.maps:
            pointers = self._pointers(packed)
        else:
            pointers = Pointers(packed.ljust(self.argument_bytes, b"\0"))
        arguments = CONFIG.pack(cubes, self.shape, stream), self._pointer, pointers, None
        if self._launch(*arguments):
            self._context.retry("launch a kernel", self._launch, *arguments)

    def _complete(self, packed: bytes) -> bytes:
        maps = encoded(self._context, self.maps, packed)
        return packed.ljust(self.argument_bytes - len(maps), b"\0") + maps


class Chain:
    """Launches that go on one stream, which is chosen and put in order once for them all."""

    def __init__(
        self, traffic: Traffic, record: FaultRecord, dispatches: Sequence[Dispatch]
    ) -> None:
        self._traffic, self._record = traffic, record
        self._kernels = {each.faults.number: each.faults for each in dispatches}
        self._grids = []
        for k, each in enumerate(dispatches):
            assert isinstance(each.program, Program)
            for header, cubes in each.program.grids(each.extents, each.count, each.faults):
                self._grids.append((each.program.submit, k, header, cubes))

    def __call__(self, arguments: Sequence[bytes], uses: Uses) -> None:
        record = self._record
        if forked or record.words[0]:
            record.check()
        record.kernels.update(self._kernels)
        if queue := self._traffic.clear_way(uses):
            return self._submit(arguments, queue.handle)
        with self._traffic.ordered(Party.of(uses)) as queue:
            self._submit(arguments, queue.handle)

    def _submit(self, arguments: Sequence[bytes], stream: int) -> None:
        for submit, k, header, cubes in self._grids:
            submit(header + arguments[k], cubes, stream)
