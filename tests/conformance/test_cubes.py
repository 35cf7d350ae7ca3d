"""Shared memory, barriers, cube reductions and the rule on uniform control."""

import numpy as np
import pytest

import cubelet as cb
from conformance.oracles import SCALARS, assert_same, widened

each_size = pytest.mark.parametrize("units", [1, 5, 64, 100, 256])


@cb.func
def from_next_unit(value):
    slots = cb.shared(cb.CUBE_DIM, value.dtype)
    slots[cb.UNIT_POS] = value
    cb.sync_cube()
    received = slots[(cb.UNIT_POS + 1) % cb.CUBE_DIM]
    cb.sync_cube()
    return received


def test_each_cube_has_its_own_shared_memory(device):
    @cb.kernel
    def total(out):
        s = cb.shared(4, cb.i32)
        s[cb.UNIT_POS] = 10 * cb.CUBE_POS + cb.UNIT_POS
        cb.sync_cube()
        out[cb.CUBE_POS, cb.UNIT_POS] = s[0] + s[1] + s[2] + s[3]

    out = np.zeros((1000, 4), "i4")
    total[1000, 4](out)
    assert (out.T == 40 * np.arange(1000) + 6).all()


def test_shared_memory_holds_every_type(device):
    @cb.kernel
    def rotate(xs):
        for x in xs:
            x[cb.UNIT_POS] = from_next_unit(x[cb.UNIT_POS])

    xs = [(np.arange(37) % 7).astype(dtype) for dtype in SCALARS]
    expected = [np.roll(x, -1) for x in xs]
    rotate[1, 37](xs)
    for x, wanted in zip(xs, expected, strict=True):
        assert_same(x, wanted)


def test_each_inlined_or_unrolled_shared_array_is_its_own(device):
    @cb.func
    def filled(value):
        s = cb.shared(cb.CUBE_DIM, cb.i32)
        s[cb.UNIT_POS] = value
        return s

    @cb.kernel
    def run(out):
        arrays = [filled(-1), *(filled(k * cb.UNIT_POS) for k in range(3))]
        cb.sync_cube()
        for k, s in enumerate(arrays):
            out[cb.UNIT_POS, k] = s[-1]

    out = np.zeros((20, 4), "i4")
    run[1, 20](out)
    assert out.tolist() == [[-1, 0, 19, 38]] * 20


