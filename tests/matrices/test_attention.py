"""`ops.scaled_dot_product_attention`: each schedule by itself against f64, and then its rules."""

import numpy as np
import pytest

import cubelet as cb
from arrays import LAYOUTS, aligned
from cubelet.ops import scaled_dot_product_attention as attention
from cubelet.ops._attention import call, plans
from cubelet.ops._attention.plans import Plan, Schedule

# Each with the devices that it is for. The check device, and any CUDA card, run them all.
SCHEDULES = {
    "specialised": "cubins-sm90",
    "small": "cubins-sm90",
    "staged": "cubins vulkan webgpu",
    "direct": "modules",
    "units": "cpu",
    "decoding": "cpu cubins modules vulkan webgpu",
}
EACH_SCHEDULE = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.meant_for(*kinds.split()))
        for name, kinds in SCHEDULES.items()
    ],
)
pytestmark = pytest.mark.meant_for("cpu", "cubins", "cubins-sm90", "modules", "vulkan", "webgpu")
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 5e-6, "float64": 1e-13}


@pytest.fixture
def force(device, monkeypatch):
    def use(name):
        if name == "specialised" and not device.has_roles:
            pytest.skip("this device has no roles")

        def choose(_, keys, depth, width, *__):
            unit = 2 * device.plane_dim if name == "decoding" else 4 if name == "units" else 16
            heads = [-(-size // unit) * unit for size in (depth, width)]
            heads.append(heads == [depth, width])
            return {
                "specialised": Plan(Schedule.ONLINE, 64, 32, *heads, 4, 2, 1),
                "small": Plan(Schedule.ONLINE, 64, 32, *heads, 4, 1),
                "staged": Plan(Schedule.ONLINE, 16, 16, *heads, 1, 1),
                "direct": Plan(
                    Schedule.ONLINE, 32, 32, *heads, 2, steps_back=heads[2] and keys >= 32
                ),
                "decoding": Plan(Schedule.DECODING, 1, 4, *heads, 2, run=2),
                "units": Plan(
                    Schedule.UNITS,
                    2 * device.plane_dim,
                    16,
                    *heads,
                    1,
                    steps_back=heads[2] and keys >= 16,
                ),
            }[name]

        monkeypatch.setattr(plans, "choose", choose)
        monkeypatch.setattr(plans, "groups", lambda *_: 2)
        monkeypatch.setattr(call, "_RECIPES", call.Recipes(call._recipe))

    return use


def normal(*shape, dtype="f2"):
    return np.random.default_rng([*shape, 1]).normal(size=shape).astype(dtype)


def exact(q, k, v, bias=0, scale=None):
    q, k, v = (x.astype("f8") for x in (q, k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale) + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e30))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v


def hiding(visible):
    return np.where(visible, 0, -np.inf)


def check(found, expected):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found.astype("f8"), expected, 0, TOLERANCES[found.dtype.name])


@pytest.mark.parametrize(
    ("layout", "depth", "width"), [("C", 32, 32), ("F", 19, 24), ("odd", 9, 5)]
)
@EACH_SCHEDULE
def test_each_schedule_with_odd_empty_and_strided_shapes(force, name, layout, depth, width):
    force(name)
    for queries, keys in (5 if name == "decoding" else 67, 75), (3, 2), (3, 0), (0, 4):
        q, k, v = normal(queries, depth), normal(keys, depth), normal(keys, width)[::-1]
        whole = np.full((queries + 2, width + 3), -7, "f2")
        out = whole[1:-1, 1:-2]
        attention(*map(LAYOUTS[layout], (q, k, v)), out=out)
        check(out, exact(q, k, v))
        out[...] = -7
        assert (whole == -7).all()


@EACH_SCHEDULE
def test_each_schedule_is_causal_with_grouped_heads(force, name):
    force(name)
    for queries, keys in ((6, 9), (5, 3)) if name == "decoding" else ((70, 101), (70, 40)):
        q, k, v = normal(4, queries, 32), normal(2, keys, 32), normal(1, keys, 32)
        for alignment, diagonal in ("top-left", 0), ("bottom-right", keys - queries):
            found = attention(
                *map(aligned, (q, k, v)),
                is_causal=True,
                enable_gqa=True,
                causal_alignment=alignment,
            )
            check(found, exact(q, k.repeat(2, 0), v, hiding(np.tri(queries, keys, diagonal))))


