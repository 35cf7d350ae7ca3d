"""Work that a higher layer has put off, and that must be launched before a device is watched."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

R = TypeVar("R")

finishers: list[Callable[[], None]] = []


def finish() -> None:
    """Launch all of it."""
    for finisher in finishers:
        finisher()


def completed(function: Callable[[], R]) -> R:
    """Call a function, and launch what it put off. Work whose result is dropped would never be."""
    result = function()
    finish()
    return result
