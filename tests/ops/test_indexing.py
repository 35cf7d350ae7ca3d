"""The functions that read and write through indices and masks, against NumPy and PyTorch."""

import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import cubelet as cb
from cubelet import ops
from cubelet.ops import _gather, _map
from cubelet.ops._indexing import compaction
from cubelet.ops._scatter import atomics, plans, private, sorting
from draws import BF16, FLOATS, INTEGERS, as_torch, assert_close, examples, is_float

TYPES = ["f4", "f4", "bool", *FLOATS, *INTEGERS]


def indices(draw, shape, size, wraps=False):
    """`size` may have one limit for each position along the last axis."""
    dtype = draw.one_of([t for t in INTEGERS if np.iinfo(t).max >= np.max(size)])
    low = -size if wraps and dtype[0] == "i" else 0
    found = draw.laid_out(draw.random.integers(low, size, shape).astype(dtype))
    repeats = found.ndim > 1 and draw.flag(0.2)
    return np.broadcast_to(found[:1], shape) if repeats else found


def shrunk(draw, shape):
    """A shape that broadcasts to this one."""
    return tuple(1 if draw.flag(0.25) else size for size in shape)


def assert_same(found, expected):
    assert_array_equal(found, expected, strict=True)


@examples(5)
def test_take(device, draw):
    x = draw.tensor(draw.shape((1, 3), 600), draw.one_of(TYPES))
    axis = draw.axis(x.shape)
    index = indices(draw, draw.shape((0, 2), 40), x.shape[axis], wraps=True)
    expected = np.asarray(np.take(x, index.astype("i8"), axis))
    out = draw.out(expected.shape, x.dtype)
    assert_same(ops.take(x, index, axis=axis, out=out), expected)


@examples(5)
def test_take_along_axis(device, draw):
    shape = draw.shape()
    x, axis = draw.tensor(shrunk(draw, shape), draw.one_of(TYPES)), draw.axis(shape)
    index = indices(draw, shrunk(draw, shape), x.shape[axis], wraps=True)
    expected = np.take_along_axis(x, index.astype("i8"), axis)
    out = draw.out(expected.shape, x.dtype)
    assert_same(ops.take_along_axis(x, index, axis=axis, out=out), expected)


@examples(4)
def test_gather(device, draw):
    x = draw.tensor(draw.shape(), draw.one_of(["f4", "f2", "i8", "u1"]))
    axis, shape = draw.axis(x.shape), [draw.integer(1, size) for size in x.shape]
    shape[axis] = draw.integer(1, 20)
    index = indices(draw, shape, x.shape[axis])
    expected = torch.gather(as_torch(x), axis, as_torch(index.astype("i8"))).numpy()
    assert_same(ops.gather(x, axis, index, out=draw.out(shape, x.dtype)), expected.astype(x.dtype))


@examples(3)
def test_embedding(device, draw):
    weight = draw.tensor(draw.shape((2, 2)), draw.one_of(TYPES))
    index = indices(draw, draw.shape((0, 3), 60), len(weight))
    assert_same(ops.embedding(index, weight), weight[index])


@examples(4)
def test_gather_nd(device, draw):
    x = draw.tensor(draw.shape(), draw.one_of(TYPES))
    count = draw.integer(1, x.ndim)
    index = indices(draw, (*draw.shape((0, 2), 20), count), np.array(x.shape[:count]))
    expected = np.asarray(x[tuple(np.moveaxis(index, -1, 0))])
    assert_same(ops.gather_nd(x, index, out=draw.out(expected.shape, x.dtype)), expected)


def codes_of(monkeypatch, module, target):
    """A list that gains the code of each of a module's launches, which then do not run."""
    codes, kernel_for = [], module.kernel_for

    class Recorder:
        def __init__(self, *plan):
            self.kernel = kernel_for(*plan)

        def over(self, shape):
            compile_for = self.kernel.over(shape).compile
            return lambda *arguments: codes.append(compile_for(*arguments, target=target).code)

    monkeypatch.setattr(module, "kernel_for", Recorder)
    return codes


@pytest.mark.parametrize(
    ("target", "wide"), [("cpu", r"load <\d+ x float>"), ("cuda-sm90", r"Pack<\w+, 4>")]
)
def test_rows_are_gathered_in_vectors(monkeypatch, target, wide):
    codes = codes_of(monkeypatch, _gather, target)
    ops.embedding(torch.zeros((5, 7), dtype=torch.int64), torch.zeros(9, 64))
    assert re.search(wide, codes[0])
    assert "masked.gather" not in codes[0]


