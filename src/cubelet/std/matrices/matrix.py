"""`cb.Matrix`: a value that a plane, or several, hold and work on together."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from cubelet.errors import CompileError
from cubelet.ir.attributes import Reduction
from cubelet.ir.products import STRIP
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic, current, intrinsic
from cubelet.lang.values.casts import cast, stored
from cubelet.lang.values.runtime import Collective, Scalar, describe, is_number, resolved
from cubelet.lang.values.tensors import TensorValue
from cubelet.std.matrices.groups import holders, meet
from cubelet.std.matrices.holding import Held, Holding, Parts
from cubelet.std.matrices.indices import Index, sharing
from cubelet.std.matrices.layouts import matrix_shape, window_on
from cubelet.std.matrices.moving import combined, holding_of, moved
from cubelet.std.matrices.spread import Spread
from cubelet.std.matrices.stores import store_async
from cubelet.std.matrices.tiles import SharedTile, pair_of_sizes
from cubelet.std.matrices.windows import Placing, Window

_ROLES = ("a", "b", "acc")
_MOST_PER_UNIT = 1 << 12


def _new(shape: Dynamic, dtype: DType, role: Dynamic, scope: Dynamic) -> Holding:
    group, (rows, columns) = holders(scope, "a matrix"), pair_of_sizes(shape, "a matrix")
    _require_role(role)
    if rows % STRIP or (columns % STRIP and (columns, role) != (1, "acc")):
        raise CompileError(
            f"a matrix's sizes are multiples of {STRIP}, not {rows, columns}",
            "round them up; a window's boundary fills in what lies outside the tensor",
        )
    if dtype is dtypes.bool_ or dtype is dtypes.index:
        raise CompileError(f"a matrix cannot hold {dtype}", "use a type such as cb.i32")
    dtypes.promote([dtype], arithmetic=True)
    units = current().grid.plane_dim * (group.planes if group else 1)
    if rows * columns > _MOST_PER_UNIT * units:
        raise CompileError(
            f"a matrix of shape {rows, columns} gives each unit over {_MOST_PER_UNIT} elements",
            "use a smaller one, or share it among more planes with scope='cube'",
        )
    return holding_of((rows, columns), dtype, role, group)


def _require_role(role: Dynamic) -> None:
    if not isinstance(role, str) or role not in _ROLES:
        raise CompileError(f"a matrix's role is one of {_ROLES}, not {describe(role)}")


def _new_mark() -> Scalar:
    return Index(next(current().scratch.setdefault(_new_mark, itertools.count()))).scalar


def _operator(function: Callable[..., Dynamic], reflected: bool = False) -> Callable[..., Matrix]:
    @intrinsic
    def method(self: Matrix, *other: Dynamic) -> Matrix:
        return self._apply(function, (*other, self) if reflected else (self, *other))

    return method


@dataclass(frozen=True, eq=False)
class Matrix(Collective):
    """Its sizes are multiples of 16. Every unit of its scope must take part in each operation.

    Arithmetic and maths functions apply to each element. A number stands for any matrix, and a
    matrix of one column, as a row reduction gives, for any with as many rows.
    """

    __module__ = "cubelet"

    _holding: Holding
    _parts: Parts
    # Where the elements are instead, if the matrix is borrowed.
    _tile: SharedTile | None = None
    # Each matrix has its own number, so a choice between two shows in the uniformity of this.
    _mark: Scalar = dataclasses.field(default_factory=_new_mark)

    @property
    @intrinsic
    def shape(self) -> tuple[int, int]:
        return self._holding.shape

    @property
    @intrinsic
    def dtype(self) -> DType:
        return self._holding.dtype

    @property
    @intrinsic
    def role(self) -> str:
        return self._holding.role

    @property
    @intrinsic
    def scope(self) -> str:
        return "plane" if self._holding.group is None else "group" if current().role else "cube"

    @property
    @intrinsic
    def kind(self) -> str:
        """How this device holds it.

        The lanes' layout is known in "mma", which matrix hardware takes, and "whitebox". It is the
        driver's secret in "cooperative", and in "bounce", which goes through shared memory for all
        but products.
        """
        return self._holding.kind

    @staticmethod
    @intrinsic
    def full(
        shape: Dynamic, value: Dynamic, dtype: Dynamic, role: str = "acc", scope: str = "plane"
    ) -> Matrix:
        """A matrix with `value` everywhere."""
        holding = _new(shape, dtypes.as_dtype(dtype), role, scope)
        element = _as_stored(value, holding.dtype)
        meet(holding.group, "making a matrix", [Index(0, element._value)])
        return Matrix(holding, holding.full(element))

    @staticmethod
    @intrinsic
    def load(
        x: Dynamic,
        window: Dynamic = None,
        shape: Dynamic = None,
        role: str = "acc",
        permute: Dynamic = None,
        scope: str = "plane",
    ) -> Matrix:
        """A window on a tensor, with its axes in the order `permute`, reshaped to `shape`.

        Without a window it is the first rows and columns of `x`, which may be a shared tile.
        """
        if isinstance(x, SharedTile):
            tile = _whole_tile(x, window, shape, permute)
            return Matrix.borrow(tile, role, scope)._own("loading a matrix")
        source, order, layout = _source(x, window, shape, permute)
        sizes = matrix_shape(layout, order) if shape is None else shape
        holding = _new(sizes, source.view.dtype, role, scope)
        return Matrix(holding, holding.load(source, _placing(holding, source, order, "loading")))

    @staticmethod
    @intrinsic
    def borrow(tile: Dynamic, role: str, scope: str = "plane") -> Matrix:
        """A shared tile as a matrix that is read only when used. It must not change till then.

        Unlike a load it takes no registers, and tensor cores read it where it is.
        """
        if not isinstance(tile, SharedTile):
            raise CompileError(f"only a shared tile can be borrowed, not {describe(tile)}")
        holding = _new(tile.shape, tile.dtype, role, scope)
        _meet_at(holding, tile, "borrowing a tile")
        return Matrix(holding, (), tile)

    @intrinsic
    def store(self, out: Dynamic, window: Dynamic = None, permute: Dynamic = None) -> None:
        """Write it to a window on a tensor, or to a shared tile, as `load` would read it."""
        if isinstance(out, SharedTile):
            (holding, parts), tile = self._as(out), _whole_tile(out, window, self.shape, permute)
            _meet_at(holding, tile, "storing a matrix")
            return holding.write(parts, tile)
        holding, parts, target, place = self._towards(out, window, permute)
        holding.store(parts, target, place)

    @intrinsic
    def store_async(self, out: Dynamic, window: Dynamic = None, permute: Dynamic = None) -> None:
        """A `store` to a tensor that ends only with the launch, which must not touch it again.

        Where there is a copy engine it is quicker, and takes up to 4 KiB of shared memory a plane.
        """
        store_async(*self._towards(out, window, permute))

    def _as(self, out: SharedTile | TensorValue) -> Held:
        dtype = out.dtype
        return self._converted(lambda value: _as_stored(value, dtype), dtype)._held()

    def _towards(
        self, out: Dynamic, window: Dynamic, permute: Dynamic
    ) -> tuple[Holding, Parts, Window, Placing]:
        if not isinstance(out, TensorValue):
            raise CompileError(f"a matrix cannot be stored in {describe(out)}")
        (holding, parts), (target, order, _) = (
            self._as(out),
            _source(out, window, self.shape, permute),
        )
        return holding, parts, target, _placing(holding, target, order, "storing")

    @intrinsic
    def cast(self, dtype: Dynamic, saturate: bool = False) -> Matrix:
        """Each element converted, as by `cb.cast`."""
        return self._apply(lambda value: cast(value, dtype, saturate), [self])

    @intrinsic
    def as_role(self, role: str) -> Matrix:
        """The same elements, for another part in a product."""
        _require_role(role)
        old = self._holding
        if old.shape[1] == 1 and role != old.role:
            raise CompileError("a matrix of one column cannot be multiplied")
        new = holding_of(old.shape, old.dtype, role, old.group)
        return (
            dataclasses.replace(self, _holding=new)
            if self._tile
            else Matrix(new, moved(self._held(), new))
        )

    @intrinsic
    def map(self, function: Dynamic, *others: Matrix, dtype: Dynamic = None) -> Matrix:
        """The matrix of `function(row, column, element, *others' elements)`, as `dtype`.

        The function must have no effects: it may run more than once for an element.
        """
        trace, old = current(), self._holding
        holding = old if dtype is None else _of_type(old, dtypes.as_dtype(dtype))

        def element(*arguments: Scalar) -> Scalar:
            outer, trace.mapping = trace.mapping, True
            try:
                return _as_stored(trace.inline(function, *arguments), holding.dtype)
            finally:
                trace.mapping = outer

        operands = _operands(holding, [self, *others], "mapping a matrix")
        return Matrix(holding, combined(holding, element, operands, placed=True))

    @intrinsic
    def elements(self) -> tuple[tuple[Scalar, Scalar, Scalar], ...]:
        """The (row, column, value) of each element that this unit holds, in a known layout."""
        meet(self._holding.group, "taking a matrix apart")
        known = _known(self._holding)
        values = moved(self._held(), known)
        with sharing():
            spots = zip(known.spots(), values, strict=True)
            return tuple((row.scalar, column.scalar, value) for (row, column), value in spots)

    @intrinsic
    def with_elements(self, values: Dynamic) -> Matrix:
        """A matrix like this one, in which the unit has these values in place of its `elements`."""
        meet(self._holding.group, "putting a matrix together")
        known = _known(self._holding)
        count = len(known.full(cast(0, self.dtype)))
        if not isinstance(values, tuple | list) or len(values) != count:
            raise CompileError(f"each unit has {count} elements, but this is {describe(values)}")
        parts = tuple(_as_stored(value, self.dtype) for value in values)
        return Matrix(self._holding, moved((known, parts), self._holding))

    @intrinsic
    def row_sum(self) -> Matrix:
        """A matrix of one column, with the sum of each row."""
        return self._reduce(Reduction.SUM)

    @intrinsic
    def row_max(self) -> Matrix:
        """A matrix of one column, with the maximum of each row, or NaN if the row has one."""
        return self._reduce(Reduction.MAX)

    @intrinsic
    def row_min(self) -> Matrix:
        """A matrix of one column, with the minimum of each row, or NaN if the row has one."""
        return self._reduce(Reduction.MIN)

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __pow__ = _operator(operator.pow)
    __neg__, __abs__ = _operator(operator.neg), _operator(operator.abs)

    @intrinsic
    def __bool__(self, *_: object) -> NoReturn:
        raise CompileError("a matrix cannot be compared or tested", "use a function given to map")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__
    __hash__ = object.__hash__

    def _own(self, what: str) -> Matrix:
        meet(self._holding.group, what)
        return Matrix(*self._held())

    def _require_one_choice(self) -> None:
        if (mark := Index.of(self._mark)).varying is not None:
            meet(self._holding.group, "a choice between matrices", [mark])

    def _held(self) -> Held:
        self._require_one_choice()
        return self._holding, self._parts if self._tile is None else self._holding.read(self._tile)

    def _converted(self, convert: Callable[[Scalar], Scalar], dtype: DType) -> Matrix:
        return self if dtype is self.dtype else self._apply(convert, [self])

    def _reduce(self, how: Reduction) -> Matrix:
        wide = dtypes.widened(self.dtype)
        matrix = self.as_role("acc")._converted(lambda value: cast(value, wide), wide)
        holding, parts = matrix._own("reducing a matrix")._held()
        if holding.shape[1] == 1:
            return Matrix(holding, parts)
        result = holding_of((holding.shape[0], 1), wide, "acc", holding.group)
        return Matrix(result, holding.reduce(parts, how, result))

    def _apply(self, function: Callable[..., Dynamic], operands: Sequence[Dynamic]) -> Matrix:
        operands = [resolved(operand) for operand in operands]
        matrices = [operand for operand in operands if isinstance(operand, Matrix)]
        for other in operands:
            if not isinstance(other, Matrix) and not is_number(other):
                raise CompileError(f"a matrix does not mix with {describe(other)}")

        def element(*values: Scalar) -> Dynamic:
            given = iter(values)
            return function(*(next(given) if isinstance(x, Matrix) else x for x in operands))

        # A trial on constants gives the type. Nothing uses what it emits.
        dtype = element(*(cast(1, matrix.dtype) for matrix in matrices)).dtype
        holding = _of_type(max(matrices, key=lambda matrix: matrix.shape[1])._holding, dtype)
        numbers = [Index(0, x._value) for x in operands if isinstance(x, Scalar)]
        meet(holding.group, "arithmetic on a matrix", numbers)
        held = _operands(holding, matrices, "arithmetic on a matrix")
        return Matrix(holding, combined(holding, element, held, placed=False))


def _of_type(like: Holding, dtype: DType) -> Holding:
    if dtype is dtypes.bool_:
        raise CompileError("a matrix cannot hold bool", "compare inside a function given to map")
    return holding_of(like.shape, dtype, like.role, like.group)


def _known(holding: Holding) -> Spread:
    return Spread(holding.shape, holding.dtype, holding.role, holding.group)


def _as_stored(value: Dynamic, dtype: DType) -> Scalar:
    return Scalar(stored(value, dtype), dtype)


def _operands(result: Holding, matrices: Sequence[Dynamic], what: str) -> list[Held]:
    meet(result.group, what)
    for matrix in matrices:
        if not isinstance(matrix, Matrix):
            raise CompileError(f"{what} takes matrices, not {describe(matrix)}")
        if matrix.shape not in (result.shape, (result.shape[0], 1)):
            raise CompileError(f"matrices of shapes {result.shape} and {matrix.shape} do not mix")
        require_one_scope(result, matrix._holding)
    return [matrix._held() for matrix in matrices]


def require_one_scope(*holdings: Holding) -> None:
    if len({holding.group for holding in holdings}) > 1:
        raise CompileError("matrices of different scopes do not mix", "give them all one scope")


def _meet_at(holding: Holding, tile: SharedTile, what: str) -> None:
    meet(holding.group, what, [Index.of(number) for number in (tile._base, *tile._start)])


def _whole_tile(tile: SharedTile, window: Dynamic, shape: Dynamic, permute: Dynamic) -> SharedTile:
    if window is not None or permute is not None:
        raise CompileError(
            "a shared tile takes no window", "use tile.part(index, shape) and tile.T"
        )
    if shape is not None and tuple(shape) != tile.shape:
        raise CompileError(f"a matrix of shape {shape} does not fit a tile of shape {tile.shape}")
    return tile


def _source(
    x: Dynamic, layout: Dynamic, shape: Dynamic, permute: Dynamic
) -> tuple[Window, list[int], Dynamic]:
    if layout is None and isinstance(x, TensorValue):
        if x.ndim != 2:
            raise CompileError(f"a tensor of rank {x.ndim} needs a window to be a matrix")
        layout = x.layout()
        if shape is not None:
            sizes = pair_of_sizes(shape, "a matrix")
            layout = layout.slice((0, 0), sizes[::-1] if permute in ((1, 0), [1, 0]) else sizes)
    window = window_on(x, layout)
    return window, window.axis_order(permute), layout


def _placing(holding: Holding, window: Window, order: Sequence[int], verb: str) -> Placing:
    with sharing():
        meet(holding.group, f"{verb} a matrix", window.uniform)
        return window.as_matrix(holding.shape, order)
