"""The cuda device among PyTorch, CuPy and JAX. These need a card."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import cubelet as cb

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no card")

SIZE = 1 << 20
NAMES = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", "bool"]
# About 50 ms, for `torch.cuda._sleep`.
CYCLES = 100_000_000


@cb.kernel
def copy(x, out):
    out[cb.coords()] = x[cb.coords()]


@cb.kernel
def scale(x, out, factor):
    out[cb.ABSOLUTE_POS] = factor * x[cb.ABSOLUTE_POS]


@cb.kernel
def slow_copy(x, out, rounds):
    at = cb.u32(cb.ABSOLUTE_POS)
    for _ in range(rounds):
        at = at * 1664525 + 1013904223
    out[cb.ABSOLUTE_POS] = x[at % len(x)]


@pytest.fixture(autouse=True)
def compiled_already(cuda, launchers):
    """Compiling takes longer than the slow work, and so would hide a missing wait."""
    x = torch.ones(SIZE, device="cuda")
    scale.over(SIZE)(x, x, 1.0)
    slow_copy.over(256)(x, x[:256].clone(), 1)
    x += (x + 1).sum() + torch.zeros(1, device="cuda") + (x == 1).all()
    x += 1
    torch.cuda._sleep(1)
    cuda.sync()
    yield
    cuda.sync()


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax():
    module = pytest.importorskip("jax")
    if module.default_backend() != "gpu":
        pytest.skip("JAX has no card")
    return module


@pytest.mark.parametrize("name", NAMES)
def test_pytorch_shares_memory_both_ways(cuda, name):
    source = (torch.arange(12, device="cuda") % 3).reshape(3, 4).to(getattr(torch, name)).T
    expected, ours = source.float().tolist(), cb.empty((4, 3), source.dtype)
    theirs, view = torch.from_dlpack(ours), cb.asarray(source, copy=False)
    copy.over((4, 3))(source, ours)
    assert theirs.dtype is source.dtype and theirs.float().tolist() == expected
    assert view.device is cb.device(source) is cuda and view.numpy().tolist() == expected
    copy.over((4, 3))(cb.zeros((4, 3), source.dtype), view)
    assert not source.float().any()


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_launch_is_ordered_on_pytorchs_side_stream(repeats):
    with torch.cuda.stream(torch.cuda.Stream()):
        x, y = torch.zeros(SIZE, device="cuda"), torch.zeros(SIZE, device="cuda")
        for _ in range(repeats):
            torch.cuda._sleep(CYCLES)
            x += 1
            scale.over(SIZE)(x, y, 3.0)
            z = y + 1
        assert (z == 3 * repeats + 1).all()


def test_a_cubelet_stream_is_ordered_with_pytorchs():
    x, y = torch.zeros(SIZE, device="cuda"), torch.zeros(SIZE, device="cuda")
    torch.cuda._sleep(CYCLES)
    x += 2
    with cb.Stream():
        slow_copy.over(256)(x, y, 5_000_000)
    assert y.sum() == 512


def test_an_array_written_on_a_side_stream_is_read_after_it():
    out = cb.zeros(SIZE)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(CYCLES)
        scale.over(SIZE)(torch.ones(SIZE, device="cuda"), out, 5.0)
    assert (torch.from_dlpack(out) == 5).all() and (out.numpy() == 5).all()


@pytest.mark.parametrize("made_aside", [False, True])
def test_pytorch_does_not_reuse_a_freed_argument_early(made_aside):
    streams = torch.cuda.default_stream(), torch.cuda.Stream()
    maker, user = streams[::-1] if made_aside else streams
    out = torch.zeros(256, device="cuda")
    with torch.cuda.stream(maker):
        x = torch.ones(SIZE, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(user):
        slow_copy.over(256)(x, out, 20_000_000)
    del x
    with torch.cuda.stream(maker):
        others = [torch.zeros(SIZE, device="cuda") for _ in range(4)]
    torch.cuda.synchronize()
    assert (out == 1).all() and not any(other.any() for other in others)


def test_pytorchs_graphs_capture_launches_even_the_first():
    table = np.float32([10, 20, 30])

    @cb.kernel
    def look_up(x, out):
        out[cb.ABSOLUTE_POS] = table[int(x[cb.ABSOLUTE_POS])]

    x, out, graph = (
        torch.zeros(64, device="cuda"),
        torch.zeros(64, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    with cb.Graph() as ours:
        scale.over(64)(out, out, 2.0)
    with torch.cuda.graph(graph):
        between = cb.zeros(64)
        scale.over(64)(x + 1, between, 1.0)
        look_up.over(64)(between, out)
        ours.replay()
        with pytest.raises(cb.LaunchError, match="cannot capture"):
            between.numpy()
    del between
    other = cb.zeros(64)
    for value, expected in [(0, 40), (1, 60)]:
        x.fill_(value)
        graph.replay()
        assert (out == expected).all() and not other.numpy().any()
    x.fill_(2)
    graph.replay()
    with pytest.raises(cb.KernelFault, match="look_up"):
        cb.device(x).sync()


def test_a_launch_that_a_capture_would_miss_is_refused():
    x, graph, aside = cb.zeros(4), torch.cuda.CUDAGraph(), cb.Stream()
    with aside:
        scale.over(4)(x, x, 1.0)
        scale.over(4)(x, x, 1.0)
    with torch.cuda.graph(graph):
        torch.zeros(1, device="cuda")
        with aside, pytest.raises(cb.LaunchError, match="being captured"):
            scale.over(4)(x, x, 1.0)


def test_a_new_thread_can_start_on_pytorchs_side_stream():
    x, stream = cb.asarray(np.ones(4, "f4")), torch.cuda.Stream()

    def work():
        with torch.cuda.stream(stream):
            scale.over(4)(x, x, 3.0)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    assert x.numpy().tolist() == [3] * 4


def test_a_graph_of_pytorch_tensors_follows_the_current_stream():
    x = torch.ones(SIZE, device="cuda")
    with cb.Graph() as graph:
        scale.over(SIZE)(x, x, 2.0)
    graph.replay()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            torch.cuda._sleep(CYCLES)
            x += 1
            graph.replay()
        assert (x == 14).all()


def test_bad_pytorch_arguments_give_the_cause_and_the_fix():
    x = torch.ones(4, device="cuda")
    scale.over(4)(x, x, 1.0)
    with pytest.raises(cb.LaunchError, match=r"requires a gradient.*detach"):
        scale.over(4)(x, x.clone().requires_grad_(), 1.0)
    with cb.device("cpu"), pytest.raises(cb.LaunchError, match=r"(?s)cuda and cpu.*asarray"):
        scale.over(4)(x, x.cpu(), 1.0)


def test_launches_on_pytorchs_temporaries_hold_no_memory():
    x = torch.ones(SIZE, device="cuda")
    before = torch.cuda.memory_allocated()
    for _ in range(2000):
        scale.over(SIZE)(x, x := torch.empty_like(x), 1.0)
    assert torch.cuda.memory_allocated() <= before and (x == 1).all()
    assert len(cb.device(x)._queues.current().told) < 100


@pytest.mark.parametrize("name", ["float32", "bfloat16", "uint8"])
def test_cupy_shares_memory_both_ways(cupy, name):
    values = np.arange(12).reshape(3, 4).astype(name)
    source, ours = cupy.asarray(values)[::-1, ::2], cb.empty((3, 2), values.dtype)
    theirs = cupy.from_dlpack(ours)
    copy.over((3, 2))(source, ours)
    assert (
        theirs.get().tolist() == cb.asarray(source).numpy().tolist() == values[::-1, ::2].tolist()
    )
    copy.over((3, 2))(cb.zeros((3, 2), values.dtype), theirs)
    assert not ours.numpy().any()


def test_a_launch_goes_on_cupys_stream_and_keeps_its_arrays(cupy):
    x, out = cupy.ones(SIZE, "f4"), cupy.zeros(256, "f4")
    assert out.sum() == 0
    with cupy.cuda.Stream(non_blocking=True):
        slow_copy.over(256)(x, out, 20_000_000)
        total = out.sum()
    del x
    others = [cupy.zeros(SIZE, "f4") for _ in range(4)]
    cupy.cuda.Device().synchronize()
    assert total == 256 and not any(other.any() for other in others)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn"])
def test_jax_arrays_are_read_in_place_and_made_from_ours(cuda, jax, name):
    x = jax.numpy.arange(8).astype(name)
    out = cb.empty(8, x.dtype)
    copy.over(8)(x, out)
    back = jax.numpy.from_dlpack(out)
    assert cb.asarray(x, copy=False)._address == x.unsafe_buffer_pointer()
    assert back.dtype == x.dtype and back.tolist() == list(range(8))
    assert back.unsafe_buffer_pointer() == out._address
    with pytest.raises(cb.LaunchError, match="JAX's arrays are read-only"):
        copy.over(8)(out, x)


@pytest.mark.parametrize("library", ["torch", "cupy", "jax"])
def test_an_operation_returns_the_kind_it_was_given(request, library):
    def make(values):
        if library == "torch":
            return torch.tensor(values, device="cuda")
        module = request.getfixturevalue(library)
        return getattr(module, "numpy", module).asarray(values)

    x = make([0, 0, 0])
    result = cb.ops.scatter(x, make([2, 2, 0]), make([4, 5, 6]))
    assert type(result) is type(x) and cb.device(result) is cb.device(x)
    assert result.tolist() == [6, 0, 9]


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_tuning_leaves_a_strided_tensor_as_one_run_would(request, library):
    seen = set()

    @cb.autotune({"cube": [32, 64]})
    def double(x, *, cube):
        seen.add(type(x))
        scale[len(x) // cube, cube](x, x, 2.0)

    whole = torch.arange(512.0, device="cuda")
    if library == "cupy":
        whole = request.getfixturevalue("cupy").from_dlpack(whole)
    double(whole[1::2])
    assert whole.tolist() == [k * (1 + k % 2) for k in range(512)]
    assert seen == {type(whole)}
