"""A matrix held as one fragment of a driver that has fragments of any size.

Only sums can be reduced or change role, so the fragment is always of sums, in f32 or i32, whose
values the matrix's own type holds exactly. A load also makes the operand that a product would want,
and whichever is not used is dropped as dead code. Sizes are padded to the driver's granule, with
anything in the padding; but a matrix of one column has its value in every column.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cubelet.errors import CompileError
from cubelet.ir import fragments, ops, types
from cubelet.ir.attributes import Reduction
from cubelet.ir.fragments import COLLECT, EACH, ELEMENTS, FOLD, RECAST, Fragment, fragment
from cubelet.ir.nodes import TRUE, Value, const
from cubelet.ir.products import Fragments
from cubelet.ir.tiles import Group
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType, lifted, lowered
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, current, emit, intrinsic
from cubelet.lang.values.arithmetic import choose
from cubelet.lang.values.casts import change_type
from cubelet.lang.values.runtime import Scalar
from cubelet.lang.values.tensors import require_writable
from cubelet.std.matrices import addressing
from cubelet.std.matrices.holding import Held, Holding, Parts
from cubelet.std.matrices.indices import Index, sharing
from cubelet.std.matrices.spread import COMBINE
from cubelet.std.matrices.tiles import SharedTile
from cubelet.std.matrices.windows import Placing, Window, all_of

Element = Callable[..., Value]


def products_for(group: Group | None) -> list[Fragments]:
    units = current().grid.units if group else 0
    offered = [each for each in current().hardware.flexible if each.units == units]
    return offered if {types.F32, types.I32} <= {each.sums for each in offered} else []


class _Later:
    def __init__(self, run: Callable[[], Value]) -> None:
        self.run = run


@intrinsic
def _run(later: _Later) -> Scalar:
    value = later.run()
    return Scalar(value, lifted(value.type))


@func
def _either(condition: Dynamic, later: _Later, otherwise: Dynamic) -> Dynamic:
    return _run(later) if condition else otherwise


def _inlined_branch(condition: Value, run: Callable[[], Value], otherwise: Value) -> Value:
    """One in which a kernel's own functions can be called."""
    test, other = Scalar(condition, dtypes.bool_), Scalar(otherwise, lifted(otherwise.type))
    result: Value = current().inline(_either, test, _Later(run), other)._value
    return result


def _branch(condition: Value, run: Callable[[], Value], otherwise: Value) -> Value:
    return current().builder.branch(condition, lambda: [run()], lambda: [otherwise])[0]


