"""Scalars and vectors: the objects that stand for a unit's numbers while a kernel compiles."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NoReturn

import numpy as np

from cubelet import pickles
from cubelet.errors import CompileError
from cubelet.ir.nodes import Const, Value
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic, tracing

VECTOR_LENGTHS = (1, 2, 3, 4, 8, 16)

# Filled by `arithmetic`, which is written in terms of the classes here.
OPERATORS: dict[str, Callable[..., Dynamic]] = {}


class Runtime:
    """A value that exists only when the kernel runs. It refuses whatever needs it sooner."""

    __slots__ = ()
    __array_ufunc__ = None
    described: ClassVar[str] = "a run-time value"
    comparing: ClassVar[str] = "compare numbers instead"

    def _not_yet(self, *_: object, **__: object) -> NoReturn:
        raise CompileError(
            f"{describe(self)} stands where a compile-time value is needed",
            "use a literal, a global, or an argument annotated with cb.Comptime",
        )

    __array__ = __format__ = __str__ = _not_yet

    def __bool__(self) -> bool:
        return self._not_yet()

    def __hash__(self) -> int:
        return self._not_yet()

    def __eq__(self, other: object) -> Dynamic:
        raise CompileError(f"{describe(self)} cannot be compared", self.comparing)

    def __repr__(self) -> str:
        if tracing():
            # Plain Python is making text of an object that holds this one.
            raise CompileError(
                f"{describe(self)} cannot be shown from inside this object",
                "put it in a tuple, a list, a dict or a struct",
            )
        return f"<{describe(self)}>"

    def _example(self) -> object:
        """An object of the class that this would have in plain Python."""
        return self


@dataclass(frozen=True, eq=False)
class Unusable:
    """Stands for a value that paths disagree on. It is an error only if the kernel reads it."""

    problem: str
    hint: str | None = None

    def refuse(self) -> NoReturn:
        raise CompileError(self.problem, self.hint)


def _operator(name: str, reflected: bool = False) -> Callable[[Dynamic, Dynamic], Dynamic]:
    def method(self: Dynamic, other: Dynamic) -> Dynamic:
        return OPERATORS[name](other, self) if reflected else OPERATORS[name](self, other)

    return method


class Numeric(Runtime):
    __slots__ = ()

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __divmod__, __rdivmod__ = _operator("divmod"), _operator("divmod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("lshift"), _operator("lshift", True)
    __rshift__, __rrshift__ = _operator("rshift"), _operator("rshift", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __hash__ = Runtime.__hash__

    def __eq__(self, other: object) -> Dynamic:
        return OPERATORS["eq"](self, other)

    def __ne__(self, other: object) -> Dynamic:
        return OPERATORS["ne"](self, other)

    def __neg__(self) -> Dynamic:
        return OPERATORS["neg"](self)

    def __pos__(self) -> Dynamic:
        return OPERATORS["pos"](self)

    def __abs__(self) -> Dynamic:
        return OPERATORS["abs"](self)

    def __invert__(self) -> Dynamic:
        return OPERATORS["invert"](self)


class Scalar(Numeric):
    """One number per unit.

    A `provisional` scalar is a Python number that a loop changes, while the loop's types are
    still being found. It is as weak as that number, and no IR that is kept mentions it.
    """

    __slots__ = ("_provisional", "_value", "dtype")

    def __init__(self, value: Value, dtype: DType, provisional: bool = False) -> None:
        self._value = value
        self.dtype = dtype
        self._provisional = provisional

    def _example(self) -> object:
        return 0.0 if self.dtype.is_float else 0 if self.dtype.is_integer else False

    def __bool__(self) -> bool:
        return bool(self._value.number) if isinstance(self._value, Const) else self._not_yet()

    def __index__(self) -> int:
        if isinstance(self._value, Const) and not self.dtype.is_float:
            return int(self._value.number)
        self._not_yet()

    def __float__(self) -> float:
        return float(self._value.number) if isinstance(self._value, Const) else self._not_yet()


class Vector(Numeric):
    """A few scalars of one type."""

    __slots__ = ("_items", "dtype")

    def __init__(self, items: Sequence[Scalar]) -> None:
        if len(items) not in VECTOR_LENGTHS:
            raise CompileError(f"a vector holds 2, 3, 4, 8 or 16 elements, not {len(items)}")
        self._items = tuple(items)
        self.dtype = items[0].dtype

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Scalar]:
        return iter(self._items)

    def __getitem__(self, position: int) -> Scalar:
        return self._items[position]

    def __bool__(self) -> bool:
        raise CompileError(
            "a vector is neither true nor false", "use any(v) or all(v), or cb.where(v, a, b)"
        )


class Collective:
    """A struct of many numbers, to each of which a function of numbers applies."""

    def _apply(self, function: Callable[..., Dynamic], operands: Sequence[Dynamic]) -> Dynamic:
        raise NotImplementedError


class Deferred(Numeric):
    """A name such as `cb.UNIT_POS`, whose value depends on the kernel that reads it."""

    __slots__ = ("_name", "_read")

    def __init__(self, name: str, read: Callable[[], Dynamic]) -> None:
        self._name = name
        self._read = read

    def __repr__(self) -> str:
        return f"cb.{self._name}"

    def __reduce__(self) -> pickles.Reduced:
        return pickles.reduced("import", "cubelet", self._name)

    def __index__(self) -> int:
        return int(self._read().__index__())


def resolved(value: Dynamic) -> Dynamic:
    return value._read() if type(value) is Deferred else value


def example(value: object) -> object:
    """What to ask about the class of `value`."""
    return value._example() if isinstance(value, Runtime) else value


def is_number(value: object) -> bool:
    if isinstance(value, Scalar | int | float | np.number | np.bool_ | Deferred):
        return True
    return isinstance(value, np.generic) and dtypes.find_dtype(value.dtype) is not None


def kind_of(value: object) -> DType | type:
    """A number's type, or `int` or `float` for a weak one."""
    if isinstance(value, Scalar):
        return (float if value.dtype.is_float else int) if value._provisional else value.dtype
    if isinstance(value, np.generic) and (dtype := dtypes.find_dtype(value.dtype)):
        return dtype
    if isinstance(value, bool):
        return dtypes.bool_
    if isinstance(value, int | float):
        return int if isinstance(value, int) else float
    if isinstance(value, Unusable):
        value.refuse()
    hint = (
        "index it to get an element"
        if hasattr(value, "shape") or isinstance(value, tuple | list)
        else None
    )
    raise CompileError(f"expected a number, but this is {describe(value)}", hint)


