"""`cb.mma`: by a driver's fragments, by groups of planes, by single planes, or by arithmetic."""

from __future__ import annotations

import functools
import math

from cubelet.errors import CompileError
from cubelet.ir import ops, types
from cubelet.ir.fragments import MULTIPLY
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
from cubelet.std.matrices.fixed import Bouncing, read_fragment
from cubelet.std.matrices.flexible import Flexible
from cubelet.std.matrices.groups import lane, meet
from cubelet.std.matrices.holding import Holding, Parts
from cubelet.std.matrices.indices import Index, sharing
from cubelet.std.matrices.matrix import Matrix, require_one_scope
from cubelet.std.matrices.spread import Spread
from cubelet.std.matrices.staging import in_tiles, stretches
from cubelet.std.matrices.tiles import SharedTile

Rows = list[list[Value]]

_EIGHT_BIT_FLOATS = (types.E4M3, types.E5M2)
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
    with sharing():
        result = Matrix(holding, _multiply(a, b, holding, parts))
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
        matrix._require_one_choice()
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


def _multiply(a: Matrix, b: Matrix, acc: Holding, sums: Parts) -> Parts:
    if isinstance(acc, Flexible):
        return acc.parts(_by_flexible_fragments(a, b, acc, sums[0]._value))
    assert isinstance(acc, Spread)
    if isinstance(acc, Bouncing) and (how := acc.product(a.dtype, b.dtype, a.shape[1])):
        for first, depth in stretches(a, b, how.shape[2]):
            with in_tiles([a, b], first, depth) as (left, right):
                sums = acc.multiply(left, right, sums, how)
        return sums
    return acc.pack([value for row in _in_scalars(a, b, acc, acc.by_rows(sums)) for value in row])


def _by_flexible_fragments(a: Matrix, b: Matrix, acc: Flexible, sums: Value) -> Value:
    """Failing the hardware, each element is a loop over the depth."""

    def operand(matrix: Matrix, element: Type) -> Value:
        holding, tile = matrix._holding, matrix._tile
        assert isinstance(holding, Flexible)
        type = holding.typed(element, matrix.role)
        if tile is not None and lowered(tile.dtype) is element and type.shape == tile.shape:
            return read_fragment(tile, Index(), Index(), type)
        return holding.recast(matrix._held()[1][0]._value, type)

    def dot(left: SharedTile, right: SharedTile, row: Index, column: Index, total: Value) -> Value:
        def step(k: Value, total: Value) -> list[Value]:
            x = _factor(left, row, Index.of(k), total.type)
            y = _factor(right, Index.of(k), column, total.type)
            return [TRUE, emit(ops.ADD, emit(ops.MUL, x, y), total)]

        bounds = [Index(number).value for number in (0, left.shape[1], 1)]
        return current().builder.count(bounds, [total], step)[0]

    assert isinstance(a._holding, Flexible)
    for each in acc.products:
        operands = dtypes.lifted(each.operands)
        holds = all(dtypes.holds_type(operands, matrix.dtype) for matrix in (a, b))
        if holds and each.sums is acc.wide and a._holding.padded[1] % each.shape[2] == 0:
            return emit(MULTIPLY, operand(a, each.operands), operand(b, each.operands), sums)
    for first, depth in stretches(a, b):
        with in_tiles([a, b], first, depth) as (left, right):
            sums = acc.apply(functools.partial(dot, left, right), [sums])
    return sums


def _factor(tile: SharedTile, row: Index, column: Index, type: Type) -> Value:
    value = tile._read(row, column)
    if tile.dtype is dtypes.tf32:
        bits = emit(ops.BITCAST, value, type=types.U32)
        value = emit(ops.BITCAST, emit(ops.AND, bits, const(types.U32, _TF32_BITS)), type=types.F32)
    return change_type(value, type)


def _in_scalars(a: Matrix, b: Matrix, acc: Spread, sums: Rows) -> Rows:
    hardware, kinds = current().hardware, (a.dtype, b.dtype, acc.dtype)
    if _native(*kinds, hardware.group_products) and _suits_groups(a, b, acc):
        return _by_groups(a, b, acc, sums)
    halves = all(lowered(each.dtype) in _EIGHT_BIT_FLOATS for each in (a, b))
    if _native(*kinds, hardware.plane_products):
        return _by_planes(a, b, acc, sums, None)
    if halves and _native(dtypes.f16, dtypes.f16, acc.dtype, hardware.plane_products):
        return _by_planes(a, b, acc, sums, types.F16)
    for first, depth in stretches(a, b):
        with in_tiles([a, b], first, depth) as (left, right):
            sums = _by_units(left, right, acc, sums)
    return sums


def _by_units(a: SharedTile, b: SharedTile, acc: Spread, sums: Rows) -> Rows:
    """Each block of a unit's sums stays in registers for a loop over the depth."""
    hardware, type, depth = current().hardware, lowered(acc.dtype), a.shape[1]
    rows, columns, sums = acc.rows(), acc.columns(), [list(row) for row in sums]
    wide = min(len(columns), 4 if hardware.simd else hardware.accumulators // 2)
    tall = math.ceil(len(rows) / math.ceil(len(rows) / (hardware.accumulators // wide)))
    # On a GPU a unit reads a chunk of a line at once.
    steps = 1 if hardware.simd or current().diagnosing else min(CHUNK_BYTES // a.dtype.itemsize, 4)

    read = functools.partial(_factor, type=type)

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
    with in_tiles([b], 0, depth) as (tile,):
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
    with in_tiles([b] if own else [b, a], 0, depth) as (right, *rest):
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
