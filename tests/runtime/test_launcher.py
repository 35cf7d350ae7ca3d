"""Repeated launches take a generated fast path, which must notice every change that matters."""

import ctypes
import inspect
import pickle
import random
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import cubelet as cb
from cubelet.runtime import launcher, torch_records

pytestmark = pytest.mark.usefixtures("launchers")


class Options(NamedTuple):
    scale: float
    name: str


def make_scale():
    @cb.kernel
    def scale(x, out, factor):
        out[cb.coords()] = x[cb.coords()] * factor

    return scale


def numbers(dtype="f4"):
    return np.arange(64).astype(dtype)


@pytest.fixture
def scale(slow_launches, launchers):
    """A kernel that has a launcher for packed f32 NumPy vectors and a float."""
    kernel = make_scale()
    for _ in range(3):
        kernel.over(8)(numbers(), numbers(), 2.0)
    assert len(slow_launches) == 1
    return kernel


@pytest.mark.parametrize(
    "make",
    [
        lambda n: np.ones(n, "f4"),
        lambda n: np.ones((n, 3), "f4")[::-1, 1],
        lambda n: pickle.loads(pickle.dumps(np.ones(n, "f4"))),
        lambda n: torch.ones(n),
        lambda n: cb.asarray(np.ones(n, "f4")),
    ],
    ids=["numpy", "strided", "unpickled", "torch", "cubelet"],
)
def test_a_repeated_launch_skips_the_general_path(make, slow_launches):
    @cb.kernel
    def mixed(x, n, options, half, f, nothing=None):
        x[cb.ABSOLUTE_POS] = f(n) * options.scale + half

    for n in range(2, 9):
        x = make(n)
        mixed.over(n)(x, n, Options(n / 2, "a"), np.float16(n), lambda v: v + 1)
        assert_array_equal(x, (n + 1) * n / 2 + n)
    assert len(slow_launches) == 1


def test_a_repeated_launch_on_device_memory_skips_the_general_path(device, slow_launches):
    scale, x = make_scale(), cb.asarray(numbers())
    for _ in range(5):
        scale.over(64)(x, x, 2.0)
    assert_array_equal(x.numpy(), numbers() * 32)
    assert len(slow_launches) == 1


def test_a_launcher_in_much_use_is_replaced_once(monkeypatch, slow_launches, launchers):
    monkeypatch.setattr(launcher, "_LAUNCHES_IN_PYTHON", 5)
    scale, x = make_scale(), np.ones(8)
    for _ in range(30):
        scale.over(8)(x, x, 2.0)
    assert x.tolist() == [2**30] * 8
    assert len(slow_launches) == (2 if launchers == "python" else 1)
    (run,) = scale._launchers
    assert any(
        getattr(value, "__name__", "") == "launch" and inspect.isbuiltin(value)
        for value in run.__globals__.values()
    )


def test_launches_go_on_where_a_launcher_cannot_be_compiled(monkeypatch, slow_launches):
    monkeypatch.setattr(launcher, "_LAUNCHES_IN_PYTHON", 2)
    monkeypatch.setattr(launcher, "debugging", lambda: False)
    monkeypatch.setitem(sys.modules, "cubelet.devices.native.script", None)
    scale, x = make_scale(), np.ones(8)
    for _ in range(10):
        scale.over(8)(x, x, 2.0)
    assert x.tolist() == [1024] * 8 and len(slow_launches) <= 2


