"""A kernel past a limit on its size is refused, and after little work."""

import numpy as np
import pytest

import cubelet as cb
from cubelet.lang.evaluator import frames

UNROLLS, STATEMENTS = "unroll more than 65536 times", "more than 200000 statements"


@pytest.fixture
def work(monkeypatch):
    """Its one item is how many statements the front end has evaluated."""
    counts, step = [0], frames.Evaluation.step

    def counting(evaluation, *count):
        counts[0] += 1
        step(evaluation, *count)

    monkeypatch.setattr(frames.Evaluation, "step", counting)
    return counts


def launch(body):
    x = np.zeros(4, "i4")
    with cb.device("cpu"):
        cb.from_source("@cb.kernel\ndef run(x):\n " + body.replace("\n", "\n ")).over(1)(x)
    return x[0]


@pytest.mark.parametrize(
    ("body", "message", "most"),
    [
        ("for i in cb.unroll(range(65537)): x[0] += i", UNROLLS, 10),
        ("for i in (1,) * 10**6: x[0] = i", UNROLLS, 11_000),
        ("for i in cb.unroll(range(60000)): a = i; b = i; x[0] = i", STATEMENTS, 11_000),
        (
            "for i in cb.unroll(range(1000)):\n for j in cb.unroll(range(1000)): x[0] = j",
            STATEMENTS,
            11_000,
        ),
        ("x[0] = sum(x[0] for i in range(1000) for j in range(1000))", STATEMENTS, 11_000),
        ("x[0] = ([x[1]] * 65537)[x[2]]", "choose among more than 65536", 10),
        ("def f(v): return f(v) + f(v)\nx[0] = f(x[1])", "calls are nested more than 100", 300),
        (
            "def f(n): return f(n - 1) + f(n - 2) if n > 1 else x[1]\nx[0] = f(60)",
            "more than 4096 deep calls",
            11_000,
        ),
        ("for i in cb.unroll(range(60000)):\n if x[0]: break", "nested more than 400", 2000),
    ],
)
def test_the_refusal_is_quick(work, body, message, most):
    with pytest.raises(cb.CompileError, match=message):
        launch(body)
    assert 0 < work[0] <= most


@pytest.mark.parametrize(
    "body",
    [
        "for i in cb.unroll(range(60000)):\n for j in cb.unroll(range(i)): x[0] = j",
        "items = [x[1]] * 500\nfor i in cb.unroll(range(500)): x[0] = items[x[2]]",
    ],
    ids=["triangle", "selections"],
)
def test_growth_that_is_not_foreseen_ends_at_the_limit(work, monkeypatch, body):
    monkeypatch.setattr(frames, "MAX_STEPS", 2000)
    with pytest.raises(cb.CompileError, match="more than 2000 statements"):
        launch(body)
    assert work[0] <= 2001


def test_a_loop_whose_iterations_shrink_is_not_judged_by_its_first(monkeypatch):
    monkeypatch.setattr(frames, "MAX_STEPS", 25_000)
    triangle = "for i in cb.unroll(range(150)):\n for j in cb.unroll(range(i, 150)): n += 1"
    assert launch(f"n = 0\n{triangle}\nx[0] = n") == 150 * 151 // 2


def test_a_recursion_may_halve_a_thousand_items():
    halves = "def f(n): return f(n // 2) + f(n - n // 2) if n > 1 else 1"
    assert launch(f"{halves}\nx[0] = f(1000)") == 1000


def test_calls_nest_as_deep_as_the_limit():
    body = "def f(n): return f(n - 1) + 1 if n > 1 else 1\nx[0] = f({})"
    assert launch(body.format(100)) == 100
    with pytest.raises(cb.CompileError, match="calls are nested more than 100"):
        launch(body.format(101))
