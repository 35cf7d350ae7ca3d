"""Copies between operands, in tiles where the two run along different axes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cubelet.lang.dtypes import DType
from cubelet.ops import _transposing
from cubelet.ops._map import map_into
from cubelet.ops._operands import Operand


def copy_into(target: Operand, source: Operand) -> Operand:
    """The source broadcasts and is cast. The two must not overlap."""
    source = source.broadcast(target.shape)
    if not _transposing.tiled_copy(target, source):
        map_into(_transposing.converted, target, source, target.dtype)
    return target


def fill(target: Operand, value: float) -> Operand:
    """The caller has checked that the target's type holds the value."""
    map_into(
        _transposing.converted,
        target,
        np.asarray(value).astype(target.dtype.dtype)[()],
        target.dtype,
    )
    return target


def contiguous(x: Operand, dtype: DType | None = None) -> Operand:
    """`x` itself, if it is contiguous and has the type."""
    suits = x.is_contiguous and dtype in (None, x.dtype)
    return x if suits else copy_into(x.new(x.shape, dtype), x)


def reshaped(x: Operand, shape: Sequence[int]) -> Operand:
    """A view if there is one, and otherwise a copy."""
    found = x.view(shape) or contiguous(x).view(shape)
    assert found is not None
    return found
