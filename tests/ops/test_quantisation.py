"""Quantised tensors and their products, against NumPy and ml_dtypes."""

import dataclasses
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import cubelet as cb
import cubins
from cubelet import ops
from cubelet.ops._launching import kernel_for
from cubelet.ops._quantisation import blocks, fed, linear, streamed, tiled
from cubelet.ops._quantisation.formats import FORMATS
from cubelet.ops._quantisation.weights import Weights
from cubelet.ops._recipes import Recipes
from draws import BF16, FLOATS, examples

E4M3, E2M1 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float4_e2m1fn)
UE8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
LARGEST = {"int8": 127, "int4": 7, "e4m3": 448, "e2m1": 6}
STORED = {"int8": "i1", "int4": "u1", "e4m3": E4M3, "e2m1": "u1"}
SCALES = [np.dtype(each) for each in ("f4", "f2", BF16, UE8M0)]
each_format = pytest.mark.parametrize("format", LARGEST)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def elements_of(q):
    """As f32, in the tensor's own shape."""
    if q.format in ("int8", "e4m3"):
        return q.values.astype("f4")
    pairs = np.moveaxis(np.atleast_1d(q.values), q.axis, -1)
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])
    codes = codes[..., : (q.shape or (1,))[q.axis]].copy()
    found = codes.view(E2M1).astype("f4") if q.format == "e2m1" else (codes ^ 8).astype("f4") - 8
    return np.moveaxis(found, -1, q.axis).reshape(q.shape)


