"""The processor to compile for, and the step from LLVM IR to an object file."""

from __future__ import annotations

import functools
import os
import threading
from dataclasses import dataclass

import llvmlite
import llvmlite.binding as llvm

from cubelet import host
from cubelet.errors import DeviceError
from cubelet.ir import ops, types
from cubelet.ir.products import MatrixHardware
from cubelet.ir.types import Space
from cubelet.passes.capabilities import Capabilities, forms

# What `CUBELET_CPU` may name, for trying narrower vectors than the host's.
_LEVELS = {
    "avx512": ("x86-64-v4", {"avx512f", "avx512bw", "avx512vl", "avx512dq", "avx2", "fma", "f16c"}),
    "avx2": ("x86-64-v3", {"avx2", "fma", "f16c"}),
    "sse4": ("x86-64-v2", {"sse4.2"}),
}


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str

    def _has(self, *names: str) -> bool:
        return {f"+{name}" for name in names} <= set(self.features.split(","))

    @functools.cached_property
    def cheap_masks(self) -> bool:
        """Whether a masked access costs no more than a plain one."""
        return self._has("avx512f", "avx512bw", "avx512vl", "avx512dq")

    @functools.cached_property
    def lanes(self) -> int:
        """The 32-bit lanes of one register."""
        return 16 if self.cheap_masks else 8 if self._has("avx2") else 4

    @property
    def registers(self) -> int:
        return 16 if self.triple.startswith("x86") and not self.cheap_masks else 32

    @property
    def follows_streams(self) -> bool:
        """Whether hints only slow a loop that does little but wait for memory."""
        return self.cpu == "znver3"

    @property
    def windows(self) -> bool:
        return "-windows" in self.triple

    @property
    def compact(self) -> bool:
        """Whether the linker keeps an object's sections within a 32-bit offset of each other.

        JITLink does, but llvmlite lacks it on Windows.
        """
        return not self.windows

    @property
    def key(self) -> str:
        return f"{self} llvmlite {llvmlite.__version__}"

    @functools.cached_property
    def capabilities(self) -> Capabilities:
        words = (types.I32, types.U32, types.I64, types.U64)
        native = forms("min max popcount leading_zeros reverse_bits", words) | forms(
            "mul_hi", words[:2]
        )
        if self._has("f16c") or self.triple.startswith(("aarch64", "arm64")):
            native |= {
                (ops.NARROW.name, types.F32, types.F16),
                (ops.EXTEND.name, types.F16, types.F32),
            }
        spaces = (Space.GLOBAL, Space.SHARED)
        return Capabilities(
            plane_dim=self.lanes,
            max_cube_dim=1024,
            shared_bytes=256 << 10,
            vector_bytes=16,
            needs_alignment=False,
            max_nesting=1 << 16,
            missing_types=frozenset(),
            native=native,
            approximate=forms("rsqrt", [types.F32]),
            narrow_memory=frozenset((size, space) for size in (1, 2) for space in Space),
            float_atomic_add=frozenset((t, s) for t in (types.F32, types.F64) for s in spaces),
            matrices=MatrixHardware(
                simd=True, accumulators=self.registers * 3 // 4, signals=True, sees_deadlocks=True
            ),
            divides_exactly=True,
            keeps_nan_fractions=True,
        )

    @functools.cached_property
    def llvm_machine(self) -> llvm.TargetMachine:
        if self.triple == llvm.get_process_triple():
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
        else:
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        # The linker that Windows has instead does best with ELF. Calls keep their convention.
        target = llvm.Target.from_triple(self.triple + "-elf" * self.windows)
        reloc, model = ("pic", "small") if self.compact else ("static", "large")
        return target.create_target_machine(
            self.cpu, self.features, opt=2, reloc=reloc, codemodel=model
        )

    def optimised(self, text: str) -> llvm.ModuleRef:
        """The IR is already in SSA form, vectorised and hoisted, so a few passes are enough."""
        machine = self.llvm_machine
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(
            module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
        )
        return module

    def assemble(self, text: str) -> bytes:
        return bytes(self.llvm_machine.emit_object(self.optimised(text)))


@functools.cache
def host_machine() -> Machine:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    level = os.environ.get("CUBELET_CPU")
    if not level:
        return Machine(triple, llvm.get_host_cpu_name(), features.flatten())
    usable = [name for name, (_, needs) in _LEVELS.items() if all(features.get(f) for f in needs)]
    if level not in usable:
        choice = f"can run only {usable}" if usable else "has no such levels"
        raise DeviceError(f"CUBELET_CPU is {level!r}, but this processor {choice}")
    cpu, needs = _LEVELS[level]
    return Machine(triple, cpu, ",".join(f"+{name}" for name in sorted(needs)))


def _free_llvm() -> None:
    """A thread that was only disposing of an object may have held llvmlite's lock over the fork."""
    llvm.ffi.lib._lock._lock = threading.RLock()


host.after_fork(_free_llvm)
