"""Loads and stores through a tensor layout, element by element."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cubelet.errors import CompileError
from cubelet.ir import ops
from cubelet.ir.nodes import FALSE, TRUE, Value, const_from_bits
from cubelet.lang.dtypes import lowered
from cubelet.lang.trace import Dynamic, current, emit
from cubelet.lang.values.arithmetic import both, choose
from cubelet.lang.values.casts import stored
from cubelet.lang.values.tensors import View, require_writable
from cubelet.std.matrices.indices import Index

Place = Sequence[Index]


@dataclass(frozen=True)
class Placing:
    """`of` gives the place of a matrix's element, which runs through the axes in this `order`.

    Only if the window `matches` the matrix are all those places in it.
    """

    order: Sequence[int]
    of: Callable[[Index, Index], Place]
    matches: Value


def all_of(tests: Sequence[Value]) -> Value:
    return functools.reduce(both, tests or [TRUE])


def _edge(at: Value, size: Index) -> Value:
    return emit(ops.MAX, emit(ops.MIN, at, (size + -1).value), Index().value)


def _wrap(at: Value, size: Index) -> Value:
    return emit(ops.MOD, at, size.value)


def _reflect(at: Value, size: Index) -> Value:
    period = (size * 2 + -2).value
    turned = emit(ops.MOD, at, period)
    return emit(ops.MIN, turned, emit(ops.SUB, period, turned))


_FOLDS = {"edge": _edge, "wrap": _wrap, "reflect": _reflect}


@dataclass(frozen=True, eq=False)
class Window:
    """Places count from `offsets`. With `inside`, all that are asked for lie within `shape`."""

    view: View
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    offsets: tuple[Index, ...]
    sizes: tuple[Index, ...]
    boundary: Dynamic
    inside: bool = False

    @property
    def rule(self) -> str | None:
        return self.boundary if isinstance(self.boundary, str) else None

    @property
    def uniform(self) -> list[Index]:
        """What all the units that share an access must agree on."""
        return [Index.of(self.view.offset), *self.shape, *self.strides, *self.offsets, *self.sizes]

    @property
    def own(self) -> bool:
        """Whether the layout is the tensor's, so that whatever it contains is in the tensor."""
        ours = [index.value for index in (*self.shape, *self.strides)]
        return ours == [*self.view.shape, *self.view.strides] and len(self.shape) == len(
            self.view.shape
        )

    @property
    def fill(self) -> Value | None:
        """What a load outside gives, unless that is all zero bits or an element."""
        value = None if self.rule else stored(self.boundary, self.view.dtype)
        return None if value is const_from_bits(lowered(self.view.dtype), 0) else value

    def axis_order(self, permute: Dynamic) -> list[int]:
        axes = list(range(len(self.shape)))
        given = axes if permute is None else permute
        if not isinstance(given, tuple | list) or sorted(map(repr, given)) != list(map(repr, axes)):
            raise CompileError(f"'permute' must be a tuple of each of the axes {axes} once")
        return list(given)

    def as_matrix(self, shape: tuple[int, int], order: Sequence[int]) -> Placing:
        """The place of each element, with the axes in this order and reshaped to `shape`."""
        sizes, count = [self.sizes[axis] for axis in order], math.prod(shape)
        total = functools.reduce(lambda a, b: a * b, sizes)

        def mismatch(found: Sequence[int]) -> str:
            return f"a window of {found[0]} elements cannot be a matrix of shape {shape}"

        if total.varying is None and total.constant != count:
            raise CompileError(mismatch([total.constant]), "slice the layout to the matrix's size")
        tests = [emit(ops.LT, Index().value, size.value) for size in sizes]
        tests += [emit(ops.LE, size.value, Index(count).value) for size in sizes]
        # Each partial product is tested, so that none can have wrapped.
        products = itertools.accumulate(sizes[1:-1], operator.mul, initial=sizes[0])
        for product, size in zip(products, sizes[1:], strict=False):
            most = emit(ops.QUOTIENT, Index(count).value, emit(ops.MAX, size.value, Index(1).value))
            tests.append(emit(ops.LE, product.value, most))
        matches = all_of([*tests, emit(ops.EQ, total.value, Index(count).value)])
        if current().checked:
            current().fault(emit(ops.NOT, matches), mismatch, [total.value])
        wide = [k for k, size in enumerate(sizes) if size != Index(1)]

        def place(row: Index, column: Index) -> Place:
            found = dict.fromkeys(order, Index())
            if [sizes[k] for k in wide] == list(map(Index, shape)):
                found |= {order[wide[0]]: row, order[wide[1]]: column}
            elif wide:
                rest = row * shape[1] + column
                for k in wide[:0:-1]:
                    rest, found[order[k]] = _divide(rest, sizes[k])
                found[order[wide[0]]] = rest
            return [found[axis] for axis in sorted(found)]

        return Placing(order, place, matches)

    def by_cases(self, place: Placing, access: Callable[[Window], Sequence[Value]]) -> list[Value]:
        """Emit an access within the window twice: without tests, for where it needs none."""
        if self.rule == "undefined" and not current().checked:
            return list(access(self))
        within = dataclasses.replace(self, inside=True)
        fits = both(place.matches, self.fits())
        return current().builder.branch(fits, lambda: access(within), lambda: access(self))

    def fits(self) -> Value:
        """Whether all of the window is within the layout's shape."""
        axes = list(zip(self.offsets, self.sizes, self.shape, strict=True))
        tests = [emit(ops.LE, Index().value, start.value) for start, _, _ in axes]
        tests += [emit(ops.LE, start.value, (end + n * -1).value) for start, n, end in axes]
        return all_of(tests)

    def load(self, places: Sequence[Place]) -> list[Value]:
        type, builder, fill = lowered(self.view.dtype), current().builder, self.fill
        values = []
        for offset, within, valid in self._locate(places, folding=True):
            (value,) = builder.emit(ops.LOAD, [self.view.memory, offset, valid], [type], 1)
            values.append(value if fill is None else choose(within, value, fill))
        return values

    def store(self, places: Sequence[Place], values: Sequence[Value]) -> None:
        require_writable(self.view)
        for (offset, _, valid), value in zip(
            self._locate(places, folding=False), values, strict=True
        ):
            current().builder.emit(ops.STORE, [self.view.memory, offset, valid, value], (), 1)

    def _locate(self, places: Sequence[Place], folding: bool) -> list[tuple[Value, Value, Value]]:
        """Each one's offset, whether the layout has an element there, and whether to access it."""
        checked, found = current().checked, []
        fold = _FOLDS.get(self.rule or "") if folding and not self.inside else None
        trusted = self.inside or (self.rule == "undefined" and not checked)
        span = None if self.own or not checked else self.span()
        limits = [
            n.value if self.own else emit(ops.MAX, n.value, Index().value) for n in self.shape
        ]
        missing: Value = FALSE
        strays: Value = FALSE
        for place in places:
            at = [start + index for start, index in zip(self.offsets, place, strict=True)]
            pairs = list(zip(at, self.shape, strict=True))
            if fold is not None:
                within = all_of([emit(ops.LT, Index().value, size.value) for size in self.shape])
                at = [Index.of(fold(index.value, size)) for index, size in pairs]
            else:
                ends = zip(at, limits, strict=True)
                within = all_of(
                    [] if trusted else [emit(ops.IN_BOUNDS, i.value, n) for i, n in ends]
                )
            steps = (index * stride for index, stride in zip(at, self.strides, strict=True))
            offset, valid = sum(steps, Index()), both(self.view.valid, within)
            if span is not None:
                held = emit(ops.IN_BOUNDS, (offset + span[0] * -1).value, span[1])
                strays = emit(ops.OR, strays, both(within, emit(ops.NOT, held)))
                valid = both(valid, held)
            if checked and (fold is not None or self.rule == "undefined"):
                missing = emit(ops.OR, missing, emit(ops.NOT, within))
            found.append(((Index.of(self.view.offset) + offset).value, within, valid))
        self._report(missing, strays)
        return found

    def span(self) -> tuple[Index, Value]:
        """The lowest offset of the tensor's elements, and how many offsets it spans."""
        zero, lowest, length = Index().value, Index(), Index(1)
        for size, stride in zip(self.view.shape, self.view.strides, strict=True):
            reach = ((Index.of(size) + -1) * Index.of(stride)).value
            lowest += Index.of(emit(ops.MIN, reach, zero))
            length += Index.of(emit(ops.ABS, reach))
        any_at_all = all_of([emit(ops.LT, zero, size) for size in self.view.shape])
        return lowest, choose(any_at_all, length.value, zero)

    def _report(self, missing: Value, strays: Value) -> None:
        name, rank, rule = self.view.name, len(self.shape), self.rule
        shown = [index.value for index in (*self.shape, *self.strides, *self.offsets)]

        def layout(n: Sequence[int]) -> str:
            shape, strides, start = (tuple(n[k * rank : (k + 1) * rank]) for k in range(3))
            return f"a layout of shape {shape} and strides {strides}, in a window from {start},"

        verb = "is left" if rule == "undefined" else "has no element to give"
        trace = current()
        trace.fault(
            missing, lambda n: f"{layout(n)} {verb}, though its boundary is '{rule}'", shown
        )
        trace.fault(strays, lambda n: f"{layout(n)} reaches outside {name}", shown)


def _divide(index: Index, size: Index) -> tuple[Index, Index]:
    if size.varying is None:
        return index // size.constant, index % size.constant
    whole, rest = (emit(kind, index.value, size.value) for kind in (ops.QUOTIENT, ops.REMAINDER))
    return Index.of(whole), Index.of(rest)
