"""Every kind of tensor that a launch takes, and those that it refuses."""

import array
import ctypes
import mmap
import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import cubelet as cb

DTYPES = "bool i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()
VIEWS = {
    "packed": lambda x: x,
    "transposed": lambda x: x.transpose(2, 0, 1),
    "reversed": lambda x: x[::-1, ::-1, ::-1],
    "stepped": lambda x: x[::2, 1::3, ::-2],
    "offset": lambda x: x[1:, 1:, 1:],
    "column": lambda x: x[1, :, 2],
    "new axes": lambda x: x[None, :, None, 2, :1],
    "element": lambda x: x[1, 2, 3, ...],
}


@cb.kernel
def copy(x, out):
    out[cb.coords()] = x[cb.coords()]


@cb.kernel
def increment(x):
    x[cb.coords()] += 1


class Exporter:
    """Offers DLPack and nothing else."""

    def __init__(self, array, device=(1, 0)):
        self.array, self.device = array, device

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device


def block():
    return np.arange(4 * 7 * 19, dtype="i4").reshape(4, 7, 19)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_read_and_written(device, dtype):
    x = (np.arange(37) % 5 * 25).astype(dtype)
    out = np.ones(40, dtype)
    copy.over(37)(x, out[1:38])
    assert_array_equal(out, [1, *x, 1, 1])


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides_are_read(device, view):
    x = view(block())
    out = np.full(x.shape, -1, "i4")
    copy.over(x.shape)(x, out)
    assert_array_equal(out, x)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_is_written_and_nothing_around_it(device, view):
    x, expected = block(), block()
    view(expected)[...] += 2
    for _ in range(2):
        increment.over(view(x).shape)(view(x))
    assert_array_equal(x, expected)


def test_zero_strides_repeat_an_element(device):
    x = np.broadcast_to(np.arange(3, dtype="i4")[:, None], (2, 3, 21))
    out = np.zeros(x.shape, "i4")
    copy.over(x.shape)(x, out)
    assert_array_equal(out, x)


def test_a_kernel_sees_shapes_and_strides_in_elements(device):
    @cb.kernel
    def describe(x, out):
        for k, fact in enumerate((*x.shape, *x.strides, x.ndim, x.size, len(x))):
            out[k] = fact

    out = np.zeros(7, "i4")
    describe.over(1)(np.zeros((6, 10))[::-2, ::3], out)
    assert out.tolist() == [3, 4, -20, 3, 2, 12, 3]


def test_an_array_with_no_axes_is_indexed_by_the_empty_tuple(device):
    @cb.kernel
    def double(x, out):
        out[()] = 2 * x[()]

    out = np.zeros((), "f4")
    for value in (1.5, 4.0):
        double.over(1)(np.array(value, "f4"), out)
        assert out == 2 * value


def test_overlapping_arguments_see_each_others_writes(device):
    @cb.kernel
    def running_sum(behind, ahead):
        for i in range(len(ahead)):
            ahead[i] += behind[i]

    x = np.ones(50, "i4")
    running_sum.over(1)(x[:-1], x[1:])
    assert_array_equal(x, np.arange(1, 51))


def test_a_load_is_repeated_after_a_store_through_another_argument(device):
    @cb.kernel
    def reread(a, b, out):
        i = cb.ABSOLUTE_POS
        before = a[i]
        b[i] = before + 1
        out[i] = a[i] - before

    x, out = np.arange(64, dtype="i4"), np.zeros(64, "i4")
    reread.over(64)(x, x.copy(), out)
    assert (out == 0).all()
    reread.over(64)(x, x, out)
    assert (out == 1).all()


def test_arguments_of_different_dtypes_may_overlap(device):
    @cb.kernel
    def pun(words, halves, out):
        words[1] = 0x01010101
        out[0] = halves[1]

    x, out = np.zeros(4, "u4"), np.zeros(1, "u4")
    pun.over(1)(x, x.view("u2")[1:], out)
    assert out[0] == 0x0101


def test_interleaved_outputs_keep_each_others_elements(device):
    @cb.kernel
    def both(even, odd):
        even[cb.ABSOLUTE_POS], odd[cb.ABSOLUTE_POS] = 1, 2

    x = np.zeros(66, "u1")
    both.over(33)(x[::2], x[1::2])
    assert x.tolist() == [1, 2] * 33


def test_a_read_only_array_can_be_read_but_not_written(device):
    x, out = np.arange(5, dtype="i4"), np.zeros(5, "i4")
    x.flags.writeable = False
    copy.over(5)(x, out)
    assert_array_equal(out, x)
    with pytest.raises(cb.LaunchError, match="writes to 'out', but it is read-only"):
        copy.over(5)(out + 1, x)
    assert_array_equal(x, range(5))


def test_an_atomic_load_is_a_read_and_any_other_atomic_a_write(device):
    @cb.kernel
    def touch(x, out, writes: cb.Comptime):
        out[0] = cb.atomic_add(x, 0, 1) if writes else cb.atomic_load(x, 0)

    x, out = np.frombuffer(np.int32(7).tobytes(), "i4"), np.zeros(1, "i4")
    touch.over(1)(x, out, False)
    assert out[0] == 7
    with pytest.raises(cb.LaunchError, match="read-only"):
        touch.over(1)(x, out, True)


