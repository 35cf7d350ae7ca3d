"""Taking compound values apart and putting them together, and making several into one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Protocol

import numpy as np

from cubelet.errors import CompileError
from cubelet.ir import types
from cubelet.ir.nodes import FALSE, Value
from cubelet.lang import dtypes
from cubelet.lang.fingerprint import Reader
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.records import Records
from cubelet.lang.values.runtime import Runtime, Scalar, Unusable, Vector, describe, is_number
from cubelet.lang.values.tensors import Flat, TensorValue, View

# The value on a path that has raised: it agrees with anything, and reads as zero.
ANYTHING = object()

_ATOMS = frozenset(
    {
        type(None),
        bool,
        int,
        float,
        str,
        range,
        type,
        FunctionType,
        BuiltinFunctionType,
        dtypes.DType,
    }
)
_WHOLE, _NOT_STATIC = (Runtime, np.ndarray), (Runtime, Unusable)
_DEEPEST = 32


def is_struct(value: object) -> bool:
    """Whether this is an instance of a frozen dataclass."""
    parameters = getattr(type(value), "__dataclass_params__", None)
    return parameters is not None and bool(parameters.frozen)


def fields(value: Dynamic) -> list[Dynamic] | None:
    """The parts of a tuple, a list or a struct."""
    if isinstance(value, tuple | list):
        return list(value)
    if is_struct(value):
        return [getattr(value, name) for name in _field_names(value.__class__)]
    return None


@functools.lru_cache(maxsize=1024)
def _field_names(cls: Dynamic) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def rebuild(like: Dynamic, parts: Sequence[Dynamic]) -> Dynamic:
    """A value of the same class as `like`, without running its constructor."""
    if isinstance(like, tuple):
        return tuple.__new__(type(like), parts)
    if isinstance(like, list):
        return list(parts)
    value = object.__new__(type(like))
    for field, part in zip(dataclasses.fields(like), parts, strict=True):
        object.__setattr__(value, field.name, part)
    return value


def leaves(value: Dynamic, depth: int = 0) -> Iterator[Dynamic]:
    if type(value) in _ATOMS or isinstance(value, _WHOLE):
        yield value
        return
    parts = fields(value)
    if isinstance(value, dict):
        parts = list(value.values())
    elif isinstance(value, slice):
        parts = [value.start, value.stop, value.step]
    elif isinstance(value, MethodType):
        parts = [value.__self__, value.__func__]
    if parts is None or depth > _DEEPEST:
        yield value
    else:
        for part in parts:
            yield from leaves(part, depth + 1)


def is_static(value: Dynamic, depth: int = 0) -> bool:
    """Whether all of it is known at compile time."""
    cls = type(value)
    if cls in _ATOMS:
        return True
    if (cls is list or cls is tuple) and depth <= _DEEPEST:
        return all(type(part) in _ATOMS or is_static(part, depth + 1) for part in value)
    return not any(isinstance(leaf, _NOT_STATIC) for leaf in leaves(value, depth))


def is_settled(value: Dynamic) -> bool:
    """Whether it is known at compile time, and nothing in it can change."""
    if not is_static(value):
        return False
    reader = Reader()
    reader.read(value)
    return not reader.mutable


class Mismatch(Exception):
    """Values cannot be one run-time value. The message completes "... is"."""

    def __init__(self, problem: str, hint: str | None = None) -> None:
        super().__init__(problem)
        self.hint = hint


class Unifier(Protocol):
    @property
    def freeze(self) -> Callable[[Sequence[Dynamic]], None]:
        """Forbids changes to objects, because what stands for them would not follow."""

    def number(self, options: list[Dynamic]) -> Dynamic:
        """One number that stands for these."""

    def lists(self, options: list[Dynamic]) -> Dynamic:
        """One list that stands for these."""


def unify(options: list[Dynamic], unifier: Unifier) -> Dynamic:
    """One value that stands for any of `options`, which must agree in all but their numbers."""
    real = [option for option in options if option is not ANYTHING]
    first = real[0]
    for option in real:
        if isinstance(option, Unusable):
            return option
    if all(is_number(option) for option in real):
        if not isinstance(first, Scalar) and _all_alike(real):
            return first
        try:
            return unifier.number(options)
        except CompileError as error:
            raise Mismatch(f"of no one type: {error.message}", error.hint) from None
    if all(isinstance(option, Vector) or is_number(option) for option in real):
        return _unify_vectors(options, unifier)
    same_class = all(type(option) is type(first) for option in real)
    if same_class and isinstance(first, TensorValue | Flat):
        view = _unify_views([o if o is ANYTHING else o._view for o in options], unifier)
        return first if view is first._view else type(first)(view)
    if same_class and isinstance(first, Records) and len({(o._paths, o._rank) for o in real}) == 1:
        columns = (
            [o if o is ANYTHING else o._views[k] for o in options] for k in range(len(first._views))
        )
        views = [_unify_views(column, unifier) for column in columns]
        return (
            first if _identical(views, first._views) else Records(first._paths, views, first._rank)
        )
    if same_class and isinstance(first, list):
        return unifier.lists(options)
    if same_class and isinstance(first, dict) and all(list(o) == list(first) for o in real):
        rows = [o if o is ANYTHING else list(o.values()) for o in options]
        merged = unify_rows(rows, unifier)
        same = _identical(merged, first.values())
        result = first if same else dict(zip(first, merged, strict=True))
        if any(option is not result for option in real):
            unifier.freeze([result, *real])
        return result
    if same_class and (parts := fields(first)) is not None:
        merged = unify_rows([o if o is ANYTHING else fields(o) for o in options], unifier)
        return first if _identical(merged, parts) else rebuild(first, merged)
    if all(option is first for option in real) or (is_static(real) and _all_alike(real)):
        return first
    other = next(option for option in real if option is not first)
    raise Mismatch(
        f"{describe(first)} on one path and {describe(other)} on another",
        "only numbers, vectors, views of one tensor, and tuples and structs of these can depend "
        "on a run-time condition",
    )


def _identical(a: Dynamic, b: Dynamic) -> bool:
    return all(x is y for x, y in zip(a, b, strict=True))


def _all_alike(options: list[Dynamic]) -> bool:
    if all(option is options[0] for option in options):
        return True
    reader = Reader()
    return len({reader.read(option) for option in options}) == 1 and not reader.mutable


def unify_rows(rows: list[Dynamic], unifier: Unifier) -> list[Dynamic]:
    """Unify sequences element by element."""
    lengths = sorted({len(row) for row in rows if row is not ANYTHING})
    if len(lengths) > 1:
        raise Mismatch(f"of length {lengths[0]} on one path and {lengths[-1]} on another")
    return [
        unify([row if row is ANYTHING else row[k] for row in rows], unifier)
        for k in range(lengths[0])
    ]


def _unify_vectors(options: list[Dynamic], unifier: Unifier) -> Dynamic:
    first = next(option for option in options if isinstance(option, Vector))
    rows = [o if o is ANYTHING or isinstance(o, Vector) else [o] * len(first) for o in options]
    items = unify_rows(rows, unifier)
    return first if first is options[0] and _identical(items, first) else Vector(items)


def _unify_views(options: list[Dynamic], unifier: Unifier) -> View:
    views: list[View] = [view for view in options if view is not ANYTHING]
    first = views[0]

    def outline(view: View) -> tuple[object, ...]:
        return view.memory, len(view.shape), view.vector and view.vector[0]

    if any(outline(view) != outline(first) for view in views):
        raise Mismatch(
            "a different tensor on different paths",
            "choose between views of one tensor, or move the work into the branches",
        )

    def parts(view: View) -> list[Value]:
        return [view.offset, *view.shape, *view.strides, *(view.vector or (0,))[1:]]

    def merge(values: list[Dynamic]) -> Value:
        dtype = (
            dtypes.bool_
            if next(v for v in values if v is not ANYTHING).type is types.BOOL
            else dtypes.index
        )
        result: Value = unifier.number(
            [v if v is ANYTHING else Scalar(v, dtype) for v in values]
        )._value
        return result

    columns = range(len(parts(first)))
    merged = [merge([v if v is ANYTHING else parts(v)[k] for v in options]) for k in columns]
    unchanged = _identical(merged, parts(first))
    # A path that has raised gets zeros for whatever changed, and must not use them.
    lost = ANYTHING if unchanged else FALSE
    valid = merge([lost if view is ANYTHING else view.valid for view in options])
    if unchanged and valid is first.valid:
        return first
    rank = len(first.shape)
    return dataclasses.replace(
        first,
        offset=merged[0],
        shape=tuple(merged[1 : 1 + rank]),
        strides=tuple(merged[1 + rank : 1 + 2 * rank]),
        valid=valid,
        vector=first.vector and (first.vector[0], merged[-1]),
        layout=first.layout if all(view.layout is first.layout for view in views) else None,
        whole=None,
    )
