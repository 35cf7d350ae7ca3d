"""Indices that usually step along memory: quick where they do, and right wherever they do not."""

import re

import numpy as np
import pytest

import cubelet as cb

# Each is an index below n, and works on NumPy's arrays as in a kernel.
CONSECUTIVE = {
    "clamped": lambda i, n: np.minimum(np.maximum(i - 3, 0), n - 1),
    "wrapped": lambda i, n: (i - 5) % n,
    "chosen": lambda i, n: np.where(i + 1 < n, i + 1, 0),
    "reflected": lambda i, n: np.minimum(abs(i - 9), n - 1),
    "masked": lambda i, n: np.minimum((i + 3) & 63, n - 1),
    "paired": lambda i, n: np.minimum(i ^ (n >> 1), n - 1),
}
UNIFORM = {
    "row": lambda i, n: np.minimum(i // n, n - 1),
    "shifted": lambda i, n: np.minimum((i + 7) >> 6, n - 1),
}
SCATTERED = {"halved": lambda i, n: (i // 2) % n, "squared": lambda i, n: i * i % n}
INDICES = CONSECUTIVE | UNIFORM | SCATTERED
LENGTHS = 1, 3, 16, 37, 64, 131


@cb.kernel
def read(x, wanted, out, index: cb.Comptime):
    i = cb.ABSOLUTE_POS
    if i < len(out) and (wanted is None or wanted[i]):
        out[i] = x[index(i, len(x))]


def attempts(index):
    x = np.zeros(64, "f4")
    code = read[1, 64].compile(x, None, x.copy(), INDICES[index], target="cpu").code
    return re.findall(r"^usual\d+:\n((?:  .*\n)*?  br label %after)", code, re.MULTILINE)


@pytest.mark.parametrize("index", INDICES)
def test_only_a_likely_stride_gets_an_access_of_its_own(index):
    loads = [load for block in attempts(index) for load in re.findall(r".*load.*float.*", block)]
    vectors = ["x float>" in load for load in loads]
    assert vectors == ([True] if index in CONSECUTIVE else [False] if index in UNIFORM else [])


@pytest.mark.parametrize("dtype", ["?", "u1", "f4", "i8"])
@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)
def test_reads_are_right_at_every_edge_and_under_any_mask(index, dtype):
    rng, i = np.random.default_rng(0), np.arange(300)
    for n in LENGTHS:
        x = rng.integers(0, 2 if dtype == "?" else 200, n).astype(dtype)
        for wanted in None, i % 16 > 2, rng.random(300) < 0.1:
            for launch in read.over(300), read[4, 77]:
                out = np.ones(300, dtype)
                launch(x, wanted, out, index)
                expected = np.where(
                    True if wanted is None else wanted, x[index(i, n)], out.dtype.type(1)
                )
                np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
@pytest.mark.parametrize("n", LENGTHS)
def test_writes_reach_only_their_own_elements(n, dtype):
    @cb.kernel
    def roll(x, out, by):
        i, j = divmod(cb.ABSOLUTE_POS, x.shape[1])
        if x[i, j] > 20:
            out[i, (j + by) % x.shape[1]] = x[i, j]

    x, whole = (
        np.random.default_rng(n).integers(0, 200, (9, n)).astype(dtype),
        np.zeros((9, n + 2), dtype),
    )
    roll.over(x.size)(x, whole[:, 1:-1], -7)
    np.testing.assert_array_equal(whole, np.pad(np.roll(x * (x > 20), -7, 1), ((0, 0), (1, 1))))


@pytest.mark.parametrize("index", ["wrapped", "row"])
def test_a_guessed_access_out_of_bounds_is_a_fault(index):
    @cb.kernel
    def beyond(x, out, index: cb.Comptime):
        out[cb.ABSOLUTE_POS] = x[index(cb.ABSOLUTE_POS, len(x)) + (1 << 28)]

    with pytest.raises(cb.KernelFault, match="out of bounds"):
        beyond.over(256)(np.ones(128, "f4"), np.ones(256, "f4"), INDICES[index])


@cb.kernel
def divide(first, divisor, wanted, out):
    i = cb.ABSOLUTE_POS
    if wanted[i]:
        out[0, i], out[1, i] = divmod(first + out.dtype(i), divisor)


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8"])
def test_lanes_share_a_quotient_only_between_two_multiples(dtype):
    limits, make, i = np.iinfo(dtype), np.dtype(dtype).type, np.arange(100)
    divisors = [1, 7, 16, 33, 1000, limits.max // 2 + 2, limits.max - 40, limits.max]
    divisors += [-33, -1000, limits.min] if limits.min else []
    firsts = 0, 990, limits.max // 2 - 50, limits.max - 50, limits.max - 3, max(limits.min, -1050)
    for wanted in i >= 0, i % 8 > 4:
        for first in firsts:
            for divisor in divisors:
                out = np.zeros((2, 100), dtype)
                divide.over(100)(make(first), make(divisor), wanted, out)
                expected = np.divmod(make(first) + i.astype(dtype), make(divisor))
                np.testing.assert_array_equal(out, np.array(expected) * wanted)


def test_a_quotient_is_found_again_after_a_branch_and_a_barrier():
    @cb.kernel
    def apart(n, out):
        i = cb.u32(cb.UNIT_POS)
        if i % 4 == 3:
            out[0, i] = i // n
        out[1, i] = i % n
        cb.sync_cube()
        out[2, i] = i // n

    out, i = np.zeros((3, 256), "i4"), np.arange(256)
    apart[1, 256](np.uint32(67), out)
    np.testing.assert_array_equal(out, [i // 67 * (i % 4 == 3), i % 67, i // 67])


def test_a_divmod_divides_once():
    arguments = np.uint32(0), np.uint32(1), np.ones(64, "?"), np.ones((2, 64), "u4")
    code = divide[1, 64].compile(*arguments, target="cpu").code
    assert code.count("udiv i32") == code.count("fdiv") == 1
