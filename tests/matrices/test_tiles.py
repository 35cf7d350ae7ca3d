"""`cubelet.tile`: partitions, and each kind's operations."""

import dataclasses
import functools

import numpy as np
import pytest

import cubelet as cb
from cubelet import tile


def whole(x, shape):
    return tile.Window.at(x, (0, 0), shape)


def numbered(rows, columns):
    return np.arange(rows * columns, dtype="f4").reshape(rows, columns)


@dataclasses.dataclass(frozen=True)
class ByColumns:
    scope = "plane"

    def coordinates(self, compute_index, plane_dim, num_partitions_col):
        return divmod(compute_index, 2)[::-1]


@pytest.mark.parametrize(
    ("partitioner", "owners"),
    [(tile.PlanePartitioner(), [[0, 1, 2], [3, 4, 5]]), (ByColumns(), [[0, 2, 4], [1, 3, 5]])],
    ids=["planes", "own"],
)
@pytest.mark.parametrize("dealt", [False, True])
def test_a_plane_gets_the_tiles_that_its_partitioner_names(device, partitioner, owners, dealt):
    @cb.kernel
    def mark(out):
        area = tile.Shared(cb.shared_tile((8, 18), cb.f32))
        stage = tile.Stage(area, (2, 2), (2, 3), (dealt, dealt))
        own = stage.partition(partitioner, cb.PLANE_POS, cb.PLANE_DIM, 3)
        assert (own.kind, own.scope, own[0, 0].kind) == ("partition", "plane", "shared")
        if cb.plane_elect():
            for i, j in np.ndindex(2, 3):
                value = 100 * cb.PLANE_POS + 10 * i + j
                tile.Registers.full((2, 2), value, cb.f32).store(own[i, j])
        cb.sync_cube()
        for k in range(cb.UNIT_POS, 36, cb.CUBE_DIM):
            out[0, k // 9, k % 9] = stage[k // 9, k % 9][1, 1]
            out[1, k // 9, k % 9] = area[k // 9 * 2, k % 9 * 2]

    out, within = np.zeros((2, 4, 9), "f4"), np.array([[0, 1, 2], [10, 11, 12]])
    mark[1, cb.planes(6)](out)
    expected = 100 * np.kron(owners, np.ones((2, 3))) + np.tile(within, (2, 3))
    in_turn = 100 * np.tile(owners, (2, 3)) + np.kron(within, np.ones((2, 3)))
    np.testing.assert_array_equal(out, [expected, in_turn if dealt else expected])


def test_a_unit_gets_its_own_partition_of_its_planes(device):
    @cb.kernel
    def mark(out):
        stage = tile.Stage(whole(out, (2 * cb.PLANE_DIM, 2)), (1, 1), (2, 1))
        own = stage.partition(tile.UnitPartitioner(), cb.UNIT_POS_Y, cb.PLANE_DIM, 2)
        tile.Partition.of(tile.Registers.full((1, 1), cb.UNIT_POS, cb.i32), (2, 1)).store(own)

    out = np.zeros((2 * device.plane_dim, 2), "i4")
    mark[1, (device.plane_dim, 2)](out)
    np.testing.assert_array_equal(out, np.arange(out.size // 2).reshape(-1, 2).repeat(2, 0))


def test_a_stage_is_filled_by_a_casting_copy_and_a_partition_has_row_operations(device):
    @cb.kernel
    def centre(x, out):
        stage = tile.Stage(tile.Shared(cb.shared_tile((4, 6), cb.f16)), (2, 2), (2, 3))
        slots = stage.copy(whole(x, (4, 6))).partition(tile.UnitPartitioner(), 0, cb.PLANE_DIM, 1)
        own = tile.Partition.of(tile.Registers.full((2, 2), 0, cb.f32), (2, 3)).copy(slots)
        own = tile.mask(own, lambda i, j: j != i, 0)
        own = own.map(lambda i, j, v, top, total: v + top - total, own.row_max(), own.row_sum())
        if cb.UNIT_POS == 0:
            own.store(
                tile.Stage(whole(out, (4, 6)), (2, 2), (2, 3)).partition(
                    tile.UnitPartitioner(), 0, 1, 1
                )
            )

    x, out = numbered(4, 6) / 3, np.zeros((4, 6), "f4")
    centre[1, 5](x, out)
    kept = x.astype("f2") * (1 - np.eye(4, 6))
    np.testing.assert_allclose(out, kept + kept.max(1)[:, None] - kept.sum(1)[:, None], 1e-6)


def test_a_partition_outside_its_stage_is_a_fault(device):
    @cb.kernel
    def reach(x, which):
        own = tile.Stage(whole(x, (2, 2)), (1, 1)).partition(tile.PlanePartitioner(), which, 1, 2)
        own[0, 0][0, 0] = 1

    with pytest.raises(cb.KernelFault, match="no such part"):
        reach[1, 1](np.zeros((9, 9), "f4"), 5)


KINDS = {
    "fragment": tile.Fragment.full,
    "registers": tile.Registers.full,
    "plane vector": functools.partial(tile.PlaneVector.full, axis=1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_casts_and_a_mask_has_the_tiles_own_coordinates(device, kind):
    shape = {"fragment": (16, 16), "registers": (3, 2)}.get(kind, (2, 2 * device.plane_dim))

    @cb.kernel
    def lower(x, out, zeros):
        like = KINDS[kind](shape, 1, cb.f16)
        if kind != "registers" or cb.UNIT_POS == 0:
            tile.mask(like.copy(whole(x, shape[::-1]).T), lambda i, j: j <= i, -1).store(
                whole(out, shape)
            )
            like.copy(tile.Zeros(shape, cb.f32)).store(whole(zeros, shape))

    x, out, zeros = numbered(*shape[::-1]) / 3, np.zeros(shape, "f4"), np.ones(shape, "f4")
    lower[1, cb.planes(1)](x, out, zeros)
    np.testing.assert_array_equal(out, np.where(np.tri(*shape), x.T.astype("f2"), -1))
    assert not zeros.any()


@pytest.mark.parametrize("kind", ["fragment", "registers"])
def test_an_online_softmax_in_steps_is_the_whole_one(device, kind):
    side = 16 if kind == "fragment" else 3

    @cb.kernel
    def average(scores, values, out):
        like = KINDS[kind]((side, side), 1, cb.f32)
        zeros = like.copy(tile.Zeros(like.shape, cb.f32))
        state = tile.Softmax(tile.mask(zeros, lambda i, j: False).row_max(), zeros.row_sum(), zeros)
        assert state.top.kind == "row-wise"
        for k in range(3):
            weights, state = state.step(
                like.copy(whole(scores, (side, 3 * side)).part((0, k), like.shape)), 1.5
            )
            state = state.add(weights, whole(values, (3 * side, side)).part((k, 0), like.shape))
        if kind == "fragment" or cb.UNIT_POS == 0:
            state.result().store(whole(out, like.shape))

    scores, values = (np.sin(numbered(*shape)) for shape in ((side, 3 * side), (3 * side, side)))
    scores[1, :side], out = -np.inf, np.zeros((side, side), "f4")
    average[1, cb.planes(1)](scores, values, out)
    weights = np.exp(1.5 * scores.astype("f8"))
    np.testing.assert_allclose(out, weights / weights.sum(1, keepdims=True) @ values, atol=1e-6)


def test_lanes_share_the_depth_and_join_at_once_or_at_the_end(device):
    depth = 4 * device.plane_dim

    @cb.kernel
    def both_ways(a, b, out):
        left = tile.PlaneVector.full((2, depth), 0, cb.f32, 1, 2).copy(whole(a, (2, depth)))
        right = tile.PlaneVector.full((depth, 3), 0, cb.f32, 0, 2).copy(whole(b, (depth, 3)))
        zeros = tile.Registers.full((2, 3), 0, cb.f32)
        at_once = tile.mma(left, tile.Pipelined(1, (left,)).push(right), zeros)
        later = tile.mma(left, right, tile.mma(left, right, tile.Interleaved(zeros, 2)))
        later.store(whole(out[1], (2, 3)))
        if cb.UNIT_POS == cb.PLANE_DIM - 1:
            at_once.store(whole(out[0], (2, 3)))

    a, b, out = numbered(2, depth) % 5, numbered(depth, 3) % 7, np.zeros((2, 2, 3), "f4")
    both_ways[1, cb.planes(1)](a, b, out)
    np.testing.assert_array_equal(out, [a @ b, 2 * a @ b])


@pytest.mark.parametrize(
    ("target", "scope", "planes", "kind"),
    [
        ("cuda-sm90", "cube", 4, "mma"),
        ("vulkan-nvidia", "cube", 4, "cooperative"),
        ("vulkan-nvidia", "cube", 3, "bounce"),
        ("vulkan-minimal", "plane", 1, "whitebox"),
        ("cpu", "plane", 1, "whitebox"),
    ],
)
def test_the_device_decides_a_fragments_kind(target, scope, planes, kind):
    @cb.kernel
    def look():
        raise ValueError(tile.Fragment.full((64, 64), 0, cb.f32, scope).kind)

    with pytest.raises(cb.CompileError, match=f"^ValueError: {kind}|^{kind}"):
        look[1, cb.planes(planes)].compile(target=target)


@cb.func
def registers():
    return tile.Registers.full((16, 16), 0, cb.f32)


@cb.func
def fragment():
    return tile.Fragment.full((16, 16), 0, cb.f32)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: tile.mma(fragment(), fragment(), registers()), "'register'.*'whitebox'"),
        (lambda: tile.mma(registers(), registers(), fragment()), "'whitebox'.*'register'"),
        (lambda: registers().copy(fragment()), "copy into.*'register' from.*'whitebox'"),
        (lambda: fragment().store(registers()), "store of.*'whitebox' into.*'register'"),
        (lambda: fragment().store(tile.Shared(cb.shared_tile((8, 32), cb.f32))), "do not mix"),
        (lambda: fragment().map(max, registers()), "'whitebox' with.*'register'"),
        (lambda: tile.Zeros((2, 2), cb.f32).row_max(), "row maximum of.*'none'"),
        (
            lambda: registers().partition(tile.PlanePartitioner(), 0, 8, 1),
            "'register': only a 'stage'",
        ),
        (lambda: registers().copy(tile.Zeros((2, 2), cb.f32)), "do not mix"),
        (lambda: tile.mma(tile.Zeros((2, 3), cb.f32), fragment(), fragment()), "do not match"),
        (
            lambda: tile.Stage(tile.Zeros((9, 9), cb.f32), (2, 2)).partition(
                tile.PlanePartitioner(), 0, 8, 1
            ),
            "do not divide",
        ),
    ],
)
def test_what_a_kind_cannot_do_is_a_compile_error_even_in_a_loop(use, message):
    inlined = cb.func(use)

    @cb.kernel
    def attempt(n):
        for _ in range(n):
            inlined()

    with pytest.raises(cb.CompileError, match=message):
        attempt[1, cb.planes(1)].compile(1, target="cpu")
