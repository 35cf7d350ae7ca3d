"""Array operations share kernels and memory, and give what they would one by one."""

import numpy as np
import pytest

import cubelet as cb
import cubins
from array_programs import Program
from cubelet.array import _tape
from cubelet.array._fusion import rows as fused_rows
from launch_counts import calls, launches

xp = cb.array


def randoms(*shapes, dtype=np.float32):
    random = np.random.default_rng(len(shapes))
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def own(*hosts):
    return [cb.asarray(x, copy=True) for x in hosts]


def chain(xp, a, b):
    c = xp.tanh(a * 1.5 + b)
    return xp.where(c > 0, xp.sqrt(xp.abs(c)), c * c - a) / 3


def softmax(xp, x, axis=-1):
    powers = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
    return powers / xp.sum(powers, axis=axis, keepdims=True)


def layer_norm(xp, x, weight, bias):
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    return centred / xp.sqrt(xp.var(x, axis=-1, keepdims=True) + 1e-5) * weight + bias


def distances(xp, a, b):
    return xp.sqrt(xp.sum((a[:, None] - b) ** 2, axis=-1))


def dense(xp, x, weight, bias, skipped):
    return xp.maximum(x @ weight + bias, 0) + skipped


def across_views(xp, a, b):
    return xp.permute_dims(a * 2, (1, 0))[::-1, 1:] + xp.reshape(b + 1, (6, 4))


ONE_KERNEL = [
    (chain, [(37, 50), (50,)]),
    (softmax, [(300, 129)]),
    (softmax, [(3, 70, 64)]),
    (softmax, [(301, 21)]),
    (softmax, [(301, 3)]),
    (layer_norm, [(3, 67, 7), (7,), (7,)]),
    (softmax, [(2, 30_001)]),
    (lambda xp, x, y: softmax(xp, x + y), [(3, 1), (40_003,)]),
    (layer_norm, [(2, 40_003), (40_003,), (40_003,)]),
    (lambda xp, x: softmax(xp, x, 0), [(20, 3000)]),
    (layer_norm, [(300, 96), (96,), (96,)]),
    (distances, [(40, 8), (30, 8)]),
    (dense, [(2, 35, 24), (24, 40), (40,), (2, 35, 40)]),
    (across_views, [(5, 6), (24,)]),
]


@pytest.mark.parametrize(("function", "shapes"), ONE_KERNEL)
def test_an_expression_is_one_kernel(device, function, shapes):
    hosts = randoms(*shapes)
    arrays = own(*hosts)
    with launches() as seen:
        found = function(xp, *arrays).numpy()
    assert len(seen) == 1
    wanted = function(np, *(x.astype(np.float64) for x in hosts))
    np.testing.assert_allclose(found, wanted, rtol=2e-5, atol=1e-5)


@pytest.mark.parametrize("length", [129, 132, pytest.param(40_003, marks=pytest.mark.full)])
@pytest.mark.parametrize("scales", [(3, 1, 1), (2, 1), (3, 1, -1), (2, -1)])
def test_lines_may_have_several_axes(device, length, scales):
    hosts = randoms((3, 2, length), [length if n < 0 else n for n in scales])
    x, scale = own(*hosts)
    wanted = softmax(np, hosts[0].astype(np.float64) * hosts[1])
    np.testing.assert_allclose(softmax(xp, x * scale).numpy(), wanted, rtol=2e-5)


@pytest.mark.full
def test_many_reductions_of_a_long_line_fit_in_shared_memory(device):
    if not device.supports(cb.f64):
        pytest.skip("no f64")
    (host,) = randoms((3, 9001), dtype=np.float16)
    found = xp.astype(own(host)[0], xp.float64)
    for _ in range(18):
        found = found - xp.max(found, axis=-1, keepdims=True)
    wanted = host.astype(np.float64) - host.max(axis=-1, keepdims=True)
    np.testing.assert_array_equal(found.numpy(), wanted)


