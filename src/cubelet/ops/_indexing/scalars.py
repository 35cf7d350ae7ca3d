"""Turns a number that the user gave into a scalar of a tensor's type."""

from __future__ import annotations

import contextlib

import numpy as np

from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic


def scalar_of(value: Dynamic, dtype: DType, name: str) -> Dynamic:
    """A float type rounds the number, and any other must hold it exactly."""
    number = value.item() if isinstance(value, np.generic) else value
    if not isinstance(number, int | float) or dtype is dtypes.e2m1x2:
        raise LaunchError(f"'{name}' must be a number that suits {dtype}, not {value!r}")
    with contextlib.suppress(OverflowError), np.errstate(over="ignore"):
        if dtype.is_float:
            return np.asarray(float(number)).astype(dtype.dtype)[()]
        if dtype.min <= number <= dtype.max and number == int(number):
            return dtype.dtype.type(number)
    raise LaunchError(f"'{name}' is {value!r}, which {dtype} cannot hold")
