"""Brings a block of a view's elements into the cache, in a cube of one SIMD plane."""

from __future__ import annotations

from cubelet import tile
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.hints import prefetch
from cubelet.lang.values.planes import plane_all, plane_broadcast
from cubelet.lang.values.positions import PLANE_DIM, UNIT_POS_PLANE
from cubelet.ops._convolution.implicit import Task
from cubelet.ops._convolution.views import Place, View, places
from cubelet.ops._transposing import turned


@func
def own_columns(columns: int) -> list[Dynamic]:
    """A lane's columns in a tile."""
    return [first + UNIT_POS_PLANE for first in range(0, columns, PLANE_DIM)]


@func
def in_line(place: Place) -> tuple[Dynamic, Dynamic]:
    """Whether the lanes' offsets are consecutive, and those in the form of a vector access."""
    offsets = plane_broadcast(place.offset, 0) + UNIT_POS_PLANE
    return plane_all((offsets == place.offset) | ~place.exists), offsets


@func
def gather(b: View, task: Task, start: Dynamic, depth: Dynamic, block: tile.Shared) -> None:
    """The block has a line for each of `b`'s columns from `start`."""
    deeps = places(block.shape[0], depth, lambda k: b.columns.place(start + k))
    columns = own_columns(block.shape[1])
    rows = [b.row(task.group, task.left + column) for column in columns]
    lines = [in_line(row) for row in rows]
    for k in range(depth):
        deep = deeps.at(k)
        for column, row, (consecutive, offsets) in zip(columns, rows, lines, strict=True):
            value = b.memory.dtype(0)
            if consecutive:
                # For the next cube. There are more streams than a processor follows by itself.
                prefetch(b.memory, offsets + deep.offset + block.shape[1])
                if b.has(row, deep):
                    value = b.memory[offsets + deep.offset]
            elif b.has(row, deep):
                value = b.memory[row.offset + deep.offset]
            block[k, column] = value


@func
def turn(b: View, task: Task, start: Dynamic, depth: Dynamic, block: tile.Shared) -> None:
    """As `gather`, where `b` has no padding and its columns follow one another in memory."""
    last = b.rows.length - 1
    rows = places(
        block.shape[1], block.shape[1], lambda k: b.row(task.group, min(task.left + k, last))
    )
    for left in range(0, block.shape[1], PLANE_DIM):
        for top in range(0, depth, PLANE_DIM):
            k, zero = top + UNIT_POS_PLANE, b.memory.dtype(0)
            lines = [
                block.dtype(b.memory[rows.at(left + j).offset + start + k] if k < depth else zero)
                for j in range(PLANE_DIM)
            ]
            for i, line in unroll(enumerate(turned(lines))):
                block[top + i, left + UNIT_POS_PLANE] = line
