"""The reductions, against NumPy."""

import math
import warnings

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_array_equal

import cubelet as cb
from cubelet import ops
from cubelet.ops import _staffing
from draws import BF16, FLOATS, INTEGERS, assert_close, examples, is_float

NAMES = ["sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all"]
NAMES += ["logsumexp"]


def result_type(name, dtype):
    if name in ("any", "all", "argmin", "argmax"):
        return "?" if name in ("any", "all") else "i8"
    if is_float(dtype) or name in ("min", "max"):
        return dtype
    if name in ("sum", "prod"):
        return "u8" if dtype.kind == "u" else "i8"
    return np.result_type(dtype, "f4")


def values(draw, name, shape, dtype):
    """Data on which each element can change the result."""
    x, size = draw.values(shape, dtype), math.prod(shape)
    if name == "prod":
        near_one = draw.random.choice([-1, 1], shape) * np.exp(draw.values(shape) / size**0.5)
        return np.asarray(near_one.astype(dtype) if is_float(dtype) else x | x.dtype.type(1))
    if name in ("any", "all"):
        return np.asarray((draw.random.random(shape) < 1 / size**0.7) ^ (name == "all"), dtype)
    return np.asarray(np.round(x) if name.startswith("arg") and is_float(dtype) else x, dtype)


def compare(draw, name, x, **options):
    dtype = result_type(name, x.dtype)
    exact = x.astype("f8") if is_float(dtype) or is_float(x.dtype) else x
    function = scipy.special.logsumexp if name == "logsumexp" else getattr(np, name)
    with warnings.catch_warnings(action="ignore"):
        expected = np.asarray(function(exact, **options))
    out = draw.out(expected.shape, dtype)
    found = getattr(ops, name)(x, **options, out=out)
    assert out is None or found is out
    count = x.size // max(expected.size, 1)
    typical = np.abs(exact[np.isfinite(exact)].astype("f8")).mean() if x.size else 0
    scale = {"sum": typical * count**0.5, "mean": typical, "min": 0, "max": 0}.get(name)
    assert_close(found, expected, dtype, 8 + count**0.5 * (name == "prod"), scale)


@examples(4)
@pytest.mark.parametrize("name", NAMES)
def test_each_agrees_with_numpy(device, draw, name):
    shape, dtype = draw.shape((0, 4)), np.dtype(draw.one_of([*FLOATS, *FLOATS, *INTEGERS, "?"]))
    axes = tuple(k - len(shape) * draw.flag() for k in range(len(shape)) if draw.flag())
    axis = None if draw.flag(0.2) or not shape else draw.axis(shape) if "arg" in name else axes
    x = draw.laid_out(values(draw, name, shape, dtype))
    compare(draw, name, x, axis=axis, keepdims=draw.flag())


@pytest.mark.parametrize("name", ["sum", "argmax", "var", "logsumexp"])
def test_each_team_reduces_long_lines(device, draw, scope, parts, name):
    length = {"UNIT": 300, "PLANE": 9001, "CUBE": 40_003}[scope.name]
    compare(draw, name, values(draw, name, (3, length + 1), "f4")[:, :length], axis=1)


@pytest.mark.parametrize("name", ["mean", "argmax"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 77, 1100), 1), ((300, 300), 0), ((2, 140_001), 1), ((301, 999), 1)]
)
def test_many_columns_and_very_long_lines(device, draw, name, shape, axis):
    compare(draw, name, values(draw, name, shape, "f4"), axis=axis)


@pytest.mark.parametrize("name", ["sum", "argmax", "var"])
def test_units_share_each_of_many_columns(device, draw, parts, monkeypatch, name):
    monkeypatch.setattr(_staffing, "_MANY_COLUMNS", 100)
    compare(draw, name, values(draw, name, (2, 601, 141), "f4"), axis=1)


@pytest.mark.parametrize(
    ("name", "length"), [("sum", 24), ("argmax", 33), ("var", 100), ("logsumexp", 203)]
)
def test_short_lines_share_a_plane(device, draw, name, length):
    compare(draw, name, values(draw, name, (301, length), "f4"), axis=1)


