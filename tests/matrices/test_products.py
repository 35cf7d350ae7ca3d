"""`cb.mma`, for every type, scope and place that an operand can be in."""

import numpy as np
import pytest

import cubelet as cb
from cubes import like_a_card

TYPES = ["f16", "bf16", "tf32", "f32", "i8", "u8", "e4m3", "e5m2"]


def operands(dtypes, m, n, k):
    """Small integers, whose sums every type holds exactly."""
    random = np.random.default_rng(m + n + k)
    a, b = (
        random.integers(-4 * dtype.is_signed, 5 if dtype.is_float else 120, shape).astype(
            dtype.dtype
        )
        for dtype, shape in zip(dtypes, [(m, k), (k, n)], strict=True)
    )
    return a, b, random.integers(-9, 9, (m, n)).astype("f4" if dtypes[0].is_float else "i4")


@cb.kernel
def multiply(
    a, b, c, shape: cb.Comptime, dtypes: cb.Comptime, scope: cb.Comptime, orders: cb.Comptime
):
    """An operand with an order is borrowed from a tile that has it."""
    (m, n, k), sides = shape, []
    for x, role, size, dtype, order in zip(
        (a, b), "ab", ((m, k), (k, n)), dtypes, orders, strict=True
    ):
        side = cb.Matrix.load(x, shape=size, role=role, scope=scope).cast(dtype)
        if order != "-":
            tile = cb.shared_tile(size, dtype, order=order)
            side.store(tile)
            cb.sync_cube()
            side = cb.Matrix.borrow(tile, role, scope)
        sides.append(side)
    cb.mma(*sides, cb.Matrix.load(c, shape=(m, n), scope=scope)).store(c)


def roomy(planes):
    """More planes would not fit where each takes shared memory for its fragments."""
    return cb.planes(planes) if cb.device().matrix_scope(cb.f16) else like_a_card(planes)


def check(shape, names, scope, planes, orders="--"):
    large = scope == "cube" and shape[0] * max(shape[1:]) >= 2048
    dtypes = tuple(getattr(cb, name) for name in names)
    a, b, c = operands(dtypes, *shape)
    expected = a.astype("f8") @ b.astype("f8") + c
    multiply[1, roomy(planes) if large else cb.planes(planes)](
        a, b, c, shape, dtypes, scope, orders
    )
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize(
    ("scope", "planes", "shape"), [("plane", 1, (32, 16, 48)), ("cube", 4, (64, 32, 32))]
)
def test_each_type(device, name, scope, planes, shape):
    check(shape, (name, name), scope, planes)


@pytest.mark.parametrize(
    "names", [("i8", "u8"), ("e5m2", "e4m3"), ("f16", "bf16"), ("f32", "f16")], ids=str
)
@pytest.mark.parametrize(
    ("scope", "planes", "shape"), [("plane", 1, (16, 16, 32)), ("cube", 4, (64, 16, 32))]
)
def test_mixed_types(device, names, scope, planes, shape):
    check(shape, names, scope, planes)


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF", "-C", "C-"])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("bf16", (64, 16, 16)),
        ("f16", (64, 96, 32)),
        ("bf16", (64, 64, 64)),
        ("i8", (64, 32, 64)),
        ("tf32", (64, 16, 32)),
    ],
)
def test_borrowed_operands_in_either_order(device, name, shape, orders):
    check(shape, (name, name), "cube", 4, orders)


@pytest.mark.parametrize(
    ("planes", "shape"),
    [
        (1, (32, 16, 16)),
        (2, (16, 48, 16)),
        (3, (64, 16, 32)),
        (4, (48, 32, 16)),
        (4, (128, 16, 16)),
        (8, (128, 32, 16)),
        (8, (64, 16, 32)),
        (4, (64, 272, 16)),
    ],
)
def test_any_shape_on_any_number_of_planes(device, planes, shape):
    check(shape, ("f16", "f16"), "cube", planes)


def test_f32_is_not_rounded_to_tf32(device):
    a, c = np.full((64, 16), 1 + 2**-12, "f4"), np.zeros((64, 16), "f4")
    multiply[1, cb.planes(4)](
        a, np.eye(16, dtype="f4"), c, (64, 16, 16), (cb.f32,) * 2, "cube", "--"
    )
    assert (c == 1.000244140625).all()


@pytest.mark.parametrize(("name", "large"), [("f16", 300), ("e4m3", 256)])
def test_narrow_floats_are_summed_in_f32(device, name, large):
    dtype = getattr(cb, name)
    a, b = np.zeros((64, 32), dtype.dtype), np.zeros((32, 16), dtype.dtype)
    a[:, :2], b[0], b[1] = large, large, large
    c = np.full((64, 16), 0.25, "f4")
    multiply[1, cb.planes(4)](a, b, c, (64, 16, 32), (dtype,) * 2, "cube", "--")
    assert (c == 2 * large**2 + 0.25).all()


def test_each_plane_has_its_own_matrices_in_a_loop(device):
    @cb.kernel
    def by_planes(a, b, out):
        row, column = 16 * (cb.CUBE_POS_Y * cb.PLANE_COUNT + cb.PLANE_POS), 16 * cb.CUBE_POS_X
        acc = cb.Matrix.full((16, 16), 0, cb.f32, role="acc")
        for k in range(0, a.shape[1], 16):
            left = cb.Matrix.load(a, a.layout().slice((row, k), (16, 16)), role="a")
            window = b.layout().slice((column, k), (16, 16))
            acc = cb.mma(left, cb.Matrix.load(b, window, role="b", permute=(1, 0)), acc)
        acc.store(out, out.layout().slice((row, column), (16, 16)))

    a, b, c = operands((cb.f16, cb.f16), 53, 21, 37)
    by_planes[(2, 2), cb.planes(2)](a, np.ascontiguousarray(b.T), c)
    np.testing.assert_array_equal(c, a.astype("f8") @ b.astype("f8"))


def test_parts_of_a_tile_are_operands(device):
    @cb.kernel
    def by_parts(a, b, out, steps):
        left, right = cb.shared_tile((64, 128), cb.f16), cb.shared_tile((32, 128), cb.f16)
        cb.Matrix.load(a, shape=(64, 128), scope="cube").store(left)
        cb.Matrix.load(b, shape=(32, 128), scope="cube").store(right)
        cb.sync_cube()
        acc = cb.Matrix.full((64, 16), 0, cb.f32, scope="cube")
        for k in range(steps):
            first = cb.Matrix.borrow(left.part((0, k), (64, 64)), "a", "cube")
            acc = cb.mma(first, cb.Matrix.borrow(right.T.part((k, 1), (64, 16)), "b", "cube"), acc)
        acc.store(out)

    a, b, _ = operands((cb.f16, cb.f16), 64, 32, 128)
    out = np.zeros((64, 16), "f4")
    by_parts[1, roomy(4)](a, np.ascontiguousarray(b.T), out, 2)
    np.testing.assert_array_equal(out, a.astype("f8") @ b.astype("f8")[:, 16:])
