"""`interpolate` and `grid_sample`, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import as_strided

import cubelet as cb
from cubelet import ops
from draws import FLOATS, as_torch, assert_close

RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}
PADDINGS = ["zeros", "border", "reflection"]


def images(draw, rank, dtype):
    lengths = [draw.integer(1, [40, 13, 5][rank - 1]) for _ in range(rank)]
    x = draw.values((draw.integer(1, 2), *lengths, draw.one_of([1, 3, 8, 11])), dtype)
    x = np.moveaxis(x, -1, 1)
    return x if draw.flag() else draw.laid_out(x)


def assert_sampled(found, expected, x):
    """A coordinate's rounding error, which grows with the axis, is multiplied by a slope."""
    scale = float(np.abs(x.astype("f8")).max()) * max(x.shape[2:])
    assert_close(found, expected, x.dtype, scale=scale)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "area", *RANKS])
def test_interpolation_matches_pytorch(device, draw, mode):
    rank, dtype = RANKS.get(mode) or draw.integer(1, 3), draw.one_of(FLOATS)
    x, options = images(draw, rank, dtype), {"mode": mode}
    if draw.flag():
        options["size"] = [draw.integer(1, 2 * n + 3) for n in x.shape[2:]]
    else:
        factors = [[0.5, 0.7, 1, 1.5, 2, 2.3][2 * (n < 4) :] for n in x.shape[2:]]
        options["scale_factor"] = [float(draw.one_of(each)) for each in factors]
        options["recompute_scale_factor"] = draw.flag(0.25)
    if mode in RANKS:
        options["align_corners"] = draw.flag()
    # PyTorch finds the nearest element of an f32 image with f32 coordinates.
    exact = mode.startswith("nearest")
    theirs = as_torch(x).float() if exact else as_torch(x)
    expected = F.interpolate(theirs, **options).numpy()
    found = ops.interpolate(x, **options, out=draw.out(expected.shape, dtype))
    if exact:
        np.testing.assert_array_equal(found.astype("f4"), expected)
    else:
        assert_sampled(found, expected, x)


def test_integer_images_are_rounded_and_clamped(device):
    x = np.uint8([[[[0, 255, 255, 0, 7]]]])
    expected = F.interpolate(as_torch(x).double(), (1, 11), mode="bicubic").round().clamp(0, 255)
    assert ops.interpolate(x, (1, 11), mode="bicubic").tolist() == expected.tolist()
    big = np.array([[[(1 << 62) + 1, -3]]])
    assert ops.interpolate(big, scale_factor=2).tolist() == big.repeat(2, -1).tolist()


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.full
def test_a_factor_that_keeps_the_length_acts_as_in_pytorch(draw, mode):
    x, options = draw.values((1, 1, 5, 5)), {"scale_factor": 1.15, "mode": mode}
    assert_sampled(ops.interpolate(x, **options), F.interpolate(as_torch(x), **options), x)


@pytest.mark.full
def test_a_long_axis_keeps_the_fractions_of_its_coordinates():
    x = np.random.default_rng(0).normal(size=(1, 1, 300_001)).astype("f4")
    points = (np.arange(70_003) + 0.5) * (x.size / 70_003) - 0.5
    expected = np.interp(points, np.arange(x.size), x.ravel())[None, None]
    assert_close(ops.interpolate(x, 70_003, mode="linear"), expected, "f4")


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sampling_matches_pytorch(device, draw, mode, padding):
    align_corners = draw.flag()
    rank, dtype = 2 if mode == "bicubic" else draw.integer(2, 3), draw.one_of(FLOATS)
    x = images(draw, rank, dtype)
    points = draw.values((len(x), *draw.shape((rank, rank), 100), rank), "f8") * 1.5
    grid = draw.laid_out(points.astype(dtype))
    expected = F.grid_sample(as_torch(x), as_torch(grid), mode, padding, align_corners).numpy()
    out = draw.out(expected.shape, dtype)
    assert_sampled(ops.grid_sample(x, grid, mode, padding, align_corners, out=out), expected, x)


