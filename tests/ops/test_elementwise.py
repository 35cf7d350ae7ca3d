"""`map`, `astype`, `where` and the activations, against NumPy and PyTorch."""

import operator

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import cubelet as cb
from cubelet import ops
from draws import BF16, FLOATS, INTEGERS, as_torch, assert_close, examples


def part_of(draw, shape):
    """A shape that broadcasts to this one."""
    return tuple(
        1 if draw.flag(0.3) else size for size in shape[draw.integer(0, len(shape)) // 2 :]
    )


@examples(8)
def test_operands_broadcast(device, draw):
    shape = draw.shape((0, 5))
    a, b, c = (draw.tensor(part_of(draw, shape), dtype) for dtype in ("i4", "i2", "u1"))
    with np.errstate(over="ignore"):
        expected = np.asarray(a * b - c + 3)
    out = draw.out(expected.shape, "i4")
    found = ops.map(lambda a, b, c, d: a * b - c + d, a, b, c, np.int32(3), out=out)
    assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("function", "given", "returned"),
    [
        (lambda v: v + v, "u1", "i4"),
        (lambda v: v * 2, "f2", "f4"),
        (lambda v: v, "f2", "f2"),
        (lambda v: v > 2, "f4", "?"),
        (lambda v: v / 2, "i4", "f4"),
        (lambda v: 0.5, "f8", "f8"),
        (lambda v: int(v), "f4", "i8"),
    ],
)
def test_the_result_has_the_type_that_the_function_returns(function, given, returned):
    found = ops.map(function, np.array([200], given))
    assert_array_equal(found, np.array([function(200)], returned), strict=True)


def test_the_type_follows_what_the_function_reads():
    scale, x = 2, np.int32([3])

    def scaled(v):
        return v * scale

    assert_array_equal(ops.map(scaled, x), np.int32([6]), strict=True)
    scale = 0.5
    assert_array_equal(ops.map(scaled, x), np.float32([1.5]), strict=True)


def test_a_function_may_give_several_results(device):
    whole, rest = ops.map(divmod, np.int32([7, -7]), 3, dtype=(cb.i16, cb.f32))
    assert_array_equal(whole, np.int16([2, -3]), strict=True)
    assert_array_equal(rest, np.float32([1, 2]), strict=True)


def test_an_output_may_overlap_an_input(device):
    x = np.int32([1, 2, 3, 4])
    ops.map(operator.add, x[1:], x[:-1], out=x[1:])
    assert x.tolist() == [1, 3, 5, 7]
    ops.map(operator.sub, x, x[1:2], out=x)
    assert x.tolist() == [-2, 0, 2, 4]


def test_a_users_function_is_checked(device):
    with pytest.raises(cb.KernelFault, match="division"):
        ops.map(lambda a: 1 // a, np.int32([1, 0]))


@examples(4)
def test_casts_agree_with_numpy(device, draw):
    source, target = (np.dtype(draw.one_of([*FLOATS, *INTEGERS, "?"])) for _ in range(2))
    x = draw.laid_out(np.asarray(draw.random.random(draw.shape((0, 3))) * 100, "f4").astype(source))
    assert_array_equal(
        ops.astype(x, target, out=draw.out(x.shape, target)), x.astype(target), strict=True
    )


def test_a_cast_copies_unless_told_not_to():
    x = np.float32([np.nan, 3e9, -2.7])
    assert ops.astype(x, cb.i32).tolist() == [0, 2147483647, -2]
    assert ops.astype(x, "f4", copy=False) is x
    assert not np.shares_memory(ops.astype(x, "f4"), x)


@examples(3)
def test_where_agrees_with_numpy(device, draw):
    shape, types = draw.shape(), draw.one_of([("f4", "f2"), ("u1", "i1"), ("?", "?"), ("f8", "f8")])
    given = [draw.tensor(part_of(draw, shape), dtype) for dtype in ("?", *types)]
    assert_array_equal(ops.where(*given), np.where(*given), strict=True)


@pytest.mark.parametrize(
    ("given", "number", "result"),
    [("f2", 0.1, "f2"), ("u1", 255, "u1"), ("i4", 0.5, "f4"), ("?", 2, "i4")],
)
def test_a_number_takes_the_type_of_the_other_side(given, number, result):
    found = ops.where(np.array([True, False]), np.ones(2, given), number)
    assert_array_equal(found, np.array([1, number], result), strict=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("relu", "sigmoid", "tanh", "silu", "gelu", "softplus")),
        ("gelu", {"approximate": "tanh"}),
        ("leaky_relu", {"negative_slope": 0.25}),
        ("elu", {"alpha": 2.0}),
        ("softplus", {"beta": 2.0, "threshold": 3.0}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["f4", "f8", BF16], ids=str)
def test_activations_agree_with_pytorch(device, draw, name, options, dtype):
    x = np.concatenate([draw.values(200) * 4, [0, 1e-9, 90, -90, 1e9, -1e9, np.nan]]).astype(dtype)
    expected = getattr(torch.nn.functional, name)(as_torch(x), **options).numpy()
    assert_close(
        getattr(ops, name)(x, **options), expected, dtype, scale=1 if name == "gelu" else 1e-30
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.map(operator.add, x, x.T), "do not broadcast"),
        (lambda x: ops.map(operator.add, 1, 2), "at least one tensor"),
        (lambda x: ops.map(operator.add, x, "1"), r"'operands\[1\]' must be a tensor"),
        (lambda x: ops.map(x, x), "must be a @cb.func"),
        (lambda x: ops.map(cb.sqrt, x, out=x), "returns f32, but 'out' holds u8"),
        (lambda x: ops.map(abs, x, dtype=("f4", "f4")), "returns one number"),
        (lambda x: ops.map(abs, x, out=np.broadcast_to(x[0], (2, 3))), "cannot be written"),
        (lambda x: ops.astype(x, None), "not a type"),
        (lambda x: ops.where(x > 0, x, -1), "cannot hold"),
        (lambda x: ops.gelu(x), "must hold floats"),
        (lambda x: ops.gelu(x / 2, "fast"), "'none', 'tanh'"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(cb.LaunchError, match=message):
        call(np.ones((2, 3), "u1"))


def test_a_python_int_in_a_map_has_a_fixed_width(device):
    def product(x, number):
        found = ops.map(lambda a, b: a * b, x, number)
        return found.item(), found.dtype

    assert product(np.int32([100_000]), 100_000) == (1410065408, "i4")
    assert product(np.int64([100_000]), 100_000) == (10**10, "i8")
    assert product(np.int32([3]), 1 << 40) == (3 << 40, "i8")
    assert product(np.uint32([1 << 30]), 3) == (3 << 30, "u4")
    assert product(np.uint8([200]), -2) == (-400, "i4")
    assert ops.map(lambda a: int(a), cb.asarray(np.float32([2.5]))).dtype is cb.i64


def test_a_cast_stays_on_its_device():
    x = np.ones(2, "f4")
    assert ops.astype(x, cb.i32, device=x.device).tolist() == [1, 1]
    with pytest.raises(cb.LaunchError, match="'device' is 'vulkan'"):
        ops.astype(x, cb.i32, device="vulkan")
