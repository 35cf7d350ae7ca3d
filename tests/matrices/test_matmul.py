"""`ops.matmul`: each schedule by itself against f64, and then the function's own rules."""

import dataclasses

import numpy as np
import pytest

import cubelet as cb
from arrays import LAYOUTS, aligned
from cubelet import ops
from cubelet.ops._matmul import call, plans
from cubelet.ops._matmul.plans import Plan, Schedule, Share

# Each with the devices that it is for. The check device, and any CUDA card, run them all.
SCHEDULES = {
    "specialised": "cubins-sm90",
    "flipped": "cubins-sm90",
    "paired": "cubins-sm90",
    "direct": "modules vulkan",
    "padded": "modules",
    "planes": "cubins vulkan",
    "units": "cubins-sm90 vulkan webgpu",
    "blocked": "cpu",
    "turning": "cpu",
    "blocked-flipped": "cpu",
    "thin": "cpu cubins modules vulkan webgpu",
    "interleaved": "cpu cubins modules vulkan webgpu",
}
EACH_SCHEDULE = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.meant_for(*kinds.split()))
        for name, kinds in SCHEDULES.items()
    ],
)
pytestmark = pytest.mark.meant_for("cpu", "cubins", "cubins-sm90", "modules", "vulkan", "webgpu")


def small_plan(name, device):
    """The schedule with tiles that suit any device, and that a small product has several of."""
    lanes, strip = device.plane_dim, Share(True, (1, 1, 1), (3, 2))
    return {
        "specialised": Plan(Schedule.SPECIALISED, 64, 32, 32, cb.f32, 4, 2, 1),
        "flipped": Plan(Schedule.SPECIALISED, 64, 16, 32, cb.f32, 4, 2, 1, flipped=True),
        "paired": Plan(Schedule.SPECIALISED, 64, 128, 32, cb.f32, 4, 2, 1, paired=True),
        "direct": Plan(Schedule.DIRECT, 32, 32, 32, cb.f32, 2),
        "padded": Plan(Schedule.DIRECT, 32, 32, 64, cb.f32, 2, pads=True),
        "planes": Plan(
            Schedule.PIPELINED, 32, 32, 32, cb.f32, 2, 2, share=Share(False, (16,) * 3, (1, 2))
        ),
        "units": Plan(
            Schedule.PIPELINED, 8, 2 * lanes, 16, cb.f32, 2, 2, share=Share(True, (2, 1, 4), (2, 2))
        ),
        "blocked": Plan(Schedule.BLOCKED, 6, 4 * lanes, 32, cb.f32, 2, share=strip, strips=2),
        "turning": Plan(
            Schedule.BLOCKED, 9, 4 * lanes, 32, cb.f32, 3, share=strip, strips=2, turns=True
        ),
        "blocked-flipped": Plan(
            Schedule.BLOCKED, 6, 2 * lanes, 32, cb.f32, 2, share=strip, turns=True, flipped=True
        ),
        "thin": Plan(Schedule.THIN, 2, 2 * lanes, 4, cb.f32, 2, run=2),
        "interleaved": Plan(Schedule.INTERLEAVED, 2, 4, 2 * lanes, cb.f32, 2, run=2),
    }[name]


@pytest.fixture
def force(device, monkeypatch):
    def use(name, parts=1):
        plan = dataclasses.replace(small_plan(name, device), splits=parts > 1, band=2)
        if plan.producers and not device.has_roles:
            pytest.skip("this device has no roles")
        monkeypatch.setattr(plans, "choices", lambda *_: [(plan, parts)])
        monkeypatch.setattr(call, "_RECIPES", call.Recipes(call._recipe))

    return use


def whole_numbers(*shape, dtype="f2"):
    """Their products' sums are exact, in any order."""
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(dtype)


def exact(a, b):
    return a.astype("f8") @ b.astype("f8")


