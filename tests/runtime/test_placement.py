"""Choosing a device, and lending it host arrays."""

import threading

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import cubelet as cb


@cb.kernel
def copy(x, out):
    out[cb.ABSOLUTE_POS] = x[cb.ABSOLUTE_POS]


def test_the_default_device_is_the_cpu():
    cpu = cb.device()
    assert cpu.name == "cpu"
    assert cpu is cb.device("cpu") is cb.device("cpu:0") is cb.device(cpu) is cb.devices()[0]


def test_a_device_describes_itself(device):
    assert repr(device) in map(repr, cb.devices())
    assert device is cb.device() and repr(cb.device(device.name)) == repr(device)
    assert device.plane_dim in [2**k for k in range(8)]
    assert device.max_cube_dim >= 128
    assert device.max_shared_bytes >= 16384
    assert all(map(device.supports, [cb.f32, cb.f16, np.uint8, torch.bool, cb.index]))
    assert not device.supports(np.complex64)


def test_a_tensor_names_the_device_it_would_run_on(device):
    assert cb.device(np.zeros(1)) is cb.device(torch.zeros(1)) is cb.device(cb.zeros(1)) is device
    assert cb.device(cb.zeros(1, device="cpu")).name == "cpu"


@pytest.mark.parametrize("name", ["", "abacus", "CPU", "cpu:1", "cpu:", "cpu:-1", "vulkan:99", 0])
def test_an_unknown_device_is_a_device_error(name):
    with pytest.raises(cb.DeviceError):
        cb.device(name)


def test_with_blocks_nest_and_unwind(vulkan):
    with pytest.raises(KeyError), cb.device("cpu") as cpu:
        with vulkan:
            assert cb.device() is vulkan
        assert cb.device() is cpu
        raise KeyError
    assert cb.device() is vulkan


def test_a_with_block_belongs_to_its_thread(vulkan):
    seen, inside, checked = [], threading.Event(), threading.Event()

    def other():
        with cb.device("cpu"):
            inside.set()
            checked.wait()
            seen.append(cb.device().name)

    thread = threading.Thread(target=other)
    thread.start()
    inside.wait()
    seen.append(cb.device().name)
    checked.set()
    thread.join()
    assert seen == ["vulkan", "cpu"]


def test_the_environment_sets_the_default_and_a_with_block_overrides_it(vulkan, python):
    script = """
        print(cb.zeros(1).device)
        with cb.device("cpu"):
            print(cb.zeros(1).device)
    """
    assert python(script, CUBELET_DEVICE="vulkan").split() == ["vulkan", "cpu"]


def test_a_launch_runs_where_its_tensors_live(vulkan):
    x, out = cb.asarray([1, 2, 3]), cb.zeros(3, cb.i64)
    with cb.device("cpu"):
        copy.over(3)(x, out)
    assert out.numpy().tolist() == [1, 2, 3]


def test_tensors_on_two_devices_are_refused(vulkan):
    here, there = cb.zeros(3), cb.zeros(3, device="cpu")
    copy.over(3)(here, here)
    copy.over(3)(there, there)
    for pair in [(here, there), (there, here)]:
        with pytest.raises(cb.LaunchError, match=r"on both (cpu and vulkan|vulkan and cpu)"):
            copy.over(3)(*pair)


def test_host_arrays_join_device_arrays_only_on_the_default_device(vulkan):
    x, out = cb.asarray(np.arange(3, dtype="f4")), np.zeros(3, "f4")
    copy.over(3)(x, out)
    assert out.tolist() == [0, 1, 2]
    with cb.device("cpu"), pytest.raises(cb.LaunchError, match="on both vulkan and cpu"):
        copy.over(3)(x, out)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f8"])
def test_only_the_elements_of_written_arrays_are_copied_back(vulkan, monkeypatch, dtype):
    x, memory = np.ones(5, dtype), np.zeros(15, dtype)
    download = vulkan._memory.download

    def change_the_host_meanwhile(*arguments):
        x[:], memory[::3], memory[2::3] = 9, 7, 8
        download(*arguments)

    monkeypatch.setattr(vulkan._memory, "download", change_the_host_meanwhile)
    copy.over(5)(x, memory[1::3])
    assert memory.tolist() == [7, 1, 8] * 5
    assert x.tolist() == [9] * 5


def test_elements_that_a_kernel_skips_keep_their_values(device):
    out = np.arange(10, dtype="u1")
    copy.over(3)(np.zeros(3, "u1"), out[::-1])
    assert out.tolist() == [0, 1, 2, 3, 4, 5, 6, 0, 0, 0]


@pytest.mark.parametrize("start", range(5))
def test_host_arrays_may_start_at_any_element(device, start):
    x, out = np.arange(80, dtype="u1"), np.zeros(80, "u1")
    copy.over(67)(x[4 - start :], out[start : start + 67])
    assert_array_equal(out, [0] * start + list(x[4 - start : 71 - start]) + [0] * (13 - start))


def test_launches_on_device_memory_are_ordered_and_keep_their_arguments(device):
    @cb.kernel
    def step(x, out):
        out[cb.ABSOLUTE_POS] = x[len(x) - 1 - cb.ABSOLUTE_POS] + 1

    x = cb.asarray(np.arange(5000, dtype="i4"))
    for _ in range(200):
        out = cb.empty(5000, cb.i32)
        step.over(5000)(x, out)
        x = out
    assert_array_equal(x.numpy(), np.arange(5000) + 200)


def test_importing_cubelet_and_defining_a_kernel_load_no_back_end(python):
    script = """
        def loaded():
            found = {w for w in ("llvm", "vulkan", "spirv") for name in sys.modules if w in name}
            return sorted(found | sys.modules.keys() & {"torch", "rich"})

        @cb.kernel
        def fill(x):
            x[0] = 1

        print(loaded())
        fill.over(1)(np.zeros(1))
        print(loaded())
    """
    assert python(script).splitlines() == ["[]", "['llvm']"]


@pytest.mark.parametrize("variable", ["VK_DRIVER_FILES", "CUBELET_VULKAN_LOADER"])
def test_a_missing_vulkan_driver_is_an_error_and_the_cpu_goes_on(python, tmp_path, variable):
    script = """
        @cb.kernel
        def fill(x):
            x[0] = 1

        x = np.zeros(1, "i4")
        for _ in range(2):
            try:
                fill.over(1)(x)
            except cb.DeviceError as error:
                assert "Vulkan" in error.message, error
        assert x[0] == 0
        with cb.device("cpu"):
            fill.over(1)(x)
        print(x[0], *(found for found in cb.devices() if found.name in ("cpu", "vulkan")))
    """
    assert python(script, CUBELET_DEVICE="vulkan", **{variable: tmp_path / "absent"}) == "1 cpu"
