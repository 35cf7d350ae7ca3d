"""Runs tests of the cuda device on the mock driver, each time in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import mock_cuda

TESTS = Path(__file__).parent.parent
HARD_CONDITIONS = (
    "runtime/test_memory.py runtime/test_concurrency.py runtime/test_interrupts.py "
    "runtime/test_source.py runtime/test_tensors.py runtime/test_kernel.py -k cuda"
)
pytestmark = pytest.mark.skipif(not mock_cuda.COMPILER, reason="needs Linux and a C++ compiler")


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    mocked = os.environ | mock_cuda.build(tmp_path_factory.mktemp("mock"))

    def run(*arguments, **settings):
        environment = mocked | {"CUBELET_TEST_DEVICES": "cuda"} | settings
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, cwd=TESTS)

    return run


@pytest.mark.parametrize(
    "paths",
    [
        "devices/test_cuda.py devices/test_cuda_pytorch_streams.py runtime/test_graphs.py "
        "runtime/test_streams.py conformance/test_planes.py",
        "cli/test_export.py::test_cubes_can_be_launched_and_their_faults_read[cuda]",
        pytest.param(HARD_CONDITIONS, marks=pytest.mark.full),
        pytest.param("conformance", marks=pytest.mark.full),
    ],
    ids=["sample", "export", "hard conditions", "conformance"],
)
def test_the_tests_pass(python, paths):
    done = python("-m", "pytest", "-q", "-x", "-m", "not full", *paths.split())
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]


@pytest.mark.parametrize(
    ("setting", "value", "cause", "fix"),
    [
        ("VERSION", "12040", "runs CUDA 12.4, which is too old", "release 580"),
        ("STATUS", "100", "found no card", "CUDA_VISIBLE_DEVICES"),
        ("STATUS", "3", "after a fork", "spawn"),
        ("STATUS", "803", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "nvidia-smi"),
        ("MAJOR", "7", "compute capability 7.0", "vulkan"),
    ],
)
def test_an_unusable_driver_or_card_is_explained(python, setting, value, cause, fix):
    done = python("-c", "import cubelet; cubelet.device('cuda')", **{f"MOCK_CUDA_{setting}": value})
    message, _, hint = done.stderr.partition("cubelet.DeviceError: ")[2].partition("hint: ")
    assert cause in message and fix in hint, done.stderr


def test_a_card_that_was_full_works_again(python):
    code = """if True:
        import cubelet as cb
        held = []
        try:
            held.extend(cb.empty(1 << 30, cb.u8) for _ in range(9))
        except cb.DeviceError as error:
            print(len(held) > 0, "out of memory" in error.message)
        # Only memory that the pool gives back to the driver leaves room for this.
        held.clear()
        x = cb.empty(3 << 30, cb.u8)
        x[-2:] = 5
        print(x[-2:].numpy())
    """
    done = python("-c", code, CUBELET_DEVICE="cuda")
    assert done.stdout.splitlines() == ["True True", "[5 5]"], done.stderr


def test_a_missing_package_is_explained(python):
    code = "import sys, cubelet; sys.modules['cuda.bindings'] = None; cubelet.device('cuda')"
    assert "pip install 'cubelet[cuda]'" in python("-c", code).stderr