@pytest.mark.parametrize(
    ("module", "call"),
    [
        (_gather, lambda x: ops.gather(x, 1, np.zeros(x.shape, "i8"))),
        (_map, lambda x: ops.where(x[:, :1] > 0, x, 1)),
    ],
)
def test_the_cpu_stores_short_packed_rows_in_vectors(monkeypatch, module, call):
    codes = codes_of(monkeypatch, module, "cpu")
    call(np.zeros((70, 3), "f4"))
    assert re.search(r"store <\d+ x ", codes[0])
    assert "masked.scatter" not in codes[0]


@pytest.mark.parametrize("length", [2, 4, 5, 17, 70])
@pytest.mark.parametrize("step", [1, -1, 2])
def test_short_rows_are_right_whichever_tensors_are_packed(device, length, step):
    random = np.random.default_rng(length)
    x = random.standard_normal((37 * abs(step), length), "f4")[::step]
    index = random.integers(length, size=x.shape)
    assert_array_equal(ops.gather(x, 1, index), np.take_along_axis(x, index, 1))
    index, out = random.integers(37, size=(1, length)), np.empty((37, length + 1), "f4")[:, 1:]
    spread = np.broadcast_to(index, x.shape)
    assert_array_equal(ops.gather(x, 0, spread, out=out), np.take_along_axis(x, spread, 0))
    assert_array_equal(ops.where(x[:, :1] > 0, x, x[0]), np.where(x[:, :1] > 0, x, x[0]))


@examples(5)
def test_index_add(device, draw):
    dtype, shape = draw.one_of([*FLOATS, "f4", "i4", "i8"]), list(draw.shape((1, 3), 400))
    x, axis = draw.tensor(shape, dtype), draw.axis(shape)
    index = indices(draw, (draw.integer(1, 40),), shape[axis])
    shape[axis], alpha = len(index), draw.one_of([1, -2, 0.5 if is_float(dtype) else 3])
    source, out = draw.tensor(shape, dtype), draw.out(x.shape, dtype)
    found = ops.index_add(x, axis, index, source, alpha=alpha, deterministic=draw.flag(), out=out)
    expected = as_torch(x).index_add(
        axis, as_torch(index.astype("i8")), as_torch(source), alpha=alpha
    )
    assert_close(found, expected, dtype, scale=len(index))


@pytest.mark.parametrize(
    "strategy",
    [private.privatised, sorting.by_sorting, atomics.in_shared_memory, atomics.atomic],
    ids=lambda strategy: strategy.__name__,
)
@pytest.mark.full
def test_alpha_scales_each_term_once_and_in_f32(device, monkeypatch, strategy):
    monkeypatch.setattr(plans, "choose", lambda *_: strategy)
    monkeypatch.setattr(private, "_LEAST_TERMS", 4)
    x, index = np.ones((2, 8), "f2"), np.arange(200) % 2
    source = np.full((200, 8), 1024, "f2")
    source[2:] *= np.repeat([1, -1] * 49 + [0], 2)[:, None].astype("f2")
    source[:2] = 0.5
    assert_same(ops.index_add(x, 0, index, source, alpha=128), np.full((2, 8), 65, "f2"))


@cb.func
def mix(old, new):
    return old * 3 + new


@examples(5)
def test_scatter_nd(device, draw):
    x = draw.tensor(draw.shape(most=1000), "i4")
    count = draw.integer(1, x.ndim)
    index = indices(draw, (*draw.shape((0, 2), 70), count), np.array(x.shape[:count]))
    shape = (*index.shape[:-1], *x.shape[count:])
    src = draw.tensor(shrunk(draw, shape), "i4")
    op, combine = draw.one_of(
        [("add", np.add), ("max", np.maximum), ("set", lambda _, new: new), (mix, mix)]
    )
    expected = x.copy()
    with np.errstate(over="ignore"):
        for p in np.ndindex(index.shape[:-1]):
            at = tuple(index[p])
            expected[at] = combine(expected[at], np.broadcast_to(src, shape)[p])
    assert_same(ops.scatter_nd(x, index, src, op, out=draw.out(x.shape, "i4")), expected)


