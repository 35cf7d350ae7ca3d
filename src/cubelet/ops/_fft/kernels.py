"""A pass: each cube loads some lines into shared memory, transforms them and stores them.

On the CPU a cube is one plane with a line in each lane, so that all its arithmetic is on whole
registers. On a GPU the units share the butterflies of however many lines fit.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import DType, index
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.planes import plane_shuffle_xor, sync_cube
from cubelet.lang.values.positions import CUBE_DIM, CUBE_POS, UNIT_POS, coords
from cubelet.lang.values.storage import shared
from cubelet.ops._axes import unravel
from cubelet.ops._fft.butterflies import Circle, Complex, entry
from cubelet.ops._fft.memory import End, Line, Linear, Tensors
from cubelet.ops._fft.stockham import Cells, stockham
from cubelet.std.division import FastDivmod

_LOADS_IN_FLIGHT = 4


@dataclass(frozen=True)
class Plan:
    """Neighbouring units take neighbouring elements at an end that goes `along`, or else lines."""

    dtype: DType
    capacity: int
    in_lanes: bool
    odd: bool
    reads_along: bool
    writes_along: bool


@dataclass(frozen=True)
class Batch:
    """`sizes` are of the outer axes and then of the inner one, which is counted in cubes."""

    sizes: tuple[FastDivmod | None, ...]
    lines: int
    width: int


@dataclass(frozen=True)
class Twiddles:
    """What joins a pass to those before it: element j of a line is turned by j times its `rate`."""

    rate: Linear
    circle: Circle


@func
def _transposed(rows: list[Dynamic]) -> list[Dynamic]:
    """A square with a row in each value and a column in each lane. Blocks of each size swap."""
    for level in unroll(range(len(rows).bit_length() - 1)):
        bit = 1 << level
        right, swapped = UNIT_POS & bit != 0, [plane_shuffle_xor(row, bit) for row in rows]
        rows = [
            where(right, row, swapped[k ^ bit]) if k & bit else where(right, swapped[k ^ bit], row)
            for k, row in enumerate(rows)
        ]
    return rows


@func
def _in_row(cells: Cells, half: Dynamic, line: Dynamic, j: Dynamic) -> tuple[Dynamic, Dynamic]:
    """The places of an element while a half holds its lines one after the other."""
    real = (half * CUBE_DIM + line) * (2 * cells.capacity) + j
    return real, real + cells.capacity


@func
def _load_lanes(cells: Cells, length: Dynamic, along: bool, read: Callable[..., Complex]) -> None:
    if not along:
        for j in range(length):
            cells.put(0, j, read(UNIT_POS, j))
        return
    memory = cells.memory
    for line in range(CUBE_DIM):
        for first in range(0, length, CUBE_DIM):
            z, (real, imag) = (
                read(line, first + UNIT_POS),
                _in_row(cells, 1, line, first + UNIT_POS),
            )
            memory[real], memory[imag] = z.real, z.imag
    sync_cube()
    for first in range(0, length, CUBE_DIM):
        for part in range(2):
            start = _in_row(cells, 1, 0, first + UNIT_POS)[0] + part * cells.capacity
            rows = [memory[start + line * 2 * cells.capacity] for line in range(CUBE_DIM)]
            for k, column in enumerate(_transposed(rows)):
                memory[cells.places(0, first + k)[0] + part * CUBE_DIM] = column


@func
def _store_lanes(
    cells: Cells, half: Dynamic, length: Dynamic, along: bool, write: Callable[..., None]
) -> None:
    if not along:
        for j in range(length):
            write(UNIT_POS, j, lambda k: cells.get(half, k))
        return
    memory = cells.memory
    for first in range(0, length, CUBE_DIM):
        for part in range(2):
            spots = [cells.places(half, min(first + k, length - 1))[0] for k in range(CUBE_DIM)]
            start = _in_row(cells, 1 - half, 0, first + UNIT_POS)[0] + part * cells.capacity
            for line, row in enumerate(_transposed([memory[k + part * CUBE_DIM] for k in spots])):
                memory[start + line * 2 * cells.capacity] = row
    sync_cube()
    for line in range(CUBE_DIM):

        def fetch(j: Dynamic, line: Dynamic = line) -> Complex:
            real, imag = _in_row(cells, 1 - half, line, j)
            return Complex(memory[real], memory[imag])

        for first in range(0, length, CUBE_DIM):
            write(line, first + UNIT_POS, fetch)


@func
def _element(
    cells: Cells, task: Dynamic, width: Dynamic, length: Dynamic, along: bool
) -> tuple[Dynamic, ...]:
    """Its line, and its position in that."""
    slow = cells.quotient(task, length if along else width)
    return (slow, task - slow * length) if along else (task - slow * width, slow)


@func
def _load_units(
    cells: Cells, width: Dynamic, length: Dynamic, along: bool, read: Callable[..., Complex]
) -> None:
    for first in range(UNIT_POS, width * length, _LOADS_IN_FLIGHT * CUBE_DIM):
        spots = [
            _element(cells, first + k * CUBE_DIM, width, length, along)
            for k in range(_LOADS_IN_FLIGHT)
        ]
        for (line, j), z in zip(spots, [read(*spot) for spot in spots], strict=True):
            if (line < width) & (j < length):
                cells.put(0, j * width + line, z)


def transform(
    ends: tuple[End, End],
    batch: Batch,
    twiddles: Twiddles | None,
    tensors: tuple[Tensors, Tensors],
    roots: Tensor,
    response: Tensor | None,
    plan: Comptime[Plan],
) -> None:
    """With a `response`, transform twice, and in between multiply the conjugates by it."""
    source, target = [replace(ends[k], tensors=tensors[k]) for k in range(2)]
    lanes, length = CUBE_DIM if plan.in_lanes else 1, len(roots) // 2
    cells = Cells(shared(4 * plan.capacity * lanes, plan.dtype), plan.capacity, plan.in_lanes)
    *outer, tile = unravel(CUBE_POS, batch.sizes)
    first = tile * batch.width
    lines = min(batch.width, batch.lines - first)
    width = 1 if plan.in_lanes else lines

    def read(line: Dynamic, j: Dynamic) -> Complex:
        wanted, at = (line < lines) & (j < length), Line(tuple(outer), first + line)
        z = source.read(at, j, wanted)
        if twiddles is not None:
            z *= twiddles.circle.root(twiddles.rate.at(at, 0) * where(wanted, j, 0))
        return z

    def write(line: Dynamic, j: Dynamic, fetch: Callable[[Dynamic], Complex]) -> None:
        if (line < lines) & (j < length):
            target.write(Line(tuple(outer), first + line), j, fetch)

    if plan.in_lanes:
        _load_lanes(cells, length, plan.reads_along, read)
    else:
        _load_units(cells, width, length, plan.reads_along, read)
    half = index(0)
    for second in (False,) if response is None else range(2):
        if second:
            for cell in cells.share(width * length):
                z = cells.get(half, cell).conjugate()
                cells.put(half, cell, z * entry(response, cells.quotient(cell, width)))
        sync_cube()
        half = stockham(cells, roots, half, width, plan.odd)

    def store(line: Dynamic, j: Dynamic) -> None:
        write(line, j, lambda k: cells.get(half, k * width + line))

    if plan.in_lanes:
        _store_lanes(cells, half, length, plan.writes_along, write)
    else:
        for task in cells.share(width * length):
            store(*_element(cells, task, width, length, plan.writes_along))


def untangle(
    end: End, tensors: Tensors, sizes: tuple[FastDivmod | None, ...], along: Comptime[bool]
) -> None:
    """The last step of a long real transform, in place. A unit has terms k and length - k."""
    outer, inner, k = coords() if along else (coords()[0], coords()[2], coords()[1])
    end, line = replace(end, tensors=tensors), Line(unravel(outer, sizes), inner)
    z = end.get(line, k, True)
    if k == 0:
        end.put_ends(line, z)
    else:
        mirror = end.get(line, end.length - k, True)
        end.put_untangled(line, k, z, mirror)
        end.put_untangled(line, end.length - k, mirror, z)
