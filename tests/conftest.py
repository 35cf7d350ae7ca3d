"""Set-up shared by every test."""

import atexit
import collections
import os
import shutil
import tempfile
import zlib

import pytest

import spirv_tools
import vulkan_setup

vulkan_setup.configure()

# Every pass is verified, and nothing comes from an earlier run's cache.
os.environ["CUBELET_VERIFY"] = "1"
os.environ["CUBELET_CACHE_DIR"] = tempfile.mkdtemp(prefix="cubelet-tests-")
atexit.register(shutil.rmtree, os.environ["CUBELET_CACHE_DIR"], ignore_errors=True)
# SciPy reads this as it is imported, and only then takes arrays other than NumPy's.
os.environ["SCIPY_ARRAY_API"] = "1"
for name in ("CUBELET_DEVICE", "CUBELET_DEBUG"):
    os.environ.pop(name, None)

import cubelet as cb  # noqa: E402
import cubins  # noqa: E402
import modules  # noqa: E402
from cubelet.runtime import launcher  # noqa: E402
from cubelet.targets.spirv.target import VulkanTarget  # noqa: E402

# JAX would take most of a card's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def device_names():
    if chosen := os.environ.get("CUBELET_TEST_DEVICES"):
        return chosen.split(",")
    usual = ["cpu", "check", "vulkan", "vulkan-emulated", "webgpu"]
    try:
        return [*usual, cb.device("cuda").name]
    except cb.DeviceError:
        return [*usual, "cubins"]


DEVICES = device_names()
EVERY_DEVICE = ("array", "conformance", "matrices", "ops")
# Matrices are held and multiplied in another way on each of these.
OTHER_HARDWARE = {
    "check": ["check-4"],
    "cubins": ["cubins-sm90", "modules"],
    "vulkan": ["vulkan-fixed"],
    "cuda": ["cuda-ampere", "cuda-emulated"],
}


def pytest_generate_tests(metafunc):
    """`cubins` stands in for a card only in the suites that every device must pass."""
    if "device" in metafunc.fixturenames:
        suite = metafunc.definition.path.parent.name
        names = [name for name in DEVICES if suite in EVERY_DEVICE or name != "cubins"]
        if suite == "matrices":
            names += [other for name in names for other in OTHER_HARDWARE.get(name, ())]
        metafunc.parametrize("device", names, indirect=True)


def is_meant(item):
    """Whether its `meant_for` marks allow its device. Vulkan on a card stands for `modules` too."""
    name = getattr(item, "callspec", None) and item.callspec.params.get("device")
    if not name or name == "check" or name.startswith("cuda"):
        return True
    names = {name}
    if name.startswith("vulkan") and "cuda" in DEVICES:
        names = {"vulkan", "modules"}
    return all(names & set(mark.args) for mark in item.iter_markers("meant_for"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` runs a fixed sample of the slower cases. A run that names its devices has all.

    Each case of a `sampled` test gets a quarter of the devices, and CUDA always. Matrices and the
    library are slow to compile, so each of their tests gets just a case or a few.
    """
    items[:] = filter(is_meant, items)
    slow = collections.defaultdict(list)
    for item in () if os.environ.get("CUBELET_TEST_DEVICES") else items:
        name = getattr(item, "callspec", None) and item.callspec.params.get("device")
        if name and item.path.parent.name in ("array", "matrices", "ops"):
            if name not in ("cuda", "vulkan-fixed"):
                slow[item.function].append(item)
        elif item.get_closest_marker("sampled"):
            case = item.callspec.id.replace(name, "", 1)
            turn = DEVICES.index(name) + zlib.crc32(case.encode())
            if turn % 4 and name not in ("cubins", "cuda"):
                item.add_marker(pytest.mark.full)
    for cases in slow.values():
        cases.sort(key=lambda item: zlib.crc32(item.name.encode()))
        for item in cases[1 + len(cases) // 60 :]:
            item.add_marker(pytest.mark.full)


def opened(name):
    if name.startswith("cubins"):
        return cubins.device("cuda-sm90" if name.endswith("sm90") else "cuda-sm80")
    if name == "modules":
        return modules.device()
    if name == "vulkan-fixed":
        if opened("vulkan").matrix_scope(cb.f16) != "cube":
            pytest.skip("this driver has only fixed sizes anyway")
        return cb.device("vulkan", without=["cooperativeMatrixFlexibleDimensions"])
    if name == "cuda-ampere":
        return cb.device("cuda", without=["tma", "wgmma"])
    if name.startswith("check-"):
        return cb.device("check", plane_dim=int(name.removeprefix("check-")))
    try:
        kind, emulated, _ = name.partition("-emulated")
        return cb.device(kind, without="all" if emulated else ())
    except cb.DeviceError as error:
        if name.startswith(("cpu", "cuda")):
            raise
        vulkan_setup.missing(error.message)


@pytest.fixture
def device(request, monkeypatch):
    """Each device in turn, as the default for host arrays."""
    if request.param == "modules":
        modules.compile_every_launch(monkeypatch)
    with opened(request.param) as chosen:
        yield chosen


@pytest.fixture
def diagnoses(device):
    """Whether the device interprets kernels to find their bugs, slowly and always checked."""
    return device._target.capabilities.diagnoses


@pytest.fixture
def compiled(device, diagnoses):
    """Leaves out a device that interprets."""
    if diagnoses or device.name == "cubins":
        pytest.skip("needs a device that compiles its kernels")


@pytest.fixture
def vulkan():
    if "vulkan" not in DEVICES:
        pytest.skip("CUBELET_TEST_DEVICES leaves out vulkan")
    with opened("vulkan") as chosen:
        yield chosen


@pytest.fixture
def cuda():
    if "cuda" not in DEVICES:
        pytest.skip("needs the cuda device")
    with opened("cuda") as chosen:
        yield chosen


@pytest.fixture(params=["python", "native"])
def launchers(request, monkeypatch):
    """Each form of generated launcher in turn, from a kernel's second launch on."""
    in_python = launcher.generate

    def natively(*arguments):
        first = in_python(*arguments)
        return launcher.replace(*arguments) if first and first.budget else first

    if request.param == "native":
        monkeypatch.setattr(launcher, "generate", natively)
        monkeypatch.setattr(launcher, "debugging", lambda: True)
    return request.param


@pytest.fixture(autouse=True)
def validated_spirv(monkeypatch):
    """Every module that a test compiles goes through spirv-val."""
    compile_module = VulkanTarget.compile

    def compile_and_validate(target, function):
        artifact = compile_module(target, function)
        spirv_tools.validate(artifact.code)
        return artifact

    if shutil.which("spirv-val") or os.environ.get("CI"):
        monkeypatch.setattr(VulkanTarget, "compile", compile_and_validate)
