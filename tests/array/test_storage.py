"""Making a `cb.Array`, reading it back, and exchanging it with other libraries."""

import array
import copy
import gc
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import cubelet as cb

DTYPES = "bool i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()


@cb.kernel
def increment(x):
    x[cb.coords()] += 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,), (7,), (3, 5, 2)])
def test_an_array_comes_back_as_it_went_in(device, dtype, shape):
    x = np.random.default_rng(0).integers(0, 100, shape).astype(dtype)
    made = cb.asarray(x)
    assert (made.shape, made.ndim, made.size, made.device) == (shape, x.ndim, x.size, device)
    assert made.dtype == x.dtype
    assert_array_equal(made.numpy(), x, strict=True)
    assert_array_equal(cb.zeros(shape, x.dtype).numpy(), np.zeros_like(x), strict=True)


def test_new_arrays_are_packed_f32_by_default(device):
    made = cb.empty((2, 3, 4))
    assert (made.dtype, made.strides, len(made), cb.zeros(5).shape) == (cb.f32, (12, 4, 1), 2, (5,))
    assert repr(made) == f"cb.Array(shape=(2, 3, 4), dtype=cb.f32, device='{device.name}')"


def test_zeros_clears_reused_memory(device):
    for size in (3, 1001, 70_001):
        cb.asarray(np.full(size, 255, "u1"), copy=True).numpy()
        assert not cb.zeros(size, cb.u8).numpy().any()


@pytest.mark.parametrize(
    "make",
    [
        lambda: [[1, 2], [3, 4]],
        lambda: 1.5,
        lambda: np.uint8(3),
        lambda: np.arange(12).reshape(3, 4)[::-1, ::2].T,
        lambda: np.broadcast_to(np.arange(3), (2, 3)),
        lambda: np.arange(3).astype(np.dtype("i2").newbyteorder()),
        lambda: np.arange(13, dtype="u1")[1:].view("i4"),
        lambda: torch.arange(6.0).reshape(2, 3).T,
        lambda: array.array("h", [1, 2]),
    ],
)
def test_asarray_takes_what_numpy_takes(device, make):
    assert_array_equal(cb.asarray(make()).numpy(), np.asarray(make()))


def test_asarray_converts_as_a_cast_does(device):
    made = cb.asarray(np.array([np.nan, 3e9, -3e9, -2.7], "f4"), cb.i32)
    assert made.numpy().tolist() == [0, 2**31 - 1, -(2**31), -2]
    assert_array_equal(cb.asarray(made, torch.float64).numpy(), made.numpy().astype("f8"))
    assert_array_equal(cb.asarray([0.1], np.float16).numpy(), np.array([0.1], "f2"), strict=True)


@pytest.mark.parametrize("make", [np.zeros, torch.zeros, bytearray])
def test_asarray_shares_host_memory_on_the_cpu_unless_told_to_copy(make):
    x = make(3)
    for wish in (None, False, True):
        increment.over(3)(cb.asarray(x, copy=wish))
    assert list(x) == [2, 2, 2]


def test_asarray_of_an_array_is_that_array_unless_told_to_copy(device):
    x = cb.zeros(3)
    with cb.device("cpu"):
        assert cb.asarray(x) is cb.asarray(x, cb.f32, device, copy=False) is x
        other = cb.asarray(x, copy=True)
    increment.over(3)(other)
    assert (other.device, other.numpy().sum(), x.numpy().sum()) == (device, 3, 0)


@pytest.mark.parametrize(
    ("x", "dtype"),
    [
        ([1], None),
        (np.float32(1), None),
        (np.zeros(1), cb.f32),
        (np.zeros(1, np.dtype("f4").newbyteorder()), None),
    ],
)
def test_copy_false_refuses_what_needs_a_copy(x, dtype):
    with pytest.raises(cb.LaunchError, match="without a copy"):
        cb.asarray(x, dtype, copy=False)


