"""Stores a matrix by way of the copy engine, so that its planes need not wait for memory.

Each plane passes its strips, a panel at a time, through a ring of small tiles of its own.
"""

from __future__ import annotations

import dataclasses
import math

from cubelet.ir.nodes import Value
from cubelet.ir.products import STRIP
from cubelet.ir.tiles import DRAIN, STORE_TILE, SWIZZLE_BYTES
from cubelet.lang.trace import current
from cubelet.lang.values.arithmetic import both
from cubelet.lang.values.tensors import require_writable
from cubelet.std.matrices import copies
from cubelet.std.matrices.groups import barrier, own_group, plane_in
from cubelet.std.matrices.holding import Holding, Parts
from cubelet.std.matrices.indices import Index, sharing
from cubelet.std.matrices.spread import Spread
from cubelet.std.matrices.tiles import allocate
from cubelet.std.matrices.windows import Placing, Window

RING_BYTES = 4 << 10


def store_async(holding: Holding, parts: Parts, window: Window, place: Placing) -> None:
    axes, size = copies.wide_axes(window, holding.shape), holding.dtype.itemsize
    in_order = list(place.order) == sorted(place.order)
    if not (current().hardware.tile_copies and isinstance(holding, Spread) and axes and in_order):
        return holding.store(parts, window, place)
    panel, planes = math.gcd(holding.width, SWIZZLE_BYTES // size), own_group()
    pieces = [
        (top, left)
        for top in range(0, holding.height, holding.planes * STRIP)
        for left in range(0, holding.width, panel)
    ]
    # The ring goes round whole times, so that the next store starts with its oldest tile.
    slots = math.gcd(len(pieces), RING_BYTES // (STRIP * panel * size))
    tiles = allocate((STRIP, panel), holding.dtype, False, slots * planes.planes)
    piece, rows = Spread((STRIP, panel), holding.dtype, "acc", None), holding.by_rows(parts)

    def part_of_window(top: Index, left: int) -> Window:
        offsets, sizes = list(window.offsets), list(window.sizes)
        for axis, start, length in zip(axes, (top, Index(left)), piece.shape, strict=True):
            offsets[axis], sizes[axis] = offsets[axis] + start, Index(length)
        return dataclasses.replace(window, offsets=tuple(offsets), sizes=tuple(sizes), boundary=0)

    def send() -> None:
        assert order is not None
        for k, (top, left) in enumerate(pieces):
            tile = tiles._at(plane_in(planes) * slots + k % slots)
            own = rows[top // holding.planes // holding.down :][: STRIP // holding.down]
            values = [v for row in own for v in row[left // holding.across :][: piece.per_row]]
            current().builder.emit(DRAIN, [], (), slots - 1)
            barrier(None)
            piece.write(piece.pack(values), tile)
            barrier(None)
            target = part_of_window(holding.plane() * STRIP + top, left)
            operands, how = copies.engine_operands(target, tile, order)
            current().builder.emit(STORE_TILE, operands, (), how)

    def by_engine() -> list[Value]:
        holding.once(send)
        return []

    def by_units() -> list[Value]:
        holding.store(parts, window, place)
        return []

    with sharing():
        order = copies.engine_axes(part_of_window(Index(), 0), tiles._first)
        if order is None or holding.turned:
            by_units()
        else:
            require_writable(window.view)
            usable = both(window.fits(), copies.starts_on_a_chunk(window, order[0]))
            current().builder.branch(usable, by_engine, by_units)
