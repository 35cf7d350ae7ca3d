"""The one gather kernel: each element of the result is read from a place that indices give."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from cubelet.devices.device import Device
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.positions import ABSOLUTE_POS, coords
from cubelet.ops._axes import Shape, by_stride, divisors, merged, unravel
from cubelet.ops._indices import checked, empty_axis
from cubelet.ops._launching import kernel_for
from cubelet.ops._operands import Operand
from cubelet.ops._planning import interned
from cubelet.std.division import FastDivmod


@dataclass(frozen=True)
class _Axes:
    """Those of the launch along which the table, and the indices, change.

    The compiler can then see that a row has one index, and copies it in vectors.
    """

    table: tuple[int, ...]
    indices: tuple[int, ...]


@func
def _picked(at: tuple[Dynamic, ...], axes: tuple[int, ...]) -> tuple[Dynamic, ...]:
    return tuple(at[axis] for axis in axes)


def _gather(
    out: Tensor,
    table: Tensor,
    indices: tuple[Tensor, ...],
    sizes: tuple[FastDivmod | None, ...],
    first_axis: int,
    axes: Comptime[_Axes],
    wraps: Comptime[bool],
) -> None:
    at = unravel(ABSOLUTE_POS, sizes) if sizes else coords()
    positions = [
        checked(index[_picked(at, axes.indices)], table.shape[k], first_axis + k, wraps)[0]
        for k, index in enumerate(indices)
    ]
    out[at] = table[(*positions, *_picked(at, axes.table))]


@functools.lru_cache(maxsize=1024)
def _arrange(shape: Shape, strides: tuple[Shape, ...]) -> tuple[Shape, list[Shape], _Axes]:
    order = by_stride(range(len(shape)), strides[0])
    sizes, steps = merged([shape[k] for k in order], [[each[k] for k in order] for each in strides])
    sizes, steps = sizes or (1,), [step or (0,) for step in steps]
    changing = (
        tuple(k for k in range(len(sizes)) if any(step[k] for step in group))
        for group in (steps[1:2], steps[2:])
    )
    return sizes, steps, interned(_Axes(*changing))


def gather_into(
    out: Operand,
    table: Operand,
    indices: Sequence[Operand],
    first_axis: int,
    device: Device,
    *,
    wraps: bool = False,
) -> None:
    """`out[p] = table[indices[0][p], indices[1][p], ..., *p]`.

    The indices broadcast, as do the table's other axes. A fault counts the indexed axes from
    `first_axis`.
    """
    if not out.size:
        return
    count = len(indices)
    if 0 in table.shape[:count]:
        raise empty_axis(first_axis + table.shape.index(0))
    rest = table.permute(range(count, table.ndim)).broadcast(out.shape)
    strides = out.strides, rest.strides, *(index.broadcast(out.shape).strides for index in indices)
    sizes, (out_steps, table_steps, *index_steps), axes = _arrange(out.shape, strides)
    table = table.strided(
        table.shape[:count] + _picked(sizes, axes.table),
        table.strides[:count] + _picked(table_steps, axes.table),
    )
    layouts = [(_picked(sizes, axes.indices), _picked(step, axes.indices)) for step in index_steps]
    # A register stays within a row, so rows that cannot fill one are run together.
    flat = device.is_simd and len(sizes) > 1 and sizes[-1] < device.plane_dim
    kind = axes, len(sizes), flat, wraps, count, table.dtype, indices[0].dtype
    kernel_for(_gather, kind).over(math.prod(sizes) if flat else sizes)(
        out.strided(sizes, out_steps).value,
        table.value,
        tuple(index.strided(*layout).value for index, layout in zip(indices, layouts, strict=True)),
        divisors(sizes) if flat else (),
        first_axis,
        axes,
        wraps,
    )