@pytest.mark.filterwarnings("error")
def test_the_results_of_broadcast_arrays_are_read_only(device):
    x, out = np.broadcast_arrays(np.arange(3, dtype="i4"), np.zeros((2, 3), "i4"))
    copy.over((2, 3))(x, out)
    assert out.tolist() == [[0, 1, 2]] * 2
    with pytest.raises(cb.LaunchError, match="read-only"):
        copy.over((2, 3))(out, x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: np.zeros(17, "u1")[1:].view("f4"), "not aligned"),
        (lambda: np.zeros(4, "f4,u1")["f0"], "not aligned"),
        (lambda: torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1), "not aligned"),
        (lambda: np.zeros(4, np.dtype("f4").newbyteorder()), "byte order"),
        (lambda: np.zeros(4, "c8"), "complex64"),
        (lambda: np.zeros(4, object), "object"),
        (lambda: np.zeros(4, "M8[s]"), "datetime64"),
        (lambda: np.array(["a"] * 4), "U1"),
        (lambda: np.ma.masked_array(np.zeros(4, "f4")), "masked"),
        (lambda: torch.zeros(4, dtype=torch.complex64), "complex64"),
        (lambda: torch.zeros(4, device="meta"), "meta"),
        (lambda: torch.zeros(4).to_sparse(), "not a plain strided"),
        (lambda: torch.ones(4, dtype=torch.complex64).conj().imag, "not a plain strided"),
        (lambda: Exporter(np.zeros(4, "f4"), device=(8, 0)), "DLPack device type 8"),
        (lambda: Exporter(np.zeros(4, object)), "DLPack"),
        (lambda: (ctypes.c_char_p * 4)(), "dtype"),
    ],
)
def test_a_tensor_that_cannot_be_addressed_is_refused_by_name(make, message):
    with pytest.raises(cb.LaunchError, match=f"'x' .*{message}"):
        copy.over(4)(make(), np.zeros(4, "f4"))


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (np.zeros(17, "u1")[1:].view("f4"), "not aligned"),
        (np.zeros(4, np.dtype("f4").newbyteorder()), "byte order"),
    ],
)
def test_an_odd_array_is_not_taken_for_the_last_and_asarray_copies_it(
    device, launchers, odd, message
):
    odd[:], out = range(4), np.zeros(4, "f4")
    for _ in range(3):
        copy.over(4)(np.ones(4, "f4"), out)
    with pytest.raises(cb.LaunchError, match=f"'x' .*{message}"):
        copy.over(4)(odd, out)
    assert cb.asarray(odd).numpy().tolist() == [0, 1, 2, 3]


def test_a_closed_buffer_is_refused():
    closed = mmap.mmap(-1, 4)
    closed.close()
    with pytest.raises(cb.LaunchError, match="'x' could not be read as a buffer"):
        increment.over(4)(closed)


def test_a_field_of_an_aligned_record_array_is_a_tensor(device):
    records = np.zeros(9, np.dtype("u1,i4", align=True))
    increment.over(9)(records["f1"])
    assert records.tolist() == [(0, 1)] * 9


def test_a_memory_mapped_file_is_written(device, tmp_path):
    x = np.memmap(tmp_path / "data", "u1", "w+", shape=5)
    increment.over(5)(x)
    x.flush()
    assert (tmp_path / "data").read_bytes() == b"\1" * 5


@pytest.mark.parametrize("name", "bool int8 int64 uint8 uint32 float16 float32 float64".split())
def test_pytorch_tensors_are_read_and_written(device, name):
    x = (torch.arange(60).reshape(6, 10) % 7).to(getattr(torch, name))[1:, ::3].T
    for _ in range(2):
        out = torch.ones(x.shape, dtype=x.dtype)
        copy.over(x.shape)(x, out)
        assert out.tolist() == x.tolist()


def test_pytorch_and_numpy_mix_in_one_launch(device):
    out = np.zeros((3, 2), "f4")
    copy.over((3, 2))(torch.tensor([1.0, 2.0]).expand(3, 2), out)
    assert out.tolist() == [[1, 2]] * 3


def test_a_tensor_that_requires_a_gradient_can_only_be_read(device):
    weights, out = torch.nn.Parameter(torch.ones(3)), torch.zeros(3)
    copy.over(3)(weights * 2, out)
    assert out.tolist() == [2, 2, 2]
    assert not out.requires_grad
    with pytest.raises(cb.LaunchError, match="requires a gradient"):
        copy.over(3)(out, weights)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray([1, 2, 3]),
        lambda: array.array("i", [1, 2, 3]),
        lambda: (ctypes.c_float * 3)(1, 2, 3),
        lambda: memoryview(array.array("i", [3, 0, 2, 0, 1]))[::-2],
    ],
)
def test_buffers_are_written_in_place(device, make):
    buffer = make()
    for _ in range(2):
        increment.over(3)(buffer)
    assert list(buffer) == [3, 4, 5]


def test_bytes_are_a_read_only_tensor(device):
    out = np.zeros(3, "u1")
    copy.over(3)(b"abc", out)
    assert out.tobytes() == b"abc"
    with pytest.raises(cb.LaunchError, match="read-only"):
        increment.over(3)(b"abc")


def test_dlpack_tensors_are_written_in_place(device):
    x = np.zeros((3, 4), "i4")
    for _ in range(2):
        increment.over((3, 2))(Exporter(x[:, ::2]))
    assert x.tolist() == [[2, 0, 2, 0]] * 3
    x.flags.writeable = False
    with pytest.raises(cb.LaunchError, match="read-only"):
        increment.over((3, 4))(Exporter(x))


def test_cubelet_arrays_are_written_in_place(device):
    x = cb.asarray(np.arange(6, dtype="i4").reshape(2, 3))
    for _ in range(3):
        increment.over(x.shape)(x)
    assert x.numpy().tolist() == [[3, 4, 5], [6, 7, 8]]


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, memoryview, Exporter, cb.asarray])
def test_the_cpu_copies_no_host_array(wrap):
    x = np.zeros((2048, 2048), "i4")[:, ::2]
    increment.over(x.shape)(wrap(x))
    tracemalloc.start()
    try:
        increment.over(x.shape)(wrap(x))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes // 20
    assert (x == 2).all()
