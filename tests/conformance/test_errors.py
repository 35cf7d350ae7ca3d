"""Whole error messages, as a user sees them."""

import runpy
import textwrap
import traceback
from pathlib import Path

import numpy as np
import pytest

import cubelet as cb
from conformance.oracles import compile_error


@pytest.fixture
def failure(device, tmp_path):
    """Launches the kernel `run` of a file with this text, and gives the error as Python prints it.

    The text starts on line 1. No frame of the error's traceback may be Cubelet's own.
    """

    def launch(text, units=8):
        path = tmp_path / "stats.py"
        path.write_text(textwrap.dedent(text).lstrip())
        kernel = runpy.run_path(str(path), {"cb": cb, "np": np})["run"]
        with pytest.raises(cb.Error) as caught:
            kernel[1, units](np.zeros(4, "i4"))
        printed = "".join(traceback.format_exception(caught.value))
        assert str(Path(cb.__file__).parent) not in printed
        return "".join(traceback.format_exception_only(caught.value))

    return launch


def message(text):
    return textwrap.dedent(text).lstrip()


def test_unsupported_syntax(failure):
    assert failure("""
        @cb.kernel
        def run(x):
            try:
                x[0] = 1
            except IndexError:
                pass
    """) == message("""
        cubelet.CompileError: 'try' cannot be used in a kernel

          stats.py:3, in run
              try:
              ^^^^

        hint: a kernel has no exceptions to catch; test the condition with 'if'
    """)


@pytest.mark.parametrize(
    ("statement", "problem"),
    [
        ("with x: pass", "'with' cannot be used in a kernel"),
        ("import math", "'import' cannot be used in a kernel"),
        ("class Local: pass", "a class definition cannot be used in a kernel"),
        ("yield x", "a generator or coroutine cannot be part of a kernel"),
        ("return x[0]", "a kernel cannot return a value"),
        ("global n; n = 1", "a kernel cannot assign 'n', which belongs to the code around it"),
        ("x[0] = missing", "'missing' is not defined"),
        ("x[0, 1] = 1", "'x' has 1 axis, but got 2 indices"),
        ("x[x[0] / 2] = 1", "an index must be an integer, but this is a run-time f32"),
        ("x + 1", "operators work on numbers, not on whole tensors"),
        ("np.median(x[0])", "'median' runs at compile time only, so it cannot take a run-time i32"),
        ("cb.local(1 << 20, cb.f32)", "a local array of 4194304 bytes is past the limit of 65536"),
        ("[k for k in range(len(x))]", "a range with run-time bounds cannot be unrolled"),
        ("for _ in iter(int, 1): pass", "this would unroll more than 65536 times"),
        (
            "[0] * x[0]",
            "a sequence's length must be a compile-time integer, but this is a run-time i32",
        ),
    ],
)
def test_a_refusal_names_its_cause_and_its_line(failure, statement, problem):
    lines = failure(f"@cb.kernel\ndef run(x):\n    {statement}\n").splitlines()
    place = ["", "  stats.py:3, in run", f"      {statement}"]
    assert lines[:4] == [f"cubelet.CompileError: {problem}", *place]


def test_a_variable_set_in_one_branch(failure):
    assert failure("""
        @cb.func
        def mean(x):
            if len(x):
                total = x[0]
            return total // len(x)

        @cb.kernel
        def run(x):
            x[0] = mean(x)
    """) == message("""
        cubelet.CompileError: 'total' is not assigned on every path that reaches this line

          stats.py:5, in mean
              return total // len(x)
                     ^^^^^
          called from stats.py:9, in run

        hint: give 'total' a value before the 'if' on line 3
    """)


def test_a_variable_set_in_a_loop_that_may_not_run(failure):
    assert failure("""
        @cb.kernel
        def run(x):
            for α in x:
                last = α
            x[0] = α + last
    """) == message("""
        cubelet.CompileError: 'α' is not assigned on every path that reaches this line

          stats.py:5, in run
              x[0] = α + last
                     ^

        hint: give 'α' a value before the 'for' on line 3
    """)


def test_an_error_in_a_loop_is_not_hidden_by_the_first_iteration_s_values(failure):
    assert failure("""
        @cb.kernel
        def run(x):
            count = 0
            for value in x:
                if value:
                    x[0] = 100 // count
                count += missing
    """) == message("""
        cubelet.CompileError: 'missing' is not defined

          stats.py:7, in run
              count += missing
                       ^^^^^^^
    """)


def test_a_barrier_after_some_units_return(failure):
    assert failure("""
        @cb.kernel
        def run(x):
            if cb.UNIT_POS >= 5:
                return
            cb.sync_cube()
    """) == message("""
        cubelet.CompileError: some units of the cube may not reach this barrier

          stats.py:5, in run
              cb.sync_cube()
              ^^^^^^^^^^^^^^

        hint: the branch on line 3 is not the same for every unit; move the barrier out of it \
and keep units from returning early, or vouch for its condition with cb.assume_uniform
    """)


def test_an_error_inside_a_library_function_points_at_the_user_s_call(failure):
    lines = failure("""
        @cb.kernel
        def run(x):
            if cb.UNIT_POS < 5:
                x[0] = cb.cube_sum(1)
    """).splitlines()
    caret = " " * 13 + "^" * 14
    assert lines[2:6] == ["  stats.py:4, in run", "      x[0] = cb.cube_sum(1)", caret, ""]


def test_runaway_unrolling(failure):
    assert failure("""
        @cb.kernel
        def run(x):
            for i in cb.unroll(range(10**9)):
                x[0] += i
    """) == message("""
        cubelet.CompileError: this would unroll more than 65536 times

          stats.py:3, in run
              for i in cb.unroll(range(10**9)):
                       ^^^^^^^^^^^^^^^^^^^^^^^

        hint: use a run-time loop, 'for i in range(n)', in place of an unrolled one
    """)