def test_a_compiled_launcher_can_be_collected_in_a_cycle(python):
    script = """
        import gc
        from cubelet.devices.native import script
        from cubelet.runtime import launcher

        launcher._LAUNCHES_IN_PYTHON, build = 1, script._built_in
        # This changes the order in which the collector clears things.
        script._built_in = lambda text: (gc.collect(0), build(text))[1]
        gc.disable()
        for _ in range(3):
            @cb.kernel
            def bump(x):
                x[0] += 1

            bump.cycle, x = bump, np.zeros(1)
            for _ in range(5):
                bump.over(1)(x)
            del bump
            gc.collect()
        print(x[0])
    """
    spoil = {"MALLOC_PERTURB_": "255", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    assert python(script, PYTHONMALLOC="malloc", **spoil) == "5.0"


def test_integers_of_under_a_byte_are_not_taken_for_bytes():
    scale, out = make_scale(), torch.zeros(8)
    scale.over(8)(torch.ones(8, dtype=torch.uint8), out, 2.0)
    with pytest.raises(cb.LaunchError, match="uint4"):
        scale.over(8)(torch.empty(8, dtype=torch.uint4), out, 2.0)


@pytest.mark.parametrize("number", [np.uint64(2**64 - 1), np.uint64(2**63), np.int64(-(2**63))])
def test_the_widest_integers_are_passed_whole(number, slow_launches):
    @cb.kernel
    def store(out, n):
        out[0] = n

    out = np.zeros(1, number.dtype)
    for each in (number.dtype.type(1), number, number):
        store.over(1)(out, each)
        assert out[0] == each
    assert len(slow_launches) == 1


def test_a_launcher_keeps_no_reference_to_its_arguments(scale):
    x, out, factor = torch.ones(8), numbers(), float("2.5")
    scale.over(8)(x, out, factor)
    before = [sys.getrefcount(value) for value in (x, out, factor)]
    for _ in range(20):
        scale.over(8)(x, out, factor)
    assert [sys.getrefcount(value) for value in (x, out, factor)] == before


CHANGES = {
    "dtype of the same size": lambda: numbers("i4")[:8],
    "wider dtype": lambda: numbers("f8")[:8],
    "step": lambda: numbers()[::8],
    "direction": lambda: numbers()[7::-1],
    "zero stride": lambda: np.broadcast_to(np.float32(3), 8),
    "library": lambda: torch.arange(8.0),
    "buffer": lambda: memoryview(numbers()[:8]),
    "cubelet": lambda: cb.asarray(numbers()[::8]),
}


@pytest.mark.parametrize("make", CHANGES.values(), ids=CHANGES)
def test_a_changed_tensor_is_read_as_what_it_now_is(scale, make):
    x, out = make(), np.zeros(8, "f4")
    scale.over(8)(x, out, 2.0)
    assert_array_equal(out, np.asarray(x) * 2)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (numbers().astype(np.dtype("f4").newbyteorder()), "byte order"),
        (np.zeros(65, "u1")[1:].view("f4"), "not aligned"),
        (np.ma.masked_array(numbers()), "masked"),
        ({}, "cannot take"),
    ],
)
def test_a_bad_tensor_is_still_refused(scale, x, message):
    with pytest.raises(cb.LaunchError, match=message):
        scale.over(8)(x, numbers(), 2.0)


def test_a_stride_that_is_not_whole_elements_is_still_refused():
    scale = make_scale()
    scale.over(8)(numbers()[::2], numbers(), 2.0)
    with pytest.raises(cb.LaunchError, match="not aligned"):
        scale.over(8)(np.zeros(8, "f4,f4,u1")["f0"], numbers(), 2.0)


def test_a_change_of_rank_is_noticed(scale):
    x, out = numbers().reshape(8, 8), np.zeros((8, 8), "f4")
    scale.over((8, 8))(x, out, 2.0)
    assert_array_equal(out, x * 2)
    with pytest.raises(cb.CompileError):
        scale.over((8, 8))(numbers(), numbers(), 2.0)


def test_an_array_changed_in_place_is_noticed(scale):
    x, out = numbers(), numbers()
    scale.over(8)(x, out, 2.0)
    out.flags.writeable = False
    with pytest.raises(cb.LaunchError, match="read-only"):
        scale.over(8)(x, out, 3.0)
    assert out[1] == 2


def test_a_broadcast_output_is_still_refused():
    scale, x = make_scale(), numbers().reshape(8, 8)
    scale.over((8, 8))(x, x.copy(), 2.0)
    with pytest.raises(cb.LaunchError, match="read-only"):
        scale.over((8, 8))(x, np.broadcast_arrays(numbers()[:8], x)[0], 2.0)


