"""A checked kernel reports what went wrong, touches nothing it should not, and never hangs."""

import re

import numpy as np
import pytest

import cubelet as cb

TABLE = np.arange(5, dtype="i4")


def fault(text):
    return pytest.raises(cb.KernelFault, match=re.escape(text))


def test_a_read_out_of_bounds_gives_zero_and_a_write_is_dropped(device):
    @cb.kernel
    def shift(x, out):
        i = cb.ABSOLUTE_POS
        out[i] = x[i + 2] + 100

    memory = np.arange(1, 41, dtype="i4").reshape(2, 20)
    expected = memory.copy()
    expected[1, 5:10] = [108, 109, 100, 100, 100]
    with fault("is out of bounds for"):
        shift.over(9)(memory[0, 5:9], memory[1, 5:10])
    assert memory.tolist() == expected.tolist()


def test_each_axis_is_checked_on_its_own(device):
    @cb.kernel
    def write(x, row, column):
        x[row, column] = 1

    x = np.zeros((2, 3), "i4")
    for index in [(0, 3), (1, -1), (2, 0), (-1, 5)]:
        with fault(f"index {index} is out of bounds for 'x' of shape (2, 3)"):
            write.over(1)(x, *index)
    assert not x.any()


@pytest.mark.parametrize(
    "index",
    [np.int64(2**32 + 1), np.uint64(2**64 - 1), np.uint32(2**32 - 1), np.int8(-1)],
    ids=repr,
)
def test_an_index_is_checked_before_it_is_narrowed(device, index):
    @cb.kernel
    def write(x, indices):
        x[indices[0]] = 1

    x = np.zeros(300, "i4")
    with fault(f"index {index} is out of bounds"):
        write.over(1)(x, np.array([index]))
    assert not x.any()


def assign_to_a_list(x, k):
    items = [0] * 5
    items[k] = 1
    return items[0]


def write_local(x, k):
    cb.local(5, cb.i32)[k] = 1
    return 0


def write_shared(x, k):
    s = cb.shared((2, 5), cb.i32)
    s[0, k] = 1
    return 0


def read_shared(x, k):
    s = cb.shared(5, cb.i32)
    s[4] = 1
    return s[k]


def write_global(x, k):
    x[:5][k] = 1
    return 0


ACCESSES = {
    "view": lambda x, k: x[1:6][k],
    "row": lambda x, k: x[:10].vectors(2)[k][0],
    "flat": lambda x, k: x[::4].flat[k],
    "atomic": lambda x, k: cb.atomic_add(x[:5], k, 0),
    "local": lambda x, k: cb.local(5, cb.i32)[k],
    "local write": write_local,
    "shared": read_shared,
    "shared write": write_shared,
    "write": write_global,
    "table": lambda x, k: TABLE[k],
    "tuple": lambda x, k: (1, 2, k, 4, 5)[k],
    "list": assign_to_a_list,
}


@pytest.mark.parametrize("access", ACCESSES.values(), ids=ACCESSES)
def test_every_kind_of_memory_is_checked(device, access):
    @cb.kernel
    def run(x, indices, out):
        out[0] = access(x, indices[0])

    x, out = np.ones(20, "i4"), np.zeros(1, "i4")
    run[1, 1](x, np.int32([4]), out)
    # Some of these addresses are sure to be unmapped, should a driver read them.
    for index in (5, -1, *(sign << bits for bits in range(18, 31, 2) for sign in (1, -1))):
        out[0] = 77
        with pytest.raises(cb.KernelFault, match=rf"index (\(0, )?{index}\)? is out of bounds"):
            run[1, 1](x, np.int32([index]), out)
        assert out[0] == 0


def test_an_empty_tensor_has_no_elements(device):
    @cb.kernel
    def last(x, out):
        out[0] = x[-1]

    with fault("index -1 is out of bounds for 'x' of shape (0,)"):
        last.over(1)(np.zeros(0, "f4"), np.zeros(1, "f4"))


def test_an_access_that_does_not_run_is_no_fault(device):
    @cb.kernel
    def guarded(x, n, out):
        i = cb.ABSOLUTE_POS
        total = x[i] if i < len(x) else -1
        for _ in range(n):
            total += x[1000] // n
        for k in range(1000):
            if k >= len(x):
                break
            total += x[k]
        if 0 < i <= len(x) and x[i - 1] and 1 // i >= 0:
            total += 100
        out[i] = total

    out = np.zeros(21, "i4")
    guarded[1, 21](np.ones(3, "i4"), 0, out)
    assert out.tolist() == [4, 104, 104, 102] + [2] * 17


def test_a_launch_that_was_in_bounds_before_is_checked_again(device):
    @cb.kernel
    def window(x, offset, width, out):
        i = cb.ABSOLUTE_POS
        for k in range(width):
            out[i] += x[i + k + offset]

    x, out = np.ones(40, "f4"), np.zeros(40, "f4")
    for count, offset, width, index in [(38, 0, 4, 40), (37, 1, 4, 40), (37, -1, 4, -1)]:
        for _ in range(2):
            window.over(37)(x, 0, 4, out)
        with fault(f"index {index} is out of bounds for 'x'"):
            window.over(count)(x, offset, width, out)


