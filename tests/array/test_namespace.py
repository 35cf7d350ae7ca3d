"""The functions that are not element-wise, beside array-api-strict."""

import inspect
import pickle

import array_api_strict as strict
import numpy as np
import pytest
from hypothesis import strategies as st

import cubelet as cb
from standard import TYPES, USUAL, assert_same, compare, drawn, some_shape, some_values

xp = cb.array

NOT_STANDARD = {"Device", "fft", "linalg", "__version__"}
NAMES = [n for n in strict.__all__ if n not in NOT_STANDARD and "strict" not in n.lower()]
REAL, NUMERIC = ["int32", "uint8", "float32"], ["int32", "uint8", "float32", "complex64"]


def one_of(data, choices):
    return data.draw(st.sampled_from(list(choices)))


def some_axis(data, rank):
    return data.draw(st.integers(-rank, rank - 1))


def some_axes(data, rank):
    some = tuple(k - rank * one_of(data, [0, 1]) for k in range(rank) if one_of(data, [0, 1]))
    return one_of(data, [None, some, *some[:1]])


def calling(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name if p.kind != p.POSITIONAL_ONLY else "", p.kind) for p in parameters]


@pytest.mark.parametrize("name", NAMES)
def test_it_has_each_name_of_the_standard_with_its_parameters(name):
    assert name in xp.__all__
    if inspect.isfunction(theirs := getattr(strict, name)):
        assert calling(getattr(xp, name)) == calling(theirs)


def test_an_array_has_each_attribute_of_the_standard():
    x, theirs = xp.zeros((2, 2)), vars(type(strict.zeros(1)))
    names = [name for name in theirs if name.startswith("__") or not name.startswith("_")]
    unusual = {"__buffer__", "__release_buffer__", "__dict__", "__weakref__", "__firstlineno__"}
    assert [name for name in set(names) - unusual if not hasattr(x, name)] in (
        [],
        ["__static_attributes__"],
    )
    assert x.__array_namespace__() is xp
    assert xp.__array_api_version__ == strict.__array_api_version__


def test_inspection_tells_what_the_device_has(device):
    info = xp.__array_namespace_info__()
    assert info.default_device() is device
    assert cb.device("cpu") in info.devices()
    assert info.capabilities().keys() == strict.__array_namespace_info__().capabilities().keys()
    assert ("float64" in info.dtypes()) == device.supports(cb.f64)
    assert set(info.dtypes(kind="unsigned integer")) >= {"uint8", "uint16", "uint32"}
    defaults = info.default_dtypes()
    made = [xp.asarray(x).dtype for x in ([1], [1.0], [1j])] + [xp.argmax(xp.ones(2)).dtype]
    kinds = "integral", "real floating", "complex floating", "indexing"
    assert made == [defaults[kind] for kind in kinds]


@pytest.mark.parametrize("name", TYPES)
def test_a_type_is_described_as_the_reference_describes_it(name):
    ours, theirs = getattr(xp, name), getattr(strict, name)
    kinds = ["bool", "signed integer", "unsigned integer", "integral", "numeric"]
    for kind in *kinds, "real floating", "complex floating", ("bool", "integral"):
        assert xp.isdtype(ours, kind) == strict.isdtype(theirs, kind)
    if name != "bool":
        describe = "iinfo" if "int" in name else "finfo"
        found, expected = vars(getattr(xp, describe)(ours)), vars(getattr(strict, describe)(theirs))
        assert found | {"dtype": None} == expected | {"dtype": None}


@drawn(120)
def test_reductions(device, data):
    name = one_of(
        data, ["sum", "prod", "mean", "var", "std", "max", "min", "any", "all", "count_nonzero"]
    )
    kinds = {
        "sum": NUMERIC,
        "prod": NUMERIC,
        "mean": ["float32", "complex64"],
        "max": REAL,
        "min": REAL,
    }
    dtype = one_of(data, ["float32"] if name in ("var", "std") else kinds.get(name, USUAL))
    x = some_values(
        data, data.draw(some_shape(shortest=int(name[0] in "mvs" and name != "sum"))), dtype
    )
    options = {"axis": some_axes(data, x.ndim), "keepdims": one_of(data, [False, True])}
    compare(data, lambda xp, x: getattr(xp, name)(x, **options), x, ulps=8)


@drawn(100)
def test_functions_along_one_axis(device, data):
    name = one_of(
        data, ["argmax", "argmin", "sort", "argsort", "cumulative_sum", "cumulative_prod", "diff"]
    )
    ordered = name.startswith(("arg", "sort"))
    x = some_values(
        data,
        data.draw(some_shape(1, 3, int(name[:4] == "argm"))),
        one_of(data, REAL if ordered else NUMERIC),
    )
    flag = {
        "argm": "keepdims",
        "args": "descending",
        "sort": "descending",
        "cumu": "include_initial",
    }
    options = (
        {flag[name[:4]]: one_of(data, [False, True])}
        if name != "diff"
        else {"n": one_of(data, range(4))}
    )
    options["axis"] = some_axis(data, x.ndim)
    compare(data, lambda xp, x: getattr(xp, name)(x, **options), x, ulps=8)


