"""Compiles a kernel to SPIR-V for Vulkan."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from cubelet.errors import DeviceError
from cubelet.ir.nodes import Function
from cubelet.passes.capabilities import Capabilities
from cubelet.passes.gpu import lower_for_gpu
from cubelet.passes.pipeline import optimise
from cubelet.passes.threads import choose_broadcasts
from cubelet.targets.spirv import header
from cubelet.targets.spirv.kernel import KernelWriter
from cubelet.targets.spirv.profile import STORED, Profile
from cubelet.targets.target import Artifact, Exported


@dataclass(frozen=True)
class VulkanTarget:
    profile: Profile
    debug_names: bool = False

    @property
    def capabilities(self) -> Capabilities:
        return self.profile.capabilities

    @property
    def key(self) -> str:
        return f"{self.profile.key} {self.debug_names}"

    def with_debug_names(self) -> VulkanTarget:
        return dataclasses.replace(self, debug_names=True)

    def code(self, function: Function) -> bytes:
        return self.compile(function).code

    def compile(self, function: Function) -> Artifact:
        """The facts are a `Tiling`'s fields, for an `over` launch, and `indirect`."""
        return self._write(function)[0]

    def export(self, function: Function) -> Exported:
        artifact, writer = self._write(function)
        details = {
            "arguments_in_buffer": writer.memory.indirect,
            "subgroup_size": self.profile.subgroup_size if writer.planar else None,
            "capabilities": sorted(each.name for each in writer.module.capabilities),
            "extensions": sorted(writer.module.extensions),
        }
        return Exported("vulkan", ".spv", "main", header.HEADER, artifact, details)

    def _write(self, function: Function) -> tuple[Artifact, KernelWriter]:
        function = dataclasses.replace(optimise(function), params=header.HEADER + function.params)
        fixed_lanes = not self.profile.has("subgroupBroadcastDynamicId")
        function = choose_broadcasts(function, constant_only=fixed_lanes)
        function, facts = lower_for_gpu(
            function, self.capabilities, header.FAULT_CLAIM, header.FAULT_RECORD, header.KERNEL
        )
        writer = KernelWriter(function, self.profile, debug_names=self.debug_names)
        code, facts["indirect"] = writer.write(), writer.memory.indirect
        return Artifact(code, facts, writer.memory.tables), writer


def stored(name: str) -> VulkanTarget:
    if name not in STORED:
        raise DeviceError(
            f"there is no profile named {name!r}", f"the names are {', '.join(STORED)}"
        )
    return VulkanTarget(STORED[name])
