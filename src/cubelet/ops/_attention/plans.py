"""Chooses attention's tiles, from its sizes and what the device has."""

from __future__ import annotations

import dataclasses
import enum
from dataclasses import dataclass

from cubelet.devices.device import Device
from cubelet.ir.products import STRIP
from cubelet.ir.tiles import CHUNK_BYTES
from cubelet.lang.dtypes import DType
from cubelet.ops._planning import SIMD_PRODUCTS, SIMD_TASKS, interned, planes_within, processors

# The columns of each tile that a unit has in registers, in the schedule for SIMD planes.
SIDE = 4
# With more queries than this to a head, matrices do better than one plane for each.
_MOST_DECODED = 2
# A part of the keys is worth a plane of its own from this many.
_FEWEST_KEYS = 64
# Up to this many keys, Hopper is quicker with many small cubes that wait for their own copies. So
# it is up to the second number, if each processor gets enough of them to hide those waits.
_FEW_KEYS, _SOME_KEYS, _ENOUGH_CUBES = 256, 1024, 8


class Schedule(enum.Enum):
    ONLINE = "online"
    UNITS = "units"
    DECODING = "decoding"


@dataclass(frozen=True)
class Plan:
    """A cube takes `queries`, and `keys` at each step. Heads are padded to `depth` and `width`.

    `planes` compute. `producers` copy, or if there are none those planes do that too. With no
    `stages` nothing is copied.
    """

    schedule: Schedule
    queries: int
    keys: int
    depth: int
    width: int
    # Whether the heads have no padding.
    fills_heads: bool
    planes: int
    stages: int = 0
    producers: int = 0
    # The neighbouring elements that a lane reads, in decoding.
    run: int = 1
    # Whether the last step starts early, so as to end with the keys, and needs no test of an edge.
    steps_back: bool = False

    @property
    def decodes(self) -> bool:
        return self.schedule is Schedule.DECODING


def _padded(size: int, unit: int) -> int:
    return max(-(-size // unit), 1) * unit


def choose(
    queries: int, keys: int, depth: int, width: int, heads: int, dtype: DType, device: Device
) -> Plan:
    """For this many queries and keys to each of the heads."""
    few = 1 if queries <= _MOST_DECODED else 16 if queries <= 16 else 64 if queries <= 64 else 128
    plan = _choose(few, depth, width, dtype, device)
    crowded = heads * -(-queries // 64) >= _ENOUGH_CUBES * processors(device)
    if (
        plan.producers
        and max(depth, width) <= 128
        and keys <= (_SOME_KEYS if crowded else _FEW_KEYS)
    ):
        plan = dataclasses.replace(plan, queries=64, keys=64, planes=4, stages=1, producers=0)
    steps_back = plan.fills_heads and not (plan.stages or plan.decodes) and keys >= plan.keys
    return interned(dataclasses.replace(plan, steps_back=steps_back))


def _choose(queries: int, depth: int, width: int, dtype: DType, device: Device) -> Plan:
    def heads(unit: int) -> tuple[int, int, bool]:
        padded = _padded(depth, unit), _padded(width, unit)
        return *padded, padded == (depth, width)

    scope, lanes, small = device.matrix_scope(dtype), device.plane_dim, max(depth, width) <= 128
    if queries == 1:
        longest = 1 if device.is_simd else CHUNK_BYTES // dtype.itemsize
        run = max(n for n in (1, 2, 4, 8) if n == 1 or n <= min(longest, min(depth, width) / lanes))
        keys = 8 if max(depth, width) <= 8 * lanes else 2
        planes = planes_within(1 if device.is_simd else 4, device)
        return Plan(Schedule.DECODING, 1, keys, *heads(lanes * run), planes, run=run)
    if scope == "group":
        queries = max(queries, 64)
        return Plan(
            Schedule.ONLINE, queries, 128 if small else 64, *heads(32), queries // STRIP, 2, 4
        )
    if scope == "cube":
        rows = max(queries, 64) if small else 64
        return Plan(Schedule.ONLINE, rows, 64 if small else 32, *heads(32), rows // STRIP)
    if device.is_simd:
        # The sums of a tile take half of the registers. AVX2, with 8 lanes, has 16 and not 32.
        own = 1 if queries <= 16 else (2 if lanes == 8 else 4) * 4 // max(dtype.itemsize, 4)
        return Plan(Schedule.UNITS, own * lanes, 64, *heads(SIDE), 1)
    planes, keys = planes_within(4 if lanes >= 32 else 1, device), 32
    padded, room = heads(STRIP), device.max_shared_bytes - device._reserved_shared_bytes

    def needed() -> int:
        """Queries, keys, values and weights, each with its padding; and a block of sums a plane."""
        rows = planes * STRIP
        lines = [(rows, padded[0]), (keys, padded[0]), (keys, padded[1]), (max(rows, keys), keys)]
        return sum(n * (length * dtype.itemsize + 16) for n, length in lines) + 1024 * planes

    while needed() > room and (planes, keys) != (1, STRIP):
        halve = planes * STRIP >= keys and planes > 1
        planes, keys = (planes // 2, keys) if halve else (planes, STRIP)
    if needed() > room:
        return _choose(1, depth, width, dtype, device)
    return Plan(Schedule.ONLINE, planes * STRIP, keys, *padded, planes, 1)


def groups(plan: Plan, queries: int, keys: int, device: Device) -> int:
    """How many cubes share each query's keys, in decoding."""
    if device.is_simd:
        wanted, most = SIMD_TASKS, keys * (plan.depth + plan.width) // SIMD_PRODUCTS
    else:
        wanted, most = 8 * processors(device), keys // (_FEWEST_KEYS * plan.planes)
    return max(min(wanted // queries, most), 1)
