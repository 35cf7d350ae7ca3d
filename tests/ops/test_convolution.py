"""Convolutions and their gradients agree with PyTorch's, under every strategy."""

import dataclasses
import math
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided
from torch.nn import functional

import cubelet as cb
import cubins
from cubelet import ops
from cubelet.ops._convolution import blocked, boxes, direct, gathered, specialised, strategies
from cubelet.ops._convolution.correlation import Slide
from draws import BF16, FLOATS, INTEGERS, as_torch, assert_close, examples

STRATEGIES = {"direct": direct, "blocked": blocked, "gathered": gathered}
# These kernels are slow to compile. The `check` device has every case, and takes a GPU's paths.
on_the_cpu = pytest.mark.meant_for("cpu")
each_strategy = pytest.mark.parametrize(
    "strategy", ["direct", "gathered", pytest.param("blocked", marks=on_the_cpu)]
)


def channels_last(x):
    """Aligned, as a library's allocator leaves it."""
    moved = np.moveaxis(x, 1, -1)
    raw = np.empty(x.nbytes + 64, "u1")
    room = raw[-raw.ctypes.data % 64 :][: x.nbytes].view(x.dtype).reshape(moved.shape)
    room[...] = moved
    return np.moveaxis(room, -1, 1)


@dataclasses.dataclass
class Case:
    x: tuple
    w: tuple
    options: dict
    dtype: object
    lay_out: object

    def values(self, draw, shape):
        x = draw.values(shape, self.dtype)
        return self.lay_out(x) if len(shape) > 1 else draw.laid_out(x)

    def reference(self, x, w, bias=None):
        return getattr(functional, f"conv{len(self.w) - 2}d")(x, w, bias, **self.options)

    def gradients(self, draw):
        """Random x, w and dy, and PyTorch's dx and dw."""
        x, w = self.values(draw, self.x), self.values(draw, self.w)
        leaves = [as_torch(each).requires_grad_() for each in (x, w)]
        y = self.reference(*leaves)
        dy = self.values(draw, tuple(y.shape))
        return x, w, dy, *torch.autograd.grad(y, leaves, as_torch(dy))


def any_case(draw, dtypes=FLOATS, widths=(1, 2, 3, 4, 8, 9, 16, 20)):
    rank, groups = draw.integer(1, 3), draw.one_of([1, 1, 2, 5])
    most = [40, 9, 4][rank - 1]
    taps = [draw.one_of([1, 2, 3, 3, 9][: 6 - rank]) for _ in range(rank)]
    stride, dilation, padding = (
        [draw.one_of(options) for _ in taps] for options in ([1, 1, 2, 3], [1, 1, 2], [0, 1, 1, 3])
    )
    least = [
        max((t - 1) * d + 1 - 2 * p, 1) for t, d, p in zip(taps, dilation, padding, strict=True)
    ]
    channels, filters = draw.one_of(widths), draw.one_of(widths)
    x = draw.integer(1, 3), groups * channels, *(n + draw.integer(0, most) for n in least)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    lay_out = draw.one_of([np.ascontiguousarray, channels_last, draw.laid_out])
    return Case(x, (groups * filters, channels, *taps), options, draw.one_of(dtypes), lay_out)


def check_forward(draw, case):
    x, w = case.values(draw, case.x), case.values(draw, case.w)
    bias = case.values(draw, case.w[:1]) if draw.flag() else None
    expected = case.reference(*(as_torch(v) for v in (x, w, bias) if v is not None))
    out = draw.out(tuple(expected.shape), case.dtype) if draw.flag() else None
    found = getattr(ops, f"conv{len(case.w) - 2}d")(x, w, bias, **case.options, out=out)
    assert out is None or found is out
    assert_sums_close(found, expected, case.dtype, math.prod(case.w[1:]))


def check_input_gradient(draw, case):
    _, w, dy, expected, _ = case.gradients(draw)
    out = draw.out(case.x, case.dtype) if draw.flag() else None
    found = ops.conv_backward_input(case.x, w, dy, **case.options, out=out)
    assert_sums_close(found, expected, case.dtype, case.w[0] * math.prod(case.w[2:]))


