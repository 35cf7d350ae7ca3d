"""Chooses how a product is scheduled, from its sizes and what the device has."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from cubelet.devices.device import Device
from cubelet.lang.dtypes import DType

_STRIP = 16
# Left for barriers, and for what the compiler itself puts in shared memory.
_SPARE_BYTES = 1 << 10
# A part of the depth is worth a task of its own from this many steps.
_FEWEST_STEPS = 8


@dataclass(frozen=True)
class Plan:
    """A tile of `rows` by `columns` is summed in the type `sums`, `depth` at each step.

    `planes` multiply and `producers` copy. With `splits` the depth is shared among several tasks.
    """

    schedule: str
    rows: int
    columns: int
    depth: int
    sums: DType
    planes: int
    stages: int
    producers: int = 0
    splits: bool = False
    # The rows of tiles in a band.
    band: int = 16


@dataclass(frozen=True)
class Problem:
    batches: int
    rows: int
    columns: int
    depth: int
    dtype: DType
    sums: DType

    def tiles(self, rows: int, columns: int) -> int:
        return self.batches * -(-self.rows // rows) * -(-self.columns // columns)


@functools.lru_cache(maxsize=1024)
def choose(problem: Problem, device: Device) -> tuple[Plan, int]:
    """The plan, and the number of parts that it splits the depth into."""
    rows, columns, depth, planes = _tile(problem, device)
    room = (device.max_shared_bytes - _SPARE_BYTES) // (
        (rows + columns) * depth * problem.dtype.itemsize
    )
    steps, idle = -(-problem.depth // depth), device.processors // problem.tiles(rows, columns)
    parts = max(min(idle, steps // _FEWEST_STEPS), 1)
    if device.matrix_scope(problem.dtype) == "group":
        plan = _same(
            Plan(
                "specialised",
                rows,
                columns,
                depth,
                problem.sums,
                planes,
                min(room, 8),
                4,
                parts > 1,
            )
        )
    else:
        stages = 3 if device.has_roles and device.plane_dim >= 32 else 1
        plan = _same(
            Plan("pipelined", rows, columns, depth, problem.sums, planes, stages, 0, parts > 1)
        )
    return plan, parts


@functools.cache
def _same(plan: Plan) -> Plan:
    """One object for equal plans, which a launch then knows without comparing their fields."""
    return plan


def _tile(problem: Problem, device: Device) -> tuple[int, int, int, int]:
    """Its rows, columns and depth, and the planes that hold it."""
    size = problem.dtype.itemsize
    if device.matrix_scope(problem.dtype) == "group":
        shapes = [(128, 256), (128, 128), (64, 256), (64, 128), (64, 64)]
        rows, columns = min(shapes, key=lambda shape: _cost(problem, device, *shape))
        return rows, columns, 128 // size, rows // _STRIP
    if device.plane_dim < 32:
        return 2 * _STRIP, min(max(4 * device.plane_dim, _STRIP), 64), 32 if size < 8 else 16, 2
    large = problem.tiles(256, 64) >= device.processors and device.max_shared_bytes > 96 << 10
    return (256 if large and size < 8 else 64), 64, max(64 // size, _STRIP), 4


def _cost(problem: Problem, device: Device, rows: int, columns: int) -> float:
    """In proportion to the time: a small tile waits for operands, and a large one idles more."""
    waves = -(-problem.tiles(rows, columns) // device.processors)
    return waves * max(rows * columns, 85 * (rows + columns))
