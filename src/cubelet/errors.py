"""The exceptions Cubelet raises, and the source locations they point at."""

from __future__ import annotations

import linecache
import os
import unicodedata
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of one source line, and the inlined call that led to it.

    Columns count UTF-8 bytes, as in Python's `ast`. `library` marks Cubelet's own kernel
    source, which messages leave out so that they point at the user's call.
    """

    file: str
    line: int
    start: int
    end: int | None
    function: str
    caller: Span | None = None
    library: bool = False
    # The line itself, in a span that came from another process.
    text: str | None = field(default=None, compare=False, repr=False)

    def source_line(self) -> str:
        return linecache.getline(self.file, self.line) if self.text is None else self.text

    def visible(self) -> list[Span]:
        """This span and its callers, innermost first, without library frames."""
        chain: list[Span] = []
        span: Span | None = self
        while span is not None:
            chain.append(span)
            span = span.caller
        return chain if debugging() else [s for s in chain if not s.library] or chain[-1:]

    def render(self) -> str:
        first, *callers = self.visible()
        lines = [f"  {first._place()}", *first._excerpt()]
        places = [f"  called from {caller._place()}" for caller in callers]
        if len(places) > 8:
            places[4:-3] = [f"  ... {len(places) - 7} more calls"]
        return "\n".join(lines + places)

    def _place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}, in {self.function}"

    def _excerpt(self) -> list[str]:
        raw = self.source_line().rstrip().replace("\t", " ").encode()
        text = raw.decode().lstrip()
        if not text:
            return []
        lead = _columns(raw[: self.start].decode(errors="ignore").lstrip())
        width = _columns(raw[self.start : self.end].decode(errors="ignore"))
        return [f"      {text}", f"      {' ' * lead}{'^' * max(width, 1)}"]


def _columns(text: str) -> int:
    """A terminal gives most East Asian characters two columns, and a combining mark none."""
    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in spacing)


def debugging() -> bool:
    """Whether `CUBELET_DEBUG` asks for Cubelet's own frames in errors."""
    return os.environ.get("CUBELET_DEBUG", "0") not in ("", "0")


def hide_frames(error: BaseException) -> None:
    """Drop Cubelet's own frames from an error on its way out. Follow it with a bare `raise`."""
    if not debugging():
        error.__traceback__, error.__suppress_context__ = None, True


class Error(Exception):
    """The base of every exception Cubelet raises."""

    __module__ = "cubelet"

    def __init__(self, message: str, hint: str | None = None, span: Span | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.span = span

    def __str__(self) -> str:
        parts = [self.message]
        if self.span is not None:
            parts.append(self.span.render())
        if self.hint is not None:
            parts.append(f"hint: {self.hint}")
        return "\n\n".join(parts)


class CompileError(Error):
    """A kernel says something that the language, or the device, does not allow."""

    __module__ = "cubelet"


class LaunchError(Error):
    """A launch has a bad argument or shape, or passes one of the device's limits."""

    __module__ = "cubelet"


class DeviceError(Error):
    """A device is missing, out of memory or lost."""

    __module__ = "cubelet"


class KernelFault(Error):
    """A running kernel indexed out of bounds, divided by zero or failed an assertion."""

    __module__ = "cubelet"