@pytest.mark.full
def test_cubic_sampling_of_a_volume_is_separable(device, draw):
    across, down = draw.values((1, 1, 4, 5)), draw.values((1, 1, 6, 1))
    grid = draw.values((1, 1, 3, 7, 3))
    planar, deep = grid[:, 0, ..., :2], grid[:, 0, ..., ::2] * np.float32([0, 1])
    a, b = (
        F.grid_sample(as_torch(x), as_torch(points), "bicubic", align_corners=False)
        for x, points in ((across, planar), (down, deep))
    )
    x = across[:, :, None] * down[..., None]
    assert_sampled(ops.grid_sample(x, grid, "bicubic"), (a * b)[:, :, None], x)


@pytest.mark.parametrize(
    ("mode", "padding"), [("bilinear", "zeros"), ("nearest", "border"), ("bicubic", "reflection")]
)
def test_wild_coordinates_stay_inside_the_image(device, mode, padding):
    grid = np.zeros((1, 1, 6, 2), "f4")
    grid[..., 0] = np.nan, np.inf, -np.inf, 3e38, -1e20, 4001
    found = ops.grid_sample(np.float32([[[[1, 2, 3]]]]), grid, mode, padding, True)
    expected = {"zeros": [0] * 5, "border": [3, 1, 3, 1, 3], "reflection": [1, 1, 2, 2, 3]}
    assert found.ravel().tolist() == [1, *expected[padding]]


def test_zero_padding_does_not_read_the_edge(device):
    grid = np.float32([[[[5, 0], [0, -5]]]])
    assert ops.grid_sample(np.full((1, 1, 2, 2), np.inf, "f4"), grid).ravel().tolist() == [0, 0]


def test_results_have_the_inputs_kind_and_order():
    x = torch.randn(2, 8, 3, 3).contiguous(memory_format=torch.channels_last)
    found = ops.interpolate(x, scale_factor=2)
    assert found.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(found, F.interpolate(x, scale_factor=2))
    found = ops.grid_sample(cb.asarray(x.numpy()), cb.zeros((2, 1, 1, 2)))
    assert isinstance(found, cb.Array) and (found.numpy() == x[..., 1:2, 1:2].numpy()).all()


def test_empty_results_and_far_addresses():
    assert ops.interpolate(X[:0], 3).shape == (0, 2, 3, 3)
    assert ops.grid_sample(X, GRID[:, :0]).shape == (1, 2, 0, 3)
    far = as_strided(np.empty((1 << 31) + 8, "u1"), (1, 1, 2), (0, 0, 1 << 31))
    far[...] = 10, 20
    assert ops.interpolate(far, 3, mode="linear").tolist() == [[[10, 15, 20]]]


X, GRID = np.ones((1, 2, 4, 4), "f4"), np.zeros((1, 3, 3, 2), "f4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.interpolate(X), "exactly one"),
        (lambda: ops.interpolate(X, 2, 2.0), "exactly one"),
        (lambda: ops.interpolate(X, (2, 2, 2)), "one integer or 2"),
        (lambda: ops.interpolate(X, scale_factor=np.nan), "positive number"),
        (lambda: ops.interpolate(X, 2, mode="cubic"), "'mode' must be one of"),
        (lambda: ops.interpolate(X, 2, mode="linear"), "input of 3 axes"),
        (lambda: ops.interpolate(X, 2, align_corners=True), "no meaning"),
        (lambda: ops.interpolate(X.astype("i4"), 2, mode="bilinear"), "must hold floats"),
        (lambda: ops.interpolate(X[..., :0], 2), "not empty"),
        (lambda: ops.grid_sample(X, GRID[..., :1]), "'input' and 'grid' must be"),
        (lambda: ops.grid_sample(X, GRID[:0]), "'input' and 'grid' must be"),
        (lambda: ops.grid_sample(X, GRID.astype("i4")), "must hold floats"),
        (lambda: ops.grid_sample(X, GRID, padding_mode="wrap"), "'padding_mode' must be"),
        (lambda: ops.grid_sample(X[..., :0], GRID), "not empty"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(cb.LaunchError, match=message):
        call()