def check_weight_gradient(draw, case):
    x, _, dy, _, expected = case.gradients(draw)
    out = draw.out(case.w, case.dtype) if draw.flag() else None
    found = ops.conv_backward_weight(x, case.w, dy, **case.options, out=out)
    assert_sums_close(found, expected, case.dtype, dy.size // case.w[0])


def assert_sums_close(found, expected, dtype, terms):
    """Added one by one, n terms of size 1 have partial sums near sqrt(n), and n roundings."""
    assert_close(found, expected.numpy(), dtype, 4 + 2 * math.sqrt(terms), math.sqrt(terms))


@pytest.fixture
def use(monkeypatch, device):
    def force(name):
        if name == "blocked" and device.max_shared_bytes < 1 << 18:
            pytest.skip("it is for a CPU's cache")
        module = STRATEGIES[name]
        monkeypatch.setattr(strategies, "_for_pixels", lambda _: module.forward)
        monkeypatch.setattr(strategies, "_for_weights", lambda _: module.weight_gradient)

    return force


@examples(2)
@each_strategy
def test_each_strategy_convolves(device, draw, use, strategy):
    use(strategy)
    check_forward(draw, any_case(draw))


@pytest.mark.full
@on_the_cpu
@each_strategy
def test_each_strategy_gives_the_input_gradient(device, draw, use, strategy):
    use(strategy)
    check_input_gradient(draw, any_case(draw))


@each_strategy
def test_each_strategy_gives_the_weight_gradient(device, draw, use, strategy):
    use(strategy)
    check_weight_gradient(draw, any_case(draw))


@on_the_cpu
@examples(2)
def test_transposed_convolutions(device, draw):
    case = any_case(draw)
    y = case.reference(torch.zeros(case.x), torch.zeros(case.w))
    steps = map(max, case.options["stride"], case.options["dilation"])
    options = {**case.options, "output_padding": [draw.integer(0, step - 1) for step in steps]}
    options["padding"] = [
        min(n, (taps - 1) // 2) for n, taps in zip(options["padding"], case.w[2:], strict=True)
    ]
    tensors = [case.values(draw, shape) for shape in (tuple(y.shape), case.w, case.x[1:2])]
    name = f"conv_transpose{len(case.w) - 2}d"
    expected = getattr(functional, name)(*map(as_torch, tensors), **options)
    found = getattr(ops, name)(*tensors, **options, out=draw.out(tuple(expected.shape), case.dtype))
    assert_sums_close(found, expected, case.dtype, case.w[0] * math.prod(case.w[2:]))


PADDED = {"padding": 1}
NETWORK_LAYERS = {
    "depthwise": ((2, 40, 9, 11), (40, 1, 3, 3), {"padding": 1, "groups": 40}, channels_last),
    "long signal": ((1, 1, 9000), (1, 1, 9), {"padding": "same"}, np.ascontiguousarray),
    "stem": ((1, 3, 30, 31), (16, 3, 7, 7), {"stride": 2, "padding": 3}, channels_last),
    "deep and wide": ((1, 128, 2, 3), (390, 128, 3, 3), PADDED, np.ascontiguousarray),
    "many pixels": ((2, 8, 24, 25), (16, 8, 3, 3), PADDED, channels_last),
}


@pytest.mark.full
@on_the_cpu
@pytest.mark.parametrize("layer", NETWORK_LAYERS)
def test_layers_of_several_tiles_and_parts(device, draw, layer):
    *shapes, lay_out = NETWORK_LAYERS[layer]
    check_forward(draw, Case(*shapes, "f4", lay_out))
    if layer != "deep and wide":
        check_weight_gradient(draw, Case(*shapes, "f4", lay_out))


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_the_largest_gathered_tile(draw, monkeypatch, dtype):
    plans = gathered._plans
    monkeypatch.setattr(gathered, "_plans", lambda *given: [next(plans(*given))])
    with cb.device("check"):
        check_forward(draw, Case((1, 8, 12, 12), (136, 8, 2, 2), PADDED, dtype, channels_last))


BLOCKED_LAYERS = {
    "more taps than a word has bits": ((2, 2, 11, 12), (3, 2, 7, 9), {"padding": (8, 4)}),
    "a tap in two blocks": ((1, 100, 4, 5), (20, 100, 3, 3), {"padding": 2, "dilation": (1, 2)}),
    "several tiles of rows": ((3, 3, 20, 21), (40, 3, 3, 3), PADDED),
    "an empty part": ((1, 520, 2, 2), (8, 520, 2, 2), PADDED),
}


@on_the_cpu
@pytest.mark.parametrize("layer", BLOCKED_LAYERS)
def test_strips_skip_the_padding(device, draw, use, layer):
    use("blocked")
    check_forward(draw, Case(*BLOCKED_LAYERS[layer], "f4", channels_last))


ENGINE_LAYERS = {
    "along lines": ((1, 72, 3, 70), (72, 72, 2, 3), {"padding": (0, 2), "dilation": (1, 2)}),
    "along the batch": ((64, 64, 3, 5), (64, 64, 3, 3), {"stride": 2, "padding": 1}),
    "along columns": ((1, 32, 64, 5), (8, 32, 3, 2), {"stride": (1, 2), "padding": 1}),
    "boxes on three axes": ((4, 32, 7, 3), (24, 32, 3, 3), PADDED),
    "by phases": ((2, 64, 12, 8), (16, 64, 3, 2), {"stride": (3, 2), "padding": (2, 1)}),
    "a signal by phases": ((3, 32, 48), (8, 32, 3), {"stride": 2, "padding": 3, "dilation": 3}),
    "one signal": ((1, 64, 100), (64, 64, 3), PADDED),
    "pointwise": ((3, 64, 5, 9), (264, 64, 1, 1), {}),
    "grouped": ((1, 64, 50), (48, 32, 3), {"groups": 2, "padding": "same"}),
    "volume": ((1, 32, 2, 2, 40), (32, 32, 2, 1, 2), PADDED),
}


def calls_of(monkeypatch, module, name):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: calls.append(real(*given)))
    return calls


@pytest.mark.parametrize(
    "layer",
    [pytest.param(n, marks=[pytest.mark.full] * (k > 0)) for k, n in enumerate(ENGINE_LAYERS)],
)
def test_the_copy_engine_gathers_patches(draw, monkeypatch, layer):
    calls = calls_of(monkeypatch, specialised, "forward")
    lay_out = np.ascontiguousarray if layer in ("grouped", "along columns") else channels_last
    with cb.device("check"):
        check_forward(draw, Case(*ENGINE_LAYERS[layer], draw.one_of(["f2", BF16]), lay_out))
    assert len(calls) == 1


@pytest.mark.parametrize("layer", ENGINE_LAYERS)
def test_a_card_convolves_the_same_layers(cuda, draw, layer):
    check_forward(draw, Case(*ENGINE_LAYERS[layer], BF16, channels_last))


def with_any_plan(draw, monkeypatch):
    """A layer for the copy engine, which then gets one of all the plans that it could."""
    rank, groups = draw.one_of([(1, 1), (1, 2), (2, 1), (2, 1), (2, 3), (3, 1)])
    taps, stride, dilation = (
        [draw.one_of(options) for _ in range(rank)] for options in ([1, 2, 3, 3], [1, 1, 2], [1, 2])
    )
    channels, filters = (8 * draw.integer(1, 10) for _ in range(2))
    x = draw.integer(1, 3), groups * channels, *(draw.integer(3, 9 - rank) for _ in taps)
    options = {"stride": stride, "padding": draw.integer(1, 2), "dilation": dilation}
    plans, seed = boxes._plans, draw.integer(0, 1 << 30)
    processors = draw.one_of([1, 5, 132])
    monkeypatch.setattr(boxes, "processors", lambda _: processors)
    monkeypatch.setattr(boxes, "are_full_enough", lambda _: True)
    monkeypatch.setattr(boxes, "choose", lambda of: random.Random(seed).choice(list(plans(of))))
    w = groups * filters, channels, *taps
    return Case(x, w, options | {"groups": groups}, BF16, channels_last)


@examples(2)
def test_any_plan_for_the_copy_engine_is_right(draw, monkeypatch):
    case, calls = with_any_plan(draw, monkeypatch), calls_of(monkeypatch, specialised, "forward")
    with cb.device("check"):
        draw.one_of([check_forward, check_input_gradient])(draw, case)
    assert calls


@examples(40)
def test_any_plan_is_right_on_a_card(cuda, draw, monkeypatch):
    case = with_any_plan(draw, monkeypatch)
    draw.one_of([check_forward, check_forward, check_input_gradient])(draw, case)


def check_held_weights(draw, monkeypatch):
    """Three cubes would each meet both tiles of filters."""
    plan = boxes.Plan((1, 8, 8), (0, 1, 2), 16, 16, 3, False, held_steps=4)
    monkeypatch.setattr(boxes, "processors", lambda _: 3)
    monkeypatch.setattr(boxes, "choose", lambda _: plan)
    check_forward(draw, Case((3, 24, 7, 9), (24, 24, 3, 2), PADDED, BF16, channels_last))


def test_a_cube_holds_its_weights_for_all_its_tasks(draw, monkeypatch):
    calls = calls_of(monkeypatch, specialised, "forward")
    with cb.device("check"):
        check_held_weights(draw, monkeypatch)
    assert calls


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(("channels", "filters", "side"), [(24, 24, 3), (48, 72, 7), (904, 16, 1)])
def test_weights_are_held_only_where_they_can_be(groups, channels, filters, side):
    room, slides = (227 << 10) - boxes._SPARE_BYTES, (Slide(1, 1, 0),) * 2
    sizes = groups, channels, filters
    of = boxes.Problem((16, 112, 112), (side, side), slides, False, *sizes, 132, room)
    held = [plan for plan in boxes._plans(of) if plan.held_steps]
    assert bool(held) == (groups == 1)
    for plan in held:
        weights = plan.held_steps * len(plan.shifts) * plan.columns
        assert (weights + plan.stages * 2 * math.prod(plan.patch)) * plan.depth * 2 <= room
        assert (plan.held_steps + plan.stages) * 16 <= 1024
        assert boxes.cubes(of, plan) % boxes.tasks(of, plan)[-1] == 0
    assert channels > 24 or bool(boxes.choose(of).held_steps) == (groups == 1)


def test_a_card_holds_its_weights_too(cuda, draw, monkeypatch):
    check_held_weights(draw, monkeypatch)


@pytest.mark.full
def test_the_copy_engine_takes_each_phase_of_a_transpose(draw, monkeypatch):
    calls = calls_of(monkeypatch, specialised, "forward")
    with cb.device("check"):
        check_input_gradient(draw, Case(*ENGINE_LAYERS["along the batch"], BF16, channels_last))
    assert len(calls) == 4


@pytest.mark.full
def test_hopper_gets_its_own_instructions(draw, monkeypatch):
    hopper, codes = cubins.device("cuda-sm90"), []
    build = hopper._program
    monkeypatch.setattr(
        hopper, "_program", lambda f: codes.append(hopper._target.code(f)) or build(f)
    )
    monkeypatch.setattr(boxes, "choose", lambda _: boxes.Plan((32, 1, 2), (0,), 256, 64, 4, False))
    case = Case((64, 64, 1, 2), (256, 64, 3, 3), PADDED, BF16, channels_last)
    x, w = case.values(draw, case.x), case.values(draw, case.w)
    with hopper:
        found = ops.conv2d(x, w, padding=1, out=case.values(draw, (64, 256, 1, 2)))
    assert_sums_close(found, case.reference(as_torch(x), as_torch(w)), BF16, 576)
    (code,) = codes
    copies = "cp.async.bulk.tensor.4d.shared", "cp.async.bulk.tensor.4d.global"
    assert all(each in code for each in ("m64n256k16", "setmaxnreg", *copies))
    assert "fence.proxy.async.global" not in code


@pytest.mark.full
@on_the_cpu
@each_strategy
def test_integers_wrap(device, draw, use, strategy):
    use(strategy)
    dtype = draw.one_of(INTEGERS)
    x, w, bias = (draw.tensor(shape, dtype) for shape in ((2, 5, 12), (6, 5, 3), (6,)))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1)]), 3, 2)
    expected = np.einsum("ncpt,oct->nop", windows, w) + bias[:, None]
    assert_close(ops.conv1d(x, w, bias, padding=1), expected, dtype)


