"""A user's program and the examples satisfy mypy and Pyright, which still see real mistakes."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = Path(__file__).with_name("annotated_program.py")
MISTAKES = """\
import cubelet as cb
@cb.kernel
def fill(x: cb.Tensor[cb.f32], n: cb.u32, name: cb.Comptime[str]) -> None:
    x[0] = n + cb.f33(0)  # wrong
    x[1] = name + 1  # wrong
fill.over("3")  # wrong
fill.under(3)  # wrong
cb.device().plain_dim  # wrong
"""


def run(*arguments):
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def mypy(*arguments):
    """With the project's settings, which are strict, and the cache that `make lint` has filled."""
    return run("mypy", *arguments)


def pyright(*arguments):
    return run("pyright", "--pythonpath", sys.executable, *arguments)


def test_the_annotated_program_runs(capsys):
    runpy.run_path(str(PROGRAM), run_name="__main__")
    assert capsys.readouterr().out == "agreed\n"


@pytest.mark.parametrize("check", [mypy, pytest.param(pyright, marks=pytest.mark.full)])
def test_a_checker_finds_a_users_mistakes_and_nothing_else(check, tmp_path):
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    said = check(PROGRAM, tmp_path / "mistakes.py").stdout
    found = set(re.findall(r"(\w+)\.pyi?:(\d+)[:\d -]+(?:error|warning)", said))
    lines = enumerate(MISTAKES.splitlines(), 1)
    assert found == {("mistakes", str(k)) for k, line in lines if "# wrong" in line}, said


@pytest.mark.full
def test_the_examples_pass_mypy(tmp_path):
    """They leave most functions bare, as scripts do. Their bodies are checked all the same."""
    (settings := tmp_path / "mypy.ini").write_text("[mypy]\ncheck_untyped_defs = true\n")
    done = mypy("--config-file", settings, "--cache-dir", tmp_path, "examples")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.full
def test_the_examples_pass_pyright():
    done = pyright("--warnings", "examples")
    assert done.returncode == 0, done.stdout + done.stderr
