"""Each element-wise function, on every type that the standard gives it, beside array-api-strict."""

import inspect
import itertools
import operator

import array_api_strict as strict
import numpy as np
import pytest
from array_api_strict import _elementwise_functions
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import cubelet as cb
from standard import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    TYPES,
    as_numpy,
    assert_same,
    compare,
    drawn,
    require,
    some_values,
)

xp = cb.array

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-12, 25.0, -88.9, 1e25, np.inf, -np.inf, np.nan]
NAMES = [
    n
    for n in strict.__all__
    if n in vars(_elementwise_functions) and n not in ("broadcast_to", "iinfo")
]
# NumPy's own results for these are less accurate than ours, or its special values are not C's.
LOOSE = {"expm1", "log1p", "pow", "sign", "reciprocal", "divide", "multiply", "square"}


def arity(name):
    return sum(
        p.default is p.empty for p in inspect.signature(getattr(strict, name)).parameters.values()
    )


def accepts(name, dtype):
    try:
        with np.errstate(all="ignore"):
            getattr(strict, name)(*[strict.ones(1, dtype=getattr(strict, dtype))] * arity(name))
    except TypeError:
        return False
    return True


def samples(dtype, name):
    random = np.random.default_rng(0)
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        low = (
            []
            if name == "pow" or "shift" in name
            else [limits.min, max(-7, limits.min), max(-1, limits.min)]
        )
        return np.array([*low, 0, 1, 2, 3, 7, 8, 33, 64, limits.max], dtype)
    if dtype in FLOATS:
        return np.array([*SPECIAL, *random.normal(0, 2, 30)], dtype)
    usual = random.normal(0, 1.5, (2, 30))
    special = (
        [] if name in LOOSE else [complex(*pair) for pair in itertools.product(SPECIAL, SPECIAL)]
    )
    return np.array([*special, *usual[0] + 1j * usual[1]], dtype)


