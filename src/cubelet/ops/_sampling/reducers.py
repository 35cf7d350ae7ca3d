"""What a window computes. A state is a tuple of numbers, and `combine` takes them in any order.

`item` makes one from the sources' `values` at a tap. `index` is the row-major position of the
element among the pooled axes, and `counted` is how many elements its window has.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, with_checks
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.casts import cast
from cubelet.std.floats import isnan

State: TypeAlias = tuple[Dynamic, ...]


@dataclass(frozen=True)
class Folded:
    """Any associative and commutative function. The identity has the type that it works in."""

    identity: Dynamic
    function: Callable[..., Dynamic]

    @func
    def start(self) -> State:
        return (self.identity,)

    @func
    def item(self, values: State, index: Dynamic, counted: Dynamic) -> State:
        return (cast(values[0], self.identity.dtype),)

    @func
    def combine(self, a: State, b: State) -> State:
        found = with_checks(self.function, a[0], b[0])
        if not self.identity.dtype.is_float and (found + self.identity).dtype.is_float:
            raise TypeError("the function gives a float, so 'dtype' must be a float type")
        return (cast(found, self.identity.dtype),)

    @func
    def results(self, state: State, counted: Dynamic) -> State:
        return state


@dataclass(frozen=True)
class Largest:
    """The maximum and its index. As in PyTorch, the first of equals wins, and the last NaN."""

    identity: Dynamic
    # An index after all others, which stands for none.
    end: int

    @func
    def start(self) -> State:
        return self.identity, self.end

    @func
    def item(self, values: State, index: Dynamic, counted: Dynamic) -> State:
        return cast(values[0], self.identity.dtype), index

    @func
    def combine(self, a: State, b: State) -> State:
        (old, was), (new, now) = a, b
        wins = (new > old) | ((new == old) & (now < was))
        if old.dtype.is_float:
            wins |= isnan(new) & ((old == old) | (now > was))
        return where(wins, new, old), where(wins, now, was)

    @func
    def results(self, state: State, counted: Dynamic) -> State:
        return state[0], where(state[1] == self.end, -1, state[1])


@dataclass(frozen=True)
class _Sum:
    identity: Dynamic

    @func
    def start(self) -> State:
        return (self.identity,)

    @func
    def combine(self, a: State, b: State) -> State:
        return (a[0] + b[0],)

    @func
    def results(self, state: State, counted: Dynamic) -> State:
        return state


@dataclass(frozen=True)
class Mean(_Sum):
    divisor: float | None

    @func
    def item(self, values: State, index: Dynamic, counted: Dynamic) -> State:
        return (cast(values[0], self.identity.dtype),)

    @func
    def results(self, state: State, counted: Dynamic) -> State:
        return (state[0] / (counted if self.divisor is None else self.divisor),)


@dataclass(frozen=True)
class MeanGradient(_Sum):
    divisor: float | None

    @func
    def item(self, values: State, index: Dynamic, counted: Dynamic) -> State:
        return (values[0] / (counted if self.divisor is None else self.divisor),)


@dataclass(frozen=True)
class LargestGradient(_Sum):
    @func
    def item(self, values: State, index: Dynamic, counted: Dynamic) -> State:
        gradient, chosen = values
        return (where(chosen == index, cast(gradient, self.identity.dtype), 0),)


Reducer: TypeAlias = Folded | Largest | Mean | MeanGradient | LargestGradient
