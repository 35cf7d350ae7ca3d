"""Turns the text of an argument, such as `f32[:, ::1]`, into a value to compile a kernel for.

A kernel is specialised on what it can learn of a tensor's layout. So a sample has the worst layout
that its text allows: gaps, odd sizes, strides that run backwards and an odd address.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from cubelet.array._buffers import Buffer
from cubelet.devices import registry
from cubelet.devices.tensor import Borrowed
from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.structs import fields, rebuild
from cubelet.ops._planning import VECTOR_BYTES

ODD_SIZE = 3
# Samples lie this far apart, so that none overlaps another. No memory is behind them.
_SPACING = 1 << 40
_ANY, _UNIT = slice(None), slice(None, None, 1)


@dataclass(frozen=True)
class _Placeholder:
    """A number of a type, or when subscripted a tensor."""

    dtype: DType
    aligned: bool
    places: Iterator[int]

    def __getitem__(self, key: object) -> Buffer:
        axes = key if isinstance(key, tuple) else (key,)
        if any(axis not in (_ANY, _UNIT) for axis in axes) or axes.count(_UNIT) > 1:
            raise LaunchError(
                "each axis of a tensor is ':', and one may be '::1'", "write f32[:, ::1]"
            )
        aligned, size = self.aligned and _UNIT in axes, self.dtype.itemsize
        step = -VECTOR_BYTES * ODD_SIZE if aligned else -ODD_SIZE
        strides = tuple(1 if axis == _UNIT else step for axis in axes)
        address, device = next(self.places) + size * (not aligned), registry.open_device("check")
        layout = (ODD_SIZE,) * len(axes), strides
        return Buffer(device, self.dtype, *layout, Borrowed(None, address), address)


class Samples:
    """Evaluates expressions among a file's globals, where a bare type's name is a placeholder."""

    def __init__(self, scope: Mapping[str, object], *, aligned: bool) -> None:
        places = itertools.count(_SPACING, _SPACING)
        known = (each for each in vars(dtypes).values() if isinstance(each, DType))
        placeholders = {str(each): _Placeholder(each, aligned, places) for each in known}
        self._scope = {**scope, **placeholders}
        # What has been made for placeholders, by identity.
        self.unknown: dict[int, object] = {}

    def of(self, name: str, text: str) -> Dynamic:
        try:
            return self._filled(eval(text, self._scope))
        except LaunchError as error:
            raise LaunchError(f"in '{name}={text}': {error.message}", error.hint) from None
        except Exception as error:
            raise LaunchError(
                f"'{name}={text}' cannot be evaluated: {type(error).__name__}: {error}",
                "write i32 or f32[:, ::1], with no 'cb.', or else a Python expression",
            ) from None

    def _filled(self, value: Dynamic) -> Dynamic:
        if isinstance(value, _Placeholder):
            # Python makes a new object for an int of this size, so it can be told by identity.
            value = int("1000") if value.dtype is dtypes.index else value.dtype.dtype.type(1)
            self.unknown[id(value)] = value
        elif isinstance(value, Buffer):
            self.unknown[id(value)] = value
        elif (parts := fields(value)) is not None:
            return rebuild(value, list(map(self._filled, parts)))
        return value
