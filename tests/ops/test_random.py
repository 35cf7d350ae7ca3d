"""The random stream: its published and pinned values, its distributions, and its two ways in."""

import hashlib

import ml_dtypes
import numpy as np
import pytest
import torch

import cubelet as cb
from cubelet import ops
from cubelet.ops._random.quantile import normal_quantile
from draws import BF16, INTEGERS, examples

FLOATS = ["f4", "f8", "f2", BF16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
# Counter, key and result: the philox4x32 vectors of 10 rounds in tests/kat_vectors of Random123,
# by D. E. Shaw Research.
KNOWN_ANSWERS = np.uint32(
    [
        [int(word, 16) for word in line.split()]
        for line in (
            "00000000 00000000 00000000 00000000 00000000 00000000 "
            "6627e8d5 e169c58d bc57ac4c 9b00dbd8",
            "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff "
            "408f276d 41c83b0e a20bc7c6 6d5451fd",
            "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 "
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        )
    ]
)
SEED = 0xFEDCBA9876543210


def philox(counter, key):
    """On Python's integers, or arrays of them."""
    (a, b, c, d), (k0, k1), low = counter, key, 2**32 - 1
    for _ in range(10):
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = q >> 32 ^ b ^ k0, q & low, p >> 32 ^ d ^ k1, p & low
        k0, k1 = k0 + 0x9E3779B9 & low, k1 + 0xBB67AE85 & low
    return a, b, c, d


def bits(seed, offset, shape, words):
    """The first words of each position, joined into one Python integer, as the docs define them."""
    positions = np.arange(np.prod(shape, dtype=int), dtype="u8") + np.uint64(offset)
    block, joined = positions >> 2, 0
    for number in range(words):
        counter = block % 2**32, block >> 32, block * 0 + number, block * 0
        found = philox(counter, (seed % 2**32, seed % 2**64 >> 32))
        joined = joined * 2**32 + np.choose((positions % 4).astype(int), found).astype(object)
    return joined.reshape(shape)


def uniforms(seed, offset, shape, dtype):
    kept = ml_dtypes.finfo(dtype).nmant + 1
    return (np.asarray(bits(seed, offset, shape, 2) >> 64 - kept, "f8") / 2**kept).astype(dtype)


def integers(seed, offset, shape, low, high, dtype):
    words = 4 if np.dtype(dtype).itemsize == 8 else 2
    return np.asarray(low + (bits(seed, offset, shape, words) * (high - low) >> 32 * words), dtype)


def quantiles(words, width):
    """From the nearer tail, which keeps its digits, or near the middle from the middle."""
    words = np.asarray(words, object).ravel()
    tail = (2 * np.minimum(words, 2**width - 1 - words) + 1).astype("f8") / 2**width
    middle = ((2 * words + 1 - 2**width) / 2**width).astype("f8")
    far = -torch.special.ndtri(torch.from_numpy(tail / 2)).numpy() * np.sign(middle)
    return np.where(tail < 0.5, far, torch.erfinv(torch.from_numpy(middle)).numpy() * 2**0.5)


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def stream(draw):
    """A seed, and an offset that may be just below a carry."""
    seed = draw.one_of([0, 7, -3, SEED, 2**64 - 1])
    return seed, draw.one_of([0, 2**32 - 8, 2**34 - 8, 2**63]) + draw.one_of([0, 0, 1, 2, 3, 4])


def test_philox_gives_the_published_answers(device):
    @cb.kernel
    def encrypt(given, out):
        row = given[cb.ABSOLUTE_POS]
        words = ops.philox((row[0], row[1], row[2], row[3]), (row[4], row[5]))
        out.vectors(4)[cb.ABSOLUTE_POS, 0] = words

    out = np.empty((3, 4), "u4")
    encrypt.over(3)(KNOWN_ANSWERS, out)
    assert_same(out, KNOWN_ANSWERS[:, 6:])


def test_the_reference_gives_the_published_answers():
    for row in KNOWN_ANSWERS.tolist():
        assert list(philox(row[:4], row[4:6])) == row[6:]


PINNED = {
    "rand f32": (lambda n: ops.rand(n, seed=SEED, offset=5), "cd2b247127cc6904"),
    "rand f64": (lambda n: ops.rand(n, seed=SEED, offset=5, dtype=cb.f64), "c6dac0ebbb6fee71"),
    "randn f32": (lambda n: ops.randn(n, seed=SEED, offset=5), "46e99680b9e40dbe"),
    "randn f64": (lambda n: ops.randn(n, seed=SEED, offset=5, dtype=cb.f64), "cccec11785ca3374"),
    "randn bf16": (lambda n: ops.randn(n, seed=SEED, offset=5, dtype=cb.bf16), "3bf3491d27ce0770"),
    "bernoulli": (lambda n: ops.bernoulli(0.3, n, seed=SEED, offset=5), "97f5bd1708c406ae"),
    "randint": (lambda n: ops.randint(-5, 2**31, n, seed=SEED, offset=5), "4edc4a011bbe291b"),
}


@pytest.mark.parametrize("name", PINNED)
def test_the_stream_never_changes(name, device):
    """Users store seeds. A failure here is never mended by changing the digest."""
    make, digest = PINNED[name]
    assert hashlib.sha256(make(50_000).tobytes()).hexdigest()[:16] == digest


@examples(4)
def test_uniforms_are_the_leading_bits(draw, device):
    (seed, offset), shape, dtype = stream(draw), draw.shape((0, 3)), draw.one_of(FLOATS)
    found = ops.rand(shape, seed=seed, offset=offset, dtype=dtype, out=draw.out(shape, dtype))
    assert_same(found, uniforms(seed, offset, shape, dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_largest_uniform_is_below_one(dtype):
    """This position's first word is 0xFFFFFFCC."""
    offset = 44126575
    assert bits(0, offset, (), 1) == 0xFFFFFFCC
    assert 0.87 < float(ops.rand(1, seed=0, offset=offset, dtype=dtype)[0]) < 1


@examples(2)
def test_normals_are_quantiles_of_the_bits(draw, device):
    (seed, offset), shape, dtype = stream(draw), draw.shape((0, 3)), draw.one_of(FLOATS[:4])
    found = ops.randn(shape, seed=seed, offset=offset, dtype=dtype, out=draw.out(shape, dtype))
    words, limits = 1 + (dtype == "f8"), ml_dtypes.finfo(dtype)
    expected = quantiles(bits(seed, offset, shape, words), 32 * words).reshape(shape)
    error = {4: 1e-6, 8: 2e-15}.get(found.itemsize, float(limits.eps) / 2 + 1e-6)
    assert found.dtype == dtype
    np.testing.assert_allclose(
        found.astype("f8"), expected, error, float(limits.smallest_subnormal)
    )


@pytest.mark.parametrize(
    ("width", "error", "digest"),
    [(32, 1e-6, "6b7e82703195391c"), (64, 2e-15, "9d04db7abf6db4a2")],
    ids=["f32", "f64"],
)
def test_normals_are_accurate_and_pinned_to_the_ends_of_the_tails(width, error, digest, device):
    @cb.kernel
    def convert(words, out):
        out[cb.ABSOLUTE_POS] = normal_quantile(words[cb.ABSOLUTE_POS])

    top = 2**width - 1
    small = [k * 0x9E3779B97F4A7C15 % 2**width >> k % width for k in range(4000)]
    words = [*small, *(top - k for k in small), *(k ^ 1 << width - 1 for k in small)]
    out = np.empty(len(words), f"f{width // 8}")
    convert.over(len(words))(np.array(words, f"u{width // 8}"), out)
    np.testing.assert_allclose(out, quantiles(words, width), error)
    assert_same(out[:4000], -out[4000:8000])
    assert hashlib.sha256(out.tobytes()).hexdigest()[:16] == digest


@examples(4)
def test_integers_are_a_fraction_of_the_range(draw, device):
    (seed, offset), shape, dtype = stream(draw), draw.shape((0, 3)), np.dtype(draw.one_of(INTEGERS))
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    ranges = [
        (least, most + 1),
        (least + 1, most + 1),
        (least, most // 3),
        (3, 9),
        (most, most + 1),
    ]
    for low, high in ranges:
        out = draw.out(shape, dtype)
        found = ops.randint(low, high, shape, seed=seed, offset=offset, dtype=dtype, out=out)
        assert_same(found, integers(seed, offset, shape, low, high, dtype))


@examples(3)
def test_trials_compare_a_word_with_the_probability(draw, device):
    (seed, offset), shape = stream(draw), draw.shape()
    dtype = draw.one_of(["?", "u1", "f4", BF16])
    chances = draw.random.random(shape[draw.integer(0, len(shape)) :])
    chances = draw.laid_out(np.asarray(np.clip(chances * 1.2 - 0.1, 0, 1), draw.one_of(FLOATS[:4])))
    for p in 0, 0.3, 1, chances:
        out = draw.out(shape, dtype)
        found = ops.bernoulli(p, shape, seed=seed, offset=offset, dtype=dtype, out=out)
        limit = np.floor(np.asarray(p).astype("f4").astype("f8") * 2**32)
        assert_same(found, (bits(seed, offset, shape, 1).astype("f8") < limit).astype(dtype))


def test_the_distributions_have_their_moments():
    n = 1 << 20
    u, z = ops.rand(n, seed=1).astype("f8"), ops.randn(n, seed=2).astype("f8")
    means = [(u, 1 / 2), (u**2, 1 / 3), (z, 0), (z**2, 1), (z**4, 3), (z[1:] * z[:-1], 0)]
    means += [(ops.bernoulli(0.01, n, seed=3), 0.01), (ops.randint(0, 7, n, seed=4), 3)]
    for sample, mean in means:
        assert abs(sample.mean() - mean) < 4 * sample.std() / n**0.5


@cb.kernel
def draw_each(seed, offset, u, z, b, k):
    i = cb.ABSOLUTE_POS
    if i < len(u):
        u[i] = ops.rand_at(seed, i, offset=offset, dtype=u.dtype)
        z[i] = ops.randn_at(seed, i, offset=offset, dtype=z.dtype)
        b[i] = ops.bernoulli_at(seed, i, 0.3, offset=offset)
        k[i] = ops.randint_at(seed, i, -7, 2**31, offset=offset, dtype=k.dtype)


def filled(n, seed, offset, floats="f4", ints="i4"):
    where = {"seed": seed, "offset": offset}
    return [
        ops.rand(n, dtype=floats, **where),
        ops.randn(n, dtype=floats, **where),
        ops.bernoulli(0.3, n, **where),
        ops.randint(-7, 2**31, n, dtype=ints, **where),
    ]


@pytest.mark.full
@pytest.mark.parametrize(
    ("given", "seed", "offset", "types"),
    [
        ((-5, 3), -5, 3, ("f4", "i4")),
        ((np.uint64(SEED), 2**34 - 9), SEED, 2**34 - 9, ("f8", "int64")),
        ((tuple(np.uint32([1, 2])), np.uint32(2**32 - 9)), 2**33 + 1, 2**32 - 9, ("f2", "i4")),
    ],
)
def test_a_kernel_draws_what_a_fill_does_in_any_launch(given, seed, offset, types, device):
    expected = filled(77, seed, offset, *types)
    for launch in draw_each.over(77), draw_each[4, 20]:
        found = [np.zeros_like(x) for x in expected]
        launch(*given, *found)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)


def test_a_kernel_can_draw_whole_blocks(device):
    @cb.kernel
    def draw_blocks(u, z, b, k):
        j = cb.ABSOLUTE_POS
        u.vectors(4)[j] = ops.rand_at(SEED, 4 * j, offset=8, block=True)
        z.vectors(4)[j] = ops.randn_at(SEED, 4 * j, offset=8, block=True)
        b.vectors(4)[j] = ops.bernoulli_at(SEED, 4 * j, 0.3, offset=8, block=True)
        k.vectors(4)[j] = ops.randint_at(SEED, 4 * j + 1, -7, 2**31, offset=8, block=True)

    expected = filled(76, SEED, 8)
    found = [np.zeros_like(x) for x in expected]
    draw_blocks.over(19)(*found)
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)


def test_a_kernel_with_seeds_in_halves_has_no_64_bit_type():
    halves = tuple(np.uint32([1, 2]))
    tensors = [np.empty(4, dtype) for dtype in ("f4", "f4", "?", "i4")]
    ir = draw_each.over(4).compile(halves, halves, *tensors, target="vulkan-minimal").ir
    assert "u32" in ir and not any(name in ir for name in ("u64", "i64", "f64"))


def test_the_result_is_where_it_was_asked_for(device):
    expected = uniforms(1, 0, (2, 3), "f4")
    tensor, array = (
        ops.rand(seed=1, like=torch.empty(2, 3)),
        ops.rand((2, 3), seed=1, device=device),
    )
    assert isinstance(tensor, torch.Tensor) and array.device is device
    assert ops.rand(5, seed=1, like=array).device is device
    turned = torch.empty(3, 2).T
    assert ops.rand(seed=1, out=turned) is turned
    for found in tensor, array, turned:
        assert_same(found.numpy(), expected)
    assert ops.randn((3, 0), seed=1).shape == (3, 0)


def test_probabilities_give_the_result_its_kind_and_may_be_overwritten():
    p = torch.linspace(0, 1, 41)
    expected = ops.bernoulli(p, seed=1)
    assert expected.dtype == torch.bool and 10 < expected.sum() < 30
    shifted = torch.cat([p, p[:1]])
    assert (ops.bernoulli(shifted[:-1], seed=1, out=shifted[1:]) == expected).all()
    assert (ops.bernoulli(p, seed=1, out=p) == expected).all()


def test_a_fill_reaches_far_addresses():
    out = np.empty((3, 2**30 + 8), "f2")[:, :5]
    assert_same(ops.rand(seed=1, out=out), uniforms(1, 0, (3, 5), "f2"))


@pytest.mark.full
def test_a_fill_goes_past_two_billion_elements():
    found = ops.randint(0, 256, 2**31 + 7, seed=1, dtype=cb.u8)
    assert_same(found[-20:], integers(1, 2**31 - 13, 20, 0, 256, "u1"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.rand(seed=1), "needs a 'shape'"),
        (lambda: ops.rand(-1, seed=1), "'shape' must be an integer of at least 0"),
        (lambda: ops.rand(3, seed=1.5), "'seed' must be an integer"),
        (lambda: ops.rand(3, seed=2**64), "'seed' must be from"),
        (lambda: ops.rand(3, seed=1, offset=-1), "'offset' must be from 0"),
        (lambda: ops.rand(3, seed=1, offset=2**64 - 2), "pass the stream's end"),
        (lambda: ops.randn(3, seed=1, dtype=cb.i32), "dtype must be one of"),
        (lambda: ops.rand(3, seed=1, out=np.empty(4, "f4")), "'out' must be f32 of shape"),
        (lambda: ops.rand(seed=1, out=np.broadcast_to(0.0, 3)), "cannot be written"),
        (lambda: ops.rand(seed=1, out=np.empty(4), device="cpu"), "only one of"),
        (lambda: ops.randint(4, 4, 3, seed=1), "no integer from 4 up to 4"),
        (lambda: ops.randint(0, 257, 3, seed=1, dtype=cb.u8), "u8 does not hold"),
        (lambda: ops.randint(0, 2, 3, seed=1, dtype=cb.f32), "dtype must be one of"),
        (lambda: ops.bernoulli(np.nan, 3, seed=1), "not between 0 and 1"),
        (lambda: ops.bernoulli(np.ones(2, "i4"), seed=1), "must hold floats"),
        (lambda: ops.bernoulli(np.ones(2), 3, seed=1), "does not broadcast"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(cb.LaunchError, match=message):
        call()


def test_a_bad_probability_in_a_tensor_is_a_fault(device):
    for bad in 1.5, -1, np.nan:
        with pytest.raises(cb.KernelFault, match="not between 0 and 1"):
            ops.bernoulli(np.float32([0.5, 0.5, 0.5, 0.5, bad]), seed=1)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda n: ops.rand_at(0.5, n), cb.CompileError, "is an integer"),
        (lambda n: ops.rand_at(1, n / 2), cb.CompileError, "is an integer"),
        (lambda n: ops.rand_at(1, n, dtype=cb.i32), cb.CompileError, "random floats"),
        (lambda n: ops.randint_at(1, 0, 0, n, dtype=cb.f32), cb.CompileError, "random integers"),
        (lambda n: ops.randint_at(1, 0, 0, n * 0.5), cb.CompileError, "are integers"),
        (lambda n: ops.randint_at(1, 0, n, n), cb.KernelFault, "no integer from 300"),
        (lambda n: ops.randint_at(1, 0, 0, n, dtype=cb.u8), cb.KernelFault, "does not hold"),
        (lambda n: ops.bernoulli_at(1, 0, n), cb.KernelFault, "not between 0 and 1"),
    ],
)
def test_mistakes_in_a_kernel_are_reported(function, error, message):
    @cb.kernel
    def apply(function, n, out):
        out[0] = function(n)

    with pytest.raises(error, match=message):
        apply.over(1)(function, 300, np.empty(1, "f4"))
