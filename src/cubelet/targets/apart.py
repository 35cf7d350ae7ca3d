"""Runs a native compiler on a large text in another process, which Ctrl-C can end.

LLVM and NVRTC cannot be stopped once called, and their time grows faster than the text.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable

# A shorter text takes seconds at most, and starting Python would add much to that.
_LARGE = 1 << 20
_PROGRAM = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
compiler, text = pickle.load(sys.stdin.buffer)
sys.stdout.buffer.write(sys.argv[1].encode() + compiler(text))
"""
# What Python printed as it started comes before this.
_START = "<cubelet code>"


def is_large(text: str) -> bool:
    return len(text) >= _LARGE


def interruptible(compiler: Callable[[str], bytes], text: str) -> bytes:
    """`compiler(text)`, for a compiler that pickles.

    If the other process fails, this one does the work, and so raises the compiler's own error.
    """
    if is_large(text) and threading.current_thread() is threading.main_thread():
        with contextlib.suppress(OSError):
            if code := _elsewhere(compiler, text):
                return code
    return compiler(text)


def _elsewhere(compiler: Callable[[str], bytes], text: str) -> bytes | None:
    # In a frozen or embedding program, the executable is that program.
    if not os.path.basename(sys.executable or "").lower().startswith("python"):
        return None
    done = subprocess.run(
        [sys.executable, "-P", "-c", _PROGRAM, _START],
        input=pickle.dumps(sys.path) + pickle.dumps((compiler, text)),
        capture_output=True,
        check=False,
    )
    return None if done.returncode else done.stdout.partition(_START.encode())[2]
