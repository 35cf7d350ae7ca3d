"""Tells whether host memory has changed, at about the speed of reading it."""

from __future__ import annotations

import ctypes

import numpy as np

from cubelet.devices import registry
from cubelet.lang.annotations import Tensor
from cubelet.lang.dtypes import u32
from cubelet.lang.values.planes import plane_sum
from cubelet.lang.values.positions import CUBE_DIM, CUBE_POS, UNIT_POS
from cubelet.runtime.kernel import kernel
from cubelet.runtime.shapes import planes

_PART = 1 << 14


@kernel
def _digest(words: Tensor, sums: Tensor) -> None:
    """Each word is mixed with its position by a bijection, so no change of one word can hide."""
    total = u32(0)
    for k in range(CUBE_POS * _PART + UNIT_POS, min((CUBE_POS + 1) * _PART, len(words)), CUBE_DIM):
        mixed = words[k] ^ (u32(k) * 0x9E3779B1)
        mixed = (mixed ^ (mixed >> 16)) * 0x2C9277B5
        mixed = (mixed ^ (mixed >> 13)) * 0x5F356495
        total += mixed ^ (mixed >> 16)
    total = plane_sum(total)
    if UNIT_POS == 0:
        sums[CUBE_POS] = total


def checksum(address: int, nbytes: int) -> bytes:
    """It has 32 bits for each 64 KiB, and the bytes at the ends that are not whole words."""
    data = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))
    lead = min(-address % 4, nbytes)
    end = nbytes - (nbytes - lead) % 4
    words = data[lead:end].view(np.uint32)
    sums = np.empty(-(-len(words) // _PART), np.uint32)
    with registry.open_device("cpu"):
        _digest[len(sums), planes(1)](words, sums)
    return data[:lead].tobytes() + sums.tobytes() + data[end:].tobytes()
