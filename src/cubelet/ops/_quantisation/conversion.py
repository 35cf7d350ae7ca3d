"""`ops.quantize` and `ops.dequantize`."""

from __future__ import annotations

from cubelet.errors import LaunchError
from cubelet.lang.dtypes import f32
from cubelet.lang.trace import Dynamic
from cubelet.ops._copies import copy_into
from cubelet.ops._launching import quick_entry_point
from cubelet.ops._operands import operand
from cubelet.ops._output import Output, outputs
from cubelet.ops._quantisation.blocks import Blocks, convert, find_scales, quantise
from cubelet.ops._quantisation.formats import SCALE_TYPES
from cubelet.ops._quantisation.record import (
    FLOATS,
    Layout,
    Quantized,
    require_quantized,
    require_type,
)


@quick_entry_point
def quantize(
    x: Dynamic,
    /,
    format: str,
    *,
    block_size: int | None = None,
    axis: int = -1,
    scale_dtype: Dynamic = None,
    scales: Dynamic = None,
    out: Quantized | None = None,
) -> Quantized:
    """`x` as "int8", "int4", "e4m3" or "e2m1" elements, with a scale for each block along `axis`.

    With no `block_size` there is one scale for the whole tensor. The scales are chosen from the
    largest magnitudes, unless `scales` gives them.
    """
    numbers = operand(x, "x")
    require_type(numbers.dtype, "'x'", FLOATS)
    layout = Layout.of(numbers.shape, format, block_size, axis)
    given = None if scales is None else layout.scales(scales)
    stored, usual = layout.format.stored[0], f32
    if out is not None:
        require_quantized(out, "out")
        if _layout(out) != layout:
            raise LaunchError(
                "'out' must have the shape, format, block size and axis of the result"
            )
        stored, usual = (part.dtype for part in layout.operands(out.values, out.scales))
    usual = usual if given is None else given.dtype
    allowed = SCALE_TYPES if given is None else [usual]
    kind = require_type(usual if scale_dtype is None else scale_dtype, "'scale_dtype'", allowed)
    forms = [(layout.values_shape, stored), (layout.scales_shape, kind)]
    results = outputs(out and (out.values, out.scales), forms, [numbers, given])
    (values, chosen), device = (each.target for each in results), results[0].device
    if given is not None:
        copy_into(chosen, given)
    elif layout.block_size is None:
        everything = numbers.expand(0)
        one = chosen.broadcast((1,) * everything.ndim)
        find_scales(layout.format, one, everything, tuple(range(everything.ndim)))
    for blocks in Blocks.of(layout, numbers, values, chosen):
        if given is None and layout.block_size is not None:
            quantise(blocks, layout.block_size, device)
        else:
            convert(blocks, device, encoding=True)
    made = [each.finish() for each in results]
    return out or Quantized(made[0], made[1], layout.shape, format, block_size, axis)


@quick_entry_point
def dequantize(q: Quantized, /, *, dtype: Dynamic = None, out: Dynamic = None) -> Dynamic:
    """Each element times its scale, as the type of `out`, or else `dtype`, or else f32."""
    require_quantized(q, "q")
    layout = _layout(q)
    values, scales = layout.operands(q.values, q.scales)
    if dtype is None:
        dtype = f32 if out is None else operand(out, "out").dtype
    result = Output(out, layout.shape, require_type(dtype, "the result", FLOATS), [values, scales])
    for blocks in Blocks.of(layout, result.target, values, scales):
        convert(blocks, result.device, encoding=False)
    return result.finish()


def _layout(q: Quantized) -> Layout:
    return Layout.of(q.shape, q.format, q.block_size, q.axis)
