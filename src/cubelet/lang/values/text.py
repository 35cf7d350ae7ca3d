"""Text with run-time values in it. The kernel records their bits, and the host formats them."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, ItemsView, Iterator, Sequence, ValuesView
from dataclasses import dataclass
from typing import Self

import numpy as np

from cubelet.errors import CompileError
from cubelet.ir import ops, types
from cubelet.ir.nodes import Value, const, integer
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic, emit
from cubelet.lang.values.casts import change_type
from cubelet.lang.values.records import Records
from cubelet.lang.values.runtime import Runtime, Scalar, Unusable, Vector, describe, resolved
from cubelet.lang.values.structs import fields, is_settled, is_static, rebuild
from cubelet.lang.values.tensors import TensorValue

# Makes a value again, on the host, from the 32-bit words that the kernel recorded.
_Reader = Callable[[Iterator[int]], Dynamic]


class _Float(float):
    """Shows the digits of its own type, not those of the f64 that holds it."""

    shortest: str

    @classmethod
    def of(cls, number: np.generic) -> Self:
        self = cls(number.astype(np.float64))
        self.shortest = str(number) if isinstance(number, np.floating) else str(np.float32(self))
        return self

    def __repr__(self) -> str:
        return self.shortest


@dataclass(frozen=True, repr=False)
class Blank:
    """Stands for the number in some of a fault record's `words`, to make a message's template.

    `show` gives its text, from itself and a format.
    """

    words: tuple[int, ...]
    type: str
    show: Callable[[Blank, str], str]

    def joined(self, parts: Sequence[Blank], type: str) -> Blank:
        return Blank(tuple(part.words[0] for part in parts), type, self.show)

    def __format__(self, spec: str) -> str:
        return self.show(self, spec)

    def __repr__(self) -> str:
        return format(self)


class _Elements(list[Dynamic]):
    def __format__(self, spec: str) -> str:
        return f"[{', '.join(format(element, spec) for element in self)}]"


def _listed(field: Dynamic) -> Dynamic:
    """A record's field, with any array in it as nested lists."""
    if isinstance(field, TensorValue):
        shape = field._view.shape
    elif isinstance(field, Records):
        shape = field._views[0].shape[: field._rank]
    else:
        shape = ()
    return [_listed(field[k]) for k in range(integer(shape[0]) or 0)] if shape else field


@dataclass(frozen=True, repr=False)
class _Shown:
    """An object of which only the text is kept."""

    as_repr: str
    as_str: str | None = None

    def __repr__(self) -> str:
        return self.as_repr

    def __str__(self) -> str:
        return self.as_repr if self.as_str is None else self.as_str


def _refilled(
    like: dict[Dynamic, Dynamic], keys: Sequence[Dynamic], values: Sequence[Dynamic]
) -> Dynamic:
    filled = copy.copy(like)
    for key, value in zip(keys, values, strict=True):
        filled[key] = value
    return filled


class Text(Runtime):
    """What `function` will give for `arguments`, once their run-time values are known."""

    described = "text with run-time values in it"
    comparing = "it is put together after the launch, so compare the numbers themselves"

    def __init__(self, function: Callable[..., object], *arguments: Dynamic) -> None:
        self._words: list[Value] = []
        self._function, self._readers = function, [self._capture(a) for a in arguments]
        # A format that does not suit its value should fail now, not after the launch.
        str(function(*(read(itertools.repeat(0)) for read in self._readers)))

    def _render(self, words: Iterator[int]) -> str:
        """Never raises: the other lines, and the kernel's own fault, still have to be shown."""
        arguments = [read(words) for read in self._readers]
        try:
            return str(self._function(*arguments))
        except Exception as error:
            return f"<{type(error).__name__}: {error}>"

    def _example(self) -> object:
        return ""

    def __add__(self, other: Dynamic) -> Text:
        return Text(str.__add__, self, other)

    def __radd__(self, other: Dynamic) -> Text:
        return Text(str.__add__, other, self)

    def _all(self, values: Sequence[Dynamic], make: Callable[[list[Dynamic]], Dynamic]) -> _Reader:
        readers = [self._capture(value) for value in values]
        return lambda words: make([read(words) for read in readers])

    def _capture(self, value: Dynamic) -> _Reader:
        """Take `value` as it is now, since the kernel may go on to change it."""
        value = resolved(value)
        if isinstance(value, Unusable):
            value.refuse()
        if isinstance(value, Text):
            self._words += value._words
            return value._render
        if isinstance(value, Scalar):
            return self._number(value._value, value.dtype)
        if isinstance(value, Vector):
            return self._all(list(value), _Elements)
        if isinstance(value, Records) and not value._rank:
            return self._all(list(map(_listed, value)), lambda parts: _Shown(repr(tuple(parts))))
        if is_settled(value):
            return lambda words: value
        if isinstance(value, dict):
            like = copy.copy(value)
            return self._all(list(like.values()), lambda parts: _refilled(like, list(like), parts))
        if isinstance(value, ValuesView | ItemsView):
            return self._all(list(value), lambda parts: _Shown(f"{type(value).__name__}({parts})"))
        if (parts := fields(value)) is not None:
            return self._all(parts, lambda found: rebuild(value, found))
        if not is_static(value):
            raise CompileError(f"{describe(value)} cannot be shown as text", "show its elements")
        kept = value.copy() if isinstance(value, np.ndarray) else _Shown(repr(value), str(value))
        return lambda words: kept

    def _number(self, value: Value, dtype: DType) -> _Reader:
        type = value.type
        if type is not types.BOOL:
            value = emit(ops.BITCAST, value, type=types.unsigned(type.bits))
        shifts = range(0, type.bits, 32)
        for shift in shifts:
            part = emit(ops.SHR, value, const(value.type, shift)) if shift else value
            self._words.append(change_type(part, types.U32))

        def read(words: Iterator[int]) -> Dynamic:
            parts: list[Dynamic] = [next(words, 0) for _ in shifts]
            if isinstance(parts[0], Blank):
                return parts[0].joined(parts, str(dtype))
            bits = sum(part << shift for part, shift in zip(parts, shifts, strict=True))
            if dtype is dtypes.e2m1x2:
                pair = np.array([bits & 15, bits >> 4], np.uint8).view(dtypes.e2m1.dtype)
                return _Elements(map(_Float.of, pair))
            number = np.array([bits], f"u{type.size}").view(type.numpy)[0]
            return _Float.of(number) if type.is_float else number.item()

        return read