@pytest.mark.parametrize("length", [301, 40_003])
def test_lines_are_right_when_their_reduction_is_in_another_kernel(device, length):
    narrow, wide = randoms((3, length), dtype=np.float16)[0], randoms((3, length), 1)[0]
    x, y = own(narrow, wide)
    tops = xp.astype(xp.max(x, axis=1, keepdims=True), xp.float32)
    np.testing.assert_array_equal((y - tops).numpy(), wide - narrow.max(1, keepdims=True))
    found, wanted = xp.max(y, axis=1, keepdims=True), wide.max(1, keepdims=True)
    for _ in range(50):
        found, wanted = found * 0.5 + 1, wanted * 0.5 + 1
    np.testing.assert_array_equal((y - found).numpy(), wide - wanted)


@pytest.mark.parametrize("shape", [(40, 50), (300, 7), (5, 6, 70), (3, 20_001)])
@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: xp.argmax(xp.permute_dims(x, tuple(range(x.ndim))[::-1]) * 2),
        lambda xp, x: xp.argmin(x[..., :5]) + 1,
        lambda xp, x: xp.argmax(x * x[:1, ...]),
        lambda xp, x: xp.argmin(xp.round(x[::-1, ...])),
        lambda xp, x: xp.argmax(x[..., :5] - xp.mean(x[..., :5])),
    ],
)
def test_a_fused_position_counts_in_row_major_order(device, function, shape):
    (host,) = randoms(shape)
    assert int(function(xp, *own(host))) == function(np, host)


def test_a_long_line_gives_the_first_of_its_equal_maxima(device):
    host = np.zeros((4, 40_003), np.float32)
    host[:, [0, 9, 20_000, -1]] = 1
    host[2:, 0] = 0
    host[3, 9:] = 1
    (x,) = own(host)
    found = xp.argmax(x - xp.mean(x, axis=-1, keepdims=True), axis=-1)
    assert found.numpy().tolist() == [0, 0, 9, 9]


@pytest.mark.parametrize("dtype", [np.float16, cb.bf16.dtype, np.float32])
def test_fusing_changes_no_bit_of_an_element_wise_result(device, dtype):
    a, b, c = own(*randoms(999, 999, 999, dtype=dtype))
    product = a * b
    device.sync()
    one_by_one = (product + c).numpy()
    np.testing.assert_array_equal((a * b + c).numpy(), one_by_one)
    np.testing.assert_array_equal(one_by_one, a.numpy() * b.numpy() + c.numpy())


def step_by_step(value):
    cb.device().sync()
    return value


def top(x):
    return xp.max(x, axis=-1, keepdims=True)


def kept_once(then, x, w):
    powers = then(xp.exp(then(x - then(top(x)))))
    return powers / then(top(then(powers * w)))


def read_after_keeping(then, x, w):
    powers = then(xp.exp(then(x - then(top(x)))))
    return then(powers / then(top(then(powers * w)))) + x


def kept_twice(then, x, w):
    powers = then(xp.exp(then(then(x * w) - then(top(x)))))
    bent = then(xp.tanh(then(powers - then(top(powers)))))
    return then(bent - then(top(then(bent * w)))) * powers


def kept_wider(then, x, w):
    powers = then(xp.exp(then(xp.astype(then(x - then(top(x))), xp.float32))))
    return xp.astype(then(powers / then(top(then(powers * w)))), x.dtype)


def kept_at_once(then, x, w):
    powers = then(xp.exp(x))
    return powers / then(top(powers))


