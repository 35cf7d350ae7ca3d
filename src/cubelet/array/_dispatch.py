"""The quick way into the element-wise functions, since a small operation is all host time.

Only what has been done before, on real arrays and plain numbers, takes it.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from cubelet.array._array import Array, wrap
from cubelet.array._fusion.nodes import Map
from cubelet.array._operations import Operation, Signature
from cubelet.array._tape import record
from cubelet.errors import Error, hide_frames
from cubelet.lang.trace import Dynamic

Kernel: TypeAlias = Callable[..., Dynamic]
# Is given the operation and its operands, whenever the usual path does not serve.
Otherwise: TypeAlias = Callable[..., Array]
Binary: TypeAlias = Callable[[Dynamic, Dynamic], Array]

# A list is then an error. Were it declined, `==` would fall back on identity.
_OPERANDS = Array, numbers.Number, np.ndarray, np.generic, list, tuple
# For each binary function: its operator, and the one with the operands exchanged.
operators: dict[Binary, tuple[Binary, Binary]] = {}


def unary(
    kernel: Kernel,
    signature: Signature,
    otherwise: Otherwise = Operation.__call__,
    *,
    costly: bool = False,
) -> Callable[[Array], Array]:
    operation = Operation(kernel, signature, costly=costly)
    rules = operation.rules

    def apply(x: Array, /) -> Array:
        try:
            if type(x) is Array and (rule := rules.get((x._form,))):
                return wrap(rule[1], record(rule[0], (x._cell,)))
            return otherwise(operation, x)
        except Error as error:
            hide_frames(error)
            raise

    return apply


def binary(
    kernel: Kernel,
    signature: Signature,
    otherwise: Otherwise = Operation.__call__,
    *,
    costly: bool = False,
    kind: type[Map] = Map,
) -> Binary:
    operation = Operation(kernel, signature, costly=costly, kind=kind)
    function, declining = (_binary(operation, otherwise, declines) for declines in (False, True))
    operators[function] = declining, lambda x1, x2: declining(x2, x1)
    return function


def _binary(operation: Operation, otherwise: Otherwise, declines: bool) -> Binary:
    rules = operation.rules

    def apply(x1: Dynamic, x2: Dynamic, /) -> Dynamic:
        try:
            if type(x1) is Array:
                if type(x2) is Array:
                    if rule := rules.get((x1._form, x2._form)):
                        return wrap(rule[1], record(rule[0], (x1._cell, x2._cell)))
                elif rule := rules.get((x1._form, type(x2))):
                    _, low, high = rule[2][0]
                    if low <= x2 <= high:
                        return wrap(rule[1], record(rule[0], (x1._cell, x2)))
            elif type(x2) is Array and (rule := rules.get((type(x1), x2._form))):
                _, low, high = rule[2][0]
                if low <= x1 <= high:
                    return wrap(rule[1], record(rule[0], (x1, x2._cell)))
            if declines and not are_operands(x1, x2):
                return NotImplemented
            return otherwise(operation, x1, x2)
        except Error as error:
            hide_frames(error)
            raise

    return apply


def are_operands(x1: object, x2: object) -> bool:
    """Anything else gets its own turn at an operator."""
    return isinstance(x1, _OPERANDS) and isinstance(x2, _OPERANDS)
