"""Indexing and assignment, beside NumPy."""

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import cubelet as cb
from standard import assert_same, compare, drawn, scrambled, some_shape, some_values

xp = cb.array


def some_key(data, shape):
    """Any mixture of basic items, arrays of integers and masks. NumPy may refuse it."""
    items, axis, common = [], 0, data.draw(st.sampled_from([(), (2,), (3,), (2, 2), (0,)]))
    random = np.random.default_rng(data.draw(st.integers(0, 99)))
    kinds = ["int", "slice", "slice", "array", "array", "mask", "new", "flag", "dots"]
    while axis < len(shape) and (not items or data.draw(st.integers(0, 5))):
        size, kind = shape[axis], data.draw(st.sampled_from(kinds))
        if kind == "dots":
            if not any(item is ... for item in items):
                items.append(...)
                axis = data.draw(st.integers(axis, len(shape)))
        elif kind in ("new", "flag"):
            items.append(None if kind == "new" else True)
        elif kind == "mask":
            width = data.draw(st.integers(1, len(shape) - axis))
            items.append(random.random(shape[axis : axis + width]) < 0.6)
            axis += width
        else:
            index = random.integers(-size, size, common if kind == "array" else ())
            choices = {"int": int(index) if kind == "int" else 0, "array": np.asarray(index, "i4")}
            items.append(data.draw(st.slices(size)) if kind == "slice" else choices[kind])
            axis += 1
    return tuple(items)


def ours(data, key):
    on_device = data.draw(st.booleans())
    return tuple(xp.asarray(k) if on_device and isinstance(k, np.ndarray) else k for k in key)


def check_key(data, key, values):
    x, same_key = scrambled(data, values), ours(data, key)
    try:
        expected = np.asarray(values[key])
    except IndexError:
        # A GPU finds an array's bad index only later, and then it is just a fault.
        with pytest.raises(
            IndexError if x.device._memory is None else (IndexError, cb.KernelFault)
        ):
            x[same_key].numpy()
        return
    assert_same(x[same_key], expected)
    shape = expected.shape[data.draw(st.integers(0, expected.ndim)) :]
    new = some_values(data, shape, values.dtype)
    x[same_key] = new.item() if not shape and data.draw(st.booleans()) else scrambled(data, new)
    values[key] = new
    assert_same(x, values)


@drawn(60)
def test_a_basic_key_reads_and_writes_as_in_numpy(device, data):
    values = some_values(data)
    key = data.draw(basic_indices(values.shape, allow_newaxis=True, max_dims=4))
    check_key(data, key if isinstance(key, tuple) else (key,), values)


@drawn(120)
def test_an_advanced_key_reads_and_writes_as_in_numpy(device, data):
    dtype = data.draw(st.sampled_from(["float32", "float32", "complex64"]))
    values = some_values(data, data.draw(some_shape(1, 4, 1)), dtype)
    check_key(data, some_key(data, values.shape), values)


@drawn(30)
def test_taking_agrees_with_the_reference(data):
    x = some_values(data, data.draw(some_shape(1, 3, 1)))
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    index = some_values(data, x.shape, "int64") % x.shape[axis] - data.draw(st.integers(0, 1))
    compare(data, lambda xp, x, i: xp.take_along_axis(x, i, axis=axis), x, index)
    compare(data, lambda xp, x, i: xp.take(x, i, axis=axis), x, index.ravel())


def test_views_share_their_elements_and_other_results_do_not(device):
    x = xp.reshape(xp.arange(6, dtype=xp.int32), (2, 3))
    views = [x[::-1], x.T, xp.reshape(x, (6,)), xp.broadcast_to(x, (2, 2, 3)), xp.flip(x)]
    views += [xp.expand_dims(x, 0), xp.moveaxis(x, 0, 1), xp.unstack(x)[0], xp.real(x)]
    copies = [x[[0, 1]], +x, xp.conj(x), xp.clip(x), xp.astype(x, x.dtype), xp.tile(x, (1,))]
    copies += [xp.repeat(x, 1), xp.roll(x, 0), xp.concat([x]), xp.diff(x, n=0), xp.floor(x)]
    copies += [xp.sum(x, axis=()), xp.meshgrid(x[0])[0], xp.asarray(x, copy=True)]
    x[0, 0] = 100
    assert [int(xp.max(each)) for each in views] == [100] * len(views)
    assert max(int(xp.max(each)) for each in copies) == 5


def test_an_index_that_repeats_keeps_its_last_value(device):
    x = xp.zeros(3)
    x[xp.asarray([2, 2, 0])] = xp.asarray([4.0, 5.0, 6.0])
    assert_same(x, np.array([6, 0, 5], "f4"))
    x[[2, 1, 0]] = x
    assert_same(x, np.array([5, 0, 6], "f4"))


@pytest.mark.parametrize(
    "key", [3, -4, (0, 0), [0, 3], [True, False], 1.0, "a", [0.5], (..., ...), ([0], [0])], ids=repr
)
def test_a_bad_key_is_an_index_error_at_once(key):
    x = xp.zeros(3)
    with pytest.raises(IndexError):
        x[key]
    with pytest.raises(IndexError):
        x[key] = 1
    assert_same(x, np.zeros(3, "f4"))


def test_an_index_out_of_range_in_an_array_is_a_fault_and_touches_nothing_else(device):
    x, index = xp.zeros((2, 3)), xp.asarray([3])
    with pytest.raises(cb.KernelFault, match="index 3 is out of"):
        x[0, index].numpy()
    with pytest.raises(cb.KernelFault, match="index 3 is out of"):
        x[0, index] = 1
        device.sync()
    assert_same(x, np.zeros((2, 3), "f4"))


def test_such_an_index_is_a_fault_even_if_nothing_is_selected(device):
    x = xp.zeros((2, 0))
    assert x[xp.asarray([-2, 1])].numpy().shape == (2, 0)
    with pytest.raises(cb.KernelFault, match="index 2 is out of"):
        x[xp.asarray([0, 2])].numpy()


def test_on_the_host_such_a_fault_is_an_index_error_too():
    with pytest.raises(IndexError, match="index -4 is out of"):
        xp.zeros(3)[xp.asarray([-4])]


def test_a_broadcast_view_cannot_be_written():
    x = xp.broadcast_to(xp.zeros(3), (2, 3))
    for key in 0, [0], x == 0:
        with pytest.raises(ValueError, match="read-only"):
            x[key] = 1


def test_indices_may_have_any_two_types():
    x = xp.zeros((2, 2))
    x[xp.asarray([1], dtype=xp.uint64), xp.asarray([-1], dtype=xp.int8)] = 1
    assert_same(x, np.array([[0, 0], [0, 1]], "f4"))


def test_one_element_is_a_copy_unless_its_key_has_dots(device):
    x = xp.asarray([1, 2, 3])
    x[0], x[1] = x[1], x[0]
    total, last = x[0], x[2, ...]
    for each in x:
        total += each
    last += 1
    assert_same((x, total), (np.array([2, 1, 4]), np.array(8)))
