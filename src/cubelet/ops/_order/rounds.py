"""Picks a few elements from short lines: in each round, a plane finds the next one in order."""

from __future__ import annotations

from cubelet.devices.device import Device
from cubelet.lang.annotations import Comptime
from cubelet.lang.dtypes import i32
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.planes import plane_min
from cubelet.lang.values.positions import (
    CUBE_POS,
    PLANE_COUNT,
    PLANE_DIM,
    PLANE_POS,
    UNIT_POS_PLANE,
)
from cubelet.ops._order.keys import Order
from cubelet.ops._order.lines import Lines, cube_units, launch


def _pick(source: Lines, target: Lines, order: Comptime[Order]) -> None:
    line: Dynamic = CUBE_POS * PLANE_COUNT + PLANE_POS
    if line >= source.shape[0]:
        return
    x, none = source.elements[line], i32(source.shape[1])
    previous, origin = order.comparable(order.unsigned(0)), i32(-1)
    for place in range(target.shape[1]):
        best, at = order.comparable(order.unsigned(order.last)), none
        for i in range(UNIT_POS_PLANE, len(x), PLANE_DIM):
            key = order.comparable(order.key_of(x[i]))
            is_left = (key > previous) | (key == previous) & (i > origin)
            is_best = is_left & ((key < best) | (at == none))
            best, at = where(is_best, key, best), where(is_best, i32(i), at)
        previous = plane_min(best)
        origin = plane_min(where(best == previous, at, none))
        if UNIT_POS_PLANE == 0:
            target.put(line, place, x[origin], source.label(line, origin))


def pick(source: Lines, target: Lines, order: Order, device: Device) -> None:
    units = device.plane_dim if device.is_simd else cube_units(device)
    launch(_pick, -(-source.shape[0] // (units // device.plane_dim)), units, order, source, target)
