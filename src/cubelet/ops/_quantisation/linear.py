"""`ops.quantized_linear`: checks its arguments once for each outline, and launches a schedule."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cubelet.devices.device import Device
from cubelet.errors import LaunchError
from cubelet.lang.dtypes import DType, bf16, f16, f32
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape
from cubelet.ops._copies import copy_into, reshaped
from cubelet.ops._launching import kernel_for, quick_entry_point
from cubelet.ops._operands import operand
from cubelet.ops._quantisation import fed, streamed, tiled
from cubelet.ops._quantisation.record import Layout, Quantized, require_quantized, require_type
from cubelet.ops._quantisation.weights import Weights
from cubelet.ops._recipes import Recipes
from cubelet.ops._results import as_kind_of, empty_like, require_output
from cubelet.runtime.kernel import Launch
from cubelet.runtime.placement import place
from cubelet.runtime.shapes import Planes
from cubelet.std.division import FastDivmod

_FLOATS = f32, f16, bf16


@quick_entry_point
def quantized_linear(
    x: Dynamic,
    /,
    weight: Quantized,
    bias: Dynamic = None,
    *,
    dtype: Dynamic = None,
    out: Dynamic = None,
) -> Dynamic:
    """`x @ dequantize(weight).T + bias`, with no dequantised copy of the weight in memory.

    The weight is a matrix whose blocks lie along its last axis. Sums are in f32, and the result has
    the type of `out`, or else `dtype`, or else that of `x`.
    """
    require_quantized(weight, "weight")
    wanted = None if dtype is None else require_type(dtype, "'dtype'", _FLOATS)
    tensors = out, x, weight.values, weight.scales, bias
    outline = weight.shape, weight.format, weight.block_size, weight.axis
    how, covered = _RECIPES.find(tensors, outline, wanted)
    fresh = out is None or covered or not how.suits_out
    result = empty_like(x if out is None else out, how.shape, how.dtype) if fresh else out
    if how.launch is not None:
        rows, target = x, result
        if how.merged_rows:
            rows = reshaped(operand(x, "x"), (how.merged_rows, weight.shape[1])).value
            target = reshaped(operand(result, "out"), (how.merged_rows, weight.shape[0])).value
        weights = Weights(weight.values, weight.scales, how.block, how.mask)
        how.launch(rows, weights, bias, target, how.plan)
    if out is None:
        return as_kind_of(x, result)
    if fresh:
        copy_into(operand(out, "out"), operand(result, "out"))
    return out


@dataclass(frozen=True)
class _Recipe:
    """An empty result has no `launch`. With `merged_rows`, x and the result become matrices."""

    shape: Shape
    dtype: DType
    launch: Launch | None = None
    plan: object = None
    block: FastDivmod | None = None
    mask: np.uint32 | None = None
    merged_rows: int = 0
    suits_out: bool = True


def _streams(count: int, dtype: DType, device: Device) -> bool:
    """Whether decoding the weights again for every few rows costs less than filling tiles."""
    return count <= (4 if device.matrix_scope(dtype) and not device.is_simd else 8)


def _recipe(
    out: Dynamic,
    x: Dynamic,
    values: Dynamic,
    scales: Dynamic,
    bias: Dynamic,
    outline: tuple[Shape, str, int | None, int],
    wanted: DType | None,
) -> _Recipe:
    layout, rows = Layout.of(*outline), operand(x, "x")
    tensors, format = [rows, *layout.operands(values, scales)], layout.format
    require_type(rows.dtype, "'x'", _FLOATS)
    if len(layout.shape) != 2 or rows.shape[-1:] != layout.shape[1:]:
        raise LaunchError(
            f"'x' of shape {rows.shape} cannot be multiplied by a weight of shape {layout.shape}",
            "a weight has a row for each output, as long as the last axis of 'x'",
        )
    if layout.axis != 1 and (layout.block_size is not None or format.per_byte > 1):
        raise LaunchError("the weight must be quantised along its last axis")
    (width, depth), count = layout.shape, math.prod(rows.shape[:-1])
    if bias is not None:
        tensors.append(added := operand(bias, "bias"))
        require_type(added.dtype, "'bias'", _FLOATS)
        if added.shape != (width,):
            raise LaunchError(f"'bias' must have the shape {(width,)}, not {added.shape}")
    shape = *rows.shape[:-1], width
    targets = [] if out is None else [require_output(out, shape, wanted)]
    dtype = require_type(targets[0].dtype if targets else wanted or rows.dtype, "'out'", _FLOATS)
    device = place([*targets, *(each.whole for each in tensors)])
    if 0 in shape:
        return _Recipe(shape, dtype)
    block = layout.block_size if (layout.block_size or depth) < depth else None
    divisor = None if block is None else FastDivmod(block)
    mask = np.uint32(2**format.bits - 1)
    kind = rows.dtype, rows.ndim, tensors[2].dtype, dtype, block is None, bias is None
    sizes = count, width, depth
    schedule: Callable[..., None] = fed.fed
    few: Dynamic = fed.feeding(format, sizes, block, rows.dtype, device) if depth else None
    if few is None and (_streams(count, rows.dtype, device) or not depth):
        schedule, few = streamed.streamed, streamed.streaming(format, sizes, block, device)
    if few is not None:
        grid = -(-width // few.columns), -(-count // few.rows)
        launch = kernel_for(schedule, (few, kind))[grid, Planes(few.planes)]
        return _Recipe(shape, dtype, launch, few, divisor, mask)
    many = tiled.cheapest(tiled.tilings(format, block, rows.dtype, device), count, width, device)
    kernel = kernel_for(tiled.tiled, (many, kind))
    launch = kernel[tiled.cubes(many, count, width), Planes(many.product.planes)]
    suits = out is None or operand(out, "out").view((count, width)) is not None
    return _Recipe(shape, dtype, launch, many, divisor, mask, count * (rows.ndim != 2), suits)


_RECIPES = Recipes(_recipe)
