"""What a reduction or a scan computes. Its state is a tuple of numbers, and so are its results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add, or_

from cubelet.lang.annotations import Comptime
from cubelet.lang.dtypes import DType
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, with_checks
from cubelet.lang.values.arithmetic import maximum, where
from cubelet.lang.values.casts import cast
from cubelet.ops._teams import State, choose, tree
from cubelet.std.floats import isfinite, isnan, sqrt, unfused
from cubelet.std.maths import exp, log

# An element of each source, and their position among the elements that are reduced.
Item = tuple[State, Dynamic]


@dataclass(frozen=True)
class Reducer:
    """`types` are those of the state."""

    types: tuple[DType, ...]

    @property
    def sums_floats(self) -> bool:
        """Whether the state is one float, and `combine` adds."""
        return False

    @property
    def commutes(self) -> bool:
        """Whether `combine` rounds alike with its states exchanged."""
        return True

    @property
    def is_ordered(self) -> bool:
        """Whether a result depends on where the elements are, and not only in its rounding."""
        return False

    @property
    def kind(self) -> object:
        """Reducers of one kind share a kernel object."""
        return type(self)

    def start(self) -> State:
        """The state of no elements."""
        raise NotImplementedError

    def combine(self, a: State, b: State) -> State:
        raise NotImplementedError

    @func
    def load(self, values: State, position: Dynamic) -> State:
        """The state of one element."""
        return self.typed(values)

    @func
    def absorb(self, state: State, items: Sequence[Item]) -> State:
        """Takes in elements that are in order. If `is_ordered`, they follow those in the state."""
        return self.combine(state, tree([self.load(*item) for item in items], self.combine))

    @func
    def finish(self, state: State) -> State:
        return state

    @func
    def typed(self, values: State) -> State:
        return tuple(cast(v, dtype) for v, dtype in zip(values, self.types, strict=True))


@dataclass(frozen=True)
class Fold(Reducer):
    """`function` takes two numbers, or two tuples if `several`."""

    function: Callable[..., Dynamic]
    identity: State
    several: Comptime[bool] = False

    @property
    def sums_floats(self) -> bool:
        return self.function is add and not self.several and self.types[0].is_float

    @func
    def start(self) -> State:
        return self.identity

    @func
    def combine(self, a: State, b: State) -> State:
        if self.several:
            return self.typed(with_checks(self.function, a, b))
        return self.typed((with_checks(self.function, a[0], b[0]),))


@dataclass(frozen=True)
class Mean(Fold):
    count: Dynamic = None

    @func
    def finish(self, state: State) -> State:
        return (state[0] / self.count,)


@dataclass(frozen=True)
class Extreme(Reducer):
    """The largest or smallest value, where NaN beats all, and its first position, or its last."""

    largest: Comptime[bool]
    last: Comptime[bool] = False

    @property
    def is_ordered(self) -> bool:
        return True

    @func
    def start(self) -> State:
        dtype = self.types[0]
        low, high = (-math.inf, math.inf) if dtype.is_float else (dtype.min, dtype.max)
        # If nothing beats it then all are equal to it, and the first position is right.
        return self.typed((low if self.largest else high, 0))

    @func
    def load(self, values: State, position: Dynamic) -> State:
        return self.typed((values[0], position))

    @func
    def may_beat(self, a: Dynamic, b: Dynamic) -> Dynamic:
        return ~(a <= b) if self.largest else ~(a >= b)

    @func
    def beats(self, a: Dynamic, b: Dynamic) -> Dynamic:
        wins = self.may_beat(a, b)
        return wins & ~isnan(b) if self.types[0].is_float else wins

    @func
    def combine(self, a: State, b: State) -> State:
        preferred = b[1] > a[1] if self.last else b[1] < a[1]
        return choose(self.beats(b[0], a[0]) | (preferred & ~self.beats(a[0], b[0])), b, a)

    @func
    def follow(self, a: State, b: State) -> State:
        return choose(~self.beats(a[0], b[0]) if self.last else self.beats(b[0], a[0]), b, a)

    @func
    def absorb(self, state: State, items: Sequence[Item]) -> State:
        loaded = [self.load(*item) for item in items]
        # Along a line ever fewer steps have a winner, and one comparison an element tells.
        rivals = [self.may_beat(value, state[0]) for value, _ in loaded]
        if self.last or len(items) == 1 or tree(rivals, or_):
            state = self.follow(state, tree(loaded, self.follow))
        return state


@dataclass(frozen=True)
class Position(Extreme):
    @func
    def finish(self, state: State) -> State:
        return (state[1],)


@dataclass(frozen=True)
class Running(Reducer):
    """It takes elements relative to a value that changes as it goes."""

    @property
    def commutes(self) -> bool:
        return False

    @func
    def load(self, values: State, position: Dynamic) -> State:
        return self.absorb(self.start(), [(values, position)])


@dataclass(frozen=True)
class Spread(Running):
    """The state is a count, a mean, that mean's rounding error, and the sum of squares about it.

    Without the error, the gap between two large means would be mostly rounding.
    """

    @func
    def start(self) -> State:
        return self.typed((0, 0, 0, 0))

    @func
    def combine(self, a: State, b: State) -> State:
        count, gap = a[0] + b[0], unfused(b[1] - a[1]) + unfused(b[2] - a[2])
        shift = gap * (b[0] / count)
        rest = unfused(a[2] + shift)
        mean = unfused(a[1] + rest)
        # In this order, an empty side adds nothing even if the gap's square would overflow.
        squares = a[3] + b[3] + shift * a[0] * gap
        return choose(a[0] == 0, b, (count, mean, rest - unfused(mean - a[1]), squares))

    @func
    def mean_of(self, items: Sequence[Item]) -> Dynamic:
        """It is finite if they all are."""
        return unfused(tree([cast(v, self.types[1]) * (1 / len(items)) for (v,), _ in items], add))

    @func
    def absorb(self, state: State, items: Sequence[Item]) -> State:
        values, mean = [cast(item[0][0], self.types[1]) for item in items], self.mean_of(items)
        gaps = [unfused(v - mean) for v in values]
        error = tree(gaps, add) * (1 / len(values))
        squares = tree([(gap - error) * (gap - error) for gap in gaps], add)
        return self.combine(state, self.typed((len(values), mean, error, squares)))


@dataclass(frozen=True)
class Moments(Spread):
    divisor: Dynamic

    @func
    def finish(self, state: State) -> State:
        return state[1] + state[2], state[3] / self.divisor


@dataclass(frozen=True)
class Variance(Moments):
    root: Comptime[bool]

    @func
    def finish(self, state: State) -> State:
        variance = state[3] / self.divisor
        return (sqrt(variance) if self.root else variance,)


@dataclass(frozen=True)
class Exponentials(Running):
    """The state is the maximum and the sum of exp(v - shift), which is it if it is finite, or 0."""

    @func
    def start(self) -> State:
        return self.typed((-math.inf, 0))

    @func
    def term(self, v: Dynamic) -> Dynamic:
        return exp(v)

    @func
    def combine(self, a: State, b: State) -> State:
        top = maximum(a[0], b[0])
        shift = where(isfinite(top), top, 0)
        return top, a[1] * exp(a[0] - shift) + b[1] * exp(b[0] - shift)

    @func
    def absorb(self, state: State, items: Sequence[Item]) -> State:
        values = [cast(item[0][0], self.types[0]) for item in items]
        top = maximum(state[0], tree(values, maximum))
        shift = where(isfinite(top), top, 0)
        earlier = state[1] * exp(state[0] - shift)
        return top, earlier + tree([self.term(v - shift) for v in values], add)


@dataclass(frozen=True)
class LogSumExp(Exponentials):
    @func
    def finish(self, state: State) -> State:
        return (where(isfinite(state[0]), state[0] + log(state[1]), state[0]),)


@dataclass(frozen=True)
class Stage(Reducer):
    """One launch of several: it `resumes` from states, or `pauses` with them, or both."""

    whole: Reducer
    resumes: Comptime[bool]
    pauses: Comptime[bool]

    @property
    def sums_floats(self) -> bool:
        return self.whole.sums_floats

    @property
    def kind(self) -> object:
        return Stage, self.whole.kind

    @func
    def start(self) -> State:
        return self.whole.start()

    @func
    def combine(self, a: State, b: State) -> State:
        return self.whole.combine(a, b)

    @func
    def load(self, values: State, position: Dynamic) -> State:
        return values if self.resumes else self.whole.load(values, position)

    @func
    def absorb(self, state: State, items: Sequence[Item]) -> State:
        if self.resumes:
            return self.combine(state, tree([item[0] for item in items], self.combine))
        return self.whole.absorb(state, items)

    @func
    def finish(self, state: State) -> State:
        return state if self.pauses else self.whole.finish(state)


def staged(reducer: Reducer, *, resumes: bool = False, pauses: bool = False) -> Stage:
    if isinstance(reducer, Stage):
        resumes, pauses = resumes or reducer.resumes, pauses or reducer.pauses
        reducer = reducer.whole
    return Stage(reducer.types, reducer, resumes, pauses)
