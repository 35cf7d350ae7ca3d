"""Which accesses ask early for their lines on the CPU."""

import dataclasses
import re

import numpy as np
import pytest

import cubelet as cb
from cubelet.lang.values.hints import prefetch
from foreign import SYSTEMS, Foreign

X = np.zeros((64, 64), "f4")


def prefetches(launch, *arguments, system=SYSTEMS["avx2"]):
    """For each, whether it is for writing."""
    text = launch.compile(*arguments, target=Foreign(system)).code
    return re.findall(r"call void @llvm.prefetch.p0\(ptr %\w+, i32 (\d)", text)


def test_each_stream_is_prefetched_once():
    @cb.kernel
    def smooth(x, out):
        i = cb.ABSOLUTE_POS
        out[i] = x[i] + x[i + 1] + x[i + 3]

    x, out = np.zeros((2, 99), "f4")
    assert prefetches(smooth.over(90), x, out) == ["0", "1"]


def test_cubes_with_no_loop_prefetch_for_later_ones():
    @cb.kernel
    def scaled(x, weights, out):
        i = cb.ABSOLUTE_POS
        out[i] = x[i] * weights[cb.UNIT_POS]

    x, out = np.arange(2 * 192, dtype="f4").reshape(2, -1)
    assert prefetches(scaled[3, 64], x, x[:64].copy(), out) == ["0", "1"]
    assert prefetches(scaled[3, (16, 4)], x, x[:64].copy(), out) == []
    with cb.device("cpu"):
        scaled[3, 64](x, x[:64].copy(), out)
    np.testing.assert_array_equal(out, x * np.tile(x[:64], 3))


def test_a_loop_with_a_hint_has_no_other_prefetch(device):
    @cb.kernel(checked=False)
    def hinted(x, out):
        for j in range(len(x)):
            prefetch(out, j + (1 << 28), writing=True)
            out[j] = x[j]

    x, out = np.arange(99, dtype="f4"), np.zeros(99, "f4")
    assert prefetches(hinted[1, 1], x, out) == ["1"]
    hinted[1, 1](x, out)
    assert out.tolist() == x.tolist()


def test_a_walk_down_the_rows_prefetches_the_next():
    @cb.kernel
    def columns(x):
        for row in range(len(x)):
            x[row, cb.UNIT_POS] = row

    assert prefetches(columns[1, 16], X) == ["1"]


@pytest.mark.parametrize(
    ("place", "stop", "streams"),
    [
        (lambda x, j: j, None, True),
        (lambda x, j: j, 128, False),
        (lambda x, j: j * 7, None, False),
        (lambda x, j: cb.u32(x[0]) * cb.u32(j), None, False),
    ],
)
def test_only_a_long_walk_in_order_is_prefetched(place, stop, streams):
    @cb.kernel(checked=False)
    def walk(x, out, place, stop: cb.Comptime):
        total = 0.0
        for j in range(cb.UNIT_POS, stop or len(x), cb.CUBE_DIM):
            total += x[place(x, j)]
        out[cb.UNIT_POS] = total

    assert bool(prefetches(walk[1, 16], X.ravel(), X[0], place, stop)) == streams


def test_a_zen_3_is_not_asked_by_one_plane_that_only_waits_for_memory():
    @cb.kernel
    def apply(x, function):
        for j in range(cb.UNIT_POS, len(x), cb.CUBE_DIM):
            x[j] = function(x[j])

    other = SYSTEMS["avx2"]
    zen = other._replace(machine=dataclasses.replace(other.machine, cpu="znver3"))
    assert not prefetches(apply[1, 8], X[0], abs, system=zen)
    assert prefetches(apply[1, 8], X[0], abs, system=other)
    assert prefetches(apply[1, 8], X[0], cb.exp, system=zen)
    assert prefetches(apply[1, 64], X[0], abs, system=zen)

    @cb.kernel
    def smooth(x, out):
        i = cb.ABSOLUTE_POS
        out[i] = (x[i] + x[i + 1] + x[i + 2]) * 0.3

    assert not prefetches(smooth.over(62), X[0], X[1], system=zen)
