"""Sorting, selecting, searching and finding distinct elements, beside NumPy's stable sort."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import cubelet as cb
from cubelet.ops._operands import operand
from cubelet.ops._order import narrowing, radix, selection, serial, tiled
from draws import FLOATS, INTEGERS, examples, is_float

TYPES = [*FLOATS, *INTEGERS, "?", "f4", "f4"]
SMALL_FLOATS = ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"]
TINY_FLOATS = {"float6_e2m3fn": 6, "float6_e3m2fn": 6, "float4_e2m1fn": 4}


def comparable(x):
    with np.errstate(invalid="ignore"):
        return x.astype("f8") if is_float(x.dtype) else x


def stable_order(x, axis=-1, descending=False):
    x = comparable(x)
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def assert_same(found, expected):
    """Bit for bit, which tells the zeros and the NaNs apart."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    bits = f"u{expected.itemsize}"
    np.testing.assert_array_equal(found.view(bits), expected.view(bits))


def edges(dtype):
    if not is_float(dtype):
        return np.array([0, 1] if dtype == "?" else [0, np.iinfo(dtype).min, np.iinfo(dtype).max])
    limits = ml_dtypes.finfo(dtype)
    sizes = np.array([0, np.nan, np.inf, float(limits.max), float(limits.smallest_subnormal)])
    return np.concatenate([sizes, -sizes])


def awkward(draw, shape, dtype):
    """Random elements with edge values among them, and perhaps many ties or already in order."""
    x = draw.values(shape, dtype)
    special = edges(dtype) if dtype != "u8" else np.array([0, 2**64 - 1], "u8")
    rare = draw.random.random(shape) < draw.one_of([0, 0.01, 0.3])
    x[rare] = draw.random.choice(special, rare.sum()).astype(dtype)
    if draw.flag(0.4):
        x = draw.random.choice(x.ravel()[: draw.one_of([1, 3, 40])], shape)
    if draw.flag(0.25):
        x = np.take_along_axis(x, stable_order(x, descending=draw.flag()), -1)
    return x


def check_sorts(draw, x, axis=-1):
    descending = draw.flag()
    expected = stable_order(x, axis, descending)
    options = {"axis": axis, "descending": descending}
    found = cb.ops.sort(x, **options, out=draw.out(x.shape, x.dtype))
    assert_same(found, np.take_along_axis(x, expected, axis))
    assert_same(cb.ops.argsort(x, **options, out=draw.out(x.shape, "i8")), expected)


def check_topk(x, k, axis=-1, largest=True, out=None):
    expected = np.take(stable_order(x, axis, largest), np.arange(k), axis)
    found = cb.ops.topk(x, k, axis, largest, out=out)
    assert_same(found.indices, expected)
    assert_same(found.values, np.take_along_axis(x, expected, axis))


def use_radix(monkeypatch, form, **changes):
    """Every line is sorted by this module's kernels."""
    choose = radix._plan

    def plan(source, target, order, device):
        labels = choose(source, target, order, device).labels
        return dataclasses.replace(form.largest_plan(device, order, labels), **changes)

    monkeypatch.setattr(radix, "_plan", plan)
    monkeypatch.setattr(radix, "_is_short", lambda length, bits: False)


@examples(5)
def test_sorts_any_axis_of_any_tensor(device, draw):
    shape = draw.shape(most=1500)
    check_sorts(draw, draw.laid_out(awkward(draw, shape, draw.one_of(TYPES))), draw.axis(shape))