@on_the_cpu
@each_strategy
def test_halves_sum_in_f32_and_a_nan_reaches_only_its_own_pixels(device, use, strategy):
    use(strategy)
    x, w = np.full((2, 8, 9), 300, "f2"), np.full((10, 4, 3), 300, "f2")
    x[0, 0, 0], x[1, 6, 8], w[:, :2] = np.nan, np.inf, -300
    expected = functional.conv1d(as_torch(x), as_torch(w), padding=1, groups=2)
    np.testing.assert_array_equal(ops.conv1d(channels_last(x), w, padding=1, groups=2), expected)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_named_padding_without_a_batch(draw, padding):
    x, w = draw.tensor((2, 7, 9)), draw.tensor((3, 2, 2, 4))
    leaves = [as_torch(each).requires_grad_() for each in (x, w)]
    options = {"padding": padding, "dilation": (3, 1)}
    expected = functional.conv2d(*leaves, **options)
    y = ops.conv2d(x, w, **options)
    assert_sums_close(y, expected.detach(), "f4", 16)
    dx, dw = torch.autograd.grad(expected, leaves, as_torch(y))
    assert_close(ops.conv_backward_input(x.shape, w, y, **options), dx, "f4", 16)
    assert_close(ops.conv_backward_weight(x, w.shape, y, **options), dw, "f4", 16)


