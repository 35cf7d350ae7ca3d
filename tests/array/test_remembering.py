"""A function's operations are repeated from memory, and give what the function itself would."""

import numpy as np
import pytest
import torch

import cubelet as cb
from cubelet.array import _statistics, _tape
from cubelet.array._remembering import remembered

xp = cb.array


def fresh(seed, shape=(3, 5), dtype="f4"):
    values = np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)
    return values, xp.asarray(values, copy=True)


def assert_close(found, wanted):
    np.testing.assert_allclose(found.numpy(), wanted, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("name", ["mean", "var", "std"])
def test_each_keyword_and_form_has_its_own_operations(name):
    corrections = [{}] if name == "mean" else [{}, {"correction": 1}, {"correction": 0.5}]
    choices = [{}, {"axis": 0}, {"axis": -1}, {"axis": -1, "keepdims": True}]
    for seed in range(3):
        for shape in (3, 5), (3, 6):
            values, x = fresh(seed, shape)
            for options in ({**a, **b} for a in choices for b in corrections):
                assert_close(getattr(xp, name)(x, **options), getattr(np, name)(values, **options))
                found = getattr(xp, name)((x + 1).T, **options)
                assert_close(found, getattr(np, name)((values + 1).T, **options))


def test_a_second_call_does_not_run_the_function(monkeypatch):
    xp.std(fresh(0)[1], axis=1)
    monkeypatch.setattr(_statistics, "_in_floats", None)
    values, x = fresh(1)
    assert_close(xp.std(x, axis=1), values.std(axis=1))


def test_a_conversion_copies_just_when_asked():
    for seed in range(3):
        values, x = fresh(seed)
        x = x * 1
        assert xp.astype(x, cb.f32, copy=False) is x
        copy, narrow, whole = (xp.astype(x, dtype) for dtype in (cb.f32, cb.f16, cb.i32))
        x[0] = 9
        for found, dtype in (copy, "f4"), (narrow, "f2"), (whole, "i4"):
            assert_close(found, values.astype(dtype))


@pytest.mark.parametrize("formula", [lambda a, b: b - a, lambda a, b: b * 2 - a])
def test_one_array_given_twice_does_not_stand_for_two(formula):
    function = remembered(formula)
    (first, a), (second, b) = fresh(0), fresh(1)
    for _ in range(2):
        assert_close(function(a, a), formula(first, first))
        assert_close(function(a, b), formula(first, second))


@pytest.mark.parametrize("name", ["sum", "mean", "argmax"])
def test_an_axis_that_changes_in_place_is_read_again(name):
    (values, x), axis = fresh(0), torch.tensor(0)
    for k in 0, 1, 0:
        found = getattr(xp, name)(x, axis=axis.fill_(k))
        assert_close(found, getattr(np, name)(values, axis=k))


def test_a_bad_axis_is_refused_after_an_equal_good_one():
    x = fresh(0)[1]
    for good, bad in (0, 0.0), ((0,), (0.0,)):
        xp.mean(x, axis=good)
        with pytest.raises(TypeError):
            xp.mean(x, axis=bad)


def test_a_number_among_the_arguments_is_not_remembered():
    condition, x = xp.asarray([True, False]), xp.ones(2)
    for number in 0.0, -0.0, 0.0, -0.0:
        assert np.signbit(xp.where(condition, x, number).numpy()[1]) == np.signbit(number)


def test_another_array_that_a_function_reads_is_read_again():
    (first, a), (_, other) = fresh(0), fresh(1)
    other = other * 1
    other.numpy()
    function = remembered(lambda a: a + other)
    for number in range(3):
        other[...] = number
        other.numpy()
        assert_close(function(a), first + number)


@pytest.mark.parametrize("room", range(1, 8))
@pytest.mark.parametrize("known", [False, True])
def test_a_tape_may_end_among_the_operations(room, known):
    function = remembered(_statistics.var.__wrapped__)
    if known:
        cb.device().sync()
        function(fresh(0)[1], axis=1)
    for seed in range(3):
        cb.device().sync()
        values, x = fresh(seed)
        x = x + 0
        # It ends at twice its limit.
        _tape._current.tape.limit = (len(_tape._current.tape.entries) + room) / 2
        assert_close(function(x, axis=1), values.var(axis=1))
