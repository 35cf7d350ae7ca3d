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
from cubelet.ops._axes import Shape, by_stride, divisors, merged, own_place
from cubelet.ops._indices import checked, empty_axis
from cubelet.ops._launching import kernel_for
from cubelet.ops._operands import Operand
from cubelet.ops._planning import SIMD_ROW, interned
from cubelet.runtime.dlpack import packed
from cubelet.std.division import FastDivmod

# A register stays within a row. Where it gathers anyway, shorter rows than this are run as one.
_SHORT_REGISTERS = 4


@dataclass(frozen=True)
class _Axes:
    """Those of `own_place` along which the result, the table and the indices change.

    The compiler can then see that a row has one index, and copies it in vectors.
    """

    out: tuple[int, ...]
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
    at = own_place(sizes)
    positions = [
        checked(index[_picked(at, axes.indices)], table.shape[k], first_axis + k, wraps)[0]
        for k, index in enumerate(indices)
    ]
    out[_picked(at, axes.out)] = table[(*positions, *_picked(at, axes.table))]


@functools.lru_cache(maxsize=1024)
def _arrange(
    shape: Shape, strides: tuple[Shape, ...], lanes: int
) -> tuple[Shape, bool, list[tuple[Shape, Shape]], _Axes]:
    """The launch's shape, whether that is run as one axis, and each tensor's sizes and strides.

    `lanes` are those of a CPU's register, and 0 on a GPU.
    """
    order = by_stride(range(len(shape)), strides[0])
    sizes, steps = merged([shape[k] for k in order], [[each[k] for k in order] for each in strides])
    sizes, steps = sizes or (1,), [step or (0,) for step in steps]
    short = _SHORT_REGISTERS * lanes if any(step[-1] for step in steps[2:]) else SIMD_ROW
    flat = lanes > 0 and len(sizes) > 1 and sizes[-1] < short

    def changing(group: Sequence[Shape]) -> tuple[int, ...]:
        if flat and all(step == packed(sizes) for step in group):
            return (len(sizes),)
        return tuple(k for k in range(len(sizes)) if any(step[k] for step in group))

    written = changing(steps[:1]) or (0,)
    axes = interned(_Axes(written, changing(steps[1:2]), changing(steps[2:])))
    owns = axes.out, axes.table, *[axes.indices] * len(steps[2:])
    layouts = [
        (_picked((*sizes, math.prod(sizes)), own), _picked((*step, 1), own))
        for step, own in zip(steps, owns, strict=True)
    ]
    return sizes, flat, layouts, axes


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
    lanes = device.plane_dim if device.is_simd else 0
    sizes, flat, (result, others, *layouts), axes = _arrange(out.shape, strides, lanes)
    table = table.strided(table.shape[:count] + others[0], table.strides[:count] + others[1])
    kind = axes, len(sizes), flat, wraps, count, table.dtype, indices[0].dtype
    kernel_for(_gather, kind).over(math.prod(sizes) if flat else sizes)(
        out.strided(*result).value,
        table.value,
        tuple(index.strided(*layout).value for index, layout in zip(indices, layouts, strict=True)),
        divisors(sizes) if flat else (),
        first_axis,
        axes,
        wraps,
    )
