"""`ops.scatter`, against a loop in plain Python."""

import array
import operator
import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import cubelet as cb
from cubelet.ops import scatter
from cubelet.ops._scatter import atomics, call, plans, private, sorting, turns, walk
from draws import BF16, INTEGERS, assert_close, examples, is_float

OPS = {
    "add": operator.add,
    "or": operator.or_,
    "mul": operator.mul,
    "min": np.minimum,
    "max": np.maximum,
    "set": lambda old, new: new,
}


STRATEGIES = {
    "walk": walk.walk,
    "privatised": private.privatised,
    "shared": atomics.in_shared_memory,
    "atomic": atomics.atomic,
    "sorted": sorting.by_sorting,
    "turns": turns.in_turns,
}
ORDERED = ["walk", "privatised", "sorted", "turns"]
ATOMIC_OPS = ["add", "or", "min", "max"]


@pytest.fixture
def strategy(request, monkeypatch):
    """One strategy for every call, with limits so low that small tensors are split up."""
    monkeypatch.setattr(plans, "choose", lambda *_: STRATEGIES[request.param])
    monkeypatch.setattr(private, "_LEAST_TERMS", 4)
    monkeypatch.setattr(private, "_APART_BYTES", 1)
    monkeypatch.setattr(private, "_COLUMN_BLOCK", 16)
    monkeypatch.setattr(private, "_ROW_BLOCK", 512)
    monkeypatch.setattr(private, "processors", lambda _: 1024)
    monkeypatch.setattr(walk, "MOST_STEPS", 50)
    monkeypatch.setattr(sorting, "MOST_STEPS", 50)
    return request.param


def under(*names):
    return pytest.mark.parametrize("strategy", names or STRATEGIES, indirect=True)


@cb.func
def mix(old, new):
    return old * 3 + new if new > 0 else old - 1


def oracle(x, index, src, axis=0, combine=operator.add):
    result = x.copy()
    with np.errstate(all="ignore"):
        for p in np.ndindex(index.shape):
            target = list(p)
            target[axis] = int(index[p])
            result[tuple(target)] = combine(result[tuple(target)], src[p])
    return result


def case(shape=(5, 19), axis=0, dtype="i4", length=11, index_dtype="i4"):
    """Random `x`, `index` and `src`, with collisions."""
    random, sizes = np.random.default_rng(0), list(shape)
    sizes[axis] = length

    def values(sizes):
        if dtype == "bool":
            return random.random(sizes) < 0.4
        if np.dtype(dtype).kind == "f":
            return random.normal(size=sizes).astype(dtype)
        return random.integers(-100, 100, sizes).astype(dtype)

    return values(shape), random.integers(0, shape[axis], sizes).astype(index_dtype), values(sizes)


@pytest.mark.parametrize(("op", "expected"), [("add", [6, 0, 9]), ("set", [6, 0, 5])])
@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_collisions_are_combined_in_index_order(device, op, expected, dtype):
    x, index, src = np.zeros(3, "f4"), np.array([2, 2, 0], "i4"), np.array([4, 5, 6], dtype)
    assert scatter(x, index, src, op=op).tolist() == expected
    assert not x.any()


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        (op, dtype)
        for op in OPS
        for dtype in ["bool", "i1", "u2", "i4", "u8", "f4", "f8"]
        if (op, dtype[0]) != ("or", "f")
    ],
)
@under("walk")
def test_each_op_gives_the_bits_of_a_loop(device, strategy, op, dtype):
    x, index, src = case(dtype=dtype)
    assert_array_equal(
        scatter(x, index, src, op=op), oracle(x, index, src, 0, OPS[op]), strict=True
    )


@pytest.mark.parametrize("op", ["add", "mul", "max", "set"])
@under("walk")
def test_f16_accumulates_in_f32(device, strategy, op):
    x, index, src = case(dtype="f2", length=40)
    expected = oracle(x.astype("f4"), index, src.astype("f4"), 0, OPS[op]).astype("f2")
    assert_array_equal(scatter(x, index, src, op=op), expected, strict=True)


