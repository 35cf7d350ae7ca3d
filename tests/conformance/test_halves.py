"""The short ways with 16-bit floats give the numbers that arithmetic in f32 and a cast would."""

import numpy as np
import pytest

import cubelet as cb
from conformance.oracles import assert_same

BF16, F16 = cb.bf16.dtype, cb.f16.dtype


def every(dtype):
    return np.arange(1 << 16, dtype="u2").view(dtype)


def expected(function, dtype, *operands):
    with np.errstate(all="ignore"):
        return function(*(x.astype("f4") for x in operands)).astype(dtype)


@cb.kernel
def divide_rows(x, divisors, out):
    divisor = divisors[cb.CUBE_POS]
    for j in range(cb.UNIT_POS, len(x), cb.CUBE_DIM):
        out[cb.CUBE_POS, j] = x[j] / divisor


def assert_quotients(x, divisors):
    out = np.empty((len(divisors), len(x)), x.dtype)
    divide_rows[len(divisors), 1024](x, divisors, out)
    assert_same(out, expected(np.divide, x.dtype, x, divisors[:, None]))


@pytest.mark.meant_for("cpu", "cubins")
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_shared_divisor_gives_each_quotient_correctly_rounded(device, dtype):
    """Products by a plain reciprocal of 64,000 would miss some ties among f16's subnormals."""
    edges = np.uint16([0, 0x8000, 1, 3, 0x807F, 0x3FF, 0x7BFF, 0x7F7F, 0xFF41]).view(dtype)
    plain = np.float32([np.inf, -np.inf, np.nan, 1, -3, 7, 0.1, 1000, 64_000]).astype(dtype)
    assert_quotients(every(dtype), np.concatenate([edges, plain]))


@pytest.mark.full
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_no_positive_pair_has_another_quotient_by_a_shared_divisor(dtype):
    positive = every(dtype)[: 1 << 15]
    for divisors in positive.reshape(-1, 128):
        assert_quotients(positive, divisors)


@cb.kernel
def combine(a, b, out, function: cb.Comptime):
    i = cb.ABSOLUTE_POS
    out[i] = function(a[i], b[i])


@pytest.mark.parametrize("function", [lambda a, b: a + b, lambda a, b: -abs(a * b)])
def test_arithmetic_on_bf16_rounds_ties_to_even_and_keeps_nan(device, function):
    a = every(BF16)
    a = a[~(np.abs(a.astype("f4")) < 2.0**-100)]
    b = np.resize(np.float32([1, 1.5, -3, np.inf, 0, 2.0**100, -np.inf]), len(a)).astype(BF16)
    out = np.empty_like(a)
    combine.over(len(a))(a, b, out, function)
    assert_same(out, expected(function, BF16, a, b))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a * b,
        lambda a, b: cb.where(a > 0, b, a + 1),
        lambda a, b: cb.where(a < 0, a + 1, b),
        lambda a, b: cb.fma(a, a, b),
        lambda a, b: a + cb.bitcast(cb.bitcast(b, cb.u32) >> 15 << 15, cb.f32),
        lambda a, b: a + cb.bitcast(cb.u32(0x7FFFFFFF), cb.f32),
    ],
)
def test_a_nan_with_low_bits_stays_nan_in_bf16(device, function):
    b = np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7FFF8000]).view("f4")
    out = np.zeros(3, BF16)
    combine.over(3)(np.ones(3, BF16), b, out, function)
    assert np.isnan(out).all()
