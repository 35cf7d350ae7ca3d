"""The WGSL that kernels become, and what a small profile refuses. No adapter is needed."""

import re

import numpy as np
import pytest

import cubelet as cb
from cubelet.devices.device import Device
from cubelet.targets.clike.names import Names
from cubelet.targets.wgsl.profile import Profile
from cubelet.targets.wgsl.target import WgslTarget

FULL = {"plane_dim": 32, "plane_barrier": True, "int64": True, "float64": True}


class Described(Device):
    """A device that has only a target."""

    def _sync(self):
        raise NotImplementedError

    def _program(self, function):
        raise NotImplementedError


def wgsl(launch, *arguments, **profile):
    target = Described("described", "", WgslTarget(Profile(**profile)), None)
    return launch.compile(*arguments, target=target).code


def bindings(code):
    return re.findall(r"var<storage, (\w+)> ([a-z]+)_\d+: (.*);", code)


@cb.kernel
def copy(x, out):
    out[cb.ABSOLUTE_POS] = x[cb.ABSOLUTE_POS]


@pytest.mark.parametrize("wish", ["loop", "α", "__x", "9", "", None, "a; }\n//", "x_0", "é" * 99])
def test_any_wish_gives_distinct_plain_identifiers(wish):
    names = Names()
    given = [names.fresh(each) for each in (wish, "x", wish, "x_0", None)]
    assert len(set(given)) == len(given)
    assert all(re.fullmatch(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*_\d+", name) for name in given)


def test_the_code_keeps_the_kernels_names_and_none_of_its_text():
    @cb.kernel
    def main(α, loop):
        running_total = 0.0
        for k in range(len(α)):
            running_total += α[k]
        assert running_total > 0, "*/ secret"
        print("secret", running_total)
        loop[0] = running_total

    code = wgsl(main.over(1), np.ones(9, "f4"), np.ones(1, "f4"))
    assert "var running_total_0: f32" in code
    assert code.isascii()
    assert "secret" not in code


def test_only_what_is_written_is_bound_as_writable():
    code = wgsl(copy.over(8), np.ones(8, "f4"), np.ones(8, "f4"))
    assert bindings(code) == [("read", "x", "array<f32>"), ("read_write", "out", "array<f32>")]


def test_overlapping_tensors_share_a_binding_of_words():
    x = np.ones(8, "i4")
    assert bindings(wgsl(copy.over(8), x, x.view("f4"))) == [("read_write", "x", "array<u32>")]


def test_narrow_stores_are_atomic_so_that_neighbours_survive():
    code = wgsl(copy.over(8), np.ones(8, "u1"), np.ones(16, "u1")[::2])
    assert ("read_write", "out", "array<atomic<u32>>") in bindings(code)


def test_neighbouring_threads_take_neighbouring_words():
    code = wgsl(
        copy.over(1 << 16), cb.empty(1 << 16, device="cpu"), cb.empty(1 << 16, device="cpu")
    )
    indices = re.findall(r"= x_0\[u32\((\w+)\)", code)
    for index, step in zip(indices[1:4], (128, 256, 384), strict=True):
        assert f"let {index}: i32 = {indices[0]} + {step}i;" in code


def test_only_the_librarys_arithmetic_is_concealed():
    @cb.kernel
    def apply(x, f: cb.Comptime):
        x[0] = f(x[0])

    x = np.ones(1, "f4")
    assert "^ zero" not in wgsl(apply.over(1), x, lambda v: (v + 3) * v - 2)
    assert "^ zero" in wgsl(apply.over(1), x, cb.exp)


def test_planes_of_one_need_no_subgroups_and_wider_ones_check_their_size():
    @cb.kernel
    def total(x):
        x[cb.PLANE_POS] = cb.plane_sum(cb.UNIT_POS_PLANE) + cb.plane_ballot(cb.plane_elect())[0] % 2
        cb.sync_plane()

    x = np.zeros(64, "u4")
    assert "subgroup" not in wgsl(total[1, 64], x)
    code = wgsl(total[1, 64], x, **FULL)
    assert "if (plane_dim != 32u)" in code
    assert "subgroupBarrier();" in code


@pytest.mark.parametrize(("dtype", "name"), [("f8", "f64"), ("i8", "i64"), ("u8", "u64")])
def test_a_missing_type_is_named(dtype, name):
    with pytest.raises(cb.CompileError, match=f"this device has no {name}"):
        wgsl(copy.over(1), np.ones(1, dtype), np.ones(1, dtype))


def test_a_launch_that_needs_wide_indices_is_refused_without_them():
    x = np.ones(1, "f4")
    with pytest.raises(cb.CompileError, match="this device has no i64"):
        wgsl(copy.over(1 << 31), x, x)


def test_ordered_atomics_are_refused():
    @cb.kernel
    def count(x):
        cb.atomic_add(x, 0, 1, order="release")

    with pytest.raises(cb.CompileError, match="only relaxed atomics, not order='release'"):
        wgsl(count.over(1), np.ones(1, "i4"))


def test_wide_atomics_need_the_feature_and_a_binding_of_their_own():
    @cb.kernel
    def count(x, step):
        cb.atomic_add(x, 0, step[0])

    x = np.ones(1, "i8")
    with pytest.raises(cb.CompileError, match="no atomics on i64"):
        wgsl(count.over(1), x, x, **FULL)
    with pytest.raises(cb.CompileError, match="cannot overlap a narrower one"):
        wgsl(count.over(1), x, x.view("i4"), int64_atomics=True, **FULL)


def test_too_many_tensors_are_refused():
    @cb.kernel
    def fill(tensors):
        for x in tensors:
            x[0] = 1

    with pytest.raises(cb.LaunchError, match="binds 9 buffers, but this device allows 8"):
        wgsl(fill.over(1), [np.ones(1, "f4") for _ in range(9)])
