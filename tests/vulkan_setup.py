"""Points the tests at the Vulkan tools that `make test` installs into `.tools/vulkan`.

Everything goes through the environment, so that subprocesses inherit it. A variable that is
already set wins: `VK_DRIVER_FILES=... pytest` runs the suite on another driver.
"""

import contextlib
import ctypes
import os
from pathlib import Path
from typing import NoReturn

import pytest

PREFIX = Path(__file__).resolve().parent.parent / ".tools" / "vulkan"


def configure() -> None:
    """Use the installed loader, lavapipe, validation layer and spirv-tools, if there are any."""
    drivers = sorted(PREFIX.glob("share/vulkan/icd.d/lvp_icd*.json"))
    loaders = sorted([*PREFIX.glob("lib/libvulkan.so.1"), *PREFIX.glob("lib/libvulkan.1.dylib")])
    if not drivers or not loaders:
        return
    os.environ.setdefault("CUBELET_VULKAN_LOADER", str(loaders[0]))
    os.environ.setdefault("VK_DRIVER_FILES", str(drivers[0]))
    # Lavapipe builds a large kernel in a third of the time if LLVM does not optimise it.
    os.environ.setdefault("GALLIVM_PERF", "nopt")
    layers = PREFIX / "share/vulkan/explicit_layer.d"
    if (layers / "VkLayer_khronos_validation.json").exists():
        os.environ.setdefault("VK_LAYER_PATH", str(layers))
        os.environ.setdefault("CUBELET_VULKAN_VALIDATE", "1")
        _preload(PREFIX / "lib/libstdc++.so.6")
    folder, path = str(PREFIX / "bin"), os.environ.get("PATH", os.defpath)
    if folder not in path.split(os.pathsep):
        os.environ["PATH"] = folder + os.pathsep + path


def pytest_load_initial_conftests() -> None:
    """As a plugin, configure before any conftest file can import NumPy."""
    configure()


def missing(reason: str) -> NoReturn:
    """Skip a test for want of a Vulkan device or tool. In CI, fail it."""
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(f"CI must run the Vulkan tests: {reason}", pytrace=False)
    pytest.skip(reason)


def _preload(library: Path) -> None:
    """Load the packaged C++ runtime, here and in subprocesses.

    The validation layer needs a newer one than many systems have, and a process gets only the
    first that is loaded: the system's, once NumPy has been imported.
    """
    # It may be missing, or made for another processor than an emulated Python's.
    with contextlib.suppress(OSError):
        ctypes.CDLL(str(library))
        preloaded = os.environ.get("LD_PRELOAD", "")
        if str(library) not in preloaded:
            os.environ["LD_PRELOAD"] = f"{library} {preloaded}".strip()
