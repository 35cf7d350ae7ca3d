"""The types in which operations work.

Within a kind they are the Array API's. An integer array with a float array gives that float, as in
a kernel. Python's numbers are weak: they take the array's type unless they are of a higher kind.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from cubelet.array._errors import KindError
from cubelet.devices.device import Device
from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.ops._numbers import common_type, float_for, position_type

# An array's type, or the class of a Python number.
Kind: TypeAlias = DType | type


def default_integer(device: Device) -> DType:
    return position_type(device)


def as_float(dtype: DType, device: Device) -> DType:
    """A float's own type, or one that holds these integers if the device has it."""
    found = float_for(dtype)
    return found if found is dtype or device.supports(found) else dtypes.f32


def promoted(kinds: Sequence[Kind], device: Device) -> DType:
    strong = [kind for kind in kinds if isinstance(kind, DType)]
    any_float, any_int = (any(kind is weak for kind in kinds) for weak in (float, int))
    if dtypes.e2m1x2 in strong:
        raise KindError(f"each element of {dtypes.e2m1x2} is a pair", "dequantize it first")
    if not strong:
        return dtypes.f32 if any_float else default_integer(device) if any_int else dtypes.bool_
    try:
        found = common_type(*strong)
    except LaunchError as error:
        raise KindError(error.message, "convert one of them with astype") from None
    if any_float:
        return as_float(found, device)
    return default_integer(device) if any_int and found is dtypes.bool_ else found


def require_supported(device: Device, *types: DType) -> None:
    for dtype in types:
        if not device.supports(dtype):
            raise KindError(f"{device} has no {dtype}", "convert the array to a 32-bit type")