@pytest.mark.parametrize(
    "function", [kept_once, read_after_keeping, kept_twice, kept_wider, kept_at_once]
)
@pytest.mark.parametrize(
    ("dtype", "length"), [("f4", 301), ("f4", 70_003), (cb.bf16.dtype, 90_001), ("f2", 40_000)]
)
def test_values_that_wait_between_passes_keep_their_bits(
    device, monkeypatch, function, dtype, length
):
    """Maxima have no order of adding. The result is new, then lent memory, then its own input."""
    monkeypatch.setattr(fused_rows, "idles", lambda *_: False)
    hosts = randoms((3, length), length, dtype=dtype)
    x, w = own(*hosts)
    wanted = function(step_by_step, x, w).numpy()
    with launches() as seen:
        np.testing.assert_array_equal(function(lambda v: v, x, w).numpy(), wanted)
    assert len(seen) == 1
    lent = function(lambda v: v, *own(*hosts))
    np.testing.assert_array_equal(lent.numpy(), wanted)
    x[...] = function(lambda v: v, x, w)
    np.testing.assert_array_equal(x.numpy(), wanted)


@pytest.mark.parametrize(
    ("target", "source"),
    [
        (np.s_[1:, :150], np.s_[:-1, :150]),
        (np.s_[:, 1:], np.s_[:, :-1]),
        (np.s_[:, ::2], np.s_[:, 1::2]),
        (np.s_[:, :150], np.s_[:1, 150:]),
    ],
)
def test_a_value_never_waits_where_its_input_still_is(device, target, source):
    host, weight = randoms((5, 300), 1)
    x, w = own(host, weight)
    host[target] = read_after_keeping(step_by_step, x[source], w).numpy()
    x[target] = read_after_keeping(lambda v: v, x[source], w)
    np.testing.assert_array_equal(x.numpy(), host)


@pytest.mark.parametrize("step", [310, 1])
def test_a_value_waits_in_no_result_whose_lines_overlap(monkeypatch, step):
    asked = calls(monkeypatch, fused_rows, "_homes")
    windows = np.lib.stride_tricks.as_strided(np.zeros(2000, "f4"), (5, 303), (4 * step, 4))
    cb.asarray(windows)[...] = softmax(xp, *own(*randoms((5, 303))))
    cb.device().sync()
    assert (0 in fused_rows._homes(*asked[0])) == (step > 1)


def test_a_value_waits_along_a_line_of_several_axes(device):
    hosts = randoms((4, 6, 100), 100)
    x, w = own(*hosts)
    wanted = softmax(np, hosts[0].astype(np.float64) * hosts[1], (1, 2))
    np.testing.assert_allclose(softmax(xp, x * w, (1, 2)).numpy(), wanted, rtol=2e-5)


def kept_terms(monkeypatch, function, shape, dtype):
    monkeypatch.setattr(fused_rows, "idles", lambda *_: False)
    scheduled = calls(monkeypatch, fused_rows, "schedule_for")
    function(*own(*randoms(shape, dtype=dtype))).numpy()
    found, kept, _ = scheduled[-1]
    return [found.formula.terms[k] for k in kept]


def centred(x):
    return x - xp.mean(x, axis=-1, keepdims=True)


@pytest.mark.parametrize("length", [301, 70_005, 200_003])
@pytest.mark.parametrize(
    ("before", "dtype"), [(lambda x: x, "f2"), (lambda x: centred(x * 0.5), cb.bf16.dtype)]
)
def test_a_narrow_softmax_keeps_its_exponentials(device, monkeypatch, length, before, dtype):
    kept = kept_terms(monkeypatch, lambda x: softmax(xp, before(x)), (4, length), dtype)
    assert kept[-1].costly


def test_a_near_softmax_keeps_its_exponentials(device, monkeypatch):
    assert kept_terms(monkeypatch, lambda x: softmax(xp, x), (4, 301), "f4")[-1].costly


