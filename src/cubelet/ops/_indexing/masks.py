"""The functions that choose elements by a mask."""

from __future__ import annotations

import numpy as np

from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.ops._axes import broadcast_shape, divisors, unravel
from cubelet.ops._indexing.compaction import Compaction, Sizes
from cubelet.ops._map import map_into
from cubelet.ops._numbers import position_type, scalar
from cubelet.ops._operands import Operand, operand
from cubelet.ops._output import Output, outputs
from cubelet.ops._replaying import operation
from cubelet.ops._transposing import converted
from cubelet.runtime.placement import place
from cubelet.runtime.tensors import as_tensor


def _masked(x: Dynamic, mask: Dynamic) -> tuple[Operand, Operand]:
    source, flags = operand(x, "x"), operand(mask, "mask")
    if flags.dtype is not dtypes.bool_:
        raise LaunchError(f"'mask' must hold bools, not {flags.dtype}")
    shape = broadcast_shape(source.shape, flags.shape)
    return source.broadcast(shape), flags.broadcast(shape)


@func
def _filled(value: Dynamic, flag: Dynamic, filler: Dynamic) -> Dynamic:
    return where(flag, converted(filler, value.dtype), value)


@operation
def masked_fill(x: Dynamic, /, mask: Dynamic, value: Dynamic, *, out: Dynamic = None) -> Dynamic:
    """`value` where `mask` is true, and `x` elsewhere. The two broadcast.

    `value` is a number, or a tensor with no axes.
    """
    source, flags = _masked(x, mask)
    tensor = None
    if not isinstance(value, np.generic) and as_tensor(value, "'value'") is not None:
        tensor = operand(value, "value")
        if tensor.ndim:
            raise LaunchError(f"'value' must have no axes, but its shape is {tensor.shape}")
        if tensor.dtype.is_float and not source.dtype.is_float:
            raise LaunchError(f"'value' holds {tensor.dtype}, but 'x' holds {source.dtype}")
    filler = tensor or scalar(value, source.dtype, "value")
    output = Output(out, source.shape, source.dtype, [source, flags, tensor], in_place=True)
    map_into(_filled, output.target, source, flags, filler)
    return output.finish()


@operation
def masked_select(x: Dynamic, /, mask: Dynamic, *, out: Dynamic = None) -> Dynamic:
    """The elements of `x` where `mask` is true, in row-major order. The two broadcast.

    This waits for the device, to learn the result's length.
    """
    source, flags = _masked(x, mask)
    compaction = Compaction(flags, source, place([source.whole, flags.whole]))
    output = Output(out, (compaction.count,), source.dtype, [source, flags])
    compaction.pack(output.target, source)
    return output.finish()


@func
def _unravelled(position: Dynamic, sizes: Sizes, size: int) -> tuple[Dynamic, ...]:
    """The size is here to make `cb.index` wide enough for every position."""
    return unravel(dtypes.index(position), sizes)


@operation
def nonzero(x: Dynamic, /, *, out: Dynamic = None) -> tuple[Dynamic, ...]:
    """For each axis, the coordinates of the elements that are not zero, in row-major order.

    This waits for the device, to learn the results' length.
    """
    source = operand(x, "x")
    if not source.ndim:
        raise LaunchError("'x' must have at least one axis")
    if source.dtype is dtypes.e2m1x2:
        raise LaunchError("'x' holds pairs of numbers, as e2m1x2", "unpack it first")
    device = place([source.whole])
    compaction = Compaction(source, source, device)
    form = (compaction.count,), position_type(device)
    results = outputs(out, [form] * source.ndim, [source])
    targets = [result.target for result in results]
    compaction.pack(targets[0], None)
    if source.ndim > 1:
        map_into(_unravelled, targets, targets[0], divisors(source.shape), source.size)
    return tuple(result.finish() for result in results)