@examples(4)
def test_bincount(device, draw):
    x = indices(draw, (draw.integer(1, 5000),), draw.one_of([1, 7, 256, 10_000]))
    kind, minlength = draw.one_of([None, None, "f4", "f8", BF16, "i1"]), draw.one_of([0, 300])
    weights = kind and draw.tensor(x.shape, kind)
    expected = np.bincount(x.astype("i8"), kind and weights.astype("f8"), minlength)
    dtype = "i8" if kind is None else kind if is_float(kind) else "f8"
    out = draw.out(expected.shape, dtype)
    found = ops.bincount(x, weights, minlength, deterministic=draw.flag(), out=out)
    assert_close(found, expected, dtype, scale=len(x) ** 0.5 * 8)


@examples(4)
def test_masked_fill(device, draw):
    shape, dtype = draw.shape((0, 4)), draw.one_of(TYPES)
    x, mask = draw.tensor(shrunk(draw, shape), dtype), draw.tensor(shrunk(draw, shape)[1:], "bool")
    value = (
        np.asarray(-np.inf, dtype) if is_float(dtype) and draw.flag() else draw.values((), dtype)
    )
    expected = np.where(mask, value, x)
    given, out = draw.one_of([value, value[()], value.item()]), draw.out(expected.shape, dtype)
    assert_same(ops.masked_fill(x, mask, given, out=out), expected)


@pytest.fixture(params=["in_turn", "together"])
def packer(request, monkeypatch):
    def chosen(device):
        if request.param == "in_turn":
            return compaction._pack_in_turn, 1
        return compaction._pack_together, device.plane_dim

    monkeypatch.setattr(compaction, "_packer", chosen)


def flags(draw, shape):
    return np.asarray(draw.random.random(shape) < draw.one_of([0.002, 0.5, 0.5, 1]))


@examples(3)
def test_masked_select(device, packer, draw):
    shape = draw.shape((0, 4), 9000)
    x = draw.tensor(shrunk(draw, shape), draw.one_of(TYPES))
    mask = draw.laid_out(flags(draw, shrunk(draw, shape)))
    expected = np.extract(*np.broadcast_arrays(mask, x))
    assert_same(ops.masked_select(x, mask, out=draw.out(expected.shape, x.dtype)), expected)


@examples(3)
def test_nonzero(device, packer, draw):
    x = draw.values(draw.shape(most=9000), draw.one_of(TYPES))
    x[~flags(draw, x.shape)] = 0
    expected = np.nonzero(x)
    out = tuple(np.empty_like(each) for each in expected) if draw.flag() else None
    found = ops.nonzero(draw.laid_out(x), out=out)
    assert isinstance(found, tuple)
    assert_same(np.array(found), np.array(expected))


def test_nan_is_nonzero_and_negative_zero_is_not(device):
    assert ops.nonzero(np.float32([-0.0, np.nan, 0, -np.inf]))[0].tolist() == [1, 3]


@pytest.mark.parametrize("dtype", [cb.e4m3, cb.e2m1], ids=str)
@pytest.mark.full
def test_small_floats_are_moved_and_chosen(device, dtype):
    x = np.array([0, 1.5, -2], dtype.dtype)
    assert ops.take(x, np.array([-1], "i1")).tolist() == [-2]
    assert ops.masked_fill(x, np.array([True, False, False]), 3).tolist() == [3, 1.5, -2]
    assert ops.nonzero(x)[0].tolist() == [1, 2]


@pytest.mark.full
def test_empty_inputs(device):
    x, none = np.ones((3, 2), "f4"), np.zeros(0, "i4")
    assert ops.take(x, none, axis=1).shape == (3, 0)
    assert ops.take(x[:0], none, axis=0).shape == (0, 2)
    assert ops.take_along_axis(x[:0], none.reshape(0, 5)).shape == (0, 5)
    assert ops.gather(x, 0, none.reshape(4, 0)).shape == (4, 0)
    assert ops.embedding(none, x).shape == ops.gather_nd(x, none.reshape(0, 1)).shape == (0, 2)
    assert_same(ops.index_add(x, 0, none, x[:0]), x)
    assert_same(ops.scatter_nd(x, none.reshape(0, 2), x[:0, 0]), x)
    assert ops.masked_fill(x[:0], np.ones(2, bool), 1).shape == (0, 2)
    assert ops.masked_select(x, x < 0).shape == ops.masked_select(x[:0], x[:0] < 0).shape == (0,)
    assert [each.shape for each in (*ops.nonzero(x[:0]), *ops.nonzero(0 * x))] == [(0,)] * 4
    assert_same(ops.bincount(none, minlength=2), np.zeros(2, "i8"))
    assert ops.bincount(none).shape == (0,)