def is_provisional(values: Sequence[object]) -> bool:
    """Whether what is computed from these is provisional too."""
    return any(isinstance(v, Scalar) and v._provisional for v in values) and not any(
        isinstance(kind_of(v), DType) for v in values
    )


def describe(value: object) -> str:
    if isinstance(value, Scalar):
        return f"a run-time {value.dtype}"
    if isinstance(value, Vector):
        return f"a vector of {len(value)} {value.dtype}"
    if isinstance(value, Runtime):
        return value.described
    if value is None or isinstance(value, bool | int | float | str | DType):
        return repr(value)
    name = "NumPy array" if type(value) is np.ndarray else type(value).__name__
    if type(value) in (tuple, list) and isinstance(value, tuple | list):
        return f"a {name} of {len(value)}"
    return f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"


def per_element(function: Callable[..., Dynamic]) -> Callable[..., Dynamic]:
    """Extend a function of scalars to vectors, among which a scalar broadcasts."""

    @functools.wraps(function)
    def apply(*arguments: Dynamic, **options: Dynamic) -> Dynamic:
        operands = [resolved(argument) for argument in arguments]
        for operand in operands:
            if isinstance(operand, Collective):
                return operand._apply(functools.partial(function, **options), operands)
        lengths = {len(operand) for operand in operands if isinstance(operand, Vector)}
        if not lengths:
            return function(*operands, **options)
        if len(lengths) > 1:
            raise CompileError(f"vectors of {min(lengths)} and {max(lengths)} elements do not mix")
        return Vector(
            [
                function(*(v[k] if isinstance(v, Vector) else v for v in operands), **options)
                for k in range(lengths.pop())
            ]
        )

    return apply
