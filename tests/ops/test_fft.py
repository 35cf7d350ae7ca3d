"""The Fourier transforms, against NumPy's in double precision."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import cubelet as cb
from cubelet import ops
from cubelet.ops._fft import launches, plans
from draws import BF16, assert_close

NAMES = ["fft", "ifft", "rfft", "irfft"]
LENGTHS = [1, 2, 3, 4, 6, 8, 15, 22, 37, 49, 64, 74, 96, 143, 210, 256]
# A function and a length that take each, when shared memory has this many cells.
STRATEGIES = {
    "three passes": ("rfft", 4096, 32),
    "convolution": ("ifft", 59, 128),
    "convolution in passes": ("irfft", 123, 128),
    "convolution in three passes": ("fft", 601, 32),
}


def assert_transformed(found, expected, dtype):
    """`found` is complex, or real, or a tuple of parts. Errors are relative to the typical term."""
    if np.iscomplexobj(expected):
        parts = found if isinstance(found, tuple) else (found.real, found.imag)
        found, expected = np.stack(parts), np.stack([expected.real, expected.imag])
    assert_close(found, expected, dtype, 16, np.sqrt(np.mean(np.square(expected))))


def compare(draw, name, n, lines, dtype):
    """With any axis, norm, form and strides, and an input that may be cut or padded."""
    axis, norm = draw.integer(0, len(lines)), draw.one_of(["backward", "ortho", "forward"])
    given = n // 2 + 1 if name == "irfft" else n
    given = draw.one_of([given, given, given + 3, (given + 1) // 2])
    shape = *lines[:axis], given, *lines[axis:]
    form = draw.one_of([None, "pairs", "split"])
    x = exact = draw.tensor(shape, dtype)
    if name != "rfft":
        imag = draw.tensor(shape, dtype)
        exact, both = x + 1j * imag.astype("f8"), np.stack([x, imag], -1)
        x = {"split": (x, imag), "pairs": draw.laid_out(both)}.get(form)
        if x is None:
            x = np.asarray(exact, f"c{2 * imag.itemsize}", draw.one_of("CF"))
            x = np.flip(np.flip(x).copy()) if draw.flag(0.25) else x
    exact = exact.astype("f8" if name == "rfft" else "c16")
    expected = getattr(np.fft, name)(exact, n, axis, norm)
    out = None
    if name == "irfft" or form == "pairs":
        out = draw.out(expected.shape + (2,) * (name != "irfft"), dtype)
    elif form == "split":
        out = tuple(draw.out(expected.shape, dtype) for _ in range(2))
        out = None if any(each is None for each in out) else out
    found = getattr(ops, name)(x, n=n, axis=axis - len(shape), norm=norm, form=form, out=out)
    if form == "pairs" and name != "irfft":
        found = found[..., 0], found[..., 1]
    assert_transformed(found, expected, dtype)


def limit_room(monkeypatch, in_lanes, cells=128):
    monkeypatch.setattr(plans, "room", lambda device, dtype: plans.Room(in_lanes, cells, cells))


@pytest.mark.parametrize("name", NAMES)
def test_transforms_match_numpy(device, draw, name):
    lines = draw.shape((0, 3), 20)
    compare(draw, name, draw.one_of(LENGTHS), lines, draw.one_of(["f4", "f4", "f8"]))


@pytest.mark.full
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_is_right_by_itself(device, diagnoses, monkeypatch, draw, strategy):
    name, n, cells = STRATEGIES[strategy]
    limit_room(monkeypatch, device.is_simd, cells)
    compare(draw, name, n, (2 if diagnoses else 9,), "f4")


@pytest.mark.full
@pytest.mark.parametrize(("name", "n"), [("rfft", 30), ("irfft", 512)])
def test_lines_in_lanes_have_no_races(monkeypatch, draw, name, n):
    limit_room(monkeypatch, True)
    with cb.device("check", plane_dim=4):
        compare(draw, name, n, (5,), "f4")


@pytest.mark.full
@pytest.mark.parametrize("name", NAMES)
def test_every_short_length(draw, name):
    for n in range(1, 200):
        x = draw.values((3, n)) + (0 if name == "rfft" else 1j * draw.values((3, n)))
        expected = getattr(np.fft, name)(x.astype(np.result_type(x, "f8")), n)
        assert_transformed(getattr(ops, name)(x, n=n), expected, "f4")


@pytest.mark.full
@pytest.mark.parametrize(("n", "dtype"), [(1 << 20, "f8"), (3**12, "f4"), (200_003, "f4")])
def test_long_transforms_keep_their_accuracy(draw, n, dtype):
    x = draw.values(n, dtype)
    assert_transformed(ops.fft(x + 0j), np.fft.fft(x.astype("f8")), dtype)


@pytest.mark.full
def test_the_longest_line_that_fits_takes_one_launch(device, monkeypatch, draw):
    n, passes = plans.room(device, cb.f32).most, []
    prepare = launches._prepare
    monkeypatch.setattr(launches, "_prepare", lambda *a: passes.append(a) or prepare(*a))
    x = draw.values((2, 2 * n))
    assert_transformed(ops.rfft(x), np.fft.rfft(x.astype("f8")), "f4")
    assert len(passes) == 1


@pytest.mark.full
def test_lines_that_need_scratch_memory_go_in_groups(draw):
    x = draw.values((2, 3, 20_011))
    assert_transformed(ops.rfft(x), np.fft.rfft(x.astype("f8")), "f4")


def test_a_new_length_compiles_nothing(monkeypatch, draw):
    ops.fft(np.ones((5, 12), "c8"))
    monkeypatch.delattr(cb.Kernel, "_specialise")
    x = draw.values((9, 2 * 7 * 13)).astype("c8")
    assert_transformed(ops.fft(x), np.fft.fft(x.astype("c16")), "f4")


def test_pytorch_tensors_are_viewed_even_when_conjugated():
    x = torch.randn(3, 12, dtype=torch.complex64, requires_grad=True)
    for given in x, x.conj():
        expected = torch.fft.ifft(given.to(torch.complex128)).numpy(force=True)
        assert_transformed(ops.ifft(given).numpy(), expected, "f4")
    out = torch.empty_like(x)
    assert ops.fft(x, out=out) is out and torch.equal(out, ops.fft(x))
    with pytest.raises(cb.LaunchError, match="plain complex"):
        ops.fft(x, out=out.conj())


@pytest.mark.full
def test_arrays_take_pairs_or_tuples(device, draw):
    if device.name == "cubins":
        pytest.skip("has no arrays")
    x = draw.values((3, 12, 2))
    found = ops.fft(cb.asarray(x), form="pairs")
    assert isinstance(found, cb.Array)
    assert_transformed(
        found.numpy().view("c8"), np.fft.fft(x.view("c8").astype("c16"), axis=1), "f4"
    )
    with pytest.raises(cb.LaunchError, match="cannot hold the complex result"):
        ops.rfft(cb.asarray(x))


def test_out_may_be_the_input_or_overlap_it(draw):
    memory = draw.values((4, 24)).view("c8")
    for x, out in (memory, memory), (memory[:3], memory[1:]):
        expected = np.fft.fft(x.astype("c16"))
        assert ops.fft(x, out=out) is out
        assert_transformed(out, expected, "f4")


@pytest.mark.full
@pytest.mark.parametrize(
    ("dtype", "result"), [("f2", "f4"), (BF16, "f4"), ("i2", "f4"), ("i8", "f8")]
)
def test_other_types_are_widened_as_they_are_read(dtype, result):
    x = np.array([[3, -1, 4, 1, -5, 9, 2, 6]]).astype(dtype)
    assert_transformed(ops.rfft(x), np.fft.rfft(x.astype("f8")), result)


def test_a_nan_stays_in_its_line():
    x = np.ones((3, 12), "c8")
    x[1, 5] = np.nan
    assert np.isnan(ops.fft(x)).sum(1).tolist() == [0, 12, 0]


def test_empty_inputs():
    assert ops.rfft(np.empty((0, 8), "f4")).shape == (0, 5)
    assert ops.fft(np.empty((1, 0), "c8"), n=2).tolist() == [[0, 0]]


@pytest.mark.full
def test_addresses_past_32_bits():
    far = as_strided(np.empty((1 << 31) + 8, "u1"), (2, 4), (1 << 31, 1))
    far[...] = [[1, 2, 3, 4], [5, 0, 0, 9]]
    assert ops.rfft(far).tolist() == [[10, -2 + 2j, -2], [14, 5 + 9j, -4]]


@pytest.mark.full
def test_a_table_that_was_only_recorded_is_not_kept(draw):
    x = cb.asarray(draw.values((2, 2 * 3 * 29, 2)))
    with cb.Graph():
        ops.fft(x, form="pairs")
    expected = np.fft.fft(x.numpy().view("c8").astype("c16"), axis=1)
    assert_transformed(ops.fft(x, form="pairs").numpy().view("c8"), expected, "f4")


X = np.ones((2, 4), "c8")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.fft(X, axis=2), "not an axis"),
        (lambda: ops.fft(X, n=0), "at least 1 point"),
        (lambda: ops.fft(X, n=2.5), "'n' must be an integer"),
        (lambda: ops.irfft(X[:, :1]), "at least 1 point"),
        (lambda: ops.fft(X, norm="both"), "'norm' must be"),
        (lambda: ops.fft(X, form="polar"), "'form' must be"),
        (lambda: ops.fft(X.real, form="pairs"), "must end in 2"),
        (lambda: ops.fft((X.real, X.imag[:1])), "one shape and type"),
        (lambda: ops.fft([1, 2]), "must be a tensor"),
        (lambda: ops.rfft(X), "needs real numbers"),
        (lambda: ops.fft(X, out=X.real), "complex tensor of shape"),
        (lambda: ops.fft(X, out=X.astype("c16")), "complex tensor of shape"),
        (lambda: ops.fft((X.real, X.imag), out=(X.real, X.real)), "overlap each other"),
        (lambda: ops.fft(X, out=np.broadcast_to(X[0], X.shape)), "cannot be written"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(cb.LaunchError, match=message):
        call()
