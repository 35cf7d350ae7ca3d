"""Quotients that share a reciprocal have the bits of plain divisions."""

import re

import numpy as np
import pytest

import cubelet as cb
from conformance.oracles import assert_same
from cubelet.passes.quotients import group_quotients
from cubelet.targets.llvm import target


@pytest.fixture(params=["cpu", "cuda"])
def grouping(request, monkeypatch):
    """The pass is for `cuda`. The CPU divides exactly too, so it can try the pass with no card."""
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    expand = target.expand
    monkeypatch.setattr(target, "expand", lambda *given: group_quotients(expand(*given)))
    with cb.device(request.param):
        yield


@cb.kernel
def apply_to_fours(x, divisors, out, function: cb.Comptime):
    i, j = cb.coords()
    results = function([x[i, 4 * j + k] for k in range(4)], divisors[i])
    for k, result in cb.unroll(enumerate(results)):
        out[i, 4 * j + k] = result


def plain(x, b):
    return [a / b for a in x]


def assert_as_numpy(function, x, divisors):
    out = np.empty_like(x)
    apply_to_fours.over((len(x), x.shape[1] // 4))(x, divisors, out, function)
    with np.errstate(all="ignore"):
        expected = np.stack(function([x[:, k::4] for k in range(4)], divisors[:, None]), -1)
    assert_same(out, expected.reshape(x.shape))


def near_ties(divisors):
    """For odd divisors of 24 bits, the numerators whose quotients are nearest to a tie."""
    inverse = divisors
    for _ in range(3):
        inverse = inverse * (2 - divisors * inverse)
    ties = np.arange(-7, 8, 2) * inverse[:, None] % (1 << 24) + (1 << 24)
    return (ties * divisors[:, None]).astype("f4")


@pytest.mark.parametrize("step", [254, pytest.param(2, marks=pytest.mark.full)])
def test_quotients_nearest_to_a_tie_round_correctly(grouping, step):
    divisors = np.arange((1 << 24) - 1, 1 << 23, -step)
    assert_as_numpy(plain, near_ties(divisors), divisors.astype("f4"))


def test_quotients_round_correctly_at_every_scale(grouping):
    rng = np.random.default_rng(0)
    divisors = rng.integers(1 << 22, 1 << 23, 1 << 20) * 2 + 1
    scales = [rng.choice([-1, 1], len(divisors)) * 2.0 ** rng.integers(-150, 128, len(divisors))]
    scales.append(rng.permutation(scales[0]))
    x = near_ties(divisors) * 2.0**-48 * scales[0][:, None]
    assert_as_numpy(plain, x.astype("f4"), (divisors * 2.0**-23 * scales[1]).astype("f4"))


def test_subnormal_quotients_on_a_tie_round_to_even(grouping):
    divisors = np.arange(3, 4000, 2) * 2.0**70
    x = divisors[:, None] * np.arange(1, 4000, 2) * 2.0**-150
    assert_as_numpy(plain, x.astype("f4"), divisors.astype("f4"))


@pytest.mark.parametrize("place", range(4))
def test_one_special_number_among_others_keeps_its_quotient(grouping, place):
    limits = np.finfo("f4")
    edges = [
        0,
        1e-45,
        3e-39,
        limits.tiny,
        1e-31,
        0.3,
        1,
        2.0**126,
        1e38,
        limits.max,
        np.inf,
        np.nan,
    ]
    edges = np.float32([*edges, *np.negative(edges)])
    x = np.full((len(edges), 4 * len(edges)), 3, "f4")
    x[:, place::4] = edges
    assert_as_numpy(plain, x, edges)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, b: [(a - b) / b - a for a in x],
        lambda x, b: [a / b / b for a in x],
        lambda x, b: [a / b - a / x[0] for a in x],
        lambda x, b: [a / (x[3] / b) - a / b for a in x],
        lambda x, b: [a / 3 for a in x],
    ],
    ids=["numerators", "chained", "two divisors", "a quotient divides", "constant"],
)
def test_quotients_may_depend_on_what_lies_between_them(grouping, function):
    x = np.random.default_rng(0).standard_normal((300, 16), "f4")
    assert_as_numpy(function, x, x[:, 5] * 7)


def test_a_numerator_is_loaded_after_the_store_before_it(grouping):
    @cb.kernel
    def shrink(x, divisor):
        for k in cb.unroll(range(8)):
            x[k + 1] = x[k] / divisor

    shrink[1, 1](x := np.full(9, 256, "f4"), 2.0)
    assert x.tolist() == [256 >> k for k in range(9)]


def on_cuda(launch, *arguments):
    return launch.compile(*arguments, target="cuda-sm90").code


@pytest.mark.parametrize(
    ("fast_math", "divisor", "shared"), [(False, 3, True), (True, 3, False), (False, -0.25, False)]
)
def test_cuda_shares_a_reciprocal_only_where_a_division_is_dear(fast_math, divisor, shared):
    @cb.kernel(fast_math=fast_math)
    def scale(x):
        x[cb.ABSOLUTE_POS] /= divisor

    x = cb.zeros(1 << 12, cb.f32, "cpu")
    assert ("fmaf(" in on_cuda(scale.over(len(x)), x)) is shared


@pytest.mark.parametrize("dtype", [cb.f32, cb.bf16])
def test_branches_share_an_argument_s_reciprocal_and_keep_their_stores_whole(dtype):
    @cb.kernel(checked=False)
    def scale(x, out, divisor):
        for part in cb.unroll(range(3)):
            first = (part * cb.CUBE_DIM + cb.UNIT_POS) * 8
            if first < len(x):
                for k, value in cb.unroll(enumerate([x[first + k] for k in range(8)])):
                    out[first + k] = value / divisor

    x, out = cb.zeros(1 << 12, dtype, "cpu"), cb.zeros(1 << 12, cb.bf16, "cpu")
    code = on_cuda(scale[1, 32], x, out, dtype.dtype.type(3))
    assert len(re.findall(r"= 1\.0f / ", code)) == 1
    assert len(re.findall(r"Pack<u32, 4>\*\).*in\.out", code)) == 3