def scales_of(q):
    """As f32, for each element."""
    scales = q.scales.astype("f4")
    if q.block_size is None:
        return scales
    return scales.take(np.arange(q.shape[q.axis]) // q.block_size, q.axis)


def numbers_of(q):
    return np.asarray(elements_of(q) * scales_of(q))


def nearest(quotients, format):
    clipped = np.clip(quotients, -LARGEST[format], LARGEST[format])
    if format != "e4m3":
        clipped = np.nan_to_num(clipped)
    small = {"e4m3": E4M3, "e2m1": E2M1}.get(format)
    return (np.rint(clipped) if small is None else clipped.astype(small)).astype("f4")


def expected_scales(x, q):
    sizes, dtype, largest = np.abs(x.astype("f4")), q.scales.dtype, LARGEST[q.format]
    if q.block_size is None:
        top = sizes.max(initial=0)
    else:
        top = np.maximum.reduceat(sizes, range(0, x.shape[q.axis], q.block_size), q.axis)
    if dtype == UE8M0:
        powers = np.floor(np.log2(top.astype("f8"))) - np.floor(np.log2(largest))
        scales = 2.0 ** np.clip(powers, -127, 127)
    else:
        exact = np.clip(top / np.float32(largest), 2.0**-126, float(ml_dtypes.finfo(dtype).max))
        scales = np.asarray(exact).astype(dtype)
        scales = np.where(
            scales.astype("f4") < exact, np.nextafter(scales, dtype.type("inf")), scales
        )
    return np.where(np.isfinite(top), scales.astype("f8"), np.nan)


def assert_quantised(x, q, device, *, chosen=True):
    """Exactly, but that a graphics driver's division may be 2.5 ulp out."""
    rough = device.name.startswith(("vulkan", "webgpu")) and q.scales.dtype != UE8M0
    assert (q.shape, q.values.dtype) == (x.shape, STORED[q.format])
    if chosen:
        step = max(float(ml_dtypes.finfo(q.scales.dtype).eps), 3 * 2.0**-23) if rough else 0
        np.testing.assert_allclose(q.scales.astype("f8"), expected_scales(x, q), step)
    quotients, found = x.astype("f4") / scales_of(q), elements_of(q)
    if rough:
        either = [nearest(quotients * np.float32(1 + k * 2.0**-21), q.format) for k in (-1, 1)]
        quotients = np.where((found == either[0]) | (found == either[1]), found, quotients)
    np.testing.assert_array_equal(found, nearest(quotients, q.format))


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(found.astype("f8"), expected.astype("f8"))


def varied(draw, shape, dtype):
    """Numbers whose sizes differ enough for blocks to have different scales."""
    return np.asarray(draw.values(shape) * 2.0 ** draw.random.integers(-6, 6, shape)).astype(dtype)


def drawn(draw, shape, format, block_size, axis=-1, scale_dtype=None):
    """A record of random codes and scales, with random strides."""
    blank = ops.Quantized(*parts(shape, format, block_size, axis), shape, format, block_size, axis)
    codes = draw.values(blank.values.shape, "u1")
    codes = np.where(codes & 0x7F == 0x7F, 1, codes) if format == "e4m3" else codes
    scales = draw.random.uniform(0.1, 4, blank.scales.shape) / LARGEST[format]
    scales = np.asarray(scales).astype(scale_dtype or draw.one_of(SCALES))
    values = codes.view(blank.values.dtype)
    return dataclasses.replace(blank, values=draw.laid_out(values), scales=draw.laid_out(scales))


def parts(shape, format, block_size, axis):
    def grouped(size):
        return [-(-n // size) if k == axis % len(shape) else n for k, n in enumerate(shape)]

    values = np.zeros(grouped(2 if format in ("int4", "e2m1") else 1), STORED[format])
    return values, np.ones(() if block_size is None else grouped(block_size), "f4")


@each_format
@examples(2)
def test_quantising_gives_the_nearest_elements(format, draw, device):
    shape, block_size = draw.shape(), draw.one_of([None, 2, 6, 16, 32, 1001])
    x, axis = draw.laid_out(varied(draw, shape, draw.one_of(FLOATS))), draw.axis(shape)
    values, scales = parts(shape, format, block_size, axis)
    scale_dtype = draw.one_of(SCALES)
    given = draw.out(values.shape, values.dtype), draw.out(scales.shape, scale_dtype)
    out = None
    if given[0] is not None and given[1] is not None:
        out = ops.Quantized(*given, shape, format, block_size, axis)
    q = ops.quantize(x, format, block_size=block_size, axis=axis, scale_dtype=scale_dtype, out=out)
    assert q.scales.dtype == scale_dtype and (out is None or q is out)
    assert_quantised(x, q, device)


@pytest.mark.parametrize(
    ("format", "held"), [*((format, True) for format in LARGEST), ("int4", False)]
)
def test_contiguous_blocks_are_quantised_by_each_strategy(format, held, draw, device, monkeypatch):
    if not held:
        monkeypatch.setattr(blocks, "_sharing", lambda *_: None)
    block_size = draw.one_of([32, 64, 256])
    x = varied(draw, (5, 3 * block_size + draw.one_of([0, 7, 16])), draw.one_of(FLOATS))
    q = ops.quantize(x, format, block_size=block_size, scale_dtype=draw.one_of(SCALES))
    assert_quantised(x, q, device)


@each_format
@examples(1)
def test_dequantising_multiplies_each_element_by_its_scale(format, draw, device):
    shape, dtype = draw.shape(), draw.one_of(FLOATS)
    q = drawn(draw, shape, format, draw.one_of([None, 2, 6, 16, 32, 1001]), draw.axis(shape))
    found = ops.dequantize(q, dtype=dtype, out=draw.out(shape, dtype))
    assert_same(found, numbers_of(q).astype(dtype))


@each_format
def test_every_code_is_read_exactly(format, device):
    values = np.arange(256, dtype="u1").view(STORED[format])
    q = ops.Quantized(values, np.ones((), "f4"), (512 if values.dtype == "u1" else 256,), format)
    found = ops.dequantize(q)
    assert_same(found, elements_of(q))
    assert (np.signbit(found) == np.signbit(elements_of(q)))[found == 0].all()


@pytest.mark.parametrize(("format", "scale_dtype"), list(zip(LARGEST, SCALES, strict=True)))
def test_zeros_stay_and_what_is_not_finite_spoils_only_its_block(format, scale_dtype, device):
    x = np.ones((7, 32), "f4") * np.float32([[0], [1], [1], [1], [1e-30], [3e38], [-2]])
    x[0, 1], x[1, 3], x[2, 31], x[3, 0] = -0.0, np.nan, np.inf, -np.inf
    q = ops.quantize(x, format, block_size=32, scale_dtype=scale_dtype)
    assert_quantised(x, q, device)
    back = ops.dequantize(q)
    assert (back[0] == 0).all() and np.isnan(back[1:4]).all() and np.isfinite(back[4:]).all()


@each_format
def test_given_scales_round_ties_to_even_and_saturate(format, device):
    x = np.float32([*np.arange(-40, 41) / 8, 8.5, 9.5, 63.25, 230, 1e9, -np.inf, np.inf, np.nan])
    q = ops.quantize(x, format, scales=np.array(0.5, UE8M0))
    assert q.scales.astype("f4") == 0.5
    assert_quantised(x, q, device, chosen=False)


def test_the_stored_bytes_never_change():
    x = np.float32([1, -2, 3, 7, -7])
    assert ops.quantize(x, "int4").values.tolist() == [0xE1, 0x73, 0x09]
    q = ops.quantize(x * 16, "e2m1", block_size=32, scale_dtype=cb.ue8m0)
    assert (q.values.tolist(), q.scales.view("u1").tolist()) == ([0xC2, 0x75, 0x0F], [131])


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 5)], ids=str)
def test_a_tensor_may_have_no_axes_or_no_elements(shape):
    x = np.full(shape, 3.5, "f4")
    for block_size in [None, 4][: 1 + len(shape)]:
        assert_same(ops.dequantize(ops.quantize(x, "int4", block_size=block_size)), x)


