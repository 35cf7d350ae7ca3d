"""The fixtures of the library's tests."""

import inspect
import zlib

import pytest

from cubelet.ops import _replaying, _staffing, _teams
from draws import Draw


@pytest.fixture
def draw(request):
    """Random arguments that depend on the test and its parameters, but not on the device."""
    spec = getattr(request.node, "callspec", None)
    case = spec.id.replace(spec.params.get("device", ""), "", 1) if spec else ""
    drawn = Draw(zlib.crc32(f"{request.function.__name__}{case}".encode()))
    yield drawn
    drawn.require_nothing_else_written()


@pytest.fixture(params=_teams.Scope, ids=lambda scope: scope.name.lower())
def scope(request, monkeypatch):
    """Lines go to each kind of team in turn."""
    monkeypatch.setattr(_staffing, "best_scope", lambda *_: request.param)
    return request.param


@pytest.fixture(params=[1, 40], ids=["whole", "parts"])
def parts(request, monkeypatch):
    """Long lines stay whole, and then are cut."""
    monkeypatch.setattr(_staffing, "parts_wanted", lambda *_: request.param)
    monkeypatch.setattr(_staffing, "least_steps", lambda *_: 4)


@pytest.fixture(autouse=True)
def replays(request, monkeypatch):
    """Unless a test names this fixture, each call plans afresh, and heeds a forced strategy."""
    if "replays" not in inspect.signature(request.function).parameters:
        monkeypatch.setattr(_replaying, "_MOST_CALLS", 0)
