"""The passes that make indexing cheap on a GPU leave every result as it was."""

import operator
import re

import numpy as np
import pytest

import cubelet as cb
from arrays import aligned

WIDE = 2**40


@cb.kernel
def guarded_rows(x, out, width):
    row = cb.CUBE_POS
    if width == 3:
        out[0, 0] = row * 7
    for k in cb.unroll(range(8)):
        if (j := cb.UNIT_POS + 4 * k) < min(width, x.shape[1]):
            out[row, j] = x[row, j] + (row * 7 + width)


def test_many_branches_share_one_product_and_one_pointer():
    x = np.zeros((3, 32), "i8")
    code = guarded_rows[3, 4].compile(x, x.copy(), WIDE, target="cuda-sm90").code
    assert code.count("* in.out_stride0_0") == code.count("in.out_0 + ") == 1


@pytest.mark.parametrize("width", [3, 18, WIDE])
def test_what_branches_share_is_right_in_each(device, width):
    if width == WIDE and not device.supports(cb.i64):
        pytest.skip("no 64-bit integers")
    x, out = np.arange(30.0, dtype="f4").reshape(1, 30), np.zeros((1, 30), "f4")
    guarded_rows[1, 1 if width == 3 else 4](x, out, width)
    reached = [0] if width == 3 else slice(width)
    expected = np.zeros_like(x)
    expected[:, reached] = x[:, reached] + width
    np.testing.assert_array_equal(out, expected)


COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)


@cb.kernel
def compare(out, n, start: cb.Comptime, wide):
    for k, test in enumerate(COMPARISONS):
        out[k, cb.UNIT_POS] = test(cb.UNIT_POS + start, n)


def test_a_small_index_is_compared_in_32_bits():
    code = compare[1, 4].compile(np.zeros((6, 4), bool), 1, 0, WIDE, target="cuda-sm90").code
    assert not re.search(r"bool .*in\.n_0", code)


@pytest.mark.parametrize("start", [0, 2**31 - 5, 2**31 - 4, -(2**31), 1 - 2**31])
def test_a_comparison_holds_for_arguments_past_32_bits(device, start):
    if not device.supports(cb.i64):
        pytest.skip("no 64-bit integers")
    for n in (1, start + 2, 2**31 - 1, 2**31, 2**32 + 1, -(2**31), -(2**31) - 1, 1 - 2**32):
        out = np.zeros((6, 4), bool)
        compare[1, 4](out, n, start, WIDE)
        assert out.tolist() == [[test(k + start, n) for k in range(4)] for test in COMPARISONS]


@cb.kernel
def sum_range(x, ends, out):
    total = 0
    for i in range(ends[cb.ABSOLUTE_POS, 0], ends[cb.ABSOLUTE_POS, 1], 3):
        total += x[cb.u8(i)]
    out[cb.ABSOLUTE_POS] = total


def test_a_loop_is_unrolled_whatever_its_end_may_be():
    x, ends = np.zeros(256, "i4"), np.zeros((1, 2), "i4")
    code = sum_range.over(1).compile(x, ends, x[:1], target="cuda-sm90").code
    assert code.count("in.x_0[") == 5


@cb.kernel(checked=False)
def read_fours(x, out, first: cb.Comptime, more: cb.Comptime):
    place, total = first, 0.0
    for j in range(4 * cb.UNIT_POS, len(x), 128):
        total += sum(x[j + k] for k in range(4))
        place = j + more
    out[cb.UNIT_POS] = total + sum(out[place + k] for k in range(4))


@pytest.mark.parametrize(("first", "more", "vectors"), [(0, 4, 6), (1, 4, 5), (0, 1, 5)])
def test_a_loop_keeps_what_its_places_are_multiples_of(first, more, vectors):
    x, out = (aligned(np.zeros(4096, "f4")) for _ in range(2))
    code = read_fours[1, 32].compile(x, out, first, more, target="cuda-sm90").code
    assert code.count("= *(Pack<f32, 4>*)") == vectors


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_an_unrolled_loop_ends_near_the_limits_of_its_type(device, dtype):
    if not device.supports(dtype):
        pytest.skip("no 64-bit integers")
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    pairs = [(a, b) for a in range(0, 30, 2) for b in range(30)]
    ends = [(least + a, least + b) for a, b in pairs] + [(most - a, most - b) for a, b in pairs]
    x, out = np.arange(256, dtype="i4") ** 2, np.zeros(len(ends), "i4")
    sum_range.over(len(ends))(x, np.array(ends, dtype), out)
    assert out.tolist() == [sum(x[i % 256] for i in range(a, b, 3)) for a, b in ends]