def assert_product(found, x, q, bias, dtype):
    """Matrix hardware takes weights that are rounded to the type of x."""
    weights, rows = numbers_of(q).astype("f8"), x.astype("f8")
    added = 0 if bias is None else bias.astype("f8")
    assert (found.dtype, found.shape) == (dtype, (*x.shape[:-1], q.shape[0]))
    slack = 2.0**-21 * (np.abs(rows) @ np.abs(weights).T + np.abs(added)) + 1e-7
    errors = []
    for each in weights, weights.astype(x.dtype).astype("f8"):
        expected = rows @ each.T + added
        bound = slack + np.abs(expected) * float(ml_dtypes.finfo(dtype).eps) / 2
        errors.append((np.abs(found.astype("f8") - expected) / bound).max(initial=0))
    assert min(errors) <= 1


@pytest.fixture
def schedule(request, monkeypatch):
    monkeypatch.setattr(linear, "_streams", lambda *_: request.param == "streamed")
    monkeypatch.setattr(fed, "feeding", lambda *_: None)
    monkeypatch.setattr(linear, "_RECIPES", Recipes(linear._recipe))


each_schedule = pytest.mark.parametrize("schedule", ["streamed", "tiled"], indirect=True)


@each_schedule
@each_format
@examples(1)
def test_a_product_is_that_with_the_dequantised_weight(schedule, format, draw, device):
    width, depth = draw.one_of([1, 9, 70]), draw.one_of([33, 256, 301, 1100])
    q = drawn(draw, (width, depth), format, draw.one_of([None, 6, 16, 32, 128, 2000]))
    types = ["f4", "f2", BF16]
    x = draw.tensor(
        (*draw.one_of([(), (1,), (3,), (2, 1), (2, 3), (19,)]), depth), draw.one_of(types)
    )
    bias, dtype = (
        draw.tensor((width,), draw.one_of(types)) if draw.flag() else None,
        draw.one_of(types),
    )
    found = ops.quantized_linear(
        x, q, bias, dtype=dtype, out=draw.out((*x.shape[:-1], width), dtype)
    )
    assert_product(found, x, q, bias, dtype)


@pytest.mark.meant_for("cubins")
@pytest.mark.parametrize(
    ("format", "block_size", "rows", "depth", "dtype"),
    [
        ("int4", 128, (1,), 1408, BF16),
        ("int4", 32, (2, 4), 352, "f2"),
        ("int4", None, (19,), 192, BF16),
        ("int8", 64, (2,), 576, BF16),
        ("int8", 16, (1,), 1232, "f2"),
        ("e4m3", 32, (9,), 160, "f2"),
        ("e2m1", 256, (), 640, "f2"),
    ],
)
def test_weights_are_fed_to_matrix_hardware_exactly(
    device, draw, monkeypatch, format, block_size, rows, depth, dtype
):
    card, feeding, plans = cubins.device("cuda-sm80"), fed.feeding, []
    monkeypatch.setattr(fed, "feeding", lambda *a: plans.append(feeding(*a[:-1], card)) or plans[0])
    monkeypatch.setattr(linear, "_RECIPES", Recipes(linear._recipe))
    q, x = drawn(draw, (37, depth), format, block_size), draw.values((*rows, depth), dtype)
    bias = draw.values((37,))
    found = ops.quantized_linear(x, q, bias, dtype="f4", out=draw.out((*rows, 37), "f4"))
    assert plans[0] is not None
    assert_product(found, x, q, bias, "f4")
    x[..., -1] = np.inf
    with np.errstate(invalid="ignore"):
        assert_same(ops.quantized_linear(x, q, dtype="f4"), x.astype("f4") @ numbers_of(q).T)