class Flexible(Holding):
    kind = "cooperative"

    def __init__(
        self, shape: tuple[int, int], dtype: DType, role: str, group: Group | None
    ) -> None:
        super().__init__(shape, dtype, role, group)
        self.products, longest = products_for(group), current().hardware.longest_side
        granule = max(side for each in self.products for side in each.shape[:2])
        rows, columns = self.padded = (
            -(-shape[0] // granule) * granule,
            -(-shape[1] // granule) * granule,
        )
        if max(rows, columns) > longest:
            raise CompileError(
                f"on this device a matrix's sizes are at most {longest}, not {shape}"
            )
        self.wide = types.F32 if dtype.is_float else types.I32
        self.type = self.typed(self.wide, "acc")

    def typed(self, element: types.Type, role: str) -> Fragment:
        return fragment(element, self.padded, role, self.group is not None)

    def parts(self, value: Value) -> Parts:
        return (Scalar(value, lifted(self.type)),)

    def _narrowed(self, value: Value) -> Value:
        return change_type(value, lowered(self.dtype))

    def apply(
        self,
        function: Element,
        operands: Sequence[Value],
        padding: float = 0,
        branch: Callable[[Value, Callable[[], Value], Value], Value] = _branch,
    ) -> Value:
        """The fragment of `function(row, column, *elements)`, which never sees the padding."""
        trace, index = current(), current().grid.index
        operands = operands or [const(self.type, 0)]

        def body() -> Value:
            kinds = [fragments.fragment_of(operand).element for operand in operands]
            made = trace.builder.emit(ELEMENTS, [], [types.I32, types.I32, *kinds])
            spot = [trace.builder.cast(at, index) for at in made[:2]]
            spot[1] = spot[1] if self.shape[1] > 1 else const(index, 0)
            sides = zip(spot, self.shape, self.padded, strict=True)
            real = all_of([emit(ops.LT, at, const(index, n)) for at, n, more in sides if n < more])
            row, column = (Index.of(at) for at in spot)

            def element() -> Value:
                return change_type(function(row, column, *made[2:]), self.wide)

            value = element() if real is TRUE else branch(real, element, const(self.wide, padding))
            return emit(COLLECT, value, type=self.type)

        return branch(emit(EACH, *operands, type=types.BOOL), body, const(self.type, 0))

    def _fold(self, value: Value, join: Element) -> Value:
        """Each row of another fragment, joined into all of this one's row."""
        element = fragments.fragment_of(value).element
        type = self.typed(element, "acc")

        def body() -> Value:
            pair = current().builder.emit(ELEMENTS, [], [element] * 2)
            return emit(COLLECT, join(*pair), type=type)

        return _branch(emit(FOLD, value, type=types.BOOL), body, const(type, 0))

    def full(self, value: Scalar) -> Parts:
        element = change_type(value._value, self.wide)
        return self.parts(emit(fragments.SPLAT, element, type=self.type))

    def each(
        self, function: Callable[..., Dynamic], operands: Sequence[Held], *, placed: bool
    ) -> Parts:
        given = [parts[0]._value for _, parts in operands]
        for k, value in enumerate(given):
            if fragments.fragment_of(value).shape != self.padded:
                given[k] = self._fold(value, lambda first, _: first)
        rounds = False

        def element(row: Index, column: Index, *values: Value) -> Value:
            nonlocal rounds
            own = [
                Scalar(change_type(value, lowered(holding.dtype)), holding.dtype)
                for value, (holding, _) in zip(values, operands, strict=True)
            ]
            result: Value = function(*[row.scalar, column.scalar] * placed, *own)._value
            rounds = result.type is types.F16 and result.made_by(ops.NARROW) == [values[0]]
            return result

        made = self.apply(element, given, branch=_inlined_branch)
        if rounds and self.padded == self.shape:
            # The driver's own conversion rounds in the same way.
            current().scratch[RECAST, made] = given[0]
        return self.parts(made)

    def recast(self, value: Value, type: Fragment) -> Value:
        """An operand has zeros in its padding."""
        known = current().scratch
        if (type, value) in known:
            ready: Value = known[type, value]
            return ready
        if self.padded != self.shape:
            value = self.apply(lambda _, __, element: element, [value])
        value = known.get((RECAST, value), value) if type.element is types.F16 else value
        return value if type is self.type else emit(RECAST, value, type=type)

    def _addressable(self, role: str) -> Fragment | None:
        """The fragment that has this matrix's elements as they are in memory."""
        type = lowered(self.dtype)
        offered = {each.sums if role == "acc" else each.operands for each in self.products}
        if role != "acc" and type.size == 1 and self.shape[role == "a"] % 32:
            return None
        return self.typed(type, role) if type in offered and self.padded == self.shape else None

    def load(self, window: Window, place: Placing) -> Parts:
        trace = current()

        def by_elements() -> Value:
            return self.apply(lambda i, j, _: window.load([place.of(i, j)])[0], [])

        def loaded(type: Fragment | None, otherwise: Callable[[], Value]) -> Value:
            if type is None or where is None:
                return otherwise()
            operands = [*where.place, addressing.fill_bits(window), *where.numbers]
            how = where.how

            def natively() -> list[Value]:
                value = emit(fragments.LOAD_WINDOW, *operands, type=type, attribute=how)
                narrow = type.role == "acc" and type is not self.type
                return [emit(RECAST, value, type=self.type) if narrow else value]

            return trace.builder.branch(where.usable, natively, lambda: [otherwise()])[0]

        with sharing():
            where = addressing.describe(window, place, storing=False)
            sums = loaded(self._addressable("acc"), by_elements)
            if self.role != "acc" and (type := self._addressable(self.role)):
                trace.scratch[type, sums] = loaded(type, lambda: self.recast(by_elements(), type))
        return self.parts(sums)

    def _visit(self, parts: Parts, put: Callable[[Index, Index, Value], object]) -> None:
        """Each element, in the matrix's own type. A repeated store of one value does no harm."""

        def element(row: Index, column: Index, value: Value) -> Value:
            put(row, column, self._narrowed(value))
            return value

        self.apply(element, [parts[0]._value])

    def store(self, parts: Parts, window: Window, place: Placing) -> None:
        trace, type = current(), self._addressable("acc")
        require_writable(window.view)

        def by_elements() -> list[Value]:
            self._visit(parts, lambda i, j, value: window.store([place.of(i, j)], [value]))
            return []

        def natively() -> list[Value]:
            assert where is not None and type is not None
            operands = [*where.place, self.recast(parts[0]._value, type), *where.numbers]
            return trace.builder.emit(fragments.STORE_WINDOW, operands, (), where.how)

        with sharing():
            where = addressing.describe(window, place, storing=True) if type else None
            trace.builder.branch(where.usable, natively, by_elements) if where else by_elements()

    def read(self, tile: SharedTile) -> Parts:
        with sharing():
            return self.parts(self.apply(lambda row, column, _: tile._read(row, column), []))

    def write(self, parts: Parts, tile: SharedTile, first: int = 0) -> None:
        def put(row: Index, column: Index, value: Value) -> None:
            spot, deep = [row, column], self.role != "b"
            wanted: Value = TRUE
            if tile.shape != self.shape:
                spot[deep] += -first
                wanted = emit(ops.IN_BOUNDS, spot[deep].value, Index(tile.shape[deep]).value)
                spot[deep] = Index.of(choose(wanted, spot[deep].value, Index().value))
            tile._write(spot[0], spot[1], value, wanted)

        with sharing():
            self._visit(parts, put)

    def reduce(self, parts: Parts, how: Reduction, result: Holding) -> Parts:
        assert isinstance(result, Flexible)
        value, type = parts[0]._value, lowered(self.dtype)
        ends = {Reduction.MIN: self.dtype.max, Reduction.MAX: self.dtype.min}
        neutral = ends.get(how, -0.0) * (float("inf") if how in ends and type.is_float else 1)

        def join(*pair: Value) -> Value:
            return change_type(emit(COMBINE[how], *map(self._narrowed, pair)), self.wide)

        with sharing():
            if self.padded != self.shape:
                value = self.apply(lambda _, __, element: element, [value], neutral)
            return result.parts(result._fold(value, join))

    def matches(self, other: Holding) -> bool:
        return isinstance(other, Flexible)
