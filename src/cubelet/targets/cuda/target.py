"""Compiles a kernel to CUDA C++, and that to a cubin."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

from cubelet.errors import DeviceError
from cubelet.ir.nodes import Function
from cubelet.passes.capabilities import Capabilities
from cubelet.passes.gpu import lower_for_gpu
from cubelet.passes.pipeline import optimise
from cubelet.targets.apart import interruptible
from cubelet.targets.cuda import header, nvrtc, tensor_maps
from cubelet.targets.cuda.kernel import KernelWriter
from cubelet.targets.cuda.profile import STORED, Profile
from cubelet.targets.cuda.roles import registers_at_start
from cubelet.targets.target import Artifact, Exported


@dataclass(frozen=True)
class CudaTarget:
    profile: Profile

    @property
    def capabilities(self) -> Capabilities:
        return self.profile.capabilities

    @property
    def key(self) -> str:
        return f"cuda {self.profile} NVRTC {nvrtc.version()}"

    def with_debug_names(self) -> CudaTarget:
        return self

    def code(self, function: Function) -> str:
        return self._lower(function)[0].write()

    def compile(self, function: Function) -> Artifact:
        return self.begin(function)()

    def begin(self, function: Function) -> Callable[[], Artifact]:
        """The code is the entry point's name, its tensor maps and the cubin, with zeros between.

        The facts are any `Tiling`'s fields, `threads`, `shared_bytes`, `argument_bytes`, and the
        `registers` that each thread must start with.
        """
        writer, facts = self._lower(function)
        source, architecture = writer.write(), self.profile.architecture
        facts["threads"] = writer.function.grid.units
        facts["shared_bytes"] = writer.memory.shared_bytes
        facts["argument_bytes"] = writer.argument_bytes
        facts["registers"] = registers_at_start(writer.function) * bool(writer.values.openings)
        head = writer.entry.encode(), tensor_maps.to_bytes(list(writer.tiles.maps))
        tables, fast_math = writer.memory.tables, function.fast_math

        def finish() -> Artifact:
            compiler = functools.partial(
                nvrtc.to_cubin, architecture=architecture, fast_math=fast_math
            )
            cubin = interruptible(compiler, source)
            return Artifact(b"\0".join((*head, cubin)), facts, tables)

        return finish

    def export(self, function: Function) -> Exported:
        """As C++, so that it needs no NVRTC here."""
        writer, facts = self._lower(function)
        artifact = Artifact(writer.write().encode(), facts, writer.memory.tables)
        assert not writer.tiles.maps, "the host would have to encode tensor maps"
        details = {
            "options": nvrtc.options(self.profile.architecture, fast_math=function.fast_math),
            "block_size": writer.function.grid.units,
            "shared_bytes": writer.memory.shared_bytes,
        }
        return Exported("cuda", ".cu", writer.entry, header.HEADER, artifact, details)

    def _lower(self, function: Function) -> tuple[KernelWriter, dict[str, int]]:
        function = dataclasses.replace(optimise(function), params=header.HEADER + function.params)
        function, facts = lower_for_gpu(
            function, self.capabilities, header.FAULT_CLAIM, header.FAULT_RECORD, header.KERNEL
        )
        return KernelWriter(function, self.profile), facts


def stored(name: str) -> CudaTarget:
    if name not in STORED:
        raise DeviceError(
            f"there is no profile named {name!r}", f"the names are {', '.join(STORED)}"
        )
    return CudaTarget(STORED[name])