def test_empty_tensors(device):
    w, bias = np.ones((2, 3, 2), "f4"), np.float32([5, 7])
    none = np.ones((0, 3, 4), "f4")
    assert ops.conv1d(none, w).shape == (0, 2, 3)
    assert ops.conv1d(np.ones((1, 3, 4), "f4"), w[:0]).shape == (1, 0, 3)
    assert ops.conv1d(np.ones((3, 0), "f4"), w, bias, padding=1).tolist() == [[5], [7]]
    assert ops.conv1d(np.ones((0, 2), "f4"), w[:, :0], bias).tolist() == [[5], [7]]
    assert ops.conv_backward_input(none.shape, w, np.ones((0, 2, 3), "f4")).shape == none.shape
    out = np.ones_like(w)
    assert not ops.conv_backward_weight(none, w.shape, np.ones((0, 2, 3), "f4"), out=out).any()


def test_positions_that_no_tap_reaches_get_the_bias(device):
    x, w = np.float32([[1, 2]]), np.float32([[[10]]])
    found = ops.conv_transpose1d(x, w, np.float32([3]), stride=3, output_padding=1)
    assert found.tolist() == [[13, 3, 3, 23, 3]]


def test_an_output_may_be_the_input():
    x = np.arange(6, dtype="f4")[None]
    assert ops.conv1d(x, np.ones((1, 1, 3), "f4"), padding=1, out=x) is x
    assert x.tolist() == [[1, 3, 6, 9, 12, 9]]