@drawn(120)
def test_rearranging(device, data):
    x = some_values(data, data.draw(some_shape(1)))
    y = some_values(data, x.shape, x.dtype)
    axis, other, axes = some_axis(data, x.ndim), some_axis(data, x.ndim), some_axes(data, x.ndim)
    count = one_of(data, range(3))
    expressions = [
        lambda xp, x, y: (xp.concat([x, y, x], axis=axis), xp.concat((x, y), axis=None)),
        lambda xp, x, y: xp.stack([x, y], axis=axis),
        lambda xp, x, y: (
            xp.flip(x, axis=axes),
            xp.moveaxis(x, axis, other),
            xp.unstack(x, axis=axis),
        ),
        lambda xp, x, y: (xp.roll(x, count - 5, axis=axis), xp.roll(x, count)),
        lambda xp, x, y: (xp.repeat(x, count, axis=axis), xp.repeat(x, count)),
        lambda xp, x, y: xp.repeat(x, xp.arange(x.shape[axis]) % 3, axis=axis),
        lambda xp, x, y: (xp.tile(x, (count, 2)), xp.reshape(x, (x.size, 1))),
        lambda xp, x, y: xp.squeeze(xp.expand_dims(x, axis=(axis % x.ndim, -1)), axis=-1),
        lambda xp, x, y: xp.broadcast_arrays(x[..., None], xp.arange(2)),
        lambda xp, x, y: (xp.tril(x[None, ...], k=count - 1), xp.triu(x[None, ...].mT, k=axis)),
        lambda xp, x, y: xp.meshgrid(
            xp.reshape(x, (-1,)), xp.reshape(y, (-1,))[::2], indexing="xy"
        ),
        lambda xp, x, y: (
            xp.where(x == y, x, xp.ones_like(y)),
            xp.astype(x, xp.bool),
            xp.astype(x, xp.complex64),
        ),
    ]
    compare(data, one_of(data, expressions), x, y)


@drawn(60)
def test_sets_and_searches(device, data):
    x = some_values(data, data.draw(some_shape(1)))
    y = some_values(data, None, x.dtype)
    compare(data, lambda xp, x: (xp.nonzero(x), xp.unique_all(x)), x)
    invert = one_of(data, [False, True])
    assert_same(xp.isin(xp.asarray(y), xp.asarray(x), invert=invert), np.isin(y, x, invert=invert))
    assert_same(xp.unique_values(xp.asarray(x)), np.unique(x))
    assert_same(tuple(xp.unique_counts(xp.asarray(x))), np.unique(x, return_counts=True))
    assert_same(tuple(xp.unique_inverse(xp.asarray(x))), np.unique(x, return_inverse=True))
    if x.dtype.name in REAL:
        side = one_of(data, ["left", "right"])
        search = lambda xp, x, y: xp.searchsorted(x, y, side=side, sorter=xp.argsort(x))  # noqa: E731
        compare(data, search, x.ravel(), y)


