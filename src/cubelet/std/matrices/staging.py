"""Puts a product's operands in shared memory, for the ways of multiplying that read them there."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from cubelet.ir.products import STRIP
from cubelet.lang.trace import current
from cubelet.std.matrices.groups import barrier
from cubelet.std.matrices.matrix import Matrix
from cubelet.std.matrices.tiles import SharedTile, scratch

# The most that is put there at once, where it is scarce.
_STAGED_BYTES = 8 << 10


def stretches(a: Matrix, b: Matrix, multiple: int = 1) -> list[tuple[int, int]]:
    """The start and length of each part of the depth that is staged by itself."""
    depth, sizes = a.shape[1], (a.shape[0] * a.dtype.itemsize, b.shape[1] * b.dtype.itemsize)
    staged = sum(size for size, each in zip(sizes, (a, b), strict=True) if each._tile is None)
    staged *= 1 if a._holding.group else current().grid.planes
    least = math.lcm(STRIP, multiple)
    lengths = (n for n in range(least, depth + 1, least) if not depth % n)
    fitting = [n for n in lengths if current().hardware.simd or n * staged <= _STAGED_BYTES]
    length = max(fitting, default=least)
    return [(first, length) for first in range(0, depth, length)]


@contextlib.contextmanager
def in_tiles(matrices: Sequence[Matrix], first: int, depth: int) -> Iterator[list[SharedTile]]:
    """Some of the depth of each operand, in shared memory for as long as this lasts."""
    tiles, group = [], matrices[0]._holding.group
    for matrix in matrices:
        left = matrix.role == "a"
        shape = (matrix.shape[0], depth) if left else (depth, matrix.shape[1])
        if matrix._tile is not None:
            index = (0, first // depth) if left else (first // depth, 0)
            tiles.append(matrix._tile.part(index, shape))
        else:
            by_columns = not left and not current().hardware.simd
            tiles.append(scratch(matrix.role, group, shape, matrix.dtype, by_columns))
            matrix._holding.write(matrix._parts, tiles[-1], first)
    staged = any(matrix._tile is None for matrix in matrices)
    if staged:
        barrier(group)
    yield tiles
    if staged:
        barrier(group)