def test_an_index_that_wraps_is_still_checked(device):
    @cb.kernel
    def strided(x, stride):
        x[cb.i32(cb.ABSOLUTE_POS) * cb.i32(stride)] = 1

    x = np.zeros(100, "i4")
    with fault("is out of bounds"):
        strided.over(9)(x, 2**29)
    assert np.flatnonzero(x).tolist() == [0]


def test_integer_division_by_zero_gives_zero_and_faults(device):
    @cb.kernel
    def divide(a, b, out):
        i = cb.ABSOLUTE_POS
        out[0, i], out[1, i] = a[i] // b[i], a[i] % b[i]

    out = np.ones((2, 3), "i4")
    with fault("integer division by zero"):
        divide.over(3)(np.int32([7, 7, 7]), np.int32([2, 0, -2]), out)
    assert out.tolist() == [[3, 0, -4], [1, 0, -1]]


def test_a_zero_step_is_a_fault_and_not_a_hang(device):
    @cb.kernel
    def walk(steps, out):
        for _ in range(0, 5, steps[cb.ABSOLUTE_POS]):
            out[cb.ABSOLUTE_POS] += 1

    out = np.zeros(3, "i4")
    with fault("the step of a range is zero"):
        walk.over(3)(np.int32([1, 0, 2]), out)
    assert out[[0, 2]].tolist() == [5, 3]


def test_a_negative_bound_does_not_wrap_in_an_unsigned_range(device):
    @cb.kernel
    def walk(start, step, out):
        for _ in range(start, 3, step):
            out[0] += 1

    with fault("a range that counts in u32 cannot take -1"):
        walk.over(1)(np.uint32(9), -1, np.zeros(1, "i4"))


def test_vectors_must_divide_their_axis(device):
    @cb.kernel
    def first(x, out):
        out[0] = x.vectors(4)[0][0]

    with fault("vectors of 4 do not divide the last axis of 'x', of size 6"):
        first.over(1)(np.zeros(6, "f4"), np.zeros(1, "f4"))


def test_assert_and_raise_fault_under_run_time_control(device):
    @cb.func
    def positive(v):
        if v < 0:
            raise ValueError(f"{v} is negative")
        return v

    @cb.kernel
    def check(x):
        v = positive(x[cb.ABSOLUTE_POS])
        assert v != 7, "unlucky"

    check.over(3)(np.int32([1, 2, 3]))
    with fault("ValueError: -4 is negative"):
        check.over(3)(np.int32([1, -4, 3]))
    with fault("assertion failed: unlucky"):
        check.over(3)(np.int32([1, 2, 7]))


def test_a_unit_that_has_faulted_leaves_its_while_loops(device):
    @cb.kernel
    def find(x, out):
        i = k = cb.ABSOLUTE_POS
        while x[k] != 9:
            k += 1
        out[i] = k

    @cb.kernel
    def spin(x):
        step = x[len(x)]
        while x[0] < 10:
            x[0] += step

    out = np.zeros(5, "i4")
    with fault("index 5 is out of bounds"):
        find.over(5)(np.int32([0, 0, 9, 0, 0]), out)
    assert out[:3].tolist() == [2, 2, 2]
    with fault("index 1 is out of bounds"):
        spin.over(1)(np.zeros(1, "i4"))


def test_a_unit_that_has_faulted_still_reaches_barriers(device):
    @cb.kernel
    def total(x, out):
        for _ in range(2):
            v = x[cb.UNIT_POS]
            assert cb.UNIT_POS != 38
            if cb.UNIT_POS == 39:
                raise ValueError
            out[cb.UNIT_POS] = cb.cube_sum(v)

    out = np.zeros(40, "i4")
    with pytest.raises(cb.KernelFault):
        total[1, 40](np.ones(30, "i4"), out)
    assert (out[:30] == 30).all()


def test_the_first_fault_is_raised_once_and_the_device_stays_usable(device):
    @cb.kernel
    def twice(x, k):
        x[k] = 1
        x[k + 1] = 2

    x = np.zeros(2, "i4")
    with fault("index 2 is out of bounds for 'x' of shape (2,) (in kernel 'twice')"):
        twice.over(1)(x, 2)
    device.sync()
    twice.over(1)(x, 0)
    assert x.tolist() == [1, 2]


def test_a_fault_on_device_memory_is_raised_by_the_next_read_back(device):
    @cb.kernel
    def write(x, k):
        x[k] = 1

    x = cb.zeros(2, cb.i32, device=device)
    with fault("index 5 is out of bounds"):
        write.over(1)(x, 5)
        x.numpy()
    assert x.numpy().tolist() == [0, 0]


@pytest.mark.usefixtures("compiled")
def test_an_unchecked_kernel_skips_its_assertions(device):
    @cb.kernel(checked=False)
    def run(x):
        assert x[0] > 0
        x[0] = 5

    x = np.zeros(1, "i4")
    run.over(1)(x)
    assert x[0] == 5
