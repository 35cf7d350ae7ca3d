"""The process compiles one kernel at a time, with room to recurse and no garbage collection."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

from cubelet import host
from cubelet.lang.frontend import deep_recursion

_compiling = threading.RLock()
# Whether a compilation has turned the garbage collector off.
_collector_paused = False


def _after_fork() -> None:
    """The thread that was compiling is gone."""
    global _compiling, _collector_paused
    _compiling = threading.RLock()
    if _collector_paused:
        _collector_paused = False
        gc.enable()


host.after_fork(_after_fork)


def compile_lock() -> threading.RLock:
    return _compiling


@contextlib.contextmanager
def compilation() -> Iterator[None]:
    global _collector_paused
    with _compiling, deep_recursion():
        # Full collections would walk the growing IR again and again, making the time quadratic.
        collecting = gc.isenabled()
        try:
            _collector_paused |= collecting
            gc.disable()
            yield
        finally:
            if collecting:
                _collector_paused = False
                gc.enable()
