"""Splits a length into passes that fit shared memory, and sizes their cubes."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from cubelet.devices.device import Device
from cubelet.lang.dtypes import DType
from cubelet.ops._axes import Shape
from cubelet.ops._fft.stockham import LARGEST_PRIME
from cubelet.ops._planning import power_down, power_up

# The lines that a GPU's cube takes when they lie side by side, so that it reads whole sectors.
NEIGHBOURS = 8
# With more shared memory, fewer cubes are resident on a GPU, and the CPU's leaves the stack.
_USUAL_BYTES = {False: 32 << 10, True: 64 << 10}
_CELLS_PER_UNIT = 8
_LARGEST_CUBE = 512


class Room(NamedTuple):
    """How many cells a half of a cube's shared memory has: if that is enough, and at the most."""

    in_lanes: bool
    usual: int
    most: int

    def capacity(self, length: int, side_by_side: bool) -> int:
        wanted = length * (NEIGHBOURS if side_by_side and not self.in_lanes else 1)
        if wanted <= self.usual:
            return self.usual
        return self.most if self.in_lanes else min(power_up(wanted), self.most)

    def units(self, device: Device, capacity: int) -> int:
        if self.in_lanes:
            return device.plane_dim
        return min(max(capacity // _CELLS_PER_UNIT, 32), _LARGEST_CUBE, device.max_cube_dim)


def room(device: Device, dtype: DType) -> Room:
    cell = 4 * dtype.itemsize * (device.plane_dim if device.is_simd else 1)
    most = power_down(device.max_shared_bytes // cell)
    return Room(device.is_simd, min(_USUAL_BYTES[device.is_simd] // cell, most), most)


def _small_primes(length: int) -> list[int] | None:
    found = []
    for prime in range(2, LARGEST_PRIME + 1):
        while length % prime == 0:
            found.append(prime)
            length //= prime
    return found if length == 1 else None


@functools.lru_cache(maxsize=1024)
def passes(length: int, room: Room) -> Shape | None:
    """The fewest lengths, about equal, whose product this is. None if it has a large prime."""
    if (primes := _small_primes(length)) is None:
        return None
    if length <= room.most:
        return (length,)
    longest = max(room.most // (1 if room.in_lanes else NEIGHBOURS), LARGEST_PRIME)
    factors = [length]
    while max(factors) > longest:
        factors = [1] * (len(factors) + 1)
        for prime in reversed(primes):
            factors[factors.index(min(factors))] *= prime
    return tuple(sorted(factors, reverse=True))


def convolution_length(length: int) -> int:
    """A quick length for Bluestein's algorithm, with room for the chirp in both directions."""
    least = 2 * length - 1
    return min(odd << (math.ceil(least / odd) - 1).bit_length() for odd in (1, 3, 5))