def test_runaway_recursion(failure):
    assert failure("""
        @cb.func
        def factorial(n):
            return n * factorial(n - 1) if n else 1

        @cb.kernel
        def run(x):
            x[0] = factorial(x[0])
    """) == message("""
        cubelet.CompileError: calls are nested more than 100 deep

          stats.py:3, in factorial
              return n * factorial(n - 1) if n else 1
                         ^^^^^^^^^^^^^^^^
          called from stats.py:3, in factorial
          called from stats.py:3, in factorial
          called from stats.py:3, in factorial
          called from stats.py:3, in factorial
          ... 93 more calls
          called from stats.py:3, in factorial
          called from stats.py:3, in factorial
          called from stats.py:7, in run

        hint: calls are inlined, so recursion must end on a compile-time condition; \
use a loop instead
    """)


def test_an_exception_in_compile_time_code(failure):
    assert failure("""
        def setting(name):
            return {}[name]

        @cb.kernel
        def run(x):
            x[0] = setting("size")
    """) == message("""
        cubelet.CompileError: KeyError: 'size'

          stats.py:6, in run
              x[0] = setting("size")
                     ^^^^^^^^^^^^^^^
    """)


def test_too_much_shared_memory(failure, device):
    assert failure("""
        @cb.kernel
        def run(x):
            s = cb.shared(1 << 24, cb.i32)
            s[x[0]] = 1
            x[1] = s[x[1]]
    """) == message(f"""
        cubelet.LaunchError: the kernel uses 67108864 bytes of shared memory, \
but this device has {device.max_shared_bytes}

          stats.py:4, in run
              s[x[0]] = 1
              ^^^^^^^

        hint: make the shared arrays smaller; each inlined or unrolled cb.shared is its own
    """)


def test_too_large_a_cube(failure, device):
    assert failure("@cb.kernel\ndef run(x): pass", units=100_000) == message(f"""
        cubelet.LaunchError: a cube of 100000 units is past this device's limit of \
{device.max_cube_dim}

        hint: launch more cubes of fewer units
    """)


def test_an_index_out_of_bounds(failure):
    assert failure("""
        @cb.func
        def at(x, i):
            return x[i + 4]

        @cb.kernel
        def run(x):
            if cb.UNIT_POS == 3:
                x[0] = at(x, cb.UNIT_POS)
    """) == message("""
        cubelet.KernelFault: index 7 is out of bounds for 'x' of shape (4,) (in kernel 'run')

          stats.py:3, in at
              return x[i + 4]
                     ^^^^^^^^
          called from stats.py:8, in run
    """)


def test_a_failed_assertion(failure):
    assert failure("""
        @cb.kernel
        def run(x):
            assert len(x) > 9, f"only {len(x)} elements"
    """) == message("""
        cubelet.KernelFault: assertion failed: only 4 elements (in kernel 'run')

          stats.py:3, in run
              assert len(x) > 9, f"only {len(x)} elements"
                     ^^^^^^^^^^
    """)


def test_a_division_by_zero(failure):
    assert failure("""
        @cb.kernel
        def run(x):
            x[1] = 7 // x[0]
    """) == message("""
        cubelet.KernelFault: integer division by zero (in kernel 'run')

          stats.py:3, in run
              x[1] = 7 // x[0]
                     ^^^^^^^^^
    """)


def test_cubelet_debug_shows_cubelet_s_own_frames(device, monkeypatch):
    @cb.kernel
    def run(x):
        x[0] = 0.5

    monkeypatch.setenv("CUBELET_DEBUG", "1")
    with pytest.raises(cb.CompileError) as caught:
        run.over(1)(np.zeros(1, "i4"))
    assert str(Path(cb.__file__).parent) in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a: cb.round(a, 1), "in the call of 'round' on run-time values: too many"),
        (lambda a: np.round(a, decimals=1), "in the call of 'round' on run-time values: got an"),
        (lambda a: cb.clip(a, 1), "in the call of 'clip' on run-time values: missing"),
        (lambda a: int(a, 2), "in the call of 'int' on run-time values: too many"),
        (lambda a: cb.cast(a, a), "a run-time i32 is not a number type"),
    ],
)
def test_a_wrong_call_is_described_in_the_users_names(function, message):
    assert compile_error(function).startswith(message)


def test_a_float_stored_as_bool_is_told_to_compare():
    @cb.kernel
    def store(out):
        out[0] = 0.5

    with pytest.raises(cb.CompileError, match="which is x != 0"):
        store.over(1)(np.zeros(1, bool))


@cb.func
def uncalled_condition(x):
    if cb.plane_elect:
        x[()] = 1


@cb.func
def unused_comparison(x):
    x[()] == 1  # noqa: B015


@cb.func
def numbas_name(x):
    cb.syncthreads()


@cb.func
def misspelt_name(x):
    x[()] = cb.plane_summ(1)


@cb.func
def index_of_no_axis(x):
    cb.atomic_add(x, 0, 1)


@pytest.mark.parametrize(
    ("function", "hint"),
    [
        (uncalled_condition, "add the parentheses"),
        (unused_comparison, "write = and not =="),
        (numbas_name, "did you mean cb.sync_cube?"),
        (misspelt_name, "did you mean cb.plane_sum?"),
        (index_of_no_axis, "has the index ()"),
    ],
)
def test_a_beginners_slip_gets_its_hint(function, hint):
    with pytest.raises(cb.CompileError) as caught:
        cb.kernel(function).over(1)(np.zeros((), "f4"))
    assert hint in caught.value.hint