@pytest.mark.parametrize("op", ["min", "max"])
@under()
@pytest.mark.full
def test_min_and_max_keep_a_nan(device, strategy, op):
    x, src = np.array([np.nan, 1, 1], "f4"), np.array([0, np.nan, 5, 1], "f4")
    assert_array_equal(scatter(x, np.array([0, 1, 1, 2]), src, op=op), [np.nan, np.nan, 1])


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        (shape, axis)
        for shape in [(7,), (3, 9), (4, 1, 7), (2, 3, 5, 3)]
        for axis in [*range(len(shape)), -1]
    ]
    + [((2, 3, 2, 1, 3, 2), -4)],
)
def test_any_rank_and_axis(device, shape, axis):
    x, index, src = case(shape, axis)
    assert_array_equal(scatter(x, index, src, axis), oracle(x, index, src, axis))


@pytest.mark.parametrize("index_dtype", "i1 i2 i8 u1 u2 u4 u8".split())
def test_any_index_type(device, index_dtype):
    x, index, src = case(index_dtype=index_dtype)
    assert_array_equal(scatter(x, index, src), oracle(x, index, src))


@pytest.mark.parametrize(
    "view",
    [
        np.asfortranarray,
        lambda a: a[::-1, :, ::-1],
        lambda a: a.repeat(2, axis=2)[..., ::2],
        lambda a: np.broadcast_to(a[:, :, :1], a.shape),
    ],
    ids=["fortran", "reversed", "stepped", "broadcast"],
)
def test_any_strides(device, view):
    x, index, src = map(view, case((3, 4, 5), 1))
    assert_array_equal(scatter(x, index, src, 1), oracle(x, index, src, 1))


def test_the_index_may_be_smaller_than_the_source_and_the_target(device):
    x, index, src = case((4, 5, 6), 1)
    index = index[:3, :7, :2]
    assert_array_equal(scatter(x, index, src, 1), oracle(x, index, src, 1))


@pytest.mark.parametrize(
    ("shape", "sizes"), [((3, 2), (0, 2)), ((3, 2), (4, 0)), ((0, 2), (0, 2)), ((3, 0), (4, 0))]
)
def test_an_empty_index_gives_a_copy(device, shape, sizes):
    x = np.ones(shape, "i4")
    result = scatter(x, np.zeros(sizes, "i4"), np.zeros(sizes, "i4"))
    assert result is not x
    assert_array_equal(result, x, strict=True)


def test_a_users_function_is_applied_in_index_order(device):
    x, index, src = case()
    assert_array_equal(scatter(x, index, src, op=mix), oracle(x, index, src, 0, mix))


@under(*ORDERED)
@pytest.mark.full
def test_a_users_function_sees_the_sources_own_type(device, strategy):
    x, index, src = np.zeros(2, "i4"), np.array([0, 1, 1]), np.array([0.25, 0.75, 0.6], "f4")
    assert scatter(x, index, src, op=lambda old, new: old + (new > 0.5)).tolist() == [0, 2]


@under()
@pytest.mark.full
def test_the_source_is_converted_before_it_is_combined(device, strategy):
    x, src = np.array([100], "u1"), np.array([257], "i8")
    assert_array_equal(scatter(x, np.array([0]), src, op="min"), np.ones(1, "u1"), strict=True)


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_large_float_sum_matches_numpy(device, deterministic):
    x, index, src = case((50, 300), 0, "f4", length=400)
    expected = x.copy()
    np.add.at(expected, (index, np.arange(300)), src)
    result = scatter(x, index, src, deterministic=deterministic)
    np.testing.assert_allclose(result, expected, rtol=0, atol=0 if deterministic else 1e-4)


