"""Runs one expression in `cubelet.array` and in a reference namespace, and compares the results."""

import array_api_strict as strict
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as shapes

import cubelet as cb

xp = cb.array

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS, COMPLEX = ["float32", "float64"], ["complex64", "complex128"]
TYPES = ["bool", *INTEGERS, *FLOATS, *COMPLEX]
# One of each kind, since every type and rank is another compilation.
USUAL = ["bool", "int32", "uint8", "float32", "complex64"]


def drawn(count):
    """Makes a test that takes `data` a property test, with the same cases on every run."""
    chosen = settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: chosen(given(data=st.data())(test))


def require(device, *names):
    if set(names) - set(xp.__array_namespace_info__().dtypes(device=device)):
        pytest.skip(f"{device} lacks a type")


def some_shape(least=0, most=3, shortest=0):
    return shapes.array_shapes(min_dims=least, max_dims=most, min_side=shortest, max_side=4)


def some_values(data, shape=None, dtype=None):
    """Small whole numbers, whose sums and products are exact."""
    shape = data.draw(some_shape()) if shape is None else shape
    dtype = np.dtype(dtype or data.draw(st.sampled_from(USUAL)))
    real, imag = np.random.default_rng(data.draw(st.integers(0, 99))).integers(-2, 4, (2, *shape))
    return np.asarray(real + 1j * imag if dtype.kind == "c" else real).astype(dtype)


def scrambled(data, values):
    """An array of these values that is a view with its axes in any order and direction."""
    order = data.draw(st.permutations(range(values.ndim)))
    flipped = tuple(k for k in order if data.draw(st.booleans()))
    stored = xp.asarray(np.asarray(np.flip(values, flipped)).transpose(order).copy())
    return xp.flip(xp.permute_dims(stored, np.argsort(order).tolist()), axis=flipped)


def as_numpy(x):
    return x.numpy() if isinstance(x, cb.Array) else np.from_dlpack(x)


def assert_same(found, expected, ulps=0):
    """Where a device has no 64-bit type, its 32-bit one stands for it."""
    if isinstance(expected, tuple | list):
        assert getattr(found, "_fields", ()) == getattr(expected, "_fields", ())
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, ulps)
        return
    assert isinstance(found, cb.Array)
    ours, theirs = (
        found.numpy(),
        expected if isinstance(expected, np.ndarray) else as_numpy(expected),
    )
    if theirs.dtype.name in ("int64", "uint64") and not found.device.supports(cb.i64):
        theirs = theirs.astype(theirs.dtype.name.replace("64", "32"))
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if ulps and ours.dtype.kind in "fc":
        step = ulps * np.finfo(ours.dtype).eps
        np.testing.assert_allclose(ours, theirs, step, step)
    else:
        np.testing.assert_array_equal(ours, theirs)


def compare(data, expression, *values, ulps=0):
    """`expression(xp, *arrays)` gives what array-api-strict gives, and changes no operand."""
    operands = [scrambled(data, x) for x in values]
    with np.errstate(all="ignore"):
        expected = expression(strict, *map(strict.asarray, values))
    assert_same(expression(xp, *operands), expected, ulps)
    assert_same(operands, values)
