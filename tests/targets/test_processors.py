"""Code for each processor and system, whichever this one is. `make test-aarch64` runs some."""

import importlib.resources
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import cubelet as cb
from cubelet import ops
from foreign import (
    SYSTEMS,
    Foreign,
    imports,
)

TUTORIALS = sorted((Path(__file__).parents[2] / "examples" / "tutorial").glob("0[1235]*.py"))


@pytest.fixture(params=SYSTEMS)
def system(request):
    return SYSTEMS[request.param]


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


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("name", ["avx512", "aarch64"])
def test_a_product_has_no_race_with_wider_or_narrower_planes(name, order):
    a, b = (np.random.default_rng(0).integers(-4, 5, n).astype("f4") for n in [(50, 19), (19, 70)])
    with Foreign(SYSTEMS[name]):
        np.testing.assert_array_equal(ops.matmul(a, np.asarray(b, order=order)), a @ b)


def test_reductions_over_many_planes_have_no_race(system):
    @cb.kernel
    def centre(x):
        for row in range(len(x)):
            v = x[row, cb.UNIT_POS]
            x[row, cb.UNIT_POS] = cb.cube_sum(v) + cb.cube_max(v)

    x = np.arange(256, dtype="i4").reshape(2, 128)
    expected = x.sum(1, keepdims=True) + x.max(1, keepdims=True)
    with Foreign(system):
        centre[1, 128](x)
    assert (x == expected).all()


def test_the_thread_pool_needs_nothing_from_the_process(system):
    text = importlib.resources.files("cubelet.devices.cpu").joinpath("pool.ll").read_text("utf-8")
    assert not imports(system, system.machine.assemble(text))


@cb.kernel
def escape(x, out, steps):
    a, b, count = x[cb.ABSOLUTE_POS], 0.0, 0
    while count < steps and (a < 100 or b < 50) and a != b:
        a, b = a * 2 + b, b + 1
        count += 1
    out[cb.ABSOLUTE_POS] = count


def test_a_loops_conditions_are_combined_without_unpacking_them_for_avx2():
    system, x = SYSTEMS["avx2"], np.zeros(64, "f4")
    text = escape.over(64).compile(x, x.astype("i4"), 9, target=Foreign(system)).code
    assembly = system.machine.llvm_machine.emit_assembly(system.machine.optimised(text))
    assert "phi <16 x float>" in text
    assert not re.search("vpmov[sz]x[bw]|vpunpck", assembly)


def test_each_unit_leaves_a_loop_by_its_own_conditions(system):
    x, out, expected = np.arange(-20, 81, dtype="f4"), np.zeros(101, "i4"), np.zeros(101, "i4")
    for device, result in ((cb.device("cpu"), out), (Foreign(system), expected)):
        with device:
            escape.over(101)(x, result, 60)
    assert {0, 50, 60} <= set(expected)
    np.testing.assert_array_equal(out, expected)
