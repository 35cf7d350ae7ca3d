"""A long line's sum of exponentials or of squared gaps shares the read of its maximum or mean."""

import itertools

import numpy as np
import pytest

import cubelet as cb
from cubelet.array import _tape
from cubelet.array._fusion import rows
from cubelet.array._fusion.nodes import ReduceThenMap
from cubelet.array._fusion.shortcuts import shortened
from launch_counts import calls, launches

xp = cb.array
ALONG = {"axis": -1, "keepdims": True}


def powers(xp, x, axis=-1):
    return xp.sum(xp.exp(x - xp.max(x, axis=axis, keepdims=True)), axis=axis, keepdims=True)


def squares(xp, x, axis=-1, factor=None):
    total = xp.sum(x, axis=axis, keepdims=True)
    gaps = x - (factor * total if factor else xp.mean(x, axis=axis, keepdims=True))
    return xp.sum(gaps * gaps, axis=axis, keepdims=True)


def softmax(xp, x):
    terms = xp.exp(x - xp.max(x, **ALONG))
    return terms / xp.sum(terms, **ALONG)


def layer_norm(xp, x):
    gaps = x - xp.mean(x, **ALONG)
    return gaps / xp.sqrt(xp.mean(gaps**2, **ALONG) + 1e-5)


def random(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(np.float32)


@pytest.fixture
def taken(monkeypatch):
    """Counts the shortcuts so far, on tapes that are all planned afresh."""
    monkeypatch.setattr(_tape, "_programs", {})
    plans = calls(monkeypatch, _tape, "Program")
    return lambda: sum(type(e[0]) is ReduceThenMap for each, _ in plans for e in shortened(each))


@pytest.fixture
def always(monkeypatch, taken):
    """Every line counts as long, so that each kind of team meets the shortcuts."""
    monkeypatch.setattr(rows, "reads_again", lambda _: True)
    return taken


def check(function, host, rtol=3e-6, atol=0):
    with np.errstate(all="ignore"):
        wanted = function(np, host.astype(np.float64))
    found = function(xp, xp.asarray(host)).numpy()
    np.testing.assert_allclose(found, wanted, rtol=rtol, atol=atol)


@pytest.mark.parametrize("function", [softmax, layer_norm])
@pytest.mark.parametrize("together", [True, False])
def test_a_long_line_takes_the_shortcut(device, monkeypatch, taken, function, together):
    monkeypatch.setattr(rows, "idles", lambda *_: not together)
    check(function, random(2, 70_001), atol=1e-6 * (function is layer_norm))
    assert taken() == (not (together and device.is_simd))


def test_a_line_that_is_near_takes_no_shortcut(device, taken):
    check(layer_norm, random(70, 301), atol=1e-6)
    assert not taken()


@pytest.mark.parametrize("function", [softmax, layer_norm, lambda xp, x: xp.var(x)])
def test_few_long_lines_are_read_once_for_their_statistics(function):
    x = xp.asarray(random(2, 70_001))
    with launches() as seen:
        result = function(xp, x).numpy()
    leaves = [each.arguments.leaves[k] for each in seen for k in each.special.memories.values()]
    sizes = [np.prod(leaf.shape, where=np.array(leaf.strides) != 0) for leaf in leaves]
    assert sizes.count(x.size) == (3 if result.ndim else 1)


@pytest.mark.parametrize("function", [powers, squares])
@pytest.mark.parametrize(
    ("shape", "axis", "view"),
    [
        ((9, 3), -1, ...),
        ((9, 40), -1, ...),
        ((5, 2001), -1, ...),
        ((300, 20), 0, ...),
        ((300, 20), None, ...),
        ((6, 1, 7, 50), (0, 1, 3), ...),
        ((6, 7, 50), 2, np.s_[1:, ::-2, 3::2]),
    ],
)
def test_the_shortcuts_suit_any_axes(device, always, function, shape, axis, view):
    check(lambda xp, x: function(xp, x[view], axis), random(*shape))
    assert always() == 1


@pytest.mark.parametrize("function", [softmax, layer_norm])
@pytest.mark.parametrize("length", [5, 40, 2001, 40_003])
def test_equal_elements_give_equal_results(device, always, function, length):
    host = random(5, length)
    host[:, ::2] = 1.7
    found = function(xp, xp.asarray(host)).numpy()[:, ::2]
    assert (found == found[:, :1]).all() and always() == 1


@pytest.mark.parametrize("factor", [None, 0.25, -3.0])
def test_special_values_give_what_the_formula_gives(device, always, factor):
    values = [0, 1, np.inf, -np.inf, np.nan, 1e25, -1e25]
    host = np.zeros((len(values) ** 2, 64), np.float32)
    host[:, [3, 40]] = list(itertools.product(values, repeat=2))
    host = np.concatenate([host, np.repeat(np.float32(values[:5])[:, None], 64, 1)])
    huge = [[3e38, -3e38] + [0] * 62, [3e38] * 63 + [-3e38], [-3e38, 0] * 32]
    host = np.concatenate([host, np.float32(huge)])
    if device._target.capabilities.reassociates:
        host = host[np.abs(host).max(axis=1) < 2]
    for function in powers, lambda xp, x: squares(xp, x, factor=factor):
        with np.errstate(all="ignore"):
            wanted = function(np, host)
        np.testing.assert_allclose(function(xp, xp.asarray(host)).numpy(), wanted, rtol=1e-6)
    assert always() == 2


def test_the_squares_are_about_the_rounded_mean(device, always):
    x = xp.asarray(host := random(3, 5001) * 0.01 + np.float32([[20000], [-3e4], [0]]))
    mean = xp.mean(x, **ALONG)
    found = xp.sum(xp.square(x - mean), **ALONG).numpy()
    wanted = np.sum((host.astype(np.float64) - mean.numpy()) ** 2, **ALONG)
    np.testing.assert_allclose(found, wanted, rtol=2e-6)
    assert not xp.var(xp.asarray(np.full((2, 5001), 3.0, np.float32)), axis=1).numpy().any()
    assert always() == 2


@pytest.mark.parametrize("dtype", [np.float16, cb.bf16.dtype])
@pytest.mark.parametrize("function", [powers, squares])
def test_narrow_numbers_take_the_shortcuts_only_once_widened(device, always, function, dtype):
    host = random(4, 300).astype(dtype)
    function(xp, xp.asarray(host)).numpy()
    assert not always()
    check(lambda xp, x: function(xp, x if xp is np else xp.astype(x, xp.float32)), host)
    assert always() == 1


def spread_top(xp, x):
    return xp.broadcast_to(xp.max(x, **ALONG), x.shape)


def centred(xp, x):
    return x - xp.mean(x, **ALONG)


@pytest.mark.parametrize(
    "terms",
    [
        lambda xp, x: (x - (mean := xp.mean(x, **ALONG))) * (x - mean),
        lambda xp, x: (x - xp.sum(x, **ALONG) / 40) ** 2.0,
        lambda xp, x: xp.exp(x - spread_top(xp, x)),
        lambda xp, x: xp.exp(x - xp.asarray(spread_top(xp, x), copy=True)),
    ],
)
def test_other_spellings_take_the_shortcuts(always, terms):
    check(lambda xp, x: xp.sum(terms(xp, x), axis=-1), random(40, 40))
    assert always() == 1


@pytest.mark.parametrize(
    "terms",
    [
        lambda xp, x: xp.exp(x - xp.min(x, **ALONG)),
        lambda xp, x: xp.exp(x - xp.max(x, axis=-1)),
        lambda xp, x: xp.exp(x - xp.max(x, axis=0, keepdims=True)),
        lambda xp, x: xp.exp(x - xp.max(x, **ALONG)[::-1]),
        lambda xp, x: xp.exp(x - xp.max(x.T, **ALONG)),
        lambda xp, x: xp.exp(x - xp.max(x[:, :9], **ALONG)),
        lambda xp, x: xp.exp(x[:, :9] - xp.max(x, **ALONG)),
        lambda xp, x: xp.exp(x - xp.max(x * 2, **ALONG)),
        lambda xp, x: xp.exp(xp.max(x, **ALONG) - x),
        lambda xp, x: centred(xp, x) ** 4,
        lambda xp, x: 2 ** centred(xp, x),
        lambda xp, x: centred(xp, x) * x,
        lambda xp, x: (gaps := centred(xp, x)) * (gaps[:, ::-1]),
        lambda xp, x: (x - xp.mean(x, axis=-1)) ** 2,
        lambda xp, x: (x - xp.broadcast_to(xp.sum(x, **ALONG), x.shape) / 40) ** 2,
        lambda xp, x: (x - (mean := xp.mean(x, **ALONG))) * (x[::-1] - mean),
        lambda xp, x: (x - 100 / xp.sum(x, **ALONG)) ** 2,
    ],
)
def test_formulas_that_only_look_alike_are_left_alone(always, terms):
    check(lambda xp, x: xp.sum(terms(xp, x), axis=-1), random(40, 40), 1e-4, 1e-5)
    assert not always()


@pytest.mark.usefixtures("compiled")
def test_a_square_shares_its_kernel_with_other_powers(device, monkeypatch):
    x = xp.asarray([1.0, 4.0], dtype=xp.float32)
    assert (x**3).numpy().tolist() == [1, 64]
    compilations = calls(monkeypatch, type(device._target), "compile")
    assert (x**2).numpy().tolist() == [1, 16] and not compilations


@pytest.mark.parametrize("dtype", [np.float16, cb.bf16.dtype])
def test_every_narrow_exponential_is_all_but_correctly_rounded(device, dtype):
    host = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    found = xp.exp(xp.asarray(host)).numpy().astype(np.float64)
    with np.errstate(all="ignore"):
        exact = np.exp(host.astype(np.float64))
        low, high = ((exact * (1 + k * 2.0**-17)).astype(dtype).astype("f8") for k in (-1, 1))
    flushed = (found == 0) & (exact < 2.0**-126) & (device.name not in ("cpu", "check"))
    assert np.where(
        np.isnan(exact), np.isnan(found), flushed | (low <= found) & (found <= high)
    ).all()