def test_a_tiled_product_with_ragged_edges(device):
    @cb.kernel
    def product(a, b, out):
        x, y, size = cb.UNIT_POS_X, cb.UNIT_POS_Y, cb.CUBE_DIM_X
        row, column = cb.ABSOLUTE_POS_Y, cb.ABSOLUTE_POS_X
        left, right = cb.shared((2, size, size), cb.i32), cb.shared((size, size), cb.i32)
        total = 0
        for k in range(0, a.shape[1], size):
            tile = left[k // size % 2]
            tile[y, x] = a[row, k + x] if row < len(a) and k + x < a.shape[1] else 0
            right[y, x] = b[k + y, column] if k + y < len(b) and column < b.shape[1] else 0
            cb.sync_cube()
            for j in range(size):
                total += tile[y, j] * right[j, x]
            cb.sync_cube()
        if row < len(out) and column < out.shape[1]:
            out[row, column] = total

    random = np.random.default_rng(0)
    a, b = random.integers(-9, 9, (13, 23), "i4"), random.integers(-9, 9, (23, 17), "i4")
    for size in (6, 16):
        out = np.zeros((13, 17), "i4")
        product[(-(-17 // size), -(-13 // size)), (size, size)](a, b, out)
        assert_same(out, a @ b)


@each_size
def test_a_scan_carries_values_across_barriers_in_a_while_loop(device, units):
    @cb.kernel
    def scan(x, out):
        i, s = cb.UNIT_POS, cb.shared(cb.CUBE_DIM, cb.i32)
        value, distance, additions = x[cb.CUBE_POS, i], 1, 0
        while distance < x.shape[1]:
            s[i] = value
            cb.sync_cube()
            if i >= distance:
                value += s[i - distance]
                additions += 1
            cb.sync_cube()
            distance *= 2
        out[cb.CUBE_POS, i] = value * 10 + additions

    x, out = np.random.default_rng(0).integers(0, 99, (3, units), "i4"), np.zeros((3, units), "i4")
    scan[3, units](x, out)
    assert (out == x.cumsum(1) * 10 + [i.bit_length() for i in range(units)]).all()


def test_barriers_stand_under_uniform_branches_breaks_and_returns(device):
    @cb.kernel
    def rotate(turns, out):
        if cb.CUBE_POS == 4:
            return
        value = cb.UNIT_POS
        for turn in range(100):
            if turn == turns[cb.CUBE_POS]:
                break
            if turn % 2:
                value = from_next_unit(value) + 100
                continue
            for _ in range(cb.CUBE_POS):
                value = from_next_unit(value)
        out[cb.CUBE_POS, cb.UNIT_POS] = value

    turns, out = np.int32([3, 0, 5, 4, 2]), np.zeros((5, 37), "i4")
    rotate[5, 37](turns, out)
    for cube, n in enumerate(turns[:4]):
        shift = n // 2 + (n + 1) // 2 * cube
        assert (out[cube] == np.roll(np.arange(37), -shift) + n // 2 * 100).all()
    assert not out[4].any()


@pytest.mark.parametrize("units", [70, 256])
def test_a_barrier_in_a_loop_keeps_its_loads_before_a_later_write(device, units):
    @cb.kernel
    def reverse(x, turns):
        last = 0
        for _ in range(turns):
            last = x[cb.CUBE_POS, cb.CUBE_DIM - 1 - cb.UNIT_POS]
            cb.sync_cube()
        x[cb.CUBE_POS, cb.UNIT_POS] = last

    x = np.arange(40 * units, dtype="i4").reshape(40, units)
    wanted = x[:, ::-1].copy()
    reverse[40, units](x, 3)
    np.testing.assert_array_equal(x, wanted)


def test_a_barrier_orders_global_memory_and_a_load_keeps_its_time(device):
    @cb.kernel
    def run(x, out):
        i = cb.UNIT_POS
        first, neighbour = x[0], x[(i + 1) % len(x)]
        cb.sync_cube()
        x[i] = neighbour * 2
        cb.sync_cube()
        out[0, i], out[1, i], out[2, i], out[3, i] = first, neighbour, x[0], x[(i + 1) % len(x)]

    x, out = np.arange(1, 71, dtype="i4"), np.zeros((4, 70), "i4")
    expected = np.broadcast_arrays(1, np.roll(x, -1), 4, 2 * np.roll(x, -2))
    run[1, 70](x, out)
    assert (out == expected).all()


@each_size
def test_cube_reductions_reach_every_unit(device, units):
    @cb.kernel
    def reduce(x, out):
        for k in range(len(x)):
            v = x[k, cb.ABSOLUTE_POS]
            results = cb.cube_sum(v), cb.cube_min(v), cb.cube_max(v), cb.cube_exclusive_sum(v)
            for n, result in enumerate(results):
                out[n, k, cb.ABSOLUTE_POS] = result

    x = np.random.default_rng(0).integers(-99, 99, (3, 2, units), "i4")
    x[0, 0], x[1, 0] = np.arange(1, units + 1), -np.arange(1, units + 1)
    out = np.zeros((4, 3, 2 * units), "i4")
    reduce[2, units](x.reshape(3, -1), out)
    whole = [f(x, axis=2, keepdims=True) for f in (np.sum, np.min, np.max)]
    assert (out.reshape(4, 3, 2, -1) == np.broadcast_arrays(*whole, x.cumsum(2) - x)).all()
    assert out[0, 0, 0] == units * (units + 1) // 2


@pytest.mark.parametrize(
    "dtype", [np.dtype(name) for name in ("?", "u1", "u8", "f2", "f8")], ids=str
)
def test_cube_reductions_take_any_type_and_vectors(device, dtype):
    @cb.kernel
    def reduce(x, out):
        v = x.vectors(2)[cb.UNIT_POS, 0]
        for n, result in enumerate((cb.cube_sum(v), cb.cube_max(v), cb.cube_exclusive_sum(v))):
            out.vectors(2)[n, cb.UNIT_POS, 0] = result

    x = np.random.default_rng(0).integers(0, 200, (45, 2)).astype(dtype)
    if dtype.kind == "f":
        x[44, 1] = np.nan
    wide, out = x.astype(widened(dtype)), np.zeros((3, 45, 2), widened(dtype))
    reduce[1, 45](x, out)
    before = np.concatenate([np.zeros((1, 2)), wide.cumsum(0)[:-1]])
    np.testing.assert_array_equal(out, np.broadcast_arrays(wide.sum(0), wide.max(0), before))


@pytest.mark.parametrize("dtype", [np.dtype(name) for name in ("?", "u1", "f2")], ids=str)
def test_reductions_over_many_whole_planes_widen_and_keep_a_nan(device, dtype):
    @cb.kernel
    def reduce(x, out):
        for k in range(len(x)):
            v = x[k, cb.UNIT_POS]
            results = cb.cube_sum(v), cb.cube_min(v), cb.cube_max(v), cb.cube_sum(1)
            for n, result in enumerate(results):
                out[n, k, cb.UNIT_POS] = result

    x = np.random.default_rng(0).integers(0, 250, (3, 112)).astype(dtype)
    if dtype.kind == "f":
        x[1, 77] = np.nan
    wide, out = x.astype(widened(dtype)), np.zeros((4, 3, 112), widened(dtype))
    reduce[1, 112](x, out)
    expected = [f(wide, axis=1, keepdims=True) for f in (np.sum, np.min, np.max)]
    np.testing.assert_array_equal(out, np.broadcast_arrays(*expected, np.full(112, 112)))


def launch_with_a_barrier_under(condition):
    @cb.kernel
    def run(x, n, out):
        value = cb.UNIT_POS
        if condition(x, n):
            value = from_next_unit(value)
        out[cb.UNIT_POS] = value

    out = np.zeros(40, "i4")
    run[1, 40](np.ones(40, "i4"), 1, out)
    return out


def uniform_loop(x, n):
    total = 0
    for k in range(len(x)):
        total += x[k] if k % 2 else n
    return total


def from_shared_memory(x, n):
    flag = cb.shared(1, cb.i32)
    if cb.UNIT_POS == 7:
        flag[0] = n
    cb.sync_cube()
    return flag[0]


UNIFORM = {
    "argument": lambda x, n: n > 0,
    "shape": lambda x, n: len(x[n:]) > x.strides[0],
    "cube": lambda x, n: cb.CUBE_POS_X < cb.CUBE_COUNT,
    "load": lambda x, n: x[x[cb.CUBE_POS]],
    "reduction": lambda x, n: cb.cube_max(x[cb.UNIT_POS]),
    "vouched": lambda x, n: cb.assume_uniform(x[cb.UNIT_POS]),
    "loop": uniform_loop,
    "shared": from_shared_memory,
}


@pytest.mark.parametrize("condition", UNIFORM.values(), ids=UNIFORM)
def test_a_barrier_may_depend_on_what_is_cube_uniform(device, condition):
    assert launch_with_a_barrier_under(condition).tolist() == [*range(1, 40), 0]


def set_in_a_divergent_branch(x, n):
    if cb.UNIT_POS:
        n = 2
    return n


def counted_by_a_divergent_loop(x, n):
    for _ in range(9):
        if x[cb.UNIT_POS] == n:
            break
        n += 1
    return n


def from_local_memory(x, n):
    own = cb.local(2, cb.i32)
    own[n] = cb.UNIT_POS
    return own[1]


def after_a_divergent_exit(x, n):
    if cb.UNIT_POS >= 5:
        cb.terminate()
    return True


VARYING = {
    "position": lambda x, n: cb.UNIT_POS < 5,
    "load": lambda x, n: x[cb.UNIT_POS],
    "atomic": lambda x, n: cb.atomic_load(x, 0),
    "scan": lambda x, n: cb.cube_exclusive_sum(n),
    "branch": set_in_a_divergent_branch,
    "loop": counted_by_a_divergent_loop,
    "local": from_local_memory,
    "exit": after_a_divergent_exit,
}


@pytest.mark.parametrize("condition", VARYING.values(), ids=VARYING)
def test_a_barrier_that_some_units_could_miss_is_refused(device, condition):
    with pytest.raises(cb.CompileError, match="barrier"):
        launch_with_a_barrier_under(condition)


@pytest.mark.parametrize(
    "vote", [cb.plane_any, cb.plane_sum, lambda v: cb.plane_broadcast(v, 0), lambda v: cb.PLANE_POS]
)
def test_what_is_only_plane_uniform_cannot_guard_a_barrier(device, vote):
    @cb.kernel
    def run(x):
        if vote(x[cb.UNIT_POS]):
            cb.sync_cube()

    with pytest.raises(cb.CompileError, match="barrier"):
        run[1, cb.planes(2)](np.ones(256, "i4"))


def test_a_barrier_in_a_loop_that_units_leave_apart_is_refused(device):
    @cb.kernel
    def strided(n):
        for _ in range(cb.UNIT_POS, n, cb.CUBE_DIM):
            cb.sync_cube()

    @cb.kernel
    def broken(n):
        for k in range(n):
            cb.sync_cube()
            if k == cb.UNIT_POS:
                break

    for kernel in (strided, broken):
        with pytest.raises(cb.CompileError, match="barrier"):
            kernel[1, 8](20)


def test_units_meet_again_after_divergent_loops_and_calls(device):
    @cb.func
    def lowest_factor(n):
        for d in range(2, n):
            if n % d == 0:
                return d
        return n

    @cb.kernel
    def run(out):
        total = 0
        for k in range(3):
            total += from_next_unit(lowest_factor(cb.UNIT_POS + k))
        if cb.UNIT_POS % 2:
            return
        out[cb.UNIT_POS] = total

    out = np.zeros(50, "i4")
    run[1, 50](out)
    totals = [sum(lowest_factor(i + 1 + k) for k in range(3)) for i in range(50)]
    assert out.tolist() == [0 if i % 2 else total for i, total in enumerate(totals)]
