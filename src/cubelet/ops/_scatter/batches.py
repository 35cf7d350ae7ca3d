"""How a CPU's thread lists the terms that it owns, a register at a time and without branches.

A cube is one plane. A branch on each term's owner would be mispredicted every other time.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.planes import plane_all, plane_ballot, plane_shuffle, sync_plane
from cubelet.lang.values.positions import PLANE_DIM, UNIT_POS
from cubelet.lang.values.storage import shared
from cubelet.std.bits import popcount

# The terms that are looked at before those listed are applied. The lists stay in the first cache.
BATCH = 128


@dataclass(frozen=True)
class Owners:
    """They take turns at runs of 2 ** `run_bits` places. Their count is a power of two."""

    count: int
    run_bits: int

    @func
    def of(self, place: Dynamic) -> Dynamic:
        return place >> (self.run_bits & 31) & self.count - 1


@functools.cache
def _set_bits(margin: int) -> npt.NDArray[np.uint8]:
    """Eight entries for each byte, which begin with the positions of its set bits."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    table = np.pad(np.argsort(1 - bits, axis=1, kind="stable").ravel(), margin).astype(np.uint8)
    table.flags.writeable = False
    return table


@func
def new_list(dtype: DType) -> Dynamic:
    """It has room for a batch that is added to less than one."""
    return shared(2 * BATCH + PLANE_DIM, dtype)


@func
def append(
    lists: Sequence[Dynamic], length: Dynamic, values: Sequence[Dynamic], wanted: Dynamic
) -> Dynamic:
    """Adds the wanted lanes' values in order, and gives the lists' new length."""
    if plane_all(wanted):
        added = dtypes.index(PLANE_DIM)
    else:
        votes, source, added = plane_ballot(wanted), 0, dtypes.index(0)
        for first in unroll(range(0, PLANE_DIM, 8)):
            byte = dtypes.index(votes[first // 32] >> first % 32 & 255)
            lane = first + _set_bits(PLANE_DIM)[PLANE_DIM + 8 * byte - added + UNIT_POS]
            source = where(UNIT_POS < added, source, lane) if first else lane
            added += popcount(byte)
        values = [plane_shuffle(value, source & PLANE_DIM - 1) for value in values]
    for each, value in zip(lists, values, strict=True):
        each[length + UNIT_POS] = value
    sync_plane()
    return length + added
