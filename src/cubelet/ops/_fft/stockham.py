"""Stockham's algorithm, on lines in shared memory. Their length is a run-time value.

Each stage reads one half of the memory and writes the other, in an order that leaves the result
sorted. The lines are interleaved, which is what earlier stages would have made of one long line.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from cubelet.lang.annotations import Tensor
from cubelet.lang.dtypes import f32, index, u32
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.planes import sync_cube
from cubelet.lang.values.positions import CUBE_DIM, UNIT_POS
from cubelet.ops._fft.butterflies import Complex, dft, entry

EVEN_RADICES = 8, 4, 2
RADICES = *EVEN_RADICES, 3, 5, 7
# Other primes up to this one have a stage whose time grows with the prime.
LARGEST_PRIME = 31
_BANKS = 32


@dataclass(frozen=True)
class Cells:
    """Two halves of `capacity` cells. With `in_lanes` a cell has a number for each unit."""

    memory: Tensor
    capacity: int
    in_lanes: bool

    @func
    def places(self, half: Dynamic, cell: Dynamic) -> tuple[Dynamic, Dynamic]:
        if self.in_lanes:
            real = (half * self.capacity + cell) * (2 * CUBE_DIM) + UNIT_POS
            return real, real + CUBE_DIM
        # Cells a power of two apart would otherwise share a bank.
        real = half * (2 * self.capacity) + (cell ^ (cell >> 5 & _BANKS - 1))
        return real, real + self.capacity

    @func
    def get(self, half: Dynamic, cell: Dynamic) -> Complex:
        real, imag = self.places(half, cell)
        return Complex(self.memory[real], self.memory[imag])

    @func
    def put(self, half: Dynamic, cell: Dynamic, z: Complex) -> None:
        real, imag = self.places(half, cell)
        self.memory[real], self.memory[imag] = z.real, z.imag

    @func
    def share(self, count: Dynamic) -> range:
        """This unit's part of `count` pieces of work on cells."""
        return range(count) if self.in_lanes else range(UNIT_POS, count, CUBE_DIM)

    @func
    def quotient(self, a: Dynamic, b: Dynamic) -> Dynamic:
        """A GPU has no integer division, and floats are exact enough for counts of cells."""
        return int(u32(a) // u32(b) if self.in_lanes else (f32(a) + 0.5) * (1 / f32(b)))


class _Progress(NamedTuple):
    """`half` holds `width * done` interleaved transforms, each of length `left`."""

    half: Dynamic
    width: Dynamic
    done: Dynamic
    left: Dynamic

    @func
    def after(self, radix: Dynamic) -> _Progress:
        sync_cube()
        return _Progress(1 - self.half, self.width, self.done * radix, self.left // radix)


@func
def _stage(cells: Cells, roots: Tensor, now: _Progress, radix: int) -> None:
    stride = now.width * now.done
    count = stride * (now.left // radix)
    for butterfly in cells.share(count):
        j = cells.quotient(butterfly, stride)
        y = dft([cells.get(now.half, butterfly + k * count) for k in range(radix)])
        if now.left > radix:
            y = [y[0], *(y[k] * entry(roots, j * now.done * k) for k in range(1, radix))]
        for k, z in enumerate(y):
            cells.put(1 - now.half, butterfly + (j * (radix - 1) + k) * stride, z)


@func
def _prime_stage(cells: Cells, roots: Tensor, now: _Progress, radix: Dynamic) -> None:
    """The same for a run-time radix, with each result of a butterfly as a sum of its own."""
    stride, length = now.width * now.done, now.done * now.left
    count, step = stride * (now.left // radix), length // radix
    for task in cells.share(count * radix):
        k = cells.quotient(task, count)
        butterfly, phase = task - k * count, index(0)
        j, z = cells.quotient(butterfly, stride), cells.get(now.half, butterfly)
        for i in range(1, radix):
            phase += k * step
            phase -= length if phase >= length else 0
            z += cells.get(now.half, butterfly + i * count) * entry(roots, phase)
        z *= entry(roots, j * now.done * k)
        cells.put(1 - now.half, butterfly + (j * (radix - 1) + k) * stride, z)


@func
def stockham(cells: Cells, roots: Tensor, half: Dynamic, width: Dynamic, odd: bool) -> Dynamic:
    """Transform `width` lines, as long as the table of `roots`. Gives the half with the result.

    Unless the length may have `odd` factors, their stages are not compiled.
    """
    now = _Progress(half, width, index(1), len(roots) // 2)
    for radix in RADICES if odd else EVEN_RADICES:
        while now.left % radix == 0:
            _stage(cells, roots, now, radix)
            now = now.after(radix)
    if odd:
        prime = index(RADICES[-1])
        while now.left > 1:
            while now.left % prime:
                prime += 2
            _prime_stage(cells, roots, now, prime)
            now = now.after(prime)
    return now.half
