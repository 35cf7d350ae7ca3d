"""Encodes the descriptions of tensors that a kernel hands to the copy engine."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

from cubelet.devices.cuda import driver
from cubelet.devices.cuda.context import Context
from cubelet.targets.cuda.tensor_maps import MAP_ALIGNMENT, MAP_BYTES, TensorMap

# The driver's codes: for unsigned types by their size, and for swizzles by their width.
_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _FETCH_128_BYTES, _ZEROS_OUTSIDE = 0, 2, 0


def encoded(context: Context, maps: Sequence[TensorMap], arguments: bytes) -> bytes:
    def number(place: int, size: int) -> int:
        return place if place >= 0 else int.from_bytes(arguments[~place : ~place + size], "little")

    return b"".join(
        _encode(
            context,
            each,
            number(each.address, 8),
            tuple(number(place, each.index_bytes) for place in each.sizes),
            tuple(number(place, each.index_bytes) * each.itemsize for place in each.strides),
        )
        for each in maps
    )


@functools.lru_cache(maxsize=1024)
def _encode(
    context: Context, how: TensorMap, address: int, sizes: tuple[int, ...], strides: tuple[int, ...]
) -> bytes:
    rank, room = len(sizes), ctypes.create_string_buffer(MAP_BYTES + MAP_ALIGNMENT)
    start = -ctypes.addressof(room) % MAP_ALIGNMENT
    with context:
        status = driver.direct("cuTensorMapEncodeTiled", 12000)(
            ctypes.byref(room, start),
            _TYPES[how.itemsize],
            rank,
            ctypes.c_void_p(address),
            (ctypes.c_uint64 * rank)(*sizes),
            (ctypes.c_uint64 * rank)(*strides),
            (ctypes.c_uint32 * rank)(*how.box),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            _NO_INTERLEAVE,
            _SWIZZLES[how.box[0] * how.itemsize],
            _FETCH_128_BYTES,
            _ZEROS_OUTSIDE,
        )
    if status:
        raise driver.error(status, "describe a tensor to the copy engine")
    return room.raw[start : start + MAP_BYTES]
