"""A formula whose reductions take one pass, as a reducer for the library's own kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from cubelet.array._fusion.formulas import Formula, Role, placed
from cubelet.lang.annotations import Comptime
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape
from cubelet.ops._operands import Operand
from cubelet.ops._reduction.call import reduce_into
from cubelet.ops._reduction.reducers import Item, Reducer
from cubelet.ops._teams import State


@dataclass(frozen=True)
class Together(Reducer):
    """Several reductions in one pass. An item has a value for each."""

    parts: Comptime[tuple[Reducer, ...]]

    @property
    def is_ordered(self) -> bool:
        return any(part.is_ordered for part in self.parts)

    @property
    def commutes(self) -> bool:
        return all(part.commutes for part in self.parts)

    @func
    def split(self, state: State) -> list[State]:
        ends = [sum(len(part.types) for part in self.parts[:k]) for k in range(len(self.parts) + 1)]
        return [state[ends[k] : ends[k + 1]] for k in range(len(self.parts))]

    @func
    def start(self) -> State:
        return tuple(v for part in self.parts for v in part.typed(part.start()))

    @func
    def combine(self, a: State, b: State) -> State:
        trios = zip(self.parts, self.split(a), self.split(b), strict=True)
        return tuple(v for part, x, y in trios for v in part.combine(x, y))

    @func
    def load(self, values: State, position: Dynamic) -> State:
        pairs = zip(self.parts, values, strict=True)
        return tuple(v for part, value in pairs for v in part.load((value,), position))

    @func
    def absorb(self, state: State, items: Sequence[Item]) -> State:
        return tuple(
            v
            for k, own in enumerate(self.split(state))
            for v in self.parts[k].absorb(own, [((values[k],), at) for values, at in items])
        )

    @func
    def finish(self, state: State) -> State:
        pairs = zip(self.parts, self.split(state), strict=True)
        return tuple(v for part, own in pairs for v in part.finish(own))


def together(formula: Formula, reductions: Sequence[int]) -> Together:
    parts = tuple(part for k in reductions if (part := formula.terms[k].reducer) is not None)
    return Together(tuple(dtype for part in parts for dtype in part.types), parts)


class _Sides:
    """What comes before the reductions and what after: the maps, and the tensors they read.

    The first source decides the order of the walk, so those that are `large` come first.
    """

    def __init__(self, formula: Formula, large: tuple[bool, ...]) -> None:
        self.formula, terms = formula, formula.terms
        self.reducer = together(formula, formula.reductions)
        self.fed = formula.fed(formula.reductions)
        self.before, self.after = formula.needed(self.fed, ()), formula.maps
        sources, self.beside = (
            tuple(k for k in formula.reached(goals, ()) if terms[k].role is Role.TENSOR)
            for goals in (self.fed, formula.results)
        )
        self.sources = tuple(sorted(sources, key=lambda k: not large[terms[k].position]))


_sides = functools.lru_cache(maxsize=1 << 12)(_Sides)


@dataclass(frozen=True)
class _Fused(Reducer):
    sides: Comptime[_Sides]
    numbers: tuple[Dynamic, ...]

    @property
    def is_ordered(self) -> bool:
        return self.sides.reducer.is_ordered

    @property
    def kind(self) -> object:
        return self.sides

    @func
    def start(self) -> State:
        return self.sides.reducer.start()

    @func
    def combine(self, a: State, b: State) -> State:
        return self.sides.reducer.combine(a, b)

    @func
    def absorb(self, state: State, items: Sequence[Item]) -> State:
        sides, formula = self.sides, self.sides.formula

        def fed(elements: State) -> State:
            known = placed(
                formula.nothing, sides.sources + formula.numbers, elements + self.numbers
            )
            values = formula.computed(known, sides.before)
            return tuple(values[k] for k in sides.fed)

        return sides.reducer.absorb(state, [(fed(elements), at) for elements, at in items])

    @func
    def finish(self, state: State) -> State:
        sides, formula, count = self.sides, self.sides.formula, len(self.types)
        pairs = zip(formula.reductions, sides.reducer.finish(state[:count]), strict=True)
        totals = tuple(formula.terms[k].rounded(total) for k, total in pairs)
        terms = formula.reductions + sides.beside + formula.numbers
        known = placed(formula.nothing, terms, totals + state[count:] + self.numbers)
        values = formula.computed(known, sides.after)
        return tuple(values[k] for k in formula.results)


def takes_one_pass(formula: Formula) -> bool:
    """Whether it has reductions, of some tensor, and none needs another's result."""
    fed = formula.reached(formula.fed(formula.reductions), ())
    roles = {formula.terms[k].role for k in fed}
    return Role.TENSOR in roles and Role.REDUCTION not in roles


def launch(
    formula: Formula,
    targets: Sequence[Operand],
    sources: Sequence[Operand],
    numbers: Sequence[Dynamic],
    line: Shape,
) -> None:
    """All the tensors have the domain's shape. The targets do not change along the line."""
    spreads, terms = [sum(map(bool, x.strides)) for x in sources], formula.terms
    sides = _sides(formula, tuple(spread == max(spreads) for spread in spreads))
    shape = [1 if axis in line else size for axis, size in enumerate(targets[0].shape)]
    fed = [sources[terms[k].position] for k in sides.sources]
    beside = [sources[terms[k].position] for k in sides.beside]
    targets, beside = ([x.strided(shape, x.strides) for x in xs] for xs in (targets, beside))
    reducer: Reducer = _Fused(sides.reducer.types, sides, tuple(numbers))
    if len(terms) == 2:
        # With nothing fused, the library knows the reducer and may read in a better order.
        reducer = sides.reducer.parts[0]
    reduce_into(reducer, targets, fed, line, beside)
