"""Code for each processor and system, whichever this one is. `make test-aarch64` runs some."""

import importlib.resources
import re
import runpy
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import cubelet as cb
from cubelet.devices.device import Device
from cubelet.targets.llvm.machine import Machine
from cubelet.targets.llvm.target import CpuTarget

TUTORIALS = sorted((Path(__file__).parents[2] / "examples" / "tutorial").glob("0[1235]*.py"))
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


@pytest.fixture(params=SYSTEMS)
def system(request):
    return SYSTEMS[request.param]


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


def test_arithmetic_fills_the_widest_registers(system):
    @cb.kernel
    def saxpy(a, x, y):
        y[cb.ABSOLUTE_POS] += a * x[cb.ABSOLUTE_POS]

    device, x = Foreign(system), np.zeros(64, "f4")
    module = system.machine.optimised(saxpy.over(64).compile(2.0, x, x, target=device).code)
    assert device.plane_dim == system.lanes
    assert re.search(system.multiply_add, system.machine.llvm_machine.emit_assembly(module))


@pytest.mark.parametrize(
    "path",
    [*TUTORIALS[:2], *(pytest.param(path, marks=pytest.mark.full) for path in TUTORIALS[2:])],
    ids=lambda path: path.stem,
)
def test_the_tutorials_compile(system, path):
    with Foreign(system) as device:
        runpy.run_path(str(path), run_name="__main__")
    assert device.imports


def test_rounding_small_floats_and_atomics_need_no_compilers_library(system):
    @cb.kernel
    def mixed(x, halves, wide, counts):
        i = cb.ABSOLUTE_POS
        x[i] = cb.round(x[i]) + cb.floor(x[i]) + cb.fma(x[i], x[i], 1) + halves[i]
        halves[i] = cb.bf16(cb.sqrt(cb.f64(x[i])))
        wide[i] = cb.mul_hi(wide[i], wide[i]) + wide[i] // cb.u64(x[i])
        cb.atomic_add(counts, 0, x[i], order="acq_rel")

    counts = np.zeros(1, "f8")
    with Foreign(system) as device:
        mixed.over(9)(np.ones(9, "f4"), np.ones(9, "f2"), np.ones(9, "u8"), counts)
    assert device.imports and counts[0] == 45


@pytest.mark.parametrize("size", [20_000, 50_000], ids=["stack", "heap"])
def test_a_large_frame_links(system, size):
    @cb.kernel
    def through(x):
        s = cb.shared(size, cb.i32)
        s[x[cb.UNIT_POS]] = cb.UNIT_POS
        cb.sync_cube()
        x[cb.UNIT_POS] = s[cb.UNIT_POS]

    with Foreign(system) as device:
        through[1, 8](np.arange(8, dtype="i4"))
    assert ("calloc" in device.imports[0]) == (size == 50_000)
    assert ("__chkstk" in device.imports[0]) == (size == 20_000 and system.machine.windows)


def test_the_thread_pool_needs_nothing_from_the_process(system):
    text = importlib.resources.files("cubelet.devices.cpu").joinpath("pool.ll").read_text("utf-8")
    assert not imports(system, system.machine.assemble(text))
