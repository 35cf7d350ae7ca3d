"""Devices that compile for other processors and systems than this one."""

import struct
from typing import NamedTuple

import cubelet as cb
from cubelet.devices.device import Device
from cubelet.targets.llvm.machine import Machine
from cubelet.targets.llvm.target import CpuTarget

AVX2 = "+avx2,+f16c,+fma"
AVX512 = f"{AVX2},+avx512bw,+avx512dq,+avx512f,+avx512vl"
# All that a kernel may need from the C library. LLVM calls `bzero` only on macOS.
C_FUNCTIONS = {"bzero", "calloc", "free", "malloc", "memcpy", "memset"}


class System(NamedTuple):
    machine: Machine
    format: str
    lanes: int
    multiply_add: str


SYSTEMS = {
    "avx2": System(
        Machine("x86_64-unknown-linux-gnu", "x86-64-v3", AVX2), "ELF x86", 8, r"vfmadd\w+ps.*ymm"
    ),
    "avx512": System(
        Machine("x86_64-unknown-linux-gnu", "x86-64-v4", AVX512), "ELF x86", 16, r"vfmadd\w+ps.*zmm"
    ),
    "aarch64": System(
        Machine("aarch64-unknown-linux-gnu", "generic", ""), "ELF arm", 4, r"fmla\sv\d+\.4s"
    ),
    "aarch64-sve": System(
        Machine("aarch64-unknown-linux-gnu", "neoverse-v2", ""), "ELF arm", 4, r"fmla\sv\d+\.4s"
    ),
    "macos": System(Machine("arm64-apple-darwin", "apple-m1", ""), "Mach-O arm", 4, r"fmla\.4s"),
    "windows": System(
        Machine("x86_64-pc-windows-msvc", "x86-64-v3", AVX2), "ELF x86", 8, r"vfmadd\w+ps.*ymm"
    ),
}


def format_of(image):
    if image.startswith(b"\x7fELF"):
        return {62: "ELF x86", 183: "ELF arm"}.get(struct.unpack_from("<H", image, 18)[0])
    return {(0xFEEDFACF, 0x0100000C): "Mach-O arm"}.get(struct.unpack_from("<II", image))


def undefined_symbols(image):
    if image.startswith(b"\x7fELF"):
        (table,), (size, count) = (
            struct.unpack_from("<Q", image, 40),
            struct.unpack_from("<HH", image, 58),
        )
        sections = [struct.unpack_from("<4xI16xQQI", image, table + k * size) for k in range(count)]
        _, start, length, link = next(section for section in sections if section[0] == 2)
        symbols = struct.iter_unpack("<I2xH16x", image[start : start + length])
        names = [sections[link][1] + name for name, section in symbols if name and not section]
    else:
        at = 32
        while (command := struct.unpack_from("<6I", image, at))[0] != 2:
            at += command[1]
        start, count, strings = command[2:5]
        symbols = struct.iter_unpack("<IB11x", image[start : start + 16 * count])
        # Each name starts with an underscore.
        names = [strings + name + 1 for name, kind in symbols if not kind & 0xE]
    return {image[at : image.index(0, at)].decode() for at in names}


def imports(system, image):
    """What an object needs from the process, which must be no more than its system has."""
    assert format_of(image) == system.format
    needed = undefined_symbols(image)
    assert needed <= C_FUNCTIONS | ({"__chkstk"} if system.machine.windows else set())
    return needed


class Foreign(Device):
    """Verifies and assembles each kernel for another system, then interprets it at that width."""

    _dlpack_type = 1

    def __init__(self, system):
        super().__init__("foreign", system.machine.triple, CpuTarget(system.machine), None)
        self._system, self.imports = system, []

    def _sync(self):
        pass

    def _program(self, function):
        self.imports.append(imports(self._system, self._target.compile(function).code))
        return cb.device("check", plane_dim=self.plane_dim)._program(function)
