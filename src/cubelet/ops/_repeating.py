"""Repeats each element of an axis, a fixed number of times or its own."""

from __future__ import annotations

from cubelet.errors import LaunchError
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.positions import coords
from cubelet.ops._axes import require_axis, require_integer
from cubelet.ops._copies import copy_into, reshaped
from cubelet.ops._numbers import is_number, position_type
from cubelet.ops._operands import Operand, operand
from cubelet.ops._output import Output
from cubelet.ops._reduction.call import reduce_into
from cubelet.ops._reduction.folds import extremes
from cubelet.ops._replaying import operation
from cubelet.ops._scan.call import sums_into
from cubelet.runtime.kernel import kernel
from cubelet.runtime.placement import place


@kernel
def _spread(x: Tensor, ends: Tensor, target: Tensor, axis: Comptime[int]) -> None:
    """Each position takes the first element whose copies end after it."""
    at, low, high = coords(), 0, len(ends)
    while low < high:
        middle = low + (high - low) // 2
        low, high = (middle + 1, high) if ends[middle] <= at[axis] else (low, middle)
    target[at] = x[*at[:axis], low, *at[axis + 1 :]]


def _ends(x: Operand, repeats: Dynamic, size: int) -> Operand:
    counts = operand(repeats, "repeats")
    if not counts.dtype.is_integer:
        raise LaunchError(f"'repeats' must hold integers, not {counts.dtype}")
    dtype, counts = (
        position_type(place([x.whole, counts.whole])),
        counts.broadcast((size,), "'repeats'"),
    )
    ends, least = x.new((size,), dtype), x.new((2,), dtype)
    sums_into(ends, counts, 0)
    # A sum that overflows passes through a negative one.
    for k, each in enumerate((counts, ends)):
        reduce_into(extremes(dtype, largest=False), [least.narrow(0, k, 1)], [each], (0,))
    if least.numpy().min() < 0:
        raise LaunchError(f"'repeats' must not be negative, and their sum must fit {dtype}")
    return ends


@operation
def repeat(
    x: Dynamic, repeats: Dynamic, /, *, axis: int | None = None, out: Dynamic = None
) -> Dynamic:
    """Each element `repeats` times in a row. With no axis, `x` is flattened first.

    `repeats` may be a tensor with a count for each element of the axis. The call then waits.
    """
    given = operand(x, "x")
    source = reshaped(given, (given.size,)) if axis is None else given
    along = require_axis(0 if axis is None else axis, source.shape)
    before, size, after = source.shape[:along], source.shape[along], source.shape[along + 1 :]
    if is_number(repeats):
        source = source.expand(along + 1, count := require_integer(repeats, "repeats", 0))
        result = Output(out, (*before, size * count, *after), source.dtype, [given])
        copy_into(reshaped(result.target, source.shape), source)
    else:
        ends = _ends(given, repeats, size)
        total = int(ends.select(0, size - 1).numpy()) if size else 0
        result = Output(out, (*before, total, *after), source.dtype, [given])
        _spread.over(result.target.shape)(source.value, ends.value, result.target.value, along)
    return result.finish()