@drawn(40)
def test_products(device, data):
    dtype, (m, n, k) = one_of(data, ["int32", "float32", "complex64"]), data.draw(some_shape(3))
    a = some_values(data, one_of(data, [(k,), (m, k), (2, m, k), (2, 1, m, k)]), dtype)
    b = some_values(data, one_of(data, [(k,), (k, n), (2, k, n)]), dtype)
    compare(data, lambda xp, a, b: a @ b, a, b)
    compare(data, lambda xp, a, b: xp.tensordot(a, b, axes=([-1], [b.ndim // 3])), a, b)
    compare(data, lambda xp, a, b: xp.vecdot(a, b), a, some_values(data, (k,), dtype))


@pytest.mark.parametrize(
    "make",
    [
        lambda xp: xp.arange(5),
        lambda xp: xp.arange(10, -3, -4, dtype=xp.int8),
        lambda xp: xp.arange(3, 1),
        lambda xp: xp.arange(0.5, 3, 0.25, dtype=xp.float32),
        lambda xp: xp.linspace(-1, 1, 7, dtype=xp.float32),
        lambda xp: xp.linspace(0, 1j, 4, dtype=xp.complex64, endpoint=False),
        lambda xp: xp.linspace(2, 5, 1, dtype=xp.float32),
        lambda xp: xp.eye(3, 4, k=1, dtype=xp.int16),
        lambda xp: xp.eye(2, dtype=xp.complex64),
        lambda xp: (xp.full((2, 1), True), xp.full(2, -7), xp.full((), 2j, dtype=xp.complex64)),
        lambda xp: (xp.zeros((0, 2), dtype=xp.uint8), xp.ones(2, dtype=xp.bool)),
        lambda xp: xp.full_like(xp.asarray([[1, 2]], dtype=xp.int8), 9),
        lambda xp: (
            xp.asarray([True, 2]),
            xp.asarray([[], []], dtype=xp.float32),
            xp.asarray(range(3)),
        ),
        lambda xp: xp.asarray([1, 2.5j], dtype=xp.complex64),
        lambda xp: xp.asarray(strict.asarray([1 + 2j], dtype=strict.complex64)),
    ],
)
def test_creation(device, make):
    assert_same(make(xp), make(strict), ulps=2)


def test_asarray_copies_foreign_memory_unless_told_not_to():
    source = np.zeros(2, "f4")
    own, shared, lent = xp.asarray(source), xp.asarray(source, copy=False), xp.from_dlpack(source)
    source[0] = 1
    assert [float(x[0]) for x in (own, shared, lent)] == [0, 1, 1]
    assert xp.asarray(own) is own
    for impossible in ([1.0], source.astype("c8")):
        with pytest.raises(ValueError, match="without a copy"):
            xp.asarray(impossible, copy=False)


def test_a_complex_array_travels(device):
    if device.name == "cubins":
        pytest.skip("this stand-in cannot be found by its name")
    values = np.array([[1 + 2j, 3j]], "c8")
    z = xp.asarray(values).T
    assert_same(pickle.loads(pickle.dumps(z)), values.T)
    assert_same(xp.from_dlpack(z.to_device("cpu")).to_device(device), values.T)
    np.testing.assert_array_equal(np.from_dlpack(z, device="cpu"), values.T, strict=True)
    assert (z.dtype, z.dtype == np.complex64, str(z)) == (xp.complex64, True, str(values.T))


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (lambda: xp.asarray([1, 300], dtype=xp.int8), OverflowError),
        (lambda: xp.asarray([2**63, -1]), OverflowError),
        (lambda: xp.asarray([[1], [2, 3]]), ValueError),
        (lambda: xp.asarray(["a"]), TypeError),
        (lambda: xp.asarray([1j], dtype=xp.float32), TypeError),
        (lambda: xp.arange(300, dtype=xp.uint8), OverflowError),
        (lambda: xp.arange(0, 1, 0), ValueError),
        (lambda: xp.zeros(-1), ValueError),
        (lambda: xp.zeros(2, dtype="text"), TypeError),
        (lambda: xp.concat([xp.ones((2, 2)), xp.ones((2, 3))]), ValueError),
        (lambda: xp.stack([xp.ones(1), xp.ones(())]), ValueError),
        (lambda: xp.sum(xp.ones(2), axis=1), IndexError),
        (lambda: xp.sum([1, 2]), TypeError),
        (lambda: xp.max(xp.ones(0)), ValueError),
        (lambda: xp.squeeze(xp.ones(2), axis=0), ValueError),
        (lambda: xp.cumulative_sum(xp.ones((2, 2))), ValueError),
        (lambda: xp.vecdot(xp.ones(1), xp.ones(2)), ValueError),
        (lambda: xp.tensordot(xp.ones((2, 3)), xp.ones((3, 2))), ValueError),
        (lambda: bool(xp.ones(2)), ValueError),
        (lambda: [0, 1][xp.asarray(1.0)], TypeError),
        (lambda: xp.ones(2) + xp.ones(2, device="check"), cb.LaunchError),
    ],
)
def test_a_mistake_is_an_error_of_the_usual_kind_at_its_line(mistake, kind):
    with pytest.raises(kind) as caught:
        mistake()
    assert isinstance(caught.value, cb.Error)


def test_known_traps(device):
    nan, f16 = xp.nan, xp.float16
    for values, largest, place in ([2, nan, 9, nan], nan, 1), ([-xp.inf] * 2, -xp.inf, 0):
        np.testing.assert_equal(float(xp.max(xp.asarray(values))), largest)
        assert int(xp.argmax(xp.asarray(values))) == place
    assert float(xp.mean(xp.full(4096, 32, dtype=f16))) == 32
    a, b = xp.asarray([300, 300], dtype=f16), xp.asarray([300, -300], dtype=f16)
    assert float(xp.vecdot(a, b)) == float(a @ b) == 0
    assert float(xp.var(xp.asarray([20000.0, 20001, 20002, 20003]))) == 1.25
    assert xp.all(xp.full((64, 64), 1 + 2**-12) @ xp.eye(64) == 1.000244140625)
    assert_same(xp.sum(xp.zeros((3, 0)), axis=1), np.zeros(3, "f4"))
    assert_same(xp.ones((2, 0)) @ xp.ones((0, 2)), np.zeros((2, 2), "f4"))
    assert_same(xp.sum(xp.reshape(xp.arange(6), (3, 2))[::-1], axis=1), np.array([9, 5, 1]))
    x = xp.asarray([1, 2, 3, 4])
    x[1:] += x[:-1]
    assert_same(x, np.array([1, 3, 5, 7]))
    a = xp.asarray([3, 4])
    b = a * 2
    a[1] = 0
    assert_same(b, np.array([6, 8]))


def test_a_sum_counts_past_32_bits():
    assert int(xp.sum(xp.broadcast_to(xp.asarray(1), (65536, 32769)))) == 2147549184
