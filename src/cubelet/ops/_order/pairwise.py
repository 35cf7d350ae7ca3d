"""Sorts short lines: an element's place is the number of those that go before it."""

from __future__ import annotations

from dataclasses import dataclass

from cubelet.devices.device import Device
from cubelet.lang.annotations import Comptime
from cubelet.lang.dtypes import i32
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.planes import sync_cube
from cubelet.lang.values.positions import CUBE_DIM_X, CUBE_DIM_Y, CUBE_POS, UNIT_POS_X, UNIT_POS_Y
from cubelet.lang.values.storage import shared
from cubelet.ops._order.keys import Order
from cubelet.ops._order.lines import Lines, launch
from cubelet.ops._planning import power_up

LONGEST = 128
_UNITS = 128


@dataclass(frozen=True)
class _Plan:
    order: Order
    room: int


def _sort(source: Lines, target: Lines, plan: Comptime[_Plan]) -> None:
    order, x = plan.order, source.elements
    keys = shared((CUBE_DIM_Y, plan.room), order.signed)[UNIT_POS_Y]
    line: Dynamic = CUBE_POS * CUBE_DIM_Y + UNIT_POS_Y
    count, length = x.shape
    if line < count:
        for i in range(UNIT_POS_X, length, CUBE_DIM_X):
            keys[i] = order.comparable(order.key_of(x[line, i]))
    sync_cube()
    if line < count:
        for i in range(UNIT_POS_X, length, CUBE_DIM_X):
            own, place = keys[i], i32(0)
            for j in range(length):
                place += where((keys[j] < own) | (keys[j] == own) & (j < i), 1, 0)
            if place < target.shape[1]:
                target.put(line, place, x[line, i], source.label(line, i))


def sort_lines(source: Lines, target: Lines, order: Order, device: Device) -> None:
    count, length = source.shape
    if device.is_simd:
        across, room = device.plane_dim, LONGEST
    else:
        # Several lines share a plane. The odd room puts their keys in different banks.
        across = power_up(length)
        room = across | 1
    down = max(_UNITS // across, 1)
    launch(_sort, -(-count // down), (across, down), _Plan(order, room), source, target)
