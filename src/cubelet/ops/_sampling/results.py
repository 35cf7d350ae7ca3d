"""Checks the tensors that these functions take, and lays new results out as their input is."""

from __future__ import annotations

from collections.abc import Sequence

from cubelet.errors import LaunchError
from cubelet.lang.dtypes import DType, bf16, e4m3, e5m2, f16, f32, f64
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape, by_stride
from cubelet.ops._operands import Operand, operand
from cubelet.ops._output import Output, outputs
from cubelet.runtime.dlpack import packed

FLOATS = f32, f64, f16, bf16, e4m3, e5m2


def require_floats(x: Operand, name: str) -> Operand:
    if x.dtype not in FLOATS:
        raise LaunchError(f"'{name}' must hold floats that have arithmetic, not {x.dtype}")
    return x


def require_samples(x: Operand, name: str, rank: int) -> Shape:
    """The lengths of its last `rank` axes, in each of which there must be something to read."""
    if x.ndim < rank or 0 in x.shape[x.ndim - rank :]:
        raise LaunchError(
            f"'{name}' must end in {rank} axes that are not empty, but its shape is {x.shape}"
        )
    return x.shape[x.ndim - rank :]


def outputs_like(
    out: Dynamic, shape: Shape, dtypes: Sequence[DType], inputs: Sequence[Operand]
) -> list[Output]:
    """New results have their axes in the first input's order, so channels that are last stay so."""
    given = out if out is None or len(dtypes) > 1 else (out,)
    found, x = outputs(given, [(shape, dtype) for dtype in dtypes], inputs), inputs[0]
    long = [k for k, size in enumerate(x.shape) if size > 1]
    moved = dict(zip(long, by_stride(long, x.strides), strict=True))
    order = [moved.get(k, k) for k in range(x.ndim)]
    if out is None and order != sorted(order) and all(x.strides[k] for k in long) and all(shape):
        steps = packed(tuple(shape[k] for k in order))
        strides = [steps[order.index(k)] for k in range(x.ndim)]
        for each in found:
            each.target = operand(each.target.strided(shape, strides).value, "a result")
    return found
