"""Softmax and the norms, against PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.nn import functional

import cubelet as cb
from cubelet import ops
from cubelet.ops._normalisation import call, plans
from cubelet.ops._normalisation.swept import Sweeping
from cubelet.ops._staffing import team_of
from cubelet.ops._teams import Scope
from draws import BF16, FLOATS, as_torch, assert_close, examples
from profiled import Profiled, Written

LINES = ["softmax", "log_softmax", "layer_norm", "rms_norm"]


@pytest.fixture(params=call.Strategy, ids=lambda strategy: strategy.name.lower())
def strategy(request, monkeypatch):
    monkeypatch.setattr(call, "choose", lambda *_: request.param)


def compare(draw, name, x, *arguments, **options):
    given = (as_torch(v) if isinstance(v, np.ndarray) else v for v in (x, *arguments))
    expected = getattr(functional, name)(*given, **options).numpy()
    found = getattr(ops, name)(x, *arguments, **options, out=draw.out(x.shape, x.dtype))
    assert_close(found, expected, x.dtype, 16, 0 if name == "softmax" else 1)


def compare_lines(draw, name, x, axes=1):
    if "softmax" in name:
        return compare(draw, name, x, -axes)
    shape, count = x.shape[-axes:], 2 if name == "layer_norm" else 1
    affine = [draw.tensor(shape, x.dtype) if draw.flag(0.7) else None for _ in range(count)]
    compare(draw, name, x, shape, *affine, eps=0.01)


def compare_in_place(device, draw, name, x):
    weight = [] if "softmax" in name else [x.shape[1:], draw.values(x.shape[1:], x.dtype)]
    given = (as_torch(v) if isinstance(v, np.ndarray) else v for v in (x, *(weight or [1])))
    expected = getattr(functional, name)(*given, **{"eps": 0.01} if weight else {}).numpy()
    moved = cb.asarray(x, device=device)
    arguments = [cb.asarray(v, device=device) if isinstance(v, np.ndarray) else v for v in weight]
    getattr(ops, name)(moved, *arguments, **{"eps": 0.01} if weight else {}, out=moved)
    assert_close(moved.numpy(), expected, x.dtype, 16, 0 if name == "softmax" else 1)


@examples(5)
@pytest.mark.parametrize("name", LINES)
def test_each_agrees_with_pytorch(device, draw, name):
    x = draw.tensor(draw.shape(), draw.one_of(FLOATS))
    compare_lines(draw, name, x, draw.integer(1, x.ndim))


@pytest.mark.parametrize(
    ("name", "length", "dtype"),
    [
        ("softmax", 1160, "f4"),
        ("softmax", 200, BF16),
        ("log_softmax", 77, "f4"),
        ("layer_norm", 2051, "f4"),
        ("rms_norm", 520, "f2"),
    ],
)
def test_each_strategy_agrees_with_pytorch(device, draw, strategy, name, length, dtype):
    compare_lines(draw, name, draw.values((5, length), dtype))


@pytest.mark.parametrize(
    ("name", "length", "dtype"),
    [
        ("softmax", 513, "f4"),
        ("softmax", 1031, BF16),
        ("log_softmax", 259, "f8"),
        ("layer_norm", 1402, "f4"),
        ("rms_norm", 647, "f2"),
    ],
)
def test_packed_rows_may_start_anywhere_in_a_vector(device, draw, name, length, dtype):
    compare_in_place(device, draw, name, draw.values((9, length), dtype))


@pytest.mark.parametrize(
    ("name", "length", "dtype"),
    [
        ("softmax", 2, "f4"),
        ("layer_norm", 7, "f4"),
        ("softmax", 13, BF16),
        ("softmax", 24, BF16),
        ("log_softmax", 33, "f8"),
        ("rms_norm", 101, "f4"),
    ],
)
def test_short_lines_share_a_plane_without_mixing(device, draw, name, length, dtype):
    x = draw.values((141, length), dtype)
    x[[5, 140], 1] = np.nan
    compare_lines(draw, name, x)


@pytest.mark.parametrize(
    ("name", "length", "dtype"),
    [
        ("softmax", 50_257, "f4"),
        ("log_softmax", 40_003, BF16),
        ("layer_norm", 37_002, "f4"),
        ("softmax", 30_001, "f4"),
    ],
)
def test_lines_as_long_as_a_vocabulary_are_normalised_in_place(device, draw, name, length, dtype):
    x, shape = draw.values((4, length), dtype), [length] if name == "layer_norm" else 1
    if name == "softmax":
        x[1, :20_000] = -np.inf
    expected = getattr(functional, name)(as_torch(x), shape).numpy()
    moved = cb.asarray(x, device=device)
    getattr(ops, name)(moved, shape, out=moved)
    assert_close(moved.numpy(), expected, x.dtype, 16, 0 if name == "softmax" else 1)


@pytest.mark.parametrize(
    ("name", "dtype", "run", "room"),
    [
        ("softmax", BF16, 8, 1),
        ("layer_norm", "f4", 4, 2),
        ("rms_norm", "f2", 1, 0),
        ("softmax", "f2", 1, 2),
        ("layer_norm", BF16, 2, 2),
    ],
)
def test_a_swept_line_may_end_in_each_kind_of_memory(
    device, draw, monkeypatch, name, dtype, run, room
):
    team = team_of(Scope.CUBE, device, run, 2, 32)
    monkeypatch.setattr(call, "choose", lambda *_: call.Strategy.SWEPT)
    monkeypatch.setattr(call, "sweeping", lambda *_: Sweeping(team, run > 1, room, 3))
    for halves in (1, 2, 3, 4, 6, 9, 12):
        x = draw.values((9, halves * team.step // 2 + 3), dtype)
        x[[1, 2, 3], [0, x.shape[1] // 2, -1]] = np.nan
        compare_in_place(device, draw, name, x)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "length", "dtype"),
    [("softmax", 20_001, BF16), ("layer_norm", 50_257, "f2"), ("softmax", 128_256, BF16)],
)
def test_more_long_lines_than_processors_are_normalised(
    device, draw, monkeypatch, name, length, dtype
):
    monkeypatch.setattr(plans, "processors", lambda _: 2)
    compare_lines(draw, name, draw.values((3, length), dtype))


@pytest.mark.parametrize(("lines", "bounds"), [(4, "1024"), (5, "512, 2")])
def test_narrow_lines_share_a_processor_once_they_outnumber_them(lines, bounds):
    with Profiled("cuda-sm90"), pytest.raises(Written, match=rf"launch_bounds__\({bounds}\)"):
        ops.softmax(np.zeros((lines, 20_000), BF16), 1)


def test_equal_elements_of_a_long_line_give_equal_results(device):
    x = np.sort(np.random.default_rng(0).standard_normal((24, 40_003), "f4"))
    x[:, ::7] = 1.25
    assert not np.ptp(ops.layer_norm(x, 40_003)[:, ::7], axis=1).any()


@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_each_team_streams_a_line(device, draw, scope, monkeypatch, name):
    monkeypatch.setattr(call, "choose", lambda *_: call.Strategy.STREAMED)
    compare_lines(draw, name, draw.values((9, 1100)))


def test_each_strategy_works_in_place(device, draw, strategy):
    x = draw.values((3, 700))
    expected = as_torch(x).softmax(1).numpy()
    assert_close(ops.softmax(x, out=x), expected, "f4", 16, 0)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("dtype", ["f4", BF16])
def test_each_strategy_treats_extremes_as_pytorch_does(device, draw, strategy, name, dtype):
    x = np.full((5, 40), -np.inf, dtype)
    x[0, 3:5], x[1, 0], x[2], x[3] = 1e30, np.inf, -1e30, 1
    x[3, 9] = np.nan
    expected = getattr(as_torch(x), name)(1).numpy()
    assert_close(getattr(ops, name)(x), expected, dtype)


def test_each_strategy_loses_nothing_to_the_mean(device, strategy):
    found = ops.layer_norm(np.float32([20000, 20001, 20002, 20003] * 8), 32, eps=0)
    assert_close(found, np.array([-1.5, -0.5, 0.5, 1.5] * 8) / 1.25**0.5, "f4")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("value", [1234.567, 100000.1])
def test_a_constant_row_is_normalised_to_zeros(device, order, value):
    assert not ops.layer_norm(np.full((9, 768), value, "f4", order), 768).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_default_eps_of_rms_norm_is_pytorchs(dtype):
    x = torch.full((2, 4), 1e-4, dtype=dtype)
    torch.testing.assert_close(ops.rms_norm(x, 4), functional.rms_norm(x, (4,)))


@examples(4)
def test_group_norm_agrees_with_pytorch(device, draw):
    groups, dtype = draw.integer(1, 4), draw.one_of(FLOATS)
    shape = (draw.integer(2, 3), groups * draw.integer(2, 5), *draw.shape((0, 3), 200))
    affine = [draw.tensor(shape[1:2], dtype) if draw.flag(0.7) else None for _ in range(2)]
    compare(draw, "group_norm", draw.tensor(shape, dtype), groups, *affine, eps=0.01)


@examples(3)
@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_agrees_with_pytorch(device, draw, training):
    shape = (draw.integer(2, 40), draw.integer(1, 20), *draw.shape((0, 2), 40))
    x, (mean, variance, weight, bias) = (
        draw.tensor(shape, draw.one_of(FLOATS)),
        draw.values((4, shape[1])),
    )
    given = [x, mean, np.exp(variance), weight, bias]
    theirs, options = (
        list(map(as_torch, given)),
        {"training": training, "momentum": 0.3, "eps": 0.01},
    )
    expected = functional.batch_norm(*theirs, **options).numpy()
    given[1:] = [v.astype("f8" if x.dtype == "f8" else "f4") for v in given[1:]]
    found = ops.batch_norm(*given, **options, out=draw.out(shape, x.dtype))
    assert_close(found, expected, x.dtype, 16, 1)
    for ours, updated in zip(given[1:3], theirs[1:3], strict=True):
        assert_close(ours, updated.numpy(), ours.dtype, scale=1)


def test_empty_tensors_give_empty_results(device):
    x, running = np.zeros((0, 4, 3), "f4"), np.ones((2, 4), "f4")
    assert ops.softmax(x, 0).shape == ops.layer_norm(x, 3).shape == x.shape
    assert ops.group_norm(x, 2).shape == ops.batch_norm(x, *running, training=True).shape == x.shape
    assert_array_equal(running, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.softmax(x, 2), "not an axis"),
        (lambda x: ops.softmax(x.astype("i4")), "must hold floats"),
        (lambda x: ops.layer_norm(x, 2), "not the end of"),
        (lambda x: ops.layer_norm(x, 3, x), r"'weight' must have the shape \(3,\)"),
        (lambda x: ops.rms_norm(x, 3, eps="small"), "'eps' must be a number"),
        (lambda x: ops.group_norm(x, 2), "3 channels cannot be split"),
        (lambda x: ops.group_norm(x[0], 1), "a channel axis"),
        (lambda x: ops.batch_norm(x, None, None), "only training"),
        (lambda x: ops.batch_norm(x[:1], None, None, training=True), "more than one value"),
        (lambda x: ops.batch_norm(x, x[0], x[0], training=True), "overlap each other"),
        (
            lambda x: ops.batch_norm(x, x[0], np.broadcast_to(x[0, 0], 3), training=True),
            "'running_var' cannot be written",
        ),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(cb.LaunchError, match=message):
        call(np.ones((2, 3), "f4"))


def test_softmax_converts_first(device):
    x = np.float16([[0, 1, 2], [5, 5, -9]])
    for given, name in ((x, "softmax"), (x.astype("i2"), "log_softmax")):
        expected = getattr(torch, name)(torch.from_numpy(given), 1, torch.float32).numpy()
        found = getattr(ops, name)(given, 1, cb.f32)
        np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)
    with pytest.raises(cb.LaunchError, match="must be a float type"):
        ops.softmax(x, dtype=cb.i32)
