"""What the differential tester has found, shrunk."""

import subprocess
import sys

import numpy as np
import pytest

import cubelet as cb

FRAGMENTED = """
import ctypes, mmap
import numpy as np
import cubelet as cb
from cubelet.devices.native.library import Library

libc, link = ctypes.CDLL(None), Library.__init__
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

def reserve(size):
    return libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

def link_with_one_page_free(*arguments):
    start = reserve(8 << 30)
    for _ in range(1 << 18):
        if reserve(mmap.PAGESIZE) < start:
            break
    libc.munmap(start + (8 << 30) - 2 * mmap.PAGESIZE, mmap.PAGESIZE)
    link(*arguments)

text = "def scale(x, c: cb.Comptime): x[cb.ABSOLUTE_POS] *= c"
scale, x = cb.kernel(cb.from_source(text)), np.ones(64, "f4")
scale.over(64)(x, 1.5)
Library.__init__ = link_with_one_page_free
scale.over(64)(x, 2.5)
assert (x == 3.75).all()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on where Linux puts mappings")
def test_code_links_in_a_fragmented_address_space():
    """GPU drivers leave such gaps, and code has to stay within 2 GiB of its constants."""
    result = subprocess.run([sys.executable, "-c", FRAGMENTED], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("cube", [1, 17])
@pytest.mark.parametrize("wide", [0, 2**40])
@pytest.mark.parametrize("dtype", ["u1", "i2", "i4"])
def test_a_narrowing_store_by_one_lane_leaves_its_neighbours_alone(device, dtype, wide, cube):
    if wide and not device.supports(cb.i64):
        pytest.skip("no 64-bit integers")

    @cb.kernel
    def fill(out, size):
        out[cb.ABSOLUTE_POS] = cb.ABSOLUTE_POS

    out = np.full(2 * cube + 8, 99, dtype)
    fill[2, cube](out, wide)
    assert out.tolist() == [*range(2 * cube), *[99] * 8]


def test_a_parity_picks_a_column_of_a_reversed_tensor_with_64_bit_indices(device):
    if not device.supports(cb.i64):
        pytest.skip("no 64-bit integers")

    @cb.kernel
    def pick(x, rows, out, size):
        unit = cb.ABSOLUTE_POS
        total = x[1, unit % 5] + rows[unit, unit % 2]
        out[unit, 0], out[unit, 1] = unit, total

    x, out = np.arange(35, dtype="i4").reshape(7, 5), np.zeros((21, 2), "i4")
    rows = np.arange(42, dtype="u1")[::-1].reshape(21, 2)
    pick[1, (3, 7)](x, rows, out, 2**40)
    assert out.tolist() == [[k, x[1, k % 5] + rows[k, k % 2]] for k in range(21)]


@pytest.mark.parametrize(
    "term",
    ["k % 2 * b", "(k & 1) * b", "k * a + k % 2 * b", "k * a + (k & 1) * b", "k * a + k % 4 * b"],
)
def test_a_parity_multiplies_a_64_bit_integer(device, term):
    if not device.supports(cb.i64):
        pytest.skip("no 64-bit integers")
    text = f"def scale(out, a, b, size): k = cb.ABSOLUTE_POS; out[k] = {term}"
    out = np.zeros(21, "i8")
    cb.kernel(cb.from_source(text))[1, (3, 7)](out, -2, -1, 2**40)
    assert out.tolist() == [eval(term, {"k": k, "a": -2, "b": -1}) for k in range(21)]


@pytest.mark.parametrize("wide", ["u32", "u64", "i32"])
@pytest.mark.parametrize("narrow", ["i1", "i2"])
def test_a_sign_extended_value_keeps_its_high_bits_in_every_use(device, narrow, wide):
    dtype = getattr(cb, wide)
    if not device.supports(dtype):
        pytest.skip("no 64-bit integers")

    @cb.func
    def uses(v, n):
        return v % n, v // n, v % 7, v // 7, 100_000 // v, 100_000 % v, v >> 9, v * n, v > n

    @cb.kernel
    def use(x, n, outs, floats):
        v = dtype(x[cb.coords()])
        for out, result in zip(outs, uses(v, n), strict=True):
            out[cb.coords()] = result
        floats[cb.coords()] = cb.f32(v)

    x = (np.random.default_rng(0).integers(-(2**15), 2**15, (2, 3, 16)) | 1).astype(narrow)
    v, n = x.astype(dtype.dtype), dtype.dtype.type(3)
    outs, floats = [np.zeros_like(v) for _ in uses(v, n)], np.zeros(x.shape, "f4")
    use.over(x.shape)(x, n, outs, floats)
    np.testing.assert_array_equal(outs, uses(v, n))
    np.testing.assert_array_equal(floats, v.astype("f4"))


@pytest.mark.parametrize("target", ["f16", "f32", "f64"])
@pytest.mark.parametrize("wide", ["u16", "u32", "u64"])
def test_a_sign_extended_value_converts_to_a_float_as_unsigned(device, wide, target):
    wide, target = getattr(cb, wide), getattr(cb, target)
    if not (device.supports(wide) and device.supports(target)):
        pytest.skip("no 64-bit types")

    @cb.func
    def extensions(v):
        return cb.i8(v), cb.i16(v), cb.i8(v >> 8), v >> 16, v >> 24, v << 8 >> 24

    @cb.kernel
    def convert(x, outs):
        for out, v in zip(outs, extensions(x[cb.ABSOLUTE_POS]), strict=True):
            out[cb.ABSOLUTE_POS] = target(wide(v))

    x = np.random.default_rng(0).integers(-(2**31), 2**31, 96, "i4")
    outs = [np.zeros(len(x), target.dtype) for _ in extensions(x)]
    convert.over(len(x))(x, outs)
    with np.errstate(over="ignore"):
        expected = [v.astype(wide.dtype).astype(target.dtype) for v in extensions(x)]
    np.testing.assert_array_equal(outs, expected)


@pytest.mark.parametrize("back", ["i32", "u32", "i64", "u64"])
@pytest.mark.parametrize("through", ["f32", "f64"])
@pytest.mark.parametrize("source", ["i32", "u32", "i64", "u64"])
def test_an_integer_is_rounded_on_its_way_through_a_float(device, source, through, back):
    source, through, back = (getattr(cb, name) for name in (source, through, back))
    if not all(map(device.supports, (source, through, back))):
        pytest.skip("no 64-bit types")

    @cb.kernel
    def convert(x, out):
        out[cb.ABSOLUTE_POS] = back(through(x[cb.ABSOLUTE_POS]))

    x = np.random.default_rng(0).integers(source.min, source.max, 32, source.dtype) >> 1
    out = np.zeros(32, back.dtype)
    convert.over(32)(x, out)
    rounded = map(int, x.astype(through.dtype))
    assert out.tolist() == [min(max(v, back.min), back.max) for v in rounded]


@pytest.mark.parametrize("dtype", ["i8", "u8", "i16", "u16"])
def test_a_negated_narrow_integer_wraps_before_it_is_widened_again(device, dtype):
    dtype = getattr(cb, dtype)

    changes = [lambda v: -v, abs, lambda v: ~v + 1, lambda v: v - 1]
    wraps = [cb.i8, cb.i16, cb.u16, lambda v: v & 0xFFFF, lambda v: (v & 0xFFFF) << 16 >> 16]
    pairs = [(change, wrap) for change in changes for wrap in wraps]

    @cb.kernel
    def apply(x, out):
        for k, (change, wrap) in enumerate(pairs):
            out[k, cb.ABSOLUTE_POS] = cb.i32(wrap(change(cb.i32(x[k, cb.ABSOLUTE_POS])))) % 127

    edges = np.array([dtype.min, dtype.min + 1, dtype.max, dtype.max // 2 + 1, 0, 1], dtype.dtype)
    out = np.zeros((len(pairs), len(edges)), "i4")
    apply.over(len(edges))(np.tile(edges, (len(pairs), 1)), out)
    expected = [wrap(change(edges.astype("i4"))).astype("i4") % 127 for change, wrap in pairs]
    np.testing.assert_array_equal(out, expected)