@pytest.mark.parametrize("wrap", [np.array, torch.tensor, cb.asarray], ids=lambda f: f.__module__)
def test_the_result_is_the_same_kind_of_tensor(device, wrap):
    plain = case()
    x, index, src = map(wrap, case())
    result = scatter(x, index, src)
    assert (type(result), result.dtype, cb.device(result)) == (type(x), x.dtype, device)
    assert_array_equal(result, oracle(*plain))
    assert_array_equal(x, plain[0])


def test_kinds_of_tensor_mix(device):
    x = torch.zeros(3, requires_grad=True)
    result = scatter(x, array.array("b", [2, 2]), cb.asarray([1, 2], cb.f32))
    assert result.tolist() == [0, 0, 3]


@pytest.mark.parametrize("wrap", [np.array, torch.tensor, cb.asarray], ids=lambda f: f.__module__)
@pytest.mark.parametrize("dtype", ["i4", "f2"])
def test_out_may_be_x(device, wrap, dtype):
    plain = [a.astype(t) for a, t in zip(case(), (dtype, "i4", dtype), strict=True)]
    expected, (x, index, src) = oracle(*plain), map(wrap, plain)
    assert scatter(x, index, src, out=x) is x
    assert_array_equal(x, expected)


def test_out_may_be_a_view_whose_neighbours_stay(device):
    (x, index, src), memory = case(), np.full((5, 22), -1, "i4")
    scatter(x, index, src, out=memory[:, 1:20])
    assert_array_equal(memory[:, 1:20], oracle(x, index, src))
    assert (memory[:, [0, 20, 21]] == -1).all()


@pytest.mark.parametrize("shared", ["x", "index", "src"])
@pytest.mark.parametrize("part", [slice(0, 8), slice(1, 9), slice(7, None, -1)], ids=str)
def test_out_may_overlap_any_input(device, shared, part):
    memory = np.array([3, 1, 4, 1, 5, 0, 2, 6, 5], "i4")
    inputs = {name: memory[:8].copy() for name in ("x", "index", "src")} | {shared: memory[:8]}
    expected = oracle(**inputs)
    assert_array_equal(scatter(**inputs, out=memory[part]), expected)


def test_an_out_whose_axes_interleave_without_meeting_is_accepted(device):
    out = np.lib.stride_tricks.as_strided(np.zeros(8, "i4"), (3, 2), (8, 12))
    x, index, src = case((3, 2))
    assert_array_equal(scatter(x, index, src, out=out), oracle(x, index, src))


@pytest.mark.parametrize("bad", [np.int32(3), np.int8(-1), np.int64(2**32), np.uint64(2**64 - 1)])
def test_an_index_outside_the_axis_faults_and_spares_the_next_row(device, bad):
    x = np.zeros((2, 3), "f4")
    with pytest.raises(cb.KernelFault, match=str(bad)):
        scatter(x, np.array([[bad]]), np.ones((1, 1), "f4"), axis=1, out=x)
    assert not x.any()