@pytest.mark.parametrize(("before", "run"), [(lambda x: x, 32), (lambda x: x * x, 16)])
def test_light_passes_over_a_long_narrow_line_take_longer_steps(monkeypatch, before, run):
    monkeypatch.setattr(fused_rows, "idles", lambda *_: False)
    planned = calls(monkeypatch, fused_rows, "sweeping")
    (host,) = randoms((2, 200_000), dtype=np.float16)
    with cubins.device("cuda-sm90"):
        gaps = before(own(host)[0])
        gaps = gaps - top(gaps)
        found = (gaps - xp.min(gaps, axis=-1, keepdims=True)).numpy()
    team = fused_rows.sweeping(*planned[0]).team
    assert team.run * team.ways == run
    wanted = before(host) - before(host).max(1, keepdims=True)
    np.testing.assert_array_equal(found, wanted - wanted.min(1, keepdims=True))


@pytest.mark.parametrize(("dtype", "count"), [("f4", 0), ("f2", 1)])
def test_the_cpu_keeps_a_cheap_value_only_to_spare_its_rounding(monkeypatch, dtype, count):
    def scaled(x):
        gaps = centred(x)
        return gaps / top(gaps)

    assert len(kept_terms(monkeypatch, scaled, (4, 307), dtype)) == count


def test_a_result_that_nothing_can_see_is_never_computed(device):
    (x,) = own(*randoms(10))
    with launches() as seen:
        xp.exp(x) + 1
        device.sync()
    assert not seen


def test_results_that_share_their_work_share_a_kernel(device):
    (host,) = randoms(100)
    (x,) = own(host)
    with launches() as seen:
        common = xp.exp(x)
        first, second = common + 1, common * 2
        device.sync()
    assert len(seen) == 1
    for found, wanted in (common, 0), (first - 1, 0), (second, np.exp(host)):
        np.testing.assert_allclose(found.numpy() - wanted, np.exp(host), atol=1e-5)


def test_a_repeated_expression_is_planned_once(device, monkeypatch):
    hosts = randoms((8, 16), (16,))
    a, b = own(*hosts)
    chain(xp, a, b).numpy()
    plans = calls(monkeypatch, _tape, "Program")
    for factor in range(5):
        a, b = own(hosts[0] * factor, hosts[1])
        wanted = chain(np, hosts[0] * factor, hosts[1])
        np.testing.assert_allclose(chain(xp, a, b).numpy(), wanted, rtol=1e-4, atol=1e-5)
    assert not plans


@pytest.mark.usefixtures("compiled")
def test_other_sizes_and_numbers_compile_nothing(device, monkeypatch):
    def scaled(rows, columns, factor):
        (host,) = randoms((rows, columns))
        found = softmax(xp, own(host)[0] * factor + rows)
        np.testing.assert_allclose(found.numpy(), softmax(np, host * factor + rows), rtol=1e-3)

    scaled(200, 128, 0.5)
    compilations = calls(monkeypatch, type(device._target), "compile")
    for step in range(1, 6):
        scaled(200 + step, 128 - 4 * step, 0.25 * step)
    assert not compilations


def address(x):
    return x._cell.read()._address


def test_an_input_that_nothing_else_sees_lends_its_memory(device):
    (x,) = own(np.float32([1, 2, 3]))
    before, x = address(x), x * 2 + 1
    assert address(x) == before
    x = cb.ops.scatter(x, *own(np.int32([2]), np.float32([10])))
    assert address(x) == before and x.numpy().tolist() == [3, 5, 17]


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[1:], lambda x: x + 0])
def test_an_input_that_is_still_seen_is_left_alone(device, keep):
    (x,) = own(np.float32([1, 2, 3]))
    kept = keep(x)
    x = cb.ops.scatter(x, *own(np.int32([2]), np.float32([10]))) * 2
    assert x.numpy().tolist() == [2, 4, 26] and kept.numpy().tolist()[-2:] == [2, 3]


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: x + x[::-1, :],
        lambda xp, x: x + xp.permute_dims(x, (1, 0)),
        lambda xp, x: x - x[:1, :],
        lambda xp, x: xp.broadcast_to(x[0, :], x.shape) * 2 + x,
        lambda xp, x: x - xp.max(x, axis=0),
        lambda xp, x: x @ x + x,
    ],
)
def test_an_input_that_is_read_at_other_places_lends_nothing(device, function):
    host = np.arange(70 * 70, dtype=np.int32).reshape(70, 70) % 23
    found = function(xp, own(host)[0])
    np.testing.assert_array_equal(found.numpy(), function(np, host))


