"""`reduce_window`, pooling and its gradients, against PyTorch and NumPy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import cubelet as cb
from cubelet import ops
from cubelet.ops._sampling import sliding
from draws import FLOATS, as_torch, assert_close, examples

STRATEGIES = {
    "units in parts": sliding.Strategy(False, 3),
    "planes": sliding.Strategy(True, 1),
    "planes in parts": sliding.Strategy(True, 2),
}


@cb.func
def add(a, b):
    return a + b


@cb.func
def either(a, b):
    return a | b


@cb.func
def least(a, b):
    return min(a, b)


@pytest.fixture
def strategy(request, monkeypatch):
    def choose(device, sizes, taps, spacings):
        return STRATEGIES[request.param] if max(taps) > 1 else sliding.Strategy(False, 1)

    monkeypatch.setattr(sliding, "choose", choose)
    monkeypatch.setattr(sliding, "_plan", sliding._plan.__wrapped__)


def images(draw, lengths, dtype):
    """Few different values, so that windows have ties."""
    x = draw.values((draw.integer(1, 2), draw.one_of([1, 3, 9]), *lengths), "f8")
    x = (np.round(x * 4) / 4 if draw.flag() else x).astype(dtype)
    if draw.flag(0.3):
        return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)
    return draw.laid_out(x)


def windows(draw, dilates):
    """The lengths of the pooled axes, and the arguments that describe windows on them."""
    rank = draw.integer(1, 3)
    sizes = [draw.integer(1, [12, 6, 3][rank - 1]) for _ in range(rank)]
    gaps = [draw.one_of([1, 1, 2, 3]) if dilates else 1 for _ in sizes]
    lengths = [
        k * gap + draw.integer(0, [70, 14, 5][rank - 1]) for k, gap in zip(sizes, gaps, strict=True)
    ]
    options = {
        "kernel_size": sizes,
        "stride": None if draw.flag(0.25) else [draw.one_of([1, 2, 2, 3, 5]) for _ in sizes],
        "padding": [draw.integer(0, k // 2) for k in sizes],
        "ceil_mode": draw.flag(),
    }
    return lengths, options | ({"dilation": gaps} if dilates else {})


def compare(draw, name, lengths, forward, backward):
    """The values, the indices of maxima, and the gradient."""
    dtype, rank = draw.one_of(FLOATS), len(lengths)
    x, ours = images(draw, lengths, dtype), getattr(ops, f"{name}{rank}d")
    theirs, leaf = getattr(F, f"{name}{rank}d"), as_torch(x).requires_grad_()
    expected, extra = theirs(leaf, **forward), ()
    shape = tuple(expected.shape)
    found = ours(x, **forward, out=draw.out(shape, dtype))
    assert_close(found, expected.detach(), dtype, scale=float(np.abs(x.astype("f8")).max()) * 2)
    if "max" in name:
        expected, where = theirs(leaf, **forward, return_indices=True)
        found, indices = ours(x, **forward, return_indices=True)
        assert_close(found, expected.detach(), dtype, 0)
        assert_close(indices, where, "i8")
        extra = (draw.laid_out(indices),)
    gradient = draw.tensor(shape, dtype)
    expected.backward(as_torch(gradient))
    found = getattr(ops, f"{name}_backward")(
        gradient, *extra, lengths, **backward, out=draw.out(x.shape, dtype)
    )
    assert_close(found, leaf.grad, dtype, scale=float(leaf.grad.abs().max()))


def compare_max(draw):
    lengths, options = windows(draw, dilates=True)
    compare(draw, "max_pool", lengths, options, options)


def compare_average(draw):
    lengths, options = windows(draw, dilates=False)
    options["count_include_pad"] = draw.flag()
    if len(lengths) > 1 and draw.flag(0.25):
        options["divisor_override"] = draw.one_of([-3, 7])
    compare(draw, "avg_pool", lengths, options, options)


def compare_adaptive(draw, name):
    rank = draw.integer(1, 3)
    lengths = [draw.integer(1, [150, 24, 8][rank - 1]) for _ in range(rank)]
    sizes = [draw.one_of([1, 1, 2, n, n + 3, draw.integer(1, n)]) for n in lengths]
    compare(draw, name, lengths, {"output_size": sizes}, {})


@examples(2)
def test_max_pooling_and_its_gradient_match_pytorch(device, draw):
    compare_max(draw)


@examples(2)
@pytest.mark.full
def test_average_pooling_and_its_gradient_match_pytorch(device, draw):
    compare_average(draw)


@pytest.mark.parametrize("name", ["adaptive_max_pool", "adaptive_avg_pool"])
@pytest.mark.full
def test_adaptive_pooling_and_its_gradient_match_pytorch(device, draw, name):
    compare_adaptive(draw, name)


@pytest.mark.parametrize("strategy", STRATEGIES, indirect=True)
def test_each_strategy_is_right_by_itself(device, draw, strategy):
    compare_max(draw)
    compare_adaptive(draw, "adaptive_avg_pool")


@pytest.mark.full
@examples(8)
def test_many_more_windows_on_the_cpu(draw):
    compare_max(draw)
    compare_average(draw)
    compare_adaptive(draw, draw.one_of(["adaptive_max_pool", "adaptive_avg_pool"]))


@pytest.mark.parametrize("stride", [2, 3])
def test_gradients_in_runs_reach_the_end_of_a_row(device, draw, stride):
    leaf = torch.zeros(2, 19, dtype=torch.float64, requires_grad=True)
    means = F.avg_pool1d(leaf, 2, stride, 1)
    gradient = draw.values(tuple(means.shape))
    means.backward(as_torch(gradient))
    assert_close(ops.avg_pool_backward(gradient, 19, 2, stride, 1), leaf.grad, "f4")


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_global_pool_is_shared_out(device, draw, channels_last):
    x = draw.values((1, 140, 90, 9)).transpose(0, 3, 1, 2)
    x = x if channels_last else np.ascontiguousarray(x)
    assert_close(
        ops.adaptive_avg_pool2d(x, 1), x.mean((2, 3), "f8", keepdims=True), "f4", scale=0.1
    )
    _, indices = ops.adaptive_max_pool2d(x, 1, return_indices=True)
    assert indices.ravel().tolist() == x.reshape(9, -1).argmax(1).tolist()
    sizes, taps = ((1, 9), (12600, 1)) if channels_last else ((9, 1), (1, 12600))
    by_planes, parts = sliding.choose(device, sizes, taps, (1, 1))
    assert by_planes != channels_last and parts > 1


@examples(3)
def test_reduce_window_takes_any_function_rank_and_padding(device, draw):
    function, reference, dtype, result, identity = draw.one_of(
        [
            (add, np.add, "u1", "i4", 0),
            (add, np.add, "i1", "i1", 0),
            (add, np.add, "f2", "f4", 0),
            (either, np.bitwise_or, "u8", "u8", 0),
            (either, np.bitwise_or, "?", "?", False),
            (least, np.minimum, "f8", "f8", np.inf),
        ]
    )
    x = draw.tensor(draw.shape((1, 5), 600), dtype)
    axes = range(-draw.integer(1, x.ndim), 0)
    size, stride, gap = ([draw.integer(1, most) for _ in axes] for most in (3, 3, 2))
    pads = [(draw.integer(0, 4), draw.integer(4, 5) if x.shape[k] < 5 else 0) for k in axes]
    padded = np.pad(x, [(0, 0)] * (x.ndim - len(axes)) + pads, constant_values=identity)
    spans = [(k - 1) * d + 1 for k, d in zip(size, gap, strict=True)]
    boxes = sliding_window_view(padded, spans, axes)[..., *(np.s_[::k] for k in stride + gap)]
    expected = reference.reduce(boxes, tuple(axes), "f8" if result == "f4" else result)
    options = {"stride": stride, "padding": pads, "dilation": gap, "dtype": np.dtype(result)}
    found = ops.reduce_window(
        function, x, identity, size, **options, out=draw.out(expected.shape, result)
    )
    assert_close(found, expected, result)


@pytest.mark.parametrize("size", [4, 100])
def test_maxima_keep_nans_and_infinities_as_pytorch_does(device, size):
    x = np.full((1, 4, size), -np.inf, "f4")
    x[0, 1, 1], x[0, 1, 2], x[0, 1, 3] = np.nan, 9, np.nan
    x[0, 2, 1:3], x[0, 3, 1:3] = np.inf, (-0.0, 0.0)
    values, indices = ops.max_pool1d(x, size, return_indices=True)
    assert indices.ravel().tolist() == [0, 3, 1, 1]
    for found in values, ops.max_pool1d(x, size):
        np.testing.assert_array_equal(found.ravel(), [-np.inf, np.nan, np.inf, 0])


def test_integers_are_never_beaten_by_padding(device):
    x = np.int8([[-128, -128, -7, -128]])
    values, indices = ops.max_pool1d(x, 2, padding=1, return_indices=True)
    assert (values.tolist(), indices.tolist()) == ([[-128, -7, -128]], [[0, 2, 3]])


def test_a_window_that_misses_the_input_has_no_index_and_no_gradient(device):
    options = {"kernel_size": 2, "padding": 1, "dilation": 3}
    values, indices = ops.max_pool1d(np.float32([[1, 2]]), **options, return_indices=True)
    assert (values.tolist(), indices.tolist()) == ([[-np.inf]], [[-1]])
    assert ops.max_pool_backward(np.float32([[5]]), indices, 2, **options).tolist() == [[0, 0]]


@pytest.mark.parametrize("index", [0, 4, -2, (1 << 32) + 2])
def test_an_index_outside_its_window_is_a_fault(device, index):
    with pytest.raises(cb.KernelFault, match="not in its own window"):
        ops.max_pool_backward(np.float32([1, 2]), np.array([0, index]), 4, 2)


def test_half_precision_is_summed_in_f32():
    assert ops.adaptive_avg_pool1d(np.full((1, 4096), 32, "f2"), 1).tolist() == [[32]]


def test_empty_tensors():
    assert ops.max_pool2d(np.empty((0, 3, 4, 4), "f4"), 2).shape == (0, 3, 2, 2)
    assert ops.adaptive_avg_pool2d(np.ones((3, 4, 5), "f4"), (0, None)).shape == (3, 0, 5)
    assert ops.adaptive_avg_pool_backward(np.ones((1, 0), "f4"), 2).tolist() == [[0, 0]]
    assert ops.reduce_window(add, np.ones(2, "f4"), 0, 3).shape == (0,)
    assert ops.reduce_window(least, np.ones(0, "i4"), 9, 2, padding=1).tolist() == [9]
    assert ops.reduce_window(add, np.array(3.0), 0, ()) == 3


def test_results_have_the_inputs_kind_and_order(device):
    x = torch.randn(2, 8, 6, 6).contiguous(memory_format=torch.channels_last)
    found = ops.max_pool2d(x, 2)
    assert found.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(found, F.max_pool2d(x, 2))
    if device.name != "cubins":
        found = ops.max_pool2d(cb.asarray(x.numpy()), 2)
        assert isinstance(found, cb.Array) and (found.numpy() == F.max_pool2d(x, 2).numpy()).all()


def test_out_may_be_the_input():
    x = np.arange(40, dtype="f4")
    assert ops.reduce_window(add, x, 0, 2, padding=[(1, 0)], out=x) is x
    assert x.tolist() == [0, *range(1, 79, 2)]


def test_a_users_function_is_checked():
    with pytest.raises(cb.KernelFault, match="zero"):
        ops.reduce_window(lambda a, b: a // b, np.int32([1, 0]), 1, 2)
    with pytest.raises(cb.CompileError, match="must be a float type"):
        ops.reduce_window(lambda a, b: a + b / 2, np.int32([1, 0]), 0, 2)


@pytest.mark.full
def test_addresses_and_products_past_32_bits():
    far = as_strided(np.empty((1 << 31) + 8, "u1"), (2, 4), (1 << 31, 1))
    far[...] = [[1, 2, 3, 4], [5, 0, 0, 9]]
    values, indices = ops.max_pool2d(far, 2, return_indices=True)
    assert (values.tolist(), indices.tolist()) == ([[5, 9]], [[4, 7]])
    x = np.random.default_rng(0).normal(size=(1, 100_003))
    expected = F.adaptive_avg_pool1d(as_torch(x), 50_001)
    assert_close(ops.adaptive_avg_pool1d(x, 50_001), expected, "f8")


@pytest.mark.full
def test_a_window_of_more_than_2_to_the_31_elements():
    x = np.broadcast_to(np.ones(32769, "u1"), (65536, 32769))
    assert ops.reduce_window(add, x, 0, x.shape, dtype=cb.i64).item() == 2147549184


X = np.ones((1, 2, 4, 4), "f4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.max_pool2d(X, 5), "does not fit"),
        (lambda: ops.max_pool2d(X, 0), "'kernel_size' must be an integer of at least 1"),
        (lambda: ops.max_pool2d(X, (2, 2, 2)), "one integer or 2"),
        (lambda: ops.max_pool2d(X, 2, padding=2), "at most half"),
        (lambda: ops.max_pool2d(X, 2, return_indices=True, out=X), "tuple of 2"),
        (lambda: ops.max_pool2d(X, 2, out=X), "'out' must be f32 of shape"),
        (lambda: ops.max_pool3d(X[0, 0], 2), "must end in 3 axes"),
        (lambda: ops.adaptive_max_pool1d(X[..., :0], 2), "not empty"),
        (lambda: ops.avg_pool2d(X.astype("i4"), 2), "must hold floats"),
        (lambda: ops.avg_pool2d(X, 2, divisor_override=0), "must not be 0"),
        (lambda: ops.avg_pool_backward(X, (4, 4), 2), r"ends in \(2, 2\)"),
        (lambda: ops.adaptive_avg_pool_backward(X, X.shape), "pooled axes"),
        (lambda: ops.adaptive_max_pool_backward(X, X, (4, 4)), "must be integers"),
        (lambda: ops.reduce_window(add, X, 0, (1,) * 5), "more axes"),
        (lambda: ops.reduce_window("add", X, 0, 1), "must be a function"),
        (lambda: ops.reduce_window(add, X, 0, 2, padding=(1, 1)), "'padding' must be"),
        (lambda: ops.reduce_window(add, X, -1, 2, dtype=cb.u8), "cannot hold"),
        (lambda: ops.reduce_window(add, X, 0, 2, dtype=cb.e2m1), "has arithmetic"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(cb.LaunchError, match=message):
        call()