def test_arrays_move_between_devices(vulkan):
    there = cb.asarray(cb.asarray([1, 2], device="cpu"), device="vulkan")
    back = cb.asarray(there, device="cpu")
    assert (there.device, back.device.name, back.numpy().tolist()) == (vulkan, "cpu", [1, 2])
    for source, name in [(there, "cpu"), (back, "vulkan")]:
        with pytest.raises(cb.LaunchError, match="without a copy"):
            cb.asarray(source, device=name, copy=False)


def test_an_upload_is_a_snapshot(vulkan):
    x = np.ones(100_000, "f4")
    made = cb.asarray(x)
    x[:] = 0
    assert made.numpy().all()


def test_numpy_gives_a_copy(device):
    x = cb.zeros(3)
    x.numpy()[:] = 1
    assert not np.asarray(x).any()


def test_an_array_keeps_the_memory_it_shares_alive():
    made = [cb.asarray(make((100_000,), 7.0)) for make in (np.full, torch.full)]
    gc.collect()
    others = [np.ones(100_000), torch.ones(100_000)]
    assert [x.numpy().min() for x in made + list(map(cb.asarray, others))] == [7, 7, 1, 1]


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_or_a_pickle_has_its_own_memory(device, clone):
    if device.name == "cubins":
        pytest.skip("this stand-in cannot be found by its name")
    x = cb.asarray([1, 2])
    other = clone(x)
    increment.over(2)(other)
    assert (other.device, other.numpy().tolist(), x.numpy().tolist()) == (device, [2, 3], [1, 2])


@pytest.mark.parametrize("name", ["shape", "strides", "dtype", "device"])
def test_an_arrays_description_cannot_be_changed(name):
    with pytest.raises(AttributeError, match=name):
        setattr(cb.zeros(2), name, (1000,))


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("dtype", DTYPES)
def test_dlpack_shares_a_cpu_array(library, dtype):
    x = cb.asarray(np.zeros((3, 4), dtype)[:, ::2])
    view = library.from_dlpack(x)
    increment.over(x.shape)(x)
    view[0, 0] = 0
    assert_array_equal(x.numpy(), np.array([[0, 1], [1, 1], [1, 1]], dtype), strict=True)
    del x
    gc.collect()
    assert view.tolist() == [[0, 1], [1, 1], [1, 1]]


def test_dlpack_keeps_an_array_read_only():
    x = cb.asarray(b"abc")
    assert not np.from_dlpack(x).flags.writeable
    assert np.from_dlpack(x, copy=True).flags.writeable


def test_dlpack_exports_a_vulkan_array_only_as_a_copy_on_the_host(vulkan):
    x = cb.asarray([1, 2])
    assert x.__dlpack_device__() == (7, 0)
    assert np.from_dlpack(x, device="cpu").tolist() == [1, 2]
    # PyTorch never asks for a copy: it takes the tensor where it is, and then moves it.
    for export in (lambda: np.from_dlpack(x), lambda: torch.from_dlpack(x, device="cpu")):
        with pytest.raises(BufferError, match=r"use \.numpy\(\)"):
            export()
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(x, copy=False)


@pytest.mark.parametrize("make", [cb.empty, cb.zeros])
@pytest.mark.parametrize("shape", [2**50, (2**40, 2**40), (0, 2**70)])
def test_too_large_an_allocation_is_an_error_and_the_next_launch_works(device, make, shape):
    with pytest.raises(cb.DeviceError, match="memory"):
        make(shape)
    x = cb.zeros(2)
    increment.over(2)(x)
    assert x.numpy().tolist() == [1, 1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: cb.zeros(-1),
        lambda: cb.zeros(1.5),
        lambda: cb.zeros((1,) * 65),
        lambda: cb.empty(1, "complex64"),
        lambda: cb.empty(1, None),
        lambda: cb.empty(1, "i8"),
        lambda: cb.asarray("text"),
        lambda: cb.asarray(None),
        lambda: cb.asarray([[1], [2, 3]]),
        lambda: cb.asarray([1j], cb.i32),
        lambda: cb.asarray(["a"], cb.i32),
        lambda: cb.asarray(10**400, cb.f32),
    ],
)
def test_bad_input_is_a_launch_error(make):
    with pytest.raises(cb.LaunchError) as caught:
        make()
    assert {entry.path.name for entry in caught.traceback} == {"test_storage.py"}