# Each takes a matrix, and indices and masks of several shapes.
CALLS = {
    "take": lambda x, i: ops.take(x, i[0], axis=0),
    "take_along_axis": lambda x, i: ops.take_along_axis(x, i[1], axis=0),
    "gather": lambda x, i: ops.gather(x, 0, i[1]),
    "embedding": lambda x, i: ops.embedding(i[0], x),
    "gather_nd": lambda x, i: ops.gather_nd(x, i[2]),
    "index_add": lambda x, i: ops.index_add(x, 1, i[0], x),
    "scatter_nd": lambda x, i: ops.scatter_nd(x, i[2], i[3]),
    "masked_fill": lambda x, i: ops.masked_fill(x, i[4], -1),
    "masked_select": lambda x, i: ops.masked_select(x, i[4]),
    "nonzero": lambda x, i: ops.nonzero(x)[1],
    "bincount": lambda x, i: ops.bincount(i[0]),
}


@pytest.mark.parametrize("wrap", [torch.tensor, cb.asarray], ids=lambda f: f.__module__)
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.full
def test_the_result_is_the_same_kind_of_tensor(device, wrap, name):
    x, i = np.arange(12, dtype="f4").reshape(3, 4), np.array([2, 0, 2, 1])
    forms = [i, i[None], i.reshape(2, 2), i[:2], i > 0]
    wrapped = wrap(x)
    found = CALLS[name](wrapped, [wrap(form) for form in forms])
    assert (type(found), cb.device(found)) == (type(wrapped), device)
    assert_same(np.asarray(found), CALLS[name](x, forms))


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda x: ops.take(x, x, out=x), [1, 3, 0, 0]),
        (lambda x: ops.index_add(x, 0, x, x, out=x), [3, 2, 1, 4]),
        (lambda x: ops.index_add(x.copy(), 0, x, x.copy(), out=x), [3, 2, 1, 4]),
        (lambda x: ops.scatter_nd(x, x[:, None], x, out=x), [3, 2, 1, 4]),
        (lambda x: ops.masked_fill(x, x == 1, x[0, ...], out=x), [3, 0, 3, 3]),
        (lambda x: ops.masked_select(x, x != 0, out=x[:0:-1]), [3, 1, 1, 3]),
        (lambda x: ops.bincount(x, out=x), [1, 2, 0, 1]),
    ],
)
def test_out_may_be_an_input(device, call, expected):
    call(x := np.array([3, 0, 1, 1]))
    assert x.tolist() == expected


@pytest.mark.parametrize("bad", [np.int64(3), np.int64(-4), np.int64(2**32), np.int64(-(2**63))])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: ops.take(x, i, axis=1),
        lambda x, i: ops.take_along_axis(x, i[None]),
        lambda x, i: ops.gather(x, 1, i[None]),
        lambda x, i: ops.gather_nd(x, np.stack([0 * i, i], 1)),
        lambda x, i: ops.scatter_nd(x, np.stack([0 * i, i], 1), x[0, :1] + 1, out=x),
        lambda x, i: ops.index_add(x, 1, i, x[:, :1] + 1, alpha=2, out=x),
    ],
    ids=["take", "take_along_axis", "gather", "gather_nd", "scatter_nd", "index_add"],
)
def test_an_index_outside_its_own_axis_is_a_fault(device, call, bad):
    x = np.zeros((5, 3), "f4")
    with pytest.raises(cb.KernelFault, match=f"index {bad} is out of range for axis 1 of size 3"):
        call(x, np.array([bad]))
    assert not x.any()


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: ops.gather(x[0], 0, i),
        lambda x, i: ops.embedding(i, x),
        lambda x, i: ops.gather_nd(x, i),
        lambda x, i: ops.index_add(x, 0, i, x[:1]),
        lambda x, i: ops.scatter_nd(x, i, x[0]),
        lambda x, i: ops.bincount(i),
        lambda x, i: ops.bincount(np.array([5, -1])),
        lambda x, i: ops.take(x[:0], i, axis=0),
        lambda x, i: ops.scatter_nd(x[:, :0], np.zeros(2, "i4"), x[0, 0, ...]),
    ],
)
def test_a_negative_index_and_an_empty_axis_are_faults(device, call):
    with pytest.raises(cb.KernelFault, match="is out of"):
        call(np.zeros((2, 3), "f4"), np.array([-1]))


