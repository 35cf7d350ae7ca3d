"""Every family on more than 2^31 elements of a device's own memory."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cubelet as cb
from cubelet import ops
from cubelet.ops._operands import operand
from draws import assert_close

pytestmark = pytest.mark.full
SHAPE = (2_100_001, 1023)
FIRST_ROWS = [0, 2**31 // SHAPE[1] - 1, SHAPE[0] - 3]


@cb.kernel
def _pattern(x):
    row, column = cb.coords()
    x[row, column] = (cb.u32(row) * 7 + cb.u32(column * (column + 3))) % 13


def patterned(dtype):
    _pattern.over(SHAPE)(x := cb.empty(SHAPE, dtype))
    return x


@pytest.fixture(autouse=True)
def roomy(device):
    card = device.name in ("cuda", "vulkan") and "llvmpipe" not in device.description
    if device.name != "cpu" and not card:
        pytest.skip("needs the CPU or a card")
    yield
    device.release_memory()


def part(x, start, count=3, axis=0):
    return operand(x, "x").narrow(axis, start, count).value


def images(x):
    return operand(x, "x").expand(1).value


def beside(x, values, dtype):
    return cb.asarray(np.array(values), dtype, device=cb.device(x))


def product(x):
    weights = np.arange(2 * SHAPE[1]).reshape(2, -1) % 5
    return ops.quantized_linear(x, ops.quantize(beside(x, weights, cb.f32), "int8"))


def widened(x):
    """A product as large as `x`. Its rows suit a copy engine, but end within a tile."""
    weights = beside(x, np.arange(64 * 1032).reshape(64, -1) % 7 - 3, cb.f16)
    return ops.matmul(ops.astype(part(x, 0, 64, 1), cb.f16), weights)


def narrowed(x):
    return ops.matmul(widened(x), beside(x, np.arange(1032 * 8).reshape(-1, 8) % 97 == 0, cb.f16))


def convolved(x):
    """Its rows become channels-last signals, which tensor cores take."""
    signals = operand(widened(x), "x").view((len(x), 43, 24)).move(1, 2).value
    weights = np.arange(24 * 24 * 3).reshape(24, 24, 3) % 11 == 0
    return ops.conv1d(signals, beside(x, weights, cb.f16), padding=1)


# Each gives a row of its result for a row of `x`.
BY_ROWS = {
    "map": (cb.u8, lambda x: ops.map(lambda a, b: cb.u8(a * b), x, part(x, 0, 1, 1))),
    "flip": (cb.u8, lambda x: ops.flip(x, axis=1)),
    "pad": (cb.u8, lambda x: ops.pad(x, (2, 1), "reflect")),
    "concat": (cb.u8, lambda x: ops.concat([x, part(x, 0, axis=1)], axis=1)),
    "sum": (cb.u8, lambda x: ops.sum(x, axis=1)),
    "argmax": (cb.u8, lambda x: ops.argmax(x, axis=1)),
    "scan": (cb.u8, lambda x: ops.cumulative_sum(x, axis=1, dtype=cb.u8)),
    "softmax": (cb.f16, lambda x: ops.softmax(x, out=x)),
    "layer norm": (cb.f16, lambda x: ops.layer_norm(x, SHAPE[1], out=x)),
    "gather": (cb.u8, lambda x: ops.take_along_axis(x, x, axis=1)),
    "scatter": (cb.u8, lambda x: ops.scatter(x, x, x, axis=1)),
    "sort": (cb.u8, lambda x: ops.sort(x)),
    "top": (cb.u8, lambda x: ops.topk(x, 3)[1]),
    "pool": (cb.u8, lambda x: ops.max_pool1d(x, 3, 1, 1)),
    "convolution": (
        cb.f16,
        lambda x: ops.conv1d(images(x), beside(x, [[[1, 2]]], cb.f16), None, 4),
    ),
    "convolution of channels": (cb.u8, convolved),
    "wide product": (cb.u8, widened),
    "narrow product": (cb.u8, narrowed),
    "resize": (cb.f16, lambda x: ops.interpolate(images(x), 100, mode="linear")),
    "quantise": (cb.f16, lambda x: ops.quantize(x, "int8", block_size=32).values),
    "quantised product": (cb.f16, product),
}


@pytest.mark.parametrize("name", BY_ROWS)
def test_far_rows_give_what_they_give_alone(name):
    dtype, call = BY_ROWS[name]
    x = patterned(dtype)
    expected = [call(cb.asarray(part(x, row).numpy().copy())).numpy() for row in FIRST_ROWS]
    found = call(x)
    for row, alone in zip(FIRST_ROWS, expected, strict=True):
        assert_allclose(part(found, row).numpy(), alone, rtol=2e-3 * (dtype is cb.f16))


def test_a_transpose_reaches_every_corner():
    x = patterned(cb.u8)
    turned = ops.matrix_transpose(x)
    for row in FIRST_ROWS:
        assert_array_equal(part(turned, row, axis=1).numpy().T, part(x, row).numpy())


def test_totals_count_every_element():
    x = patterned(cb.u8)
    period = part(x, 0, 13).numpy().astype("i8")
    repeats = np.bincount(np.arange(SHAPE[0]) % 13)
    assert_array_equal(ops.sum(x, axis=0, dtype=cb.i64).numpy(), repeats @ period)
    assert ops.sum(x).numpy() == (repeats @ period).sum()


def test_positions_in_one_long_line():
    x, far = cb.zeros(2**31 + 100, cb.u8), 2**31 + 97
    ops.scatter(x, beside(x, [far, 5, far], cb.i64), beside(x, [1, 1, 2], cb.u8), out=x)
    assert ops.argmax(x).numpy() == far
    assert ops.nonzero(x)[0].numpy().tolist() == [5, far]
    assert ops.topk(x, 2)[1].numpy().tolist() == [far, 5]
    assert ops.bincount(x).numpy().tolist() == [2**31 + 98, 1, 0, 1]
    assert part(ops.sort(x), far).numpy().tolist() == [0, 1, 3]
    ops.cumulative_sum(x, dtype=cb.u8, out=x)
    assert part(x, far - 1, 4).numpy().tolist() == [1, 4, 4, 4]
    assert ops.searchsorted(x, beside(x, [2], cb.u8)).numpy().tolist() == [far]


def test_a_long_scan_repeats_exactly(device):
    x = ops.rand(2**26 + 5, seed=2, device=device)
    first = ops.cumulative_sum(x).numpy()
    assert_close(first[::997], x.numpy().cumsum(dtype="f8")[::997], "f4", scale=0)
    for _ in range(5):
        assert np.array_equal(ops.cumulative_sum(x).numpy(), first)


def test_a_random_fill_goes_on_with_its_stream(device):
    found = ops.randint(0, 256, 2**31 + 7, seed=1, dtype=cb.u8, device=device)
    assert_array_equal(
        part(found, 2**31 - 13, 20).numpy(),
        ops.randint(0, 256, 20, seed=1, offset=2**31 - 13, dtype=cb.u8),
    )
