"""The functions that read through indices. Each lays its arguments out for `gather_into`."""

from __future__ import annotations

from collections.abc import Sequence

from cubelet.errors import LaunchError
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape, broadcast_shape, require_axis
from cubelet.ops._gather import gather_into
from cubelet.ops._indices import index_operand
from cubelet.ops._operands import Operand, operand
from cubelet.ops._output import Output
from cubelet.ops._replaying import operation
from cubelet.ops._scatter.call import require_within


def _taken_shape(x: Operand, axis: int, count: int, index: Shape) -> Shape:
    return (*x.shape[:axis], *index, *x.shape[axis + count :])


def _take(
    output: Output, x: Operand, axis: int, indices: Sequence[Operand], wraps: bool
) -> Dynamic:
    """The indices' axes take the place of as many axes of `x` as there are indices."""
    end = axis + len(indices)
    table = x.permute([*range(axis, end), *range(axis), *range(end, x.ndim)])
    for _ in range(indices[0].ndim):
        table = table.expand(end)
    for _ in range(end, x.ndim):
        indices = [index.expand(-1) for index in indices]
    gather_into(output.target, table, indices, axis, output.device, wraps=wraps)
    return output.finish()


def _take_along(
    x: Operand, index: Operand, axis: int, shape: Shape, out: Dynamic, wraps: bool
) -> Dynamic:
    output = Output(out, shape, x.dtype, [x, index])
    table = x.move(axis, 0).expand(axis + 1)
    gather_into(output.target, table, [index], axis, output.device, wraps=wraps)
    return output.finish()


def _require_one_rank(x: Operand, index: Operand, name: str) -> None:
    if x.ndim != index.ndim:
        raise LaunchError(
            f"'x' and '{name}' must have one rank, but their shapes are {x.shape} and {index.shape}"
        )


def coordinates(indices: Operand, x: Operand) -> list[Operand]:
    """The index for each of the first axes of `x`."""
    if not indices.ndim or not 0 < indices.shape[-1] <= x.ndim:
        raise LaunchError(
            f"the last axis of 'indices' must have from 1 to as many coordinates as 'x' has axes, "
            f"but their shapes are {indices.shape} and {x.shape}"
        )
    return [indices.select(-1, k) for k in range(indices.shape[-1])]


@operation
def take(
    x: Dynamic, indices: Dynamic, /, *, axis: int | None = None, out: Dynamic = None
) -> Dynamic:
    """The slices of `x` at `indices`, whose axes replace `axis`. Negative ones count from the end.

    `axis` can be left out only if `x` has no other.
    """
    source, index = operand(x, "x"), index_operand(indices, "indices")
    if axis is None and source.ndim != 1:
        raise LaunchError(f"'axis' must be given for a tensor of shape {source.shape}")
    axis = require_axis(0 if axis is None else axis, source.shape)
    output = Output(out, _taken_shape(source, axis, 1, index.shape), source.dtype, [source, index])
    return _take(output, source, axis, [index], wraps=True)


@operation
def take_at(x: Dynamic, axis: int, *indices: Dynamic) -> Dynamic:
    """As `take`, with an index for each of several axes from `axis` on. They have one shape."""
    source, found = operand(x, "x"), [index_operand(index, "indices") for index in indices]
    shape = _taken_shape(source, axis, len(found), found[0].shape)
    return _take(Output(None, shape, source.dtype, [source, *found]), source, axis, found, True)


@operation
def take_along_axis(
    x: Dynamic, indices: Dynamic, /, *, axis: int = -1, out: Dynamic = None
) -> Dynamic:
    """Element `p` is `x` at `p` with its `axis` coordinate replaced by `indices[p]`.

    The other axes broadcast, and negative indices count from the end.
    """
    source, index = operand(x, "x"), index_operand(indices, "indices")
    _require_one_rank(source, index, "indices")
    axis = require_axis(axis, source.shape)
    try:
        shape = broadcast_shape(_taken_shape(source, axis, 1, (1,)), index.shape)
    except LaunchError:
        raise LaunchError(
            f"the shapes {source.shape} and {index.shape} do not broadcast off axis {axis}"
        ) from None
    return _take_along(source, index, axis, shape, out, wraps=True)


@operation
def gather(x: Dynamic, /, axis: int, index: Dynamic, *, out: Dynamic = None) -> Dynamic:
    """Element `p` is `x` at `p` with its `axis` coordinate replaced by `index[p]`.

    The result has the shape of `index`, which along the other axes is at most that of `x`.
    """
    source, indices = operand(x, "x"), index_operand(index, "index")
    _require_one_rank(source, indices, "index")
    axis = require_axis(axis, source.shape)
    require_within(indices, source, "x", axis)
    used = source.strided(_taken_shape(indices, axis, 1, (source.shape[axis],)), source.strides)
    return _take_along(used, indices, axis, indices.shape, out, wraps=False)


@operation
def embedding(indices: Dynamic, /, weight: Dynamic, *, out: Dynamic = None) -> Dynamic:
    """The rows of the matrix `weight` at `indices`, along a new last axis."""
    index, table = index_operand(indices, "indices"), operand(weight, "weight")
    if table.ndim != 2:
        raise LaunchError(f"'weight' must have two axes, but its shape is {table.shape}")
    output = Output(out, _taken_shape(table, 0, 1, index.shape), table.dtype, [index, table])
    return _take(output, table, 0, [index], wraps=False)


@operation
def gather_nd(x: Dynamic, /, indices: Dynamic, *, out: Dynamic = None) -> Dynamic:
    """`result[p] = x[tuple(indices[p])]`, which is a slice if `x` has further axes."""
    source, index = operand(x, "x"), index_operand(indices, "indices")
    parts = coordinates(index, source)
    shape = _taken_shape(source, 0, len(parts), index.shape[:-1])
    return _take(Output(out, shape, source.dtype, [source, index]), source, 0, parts, wraps=False)
