"""Matrix hardware as data, and the products of matrices whose elements are scalars in units.

In a plane of 32, lane l has rows l // 4 and l // 4 + 8 of a strip of 16 rows. Of every 8 columns it
has 2 * (l % 4) and the next. Operands list a lane's elements row by row. A right-hand matrix is
held as its transpose, with one row for each lane.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cubelet.ir.nodes import Effect, Evaluation, Lanes, Op, Operation
from cubelet.ir.tiles import Arrangement
from cubelet.ir.types import F32, I32, Space, Type

STRIP = 16
# The planes that make a group product together, from a multiple of this.
GROUP_PLANES = 4
# The depth of one instruction, whatever the type.
DEPTH_BYTES = 32
MOST_COLUMNS = 256


@dataclass(frozen=True)
class Fragments:
    """A product that a driver does on fragments, of `shape` (m, n, k).

    `units` is the size of the cube that holds them, or 0 if a plane does.
    """

    operands: Type
    sums: Type
    shape: tuple[int, int, int]
    units: int = 0


@dataclass(frozen=True)
class MatrixHardware:
    """What a target has for matrices and tiles. With these defaults everything is emulated."""

    # Whether a plane is a SIMD register, and so best holds one row at a time.
    simd: bool = False
    # How many sums a unit should keep going in a product's innermost loop.
    accumulators: int = 128
    # The operand types of plane products, and of group products. An f32 operand is read as tf32.
    plane_products: frozenset[Type] = frozenset()
    group_products: frozenset[Type] = frozenset()
    swizzles: bool = False
    tile_copies: bool = False
    # Whether it has signals and roles.
    signals: bool = False
    # Whether a wait for a signal can tell that it is endless.
    sees_deadlocks: bool = False
    # Products of fragments of one size, and those of any multiple of a size, which also have
    # conversions, reductions, functions of elements, and tensor addressing.
    fixed: tuple[Fragments, ...] = ()
    flexible: tuple[Fragments, ...] = ()
    # The longest side of a flexible fragment, and the shared memory that a cube's fragments cost.
    longest_side: int = 0
    reserved_bytes: int = 0


@dataclass(frozen=True)
class Source:
    """An operand in a tile. With `deep_lines` the tile's lines run along the product's depth."""

    arrangement: Arrangement
    deep_lines: bool

    def offset(self, outer: Lanes, deep: Lanes) -> Lanes:
        return self.arrangement.offset(*((outer, deep) if self.deep_lines else (deep, outer)))


@dataclass(frozen=True)
class GroupProduct:
    """`a` is None where the units hold that operand."""

    columns: int
    depth: int
    a: Source | None
    b: Source


def numbers(x: Lanes) -> Lanes:
    """Operands in a type that holds their products' sums."""
    if x.dtype == np.float32:
        x = (x.view(np.uint32) & 0xFFFFE000).view(np.float32)
    return x.astype(np.int64 if x.dtype.kind in "iu" else np.float64)


def assemble(shape: tuple[int, ...], items: list[Lanes], rows: int = 2) -> Lanes:
    """Each plane's matrix, from every lane's `items`, which are of `rows` rows."""
    lanes = np.stack([np.broadcast_to(item, shape) for item in items], -1)
    parts = lanes.reshape(*shape[:-1], 8, 4, rows, -1, 2)
    return np.asarray(np.einsum("...gtrck->...rgctk", parts)).reshape(*shape[:-1], 8 * rows, -1)


def accumulate(at: Evaluation, a: Lanes, b: Lanes, sums: list[Lanes]) -> list[Lanes]:
    """Every lane's part of a @ b.T + sums, for each plane."""
    shape = at.active.shape
    start = assemble(shape, sums)
    total = (numbers(a) @ numbers(b).swapaxes(-1, -2) + start).astype(start.dtype)
    parts = total.reshape(*shape[:-1], 2, 8, -1, 4, 2)
    return list(np.einsum("...rgctk->rck...gt", parts).reshape(-1, *shape))


def _plane_product(at: Evaluation, /, *operands: Lanes) -> list[Lanes]:
    shape, third = at.active.shape, (len(operands) - 4) // 3
    a, b = list(operands[: 2 * third]), list(operands[2 * third : -4])
    return accumulate(at, assemble(shape, a), assemble(shape, b, 1), list(operands[-4:]))


def _sums(op: Op) -> bool:
    given = op.operands[-len(op.results) :]
    return {value.type for value in (*given, *op.results)} in ({F32}, {I32})


def _plane_fits(op: Op) -> bool:
    held = 3 * DEPTH_BYTES // 4 // op.operands[0].type.size
    return _sums(op) and (len(op.operands), len(op.results)) == (held + 4, 4)


def _group_fits(op: Op) -> bool:
    product = op.detail(GroupProduct)
    a = product.depth // 2 if product.a is None else 2
    counts = 2 + a + product.columns // 2, product.columns // 2
    shared = op.operands[0].memory.space is Space.SHARED
    return shared and _sums(op) and (len(op.operands), len(op.results)) == counts


# (a..., b..., sums...), for 16 rows and 8 columns, by a whole plane.
PLANE_PRODUCT = Operation("plane_product", _plane_fits, _plane_product, Effect.CONVERGENT)
# (b's tiles, offset, a's tiles and offset or else a..., sums...), by `GROUP_PLANES` whole planes,
# each for its own strip. The offsets are those of the operands' first elements.
GROUP_PRODUCT = Operation("group_product", _group_fits, None, Effect.READ | Effect.CONVERGENT)
