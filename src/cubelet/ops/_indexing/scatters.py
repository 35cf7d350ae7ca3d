"""The functions that write through indices. Each lays its arguments out for `scatter_into`."""

from __future__ import annotations

import math

from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum, where
from cubelet.ops._axes import require_axis, require_integer
from cubelet.ops._copies import copy_into, fill, reshaped
from cubelet.ops._indexing.gathers import coordinates
from cubelet.ops._indices import checked, empty_axis, index_operand
from cubelet.ops._map import map_into
from cubelet.ops._numbers import count_type, position_type, scalar
from cubelet.ops._operands import Operand, operand
from cubelet.ops._output import Output
from cubelet.ops._reduction.call import reduce_into
from cubelet.ops._reduction.reducers import Fold
from cubelet.ops._replaying import operation
from cubelet.ops._scatter.call import finished, scatter_into, starting_from
from cubelet.ops._scatter.rules import Combine, rule_for
from cubelet.runtime.placement import place

# No memory is this large, and an allocator may not even take the number.
_TOO_MANY_BINS = 1 << 48


def _along(index: Operand, axis: int, like: Operand) -> Operand:
    """An index of one axis or none, repeated along the other axes of `like`."""
    stride = index.strides[0] if index.ndim else 0
    return index.strided(like.shape, [stride * (k == axis) for k in range(like.ndim)])


@operation
def index_add(
    x: Dynamic,
    /,
    axis: int,
    index: Dynamic,
    source: Dynamic,
    *,
    alpha: float = 1,
    deterministic: bool = True,
    out: Dynamic = None,
) -> Dynamic:
    """Add `alpha` times slice `k` of `source` to slice `index[k]` of `x`, along `axis`.

    Every run gives the same bits, unless `deterministic` is false. `out` may be `x`.
    """
    base, values = operand(x, "x"), operand(source, "source")
    indices, axis = index_operand(index, "index"), require_axis(axis, base.shape)
    if indices.ndim > 1:
        raise LaunchError(f"'index' must have one axis, but its shape is {indices.shape}")
    shape = (*base.shape[:axis], indices.size, *base.shape[axis + 1 :])
    if values.shape != shape:
        raise LaunchError(
            f"'source' must have shape {shape} to go with 'x' and 'index', not {values.shape}"
        )
    rule = rule_for("add", base.dtype, values.dtype, "source")
    factor = scalar(alpha, base.dtype if base.dtype is dtypes.bool_ else rule.partial_type, "alpha")
    output = Output(out, base.shape, base.dtype, [base, indices, values], in_place=True)
    work = starting_from(base, output, rule, indices, values)
    scale = None if factor == 1 else factor
    indices = _along(indices, axis, values)
    scatter_into(work, indices, values, axis, rule, output.device, deterministic, scale)
    return finished(work, output)


@func
def _ravelled(sizes: tuple[int, ...], size: int, *indices: Dynamic) -> Dynamic:
    """-1 if any is out of range. The size is here to make `cb.index` wide enough."""
    position, valid = 0, True
    for axis in unroll(range(len(indices))):
        coordinate, inside = checked(indices[axis], sizes[axis], axis)
        position, valid = position * sizes[axis] + coordinate, valid & inside
    return where(valid, position, -1)


@operation
def scatter_nd(
    x: Dynamic,
    /,
    indices: Dynamic,
    src: Dynamic,
    op: str | Combine = "add",
    *,
    deterministic: bool = True,
    out: Dynamic = None,
) -> Dynamic:
    """Combine `src[p]` into `x[tuple(indices[p])]`, which is a slice if `x` has further axes.

    `op`, `deterministic` and `out` are as for `scatter`, and index order is row-major.
    """
    base, index, values = operand(x, "x"), index_operand(indices, "indices"), operand(src, "src")
    parts = coordinates(index, base)
    sizes, rest, count = base.shape[: len(parts)], base.shape[len(parts) :], parts[0].size
    values = values.broadcast((*parts[0].shape, *rest), "'src'")
    rule = rule_for(op, base.dtype, values.dtype)
    output = Output(out, base.shape, base.dtype, [base, index, values], in_place=True)
    if values.size and 0 in sizes:
        raise empty_axis(sizes.index(0))
    work, bins = starting_from(base, output, rule, index, values), math.prod(sizes)
    if values.size:
        if work.view((bins, *rest)) is None:
            work = copy_into(work.new(work.shape), work)
        positions = parts[0]
        if len(parts) > 1:
            positions = work.new(positions.shape, count_type(bins))
            map_into(_ravelled, positions, sizes, bins, *parts)
        values = reshaped(values, (count, *rest))
        positions = _along(reshaped(positions, (count,)), 0, values)
        target = reshaped(work, (bins, *rest))
        scatter_into(target, positions, values, 0, rule, output.device, deterministic)
    return finished(work, output)


def _largest(x: Operand) -> int:
    """Or 0 if that is more, so that a negative element is met by the scatter, as a fault."""
    found = x.new((1,), dtype := dtypes.widened(x.dtype))
    reduce_into(Fold((dtype,), maximum, (dtype.dtype.type(0),)), [found], [x], (0,))
    return int(found.numpy()[0])


@operation
def bincount(
    x: Dynamic,
    /,
    weights: Dynamic = None,
    minlength: int = 0,
    *,
    deterministic: bool = True,
    out: Dynamic = None,
) -> Dynamic:
    """For each integer from 0 to the largest in `x`, how often it occurs, or its weights' sum.

    The result has at least `minlength` elements. This waits for the device, to learn its length.
    """
    index, size = index_operand(x, "x"), require_integer(minlength, "minlength", 0)
    values = None if weights is None else operand(weights, "weights")
    if index.ndim != 1:
        raise LaunchError(f"'x' must have one axis, but its shape is {index.shape}")
    if values is not None and values.shape != index.shape:
        raise LaunchError(f"'weights' must have shape {index.shape}, not {values.shape}")
    inputs = [index] if values is None else [index, values]
    device = place([each.whole for each in inputs])
    if index.size:
        size = max(size, _largest(index) + 1)
    if size >= _TOO_MANY_BINS:
        raise LaunchError(f"the result would have {size} elements, which is too many")
    if values is None:
        dtype, summed = position_type(device), count_type(index.size)
        values = fill(index.new((), summed), 1).broadcast(index.shape)
    elif values.dtype.is_float:
        dtype = summed = values.dtype
    else:
        dtype = summed = dtypes.f64 if device.supports(dtypes.f64) else dtypes.f32
    rule, output = rule_for("add", summed, values.dtype), Output(out, (size,), dtype, inputs)
    work = output.target if rule.target_type is dtype else index.new((size,), rule.target_type)
    scatter_into(fill(work, 0), index, values, 0, rule, device, deterministic)
    return finished(work, output)
