"""Tensor layouts, their windows and their boundaries."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import cubelet as cb

RECORDED = json.loads(Path(__file__).with_name("recorded_windows.json").read_text())["cases"]
MODES = {"edge": "edge", "wrap": "wrap", "reflect": "reflect", -7: "constant"}


@cb.kernel
def load_window(x, window, out, permute: cb.Comptime, scope: cb.Comptime):
    cb.Matrix.load(x, window, (16, 16), permute=permute, scope=scope).store(out)


@cb.kernel
def store_window(x, window, out, permute: cb.Comptime, scope: cb.Comptime):
    cb.Matrix.load(x, shape=(16, 16), scope=scope).store(out, window, permute)


@pytest.mark.parametrize("scope", ["plane", "cube"])
@pytest.mark.parametrize("case", RECORDED, ids=range(len(RECORDED)))
def test_a_window_gives_what_tensor_addressing_hardware_gave(device, case, scope):
    layout = cb.TensorLayout(case["shape"], case["strides"], case["boundary"])
    window = layout.slice(case["offsets"], case["slice"])
    permute, planes = (
        case["permute"] and tuple(case["permute"]),
        cb.planes(1 if scope == "plane" else 4),
    )
    if case["op"] == "load":
        out = np.full((16, 16), np.nan, "f4")
        load_window[1, planes](np.arange(1024, dtype="f4"), window, out, permute, scope)
    else:
        out, x = np.full(1024, np.nan, "f4"), np.arange(256, dtype="f4").reshape(16, 16)
        store_window[1, planes](x, window, out, permute, scope)
        assert np.isnan(out[256:]).all()
    np.testing.assert_array_equal(out.ravel()[:256], np.array(case["result"], "f4"))


@pytest.mark.parametrize("boundary", MODES)
@pytest.mark.parametrize("shape", [(5,), (1, 3), (2, 1, 3), (2, 3, 1, 2, 2)], ids=str)
def test_a_read_is_what_padding_gives(device, shape, boundary):
    @cb.kernel
    def pad(x, out):
        start = (-4,) * x.ndim
        out[cb.coords()] = x.layout(boundary).slice(start, out.shape).read(x, cb.coords())

    x = np.arange(np.prod(shape) * 2, dtype="i4").reshape(*shape, 2)[::-1, ..., 1]
    width = [(4, 7)] * 2 + [(4, 0)] * 3
    options = {"constant_values": -7} if boundary == -7 else {}
    expected = np.pad(x, width[: x.ndim], MODES[boundary], **options)
    out = np.zeros_like(expected)
    pad.over(out.shape)(x, out)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("permute", [(0, 1, 2), (2, 0, 1), (1, 2, 0)], ids=str)
def test_a_matrix_is_the_permuted_window_reshaped(device, permute):
    @cb.kernel
    def there_and_back(x, out, back):
        window = x.layout().slice((1, 0, 2), (2, 8, 16)).slice((0, 1, 1), (4, 4, 32))
        matrix = cb.Matrix.load(x, window, (32, 16), permute=permute)
        matrix.store(out)
        matrix.store(back, window, permute)

    x = np.random.default_rng(0).random((6, 5, 40), "f4")
    out, back, inside = np.zeros((32, 16), "f4"), np.zeros_like(x), np.s_[1:5, 1:5, 3:35]
    there_and_back[1, cb.planes(1)](x, out, back)
    np.testing.assert_array_equal(out, x[inside].transpose(permute).reshape(32, 16))
    np.testing.assert_array_equal(back[inside], x[inside])
    assert np.count_nonzero(back) == out.size


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (cb.TensorLayout((16, 16), (17, 1)), "reaches outside 'x'"),
        (cb.TensorLayout((16, 16), (-16, 1)), "reaches outside 'x'"),
        (cb.TensorLayout((15, 16), boundary="undefined"), "is left, though"),
        (cb.TensorLayout((0, 16), boundary="wrap"), "has no element to give"),
    ],
)
def test_a_stray_address_or_a_broken_promise_is_a_fault(device, layout, message):
    x, out = np.ones(256, "f4"), np.zeros((16, 16), "f4")
    with pytest.raises(cb.KernelFault, match=message):
        load_window[1, cb.planes(1)](x, layout.slice((0, 0), (16, 16)), out, None, "plane")


def test_a_store_never_leaves_the_tensor(device):
    whole, window = np.zeros(400, "f4"), cb.TensorLayout((16, 16)).slice((0, 0), (16, 16))
    with pytest.raises(cb.KernelFault, match="reaches outside 'out'"):
        store_window[1, cb.planes(1)](np.ones((16, 16), "f4"), window, whole[:100], None, "plane")
    assert not whole[100:].any()


@pytest.mark.parametrize("sizes", [(4, 4), (1, 1), (0, 16)])
def test_a_store_to_a_window_of_the_wrong_size_stays_in_the_tensor(device, sizes):
    whole, window = np.zeros(400, "f4"), cb.TensorLayout((4, 4)).slice((0, 0), sizes)

    @cb.kernel
    def fill(out, window):
        cb.Matrix.full((16, 16), 1, cb.f32).store(out, out.layout().slice((0, 0), window.sizes))

    with pytest.raises(cb.KernelFault, match="cannot be a matrix"):
        fill[1, cb.planes(1)](whole[:16].reshape(4, 4), window)
    assert not whole[16:].any()


def test_a_wide_index_is_not_cut_short(device):
    @cb.kernel
    def look(x, at, out, boundary: cb.Comptime):
        out[cb.ABSOLUTE_POS] = x.layout(boundary).read(x, (at[cb.ABSOLUTE_POS],))

    x, at, out = np.arange(5, dtype="i4"), np.array([2**32 + 3, 3 - 2**32, 3]), np.zeros(3, "i4")
    for boundary, expected in (-1, [-1, -1, 3]), ("edge", [4, 0, 3]):
        look.over(3)(x, at, out, boundary)
        assert out.tolist() == expected
    with pytest.raises(cb.KernelFault, match="does not fit"):
        look.over(3)(x, at, out, "wrap")


def test_a_window_of_the_wrong_size_is_a_fault(device):
    x, window = np.ones((16, 16), "f4"), cb.TensorLayout((16, 16)).slice((0, 0), (8, 16))
    with pytest.raises(cb.KernelFault, match="window of 128 elements"):
        load_window[1, cb.planes(1)](x, window, x.copy(), None, "plane")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cb.TensorLayout((2,) * 6), "rank 1 to 5, not 6"),
        (lambda: cb.TensorLayout(()), "rank 1 to 5, not 0"),
        (lambda: cb.TensorLayout((2, -1)), "cannot be negative"),
        (lambda: cb.TensorLayout((2, 2.5)), "must be integers"),
        (lambda: cb.TensorLayout((2, 2), (1,)), "rank 2, but got 1 strides"),
        (lambda: cb.TensorLayout((2, 2), boundary="mirror"), "a boundary is a number or"),
        (lambda: cb.TensorLayout((2, 2)).slice((0,), (1, 1)), "rank 2, but got 1 offsets"),
    ],
)
def test_a_bad_layout_is_refused_on_the_host_and_in_a_kernel(make, message):
    @cb.kernel
    def build():
        make()

    with pytest.raises(cb.LaunchError, match=message):
        make()
    with pytest.raises(cb.CompileError, match=message):
        build.over(1)()


def test_a_layout_pickles():
    window = cb.TensorLayout((3, 4), (8, 2), "wrap").slice((1, -2), (16, 16))
    assert pickle.loads(pickle.dumps(window)) == window
