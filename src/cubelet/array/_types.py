"""Data types: what they hold, how they meet, and conversion between them."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import ml_dtypes
import numpy as np

from cubelet.array import _conversion
from cubelet.array._array import Array
from cubelet.array._complex import joined
from cubelet.array._elementwise import not_equal
from cubelet.array._errors import KindError, ShapeError, public
from cubelet.array._forms import fresh
from cubelet.array._operations import any_array, converted, copied
from cubelet.array._pairs import Complex, ComplexType, complex_of, find_complex, paired, parts
from cubelet.array._promotion import Kind, as_float, promoted
from cubelet.array._remembering import remembered
from cubelet.devices.device import Device
from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.ops._numbers import require_dtype
from cubelet.runtime import placement

Element: TypeAlias = DType | ComplexType

_KINDS: dict[str, Callable[[Element], bool]] = {
    "bool": lambda dtype: dtype is dtypes.bool_,
    "signed integer": lambda dtype: part_of(dtype).is_integer and part_of(dtype).is_signed,
    "unsigned integer": lambda dtype: part_of(dtype).is_integer and not part_of(dtype).is_signed,
    "integral": lambda dtype: part_of(dtype).is_integer,
    "real floating": lambda dtype: isinstance(dtype, DType) and dtype.is_float,
    "complex floating": lambda dtype: isinstance(dtype, ComplexType),
    "numeric": lambda dtype: dtype is not dtypes.bool_,
}


def element(spec: Dynamic) -> Element:
    try:
        return find_complex(spec) or require_dtype(spec)
    except LaunchError as error:
        raise KindError(error.message, error.hint) from None


def part_of(dtype: Element) -> DType:
    return dtype.part if isinstance(dtype, ComplexType) else dtype


def _type_of(given: Dynamic) -> Element:
    return given.dtype if isinstance(given, Array) else element(given)


def cast(x: Array, dtype: Element) -> Array:
    """`x` itself if it has the type."""
    if x.dtype is dtype:
        return x
    if isinstance(dtype, ComplexType):
        found = [converted(part, dtype.part) for part in parts(x)]
        return paired(*found) if len(found) == 2 else joined(copy_of(found[0]), 0.0)
    if not isinstance(x, Complex):
        return converted(x, dtype)
    if dtype is not dtypes.bool_:
        raise KindError(f"complex numbers cannot become {dtype}", "take real(x) or abs(x) first")
    return not_equal(x, 0)


def copy_of(x: Array) -> Array:
    if type(x) is Array:
        return copied(x, fresh(x.device, x.dtype, x.shape))
    return paired(*map(copy_of, parts(x)))


@remembered
def astype(
    x: Array, dtype: Dynamic, /, *, copy: bool = True, device: Device | str | None = None
) -> Array:
    """It converts as a cast in a kernel does, so a float that an integer cannot hold saturates."""
    wanted = element(dtype)
    if device is not None and placement.device(device) is not any_array(x).device:
        if x.device.supports(x._form.dtype) and x.device.supports(part_of(wanted)):
            x = cast(x, wanted)
        return _conversion.asarray(x, wanted, device, copy=True)
    found = cast(any_array(x), wanted)
    return copy_of(x) if found is x and copy else found


@public
def can_cast(from_: Dynamic, to: Dynamic, /) -> bool:
    """Whether NumPy calls the conversion safe."""
    return bool(np.can_cast(_type_of(from_).dtype, element(to).dtype))


@public
def isdtype(dtype: Dynamic, kind: Dynamic) -> bool:
    """`kind` is a type, the name of a family such as "integral", or a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return element(dtype) is element(kind)
    if kind not in _KINDS:
        raise ShapeError(f"{kind!r} is not a kind of type", f"use one of {', '.join(_KINDS)}")
    return _KINDS[kind](element(dtype))


@public
def result_type(*arrays_and_dtypes: Dynamic) -> Element:
    """The type in which arrays, types and Python's numbers meet."""
    given = [x.dtype if isinstance(x, np.generic) else x for x in arrays_and_dtypes]
    weak = [x for x in given if isinstance(x, numbers.Number)]
    strong = [_type_of(x) for x in given if not isinstance(x, numbers.Number)]
    if not arrays_and_dtypes:
        raise ShapeError("there are no arrays, types or numbers to meet")
    device = next((x.device for x in arrays_and_dtypes if isinstance(x, Array)), None)
    device, classes = device or placement.device(None), list(map(class_of, weak))
    kinds: list[Kind] = [*map(part_of, strong), *(float if c is complex else c for c in classes)]
    found = promoted(kinds, device)
    if complex in classes or any(isinstance(dtype, ComplexType) for dtype in strong):
        return complex_of(as_float(found, device))
    return found


def class_of(number: object) -> type:
    """Python's own class for such a number."""
    if type(number) in (bool, int, float, complex):
        return type(number)
    if isinstance(number, bool | np.bool_):
        return bool
    for family, found in (numbers.Integral, int), (numbers.Real, float), (numbers.Complex, complex):
        if isinstance(number, family):
            return found
    if isinstance(number, np.generic) and dtypes.find_dtype(number.dtype) is not None:
        return float
    raise KindError(f"{number!r} is not a number")


@dataclass(frozen=True)
class FloatLimits:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntegerLimits:
    bits: int
    max: int
    min: int
    dtype: DType


@public
def finfo(type: Dynamic, /) -> FloatLimits:
    """For a complex type, those of its parts."""
    if not (dtype := part_of(_type_of(type))).is_float:
        raise ShapeError(f"{dtype} is not a type of floats", "use iinfo")
    describe: Callable[..., np.finfo[np.float32]] = ml_dtypes.finfo
    known = describe(dtype.dtype)
    eps = 2.0**-10 if dtype is dtypes.tf32 else float(known.eps)
    return FloatLimits(known.bits, eps, dtype.max, dtype.min, float(known.smallest_normal), dtype)


@public
def iinfo(type: Dynamic, /) -> IntegerLimits:
    """The width and the range of a type of integers."""
    if not (dtype := part_of(_type_of(type))).is_integer:
        raise ShapeError(f"{_type_of(type)} is not a type of integers", "use finfo")
    return IntegerLimits(8 * dtype.itemsize, int(dtype.max), int(dtype.min), dtype)