def test_changes_to_pytorch_tensors_are_noticed():
    scale, x, out = make_scale(), torch.ones(8), torch.zeros(8)
    scale.over(8)(x, out, 2.0)
    for bad in (x.to("meta"), x.to_sparse(), torch._neg_view(x)):
        with pytest.raises(cb.LaunchError):
            scale.over(8)(bad, out, 2.0)
    with pytest.raises(cb.LaunchError, match="requires a gradient"):
        scale.over(8)(x, out.requires_grad_(), 3.0)
    assert out.tolist() == [2] * 8


def test_machine_code_reads_what_pytorch_says_of_negation_and_storage():
    records, z = torch_records.find(), torch.ones(4, dtype=torch.complex64)
    with torch.inference_mode():
        samples = [z.imag, z.conj().imag, torch.ones(2, 3)[1], torch.ones_like(z).conj().imag]
    for x in samples:
        scope = {"word": lambda address: ctypes.c_int64.from_address(address).value, "x": x}
        assert bool(eval(records.is_negated("x"), scope)) == x.is_neg()
        assert eval(records.storage_of("x"), scope) == x.untyped_storage()._cdata


PYTORCH_CHANGES = {
    "dtype of the same size": lambda: torch.arange(8, dtype=torch.int32),
    "step": lambda: torch.arange(16.0)[::2],
    "zero stride": lambda: torch.tensor(3.0).expand(8),
    "offset": lambda: torch.arange(11.0)[3:],
    "parameter": lambda: torch.nn.Parameter(torch.arange(8.0)),
}


@pytest.mark.parametrize("make", PYTORCH_CHANGES.values(), ids=PYTORCH_CHANGES)
def test_a_changed_pytorch_tensor_is_read_as_what_it_now_is(make):
    scale, out = make_scale(), torch.zeros(8)
    scale.over(8)(torch.ones(8), out, 2.0)
    for _ in range(2):
        scale.over(8)(x := make(), out.zero_(), 2.0)
        assert out.tolist() == (x * 2).tolist()
    with pytest.raises(cb.CompileError):
        scale.over(8)(torch.ones(8, 1), out, 2.0)


def test_writing_a_lazy_pytorch_clone_leaves_its_source_alone():
    scale, x = make_scale(), torch.ones(8)
    for _ in range(3):
        scale.over(8)(torch.ones(8), clone := x._lazy_clone(), 2.0)
        assert (x.tolist(), clone.tolist()) == ([1] * 8, [2] * 8)


def test_a_read_only_cubelet_array_is_still_refused():
    scale, x = make_scale(), cb.asarray(numbers())
    scale.over(8)(x, x, 2.0)
    with pytest.raises(cb.LaunchError, match="read-only"):
        scale.over(8)(x, cb.asarray(np.frombuffer(bytes(32), "f4")), 2.0)


def test_a_tensor_that_has_become_too_short_faults(device):
    scale, x, memory = make_scale(), numbers(), np.zeros(64, "f4")
    scale.over(8)(x, memory[:8], 0.0)
    for _ in range(2):
        with pytest.raises(cb.KernelFault):
            scale.over(8)(x, memory[:7], 2.0)
    assert memory.tolist() == [0, 2, 4, 6, 8, 10, 12] + [0] * 57


@pytest.mark.parametrize("factor", [3, True, np.float16(0.1), np.int8(-2), 1e39, 2**40])
def test_a_changed_scalar_is_read_as_what_it_now_is(scale, factor):
    x, out = numbers() + 1, numbers()
    scale.over(64)(x, out, factor)
    with np.errstate(over="ignore"):
        assert_array_equal(out, x * np.float32(factor))