@pytest.mark.parametrize(("name", "columns"), [("sum", 2), ("argmax", 7), ("var", 3)])
def test_a_cube_shares_a_few_long_columns(device, draw, parts, name, columns):
    compare(draw, name, values(draw, name, (2, 9001, columns), "f4"), axis=1)


@cb.func
def add_each(a, b):
    return tuple(x + y for x, y in zip(a, b, strict=True))


@pytest.mark.meant_for("vulkan", "webgpu")
def test_a_large_state_of_many_columns_fits_shared_memory(device, monkeypatch):
    monkeypatch.setattr(_staffing, "_MANY_COLUMNS", 10)
    xs = tuple(np.full((256, 16), k, "f4") for k in range(17))
    found = ops.reduce(add_each, xs, (0,) * 17, axis=0)
    assert_array_equal(found, [x.sum(0) for x in xs])


def test_each_team_reduces_axes_that_cannot_merge(device, draw, scope, parts):
    x = draw.values((21, 9, 2, 70), "i2")[:, :, :, 1:]
    compare(draw, "sum", x, axis=(0, 3))
    compare(draw, "argmin", x // 9000)


def test_each_team_reads_reversed_rows(device, scope, parts):
    assert ops.sum(np.arange(6, dtype="i4").reshape(3, 2)[::-1], axis=1).tolist() == [9, 5, 1]


def test_nan_is_the_extreme_and_ties_go_to_the_first(device, scope):
    x = np.float32([[2, np.nan, 9, np.nan], [-np.inf] * 4, [np.inf] * 4, [0, 5, 5, 0]])
    assert_array_equal(ops.max(x, axis=1), [np.nan, -np.inf, np.inf, 5])
    assert_array_equal(ops.min(x, axis=1), [np.nan, -np.inf, np.inf, 0])
    assert ops.argmax(x, axis=1).tolist() == [1, 0, 0, 1]
    assert ops.argmin(x, axis=1).tolist() == [1, 0, 0, 0]


def test_logsumexp_survives_extremes(device, scope):
    x = np.full((5, 300), -np.inf, "f4")
    x[1, 7], x[2, 200], x[3, 5:7], x[4] = np.inf, np.nan, 1e30, -1e4
    assert_close(
        ops.logsumexp(x, 1), [-np.inf, np.inf, np.nan, 1e30, -1e4 + np.log(300)], "f4", scale=0
    )


def test_narrow_floats_are_summed_in_f32(device):
    assert ops.mean(np.full(4096, 32, "f2")) == 32
    assert ops.sum(np.ones(1024, BF16)) == 1024


def test_a_variance_loses_nothing_to_its_mean(device):
    x = np.float32([20000, 20001, 20002, 20003])
    assert ops.var(x) == 1.25
    assert ops.var(np.full(700, 2.0**100, "f4")) == 0
    assert ops.var(x, correction=1.5) == 2
    assert np.isnan(ops.var(x, correction=4))


@pytest.mark.parametrize(
    ("shape", "axis"), [((3,), 0), ((70_001,), 0), ((999, 9), 0), ((9, 999), 1)]
)
def test_a_large_mean_costs_a_variance_no_digits(device, draw, shape, axis):
    # WebGPU's drivers may reassociate a rounding error away.
    x = draw.random.integers(0, 3, shape).astype("f4") + (10 if device.name == "webgpu" else 1e7)
    assert_close(ops.var(x, axis=axis), x.astype("f8").var(axis), "f4")


def test_a_long_sum_stays_accurate():
    x = np.full((1 << 23, 2), 0.1, "f4")
    assert_close(ops.sum(x, axis=0), [0.1 * (1 << 23)] * 2, "f4")
    assert_close(ops.sum(x), 0.1 * (1 << 24), "f4")


def test_no_elements_give_the_identity(device):
    x = np.zeros((3, 0), "f4")
    assert ops.sum(x, axis=1).tolist() == [0, 0, 0]
    assert ops.prod(x, axis=1).tolist() == [1, 1, 1]
    assert ops.max(x, axis=0).shape == (0,)
    assert ops.all(x) and not ops.any(x)
    assert ops.logsumexp(x) == -np.inf
    assert np.isnan(ops.mean(x)) and np.isnan(ops.var(x, correction=-1))


@pytest.mark.parametrize("name", ["min", "max", "argmin", "argmax"])
def test_no_elements_have_no_extreme(name):
    with pytest.raises(cb.LaunchError, match="of no elements"):
        getattr(ops, name)(np.zeros((3, 0), "f4"), axis=1)


def test_dtype_converts_before_summing(device):
    assert ops.sum(np.float32([1.9, 2.9]), dtype=cb.i32) == 3
    assert_array_equal(ops.sum(np.uint8([200, 100]), dtype="u1"), np.uint8(44), strict=True)


@cb.func
def gcd(a, b):
    while b != 0:
        a, b = b, a % b
    return a


def test_a_users_function_reduces(device, draw, scope):
    x = (draw.random.integers(1, 50, (9, 1100)) * np.arange(2, 11)[:, None]).astype("i4")
    assert_array_equal(ops.reduce(gcd, x, 0, axis=1), np.gcd.reduce(x, 1), strict=True)


def test_a_users_function_keeps_an_integers_type(device):
    assert ops.reduce(cb.saturating_add, np.full(100, 7, "u1"), 0) == 255


def test_tuples_reduce_together(device, draw):
    x, weights = draw.tensor((5, 70)), draw.tensor((70,), "i4")
    low, total = ops.reduce(
        lambda a, b: (min(a[0], b[0]), a[1] + b[1]), (x, weights), (np.inf, 0), axis=1
    )
    assert_array_equal(low, x.min(1), strict=True)
    assert_array_equal(total, np.full(5, weights.sum(dtype="i4")), strict=True)


def test_a_users_function_is_checked():
    with pytest.raises(cb.KernelFault, match="division"):
        ops.reduce(lambda a, b: a // b, np.zeros(4, "i4"), 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.sum(x, axis=2), "not an axis"),
        (lambda x: ops.sum(x, axis=(0, -2)), "twice"),
        (lambda x: ops.sum(x, axis=1.0), "must be an integer"),
        (lambda x: ops.argmax(x, axis=(0, 1)), "must be an integer"),
        (lambda x: ops.sum(x, dtype="text"), "not a type"),
        (lambda x: ops.sum([1, 2]), "must be a tensor"),
        (lambda x: ops.max(x, axis=0, out=np.zeros(2, "i4")), r"of shape \(3,\)"),
        (lambda x: ops.reduce("add", x, 0), "must be a @cb.func"),
        (lambda x: ops.reduce(gcd, x, 0.5), "cannot hold"),
        (lambda x: ops.reduce(gcd, (x, x), 0), "one length"),
        (lambda x: ops.reduce(lambda a, b: (a, b), x, 0), "one number"),
        (lambda x: ops.reduce(lambda a, b: a / b, x, 1), "returns f32 for i32"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(cb.LaunchError, match=message):
        call(np.ones((2, 3), "i4"))


@pytest.mark.full
def test_more_than_2_to_the_31_elements():
    assert ops.sum(np.broadcast_to(np.int64(1), (65536, 32769))) == 2147549184
    x = np.zeros(2**31 + 100, "u1")
    x[-3] = 1
    assert ops.argmax(x) == 2**31 + 97


@pytest.mark.parametrize("shape", [(700, 13), (2, 300, 9)])
def test_long_columns_agree_with_numpy(device, draw, shape):
    x = draw.random.integers(0, 99, shape).astype("f4")
    assert_array_equal(ops.sum(x, axis=-2), x.sum(-2))
    assert_array_equal(ops.argmax(x, axis=-2), x.argmax(-2))
