"""What the wheel holds. `make test-install` installs it into clean environments."""

import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", folder]
    subprocess.run(command, cwd=ROOT, check=True)
    (path,) = folder.iterdir()
    with zipfile.ZipFile(path) as archive:
        yield archive


def record(wheel, name):
    (path,) = (path for path in wheel.namelist() if path.endswith(f".dist-info/{name}"))
    return wheel.read(path)


def test_it_holds_the_package_and_nothing_else(wheel):
    source = ROOT / "src"
    files = (p for p in source.glob("cubelet/**/*") if p.suffix in (".py", ".pyi", ".ll"))
    packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {path.relative_to(source).as_posix() for path in files} | {"cubelet/py.typed"}


def test_it_suits_any_system(wheel):
    assert wheel.filename.endswith("-py3-none-any.whl")


def test_it_has_the_licence(wheel):
    assert record(wheel, "licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
    assert message_from_bytes(record(wheel, "METADATA"))["License-Expression"] == "MIT"
