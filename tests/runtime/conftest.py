"""Ways to see which path a launch took, and to run a program in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

import cubelet as cb
from cubelet.runtime.kernel import Kernel, Launch
from cubelet.runtime.tuning import store


def _counted(monkeypatch, cls, name):
    calls, original = [], getattr(cls, name)

    def counting(*arguments):
        calls.append(None)
        return original(*arguments)

    monkeypatch.setattr(cls, name, counting)
    return calls


@pytest.fixture
def specialisations(monkeypatch):
    """A list that grows by one whenever a kernel goes through the front end."""
    return _counted(monkeypatch, Kernel, "_specialise")


@pytest.fixture
def slow_launches(monkeypatch):
    """A list that grows by one for each launch that no generated launcher takes."""
    return _counted(monkeypatch, Launch, "_run")


class Python:
    """Runs scripts in a folder of their own. They start with NumPy and Cubelet imported."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, text, name="script.py"):
        imports = "import os, sys\nimport numpy as np\nimport cubelet as cb\n"
        (self.folder / name).write_text(imports + textwrap.dedent(text))
        return name

    def start(self, *arguments, **environment):
        # Cubelet itself may be found only through the path that this process has.
        if "PYTHONPATH" in environment and (inherited := os.environ.get("PYTHONPATH")):
            environment["PYTHONPATH"] = f"{environment['PYTHONPATH']}{os.pathsep}{inherited}"
        return subprocess.Popen(
            [sys.executable, *arguments],
            cwd=self.folder,
            env=os.environ | {name: str(value) for name, value in environment.items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, process):
        try:
            out, errors = process.communicate(timeout=300)
        finally:
            process.kill()
        return subprocess.CompletedProcess(process.args, process.returncode, out, errors)

    def output(self, process):
        done = self.finish(process)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def __call__(self, text, **environment):
        """What the script prints. It must succeed."""
        return self.output(self.start(self.write(text), **environment))


@pytest.fixture
def python(tmp_path):
    return Python(tmp_path)


@pytest.fixture
def fresh_results(monkeypatch, tmp_path):
    """The cache's autotuning file, which does not exist yet. Compiled code stays cached."""
    monkeypatch.delenv("CUBELET_AUTOTUNE_FILE", raising=False)
    monkeypatch.setattr(store, "_cache_file", lambda: tmp_path / "autotune.json")
    return tmp_path / "autotune.json"


class Clock:
    """Work takes as long as it says. `timings` counts the measurements."""

    def __init__(self):
        self.calls, self.timings = [], 0

    def spend(self, seconds):
        self.calls.append(seconds)

    def elapsed(self, work):
        first, self.timings = len(self.calls), self.timings + 1
        work()
        return sum(self.calls[first:]) or 1.0


@pytest.fixture
def clock(monkeypatch, fresh_results):
    fake = Clock()
    monkeypatch.setattr(cb.Device, "_elapsed", fake.elapsed)
    return fake
