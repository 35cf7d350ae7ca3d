"""The ways to combine, and what each allows a strategy to do."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from cubelet.errors import CompileError, LaunchError
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum, minimum
from cubelet.lang.values.atomics import atomic_add, atomic_max, atomic_min, atomic_or
from cubelet.ops._transposing import converted

Combine: TypeAlias = Callable[[Dynamic, Dynamic], Dynamic]

_COMBINERS: dict[str, Combine] = {
    "add": operator.add,
    "or": operator.or_,
    "mul": operator.mul,
    "min": minimum,
    "max": maximum,
    "set": lambda old, new: new,
}
_ATOMICS = {"add": atomic_add, "or": atomic_or, "min": atomic_min, "max": atomic_max}


@dataclass(frozen=True)
class Rule:
    """A user's function has no name, and may be neither associative nor commutative."""

    name: str | None
    function: Combine
    # That of `x`, to which a named rule first converts the source.
    dtype: DType

    @property
    def is_associative(self) -> bool:
        return self.name is not None

    @property
    def has_identity(self) -> bool:
        return self.name not in (None, "set")

    @property
    def has_atomic(self) -> bool:
        return self.name in _ATOMICS

    @property
    def partial_type(self) -> DType:
        """In which some of the terms are combined, before they meet `x`."""
        return dtypes.widened(self.dtype) if self.has_identity else self.dtype

    @property
    def target_type(self) -> DType:
        """A narrow float would be rounded after each term."""
        rounds = self.dtype.is_float and self.name in ("add", "mul")
        return self.partial_type if rounds else self.dtype

    @property
    def identity(self) -> float:
        dtype = self.partial_type
        zero, low, high = (
            (-0.0, -math.inf, math.inf) if dtype.is_float else (0, dtype.min, dtype.max)
        )
        return {"add": zero, "or": 0, "mul": 1, "min": high, "max": low}[self.name or ""]

    @func
    def term(self, value: Dynamic, scale: Dynamic) -> Dynamic:
        """An element of the source, as `function` takes it."""
        if self.name is None:
            return value
        value = converted(converted(value, self.dtype), self.partial_type)
        return value if scale is None else value * scale

    @func
    def atomic(self, x: Dynamic, position: Dynamic, value: Dynamic) -> None:
        _ATOMICS[self.name or ""](x, position, value)


def rule_for(op: str | Combine, x: DType, source: DType, name: str = "src") -> Rule:
    if callable(op):
        return Rule(None, op, x)
    if not isinstance(op, str) or op not in _COMBINERS:
        raise LaunchError(
            f"{op!r} is not a way to combine", f"use one of {list(_COMBINERS)}, or a @cb.func"
        )
    if op == "or" and x.is_float:
        raise LaunchError(f"'or' needs integers or bools, but 'x' holds {x}")
    if source.is_float and not x.is_float:
        raise LaunchError(
            f"'{name}' holds {source}, but 'x' holds {x}", "convert one of them first"
        )
    return _named("or" if op == "add" and x is dtypes.bool_ else op, x)


@functools.cache
def _named(name: str, dtype: DType) -> Rule:
    if name != "set":
        try:
            dtypes.promote([dtype], arithmetic=True)
        except CompileError as error:
            raise LaunchError(error.message, "convert it first") from None
    return Rule(name, _COMBINERS[name], dtype)