@pytest.mark.full
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_pytorch_tensors_keep_their_memory_format(draw, memory_format):
    x, w = (torch.from_numpy(draw.values(shape)) for shape in ((3, 3, 6, 7), (5, 3, 3, 3)))
    x = x.contiguous(memory_format=memory_format)[1:]
    y = ops.conv2d(x, w, padding=1)
    assert_sums_close(y.numpy(), functional.conv2d(x.double(), w.double(), padding=1), "f4", 27)
    dx, dw = ops.conv_transpose2d(y, w, padding=1), ops.conv_backward_weight(x, w.shape, y, 1, 1)
    assert all(each.is_contiguous(memory_format=memory_format) for each in (y, dx, dw))


@pytest.mark.full
def test_arrays_stay_on_their_device(device, draw):
    x, w = channels_last(draw.values((2, 5, 9))), draw.values((5, 6, 4))
    found = ops.conv_transpose1d(cb.asarray(x), cb.asarray(w), stride=2)
    assert isinstance(found, cb.Array) and found.device is device
    expected = functional.conv_transpose1d(as_torch(x), as_torch(w), stride=2)
    assert_sums_close(found.numpy(), expected, "f4", 10)


@pytest.mark.full
@pytest.mark.parametrize("channels", [1, 8])
def test_elements_that_are_far_apart(draw, channels):
    room = np.empty((1 << 31) + 1000, "i1")
    x = as_strided(room, (2, channels, 20), (1 << 31, 20, 1))
    x[...] = draw.values(x.shape, "i1")
    w, near = draw.values((channels, channels, 3), "i1"), x.copy()
    y = ops.conv1d(near, w, padding=1)
    np.testing.assert_array_equal(ops.conv1d(x, w, padding=1), y)
    gradients = (ops.conv_backward_weight(each, w.shape, y, padding=1) for each in (x, near))
    np.testing.assert_array_equal(*gradients)


