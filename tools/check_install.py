"""Installs Cubelet into clean environments, as a user would, and runs it there.

    python tools/check_install.py [--light] [VERSION ...]

Each Python gets a wheel of the working tree, and the last commit through a git URL. The
environments lie outside the checkout, and their path has git but no compiler. The extras that
bring PyTorch are tried on the first Python alone, and not at all with --light.
"""

from __future__ import annotations

import argparse
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# An older pip takes a named requirement's URL only if it has a host.
GIT_URL = "git+" + ROOT.as_uri().replace("file://", "file://localhost", 1)
VULKAN = ROOT / ".tools" / "vulkan"
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"][
    "optional-dependencies"
]
(TORCH,) = (name for name in EXTRAS["test"] if name.startswith("torch=="))
EXAMPLE = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[0]

CUBIN = """
from cubelet.targets.cuda import nvrtc
code = gelu.over(len(y)).compile(x[0], y, target="cuda-sm80").code
assert nvrtc.to_cubin(code, "sm_80", fast_math=False).startswith(b"\\x7fELF")
"""
COMPILED = """
import torch
model, x = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU()), torch.randn(8, 16)
compiled = torch.compile(model, backend="cubelet", options={"fallback": False})
torch.testing.assert_close(compiled(x), model(x))
"""
# pytest rewrites the assertions of a test's file, those of its kernels too.
TEST = """
import numpy as np, pytest, cubelet as cb

def test_a_kernel():
    @cb.kernel
    def halve(x):
        assert x[cb.ABSOLUTE_POS] % 2 == 0, "odd"
        x[cb.ABSOLUTE_POS] //= 2

    halve.over(2)(x := np.array([2, 4]))
    assert x.tolist() == [1, 2]
    with pytest.raises(cb.KernelFault, match="odd"):
        halve.over(2)(x)
"""


class Failed(Exception):
    pass


