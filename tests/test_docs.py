"""The Python blocks of the README and of each page under docs/ run as they stand."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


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


def run(page, tmp_path, monkeypatch):
    if "import dask" in script(page):
        pytest.importorskip("distributed")
    # A kernel is compiled from its source, so it has to be in a file.
    path = tmp_path / f"{page.stem}.py"
    path.write_text(script(page), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path), run_name="__main__")