@pytest.mark.parametrize("dtype", [cb.f16, cb.bf16])
def test_int4_weights_are_decoded_two_at_a_time(dtype):
    plan = fed.feeding(FORMATS["int4"], (1, 64, 4096), 128, dtype, cubins.device("cuda-sm90"))
    values, scales = cb.empty((64, 2048), cb.u8), cb.empty((64, 32))
    weights = Weights(values, scales, cb.FastDivmod(128), np.uint32(15))
    launch = kernel_for(fed.fed, plan)[(4, 1), cb.planes(plan.planes)]
    x, out = cb.empty(4096, dtype), cb.empty(64)
    code = launch.compile(x, weights, None, out, plan, target="cuda-sm90").code
    assert f"fma.rn.{dtype}x2" in code and f"cvt.rn.{dtype}x2" not in code


@pytest.mark.full
@pytest.mark.parametrize("count", [1, 20])
def test_a_product_of_aligned_operands(count, draw, device):
    x, weights = draw.values((count, 1088), BF16), draw.values((20, 1088))
    with cb.device("cpu"):
        q = ops.quantize(weights, "int4", block_size=64, scale_dtype=cb.bf16)
    assert_product(ops.quantized_linear(x, q), x, q, None, BF16)


@pytest.mark.full
@pytest.mark.parametrize("schedule", ["tiled"], indirect=True)
def test_every_tiling_gives_the_product(schedule, draw, device, monkeypatch):
    dtype = "f2"
    x, bias = draw.values((35, 288), dtype), draw.values((70,))
    q = drawn(draw, (70, 288), "int4", 32)
    for plan in tiled.tilings(FORMATS["int4"], 32, cb.asarray(x).dtype, device):
        monkeypatch.setattr(tiled, "cheapest", lambda *_, plan=plan: plan)
        monkeypatch.setattr(linear, "_RECIPES", Recipes(linear._recipe))
        assert_product(ops.quantized_linear(x, q, bias), x, q, bias, dtype)


@pytest.mark.full
@each_schedule
def test_a_nan_reaches_only_its_own_row_or_column(schedule, device):
    x, weights = np.ones((3, 70), "f4"), np.ones((5, 70), "f4")
    x[1, 69], weights[4, 2] = np.nan, np.inf
    q = ops.quantize(weights, "e4m3", block_size=32, scale_dtype=cb.ue8m0)
    q.values[2, 40] = np.nan
    assert_same(ops.quantized_linear(x, q), x @ numbers_of(q).T)


@pytest.mark.parametrize("target", ["cuda-sm90", "cpu"])
def test_a_vector_product_reads_its_weights_by_wide_loads(target):
    device = cubins.device(target) if target != "cpu" else cb.device(target)
    plan = streamed.streaming(FORMATS["int4"], (1, 64, 4096), 128, device)
    values, scales = cb.empty((64, 2048), cb.u8), cb.empty((64, 32))
    weights = Weights(values, scales, cb.FastDivmod(128), np.uint32(15))
    launch = kernel_for(streamed.streamed, plan)[(8, 1), cb.planes(plan.planes)]
    code = launch.compile(cb.empty(4096), weights, None, cb.empty(64), plan, target=target).code
    if device.is_simd:
        assert f"load <{device.plane_dim} x i8>" in code and "gather" not in code
    else:
        assert code.count("*(Pack<u32, 4>*)") == plan.columns


def test_empty_products():
    bias = np.float32([1, 2])
    q = ops.quantize(np.ones((2, 0), "f4"), "int4", block_size=32)
    assert ops.quantized_linear(np.ones((20, 0), "f4"), q, bias).tolist() == [[1, 2]] * 20
    assert ops.quantized_linear(np.ones((0, 0), "f4"), q).shape == (0, 2)


def test_a_product_may_overwrite_its_input(draw):
    x, q = draw.values((2, 40)), drawn(draw, (40, 40), "int8", None, 0)
    before = x.copy()
    assert ops.quantized_linear(x, q, out=x) is x
    assert_product(x, before, q, None, "f4")