@pytest.mark.full
def test_a_result_of_more_than_two_billion_elements():
    filters = 32
    length = (1 << 31) // filters + 5
    x = np.broadcast_to(np.int8(1), (1, 1, length))
    y = ops.conv1d(x, np.ones((filters, 1, 2), "i1"), padding="same")
    assert y[0, :, -3:].tolist() == [[2, 2, 1]] * filters and y[..., :-1].min() == 2 == y.max()


REPEAT = """
import hashlib, numpy as np
from cubelet import ops
x = np.random.default_rng(0).normal(size=(2, 30, 30, 9)).astype("f4").transpose(0, 3, 1, 2)
found = [ops.conv_backward_weight(x, (9, 9 // g, 3, 3), x, 1, 1, 1, g) for g in (1, 9)]
found.append(ops.conv2d(x[:1, :, :9], found[0], padding=1))
print(hashlib.sha256(b"".join(each.tobytes() for each in found)).hexdigest())
"""


@pytest.mark.full
def test_the_bits_do_not_depend_on_the_threads():
    command = [sys.executable, "-c", REPEAT]
    runs = (
        subprocess.check_output(command, env={**os.environ, "CUBELET_THREADS": n}) for n in "17"
    )
    assert len(set(runs)) == 1


X, W, Y = np.ones((2, 4, 6), "f4"), np.ones((6, 4, 3), "f4"), np.ones((2, 6, 4), "f4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.conv1d([1.0], W), "'input' must be a tensor"),
        (lambda: ops.conv2d(X, W), "'weight' must have 4 axes"),
        (lambda: ops.conv1d(X[0, 0], W), "it needs 3 axes, or 2 with no batch"),
        (lambda: ops.conv1d(X, W, groups=2), "it needs 8 channels"),
        (lambda: ops.conv1d(X, W, groups=4), "4 groups do not divide"),
        (lambda: ops.conv1d(X, W, groups=0), "'groups' must be an integer of at least 1"),
        (lambda: ops.conv1d(X, W[..., :0]), "1 to 3 of taps"),
        (lambda: ops.conv1d(X, W, X[0, :, 0]), r"'bias' must have the shape \(6,\)"),
        (lambda: ops.conv1d(X, W, stride=0), "'stride' must be an integer of at least 1"),
        (lambda: ops.conv1d(X, W, stride=(1, 1)), "one integer or 1, not"),
        (lambda: ops.conv1d(X, W, stride=1 << 70), "'stride' must be less than"),
        (lambda: ops.conv1d(X, W, dilation=1.0), "'dilation' must be an integer"),
        (lambda: ops.conv1d(X, W, dilation=3), r"spans \(7,\) does not fit"),
        (lambda: ops.conv1d(X, W, padding=-1), "'padding' must be an integer of at least 0"),
        (lambda: ops.conv1d(X, W, padding="full"), "'same' or 'valid'"),
        (lambda: ops.conv1d(X, W, padding="same", stride=2), "needs a stride of 1"),
        (lambda: ops.conv1d(X, W.astype("f8")), "one type, not f32, f64"),
        (lambda: ops.conv1d(X > 0, W > 0), "not bool"),
        (lambda: ops.conv1d(X, W, out=X), r"'out' must be f32 of shape \(2, 6, 4\)"),
        (lambda: ops.conv1d(X, W, out=as_strided(Y, Y.shape, (0, 4, 4))), "overlaps itself"),
        (lambda: ops.conv_transpose1d(X, W), "it needs 6 channels"),
        (lambda: ops.conv_transpose1d(Y, W, padding="same"), "'padding' must be an integer"),
        (lambda: ops.conv_transpose1d(Y, W, padding=3), r"a result of size \(0,\)"),
        (lambda: ops.conv_transpose1d(Y, W, output_padding=1), "less than the stride"),
        (lambda: ops.conv_backward_input((2, 4, 7), W, Y), "'grad_output' must have"),
        (lambda: ops.conv_backward_weight(X, (6, 4), Y), "1 to 3 of taps"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(cb.LaunchError, match=message):
        call()
