"""Scatter. One unit takes each line along the axis and walks it in order, so none can collide."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable

from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum, minimum
from cubelet.lang.values.positions import ABSOLUTE_POS
from cubelet.ops._results import (
    as_kind_of,
    copy,
    empty_like,
    overlap,
    require_output,
    require_tensor,
)
from cubelet.runtime.kernel import kernel
from cubelet.runtime.placement import place
from cubelet.runtime.tensors import TensorArgument
from cubelet.runtime.tracebacks import entry_point
from cubelet.std.division import FastDivmod

Combine = Callable[[Dynamic, Dynamic], Dynamic]

_COMBINERS: dict[str, Combine] = {
    "add": operator.add,
    "or": operator.or_,
    "mul": operator.mul,
    "min": minimum,
    "max": maximum,
    "set": lambda old, new: new,
}


@kernel
def _scatter_lines(
    out: Tensor,
    index: Tensor,
    src: Tensor,
    sizes: tuple[FastDivmod, ...],
    axis: Comptime[int],
    combine: Comptime[Combine],
) -> None:
    # The unit's coordinates off the axis. `sizes` are theirs, without the outermost.
    rest = ABSOLUTE_POS
    line: list[Dynamic] = []
    for size in reversed(sizes):
        rest, coordinate = divmod(rest, size)
        line.insert(0, coordinate)
    if out.ndim > 1:
        line.insert(0, rest)
    before, after = line[:axis], line[axis:]
    for k in range(index.shape[axis]):
        source = (*before, k, *after)
        target = (*before, index[source], *after)
        out[target] = combine(out[target], src[source])


@entry_point
def scatter(
    x: Dynamic,
    index: Dynamic,
    src: Dynamic,
    axis: int = 0,
    op: str | Combine = "add",
    deterministic: bool = True,
    out: Dynamic = None,
) -> Dynamic:
    """Combine `src[p]` into `x` at `p` with its `axis` coordinate replaced by `index[p]`.

    `op` is "add", "or", "mul", "min", "max", "set" or a `@cb.func` of (old, new). Elements that
    land together are combined in index order, which makes every run give the same bits,
    whatever `deterministic` allows. The result is a new tensor unless `out` is given, which
    may be `x`. For a named `op`, `src` is first converted to the type of `x`, as by a store.
    An index outside the axis raises `cb.KernelFault`.
    """
    base, indices, values = map(require_tensor, (x, index, src), ("x", "index", "src"))
    axis, combine = _check(base, indices, values, axis), _combiner(op, base, values)
    result = empty_like(x, base.shape, base.dtype) if out is None else out
    target = require_output(result, base.shape, base.dtype)
    # Mixed devices are refused before anything is written.
    place([target, base, indices, values])
    if isinstance(op, str) and values.dtype is not base.dtype:
        src = copy(src, empty_like(result, indices.shape, base.dtype))
        values = require_tensor(src, "src")
    # Narrow floats accumulate in f32, and an input that `out` covers must outlast the writes.
    wide = base.dtype.is_float and dtypes.is_narrow(base.dtype) and op in ("add", "mul")
    in_place = (target.address, target.strides) == (base.address, base.strides)
    covered = (
        overlap(target, indices)
        or overlap(target, values)
        or (overlap(target, base) and not in_place)
    )
    work = (
        empty_like(result, base.shape, dtypes.f32 if wide else base.dtype)
        if wide or covered
        else result
    )
    if work is not result or not in_place:
        copy(x, work)
    off_axis = indices.shape[:axis] + indices.shape[axis + 1 :]
    if 0 not in indices.shape:
        sizes = tuple(map(FastDivmod, off_axis[1:]))
        _scatter_lines.over(math.prod(off_axis))(work, index, src, sizes, axis, combine)
    if work is not result:
        copy(work, result)
    return as_kind_of(x, result) if out is None else out


def _check(x: TensorArgument, index: TensorArgument, src: TensorArgument, axis: int) -> int:
    """Check the shapes, and give the axis as a position."""
    rank = len(x.shape)
    if not index.dtype.is_integer:
        raise LaunchError(f"'index' must hold integers, not {index.dtype}")
    if not rank == len(index.shape) == len(src.shape):
        raise LaunchError(
            f"'x', 'index' and 'src' must have one rank, "
            f"but their shapes are {x.shape}, {index.shape} and {src.shape}"
        )
    if not isinstance(axis, numbers.Integral) or not -rank <= axis < rank:
        raise LaunchError(f"{axis!r} is not an axis of a tensor of shape {x.shape}")
    axis = operator.index(axis) % rank
    for k, size in enumerate(index.shape):
        for name, tensor in (("src", src), ("x", x))[: 1 + (k != axis)]:
            if size > tensor.shape[k]:
                raise LaunchError(
                    f"'index' of shape {index.shape} is larger than '{name}' "
                    f"of shape {tensor.shape} along axis {k}"
                )
    return axis


def _combiner(op: str | Combine, x: TensorArgument, src: TensorArgument) -> Combine:
    if callable(op):
        return op
    if not isinstance(op, str) or op not in _COMBINERS:
        raise LaunchError(
            f"{op!r} is not a way to combine", f"use one of {list(_COMBINERS)}, or a @cb.func"
        )
    if op == "or" and x.dtype.is_float:
        raise LaunchError(f"'or' needs integers or bools, but 'x' holds {x.dtype}")
    if src.dtype.is_float and not x.dtype.is_float:
        raise LaunchError(
            f"'src' holds {src.dtype}, but 'x' holds {x.dtype}", "convert one of them first"
        )
    return _COMBINERS["or" if op == "add" and x.dtype is dtypes.bool_ else op]
