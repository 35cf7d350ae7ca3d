"""Checks the types and the plain numbers that operations are given."""

from __future__ import annotations

import math
import numbers

import numpy as np

from cubelet.devices.device import Device
from cubelet.errors import CompileError, LaunchError
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.runtime import describe
from cubelet.ops._operands import Operand, operand


def element_type(dtype: object) -> DType:
    if isinstance(dtype, str) and dtype in ("i8", "u8"):
        raise LaunchError(
            f"{dtype!r} is ambiguous: NumPy counts bytes, and Cubelet counts bits",
            f"write cb.{dtype} or cb.{dtype[0]}64",
        )
    found = dtypes.find_dtype(dtype)
    if found is None:
        raise LaunchError(
            f"{dtype!r} is not a type that an array can hold", "use one such as cb.f32"
        )
    return dtypes.i64 if found is dtypes.index else found


def require_dtype(spec: Dynamic, default: DType | None = None) -> DType:
    found = default if spec is None and default is not None else element_type(spec)
    if found is dtypes.e2m1x2:
        raise LaunchError(f"{found} is not a number type, but a pair", "use ops.quantize")
    return found


def numeric(value: Dynamic, name: str) -> Operand:
    """A tensor that has one number in each element."""
    x = operand(value, name)
    if x.dtype is dtypes.e2m1x2:
        raise LaunchError(f"'{name}' holds pairs of {x.dtype}", "dequantize it first")
    return x


def floating(value: Dynamic, name: str) -> Operand:
    x = numeric(value, name)
    if not x.dtype.is_float:
        raise LaunchError(f"'{name}' must hold floats, not {x.dtype}", "use ops.astype first")
    return x


def is_number(value: object) -> bool:
    if isinstance(value, np.generic):
        return dtypes.find_dtype(value.dtype) not in (None, dtypes.e2m1x2)
    return isinstance(value, numbers.Real)


def scalar(value: Dynamic, dtype: DType, name: str) -> Dynamic:
    """A number as a kernel's argument of this type. Floats round, but integers must fit."""
    if dtype is dtypes.e2m1x2:
        raise LaunchError(f"'{name}' cannot be one number, as each element of {dtype} is a pair")
    if not is_number(value):
        raise LaunchError(f"'{name}' must be a number, but it is {describe(value)}")
    number = value.item() if isinstance(value, np.generic) else value
    if not dtype.is_float and not (dtype.min <= number <= dtype.max and number == int(number)):
        raise LaunchError(f"'{name}' is {value!r}, which {dtype} cannot hold")
    try:
        with np.errstate(over="ignore"):
            found = dtype.dtype.type(float(number) if dtype.is_float else int(number))
    except OverflowError:
        raise LaunchError(f"'{name}' is an int too large to convert to a float") from None
    if math.isnan(found) != math.isnan(number):
        raise LaunchError(f"'{name}' is {value!r}, which {dtype} cannot hold")
    return found


def common_type(*kinds: DType) -> DType:
    """As in a kernel, except that signed and unsigned integers meet in a wider type."""
    if all(not kind.is_float for kind in kinds):
        found = np.result_type(*(kind.dtype for kind in kinds))
        if found.kind != "f":
            return dtypes.as_dtype(found)
    try:
        return dtypes.promote(kinds)
    except CompileError as error:
        raise LaunchError(error.message, "convert one of them with ops.astype") from None


def working_type(dtype: DType) -> DType:
    """Narrow floats are computed in f32. Integers keep their type, and so how they wrap."""
    return dtypes.f32 if dtype.is_float and dtype is not dtypes.f64 else dtype


def float_for(dtype: DType) -> DType:
    """The type of a mean or the like: a float's own, or one that suits the integers."""
    return dtype if dtype.is_float else dtypes.f32 if dtype.itemsize < 4 else dtypes.f64


def position_type(device: Device) -> DType:
    """The type in which results give positions."""
    return dtypes.i64 if device.supports(dtypes.i64) else dtypes.i32


def count_type(most: int) -> DType:
    """The type that counts up to this. Not every device has 64 bits, and they are slower."""
    return dtypes.i32 if most <= dtypes.i32.max else dtypes.i64