@pytest.mark.parametrize("layouts", [("C", "C"), ("F", "F"), ("odd", "odd")], ids="".join)
@EACH_SCHEDULE
def test_each_schedule_with_odd_empty_and_strided_shapes(force, name, layouts):
    force(name)
    rows = 5 if name in ("thin", "interleaved") else 67
    for m, n, k in (rows, 71, 101), (5, 7, 3), (5, 7, 0), (0, 7, 3), (5, 0, 3):
        a, b = whole_numbers(m, k), whole_numbers(k, n)
        whole = np.full((m + 2, n + 3), -7, "f4")
        out = whole[1:-1, 1:-2]
        ops.matmul(*(LAYOUTS[how](x) for how, x in zip(layouts, (a, b), strict=True)), out=out)
        np.testing.assert_array_equal(out, exact(a, b))
        out[...] = -7
        assert (whole == -7).all()


@cb.func
def biased(total, index, bias, slope):
    return total * slope + bias[index[-1]] + 1000 * index[0] + index[-2]


@pytest.mark.parametrize("parts", [1, 3])
@EACH_SCHEDULE
def test_each_schedule_with_batches_an_epilogue_and_a_split_depth(force, name, parts):
    force(name, parts)
    a, b, bias = whole_numbers(2, 1, 7, 130), whole_numbers(3, 130, 37), whole_numbers(37)
    found = ops.matmul(
        aligned(a), aligned(b), dtype=cb.f32, epilogue=biased, epilogue_arguments=(bias, 0.5)
    )
    index = np.indices(found.shape)
    np.testing.assert_array_equal(found, exact(a, b) * 0.5 + bias + 1000 * index[0] + index[-2])


@pytest.mark.meant_for("cubins-sm90")
@pytest.mark.parametrize("turned", [False, True])
def test_pairs_share_copies_through_many_tiles_and_an_odd_number_of_rows(force, device, turned):
    force("paired")
    m = 64 * (2 * device.processors + 1)
    a, b = whole_numbers(m, 104), whole_numbers(104, 136)
    found = ops.matmul(aligned(a), aligned(b.T).T if turned else aligned(b), dtype=cb.f32)
    np.testing.assert_array_equal(found, exact(a, b))


@pytest.mark.meant_for("cubins-sm90")
def test_whole_tiles_go_to_rows_of_odd_length(force):
    force("specialised")
    a, b, whole = whole_numbers(131, 32), whole_numbers(32, 71), np.full((133, 71), -7, "f2")
    ops.matmul(a, b, out=whole[1:-1])
    np.testing.assert_array_equal(whole, np.pad(exact(a, b), [(1, 1), (0, 0)], constant_values=-7))


@pytest.mark.parametrize("name", ["f16", "bf16", "f32", "f64", "e4m3", "i8", "u8", "i32"])
def test_the_default_schedule_for_each_type(device, name):
    dtype = getattr(cb, name)
    a, b = (abs(whole_numbers(*shape)).astype(dtype.dtype) for shape in ((70, 150), (150, 41)))
    wide = "f8" if name == "f64" else "f4" if dtype.is_float else "i4"
    np.testing.assert_array_equal(ops.matmul(a, b, dtype=wide), exact(a, b))


@pytest.mark.full
@pytest.mark.meant_for("cpu", "modules")
@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize("choice", range(call._MOST_CHOICES))
def test_every_plan_that_the_tuner_may_try(device, dtype, choice):
    a, b = whole_numbers(140, 72, dtype=dtype), whole_numbers(72, 264, dtype=dtype)
    found = call._multiply(a, b, None, cb.f32, call._PLAIN, choice)
    np.testing.assert_array_equal(found, exact(a, b))


@pytest.mark.parametrize(
    "shapes",
    [
        ((300,), (300,)),
        ((700,), (2, 700, 45)),
        ((2, 45, 700), (700,)),
        ((45, 90), (90, 3)),
        ((20, 96), (96, 152)),
    ],
    ids=str,
)
def test_vectors_and_thin_matrices_on_either_side(device, shapes):
    a, b = (whole_numbers(*shape) for shape in shapes)
    found = ops.matmul(a, b, dtype=cb.f32, epilogue=lambda total, index: total + sum(index[-1:]))
    expected = exact(a, b)
    np.testing.assert_array_equal(found, expected + sum(np.indices(expected.shape)[-1:]))


