"""The annotations that a kernel's parameters, and the fields of its structs, may carry."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, get_args, get_origin

from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.tensors import TensorValue


@dataclass(frozen=True)
class TensorOf:
    dtype: DType | None


@dataclass(frozen=True)
class CompileTime:
    cls: object


Annotation: TypeAlias = TensorOf | CompileTime | DType | type[int] | type[float] | None

if TYPE_CHECKING:
    # Checkers bring this module with them. A bare `Comptime` takes any value.
    from typing_extensions import TypeVar

    T = TypeVar("T", default=Dynamic)
    Comptime: TypeAlias = Annotated[T, CompileTime]
    # What a tensor offers depends on its rank and type, which only a launch supplies.
    Tensor: TypeAlias = Any
else:

    class Comptime:
        """`Comptime` or `Comptime[T]`: the argument is a compile-time value."""

        __module__ = "cubelet"

        def __class_getitem__(cls, item):
            return Annotated[cls, CompileTime(item)]

    class _TensorType(type):
        def __instancecheck__(cls, value):
            return isinstance(value, TensorValue)

    class Tensor(metaclass=_TensorType):
        """`Tensor` or `Tensor[dtype]`: the argument is a tensor."""

        __module__ = "cubelet"

        def __class_getitem__(cls, dtype):
            return Annotated[cls, TensorOf(dtypes.as_dtype(dtype))]


def interpret(annotation: Dynamic, scope: Mapping[str, object]) -> Annotation:
    """What an annotation says, if it is one of ours. A string is evaluated in `scope`.

    Raises NameError if the string names one of ours but cannot be evaluated.
    """
    for _ in range(2):
        if isinstance(annotation, str):
            try:
                annotation = eval(annotation, {}, scope)
            except (NameError, AttributeError, SyntaxError, TypeError):
                if re.match(r"(\w+\.)?Comptime\b", annotation):
                    return CompileTime(None)
                if re.match(r"(\w+\.)?Tensor\[|(cb|cubelet)\.", annotation):
                    raise NameError(annotation) from None
                return None
    origin: object = get_origin(annotation)
    if origin is Annotated:
        marks = [mark for mark in get_args(annotation) if isinstance(mark, TensorOf | CompileTime)]
        return marks[0] if marks else interpret(get_args(annotation)[0], scope)
    if annotation is Comptime or annotation is Tensor:
        return CompileTime(None) if annotation is Comptime else TensorOf(None)
    if annotation is bool:
        return dtypes.bool_
    if isinstance(annotation, DType) or annotation is int or annotation is float:
        known: Annotation = annotation
        return known
    return None
