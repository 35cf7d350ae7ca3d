"""Runs parts of the conformance suite under NVIDIA's compute-sanitizer. It needs a card."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CONFORMANCE = Path(__file__).parent.parent / "conformance"
SANITIZER = shutil.which("compute-sanitizer")
pytestmark = [pytest.mark.full, pytest.mark.skipif(not SANITIZER, reason="no compute-sanitizer")]

PARTS = {
    "memcheck": "atomics control_flow cubes faults positions print records tensors vectors",
    "racecheck": "cubes planes",
    "synccheck": "cubes planes",
}
UNCHECKED = """
import cubelet as cb

@cb.kernel(checked=False)
def stray(x, far):
    x[far] = 1

stray.over(1)(cb.zeros(4, device="cuda"), 1 << 29)
cb.device("cuda").sync()
"""


def sanitized(tool, *arguments):
    # A call that the driver refuses, as for lack of memory, is no fault: Cubelet handles it.
    options = ["--tool", tool, "--error-exitcode", "99", "--report-api-errors", "no"]
    return subprocess.run(
        [SANITIZER, *options, sys.executable, *arguments],
        env=os.environ | {"CUBELET_TEST_DEVICES": "cuda"},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("tool", "part"), [(tool, part) for tool, parts in PARTS.items() for part in parts.split()]
)
def test_nothing_is_reported(cuda, tool, part):
    done = sanitized(tool, "-m", "pytest", "-q", "-m", "not full", CONFORMANCE / f"test_{part}.py")
    assert done.returncode == 0 and "SUMMARY: 0 " in done.stdout, done.stdout[-4000:]


def test_an_unchecked_stray_write_is_reported_at_its_python_line(cuda, tmp_path):
    (script := tmp_path / "stray.py").write_text(UNCHECKED)
    report = sanitized("memcheck", script).stdout
    assert "Invalid __global__ write" in report and "stray.py:6" in report, report[-4000:]
