"""What the choosers of plans share."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import TypeVar, cast

from cubelet.devices.device import Device

T = TypeVar("T", bound=Hashable)

# The widest access of a GPU's unit, and so the alignment that a plan may depend on.
VECTOR_BYTES = 16
# A line of a GPU's cache, and the least part of one that goes to or from memory.
LINE_BYTES, SECTOR_BYTES = 128, 32
# From this length, a CPU is quicker with a register for each row than with gathers across rows.
SIMD_ROW = 5
# The scratch memory that any call may take.
FREE_BYTES = 1 << 20
# The tasks that a CPU splits long sums into, since their bits must not depend on its threads.
SIMD_TASKS = 64
# There, a part of a sum repays the launch that joins the parts from this many products.
SIMD_PRODUCTS = 1 << 18
# Assumed of a GPU whose driver does not say.
_PROCESSORS = 64


def processors(device: Device) -> int:
    return device.processors if device.processors > 1 or device.is_simd else _PROCESSORS


def planes_within(most: int, device: Device) -> int:
    """So many planes, or a power of two of them that a cube can have."""
    return min(most, power_down(device.max_cube_dim // device.plane_dim))


def power_up(number: int) -> int:
    """The least power of two that is not less than a number."""
    return 1 << (max(number, 1) - 1).bit_length()


def power_down(number: int) -> int:
    """The greatest power of two that is not more than a number, or else 1."""
    return 1 << max(number, 1).bit_length() - 1


@functools.cache
def _first(plan: Hashable) -> Hashable:
    return plan


def interned(plan: T) -> T:
    """One object for equal plans, which a launch then knows without comparing their fields."""
    return cast(T, _first(plan))
