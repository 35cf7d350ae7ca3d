"""Compiles a kernel to WGSL for WebGPU."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from cubelet.errors import DeviceError
from cubelet.ir.nodes import Function, Param
from cubelet.passes.capabilities import Capabilities
from cubelet.passes.gpu import lower_for_gpu
from cubelet.passes.pipeline import optimise
from cubelet.passes.threads import choose_broadcasts
from cubelet.targets.target import Artifact, Exported
from cubelet.targets.wgsl import header
from cubelet.targets.wgsl.kernel import KernelWriter
from cubelet.targets.wgsl.profile import Profile


@dataclass(frozen=True)
class WgslTarget:
    profile: Profile

    @property
    def capabilities(self) -> Capabilities:
        return self.profile.capabilities

    @property
    def key(self) -> str:
        return f"wgsl {self.profile}"

    def with_debug_names(self) -> WgslTarget:
        return self

    def code(self, function: Function) -> str:
        return self.compile(function).code.decode()

    def compile(self, function: Function) -> Artifact:
        """The facts are any `Tiling`'s fields, `immediate_bytes`, and what `bindings` reads."""
        function = optimise(function, reassociates=self.capabilities.reassociates)
        function = dataclasses.replace(function, params=header.HEADER + function.params)
        function = choose_broadcasts(function, constant_only=True)
        function, facts = lower_for_gpu(
            function, self.capabilities, header.FAULT_CLAIM, header.FAULT_RECORD, header.KERNEL
        )
        writer = KernelWriter(function, self.profile)
        code = writer.write()
        facts["immediate_bytes"] = writer.immediate_bytes
        facts["bindings"] = len(writer.memory.bindings)
        for k, array in enumerate(writer.memory.bindings):
            assert isinstance(array.first, Param)
            facts[f"address {k}"] = writer.layout.offsets[array.first]
            facts[f"written {k}"] = int(array.written)
        return Artifact(code.encode(), facts, writer.memory.tables)

    def export(self, function: Function) -> Exported:
        artifact = self.compile(function)
        details = {
            "immediate_bytes": artifact.facts["immediate_bytes"],
            "bindings": [
                {"binding": k, "field_offset": offset, "written": written}
                for k, (offset, written) in enumerate(bindings(artifact), start=1)
            ],
        }
        return Exported("webgpu", ".wgsl", "main", header.HEADER, artifact, details)


def stored(name: str) -> WgslTarget:
    if name != "webgpu-minimal":
        raise DeviceError(f"there is no profile named {name!r}", "the name is webgpu-minimal")
    return WgslTarget(Profile())


def bindings(artifact: Artifact) -> list[tuple[int, bool]]:
    """For bindings 1 onwards: where the arguments hold an address in it, and if it is written."""
    facts = artifact.facts
    return [(facts[f"address {k}"], bool(facts[f"written {k}"])) for k in range(facts["bindings"])]
