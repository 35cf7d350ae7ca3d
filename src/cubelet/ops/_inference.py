"""Finds the types that a user's function returns, by tracing it as a kernel would."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable

import numpy as np

from cubelet.errors import CompileError
from cubelet.lang import dtypes
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic, intrinsic
from cubelet.lang.values.runtime import Scalar, describe
from cubelet.ops._operands import Operand
from cubelet.runtime.kernel import kernel
from cubelet.runtime.placement import place

Results = tuple[tuple[DType, ...], bool]

_latest: list[Results] = []
# By specialisation, which lasts only while nothing that the function read has changed.
_known: weakref.WeakKeyDictionary[object, Results] = weakref.WeakKeyDictionary()


def _type_of(value: Dynamic) -> DType:
    if isinstance(value, Scalar):
        return value.dtype
    if isinstance(value, np.generic):
        return dtypes.as_dtype(value.dtype)
    if isinstance(value, int | float):
        return dtypes.bool_ if isinstance(value, bool) else dtypes.promote([type(value)])
    raise CompileError(
        f"the function must return a number or a tuple of numbers, but it gives {describe(value)}"
    )


@intrinsic
def _note(returned: Dynamic) -> None:
    several = isinstance(returned, tuple) and len(returned) > 0
    _latest[:] = [(tuple(map(_type_of, returned if several else [returned])), several)]


@kernel
def _probe(function: Comptime[Callable[..., Dynamic]], beside: Tensor, values: Dynamic) -> None:
    _note(function(*values))


@functools.cache
def _stand_in(dtype: DType) -> Dynamic:
    return np.empty(0, dtype.dtype)


def result_types(function: Callable[..., Dynamic], beside: Operand, *values: Dynamic) -> Results:
    """The types of what it gives for these arguments, and whether that is a tuple.

    `beside` is a tensor of the launch, which decides the device and the default float.
    """
    with _probe._traced(place([beside.whole]), function, _stand_in(beside.dtype), values) as traced:
        return _known.setdefault(traced, _latest[0])
