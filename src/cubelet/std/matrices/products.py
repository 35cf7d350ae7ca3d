"""`cb.mma`: by groups of planes from shared tiles, by single planes, or by plain arithmetic."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from cubelet.errors import CompileError
from cubelet.ir import ops, types
from cubelet.ir.nodes import TRUE, Value, const, const_from_bits
from cubelet.ir.products import (
    DEPTH_BYTES,
    GROUP_PLANES,
    GROUP_PRODUCT,
    MOST_COLUMNS,
    PLANE_PRODUCT,
    STRIP,
    GroupProduct,
    Source,
)
from cubelet.ir.tiles import CHUNK_BYTES
from cubelet.ir.types import Type
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType, lowered
from cubelet.lang.trace import Dynamic, current, emit, intrinsic
from cubelet.lang.values.casts import change_type
from cubelet.lang.values.runtime import describe
from cubelet.std.matrices.groups import barrier, lane, meet
from cubelet.std.matrices.indices import Index, sharing
from cubelet.std.matrices.matrix import Matrix, require_one_scope
from cubelet.std.matrices.spread import Spread
from cubelet.std.matrices.tiles import SharedTile, scratch

Rows = list[list[Value]]

_EIGHT_BIT_FLOATS = (types.E4M3, types.E5M2)
# The most of an operand that is put in shared memory at once, where that is scarce.
_STAGED_BYTES = 8 << 10
_TF32_BITS = 0xFFFFE000


@intrinsic
def mma(a: Dynamic, b: Dynamic, acc: Dynamic) -> Matrix:
    """`a @ b + acc`, summed in f32 or i32 at least, in the type of `acc`.

    f32 operands are never rounded to tf32: cast them to `cb.tf32` to allow that.
    """
    _check(a, b, acc)
    meet(acc._holding.group, "cb.mma")
    wide = dtypes.f32 if acc.dtype is dtypes.flex32 else dtypes.widened(acc.dtype)
    holding, parts = (acc if wide is acc.dtype else acc.cast(wide))._held()
    assert isinstance(holding, Spread)
    with sharing():
        sums = _multiply(a, b, holding, holding.by_rows(parts))
    result = Matrix(holding, holding.scalars([value for row in sums for value in row]))
    return result if wide is acc.dtype else result.cast(acc.dtype)


def _check(a: Dynamic, b: Dynamic, acc: Dynamic) -> None:
    for matrix, role in zip((a, b, acc), ("a", "b", "acc"), strict=True):
        if not isinstance(matrix, Matrix):
            raise CompileError(f"cb.mma takes three matrices, but '{role}' is {describe(matrix)}")
        if matrix.role != role:
            raise CompileError(
                f"cb.mma needs a matrix of role '{role}' here, but this has '{matrix.role}'",
                f"load it with role='{role}', or call .as_role('{role}')",
            )
    if a.shape[1] != b.shape[0] or acc.shape != (a.shape[0], b.shape[1]):
        raise CompileError(f"the shapes of {a.shape} @ {b.shape} + {acc.shape} do not match")
    require_one_scope(a._holding, b._holding, acc._holding)
    wide = dtypes.widened(acc.dtype)
    for operand in a, b:
        if operand.dtype.is_float != wide.is_float or operand.dtype.itemsize > wide.itemsize:
            raise CompileError(
                f"products of {operand.dtype} cannot be summed in {acc.dtype}",
                "cast the operands or the accumulator",
            )


def _native(a: DType, b: DType, sums: DType, offered: frozenset[Type]) -> bool:
    """The hardware mixes only 8-bit types, and reads any f32 as tf32."""
    alike = a is b or a.itemsize == b.itemsize == 1
    exact = all(lowered(each) is not types.F32 or each is dtypes.tf32 for each in (a, b))
    return (
        alike and exact and sums in (dtypes.f32, dtypes.i32) and {lowered(a), lowered(b)} <= offered
    )


def _multiply(a: Matrix, b: Matrix, acc: Spread, sums: Rows) -> Rows:
    hardware, kinds = current().hardware, (a.dtype, b.dtype, acc.dtype)
    if _native(*kinds, hardware.group_products) and _suits_groups(a, b, acc):
        return _by_groups(a, b, acc, sums)
    halves = all(lowered(each.dtype) in _EIGHT_BIT_FLOATS for each in (a, b))
    if _native(*kinds, hardware.plane_products):
        return _by_planes(a, b, acc, sums, None)
    if halves and _native(dtypes.f16, dtypes.f16, acc.dtype, hardware.plane_products):
        return _by_planes(a, b, acc, sums, types.F16)
    for first, depth in _stretches(a, b):
        with _in_tiles([a, b], first, depth) as (left, right):
            sums = _by_units(left, right, acc, sums)
    return sums


def _stretches(a: Matrix, b: Matrix) -> list[tuple[int, int]]:
    """The start and length of each part of the depth that is staged by itself."""
    depth, sizes = a.shape[1], (a.shape[0] * a.dtype.itemsize, b.shape[1] * b.dtype.itemsize)
    staged = sum(size for size, each in zip(sizes, (a, b), strict=True) if each._tile is None)
    staged *= 1 if a._holding.group else current().grid.planes
    fitting = [
        n for n in range(STRIP, depth + 1, STRIP) if not depth % n and n * staged <= _STAGED_BYTES
    ]
    length = depth if current().hardware.simd else max(fitting, default=STRIP)
    return [(first, length) for first in range(0, depth, length)]


@contextlib.contextmanager
def _in_tiles(matrices: Sequence[Matrix], first: int, depth: int) -> Iterator[list[SharedTile]]:
    """Some of the depth of each operand, in shared memory for as long as this lasts."""
    tiles, group = [], matrices[0]._holding.group
    for matrix in matrices:
        left, holding = matrix.role == "a", matrix._holding
        shape = (matrix.shape[0], depth) if left else (depth, matrix.shape[1])
        if matrix._tile is not None:
            tiles.append(
                matrix._tile.part((0, first // depth) if left else (first // depth, 0), shape)
            )
            continue
        assert isinstance(holding, Spread)
        tiles.append(scratch(matrix.role, group, shape, matrix.dtype, holding.turned))
        part, parts = Spread(shape, matrix.dtype, matrix.role, group), matrix._parts
        if shape != matrix.shape:
            start, rows = first // depth * part.per_row, holding.by_rows(parts)
            parts = part.scalars([v for row in rows for v in row[start : start + part.per_row]])
        part.write(parts, tiles[-1])
    staged = any(matrix._tile is None for matrix in matrices)
    if staged:
        barrier(group)
    yield tiles
    if staged:
        barrier(group)


def _by_units(a: SharedTile, b: SharedTile, acc: Spread, sums: Rows) -> Rows:
    """Each block of a unit's sums stays in registers for a loop over the depth."""
    hardware, type, depth = current().hardware, lowered(acc.dtype), a.shape[1]
    rows, columns, sums = acc.rows(), acc.columns(), [list(row) for row in sums]
    wide = min(len(columns), 4 if hardware.simd else hardware.accumulators // 2)
    tall = math.ceil(len(rows) / math.ceil(len(rows) / (hardware.accumulators // wide)))
    # On a GPU a unit reads a chunk of a line at once.
    steps = 1 if hardware.simd or current().diagnosing else min(CHUNK_BYTES // a.dtype.itemsize, 4)

    def read(tile: SharedTile, row: Index, column: Index) -> Value:
        value = tile._read(row, column)
        if tile.dtype is dtypes.tf32:
            bits = emit(
                ops.AND, emit(ops.BITCAST, value, type=types.U32), const(types.U32, _TF32_BITS)
            )
            value = emit(ops.BITCAST, bits, type=types.F32)
        return change_type(value, type)

    def block(down: range, along: range) -> None:
        def step(start: Value, *values: Value) -> list[Value]:
            for k in (Index(turn, start, steps) for turn in range(steps)):
                right = [read(b, k, columns[j]) for j in along]
                products = (
                    emit(ops.MUL, x, y) for i in down for x in [read(a, rows[i], k)] for y in right
                )
                values = tuple(emit(ops.ADD, *pair) for pair in zip(products, values, strict=True))
            return [TRUE, *values]

        spots = [(i, j) for i in down for j in along]
        bounds = [Index(number).value for number in (0, depth, steps)]
        results = current().builder.count(bounds, [sums[i][j] for i, j in spots], step)
        for (i, j), value in zip(spots, results, strict=True):
            sums[i][j] = value

    for left in range(0, len(columns), wide):
        for top in range(0, len(rows), tall):
            block(range(len(rows))[top : top + tall], range(len(columns))[left : left + wide])
    return sums


def _by_planes(a: Matrix, b: Matrix, acc: Spread, sums: Rows, through: Type | None) -> Rows:
    """Any order of the depth will do if both operands have it, so all types share one pattern."""
    left, depth = a._holding, a.shape[1]
    assert isinstance(left, Spread) and isinstance(b._holding, Spread)
    rows = left.by_rows(a._held()[1])
    if acc.group is None and b._tile is None:
        return _plane_products(rows, b._holding.by_rows(b._parts), sums, through)
    with _in_tiles([b], 0, depth) as (tile,):
        outer = [lane() // 4 + start for start in range(0, acc.width, 8)]
        columns = [[tile._read(k, column) for k in left.columns()] for column in outer]
        return _plane_products(rows, columns, sums, through)


def _plane_products(rows: Rows, columns: Rows, sums: Rows, through: Type | None) -> Rows:
    if through is not None:
        rows, columns = (
            [[change_type(v, through) for v in line] for line in x] for x in (rows, columns)
        )
    each, sums = DEPTH_BYTES // 4 // rows[0][0].type.size, [list(row) for row in sums]

    def piece(line: list[Value], start: int) -> list[Value]:
        return [*line[start : start + each], *[const_from_bits(line[0].type, 0)] * each][:each]

    for k in range(0, len(rows[0]), each):
        for j, column in enumerate(columns):
            for i in range(0, len(rows), 2):
                at = slice(2 * j, 2 * j + 2)
                given = [*sums[i][at], *sums[i + 1][at]]
                operands = [*piece(rows[i], k), *piece(rows[i + 1], k), *piece(column, k), *given]
                made = current().builder.emit(PLANE_PRODUCT, operands, [v.type for v in given])
                sums[i][at], sums[i + 1][at] = made[:2], made[2:]
    return sums


def _source(tile: SharedTile, left: bool) -> Source:
    return Source(tile._form.arrangement, tile._form.by_columns != left)


def _suits_groups(a: Matrix, b: Matrix, acc: Spread) -> bool:
    group, size = acc.group, a.dtype.itemsize
    if group is None or group.first % GROUP_PLANES or group.planes % GROUP_PLANES:
        return False
    if acc.planes % GROUP_PLANES or a.shape[1] * size % DEPTH_BYTES:
        return False
    for tile, left in (a._tile, True), (b._tile, False):
        if tile is not None:
            source, length = _source(tile, left), tile.shape[not tile._form.by_columns]
            whole = source.arrangement.swizzled and length % source.arrangement.panel == 0
            # Only 16-bit operands can be read across their lines.
            if not whole or not (source.deep_lines or size == 2):
                return False
    return True


def _by_groups(a: Matrix, b: Matrix, acc: Spread, sums: Rows) -> Rows:
    trace, depth, sums = current(), a.shape[1], [list(row) for row in sums]
    # The units can hand over their own elements only if those have 16 bits.
    own = a._tile is None and a.dtype.itemsize == 2
    # The hardware sums 8-bit floats with few bits, so each product is added afresh.
    apart = lowered(a.dtype) in _EIGHT_BIT_FLOATS and not trace.fast_math
    most = MOST_COLUMNS // (1 + apart)
    with _in_tiles([b] if own else [b, a], 0, depth) as (right, *rest):
        for i in range(0, len(sums), 2):
            if own:
                assert isinstance(a._holding, Spread)
                operand = [
                    value for row in a._holding.by_rows(a._parts)[i : i + 2] for value in row
                ]
            else:
                top = (acc.plane() // GROUP_PLANES * GROUP_PLANES + i // 2 * acc.planes) * STRIP
                operand = [rest[0]._memory.storage, rest[0]._offset(top, Index()).value]
            for left in range(0, acc.width, most):
                columns = min(most, acc.width - left)
                at = slice(left // 4, (left + columns) // 4)
                given = [*sums[i][at], *sums[i + 1][at]]
                start = [const(value.type, 0) if apart else value for value in given]
                how = GroupProduct(
                    columns, depth, None if own else _source(rest[0], True), _source(right, False)
                )
                place = [right._memory.storage, right._offset(Index(), Index(left)).value]
                made = trace.builder.emit(
                    GROUP_PRODUCT, [*place, *operand, *start], [v.type for v in given], how
                )
                if apart:
                    made = [emit(ops.ADD, *pair) for pair in zip(made, given, strict=True)]
                sums[i][at], sums[i + 1][at] = made[: len(made) // 2], made[len(made) // 2 :]
    return sums