def test_any_index_is_outside_an_empty_axis(device):
    with pytest.raises(cb.KernelFault):
        scatter(np.zeros(0, "i4"), np.zeros(1, "i4"), np.zeros(1, "i4"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [[0]]}, "'x' must be a tensor"),
        ({"src": 1.0}, "'src' must be a tensor"),
        ({"index": np.zeros((2, 3))}, "must hold integers"),
        ({"index": np.zeros((2, 3), bool)}, "must hold integers"),
        ({"index": np.zeros(2, "i4")}, "one rank"),
        ({"index": np.zeros((3, 3), "i4")}, "larger than 'src'"),
        ({"x": np.zeros((2, 2), "f4")}, "larger than 'x'"),
        ({"x": np.zeros((2, 3), "i4")}, "'src' holds f32, but 'x' holds i32"),
        ({"axis": 2}, "not an axis"),
        ({"axis": -3}, "not an axis"),
        ({"axis": 0.0}, "'axis' must be an integer"),
        ({"axis": np.zeros(2, int)}, "'axis' must be an integer"),
        ({name: np.zeros((), "i4") for name in ("x", "index", "src")}, "not an axis"),
        ({"op": "mean"}, "not a way to combine"),
        ({"op": None}, "not a way to combine"),
        ({"op": "or"}, "needs integers or bools"),
        ({"out": np.zeros((3, 2), "f4")}, "'out' must be f32 of shape"),
        ({"out": np.zeros((2, 3), "f8")}, "'out' must be f32 of shape"),
        ({"out": np.frombuffer(bytes(24), "f4").reshape(2, 3)}, "read-only"),
        ({"out": torch.zeros(3).expand(2, 3)}, "overlaps itself"),
        ({"out": torch.zeros(4).as_strided((2, 3), (1, 1))}, "overlaps itself"),
    ],
)
def test_bad_input_is_a_launch_error(change, message):
    x, index = np.zeros((2, 3), "f4"), np.zeros((2, 3), "i4")
    with pytest.raises(cb.LaunchError, match=message) as caught:
        scatter(**{"x": x, "index": index, "src": x} | change)
    assert len(caught.traceback) == 1


def test_mixed_devices_are_refused_before_anything_is_written(vulkan):
    x, out = cb.asarray([1, 2]), cb.zeros(2, cb.i64)
    with pytest.raises(cb.LaunchError, match="on both"):
        scatter(x, cb.zeros(2, cb.i32, "cpu"), x, out=out)
    assert not out.numpy().any()


def drawn_index(draw, shape, axis, bins):
    """Spread out, crowded or all in one bin, and repeated along some of the other axes."""
    own = [size if k == axis or draw.flag() else 1 for k, size in enumerate(shape)]
    dtype = draw.one_of([t for t in INTEGERS if np.iinfo(t).max >= bins])
    index = draw.random.integers(0, bins, own, dtype)
    index[draw.random.random(own) < draw.one_of([0, 0, 0.6, 1])] = draw.integer(0, bins - 1)
    return np.broadcast_to(draw.laid_out(index), shape)


def exact_values(draw, shape, dtype, op):
    """Floats whose sums and products do not depend on their order."""
    if not is_float(dtype) or op not in ("add", "mul"):
        return draw.tensor(shape, dtype)
    if op == "add":
        return draw.laid_out(draw.random.integers(-9, 10, shape).astype(dtype))
    return draw.laid_out(
        draw.random.choice([1, -1, 2, 0.5], shape, p=[0.5, 0.46, 0.02, 0.02]).astype(dtype)
    )


