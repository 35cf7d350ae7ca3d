"""The scans, against NumPy and PyTorch."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cubelet as cb
from cubelet import ops
from cubelet.ops import _staffing
from cubelet.ops._scan import board, chained
from draws import FLOATS, INTEGERS, as_torch, assert_close, examples, is_float

LENGTHS = {"UNIT": 701, "PLANE": 36_003, "CUBE": 270_003}


@examples(6)
@pytest.mark.parametrize("name", ["cumulative_sum", "cumulative_prod"])
def test_sums_and_products_agree_with_numpy(device, draw, name):
    shape, dtype = draw.shape(), np.dtype(draw.one_of([*FLOATS, *FLOATS, *INTEGERS, "?"]))
    x, options = (
        draw.values(shape, dtype),
        {"axis": draw.axis(shape), "include_initial": draw.flag()},
    )
    if name == "cumulative_prod":
        x = np.exp(x.astype("f8") / 9).astype(dtype) if is_float(dtype) else x | dtype.type(1)
    expected = getattr(np, name)(x.astype("f8") if is_float(dtype) else x, **options)
    result = dtype if is_float(dtype) else expected.dtype
    found = getattr(ops, name)(draw.laid_out(x), **options, out=draw.out(expected.shape, result))
    assert_close(found, expected, result)


@examples(5)
@pytest.mark.parametrize("name", ["cummin", "cummax"])
def test_running_extremes_agree_with_pytorch(device, draw, name):
    shape, dtype = draw.shape(), draw.one_of([*FLOATS, "i1", "i4", "i8", "?"])
    x, axis = draw.values(shape, dtype), draw.axis(shape)
    if is_float(dtype):
        x = np.round(x).astype(dtype)
        x.flat[draw.random.integers(0, x.size, 9)] = [np.nan, np.inf, -np.inf] * 3
    expected = getattr(as_torch(x), name)(axis)
    found = getattr(ops, name)(draw.laid_out(x), axis)
    assert_close(found.values, expected.values.numpy(), dtype, 0)
    assert_array_equal(found.indices, expected.indices.numpy(), strict=True)


@cb.func
def then(first, second):
    """Composes the maps h -> a * h + b, which do not commute."""
    return first[0] * second[0], first[1] * second[0] + second[1]


@pytest.mark.parametrize("reverse", [False, True])
def test_each_team_keeps_the_order_of_operands(device, draw, scope, parts, reverse):
    shape = (2, LENGTHS[scope.name])
    a, b = draw.values(shape, "u4") | 1, draw.values(shape, "u4")
    _, found = ops.scan(then, (a, b), (1, 0), axis=1, reverse=reverse)
    a, b, found = (x[:, ::-1] if reverse else x for x in (a, b, found))
    assert_array_equal(found[:, 0], b[:, 0])
    assert_array_equal(found[:, 1:], a[:, 1:] * found[:, :-1] + b[:, 1:])


@pytest.mark.parametrize(
    ("length", "reverse"), [(2, False), (3, True), (7, False), (16, True), (29, False), (45, True)]
)
def test_short_lines_are_scanned_apart_and_in_order(device, draw, length, reverse):
    a, b = draw.values((1001, length), "u4") | 1, draw.values((1001, length), "u4")
    _, found = ops.scan(then, (a, b), (1, 0), axis=1, reverse=reverse)
    a, b, found = (x[:, ::-1] if reverse else x for x in (a, b, found))
    assert_array_equal(found[:, 0], b[:, 0])
    assert_array_equal(found[:, 1:], a[:, 1:] * found[:, :-1] + b[:, 1:])


def test_short_lines_keep_positions_and_signs_in_place(device, draw):
    x = draw.random.choice([-0.0, -0.0, 1, -np.inf, np.nan], (333, 3)).astype("f4")
    assert_array_equal(ops.cummax(x, 1).indices, as_torch(x).cummax(1).indices.numpy())
    expected = x.cumsum(1)
    assert_array_equal(ops.cumulative_sum(x, axis=1, out=x), expected)
    assert np.signbit(x[expected == 0]).all()


def test_each_team_sums_in_place(device, draw, scope, parts):
    x = draw.values((LENGTHS[scope.name],), "i4")
    expected = x.cumsum(dtype="i4")
    assert ops.cumulative_sum(x, dtype=cb.i32, out=x) is x
    assert_array_equal(x, expected)


on_gpus = pytest.mark.meant_for("vulkan", "vulkan-emulated", "webgpu", "cubins")


@pytest.fixture
def chains(device):
    if device.plane_dim == 1:
        pytest.skip("chaining needs planes")


@pytest.fixture
def boards(monkeypatch):
    """Chains short lines, in tiles so small that the tree has levels. Holds the boards made."""
    made, fill = [], chained.fill
    monkeypatch.setattr(_staffing, "least_steps", lambda *_: 1)
    monkeypatch.setattr(chained, "_LEAST_BYTES", 0)
    monkeypatch.setattr(chained, "_HELD_WORDS", 8)
    monkeypatch.setattr(chained, "fill", lambda x, value: made.append(x) or fill(x, value))
    yield made
    assert made


@on_gpus
@pytest.mark.parametrize("reverse", [False, True])
def test_chained_tiles_keep_the_order_of_operands(chains, draw, boards, reverse):
    a, b = draw.values((2, 100_004), "u4") | 1, draw.values((2, 100_004), "u4")
    _, found = ops.scan(then, (a, b), (1, 0), axis=1, reverse=reverse)
    a, b, found = (x[:, ::-1] if reverse else x for x in (a, b, found))
    assert_array_equal(found[:, 0], b[:, 0])
    assert_array_equal(found[:, 1:], a[:, 1:] * found[:, :-1] + b[:, 1:])


@on_gpus
@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "i8", "f8"])
def test_chained_tiles_pass_on_every_width_of_state(chains, draw, boards, dtype):
    x = draw.values((150_001,), "i4" if dtype == "f8" else dtype).astype(dtype)
    expected = x.cumsum(dtype=dtype)
    assert_array_equal(ops.cumulative_sum(x, dtype=x.dtype, out=x), expected)


@on_gpus
def test_chained_tiles_find_running_extremes(chains, draw, boards):
    x = np.round(draw.random.normal(size=90_001).cumsum()).astype("f4")
    x[80_000] = np.nan
    found, expected = ops.cummax(x), as_torch(x).cummax(0)
    assert_array_equal(found.values, expected.values.numpy())
    assert_array_equal(found.indices, expected.indices.numpy())


@cb.func
def add_both(a, b):
    return a[0] + b[0], a[1] + b[1]


@on_gpus
def test_tiles_that_give_up_are_redone_to_the_same_bits(chains, draw, boards):
    x, spoiler = draw.random.random((2, 80_000), "f4"), np.zeros((2, 80_000), "u4")
    first, _ = ops.scan(add_both, (x, spoiler), (0, 0), axis=1)
    assert_close(first, x.cumsum(axis=1, dtype="f8"), "f4", scale=0)
    # One tile's total now looks as if it had never been posted.
    spoiler[1, 9_000] = board.BLANK
    ops.scan(add_both, (x, spoiler), (0, 0), axis=1, out=(x, spoiler))
    assert boards[1].numpy()[1, 0], "no tile raised the alarm"
    assert_array_equal(x, first)
    assert (spoiler[1, 9_000:] == board.BLANK).all() and np.count_nonzero(spoiler) == 71_000


@pytest.mark.parametrize("gives_up", [False, True])
def test_a_deep_tree_of_tiles(draw, boards, gives_up):
    x = draw.values((100_003,), "u4")
    x[20_000:23_000] = 0
    x[21_500] = board.BLANK if gives_up else 1
    with cb.device("check", plane_dim=4):
        assert_array_equal(ops.cumulative_sum(x, dtype=cb.u32), x.cumsum(dtype="u4"))
    assert boards[0].numpy()[0, 0] == gives_up


def test_narrow_floats_are_carried_in_f32(device):
    assert ops.cumulative_sum(np.ones(40_000, "f2"))[-1] == 40_000


def test_a_long_sum_stays_accurate():
    found = ops.cumulative_sum(np.ones(20_000_000, "f4"))
    assert_close(found[::9973], np.arange(1, 20_000_001, 9973), "f4", 1, 0)


@pytest.mark.meant_for("cpu", "vulkan", "cubins")
def test_the_error_of_a_sum_does_not_grow_with_its_steps(device, scope, parts):
    x = np.full(8 * LENGTHS[scope.name], 0.1, "f4")
    assert_close(ops.cumulative_sum(x), x.cumsum(dtype="f8"), "f4", scale=0)


def test_infinities_and_negative_zeros_outlast_many_steps(device, scope):
    x = np.full((3, 9000), -0.0, "f4")
    x[1, 5], x[2, 5], x[2, 6000] = np.inf, -np.inf, np.inf
    found = ops.cumulative_sum(x, axis=1)
    assert np.signbit(found[0]).all() and (found[1, 5:] == np.inf).all()
    assert (found[2, 5:6000] == -np.inf).all() and np.isnan(found[2, 6000:]).all()


def test_the_sign_of_zero_is_kept(device):
    found = ops.cumulative_sum(np.float32([-0.0, -0.0, 0]), include_initial=True)
    assert np.signbit(found).tolist() == [False, True, True, False]


def test_an_empty_axis_has_only_its_initial_value(device):
    x = np.zeros((2, 0), "f4")
    assert ops.cumulative_prod(x, axis=1, include_initial=True).tolist() == [[1], [1]]
    assert ops.cummax(x, 1).indices.shape == ops.cumulative_sum(x, axis=0).shape == (2, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.cumulative_sum(x), "needs an 'axis'"),
        (lambda x: ops.cumulative_sum(x, axis=-3), "not an axis"),
        (lambda x: ops.cummax(x, 0, out=x), "a tuple of 2"),
        (lambda x: ops.cummax(x, 0, out=(x, x)), "overlap each other"),
        (lambda x: ops.scan(then, (x, x[:, :2]), (1, 0), axis=0), "do not broadcast"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(cb.LaunchError, match=message):
        call(np.ones((2, 3), "i8"))


@pytest.mark.full
def test_more_than_2_to_the_31_elements():
    x = np.ones(2**31 + 100, "u1")
    ops.cumulative_sum(x, dtype=cb.u8, out=x)
    assert x[2**31 - 2 : 2**31 + 2].tolist() == [255, 0, 1, 2] and x[-1] == 100