@pytest.mark.parametrize("kind", ["bool", "bias"])
@EACH_SCHEDULE
def test_each_schedule_takes_a_mask_and_any_scale(force, name, kind):
    force(name)
    q, k, v, bias = normal(2, 7, 32), normal(45, 32), normal(2, 45, 32), normal(7, 45)
    bias[2], bias[3, :40] = -np.inf, -np.inf
    mask = bias > 0 if kind == "bool" else bias
    found = attention(q, k, v, mask, scale=-0.25)
    check(found, exact(q, k, v, hiding(mask) if kind == "bool" else bias, -0.25))


@pytest.mark.parametrize("shape", [(2, 1, 45), (2, 7, 1), (2, 1, 1)])
@EACH_SCHEDULE
def test_each_schedule_takes_a_mask_that_repeats(force, name, shape):
    force(name)
    q, k, v = normal(2, 7, 32), normal(45, 32), normal(2, 45, 32)
    mask = np.arange(np.prod(shape)).reshape(shape) % 3 > 0
    whole = np.broadcast_to(mask, (2, 7, 45))
    # The last has the shape of the one before, and does not repeat.
    for each in mask, whole, whole ^ np.eye(7, 45, dtype=bool):
        check(attention(q, k, v, each), exact(q, k, v, hiding(each)))


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("f16", 64),
        ("bf16", 128),
        ("f32", 40),
        ("f32", 64),
        ("f32", 128),
        ("f64", 16),
        ("f64", 48),
        ("f16", 256),
    ],
)
def test_the_default_schedule_for_each_type_and_head_size(device, name, size, queries):
    q, k, v = (normal(2, n, size, dtype=getattr(cb, name).dtype) for n in (queries, 150, 150))
    check(attention(q, k, v[:, ::-1]), exact(q, k, v[:, ::-1]))


@pytest.mark.meant_for("cubins-sm90")
@pytest.mark.parametrize("size", [64, 128])
def test_the_default_schedule_for_many_keys(device, size):
    q, k, v = (normal(n, size) for n in (130, 1100, 1100))
    check(attention(q, k, v[::-1]), exact(q, k, v[::-1]))


@EACH_SCHEDULE
def test_a_huge_finite_bias_hides_whole_steps_or_a_whole_row(force, name):
    force(name)
    q, k, v, bias = normal(4, 32), normal(75, 32), normal(75, 32)[::-1], np.zeros((4, 75), "f4")
    bias[:, :70] = np.array([[-1e9], [-1e10], [-1e30], [0]])
    bias[3] = np.finfo("f4").min
    check(
        attention(q, k, v, bias),
        exact(q, k, v, np.where(bias[:, -1:], 0, bias), np.array([[32**-0.5]] * 3 + [[0]])),
    )


def test_a_query_that_sees_no_key_gives_zeros():
    q, v = np.zeros((2, 1), "f4"), np.array([[2], [6]], "f4")
    assert attention(q, q, v, np.array([[True], [False]])).tolist() == [[4], [0]]


def test_both_alignments_of_a_causal_mask():
    q, k, v = np.zeros((2, 1), "f4"), np.zeros((3, 1), "f4"), np.array([[3], [9], [18]], "f4")
    assert attention(q, k, v, is_causal=True).tolist() == [[3], [6]]
    assert attention(q, k, v, is_causal=True, causal_alignment="bottom-right").tolist() == [
        [6],
        [10],
    ]


def test_large_scores_do_not_overflow_and_the_result_may_be_an_operand():
    q, k, v = (normal(70, 16, dtype="f8") * factor for factor in (100, 1, 1))
    expected = exact(q, k[::-1], v)
    assert attention(q, k[::-1], v, out=v) is v
    np.testing.assert_allclose(v, expected, 0, 1e-11)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(2, 3), (4, 5), (4, 5)], {}, "last axes must match"),
        ([(2, 3), (4, 3), (5, 3)], {}, "a value for each key"),
        ([(2, 257), (4, 257), (4, 3)], {}, "at most 256"),
        ([(4, 2, 3), (2, 4, 3), (2, 4, 3)], {}, "enable_gqa=True"),
        ([(3, 2, 3), (2, 4, 3), (2, 4, 3)], {"enable_gqa": True}, "must be a multiple"),
        ([(2, 3), (4, 3), (4, 3)], {"attn_mask": np.ones((2, 3), bool)}, "does not broadcast"),
        ([(2, 3), (4, 3), (4, 3)], {"attn_mask": np.ones((2, 4), "i4")}, "bools or floats"),
        ([(2, 3), (4, 3), (4, 3)], {"dropout_p": 0.1}, "no dropout"),
    ],
)
def test_bad_arguments(shapes, options, message):
    with pytest.raises(cb.LaunchError, match=message):
        attention(*(np.zeros(shape, "f4") for shape in shapes), **options)
