"""The public names are exactly those in the manual."""

import inspect
import re
from pathlib import Path

import array_api_strict
import pytest

import cubelet as cb
import cubelet.torch
from cubelet.std.matrices.tiles import SharedTile

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
TEXT = "".join(
    page.read_text(encoding="utf-8")
    for page in PAGES
    if page.stem not in ("architecture", "contributing")
)
CODE = " ".join(re.findall(r"```.*?```|`[^`]*`", TEXT, re.DOTALL))
# The manual leaves the Array API standard's own names to the standard.
STANDARD = {*array_api_strict.__all__, *dir(array_api_strict.__array_namespace_info__())}
MODULES = {"cb": cb, "ops": cb.ops, "tile": cb.tile, "xp": cb.array, "cubelet.torch": cubelet.torch}


def documented(name):
    """The manual writes `convNd` for each rank, `CUBE_POS` for its axes and `asin` for `arcsin`."""
    forms = (
        name,
        re.sub("[123]d", "Nd", name),
        re.sub("_[XYZ]$", "", name),
        name.replace("arc", "a"),
    )
    return any(re.search(rf"\b{form}\b", CODE) for form in forms)


@pytest.mark.parametrize("module", MODULES.values(), ids=MODULES)
def test_each_public_name_is_in_the_manual(module):
    names = set(module.__all__)
    for value in map(vars(module).get, module.__all__):
        if inspect.isclass(value) and value.__module__.startswith("cubelet"):
            names |= {name for name in dir(value) if name[0] != "_"} - {*dir(Exception), *dir(())}
    assert not sorted(
        n for n in names - (STANDARD if module is cb.array else set()) if not documented(n)
    )


@pytest.mark.parametrize(("prefix", "module"), MODULES.items(), ids=MODULES)
def test_each_name_in_the_manual_is_public(prefix, module):
    named = set(re.findall(rf"(?<![\w./]){prefix}\.(\w+)", CODE))
    # A shared tile is often called `tile` too.
    assert named and not named - set(module.__all__) - set(
        dir(SharedTile) if prefix == "tile" else ()
    )


@pytest.mark.parametrize("module", MODULES.values(), ids=MODULES)
def test_a_public_module_shows_nothing_else(module):
    shown = {name for name, value in vars(module).items() if not inspect.ismodule(value)}
    assert not {name for name in shown if name[0] != "_"} - {*module.__all__, "annotations"}