X, ROW, MASK = np.zeros((2, 3), "f4"), np.zeros(3, "i4"), np.ones(3, bool)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.take(X, ROW), "'axis' must be given"),
        (lambda: ops.take(X, ROW, axis=2), "not an axis"),
        (lambda: ops.take(X, X, axis=0), "'indices' must hold integers"),
        (lambda: ops.take(X, [0], axis=0), "'indices' must be a tensor"),
        (lambda: ops.take(X, ROW, axis=0, out=X), "'out' must be f32 of shape"),
        (lambda: ops.take_along_axis(X, ROW), "one rank"),
        (lambda: ops.take_along_axis(X, ROW[:, None]), "do not broadcast off axis 1"),
        (lambda: ops.gather(X, 1, ROW[:, None]), "larger than 'x'"),
        (lambda: ops.embedding(ROW, X[0]), "two axes"),
        (lambda: ops.gather_nd(X, ROW), "coordinates"),
        (lambda: ops.scatter_nd(X, ROW[:0], X), "coordinates"),
        (lambda: ops.scatter_nd(X, ROW[:, None], X), "'src' of shape .* does not broadcast"),
        (lambda: ops.scatter_nd(X, ROW[:2], X[0, 0, ...], "mean"), "not a way to combine"),
        (lambda: ops.index_add(X, 0, ROW, X), r"'source' must have shape \(3, 3\)"),
        (lambda: ops.index_add(X, 1, ROW[None], X), "one axis"),
        (lambda: ops.index_add(ROW, 0, ROW, X[0]), "'source' holds f32"),
        (lambda: ops.index_add(ROW, 0, ROW, ROW, alpha=0.5), "i32 cannot hold"),
        (lambda: ops.masked_fill(X, ROW, 0), "must hold bools"),
        (lambda: ops.masked_fill(X, MASK[:2], 0), "do not broadcast"),
        (lambda: ops.masked_fill(X, MASK, X), "no axes"),
        (lambda: ops.masked_fill(X, MASK, "0"), "must be a number"),
        (lambda: ops.masked_fill(X, MASK, 10**400), "too large to convert"),
        (lambda: ops.masked_fill(ROW, MASK, 2**31), "i32 cannot hold"),
        (lambda: ops.masked_fill(ROW, MASK, np.nan), "i32 cannot hold"),
        (lambda: ops.masked_fill(ROW, MASK, X[0, 0, ...]), "'value' holds f32"),
        (lambda: ops.masked_select(X, MASK, out=X[0]), r"of shape \(6,\)"),
        (lambda: ops.nonzero(X[0, 0, ...]), "at least one axis"),
        (lambda: ops.nonzero(X, out=ROW), "tuple of 2"),
        (lambda: ops.bincount(ROW[None]), "one axis"),
        (lambda: ops.bincount(X[0]), "must hold integers"),
        (lambda: ops.bincount(ROW, X), "'weights' must have shape"),
        (lambda: ops.bincount(ROW, minlength=-1), "at least 0"),
        (lambda: ops.bincount(np.array([2**63], "u8")), "too many"),
    ],
)
def test_bad_input_is_a_launch_error(call, message):
    with pytest.raises(cb.LaunchError, match=message):
        call()


def test_addresses_past_32_bits():
    x = np.empty(3 << 30, "u1")[:: 1 << 30]
    x[:] = 7, 0, 9
    with cb.device("cpu"):
        assert ops.take(x, np.array([-1, 0], "i1")).tolist() == [9, 7]
        assert ops.masked_select(x, x > 0).tolist() == [7, 9]


@pytest.mark.full
def test_more_than_2_to_the_31_elements():
    column = np.zeros((1 << 16, 1), bool)
    row = np.arange((1 << 15) + 1)
    column[-1] = True
    shape = len(column), len(row)
    with cb.device("cpu"):
        found = ops.nonzero(np.broadcast_to(column, shape))
        counts = ops.bincount(np.broadcast_to(np.uint8(1), (1 << 31) + 5))
    assert_same(found[0], np.full(len(row), len(column) - 1))
    assert_same(found[1], row)
    assert counts.tolist() == [0, (1 << 31) + 5]
