"""A repeated call does again what an earlier one did, and must give what a first call would."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch._subclasses import FakeTensorMode

import cubelet as cb
from cubelet import ops
from cubelet.ops import _arenas, _copies, _operands, _output, _replaying, _staffing, _tapes
from cubelet.runtime.tuning.regions import leaves

CALLS = {
    "sum": lambda x, i: ops.sum(x),
    "cummax": lambda x, i: ops.cummax(x, 1),
    "pad": lambda x, i: ops.pad(x, (2, 1), "reflect"),
    "concat": lambda x, i: ops.concat([x, i, x], axis=1),
    "transpose": lambda x, i: ops.matrix_transpose(x),
    "in place": lambda x, i: ops.softmax(x, out=x),
    "sort": lambda x, i: ops.argsort(x),
    "scatter": lambda x, i: ops.scatter(x, i, x, axis=1),
    "pool": lambda x, i: ops.max_pool1d(x, 3, return_indices=True),
    "reads back": lambda x, i: ops.nonzero(i),
    "counts": lambda x, i: ops.repeat(x, ops.max(i, axis=1), axis=0),
}
# These run on the default device alone. Arguments that overlap would not be replayed.
MORE_CALLS = {
    "convolution": lambda x, i: ops.conv1d(
        x, x[:, :18].copy().reshape(6, 9, 3), x[0, :6].copy(), 2, 1
    ),
    "transposed": lambda x, i: ops.conv_transpose1d(x, x[:, :18].copy().reshape(9, 6, 3), stride=2),
    "weights": lambda x, i: ops.conv_backward_weight(x, (9, 9, 3), x[:, 2:].copy()),
    "batch norm": lambda x, i: (ops.batch_norm(x[1:5, :9], x[6, :9], x[7, :9], training=True), x),
    "layer norm": lambda x, i: ops.layer_norm(x, 2100, x[0].copy(), x[1].copy()),
    "search": lambda x, i: ops.searchsorted(np.sort(x[0]), x),
    "top": lambda x, i: ops.topk(x, 5),
    "coordinates": lambda x, i: ops.scatter_nd(x, i[:, :2], x[:, 0].copy()),
    "rows": lambda x, i: ops.index_add(x, 0, i[:, 0], x, alpha=2),
    "gather": lambda x, i: ops.gather(x, 1, i),
    "resize": lambda x, i: ops.interpolate(x[None], 50, mode="linear"),
    "grid": lambda x, i: ops.grid_sample(x[None, None], x[:, :20].copy().reshape(1, 9, 10, 2)),
    "means": lambda x, i: ops.avg_pool_backward(x, 4200, 2),
    "variance": lambda x, i: ops.var(x, axis=0),
}
KINDS = {"numpy": np.array, "torch": torch.tensor, "own": lambda x: cb.asarray(x, copy=True)}


@pytest.mark.parametrize("name", CALLS)
def test_a_repeat_works_on_its_own_tensors(device, draw, replays, monkeypatch, name):
    kind = "own" if device._memory is not None else draw.one_of(KINDS)
    plans = name in ("reads back", "counts") or device.name == "webgpu"
    check_repeats(CALLS[name], KINDS[kind], draw, monkeypatch, plans)


def test_host_arrays_are_copied_for_every_call(device, draw, replays, monkeypatch):
    check_repeats(CALLS["sort"], np.array, draw, monkeypatch, True)


@pytest.mark.parametrize("name", CALLS)
def test_a_repeat_works_on_pytorchs_cuda_tensors(cuda, draw, replays, monkeypatch, name):
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch for CUDA")
    kind, plans = lambda x: torch.tensor(x, device="cuda"), name in ("reads back", "counts")
    with torch.cuda.stream(torch.cuda.Stream()):
        check_repeats(CALLS[name], kind, draw, monkeypatch, plans)


@pytest.mark.parametrize("name", MORE_CALLS)
def test_each_family_is_replayed(draw, replays, monkeypatch, name):
    check_repeats(MORE_CALLS[name], np.array, draw, monkeypatch, False)


def check_repeats(call, kind, draw, monkeypatch, plans):
    given = [
        (draw.values((9, 2100)), draw.random.integers(0, k + 2, (9, 2100), "i4")) for k in range(4)
    ]
    found = [call(kind(x), kind(i)) for x, i in given[:-1]]
    last = [kind(x) for x in given[-1]]
    with monkeypatch.context() as unplanned:
        if not plans:
            unplanned.setattr(_output.Output, "__init__", None)
        found.append(call(*last))
    monkeypatch.setattr(_replaying, "_MOST_CALLS", 0)
    for (x, i), results in zip(given, found, strict=True):
        expected = call(kind(x), kind(i))
        assert type(results) is type(expected)
        for ours, first in zip(leaves([results]), leaves([expected]), strict=True):
            pair = (np.asarray(v.cpu() if torch.is_tensor(v) else v) for v in (ours, first))
            assert_array_equal(*pair, strict=True)


def test_a_repeat_tells_autograd_what_it_writes(replays):
    x, out = torch.ones(4), torch.ones(4)
    for _ in range(4):
        versions = x._version, out._version
        ops.flip(x, out=out)
        assert x._version == versions[0] and out._version > versions[1]


def test_a_tensor_without_memory_is_not_taken_for_a_repeat(replays):
    x = torch.ones(64)
    for _ in range(3):
        ops.sum(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(cb.LaunchError, match="not a plain strided tensor"):
        ops.sum(x)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_repeat_refuses_a_result_without_memory(replays):
    x = torch.ones(64)
    for _ in range(3):
        ops.softmax(x)
    with pytest.raises(cb.LaunchError, match="not a plain strided tensor"):
        with FakeTensorMode(allow_non_fake_inputs=True):
            ops.softmax(x)


def test_scratch_too_large_for_one_buffer_stays_in_pieces(vulkan, replays, monkeypatch):
    x, sizes, allocate = ops.rand(1 << 16, seed=0, device=vulkan), [], vulkan._memory.allocate
    monkeypatch.setattr(_tapes, "_MOST_SCRATCH", 8 * x.size)
    monkeypatch.setattr(vulkan._memory, "allocate", lambda n: sizes.append(n) or allocate(n))
    for _ in range(4):
        ops.argsort(x)
    assert max(sizes) == 8 * x.size


def test_a_graph_and_a_profile_see_the_launches_of_a_repeat(replays):
    x, out = np.ones(8, "f4"), np.zeros((), "f4")
    for _ in range(3):
        ops.sum(x, out=out)
    with cb.Graph() as graph:
        ops.sum(x, out=out)
    x += 1
    graph.replay()
    assert out == 16
    with cb.profile(show=False) as profile:
        ops.sum(x, out=out)
    assert [row.calls for row in profile.kernels] == [1]


def test_scratch_tensors_that_are_in_use_together_are_apart(draw):
    spans = np.sort(draw.random.integers(0, 12, (40, 2)))
    leases = [_arenas.Lease(draw.integer(0, 9000), *span) for span in spans.tolist()]
    offsets, total = _arenas.arrange(leases)
    assert total < sum(lease.nbytes for lease in leases)
    for step in range(12):
        users = np.zeros(total, int)
        for (nbytes, first, last), offset in zip(leases, offsets, strict=True):
            assert offset % 512 == 0 and offset + nbytes <= total
            users[offset : offset + nbytes] += first <= step <= last
        assert users.max() <= 1


def test_a_repeat_is_not_planned_and_keeps_no_tensor(replays, monkeypatch):
    x = np.ones((3, 5), "f4")
    held = [weakref.ref(x), *(weakref.ref(ops.sum(x, axis=1)) for _ in range(2))]
    monkeypatch.setattr(_staffing, "best_scope", None)
    assert ops.sum(x + 1, axis=1).tolist() == [10] * 3
    del x
    gc.collect()
    assert [each() for each in held] == [None] * 3


def test_an_overlap_is_noticed_among_repeats(replays):
    x = np.arange(5000, dtype="i4")
    for _ in range(3):
        ops.flip(x[:4000], out=np.empty(4000, "i4"))
    ops.flip(x[:4000], out=x[4:4004])
    assert x[:4004].tolist() == [0, 1, 2, 3, *reversed(range(4000))]


def test_equal_numbers_that_differ_are_told_apart(replays):
    mask, x = np.array([False]), np.ones(1, "f4")
    for number in (0.0, 0.0, 0.0, -0.0):
        assert np.signbit(ops.where(mask, x, number)[0]) == np.signbit(number)
    for number, dtype in (*[(True, "?")] * 3, (1, "i4"), (1.0, "f4")):
        assert ops.where(mask, mask, number).dtype == dtype


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_tensor_that_is_an_option_is_read_each_time(replays, kind):
    x = np.int32([[1, 2], [3, 4]])
    for k in (0, 0, 0, 1):
        assert ops.sum(x, axis=kind(k)).tolist() == x.sum(k).tolist()
        assert ops.sum(x, axis=0, keepdims=kind(bool(k))).ndim == 1 + k
        assert ops.rand(3, seed=kind(k), like=x).tolist() == ops.rand(3, seed=k).tolist()
    for order in ([0, 1], [0, 1], [0, 1], [1, 0]):
        assert ops.permute_dims(x, np.array(order)).tolist() == x.transpose(order).tolist()


def test_a_repeat_still_checks_its_output_and_its_indices(replays):
    x, out = np.ones(4, "f4"), np.empty(1, "f4")
    for _ in range(3):
        ops.take(x, np.array([1]), out=out)
    with pytest.raises(cb.KernelFault):
        ops.take(x, np.array([4]), out=out)
    out.flags.writeable = False
    with pytest.raises(cb.LaunchError, match="'out' cannot be written"):
        ops.take(x, np.array([1]), out=out)


def test_a_repeat_frees_scratch_memory_as_it_goes(replays):
    @_replaying.operation
    def chain(x):
        given = _operands.operand(x, "x")
        for _ in range(8):
            given = _copies.copy_into(given.new(given.shape), given)
        return given.base

    x, zeros = np.ones(1 << 20, "f4"), np.zeros(1 << 20, "f4")
    chain(x)
    tracemalloc.start()
    try:
        assert chain(x)[-1] == chain(zeros)[-1] + 1
        assert tracemalloc.get_traced_memory()[1] < 3.5 * x.nbytes
    finally:
        tracemalloc.stop()