def run(*command: str | Path, cwd: Path | None = None, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Failed(f"{' '.join(map(str, command))}\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout


class Environment:
    """A new virtual environment, with a copy of the examples and nothing else of the checkout."""

    def __init__(self, python: str, folder: Path, source: str) -> None:
        run(python, "-m", "venv", folder / "venv")
        shutil.copytree(ROOT / "examples", folder / "examples")
        self.folder, self._source, self._programs = folder, source, folder / "venv" / "bin"
        (self._programs / "git").symlink_to(shutil.which("git") or "git")
        own = ("PYTHON", "CUBELET_", "VIRTUAL_ENV", "LD_", "CC", "CXX")
        self._settings = {k: v for k, v in os.environ.items() if not k.startswith(own)}
        self._settings |= {"PATH": str(self._programs), "CUBELET_CACHE_DIR": str(folder / "cache")}
        for driver in VULKAN.glob("share/vulkan/icd.d/lvp_icd*.json"):
            self._settings.setdefault("VK_DRIVER_FILES", str(driver))
            self._settings["CUBELET_VULKAN_LOADER"] = str(VULKAN / "lib" / "libvulkan.so.1")

    def run(self, program: str, *arguments: str | Path, **settings: str) -> str:
        return run(
            self._programs / program, *arguments, cwd=self.folder, env=self._settings | settings
        )

    def install(self, checks: Sequence[Check]) -> None:
        """A check needs the extra of its own name, if there is one."""
        extras = ",".join(check.__name__ for check in checks if check.__name__ in EXTRAS)
        wanted = f"cubelet{f'[{extras}]' if extras else ''} @ {self._source}"
        others = (name for check in checks for name in BESIDE.get(check, ()))
        self.run("python", "-m", "pip", "install", "--no-compile", wanted, *others)

    def script(self, text: str, name: str = "script.py", **settings: str) -> None:
        (self.folder / name).write_text(text, "utf-8")
        self.run("python", name, **settings)

    def example_on(self, device: str) -> str:
        try:
            self.run("python", "-c", f"import cubelet; cubelet.device({device!r})")
        except Failed as error:
            if not re.search("DeviceError: .*(driver|no adapter)", reason := str(error)):
                raise
            return f"not launched, for want of a driver: {reason.split('DeviceError: ')[1]}"
        self.script(EXAMPLE, CUBELET_DEVICE=device)
        return ""


def plain(there: Environment) -> str:
    there.script(f"{EXAMPLE}\nimport sys\nassert cb.__file__.startswith(sys.prefix)")
    there.run("python", "-c", EXAMPLE)
    there.run("cubelet", "devices")
    return ""


def interactive(there: Environment) -> str:
    (there.folder / "test_kernel.py").write_text(TEST, "utf-8")
    shutil.copy(ROOT / "tests" / "install" / "test_interactive.py", there.folder)
    there.run("pytest", "test_kernel.py", "test_interactive.py")
    return ""


def cuda(there: Environment) -> str:
    there.script(EXAMPLE + CUBIN)
    return there.example_on("cuda")


def webgpu(there: Environment) -> str:
    return there.example_on("webgpu")


def examples(there: Environment) -> str:
    there.run("python", "examples/kmeans.py", "-k", "4")
    there.run("python", "examples/dask_blocks.py", "--size", "40", "--workers", "1")
    there.run("python", "examples/gpt2.py", "--help")
    return ""


def torch(there: Environment) -> str:
    there.run("python", "examples/tutorial/04_pytorch_operator.py")
    there.script(COMPILED)
    return ""


def bench(there: Environment) -> str:
    """The benchmarks import all that they need before they read their options."""
    shutil.copytree(ROOT / "benchmarks", there.folder / "benchmarks")
    there.run("python", "-m", "benchmarks", "--help")
    return ""


def test(there: Environment) -> str:
    """Every test's file is imported, and the wheel's own tests run."""
    there.run("pytest", ROOT / "tests", "-q", "-p", "no:cacheprovider", "-k", "test_wheel.py")
    return ""


Check = Callable[[Environment], str]
LIGHT: list[Check] = [cuda, webgpu, examples]
HEAVY: list[Check] = [torch, bench, test]
BESIDE: dict[Check, list[str]] = {
    interactive: ["ipykernel", "nbclient", "pytest"],
    torch: [TORCH],
    bench: [TORCH],
}


def candidates(version: str, scratch: Path) -> Iterator[str]:
    yield f"python{version}"
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    yield from map(str, pyenv.glob(f"versions/{version}.*/bin/python"))
    if installer := next(filter(shutil.which, ("micromamba", "mamba", "conda")), None):
        channel = "--override-channels", "--channel", "conda-forge"
        run(installer, "create", "--yes", "-p", scratch / version, *channel, f"python={version}")
        yield str(scratch / version / "bin" / "python")


def find_python(version: str, scratch: Path) -> str | None:
    for python in candidates(version, scratch):
        try:
            return run(python, "-c", "import sys, ensurepip; print(sys.executable)").strip()
        except (OSError, Failed):
            continue
    return None


def attempt(python: str, source: str, label: str, *rounds: Sequence[Check]) -> bool:
    """Whether all checks pass in one new environment. Each round installs what it needs."""
    with tempfile.TemporaryDirectory(prefix="cubelet-install-") as folder:
        try:
            there = Environment(python, Path(folder), source)
            for checks in rounds:
                there.install(checks)
                for check in checks:
                    note = check(there).partition("\n")[0]
                    print(f"{label}  {check.__name__:12} ok  {note}".rstrip(), flush=True)
        except Failed as error:
            print(f"{label}  FAILED: {error}", flush=True)
            return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description="Install Cubelet into clean environments.")
    parser.add_argument("versions", nargs="*", default=["3.11", "3.12", "3.13"], metavar="VERSION")
    parser.add_argument("--light", action="store_true", help="leave out the extras with PyTorch")
    options = parser.parse_args()
    if unchecked := set(EXTRAS) - {check.__name__ for check in LIGHT + HEAVY}:
        sys.exit(f"these extras have no check: {sorted(unchecked)}")

    results: list[bool] = []
    heavy = [] if options.light else HEAVY
    with tempfile.TemporaryDirectory(prefix="cubelet-wheel-") as folder:
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
        (wheel,) = Path(folder).glob("*.whl")
        for version in options.versions:
            if (python := find_python(version, Path(folder))) is None:
                print(f"{version}  skipped: needs python{version}, or micromamba, mamba or conda")
                continue
            first = not results
            attempt_wheel = functools.partial(attempt, python, wheel.as_uri(), f"{version}  wheel")
            if first:
                # An environment for each extra shows that none leans on another's packages.
                results += [
                    attempt_wheel([check]) for check in [plain, interactive, *LIGHT, *heavy]
                ]
            else:
                results.append(attempt_wheel([plain], [interactive, *LIGHT]))
            extras = [*LIGHT, *heavy[:1]] if first else LIGHT
            results.append(attempt(python, GIT_URL, f"{version}  git  ", [plain], extras))
    return int(not results or not all(results))


if __name__ == "__main__":
    sys.exit(main())