def test_a_changed_cube_size_or_launch_form_is_noticed():
    @cb.kernel
    def mark(out):
        out[cb.ABSOLUTE_POS] += 1

    plane = cb.device().plane_dim
    launches = [(mark[2, 3], 6), (mark[2, 4], 8), (mark[2, (4, 2)], 16), (mark[(2, 3), 4], 24)]
    launches += [(mark.over(2), 2), (mark.over((2, 5)), 10), (mark[2, cb.planes(1)], 2 * plane)]
    for launch, units in [*launches, (mark[0, 3], 0), (mark.over(0), 0), *launches]:
        for _ in range(2):
            out = np.zeros(256, "i4")
            launch(out)
            assert out.tolist() == [1] * units + [0] * (256 - units)


def test_a_changed_structure_is_noticed():
    @cb.kernel
    def describe(out, parts):
        out[0] = 100 * len(parts) + 10 * isinstance(parts, list) + (parts[0] is None)

    out = np.zeros(1, "i4")
    for parts, expected in [
        ((1, 2), 200),
        ([1, 2], 210),
        ([1, 2, 3], 310),
        ([None, 2, 3], 311),
    ] * 2:
        describe.over(1)(out, parts)
        assert out[0] == expected


def test_facts_about_layout_are_rechecked(device):
    @cb.kernel
    def flatten(x, out):
        out[cb.ABSOLUTE_POS] = x.flat[cb.ABSOLUTE_POS] + 100 * (x.shape[1] % x.vector_size)

    matrix = numbers().reshape(8, 8)
    for x in [matrix[:4], matrix[:, :4], matrix[:, 1:4], matrix.ravel()[1:33].reshape(4, 8)] * 2:
        out = np.zeros(x.size, "f4")
        flatten.over(x.size)(x, out)
        assert_array_equal(out, x.ravel())


def test_a_changed_default_device_is_noticed(vulkan, monkeypatch):
    @cb.kernel
    def where_am_i(out):
        out[0] = 1

    cpu, out, targets = cb.device("cpu"), np.zeros(1, "i4"), []
    sync = vulkan._sync
    monkeypatch.setattr(vulkan, "_sync", lambda: (targets.append(vulkan), sync()))
    for chosen in (cpu, cpu, vulkan, cpu, vulkan):
        targets.clear()
        with chosen:
            where_am_i.over(1)(out)
        assert bool(targets) == (chosen is vulkan)


def test_a_changed_device_variable_is_noticed(scale, monkeypatch):
    monkeypatch.setenv("CUBELET_DEVICE", "abacus")
    with pytest.raises(cb.DeviceError, match="CUBELET_DEVICE is 'abacus'"):
        scale.over(8)(numbers(), numbers(), 2.0)


def test_a_kernel_cannot_launch_another_by_either_path(scale):
    def launch():
        scale.over(8)(numbers(), numbers(), 2.0)
        return 1

    @cb.kernel
    def outer(out):
        out[0] = launch()

    with pytest.raises(cb.CompileError, match="cannot launch another"):
        outer.over(1)(numbers())


def test_a_random_sequence_of_launches_agrees_with_numpy():
    @cb.kernel
    def shifted(x, out, shift):
        i, j = cb.coords()
        out[i, j] = x[i, j + shift]

    pick = random.Random(0)

    def view(base):
        rows, columns = (slice(pick.randrange(3), None, pick.choice([1, 1, 2])) for _ in "rc")
        return pick.choice([base, base.T, base[::-1]])[rows, columns]

    for _ in range(400):
        x, memory = view(np.arange(144, dtype="i4").reshape(12, 12) + 1), np.zeros((12, 12), "i4")
        out, shift = view(memory), pick.randint(-1, 3)
        shape, expected, faults = (pick.randint(1, 6), pick.randint(1, 6)), out.copy(), False
        for i, j in np.ndindex(shape):
            readable = i < x.shape[0] and 0 <= j + shift < x.shape[1]
            writable = i < out.shape[0] and j < out.shape[1]
            faults |= not (readable and writable)
            if readable and writable:
                expected[i, j] = x[i, j + shift]
        if faults:
            with pytest.raises(cb.KernelFault):
                shifted.over(shape)(x, out, shift)
        else:
            shifted.over(shape)(x, out, shift)
        assert_array_equal(out, expected)
        assert memory.sum() == expected.sum()