def assert_of_one_kind(wrap, as_pairs):
    weights, x = np.float32([[6, -3, 1, 0], [0.5, 2, 4, -6]]), wrap(np.float32([1, 2, 3, 4]))
    q = ops.quantize(wrap(weights), "e2m1", block_size=2, scale_dtype=cb.ue8m0)
    paired = dataclasses.replace(q, values=as_pairs(q.values))
    back, product = ops.dequantize(paired), ops.quantized_linear(x, paired)
    assert all(type(part) is type(x) for part in (q.values, q.scales, back, product))
    assert_same(back.numpy(), weights)
    assert_same(product.numpy(), weights @ x.numpy())


def test_pytorch_tensors_give_pytorch_tensors():
    assert_of_one_kind(torch.from_numpy, lambda values: values.view(torch.float4_e2m1fn_x2))


@pytest.mark.full
def test_arrays_give_arrays(device):
    assert_of_one_kind(cb.asarray, lambda values: cb.asarray(values.numpy(), cb.e2m1x2))


def test_a_pickle_names_no_private_module():
    q = ops.quantize(np.float32([1, 2, 7]), "int4", block_size=2)
    data = pickle.dumps(q)
    assert b"_quantisation" not in data
    assert_same(ops.dequantize(pickle.loads(data)), numbers_of(q))


@pytest.mark.full
@each_schedule
def test_far_addresses_are_reached(schedule, draw):
    x, values = np.empty((3, 2**30 + 8), "f2")[:, :70], np.empty((3, 2**31), "u1")[:, :35]
    x[...] = draw.values(x.shape)
    q = ops.Quantized(values, np.empty((3, 3), "f4"), x.shape, "int4", 32)
    assert_quantised(x, ops.quantize(x, "int4", block_size=32, out=q), cb.device())
    assert_same(ops.dequantize(q), numbers_of(q))
    assert_product(ops.quantized_linear(x, q), x, q, None, "f2")


X = np.ones((4, 6), "f4")
Q = ops.Quantized(np.ones((4, 3), "u1"), np.ones((4, 2), "f4"), (4, 6), "int4", 4)
DOWNWARDS = ops.Quantized(np.ones((2, 6), "u1"), np.ones((), "f4"), (4, 6), "int4", None, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.quantize(X, "int3"), "the format is one of 'int8'"),
        (lambda: ops.quantize(X.astype("i4"), "int8"), "'x' must be f32 or"),
        (lambda: ops.quantize(X, "int8", axis=2), "not an axis"),
        (lambda: ops.quantize(X, "int8", block_size=0), "at least 1"),
        (lambda: ops.quantize(X, "int4", block_size=3), "a block cannot have 3"),
        (lambda: ops.quantize(X, "int4", scale_dtype=cb.i32), "'scale_dtype' must be"),
        (lambda: ops.quantize(X, "int4", scales=X), r"must have the shape \(\)"),
        (lambda: ops.quantize(X, "e2m1", block_size=4, out=Q), "'out' must have the shape, format"),
        (lambda: ops.quantize(X, "int4", out=X), "must be a cb.ops.Quantized"),
        (lambda: dataclasses.replace(Q, shape=(4, 7)), r"'values' must have the shape \(4, 4\)"),
        (lambda: dataclasses.replace(Q, block_size=2), r"'scales' must have the shape \(4, 3\)"),
        (lambda: dataclasses.replace(Q, format="int8"), "'values' must be i8"),
        (lambda: ops.dequantize(Q, dtype=cb.i32), "the result must be"),
        (lambda: ops.dequantize(Q, out=X[:2]), "'out' must be f32 of shape"),
        (lambda: ops.quantized_linear(X, X), "must be a cb.ops.Quantized"),
        (lambda: ops.quantized_linear(X.T, Q), "cannot be multiplied"),
        (lambda: ops.quantized_linear(X.astype("f8"), Q), "'x' must be"),
        (lambda: ops.quantized_linear(X, DOWNWARDS), "along its last axis"),
        (lambda: ops.quantized_linear(X, Q, X[0]), "'bias' must have the shape"),
        (lambda: ops.quantized_linear(X, Q, out=np.ones((4, 4), "i4")), "'out' must be"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(cb.LaunchError, match=message):
        call()
