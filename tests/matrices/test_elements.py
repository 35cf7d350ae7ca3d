"""Arithmetic on matrices, maps, reductions, casts and changes of role."""

import numpy as np
import pytest

import cubelet as cb

SCOPES = pytest.mark.parametrize(("scope", "planes"), [("plane", 1), ("cube", 4)])
X = np.random.default_rng(0).normal(size=(64, 32)).astype("f4")


@pytest.fixture
def x(device, planes):
    """Lavapipe takes minutes to compile 256 elements a lane, so its one plane gets fewer rows."""
    return X[:16] if device.plane_dim * planes < 16 else X


def run(function, scope, planes, x, columns=32, dtype="f4", role="acc"):
    shape = x.shape

    @cb.kernel
    def apply(x, out):
        function(cb.Matrix.load(x, shape=shape, role=role, scope=scope)).store(out)

    out = np.zeros((len(x), columns), dtype)
    apply[1, cb.planes(planes)](x, out)
    return out


@SCOPES
@pytest.mark.parametrize("role", ["a", "b", "acc"])
def test_a_softmax_of_each_row(x, scope, planes, role):
    def softmax(m):
        powers = cb.exp(m - m.row_max())
        return powers / powers.row_sum()

    expected = np.exp(x.astype("f8"))
    found = run(softmax, scope, planes, x, role=role)
    np.testing.assert_allclose(found, expected / expected.sum(1, keepdims=True), 1e-5)


@SCOPES
def test_arithmetic_with_numbers_and_matrices(x, scope, planes):
    found = run(lambda m: 2 - cb.maximum(-m, 0.5) * abs(m) + 4 / (m * m + 1), scope, planes, x)
    np.testing.assert_allclose(found, 2 - np.maximum(-x, 0.5) * abs(x) + 4 / (x * x + 1), atol=2e-6)


@SCOPES
@pytest.mark.parametrize("role", ["b", "acc"])
def test_a_map_has_coordinates_branches_and_other_operands(x, scope, planes, role):
    def mark(row, column, value, least):
        if column > row:
            return least
        return value + 100 * row + column

    rows, columns = np.indices(x.shape)
    expected = np.where(columns > rows, x.min(1, keepdims=True), x + 100 * rows + columns)
    np.testing.assert_allclose(
        run(lambda m: m.map(mark, m.row_min()), scope, planes, x, role=role), expected, 1e-6
    )


@SCOPES
def test_a_rows_maximum_keeps_a_nan_and_can_be_stored(x, scope, planes):
    x = x.copy()
    x[3, 7] = x[-4, 31] = np.nan
    found = run(lambda m: m.row_max(), scope, planes, x, 1)
    np.testing.assert_array_equal(found, x.max(1, keepdims=True))


@SCOPES
def test_narrow_integers_are_summed_in_i32(x, scope, planes):
    x = np.full(x.shape, 200, "u1")
    assert (run(lambda m: m.row_sum(), scope, planes, x, 1, "i4") == 6400).all()


@SCOPES
@pytest.mark.parametrize("name", ["f16", "bf16", "e4m3", "i8"])
def test_a_cast_rounds_and_a_role_changes_nothing(x, scope, planes, name):
    dtype, x = getattr(cb, name), x * 20
    found = run(lambda m: m.as_role("b").cast(dtype).as_role("a"), scope, planes, x)
    np.testing.assert_array_equal(found, x.astype(dtype.dtype).astype("f4"))


@SCOPES
def test_a_product_becomes_an_operand(x, scope, planes):
    def twice(m):
        turn = cb.Matrix.full((32, 32), 0, cb.f16, "b", scope).map(
            lambda i, j, _: (i + 1) % 32 == j
        )
        for _ in cb.unroll(range(2)):
            m = cb.mma(
                m.cast(cb.f16).as_role("a"), turn, cb.Matrix.full(m.shape, 0, cb.f32, scope=scope)
            )
        return m

    np.testing.assert_array_equal(run(twice, scope, planes, x), np.roll(x.astype("f2"), 2, 1))


def test_a_tile_is_indexed_as_it_was_stored(device):
    @cb.kernel
    def through(x, out):
        tiles = cb.shared_tile((64, 32), cb.f32, count=2, order="F")
        cb.Matrix.load(x, shape=(64, 32), scope="cube").store(tiles[1])
        cb.sync_cube()
        for k in range(cb.UNIT_POS, out.size, cb.CUBE_DIM):
            tiles[0].T[k // 64, k % 64] = 2 * tiles[1][k % 64, k // 64]
        cb.sync_cube()
        cb.Matrix.load(tiles[0].T, scope="cube").store(out)

    out = np.zeros((32, 64), "f4")
    through[1, cb.planes(2)](X, out)
    np.testing.assert_array_equal(out, 2 * X.T)
