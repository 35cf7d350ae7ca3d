"""The code blocks of the README and of each page under docs/ run as they stand."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import vulkan_setup

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SHELL = re.compile(r"^```sh\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def script(page):
    """The page with all but its Python blanked, so that an error's line is the page's own."""
    text, code = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    return code


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/library/*.md")), ids=lambda page: page.name)
def test_the_librarys_examples_run(page, tmp_path, monkeypatch):
    """On the default device alone, since the library's own tests cover the others."""
    run(page, tmp_path, monkeypatch)


@pytest.mark.parametrize("page", [p for p in PAGES if script(p)], ids=lambda page: page.name)
def test_the_examples_run(page, device, tmp_path, monkeypatch):
    run(page, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "page", [p for p in PAGES[1:] if SHELL.search(p.read_text("utf-8"))], ids=lambda page: page.name
)
def test_the_commands_run(page, tmp_path, request):
    """The README's are left out, since they install Cubelet and run these tests."""
    commands, tools = "".join(SHELL.findall(page.read_text("utf-8"))), vulkan_setup.PREFIX
    if "-lvulkan" in commands:
        request.getfixturevalue("vulkan")
        if not (shutil.which("cc") and (tools / "include/jansson.h").exists()):
            pytest.skip("needs a C compiler, and what `make vulkan` installs")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    places = {
        "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"],
        "CPATH": tools / "include",
        **dict.fromkeys(("LIBRARY_PATH", "LD_RUN_PATH"), tools / "lib"),
    }
    subprocess.run(["sh", "-ec", commands], cwd=tmp_path, env=os.environ | places, check=True)


def run(page, tmp_path, monkeypatch):
    if "import dask" in script(page):
        pytest.importorskip("distributed")
    # A kernel is compiled from its source, so it has to be in a file.
    path = tmp_path / f"{page.stem}.py"
    path.write_text(script(page), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path), run_name="__main__")