@pytest.mark.parametrize("rows", [2, 64])
def test_a_heavy_epilogue_leaves_hoppers_large_tiles(device, rows):
    def layer(xp, x, weight):
        y = x @ weight
        return 0.5 * y * (1 + xp.tanh(0.8 * (y + 0.05 * y * y * y)))

    hosts = randoms((rows, 16), (16, 64), dtype=np.float16)
    x, weight = own(*hosts)
    with launches() as seen:
        found = layer(xp, x, weight).numpy()
    assert len(seen) == 1 + (rows == 64 and device.matrix_scope(cb.f16) == "group")
    wanted = layer(np, *(each.astype(np.float64) for each in hosts))
    np.testing.assert_allclose(found, wanted, rtol=4e-3, atol=4e-3)


def test_a_product_is_narrowed_before_it_is_stored(device):
    x, weight = randoms((40, 16), (16, 96))

    def layer(xp, x, weight):
        narrow = xp.astype(x @ weight, np.float16)
        return narrow - xp.max(narrow, axis=-1, keepdims=True)

    arrays = own(x, weight)
    with launches() as seen:
        found = layer(xp, *arrays).numpy()
    last = [seen[-1].arguments.leaves[k] for k in seen[-1].special.memories.values()]
    assert len(seen) == 2 and {each.dtype for each in last} == {cb.f16}
    np.testing.assert_allclose(found, layer(np, x, weight), atol=2e-2)


def test_narrowing_a_product_that_is_stored_anyway_adds_no_kernel(device):
    def layer(xp, x, weight):
        top = xp.max(product := x @ weight, axis=-1, keepdims=True)
        return xp.astype(product, np.float16) - xp.astype(top, np.float16)

    arrays = own(*(hosts := randoms((40, 16), (16, 96))))
    with launches() as seen:
        found = layer(xp, *arrays).numpy()
    assert len(seen) == 2
    np.testing.assert_allclose(found, layer(np, *hosts), atol=2e-2)


def test_a_repeated_join_takes_each_calls_own_arrays_and_axis(device):
    for turn, axis in enumerate([0, 0, 1, -1, 0, 1]):
        a, b = (each + turn for each in randoms((2, 3), (2, 3)))
        found = xp.concat(own(a, b), axis=axis) + xp.full_like(own(a)[0], turn)[0, 0]
        np.testing.assert_array_equal(found.numpy(), np.concatenate([a, b], axis) + turn)


def test_a_chain_too_long_for_one_kernel_is_cut(device):
    hosts = [np.full(5, k, np.int32) for k in range(150)]
    assert sum(own(*hosts)).numpy().tolist() == [150 * 149 // 2] * 5


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_agrees_with_numpy(device, seed):
    # The third run repeats the launches that the second recorded.
    for _ in range(3):
        Program(seed, [np.float32, np.int32][seed % 2], long=seed % 5 == 4).run(25)


@pytest.mark.parametrize("result", [cb.bool, cb.i8, cb.u32, cb.f16, cb.e4m3, cb.e2m1])
@pytest.mark.parametrize("factors", [cb.bool, cb.i32, cb.f32])
def test_a_product_can_be_followed_by_any_type(device, factors, result):
    values = np.array([[1, 1, 0], [0, 1, 0], [0, 0, 0]]).astype(factors.dtype)
    x = xp.asarray(values)
    assert (
        xp.astype(x @ x, result).numpy().tolist() == (values @ values).astype(result.dtype).tolist()
    )
    assert (x @ x > 0).numpy().tolist() == (values @ values > 0).tolist()
