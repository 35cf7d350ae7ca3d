"""Finds the text of code under IPython's `%time`, which compiles it and keeps no copy."""

from __future__ import annotations

import sys
from types import CodeType, FrameType

FILES = ("<timed exec>", "<timed eval>")


def _holds(outer: CodeType, code: CodeType) -> bool:
    return outer is code or any(_holds(c, code) for c in outer.co_consts if isinstance(c, CodeType))


def running_text(code: CodeType) -> str | None:
    """Timed cells share one file name, so only the running one that made `code` will do."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and (caller := frame.f_back) is not None:
        timing = caller.f_globals.get("__name__") == "IPython.core.magics.execution"
        if timing and _holds(frame.f_code, code):
            text = caller.f_locals.get("expr")
            return text if isinstance(text, str) else None
        frame = caller
    return None
