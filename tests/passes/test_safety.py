"""Kernels that once led a pass to a hang, a wild store or a wrong answer."""

import contextlib

import numpy as np
import pytest

import cubelet as cb


def test_a_fault_ends_a_uniform_loop_that_no_barrier_depends_on(device):
    @cb.kernel
    def collatz(x, places, out):
        start = cb.shared(1, cb.i32)
        value = x[places[cb.UNIT_POS]]
        if cb.UNIT_POS == 0:
            start[0] = value
        cb.sync_cube()
        v = start[0]
        while v != 1:
            v = v // 2 if v % 2 == 0 else 3 * v + 1
        cb.sync_cube()
        out[cb.UNIT_POS] = v

    with pytest.raises(cb.KernelFault, match="index 9 is out of bounds"):
        collatz[1, 64](np.ones(4, "i4"), np.full(64, 9, "i4"), np.zeros(64, "i4"))


@pytest.mark.parametrize("by_promise", [False, True])
def test_planes_that_disagree_on_a_uniform_value_stay_in_bounds(device, by_promise):
    @cb.kernel
    def disagree(places, x, by_promise: cb.Comptime):
        if by_promise:
            place = cb.assume_uniform(places[cb.UNIT_POS])
        else:
            racing = cb.shared(1, cb.i32)
            racing[0] = places[cb.UNIT_POS]
            place = racing[0]
        inside = (place >= 0) & (place < len(x)) & (cb.UNIT_POS < 40)
        cb.sync_cube()
        if inside:
            x[place] = 1

    places, x = np.where(np.arange(64) < 48, 0, 1 << 29).astype("i4"), np.zeros(4, "i4")
    with contextlib.suppress(cb.KernelFault):
        disagree[1, 64](places, x, by_promise)
    assert not x[1:].any()


def test_an_empty_strided_range_at_the_lowest_integer_does_not_run(device):
    @cb.kernel
    def count(bounds, out):
        for _ in range(bounds[0] + cb.UNIT_POS, bounds[1], cb.CUBE_DIM):
            out[cb.UNIT_POS] += 1

    out = np.zeros(64, "i4")
    count[1, 64](np.full(2, -(2**31), "i4"), out)
    assert not out.any()


TOP = 2**31 - 1
STRIDED = {
    "start wraps": (TOP - 5, 1000, 1 << 28),
    "start wraps to just below the stop": (TOP - 2, -TOP + 2000, 64),
    "stop is near the top": (TOP - 1000, TOP, 64),
    "step is long": (0, TOP - 9, TOP // 3 * 2),
    "step is short": (0, 200, 24),
}


@pytest.mark.parametrize("known", ["start", "stop"])
@pytest.mark.parametrize(("start", "stop", "step"), STRIDED.values(), ids=STRIDED)
def test_each_unit_takes_all_the_steps_of_a_strided_range(device, start, stop, step, known):
    @cb.kernel
    def count(bounds, out):
        first = cb.i32(start if known == "start" else bounds[0]) + cb.i32(cb.UNIT_POS)
        for _ in range(first, cb.i32(stop if known == "stop" else bounds[1]), step):
            out[cb.UNIT_POS] += 1

    out, firsts = np.zeros(64, "i4"), np.int32(start) + np.arange(64, dtype="i4")
    count[1, 64](np.array([start, stop], "i4"), out)
    assert out.tolist() == [len(range(first, stop, step)) for first in firsts.tolist()]


def test_repeated_squaring_does_not_stall_the_range_analysis(device):
    @cb.kernel
    def square(h, out):
        for _ in cb.unroll(range(40)):
            h = h * h + 1
        out[h % 8] = h

    out, h = np.zeros(8, "u4"), 3
    square.over(1)(np.uint32(h), out)
    for _ in range(40):
        h = (h * h + 1) % 2**32
    assert out[h % 8] == h


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_arithmetic_on_a_constant_zero_keeps_infinities_and_nan(device, dtype):
    @cb.kernel
    def with_zero(x, out):
        i = cb.ABSOLUTE_POS
        out[0, i], out[1, i] = x[i] / 0, 0 / x[i]

    x, out = np.array([0, 2, -3, np.nan], dtype), np.zeros((2, 4), dtype)
    with_zero.over(4)(x, out)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(out, [x / 0, 0 / x])


def test_local_arrays_are_limited_together(device):
    @cb.kernel
    def hoard(x):
        x[0] = sum(cb.local(12_000, cb.i32)[x[1]] for _ in range(2))

    with pytest.raises(cb.LaunchError, match="96000 bytes of local memory"):
        hoard.over(1)(np.zeros(2, "i4"))


@pytest.mark.parametrize("shape", [(5, 7, 3), (4, 1, 8), (6, 8)])
def test_coordinates_on_packed_and_other_tensors_can_alternate(device, shape):
    @cb.kernel
    def invert(x, out):
        out[cb.coords()] = 255 - x[cb.coords()]

    larger = np.random.default_rng(0).integers(256, size=[n + 1 for n in shape], dtype="u1")
    part = larger[tuple(map(slice, shape))]
    for x in (part.copy(), larger, part.copy(), part, part.T.copy().T):
        out = np.zeros(shape, "u1")
        invert.over(shape)(x, out)
        np.testing.assert_array_equal(out, 255 - part)
    assert "axis" not in invert.over(shape).compile(out, out).ir


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_masking_a_floats_bits_is_not_taken_for_abs(device, dtype):
    @cb.kernel
    def magnitudes(x, bits, absolute):
        i = cb.ABSOLUTE_POS
        bits[i], absolute[i] = cb.bitcast(x[i], bits.dtype) & bits.dtype.max, abs(x[i])

    x = np.array([-np.nan, np.nan, -np.finfo(dtype).smallest_subnormal, -2], dtype)
    bits = np.zeros(4, f"i{x.itemsize}")
    magnitudes.over(4)(x, bits, np.zeros_like(x))
    np.testing.assert_array_equal(bits, np.abs(x).view(bits.dtype))
