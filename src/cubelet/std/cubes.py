"""Reductions and scans over a whole cube. Each includes its shared memory and barriers."""

from __future__ import annotations

from collections.abc import Callable

from cubelet.lang.dtypes import f64
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, current, intrinsic
from cubelet.lang.values.arithmetic import maximum, minimum, where
from cubelet.lang.values.overflow import check_total, needs_estimate
from cubelet.lang.values.planes import (
    plane_elect,
    plane_exclusive_sum,
    plane_max,
    plane_min,
    plane_sum,
    sync_cube,
)
from cubelet.lang.values.positions import PLANE_COUNT, PLANE_POS, UNIT_POS_PLANE
from cubelet.lang.values.runtime import Scalar, Vector
from cubelet.lang.values.storage import shared

# Up to this many SIMD planes, a table for all the units saves too little to be worth its memory.
_FEW_PLANES = 4


@func
def _publish(total: Dynamic) -> Dynamic:
    """Each plane's total, in shared memory that the whole cube can read."""
    is_vector = isinstance(total, Vector)
    totals = shared((PLANE_COUNT, len(total) if is_vector else 1), total.dtype)
    totals = totals.vectors(len(total))[:, 0] if is_vector else totals[:, 0]
    if plane_elect():
        totals[PLANE_POS] = total
    sync_cube()
    return totals


@func
def _fold(totals: Dynamic, combine: Callable[..., Dynamic], first: int, count: int) -> Dynamic:
    if count == 1:
        return totals[first]
    half = count // 2
    return combine(
        _fold(totals, combine, first, half), _fold(totals, combine, first + half, count - half)
    )


@intrinsic
def _table_for(v: Dynamic) -> Dynamic:
    """Room for such a number from each unit, if there are many SIMD planes. Reductions share it."""
    trace = current()
    if not (trace.hardware.simd and (grid := trace.grid).cube_dim and isinstance(v, Scalar)):
        return None
    if grid.planes <= _FEW_PLANES or grid.units % grid.plane_dim:
        return None
    if (key := (_table_for, v.dtype)) not in trace.scratch:
        trace.scratch[key] = shared((grid.planes, grid.plane_dim), v.dtype)
    return trace.scratch[key]


@func
def _reduce(v: Dynamic, across: Callable[..., Dynamic], combine: Callable[..., Dynamic]) -> Dynamic:
    own = across(v)
    if (table := _table_for(own)) is not None:
        # Crossing a register's lanes takes several steps, so only one plane does it. Of `own`,
        # only the type is used.
        total = shared(1, own.dtype)
        table[PLANE_POS, UNIT_POS_PLANE] = own.dtype(v)
        sync_cube()
        if PLANE_POS == 0:
            found = across(_fold(table[:, UNIT_POS_PLANE], combine, 0, PLANE_COUNT))
            if plane_elect():
                total[0] = found
        sync_cube()
        return total[0]
    result = _fold(_publish(own), combine, 0, PLANE_COUNT)
    # In a loop, the next round must not overwrite what a slower plane is still reading.
    sync_cube()
    return result


@func
def cube_sum(v: Dynamic) -> Dynamic:
    """The sum over the cube, on every unit. All of the cube's units must call it."""
    total = _reduce(v, plane_sum, lambda a, b: a + b)
    if needs_estimate(total):
        check_total(total, cube_sum(f64(v)), name="cube_sum")
    return total


@func
def cube_min(v: Dynamic) -> Dynamic:
    """The minimum over the cube, on every unit. All of the cube's units must call it."""
    return _reduce(v, plane_min, minimum)


@func
def cube_max(v: Dynamic) -> Dynamic:
    """The maximum over the cube, on every unit. All of the cube's units must call it."""
    return _reduce(v, plane_max, maximum)


@func
def cube_exclusive_sum(v: Dynamic) -> Dynamic:
    """The sum over the units before this one. All of the cube's units must call it."""
    within = plane_exclusive_sum(v)
    totals = _publish(plane_sum(v))
    before = within.dtype(0)
    for plane in unroll(range(PLANE_COUNT - 1)):
        before += where(plane < PLANE_POS, totals[plane], 0)
    sync_cube()
    total = before + within
    if needs_estimate(total):
        check_total(total, cube_exclusive_sum(f64(v)), name="cube_exclusive_sum")
    return total