def assert_close(found, expected, ulps):
    """A part of a complex number is measured against the larger part."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if found.dtype.kind not in "fc":
        return np.testing.assert_array_equal(found, expected)
    limits, finite = np.finfo(found.dtype), np.nan_to_num(expected, posinf=0, neginf=0)
    allowed = ulps * limits.eps * np.maximum(abs(finite.real), abs(finite.imag)) + limits.tiny
    for a, b in (found.real, expected.real), (found.imag, expected.imag):
        with np.errstate(all="ignore"):
            wrong = ~((a == b) | (abs(a - b) <= allowed) | np.isnan(a) & np.isnan(b))
        assert not wrong.any(), (np.argwhere(wrong)[:5], found[wrong][:5], expected[wrong][:5])


CASES = [(n, t) for n in NAMES for t in TYPES if accepts(n, t)]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_a_function_agrees_with_the_reference(device, name, dtype):
    require(device, dtype)
    values = samples(dtype, name)
    operands = [values] if arity(name) == 1 else [values[:, None], values]
    with np.errstate(all="ignore"):
        expected = as_numpy(getattr(strict, name)(*map(strict.asarray, operands)))
    found = getattr(xp, name)(*map(xp.asarray, operands)).numpy()
    if name == "logaddexp":
        # Its error is relative to the larger argument, which near a result of 0 is up to 1.
        found, expected = (np.where(abs(expected) < 0.5, x + 1, x) for x in (found, expected))
    if device.name.startswith("webgpu") and values.dtype.kind in "fc":
        # Its plain arithmetic may lose a NaN.
        finite = np.isfinite(expected) & np.isfinite(operands[0]) & np.isfinite(operands[-1])
        found, expected = found[finite], expected[finite]
    if dtype in COMPLEX:
        # The standard leaves open the sign of an infinity beside a NaN.
        for x in (found, expected) if found.dtype.kind == "c" else ():
            for part, other in (x.real, x.imag), (x.imag, x.real):
                part[np.isnan(other)] = abs(part[np.isnan(other)])
    assert_close(found, expected, 64 if (name, dtype[0]) == ("pow", "c") else 8)


@pytest.mark.parametrize("name", ["sqrt", "log", "asin", "acos", "acosh", "atanh"])
def test_the_sign_of_zero_picks_the_side_of_a_branch_cut(device, name):
    values = np.array([complex(x, y) for x in (-3, 3) for y in (0.0, -0.0)], np.complex64)
    found, expected = getattr(xp, name)(xp.asarray(values)).numpy(), getattr(np, name)(values)
    assert_close(found, expected, 8)
    np.testing.assert_array_equal(np.signbit(found.imag), np.signbit(expected.imag))


def test_complex_functions_keep_their_digits_near_zero_and_near_overflow(device):
    tiny, huge = xp.asarray([1e-10 + 2e-10j]), xp.asarray([2e38 + 2e38j])
    for function in xp.expm1, xp.log1p:
        assert complex(function(tiny)[0]) == pytest.approx(1e-10 + 2e-10j, rel=1e-6, abs=0)
    assert complex(xp.sqrt(huge)[0]) == pytest.approx((2e38 + 2e38j) ** 0.5, rel=1e-6)
    assert complex((huge / 1e8 / (huge / 1e9))[0]) == pytest.approx(10, rel=1e-6)
    assert complex((xp.asarray([1j]) ** 6)[0]) == -1


def test_types_meet_as_the_standard_says():
    for a, b in itertools.product(TYPES, TYPES):
        try:
            expected = strict.result_type(getattr(strict, a), getattr(strict, b))
        except TypeError:
            continue
        x, y = (xp.ones(2, dtype=getattr(xp, name)) for name in (a, b))
        found = [xp.result_type(x, y.dtype), xp.where(x == y, x, y).dtype, (x * y).dtype]
        found += [(x + y).dtype, xp.concat([x, y]).dtype]
        assert {each.dtype.name for each in found} == {repr(expected).rpartition(".")[2]}
        assert xp.can_cast(x, y.dtype) == strict.can_cast(getattr(strict, a), getattr(strict, b))


ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.eq, operator.ne]
OPERATORS = {
    "int32": [
        *ARITHMETIC,
        operator.floordiv,
        operator.mod,
        operator.and_,
        operator.xor,
        operator.lt,
    ],
    "float32": [*ARITHMETIC, operator.truediv, operator.floordiv, operator.ge, operator.pow],
    "complex64": [*ARITHMETIC, operator.truediv],
}


@drawn(150)
def test_operators_broadcast_and_take_numbers_on_either_side(data):
    dtype = data.draw(st.sampled_from(list(OPERATORS)))
    function = data.draw(st.sampled_from(OPERATORS[dtype]))
    first, second = data.draw(
        mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0)
    ).input_shapes
    a, b = some_values(data, first, dtype), some_values(data, second, dtype)
    number = data.draw(
        st.sampled_from({"int32": [3, -2], "float32": [2, -0.5]}.get(dtype, [2, 0.5 - 1j]))
    )
    if dtype == "complex64":
        a, b = a + np.complex64(0.5), b + np.complex64(0.5)
        b = b.real if data.draw(st.booleans()) else b

    def expression(_, a, b):
        return function(a, b), function(b, a), function(a, number), function(number, b)

    compare(data, expression, np.asarray(a), np.asarray(b), ulps=4)


def test_an_int_that_does_not_fit_compares_by_its_value_and_is_otherwise_an_error(device):
    x = xp.asarray([0, 255], dtype=xp.uint8)
    assert [bool(xp.all(found)) for found in (x < 256, x > -1, x != -1, x == 511)] == [1, 1, 1, 0]
    assert_same(xp.clip(x, -5, 300), np.array([0, 255], np.uint8))
    with pytest.raises(OverflowError, match="256 does not fit u8"):
        x + 256


def test_an_operator_in_place_keeps_the_type_and_the_views(device):
    x = xp.asarray([1, 2, 3], dtype=xp.int8)
    tail = x[1:]
    x += xp.asarray([100, 200, 300], dtype=xp.int32)
    assert_same(tail, np.array([-54, 47], np.int8))
    with pytest.raises(TypeError, match="cannot be kept"):
        x /= 2
    with pytest.raises(ValueError, match="does not fit the shape"):
        x += xp.ones((2, 3), dtype=xp.int8)
    z = xp.asarray([1 + 2j, 3j])
    imag = xp.imag(z)
    z *= z
    assert_same((z, imag), (np.array([-3 + 4j, -9], "c8"), np.array([4, 0], "f4")))


def test_an_operator_gives_other_objects_their_turn():
    class Other:
        def __radd__(self, _):
            return "other"

    x = xp.ones(2)
    assert x + Other() == "other"
    assert operator.eq(x, None) is False
    assert_same(np.ones(2, "f4") + x, np.full(2, 2, "f4"))
    with pytest.raises(TypeError, match="unsupported operand"):
        x - "1"


@pytest.mark.parametrize(
    "mistake",
    [
        lambda z: z < z,
        lambda z: xp.floor(z),
        lambda z: xp.maximum(xp.real(z), 1j),
        lambda z: xp.astype(z, xp.float32),
        lambda z: xp.sort(z),
        lambda z: float(z[0]),
        lambda z: cb.ops.softmax(z),
    ],
)
def test_what_has_no_meaning_for_complex_numbers_is_an_error(mistake):
    with pytest.raises(TypeError, match=r"complex|real n") as caught:
        mistake(xp.asarray([1j]))
    assert isinstance(caught.value, cb.Error)


@pytest.mark.parametrize("number", [0.5, 1.0, 2, -1, xp.nan])
def test_any_number_but_zero_is_true_every_time(number):
    flags = xp.asarray([True, False])
    for _ in range(4):
        assert_same(xp.logical_and(flags, number), np.array([True, False]))
        assert_same(xp.where(number, flags, ~flags), np.array([True, False]))


def test_a_limit_that_no_element_could_meet_is_an_error():
    with pytest.raises(OverflowError, match="1000 does not fit i8"):
        xp.clip(xp.ones(2, dtype=xp.int8), 1000)


def test_numpy_values_beside_an_array_mean_what_they_do_in_numpy():
    x, total = xp.asarray([100, 2], dtype=xp.int8), np.zeros(2)
    same = total
    total += x
    assert total is same
    assert total.tolist() == [100, 2]
    assert_same((x * np.int64(2), np.int64(2) * x), (np.array([200, 4]),) * 2)
    assert_same(np.eye(2, dtype="i1") @ x, np.array([100, 2], "i1"))
    assert_same(xp.clip(x, np.int64(-300), xp.asarray([300, 1])), np.array([100, 1], "i1"))
    assert_same(xp.clip(x, xp.asarray([300, 1])), np.array([127, 2], "i1"))
    np.testing.assert_array_equal(np.negative(x), np.array([-100, -2], "i1"), strict=True)
    with pytest.raises(OverflowError):
        x[0] = np.int64(300)
    with pytest.raises(TypeError, match="clipped to floats"):
        xp.clip(x, np.float32(1.5))
    with pytest.raises(TypeError, match="must be an array"):
        operator.eq(x, [100, 2])


def test_integers_are_not_rounded_to_be_compared_with_floats():
    assert not xp.any(xp.asarray([70000, 2049]) == xp.asarray([xp.inf, 2048], dtype=xp.float16))
    assert xp.asarray(2**24 + 1) > xp.asarray(2.0**24)


def test_pythons_other_protocols():
    x = xp.asarray([[7, 2], [3, 4]])
    assert (f"{x[0, 0] / 2:.2f}", 2 in x, 5 in x) == ("3.50", True, False)
    assert_same(divmod(x, 2), divmod(x.numpy(), 2))