@pytest.mark.parametrize("length", [1, 3, 33, 128])
def test_sorts_many_short_lines_by_pairs(device, draw, length):
    check_sorts(draw, awkward(draw, (700 // length, length), "f4"))


@pytest.mark.parametrize("form", [serial, tiled], ids=["serial", "tiled"])
@examples(2)
def test_sorts_lines_in_one_cube(device, draw, form, monkeypatch):
    use_radix(monkeypatch, form)
    length = draw.one_of([1, 129, 256] if form is serial else [2, 129, 256, 700, 1024])
    check_sorts(draw, awkward(draw, (2, length), draw.one_of(TYPES)))


@pytest.mark.parametrize("form", [serial, tiled], ids=["serial", "tiled"])
@examples(2)
def test_sorts_lines_in_passes(device, draw, form, monkeypatch):
    use_radix(monkeypatch, form, **({"tile": 40} if form is serial else {"items": 2}))
    monkeypatch.setattr(radix, "_chunk", lambda count, length, tile, device: 2 * tile)
    monkeypatch.setattr(serial, "_RUN", 4)
    length = draw.integer(81, 170) if form is serial else draw.integer(1025, 2600)
    check_sorts(draw, awkward(draw, (2, length), draw.one_of(TYPES)))


@pytest.mark.full
def test_sorts_around_the_longest_line_of_a_cube(device, draw, diagnoses):
    interprets = diagnoses or device.name == "cubins"
    for length in [4096, 4097] if interprets else [4096, 4097, 16384, 16385, 300_007]:
        x = awkward(draw, (length,), "f4")
        assert_same(cb.ops.argsort(x), stable_order(x))


@pytest.mark.full
@pytest.mark.parametrize("lanes", [1, 4, 128])
def test_planes_can_have_any_width(draw, lanes):
    with cb.device("check", plane_dim=lanes):
        for length in (50, 300, 4500):
            x = awkward(draw, (length,), "f2")
            assert_same(cb.ops.argsort(x), stable_order(x))
        check_topk(draw.values((2, 70), "f2"), 5)
        check_topk(draw.values((2, 3000), "f2"), 5)


@pytest.mark.parametrize("name", [*SMALL_FLOATS, *TINY_FLOATS])
def test_orders_every_value_of_a_small_float(device, draw, name):
    codes = np.arange(512) % (1 << TINY_FLOATS.get(name, 8))
    x = draw.random.permutation(codes).astype("u1").view(getattr(ml_dtypes, name))
    assert_same(cb.ops.sort(x), x[stable_order(x)])


def test_nan_is_largest_and_zeros_tie(device):
    x = np.float32([np.nan, 0.0, -np.inf, -0.0, -np.nan, np.inf, 0.0, -1e-45])
    assert cb.ops.argsort(x).tolist() == [2, 7, 1, 3, 6, 5, 0, 4]
    assert cb.ops.topk(x, 6).indices.tolist() == [0, 4, 5, 1, 3, 6]


@pytest.mark.parametrize(("size", "bits"), [(0, 4), (9, 0), (500, 9), (17_000, 3), (17_000, 17)])
def test_sorts_pairs_by_their_low_bits(device, draw, size, bits):
    keys = draw.random.integers(0, 1 << bits, size).astype(draw.one_of(["i4", "i8"]))
    ordered, origins = radix.sort_pairs(operand(keys.copy(), "keys"), bits)
    assert_same(ordered.numpy(), np.sort(keys))
    assert_same(origins.numpy(), stable_order(keys).astype("i4"))
    labels = draw.random.random(size, "f4")[::-1]
    _, moved = radix.sort_pairs(operand(keys.copy(), "keys"), bits, operand(labels, "labels"))
    assert_same(moved.numpy(), labels[stable_order(keys)])


@examples(4)
def test_topk_of_any_axis_of_any_tensor(device, draw):
    shape, dtype = draw.shape(most=1500), draw.one_of(TYPES)
    axis, kept = draw.axis(shape), list(shape)
    kept[axis] = k = draw.integer(1, shape[axis])
    out = draw.out(kept, dtype), draw.out(kept, "i8")
    x = draw.laid_out(awkward(draw, shape, dtype))
    check_topk(x, k, axis, draw.flag(), None if any(each is None for each in out) else out)


@pytest.mark.parametrize(
    ("length", "k", "most_blocks"),
    [(300, 7, 64), (2500, 900, 128), (2500, 9, 128), (5003, 3, 8), (1290, 40, 4), (1500, 800, 2)],
    ids=["short", "no-blocks", "blocks", "chunks", "chunks-no-blocks", "sorted"],
)
def test_topk_by_each_strategy(device, draw, monkeypatch, length, k, most_blocks):
    monkeypatch.setattr(selection, "_MOST_BLOCKS", most_blocks)
    monkeypatch.setattr(selection, "_is_few", lambda k, length, device: False)
    check_topk(awkward(draw, (2, length), draw.one_of(TYPES)), k, largest=draw.flag())


@examples(4)
def test_topk_in_rounds(device, draw, monkeypatch):
    monkeypatch.setattr(selection, "_is_few", lambda k, length, device: True)
    x = awkward(draw, (11, draw.one_of([1, 7, 33, 130])), draw.one_of(TYPES))
    check_topk(x, min(x.shape[1], 9), largest=draw.flag())


def test_topk_of_keys_that_rise_fall_tie_or_crowd_at_the_end(device, draw):
    rising = np.arange(2113, dtype="f4")
    late = np.where(rising > 2105, np.float32(np.nan), draw.values(2113))
    check_topk(np.stack([rising, -rising, rising * 0, rising // 50, rising % 64, late]), 12)


@pytest.mark.parametrize(
    ("dtype", "k"), [("f4", 700), ("u1", 1050), ("i8", 333), ("f2", 500), ("?", 901)]
)
def test_topk_of_more_than_a_chunk_can_keep(device, draw, monkeypatch, dtype, k):
    calls, keep_first = [], narrowing.keep_first
    monkeypatch.setattr(narrowing, "keep_first", lambda *a: calls.append(keep_first(*a)))
    monkeypatch.setattr(narrowing, "_LEAST_CHUNK", 450)
    monkeypatch.setattr(selection, "_MOST_BLOCKS", 8)
    check_topk(awkward(draw, (2, 2100), dtype), k, largest=draw.flag())
    assert calls


def test_topk_of_a_vocabulary(draw):
    check_topk(draw.values((3, 150_001)), 50)


@pytest.mark.full
def test_topk_cuts_a_long_sort_short(draw):
    check_topk(awkward(draw, (2, 20_000), "i2"), 15_000)


@pytest.mark.full
@pytest.mark.parametrize("k", [2, 50, 3000, 40_000])
def test_topk_of_lines_of_many_chunks(draw, k):
    check_topk(draw.values((2, 270_001)), k)


@examples(4)
def test_searches_as_numpy_does(device, draw):
    dtype, side = draw.one_of(TYPES), draw.one_of(["left", "right"])
    table, shape = awkward(draw, draw.shape((1, 1)), dtype), draw.shape((1, 3), 500)
    values = np.where(
        draw.values(shape, "?"), draw.random.choice(table, shape), awkward(draw, shape, dtype)
    )
    order = stable_order(table)
    expected = np.searchsorted(comparable(table[order]), comparable(values), side)
    sorter = draw.laid_out(order.astype(draw.one_of(["u1", "i4", "i8"]))) if draw.flag() else None
    table = draw.laid_out(table[order] if sorter is None else table)
    options = {"side": side, "sorter": sorter, "out": draw.out(shape, "i8")}
    assert_same(cb.ops.searchsorted(table, draw.laid_out(values), **options), expected)


@pytest.mark.parametrize(
    ("table", "values", "expected"),
    [
        (np.int32([1, 2, 2**24 + 1]), np.float32([1.5, 2**24, np.nan]), [1, 2, 3]),
        (np.uint64([0, 2**63 - 1, 2**63]), np.int64([-1, 2**63 - 1]), [0, 2]),
        (np.float16([1, 2]), np.float32([0.99999, 1]), [0, 1]),
        (np.uint8([1, 200]), 300, 2),
        (np.uint8([1, 200]), 0.5, 0),
        (np.float32([0.1, 0.2]), 0.1, 1),
        (np.float32([0.1, 0.2]), np.float64(0.1), 0),
        (np.float32([]), np.float32([[1, 2]]), [[0, 0]]),
    ],
    ids=range(8),
)
def test_searches_for_values_of_another_type(device, table, values, expected):
    assert cb.ops.searchsorted(table, values, side="right").tolist() == expected


@pytest.mark.parametrize("bad", [np.int32(3), np.int64(-1), np.uint64(2**32)], ids=str)
def test_a_sorter_out_of_range_is_a_fault(device, bad):
    with pytest.raises(cb.KernelFault, match=f"'sorter' holds {bad}"):
        cb.ops.searchsorted(np.float32([1, 2, 3]), np.float32([2]), sorter=np.full(3, bad))


@examples(5)
def test_finds_distinct_elements(device, draw):
    x = draw.laid_out(awkward(draw, draw.shape(most=1000), draw.one_of(TYPES)))
    _, first, inverse, counts = np.unique(comparable(x), True, True, True, equal_nan=False)
    expected = x.ravel()[first], first, inverse, counts
    for found, wanted in zip(cb.ops.unique_all(x), expected, strict=True):
        assert_same(found, wanted)


def test_each_form_of_unique_gives_its_parts():
    x = np.float32([[2, -0.0, np.nan], [0.0, 2, np.nan]])
    values = np.float32([-0.0, 2, np.nan, np.nan])
    counted, inverted = cb.ops.unique_counts(x), cb.ops.unique_inverse(x)
    for found in (cb.ops.unique_values(x), counted.values, inverted.values):
        assert_same(found, values)
    assert counted.counts.tolist() == [2, 2, 1, 1]
    assert inverted.inverse_indices.tolist() == [[1, 0, 2], [0, 1, 3]]
    assert [each.tolist() for each in cb.ops.unique_all(np.array(2, "f4"))] == [[2], [0], 0, [1]]


def test_empty_tensors_give_empty_results(device):
    for shape in [(0,), (3, 0), (0, 500)]:
        x = np.zeros(shape, "f4")
        assert cb.ops.sort(x).shape == cb.ops.argsort(x, axis=0).shape == shape
        assert [each.shape for each in cb.ops.topk(x, 0)] == [(*shape[:-1], 0)] * 2
        assert [each.shape for each in cb.ops.unique_all(x)] == [(0,), (0,), shape, (0,)]
        assert cb.ops.searchsorted(np.float32([1]), x).shape == shape
    assert cb.ops.topk(np.ones((2, 500), "f4"), 0).values.shape == (2, 0)


def test_out_may_overlap_the_input(draw):
    x = draw.values((3, 20_000))
    expected = np.sort(x)
    assert cb.ops.sort(x, out=x) is x
    assert_same(x, expected)
    cb.ops.topk(x, 4, out=(x[:, -4:], np.empty((3, 4), "i8")))
    assert_same(x[:, -4:], expected[:, :-5:-1])


def test_repeated_elements_need_no_memory_of_their_own(draw):
    check_sorts(draw, np.broadcast_to(draw.values((5, 1)), (5, 9)))
    check_sorts(draw, np.broadcast_to(draw.values(9), (5, 9)))


def test_pytorch_tensors_agree_with_pytorch(draw):
    x = torch.from_numpy(draw.values((300, 4))).T
    expected = torch.sort(x, stable=True, descending=True)
    assert torch.equal(cb.ops.sort(x, descending=True), expected.values)
    assert torch.equal(cb.ops.argsort(x, descending=True), expected.indices)
    assert all(map(torch.equal, cb.ops.topk(x, 5), torch.topk(x, 5)))
    table = expected.values[0].flip(0)
    assert torch.equal(cb.ops.searchsorted(table, x), torch.searchsorted(table, x.contiguous()))
    whole = x.round()
    assert all(map(torch.equal, cb.ops.unique_counts(whole), whole.unique(return_counts=True)))


def test_arrays_stay_on_their_device(device):
    x = cb.asarray(np.int32([[3, 1], [2, 3]]))
    distinct = cb.ops.unique_inverse(x)
    found = [cb.ops.sort(x, axis=0), *distinct, cb.ops.searchsorted(distinct.values, 3)]
    assert all(isinstance(each, cb.Array) and each.device is x.device for each in found)
    expected = [[[2, 1], [3, 3]], [1, 2, 3], [[2, 0], [1, 2]], 2]
    assert [each.numpy().tolist() for each in found] == expected


@pytest.mark.parametrize("length", [20, 300, 17_000])
def test_rows_far_apart_take_64_bit_addresses(draw, length):
    memory = np.empty(2**31 + length, "i1")
    x = as_strided(memory, (2, length), (2**31, 1))
    x[...] = draw.values((2, length), "i1")
    assert_same(cb.ops.argsort(x), stable_order(x))
    check_topk(x, 3)


@pytest.mark.full
def test_a_line_can_be_longer_than_2_to_the_31():
    x = np.zeros(2**31 + 1000, "i1")
    x[[5, -7, -3]] = 1, 2, -1
    assert cb.ops.topk(x, 3).indices.tolist() == [len(x) - 7, 5, 0]
    ordered = cb.ops.sort(x)
    assert (ordered[0], *ordered[-2:], np.count_nonzero(ordered)) == (-1, 1, 2, 3)
    assert cb.ops.searchsorted(ordered, np.int8([0, 1])).tolist() == [1, len(x) - 2]


X = np.zeros((2, 3), "f4")
MISTAKES = {
    "2 is not an axis": lambda: cb.ops.sort(X, axis=2),
    "-1 is not an axis": lambda: cb.ops.argsort(np.array(1.0)),
    "'x' must be a tensor": lambda: cb.ops.unique_values([1, 2]),
    "'descending' must be True or False": lambda: cb.ops.sort(X, descending="no"),
    "'out' must be i64": lambda: cb.ops.argsort(X, out=X.copy()),
    "have no order": lambda: cb.ops.sort(cb.zeros(4, cb.e2m1x2)),
    "has only 3 elements": lambda: cb.ops.topk(X, 4),
    "'k' must be an integer of at least 0": lambda: cb.ops.topk(X, -1),
    "'out' must be a tuple of 2": lambda: cb.ops.topk(X, 3, out=X.copy()),
    "'x1' must have one axis": lambda: cb.ops.searchsorted(X, X),
    "'side' must be": lambda: cb.ops.searchsorted(X[0], X, side="up"),
    "'sorter' must be integers": lambda: cb.ops.searchsorted(X[0], X, sorter=X[1]),
    r"of shape \(3,\), not i64": lambda: cb.ops.searchsorted(X[0], X, sorter=np.arange(2)),
    "no integer type holds": lambda: cb.ops.searchsorted(np.arange(2), 2**64),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(cb.LaunchError, match=message):
        MISTAKES[message]()