def test_sums_are_wide_and_f32_is_not_tf32(device):
    a = np.full((64, 64), 1 + 2**-12, "f4")
    assert (ops.matmul(a, np.eye(64, dtype="f4")) == 1.000244140625).all()
    assert ops.matmul(np.array([300, 300], "f2"), np.array([300, -300], "f2")) == 0


def test_an_infinity_stays_in_its_own_row_and_column(device):
    a, b = np.ones((9, 21), "f2"), np.ones((21, 9), "f2")
    a[-1, -1] = b[-1, -1] = np.inf
    np.testing.assert_array_equal(ops.matmul(a, b), exact(a, b))


def test_the_result_may_be_an_operand_or_an_epilogues_argument():
    a, b = whole_numbers(70, 70, dtype="f4"), whole_numbers(70, 70, dtype="f4").T.copy()
    apart, expected = np.empty_like(a), exact(a, b)
    ops.matmul(a, b, out=apart)
    assert ops.matmul(a, b, out=a) is a
    np.testing.assert_array_equal(a, expected)
    ops.matmul(b, b, out=a, epilogue=lambda v, at, x: v + x[at[::-1]], epilogue_arguments=(a,))
    np.testing.assert_array_equal(a, exact(b, b) + apart.T)


def test_a_wide_result_has_wide_sums_and_an_integer_is_not_rounded_to_a_half():
    a = np.full((9, 9), 100_000, "i4")
    assert (ops.matmul(a, a, dtype=cb.i64) == 9 * 10**10).all()
    assert (ops.matmul(a, np.eye(9, dtype="f2"), dtype=cb.f32) == 100_000).all()


@pytest.mark.parametrize("result", ["f4", "f8"])
@pytest.mark.parametrize(
    ("dtype", "value", "depth"),
    [("i4", 50_000, 2), ("i2", -(2**15), 2), ("u1", 128, 2**17), ("i8", 2**40, 3), ("i1", 7, 9)],
)
def test_integers_do_not_wrap_on_the_way_to_a_float(dtype, value, depth, result):
    a = np.full((7, depth), value, dtype)
    assert (ops.matmul(a, a.T, dtype=result) == np.array(depth * value**2.0, result)).all()


def test_an_operand_that_repeats_one_matrix(device):
    a, b = whole_numbers(3, 20, 30), np.broadcast_to(whole_numbers(30, 9), (3, 30, 9))
    np.testing.assert_array_equal(ops.matmul(a, b), exact(a, b))


def test_a_thin_plan_follows_the_lines_of_an_operand_once_it_is_converted(device):
    x = whole_numbers(1, 96, dtype="f4")
    for dtype, schedule in ("f4", Schedule.INTERLEAVED), ("f2", Schedule.THIN):
        w = np.asfortranarray(whole_numbers(96, 80, dtype=dtype))
        assert call._recipe(None, x, w, None, True, 0).plan.schedule is schedule
        np.testing.assert_array_equal(ops.matmul(x, w), exact(x, w))


def test_operands_of_different_types_promote():
    a, b = whole_numbers(9, 21, dtype="i1"), whole_numbers(21, 9, dtype="f4") / 4
    found = ops.matmul(a, b)
    assert found.dtype == "f4"
    np.testing.assert_array_equal(found, exact(a, b))


