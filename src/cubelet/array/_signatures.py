"""The types to which each family of element-wise functions casts its operands and its result."""

from __future__ import annotations

from collections.abc import Sequence

from cubelet.array._errors import KindError
from cubelet.array._promotion import Kind, as_float, promoted
from cubelet.devices.device import Device
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.ops._numbers import working_type

Types = tuple[Sequence[DType], DType]


def numeric(kinds: Sequence[Kind], device: Device) -> Types:
    dtype = promoted(kinds, device)
    return [working_type(dtype)] * len(kinds), dtype


def signed(kinds: Sequence[Kind], device: Device) -> Types:
    if promoted(kinds, device) is dtypes.bool_:
        raise KindError("this takes numbers, not bools", "use ^ or ~, or convert them with astype")
    return numeric(kinds, device)


def floating(kinds: Sequence[Kind], device: Device) -> Types:
    dtype = as_float(promoted(kinds, device), device)
    return [working_type(dtype)] * len(kinds), dtype


def floating_as_stored(kinds: Sequence[Kind], device: Device) -> Types:
    """As `floating`, for a function that must see whether its floats have 16 bits."""
    casts, dtype = floating(kinds, device)
    return [dtype] * len(kinds) if dtype.itemsize == 2 else casts, dtype


def stepping(kinds: Sequence[Kind], device: Device) -> Types:
    """For what looks at the bits of floats."""
    dtype = floating(kinds, device)[1]
    if dtype not in (dtypes.f16, dtypes.bf16, dtypes.f32, dtypes.f64):
        raise KindError(f"this takes f16, bf16, f32 or f64, not {dtype}")
    return [dtype] * len(kinds), dtype


def of_parts(kinds: Sequence[Kind], device: Device) -> Types:
    """For the parts of complex numbers."""
    casts = floating(kinds, device)[0]
    return casts, casts[0]


def integral(kinds: Sequence[Kind], device: Device) -> Types:
    if (dtype := promoted(kinds, device)).is_float:
        raise KindError(f"this takes integers or bools, not {dtype}")
    return [dtype] * len(kinds), dtype


def comparing(kinds: Sequence[Kind], device: Device) -> Types:
    """Integers are compared by their true values, and with floats in a type that holds them."""
    whole = [kind for kind in kinds if isinstance(kind, DType) and kind.is_integer]
    if len(whole) == len(kinds):
        return whole, dtypes.bool_
    if (dtype := promoted(kinds, device)).is_float and whole:
        dtype = promoted([working_type(dtype), as_float(whole[0], device)], device)
    return [dtype] * len(kinds), dtypes.bool_


def testing(kinds: Sequence[Kind], device: Device) -> Types:
    """An integer is finite, and has the sign of its float."""
    dtype = promoted(kinds, device)
    return [dtypes.f64 if dtype is dtypes.f64 else dtypes.f32] * len(kinds), dtypes.bool_


def logical(kinds: Sequence[Kind], device: Device) -> Types:
    return [dtypes.bool_] * len(kinds), dtypes.bool_


def choosing(kinds: Sequence[Kind], device: Device) -> Types:
    dtype = promoted(kinds[1:], device)
    return [dtypes.bool_, dtype, dtype], dtype
