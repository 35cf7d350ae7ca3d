"""Keeps the last large block of host memory that was dropped, for the next array of its size.

The C library gives such a block back to the system, which then has to clear each page again. That
takes as long as a kernel that fills it.
"""

from __future__ import annotations

import collections

import numpy as np
import numpy.typing as npt

# The C library reuses smaller blocks by itself, and a larger one is too much to keep.
LEAST_BYTES, _MOST_BYTES = 16 << 20, 256 << 20

_spare = collections.deque[npt.NDArray[np.uint8]](maxlen=1)


class Block:
    """Memory that starts with any contents. A spare of another size is freed first."""

    # The class holds the spare too, since at exit the module's globals may go first.
    _spare, _kept = _spare, False

    def __init__(self, nbytes: int) -> None:
        raw = _take(nbytes)
        self._raw = np.empty(nbytes, np.uint8) if raw is None else raw
        self.address: int = self._raw.ctypes.data
        self._kept = nbytes <= _MOST_BYTES

    def __del__(self) -> None:
        if self._kept:
            self._spare.append(self._raw)


def _take(nbytes: int) -> npt.NDArray[np.uint8] | None:
    try:
        raw = _spare.pop()
    except IndexError:
        return None
    return raw if raw.size == nbytes else None


def release() -> None:
    _spare.clear()
