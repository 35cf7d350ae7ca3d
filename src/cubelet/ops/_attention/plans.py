"""Chooses attention's tiles, from its sizes and what the device has."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from cubelet.devices.device import Device
from cubelet.lang.dtypes import DType

_STRIP = 16


@dataclass(frozen=True)
class Plan:
    """A cube takes `queries`, and `keys` at each step. Heads are padded to `depth` and `width`.

    `planes` compute. `producers` copy, or if there are none those planes do that too.
    """

    queries: int
    keys: int
    depth: int
    width: int
    planes: int
    stages: int
    producers: int


def _padded(size: int, unit: int) -> int:
    return max(-(-size // unit), 1) * unit


@functools.lru_cache(maxsize=256)
def choose(few_queries: bool, depth: int, width: int, dtype: DType, device: Device) -> Plan:
    if device.matrix_scope(dtype) == "group" and dtype.itemsize == 2:
        depth, width = _padded(depth, 32), _padded(width, 32)
        queries, keys = 64 if few_queries else 128, 128 if max(depth, width) <= 128 else 64
        return Plan(queries, keys, depth, width, queries // _STRIP, 2, 4)
    depth, width = _padded(depth, _STRIP), _padded(width, _STRIP)
    planes, keys = (1 if few_queries or device.plane_dim < 32 else 4), 32

    def needed() -> int:
        """Queries, keys, values and weights, each with its padding."""
        lines = [(planes * _STRIP, depth), (keys, depth), (keys, width), (planes * _STRIP, keys)]
        return sum(count * (length * dtype.itemsize + 16) for count, length in lines)

    while needed() > device.max_shared_bytes - 256 and (planes, keys) != (1, _STRIP):
        planes, keys = (
            (planes // 2, keys) if planes * _STRIP >= keys and planes > 1 else (planes, _STRIP)
        )
    return Plan(planes * _STRIP, keys, depth, width, planes, 1, 0)
