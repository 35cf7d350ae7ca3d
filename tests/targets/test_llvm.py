"""What makes the CPU's code fast, and that it is right at every vector width."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cubelet as cb

X = np.zeros((64, 64), "f4")


def code(launch, *arguments):
    return launch.compile(*arguments, target="cpu").code


@cb.kernel
def copy(x, out):
    out[cb.coords()] = x[cb.coords()]


def test_whole_planes_load_and_store_unmasked_vectors():
    text = code(copy.over(X.shape), X, X)
    assert re.search(r"= load <\d+ x float>", text) and re.search(r"store <\d+ x float>", text)
    assert "gather" not in text and "scatter" not in text


def test_a_wide_total_does_not_make_a_short_loop_look_for_ctrl_c():
    @cb.kernel
    def total(x, out):
        found = out.dtype(0)
        for j in range(len(x)):
            found += x[j]
        out[0] = found

    looks = [
        code(total[1, 1], x, x).count("load atomic") for x in (np.zeros(9, t) for t in ("i4", "i8"))
    ]
    assert looks == [1, 1]


def test_a_short_loop_with_a_wide_counter_looks_for_ctrl_c():
    @cb.kernel
    def spin(x, turns):
        for _ in range(turns):
            x[0] += 1

    assert code(spin[1, 1], X[0], 1 << 40).count("load atomic") == 2


@pytest.mark.parametrize(
    "shuffle", [cb.plane_shuffle_up, cb.plane_shuffle_down, cb.plane_shuffle_xor]
)
def test_a_shuffle_by_a_constant_distance_moves_no_single_lanes(shuffle):
    @cb.kernel
    def moved(x, shuffle, distance):
        x[cb.UNIT_POS] = shuffle(x[cb.UNIT_POS], 2 if distance is None else distance)

    x = np.zeros(64, "i8")
    assert "extractelement <" not in code(moved[1, 64], x, shuffle, None)
    assert "extractelement <" in code(moved[1, 64], x, shuffle, 2)


def test_reductions_of_a_large_cube_share_their_memory():
    @cb.kernel
    def totals(x):
        x[cb.UNIT_POS] = sum(cb.cube_sum(x[cb.UNIT_POS] + k) for k in cb.unroll(range(40)))

    x = np.ones(1024, "i8")
    totals[1, 1024](x)
    assert (x == 1024 * sum(range(1, 41))).all()


def test_the_rest_of_a_loop_that_strides_over_a_cube_is_no_loop():
    @cb.kernel
    def clear(x, step: cb.Comptime):
        for j in range(cb.UNIT_POS, len(x), step):
            cb.atomic_store(x, j, 0)

    codes = [code(clear[1, 256], np.ones(9, "i4"), step) for step in (256, 255)]
    assert [len(re.findall(r"^loop\d+:", text, re.MULTILINE)) for text in codes] == [1, 2]


def test_only_a_strided_axis_needs_a_gather():
    assert "gather" in code(copy.over(X.shape), X.T, X)


def test_vectors_of_elements_are_one_wide_load():
    @cb.kernel
    def lengths(x, out):
        v = x.vectors(4)[cb.ABSOLUTE_POS]
        out[cb.ABSOLUTE_POS] = cb.dot(v, v)

    text = code(lengths.over(16), X[0], X[1])
    assert f"load <{4 * cb.device('cpu').plane_dim} x float>" in text and "gather" not in text


def test_rows_of_a_two_dimensional_cube_are_vector_accesses():
    @cb.kernel
    def tiles(x, out):
        out[cb.ABSOLUTE_POS_Y, cb.ABSOLUTE_POS_X] = x[cb.ABSOLUTE_POS_Y, cb.ABSOLUTE_POS_X]

    assert "gather" not in code(tiles[(4, 4), (16, 16)], X, X)


def test_maths_is_vector_arithmetic_and_calls_no_library():
    @cb.kernel
    def maths(x):
        x[cb.ABSOLUTE_POS] = cb.erf(cb.exp(x[cb.ABSOLUTE_POS]))

    called = set(re.findall(r"declare .*@([\w.]+)\(", code(maths.over(64), X[0])))
    assert any(name.startswith("llvm.fmuladd.v") for name in called)
    assert all(name.startswith("llvm.") and "exp" not in name for name in called)


def test_a_divergent_loop_runs_several_registers_under_a_mask():
    @cb.kernel
    def halve(x):
        v = x[cb.ABSOLUTE_POS]
        while v > 1:
            v *= 0.5
        x[cb.ABSOLUTE_POS] = v

    assert f"phi <{4 * cb.device('cpu').plane_dim} x float>" in code(halve.over(64), X[0])


@pytest.mark.full
@pytest.mark.parametrize("level", ["avx2", "sse4"])
def test_the_conformance_suite_passes_with_narrower_vectors(level):
    settings = os.environ | {"CUBELET_CPU": level, "CUBELET_TEST_DEVICES": "cpu"}
    probe = [sys.executable, "-c", "import cubelet; cubelet.device('cpu')"]
    if subprocess.run(probe, env=settings, capture_output=True, check=False).returncode:
        pytest.skip(f"this processor has no {level}")
    suite = Path(__file__).parent.parent / "conformance"
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-m", "not full", suite]
    done = subprocess.run(command, env=settings, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-4000:]


def test_a_stencils_neighbouring_loads_are_each_a_vector():
    @cb.kernel
    def smooth(x, out):
        i = cb.ABSOLUTE_POS
        out[i] = x[i] + x[i + 1] + x[i + 2]

    assert "gather" not in code(smooth.over(62), X[0], X[1])
