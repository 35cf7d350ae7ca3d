"""Checks indices that come from data, on the host and in kernels that are otherwise unchecked."""

from __future__ import annotations

from cubelet.errors import KernelFault, LaunchError
from cubelet.lang import dtypes
from cubelet.lang.annotations import Tensor
from cubelet.lang.dtypes import u64
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, with_checks
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.positions import coords
from cubelet.ops._axes import by_stride
from cubelet.ops._launching import kernel_for
from cubelet.ops._operands import Operand, operand

_OUTSIDE = "index {} is out of range for axis {} of size {}"


def index_operand(value: Dynamic, name: str) -> Operand:
    found = operand(value, name)
    if not found.dtype.is_integer:
        raise LaunchError(f"'{name}' must hold integers, not {found.dtype}")
    return found


def empty_axis(axis: int) -> KernelFault:
    """No kernel runs on an empty axis, so each may fall back on position 0."""
    return KernelFault(f"every index is out of range for axis {axis} of size 0")


@func
def _require(inside: Dynamic, index: Dynamic, axis: int, size: int) -> None:
    assert inside, _OUTSIDE.format(index, axis, size)


@func
def is_inside(index: Dynamic, size: int) -> Dynamic:
    if index.dtype is dtypes.i64:
        return u64(index) < u64(size)
    return (index >= 0) & (index < size)


@func
def checked(index: Dynamic, size: int, axis: int, wraps: bool = False) -> tuple[Dynamic, Dynamic]:
    """The position and True, or else 0 and False after a fault. If it `wraps`, -1 is the last."""
    position = index + where(index < 0, size, 0) if wraps and index.dtype.is_signed else index
    inside = is_inside(position, size)
    with_checks(_require, inside, index, axis, size)
    return dtypes.index(where(inside, position, 0)), inside


def _check_all(index: Tensor, size: int, axis: int) -> None:
    checked(index[coords()], size, axis)


def check_all(index: Operand, size: int, axis: int) -> None:
    """A launch that only faults if an index is outside the axis."""
    distinct = index.permute(
        [k for k in by_stride(range(index.ndim), index.strides) if index.strides[k]]
    ).flattest()
    kernel_for(_check_all, (index.dtype, distinct.ndim)).over(distinct.shape)(
        distinct.value, size, axis
    )
