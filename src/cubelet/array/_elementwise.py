"""The element-wise functions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from cubelet.array import _kernels
from cubelet.array._array import Array, wrap
from cubelet.array._errors import KindError
from cubelet.array._operations import Operation, Signature
from cubelet.array._promotion import Kind, as_float, promoted
from cubelet.array._tape import record
from cubelet.devices.device import Device
from cubelet.errors import Error, hide_frames
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.lang.values import arithmetic
from cubelet.ops._numbers import working_type
from cubelet.std import floats, maths

Types = tuple[Sequence[DType], DType]


def numeric(kinds: Sequence[Kind], device: Device) -> Types:
    dtype = promoted(kinds, device)
    return [working_type(dtype)] * len(kinds), dtype


def floating(kinds: Sequence[Kind], device: Device) -> Types:
    dtype = as_float(promoted(kinds, device), device)
    return [working_type(dtype)] * len(kinds), dtype


def integral(kinds: Sequence[Kind], device: Device) -> Types:
    if (dtype := promoted(kinds, device)).is_float:
        raise KindError(f"this takes integers or bools, not {dtype}")
    return [dtype] * len(kinds), dtype


def comparing(kinds: Sequence[Kind], device: Device) -> Types:
    return [promoted(kinds, device)] * len(kinds), dtypes.bool_


def logical(kinds: Sequence[Kind], device: Device) -> Types:
    return [dtypes.bool_] * len(kinds), dtypes.bool_


def choosing(kinds: Sequence[Kind], device: Device) -> Types:
    dtype = promoted(kinds[1:], device)
    return [dtypes.bool_, dtype, dtype], dtype


def unary(
    function: Callable[..., Dynamic], signature: Signature, *, costly: bool = False
) -> Callable[[Array], Array]:
    operation = Operation(function, signature, costly=costly)
    rules = operation.rules

    def apply(x: Array, /) -> Array:
        try:
            if type(x) is Array and (rule := rules.get((x._form,))):
                return wrap(rule[1], record(rule[0], (x._cell,)))
            return operation(x)
        except Error as error:
            hide_frames(error)
            raise

    return apply


def binary(
    function: Callable[..., Dynamic], signature: Signature, *, costly: bool = False
) -> Callable[[Dynamic, Dynamic], Array]:
    """The usual operands take a path with no loops, since a small operation is all host time."""
    operation = Operation(function, signature, costly=costly)
    rules = operation.rules

    def apply(x1: Dynamic, x2: Dynamic, /) -> Array:
        try:
            if type(x1) is Array:
                if type(x2) is Array:
                    if rule := rules.get((x1._form, x2._form)):
                        return wrap(rule[1], record(rule[0], (x1._cell, x2._cell)))
                elif (rule := rules.get((x1._form, type(x2)))) and rule[2][0][1] <= x2 <= rule[2][
                    0
                ][2]:
                    return wrap(rule[1], record(rule[0], (x1._cell, x2)))
            elif type(x2) is Array and (rule := rules.get((type(x1), x2._form))):
                if rule[2][0][1] <= x1 <= rule[2][0][2]:
                    return wrap(rule[1], record(rule[0], (x1, x2._cell)))
            return operation(x1, x2)
        except Error as error:
            hide_frames(error)
            raise

    return apply


abs = unary(floats.abs, numeric)
negative = unary(operator.neg, numeric)
square = unary(floats.square, numeric)
sqrt = unary(floats.sqrt, floating)
exp = unary(maths.exp, floating, costly=True)
log = unary(maths.log, floating, costly=True)
sin = unary(maths.sin, floating, costly=True)
tanh = unary(maths.tanh, floating, costly=True)
bitwise_invert = unary(operator.invert, integral)
add = binary(operator.add, numeric)
subtract = binary(operator.sub, numeric)
multiply = binary(operator.mul, numeric)
divide = binary(operator.truediv, floating)
floor_divide = binary(_kernels.floor_divide, numeric, costly=True)
remainder = binary(_kernels.remainder, numeric, costly=True)
maximum = binary(arithmetic.maximum, numeric)
minimum = binary(arithmetic.minimum, numeric)
bitwise_and = binary(operator.and_, integral)
bitwise_or = binary(operator.or_, integral)
equal = binary(operator.eq, comparing)
not_equal = binary(operator.ne, comparing)
less = binary(operator.lt, comparing)
less_equal = binary(operator.le, comparing)
greater = binary(operator.gt, comparing)
greater_equal = binary(operator.ge, comparing)
_power = binary(_kernels.power, numeric, costly=True)
_power_of_number = binary(_kernels.power_of_number, numeric, costly=True)
_where = Operation(arithmetic.where, choosing)


def pow(x1: Dynamic, x2: Dynamic, /) -> Array:
    return _power(x1, x2) if isinstance(x2, Array) else _power_of_number(x1, x2)


def where(condition: Array, x1: Dynamic, x2: Dynamic, /) -> Array:
    return _where(condition, x1, x2)
