"""The fixtures of the library's tests."""

import zlib

import pytest

from draws import Draw


@pytest.fixture
def draw(request):
    """Random arguments that depend on the test and its parameters, but not on the device."""
    spec = getattr(request.node, "callspec", None)
    case = spec.id.replace(spec.params.get("device", ""), "", 1) if spec else ""
    drawn = Draw(zlib.crc32(f"{request.function.__name__}{case}".encode()))
    yield drawn
    drawn.require_nothing_else_written()
