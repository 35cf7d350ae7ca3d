"""The operations that move elements, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import cubelet as cb
from cubelet import ops
from cubelet.ops import _transposing
from cubelet.ops._operands import operand
from draws import BF16, examples

TYPES = ["?", "u1", "i2", "f2", BF16, "f4", "u4", "f8", ml_dtypes.float8_e4m3fn]
MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def compare(draw, expected, function, *arguments, **options):
    found = function(*arguments, **options, out=draw.out(expected.shape, expected.dtype))
    assert_array_equal(found, expected, strict=True)


def anything(draw, ranks=(1, 4)):
    return draw.tensor(draw.shape(ranks, 1500), draw.one_of(TYPES))


@examples(5)
def test_axes_are_permuted(device, draw):
    x = anything(draw, (0, 5))
    axes = tuple(draw.random.permutation(x.ndim))
    compare(draw, x.transpose(axes), ops.permute_dims, x, axes)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((131, 150), "f4"),
        ((3, 33, 9), "u1"),
        ((64, 128), BF16),
        ((2, 2, 70, 65), "f8"),
        ((17, 40), "?"),
        ((1501, 3), "f4"),
        ((2, 15, 301), "u1"),
        ((575, 70), "f4"),
        ((2, 513, 33), BF16),
    ],
)
def test_matrices_are_transposed_in_tiles(device, draw, shape, dtype):
    x = draw.values(shape, dtype)
    assert_array_equal(ops.matrix_transpose(x), x.mT, strict=True)
    assert_array_equal(ops.astype(x.mT, cb.f32), x.mT.astype("f4"), strict=True)


@pytest.mark.parametrize(
    ("length", "dtype", "lead"),
    [
        (575, "f4", 8),
        (520, BF16, 16),
        (513, "f8", 8),
        (520, "f4", 0),
        (575, "u1", 0),
        (99, "f4", 0),
    ],
)
def test_long_rows_that_split_sectors_begin_early(length, dtype, lead):
    assert _transposing._lead(operand(np.empty((40, length), dtype), "x")) == lead


def test_a_transpose_may_replace_its_source(device, draw):
    x = draw.values((40, 40))
    expected = x.T.copy()
    assert_array_equal(ops.transpose(x, 1, 0, out=x), expected)


@examples(2)
def test_a_copy_is_contiguous(device, draw):
    found = ops.contiguous(x := anything(draw))
    assert found.flags.c_contiguous and not np.shares_memory(found, x)
    assert_array_equal(found, x, strict=True)


def test_pairs_are_moved_whole(device):
    x = np.arange(240, dtype="u1").reshape(20, 12)
    assert_array_equal(ops.matrix_transpose(x.view(cb.e2m1x2.dtype)).view("u1"), x.T)


@examples(3)
def test_axes_are_flipped(device, draw):
    x = anything(draw)
    axis = draw.one_of([None, draw.axis(x.shape), tuple(range(0, x.ndim, 2))])
    compare(draw, np.flip(x, axis), ops.flip, x, axis=axis)


@examples(4)
def test_axes_are_rolled(device, draw):
    x = anything(draw)
    axis = None if draw.flag(0.3) else (draw.axis(x.shape), draw.axis(x.shape))
    shift = draw.integer(-99, 99) if axis is None or draw.flag() else (5, -2)
    compare(draw, np.roll(x, shift, axis), ops.roll, x, shift, axis=axis)


@examples(4)
def test_tensors_are_concatenated(device, draw):
    shape, types = list(draw.shape(most=300)), draw.one_of([["f2", "f4"], ["u1", "i1"], ["?"]])
    axis, pieces = draw.axis(shape), []
    for size in (draw.integer(1, 20), 0, draw.integer(1, 5)):
        shape[axis] = size
        pieces.append(draw.tensor(shape, draw.one_of(types)))
    axis = None if draw.flag(0.3) else axis
    compare(draw, np.concatenate(pieces, axis), ops.concat, pieces, axis=axis)


@examples(2)
def test_tensors_are_stacked(device, draw):
    shape = draw.shape((0, 3))
    pieces, axis = [draw.tensor(shape) for _ in range(3)], draw.axis((3, *shape))
    compare(draw, np.stack(pieces, axis), ops.stack, pieces, axis=axis)


@examples(3)
def test_tensors_are_tiled(device, draw):
    x, counts = anything(draw, (0, 3)), tuple(draw.integer(1, 3) for _ in range(draw.integer(1, 3)))
    compare(draw, np.tile(x, counts), ops.tile, x, counts)


@examples(3)
@pytest.mark.parametrize("own", [False, True])
def test_elements_are_repeated(device, draw, own):
    x = anything(draw)
    axis = None if draw.flag(0.3) else draw.axis(x.shape)
    counts = (
        draw.random.integers(0, 4, x.size if axis is None else x.shape[axis], "i2") if own else 3
    )
    compare(draw, np.repeat(x, counts, axis), ops.repeat, x, counts, axis=axis)


@examples(2)
@pytest.mark.parametrize("mode", MODES)
def test_borders_are_added(device, draw, mode):
    x = anything(draw, (1, 3))
    most = [size - 1 if mode == "reflect" else size for size in x.shape]
    borders = [(draw.integer(0, n), draw.integer(0, n)) for n in most]
    value = 1 if mode == "constant" else None
    expected = np.pad(x, borders, MODES[mode], **{"constant_values": 1} if value else {})
    compare(draw, expected, ops.pad, x, [n for pair in borders[::-1] for n in pair], mode, value)


def test_a_negative_border_crops(device):
    x = torch.arange(24.0).reshape(2, 3, 4)
    assert torch.equal(ops.pad(x, (-1, 2, 1, -2)), torch.nn.functional.pad(x, (-1, 2, 1, -2)))
    assert ops.pad(x[0, 0], (1, 0), value=-0.0)[0].signbit()


@pytest.mark.parametrize(
    "key",
    [1, np.s_[::-1], np.s_[..., -2], np.s_[1:, None, 5:0:-2, ::3], np.s_[3:1], (), (2, -1, 0)],
    ids=str,
)
@pytest.mark.parametrize(
    "kind",
    [np.array, torch.tensor, lambda x: cb.asarray(x, copy=True)],
    ids=["numpy", "torch", "own"],
)
def test_slices_are_assigned(device, draw, key, kind):
    expected = draw.values((3, 7, 20))
    x, value = kind(expected), draw.values(expected[key].shape[-1:])
    expected[key] = value
    assert ops.assign(x, key, value) is x
    assert_array_equal(np.asarray(x), expected)


def test_an_assignment_may_overlap_its_value(device):
    x = np.arange(100, dtype="i4")
    ops.assign(x, slice(1, None), x[:-1])
    ops.assign(x, 0, -7)
    assert x.tolist() == [-7, *range(99)]


def test_empty_tensors_are_moved(device):
    x = np.zeros((0, 3), "f4")
    assert ops.matrix_transpose(x).shape == (3, 0)
    assert ops.flip(x).shape == ops.roll(x, 1, axis=(0, 1)).shape == ops.roll(x, 1).shape == (0, 3)
    assert ops.tile(x, (2, 0)).shape == (0, 0)
    assert ops.repeat(x, np.zeros(0, "i4"), axis=0).shape == (0, 3)
    assert ops.pad(x, (0, 0, 1, 0), value=2).tolist() == [[2, 2, 2]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.permute_dims(x, (0,)), "every axis"),
        (lambda x: ops.permute_dims(x, (0, 0)), "twice"),
        (lambda x: ops.matrix_transpose(x[0]), "not an axis"),
        (lambda x: ops.concat([]), "tuple or list of tensors"),
        (lambda x: ops.concat([x, x.T]), "cannot be joined"),
        (lambda x: ops.concat([x.astype("i8"), x.astype("u8")]), "do not mix"),
        (lambda x: ops.stack([x, x[0]]), "cannot be stacked"),
        (lambda x: ops.tile(x, (-1,)), "at least 0"),
        (lambda x: ops.roll(x, (1, 2)), "do not match"),
        (lambda x: ops.repeat(x, np.array([1, -1]), axis=0), "must not be negative"),
        (lambda x: ops.repeat(x, np.array([1, 1]), axis=1), "does not broadcast"),
        (lambda x: ops.pad(x, (1,)), "not a pair"),
        (lambda x: ops.pad(x, (3, 0), "reflect"), "too short"),
        (lambda x: ops.pad(x, (-2, -2)), "too short"),
        (lambda x: ops.pad(x, (1, 1), "edge"), "'mode' must be one of"),
        (lambda x: ops.pad(x, (1, 1), value=300), "cannot hold"),
        (lambda x: ops.assign(x, 2, 0), "outside an axis"),
        (lambda x: ops.assign(x, (0, 0, 0), 0), "does not index"),
        (lambda x: ops.assign(x, np.s_[::0], 0), "not a valid slice"),
        (lambda x: ops.assign(x, [0, 1], 0), "must be an integer"),
        (lambda x: ops.assign(x, 0, x), "does not broadcast"),
        (lambda x: ops.assign(x, 0, np.ones(3)), "cannot be stored"),
        (lambda x: ops.assign(np.broadcast_to(x, (2, 2, 3)), 0, 1), "'x' cannot be written"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    x = np.ones((2, 3), "u1")
    with pytest.raises(cb.LaunchError, match=message):
        call(x)
    assert_array_equal(x, 1)


@pytest.mark.full
def test_more_than_2_to_the_31_elements():
    x = np.zeros((65536, 32769), "u1")
    x[-1, -2:] = 7, 9
    assert ops.matrix_transpose(x)[-3:, -1].tolist() == [0, 7, 9]
    assert ops.flip(x)[0, :3].tolist() == [9, 7, 0]