@examples(5)
@under()
def test_each_strategy_matches_a_loop(device, strategy, draw):
    dtype = draw.one_of(["f4", "f4", "i4", "i4", "f8", "f2", BF16, "bool", "i1", "u2", "u4", "i8"])
    ops = list(OPS) if strategy in ORDERED else ATOMIC_OPS
    op = draw.one_of([op for op in ["add", *ops] if op != "or" or not is_float(dtype)])
    sizes = list(draw.shape((1, 3), 2000))
    axis = draw.integer(0, len(sizes) - 1)
    lines = np.prod(sizes) // sizes[axis]
    sizes[axis] = draw.integer(1, 2500 // lines) if draw.flag(0.7) else sizes[axis]
    bins = min(draw.one_of([1, 3, 20, 130, 1500]), 4096 // lines)
    shape = [bins if k == axis else size + draw.flag(0.2) for k, size in enumerate(sizes)]
    x, src = (exact_values(draw, each, dtype, op) for each in (shape, sizes))
    index, out = drawn_index(draw, sizes, axis, bins), draw.out(shape, dtype)
    wide = "f8" if is_float(dtype) else dtype
    expected = oracle(x.astype(wide), index, src.astype(wide), axis, OPS[op])
    with np.errstate(over="ignore"):
        assert_array_equal(
            scatter(x, index, src, axis, op, out=out), expected.astype(dtype), strict=True
        )


@examples(2)
@under(*ORDERED)
@pytest.mark.full
def test_each_ordered_strategy_applies_a_users_function_in_index_order(device, strategy, draw):
    sizes = draw.one_of([(300,), (3, 120), (120, 3), (70, 40), (2, 60, 5)])
    axis, bins = int(np.argmax(sizes)), draw.one_of([2, 33])
    x = draw.tensor([bins if k == axis else size for k, size in enumerate(sizes)], "i4")
    index, src = drawn_index(draw, sizes, axis, bins), draw.tensor(sizes, "i4")
    assert_array_equal(scatter(x, index, src, axis, mix), oracle(x, index, src, axis, mix))


@pytest.mark.parametrize(
    ("columns", "dtype", "op"),
    [(36, BF16, "add"), (1030, "f4", "max"), (5, "u1", "set")],
)
@under("privatised", "sorted")
@pytest.mark.full
def test_whole_rows_follow_one_index(device, strategy, draw, columns, dtype, op):
    x = draw.values((17, columns), dtype)
    src = np.ascontiguousarray(exact_values(draw, (70, columns), dtype, op))
    index = draw.random.integers(0, 17, 70)
    expected = x.astype("f8")
    for k, row in enumerate(index):
        expected[row] = OPS[op](expected[row], src[k].astype("f8"))
    found = scatter(x, np.broadcast_to(index[:, None], src.shape), src, op=op)
    assert_close(found, expected, dtype)


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("bins", [1, 256, 9000])
@pytest.mark.full
def test_many_terms_in_one_line_sum_as_in_numpy(device, draw, bins, deterministic):
    index, src = draw.random.integers(0, bins, 30_001), draw.random.random(30_001, "f4")
    found = scatter(np.zeros(bins, "f4"), index, src, deterministic=deterministic)
    assert_close(found, np.bincount(index, src, bins), "f4", roundings=64)


def test_the_bits_do_not_depend_on_the_thread_count(draw, monkeypatch):
    index = np.broadcast_to(draw.random.integers(0, 100, (9000, 1)), (9000, 40))
    x, src, results = np.zeros((100, 40), "f4"), draw.values(index.shape), set()
    with cb.device("cpu") as cpu:
        for threads in (1, 3, 64):
            monkeypatch.setattr(cpu, "processors", threads)
            results.add(scatter(x, index, src).tobytes())
    assert len(results) == 1


LARGE_TARGETS = {
    "flat": ((300_001,), 0, 400_003, False),
    "lines": ((3, 150_001), 1, 100_003, False),
    "columns": ((100_003, 3), 0, 100_003, False),
    "blocks": ((1001, 300), 0, 1003, False),
    "rows": ((4001, 67), 0, 4003, True),
    "narrow rows": ((2, 60_001, 3), 1, 50_003, True),
}


@pytest.mark.parametrize("threads", [2, 16])
@pytest.mark.parametrize("kind", LARGE_TARGETS)
def test_threads_share_a_large_target_and_keep_the_bits_of_a_loop(draw, monkeypatch, kind, threads):
    shape, axis, bins, rows = LARGE_TARGETS[kind]
    own = (*shape[:-1], 1) if rows else shape
    # Squaring crowds the low bins, so that owners' lists differ in length.
    index = np.broadcast_to((draw.random.random(own) ** 2 * bins).astype("i8"), shape)
    x = draw.random.standard_normal((*shape[:axis], bins, *shape[axis + 1 :]), "f4")
    src, places = draw.random.standard_normal(shape, "f4"), list(np.indices(shape))
    places[axis], added, last = index, x.copy(), x.copy()
    np.add.at(added, tuple(places), src)
    last[tuple(place.ravel() for place in places)] = src.ravel()
    with cb.device("cpu") as cpu:
        monkeypatch.setattr(cpu, "processors", threads)
        assert_array_equal(scatter(x, index, src, axis), added)
        assert_array_equal(scatter(x, index, src, axis, "set"), last)


@pytest.mark.parametrize("shape", [(1 << 18,), (1 << 12, 64)])
def test_idle_threads_become_owners_where_copies_would_not_fit(monkeypatch, shape):
    found, owners = [], private._owners
    monkeypatch.setattr(private, "_owners", lambda *a: found.append(owners(*a)) or found[-1])
    x, src = np.zeros((1 << 19, *shape[1:]), "u1"), np.ones(shape, "u1")
    index = np.broadcast_to(np.zeros((shape[0], 1)[: len(shape)], "i4"), shape)
    with cb.device("cpu") as cpu:
        monkeypatch.setattr(cpu, "processors", 4)
        scatter(x, index, src, out=x)
    assert [each.count for each in found] == [4]


@pytest.mark.parametrize("step", [3, -1, -2])
@pytest.mark.parametrize("rows", [False, True])
@under("privatised")
def test_a_strided_target_keeps_the_elements_between_its_own(device, strategy, draw, step, rows):
    room = draw.values((21, 18), "i4")
    index = np.broadcast_to(draw.random.integers(0, 7, (150, 1 if rows else 6)), (150, 6))
    src, expected = draw.values(index.shape, "i4"), room.copy()
    expected[::step, ::step] = oracle(room[::step, ::step], index, src)
    x = room[::step, ::step]
    scatter(x, index, src, out=x)
    assert_array_equal(room, expected)


@under()
@pytest.mark.full
def test_untouched_elements_keep_their_sign(device, strategy):
    x, index = np.array([-0.0, 1, -0.0], "f4"), np.ones(64, "i4")
    found = scatter(x, index, np.ones(64, "f4"))
    assert found.tobytes() == np.array([-0.0, 65, -0.0], "f4").tobytes()


@under()
@pytest.mark.full
def test_a_bad_index_in_device_memory_adds_to_no_bin(device, strategy):
    x, index = cb.zeros(4), np.full(100, 2, "i4")
    index[37] = 4
    with pytest.raises(cb.KernelFault, match="index 4 is out of"):
        scatter(x, cb.asarray(index), cb.asarray(np.ones(100, "f4")), out=x)
        device.sync()
    assert not x.numpy()[[0, 1, 3]].any()


@under(*ORDERED)
@pytest.mark.full
def test_a_users_function_is_checked_and_sees_changed_variables(device, strategy):
    divisor = 2

    def divide(old, new):
        return old // (new - divisor)

    x, index, src = np.array([60], "i4"), np.zeros(2, "i4"), np.array([4, 5], "i4")
    assert scatter(x, index, src, op=divide).tolist() == [10]
    divisor = 4
    with pytest.raises(cb.KernelFault, match="zero"):
        scatter(x, index, src, op=divide)


@pytest.mark.parametrize(
    ("shape", "bins"), [((7, 900), 1500), ((3, 5000), 4000), ((300, 20), 40), ((5, 300, 3), 700)]
)
@under("shared")
def test_lines_take_turns_in_shared_memory(device, strategy, draw, shape, bins):
    index, src = draw.random.integers(bins, size=shape), draw.values(shape, "i4")
    x = draw.values((shape[0], bins, *shape[2:]), "i4")
    assert_array_equal(scatter(x, index, src, 1, "max"), oracle(x, index, src, 1, np.maximum))


@pytest.mark.full
@under()
def test_addresses_past_32_bits(strategy):
    room = np.empty(3 << 30, "u1")
    x = room[:: 1 << 30]
    x[:] = 1
    with cb.device("cpu"):
        scatter(x, np.array([2, 0, 2] * 20, "i1"), np.ones(60, "u1"), out=x)
    assert x.tolist() == [21, 1, 41]


@pytest.mark.full
@under("sorted")
def test_keys_pass_32_bits_though_no_argument_does(strategy):
    x, index = np.zeros((3, 900_000_000), "u1"), np.full((3, 5), 899_999_999)
    with cb.device("cpu"):
        scatter(x, index, np.ones((3, 5), "u1"), axis=1, out=x)
    assert x[:, -1].tolist() == [5] * 3


@pytest.mark.parametrize(
    ("shape", "axis", "rows"), [((300,), 0, False), ((90, 7), 0, True), ((3, 200, 5), 1, False)]
)
@pytest.mark.parametrize("op", ["add", "mul"])
def test_few_terms_widen_only_their_own_bins(device, draw, monkeypatch, shape, axis, rows, op):
    monkeypatch.setattr(call, "_FEW_BINS", 0)
    sizes = [9 if k == axis else size - (not rows) for k, size in enumerate(shape)]
    index = draw.random.choice([0, 3, shape[axis] - 1], (9, 1) if rows else sizes).astype("i2")
    index, x = np.broadcast_to(index, sizes), draw.random.integers(200, 256, shape).astype(BF16)
    src = draw.random.choice([0.25, 1.5, 1], sizes).astype(BF16)
    expected = oracle(x.astype("f4"), index, src.astype("f4"), axis, OPS[op]).astype(BF16)
    assert_array_equal(scatter(x, index, src, axis, op), expected, strict=True)
    with pytest.raises(cb.KernelFault, match=f"index -1 is out of range for axis {axis}"):
        scatter(x, np.where(index == 3, -1, index), src, axis, op)


def test_long_lines_that_lie_end_to_end_go_to_planes(monkeypatch):
    chosen, choose = [], plans.choose
    monkeypatch.setattr(plans, "choose", lambda *given: chosen.append(choose(*given)) or id)
    x, index = np.empty((4096, 1000), "f4"), np.empty((4096, 1000), "i4")
    with cb.device("check"):
        for deterministic in True, False:
            scatter(x, index, x.copy(), 1, deterministic=deterministic, out=x)
    assert chosen == [turns.in_turns, atomics.in_shared_memory]


def test_one_row_is_added_to_a_narrow_table_without_a_copy_of_it():
    table, index, row = np.ones((8192, 256), BF16), np.array([5, 5]), np.ones((2, 256), BF16)
    cb.ops.index_add(table, 0, index, row, alpha=2, out=table)
    tracemalloc.start()
    try:
        cb.ops.index_add(table, 0, index, row, alpha=2, out=table)
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 4
    finally:
        tracemalloc.stop()
    assert (table[5] == 9).all() and (table != 1).sum() == 256


@pytest.mark.parametrize(
    ("shape", "bins", "rows", "on_cpu", "deterministic", "otherwise"),
    [
        ((1 << 24, 1), 1 << 20, False, "privatised", "sorted", "atomic"),
        ((1 << 24, 1), 256, False, "privatised", "sorted", "shared"),
        ((1 << 16, 64), 1 << 12, True, "privatised", "sorted", "atomic"),
        ((64, 1 << 18), 64, False, "privatised", "walk", "walk"),
    ],
)
def test_the_strategy_suits_the_shape(
    monkeypatch, shape, bins, rows, on_cpu, deterministic, otherwise
):
    chosen, choose = [], plans.choose
    monkeypatch.setattr(plans, "choose", lambda *given: chosen.append(choose(*given)) or id)
    x, src = np.empty((bins, shape[1]), "f4"), np.empty(shape, "f4")
    index = np.broadcast_to(np.empty((shape[0], 1 if rows else shape[1]), "i4"), shape)
    for name, repeats in (("cpu", True), ("check", True), ("check", False)):
        with cb.device(name):
            scatter(x, index, src, deterministic=repeats, out=x)
    assert chosen == [STRATEGIES[name] for name in (on_cpu, deterministic, otherwise)]