@pytest.mark.parametrize("depth", [20, 5000])
def test_an_epilogue_gets_the_sums_type_and_gives_the_results(device, depth):
    a, b = whole_numbers(8, depth, dtype="i1"), whole_numbers(depth, 9, dtype="i1")
    halves = ops.matmul(a, b, dtype=cb.f32, epilogue=lambda v, _: (v >> 1) + 0.25)
    np.testing.assert_array_equal(halves, exact(a, b) // 2 + 0.25)
    a, b = a.astype("f2"), b.astype("f2")
    clipped = ops.matmul(a, b, dtype=cb.i8, epilogue=lambda v, _: cb.i8(v))
    np.testing.assert_array_equal(clipped, exact(a, b).clip(-128, 127))
    with pytest.raises(cb.CompileError, match="gives a float"):
        ops.matmul(a, b, dtype=cb.i8, epilogue=lambda v, _: v)


def test_an_epilogue_is_checked():
    a, short = np.ones((9, 9), "f4"), np.ones(8, "f4")
    with pytest.raises(cb.KernelFault, match="index 8 is out of bounds"):
        ops.matmul(a, a, epilogue=lambda v, at, x: v + x[at[1]], epilogue_arguments=(short,))


def test_tuning_gives_the_same_product_and_keeps_the_operands():
    a, b = whole_numbers(40, 50, dtype="f4"), whole_numbers(50, 30, dtype="f4")
    expected = exact(a, b)
    np.testing.assert_array_equal(ops.matmul(a, b, autotune=True), expected)
    np.testing.assert_array_equal(exact(a, b), expected)
    trials = call._tuned().tune(a, b, None, None, call._PLAIN)
    assert sum(trial.seconds is not None for trial in trials) > 1


def test_the_result_is_of_the_first_operands_kind():
    torch = pytest.importorskip("torch")
    a = torch.arange(30.0).reshape(5, 6)
    assert torch.equal(ops.matmul(a, a.T), a @ a.T)
    assert isinstance(ops.matmul(cb.asarray(a), cb.asarray(a.T)), cb.Array)


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        ((2, 3), (4, 5), {}, "the first has 3 columns, and the second 4 rows"),
        ((), (4,), {}, "a number has no axis"),
        ((2, 2, 3), (3, 3, 4), {}, "do not broadcast"),
        ((2, 3), (3, 4), {"out": np.zeros((4, 2), "f4")}, r"of shape \(2, 4\)"),
        ((2, 3), (3, 4), {"out": np.zeros((2, 4), "i4")}, "cannot be stored as i32"),
        ((2, 3), (3, 4), {"out": np.broadcast_to(np.zeros(4, "f4"), (2, 4))}, "cannot be written"),
        ((2, 3), (3, 4), {"dtype": "text"}, "not a number type"),
        ((2, 3), (3, 4), {"epilogue": 3}, "must be a function"),
    ],
)
def test_bad_arguments(a, b, options, message):
    with pytest.raises(cb.LaunchError, match=message):
        ops.matmul(np.zeros(a, "f4"), np.zeros(b, "f4"), **options)


def test_on_the_cpu_a_long_sum_keeps_its_small_terms():
    a, b = np.full((8, 50_000), 1e-8, np.float32), np.ones((50_000, 32), np.float32)
    a[:, 0] = 1
    np.testing.assert_allclose(cb.ops.matmul(a, b), 1.0005, rtol=2e-5)


def test_on_the_cpu_a_deep_thin_product_is_summed_in_short_parts():
    a, b = np.full((1, 4_000_000), 0.1, "f4"), np.ones((4_000_000, 7), "f4")
    np.testing.assert_allclose(ops.matmul(a, b), 400_000, rtol=3e-4)


def test_a_long_sum_keeps_its_small_terms(device, monkeypatch):
    """With one task the depth is not split, as for a result that fills the device."""
    monkeypatch.setattr(plans, "processors", lambda _: 1)
    monkeypatch.setattr(plans, "SIMD_TASKS", 1)
    a, b = np.full((8, 20_000), 1e-8, np.float32), np.ones((20_000, 32), np.float32)
    a[:, 0] = 1
    np.testing.assert_allclose(cb.ops.matmul(a, b), 1.0002, rtol=2e-5)
