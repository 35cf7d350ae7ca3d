"""A group's arithmetic as a compile-time value, which kernels evaluate term by term.

It has no sizes and no scalars, so those never cause a compilation. What is done for each term of
each element is intrinsic, since the front end would take several times as long to interpret it.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from cubelet.lang.dtypes import DType, f32, f64
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, current, intrinsic
from cubelet.ops._reduction.reducers import Reducer
from cubelet.ops._transposing import converted
from cubelet.std.floats import unfused


class Role(enum.Enum):
    TENSOR = enum.auto()
    NUMBER = enum.auto()
    PRODUCT = enum.auto()
    MAP = enum.auto()
    REDUCTION = enum.auto()


@dataclass(frozen=True)
class Term:
    """`operands` are earlier terms. `position` is a tensor's or a number's among its own kind.

    A reduction with no `reducer` is the next result of the one before it.
    """

    role: Role
    dtype: DType
    operands: tuple[int, ...] = ()
    position: int = 0
    function: Callable[..., Dynamic] | None = None
    casts: tuple[DType, ...] = ()
    reducer: Reducer | None = None
    costly: bool = False

    @intrinsic
    def rounded(self, value: Dynamic) -> Dynamic:
        """As if it had been stored, so that fusing changes no bit of an element-wise result."""
        value = converted(value, self.dtype)
        return unfused(value) if self.dtype is f32 or self.dtype is f64 else value


class Formula:
    """Equal ones are one object, which a launch knows by identity. Get one from `formula`."""

    def __init__(self, terms: tuple[Term, ...], results: tuple[int, ...]) -> None:
        self.terms, self.results = terms, results
        self.tensors, self.numbers, self.reductions = (
            tuple(k for k, term in enumerate(terms) if term.role is role)
            for role in (Role.TENSOR, Role.NUMBER, Role.REDUCTION)
        )
        self.nothing: tuple[Dynamic, ...] = (None,) * len(terms)
        self.maps = self.needed(results, ())

    def fed(self, reductions: Iterable[int]) -> tuple[int, ...]:
        """The term that goes into each of their reducers."""
        return tuple(self.terms[k].operands[0] for k in reductions if self.terms[k].reducer)

    def needed(self, goals: Iterable[int], known: Iterable[int]) -> tuple[int, ...]:
        """The maps that lead to some terms, in order, from those that are known or not maps."""
        return tuple(k for k in self.reached(goals, known) if self.terms[k].role is Role.MAP)

    def reached(self, goals: Iterable[int], known: Iterable[int]) -> tuple[int, ...]:
        """The same, with the other terms that they start from."""
        found, stops = set(goals), set(known)
        for k in reversed(range(len(self.terms))):
            if k in found and k not in stops and self.terms[k].role is Role.MAP:
                found.update(self.terms[k].operands)
        return tuple(sorted(found - stops))

    @intrinsic
    def computed(self, values: Sequence[Dynamic], order: Sequence[int]) -> tuple[Dynamic, ...]:
        """The value of each term, or None, with these maps filled in."""
        found, inline = list(values), current().inline
        for k in order:
            term = self.terms[k]
            pairs = zip(term.operands, term.casts, strict=True)
            operands = [converted(found[j], dtype) for j, dtype in pairs]
            value = inline(term.function, *operands) if term.function else operands[0]
            found[k] = term.rounded(value)
        return tuple(found)

    @func
    def evaluate(self, *arguments: Dynamic) -> tuple[Dynamic, ...]:
        """The results, from an element of each tensor and then the numbers."""
        values = self.computed(
            placed(self.nothing, self.tensors + self.numbers, arguments), self.maps
        )
        return tuple(values[k] for k in self.results)


formula = functools.lru_cache(maxsize=1 << 12)(Formula)


@intrinsic
def placed(
    values: Sequence[Dynamic], terms: Sequence[int], news: Sequence[Dynamic]
) -> tuple[Dynamic, ...]:
    """The values, with those of some terms replaced."""
    found = list(values)
    for k, new in zip(terms, news, strict=True):
        found[k] = new
    return tuple(found)
