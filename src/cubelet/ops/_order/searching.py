"""Binary search, by one unit for each value. All take the same number of steps."""

from __future__ import annotations

import numpy as np

from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.annotations import Tensor
from cubelet.lang.dtypes import DType, f32, f64
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.casts import cast
from cubelet.ops._axes import require_choice
from cubelet.ops._copies import fill
from cubelet.ops._map import map_into
from cubelet.ops._numbers import element_type, position_type, scalar
from cubelet.ops._operands import Operand, operand
from cubelet.ops._order.keys import order_of
from cubelet.ops._output import Output
from cubelet.ops._replaying import operation
from cubelet.runtime.placement import place


@func
def _key(value: Dynamic, common: DType | None) -> Dynamic:
    if common is None:
        return value
    order = order_of(common)
    return order.comparable(order.key_of(value if value.dtype is common else cast(value, common)))


@func
def search(
    value: Dynamic, table: Tensor, sorter: Tensor | None, side: str, common: DType | None
) -> Dynamic:
    """Where the value goes in a table that is not empty. Floats compare in the `common` type."""
    sought = _key(value, common)

    def goes_before(position: Dynamic) -> Dynamic:
        if sorter is not None:
            position = sorter[position]
            assert 0 <= position < len(table), (
                f"'sorter' holds {position}, which is not an index into {len(table)} elements"
            )
        key = _key(table[position], common)
        return key < sought if side == "left" else key <= sought

    # The answer is from `first` to `first + length`.
    first, length = 0, len(table)
    while length > 1:
        half = length // 2
        first, length = where(goes_before(first + half - 1), first + half, first), length - half
    return first + goes_before(first)


def _common(a: DType, b: DType, has_f64: bool) -> DType | None:
    """The float type in which the two are compared. Integers need none, as they go by value."""
    if not (a.is_float or b.is_float):
        return None
    if a is b:
        return a
    fits = all(each.itemsize <= (4 if each.is_float else 2) for each in (a, b))
    return f32 if fits or not has_f64 else f64


def _number(value: float, table: Operand) -> Operand:
    """A Python number takes the type of a table of floats, as it does in arithmetic."""
    if table.dtype.is_float:
        dtype = table.dtype
    elif isinstance(value, float):
        dtype = f64 if place([table.whole]).supports(f64) else f32
    else:
        fitting = (t for t in (dtypes.i32, dtypes.i64, dtypes.u64) if dtypes.holds(t, value))
        if (found := next(fitting, None)) is None:
            raise LaunchError(f"'x2' is {value}, which no integer type holds")
        dtype = found
    return fill(table.new((), dtype), scalar(value, dtype, "x2"))


@operation
def searchsorted(
    x1: Dynamic,
    x2: Dynamic,
    /,
    *,
    side: str = "left",
    sorter: Dynamic = None,
    out: Dynamic = None,
) -> Dynamic:
    """Where each element of `x2` would go in the ascending vector `x1`, as i64.

    That is before its equals if `side` is "left", and after them if it is "right". With a
    `sorter`, it is `x1[sorter]` that ascends.
    """
    table = operand(x1, "x1")
    if table.ndim != 1:
        raise LaunchError(f"'x1' must have one axis, but its shape is {table.shape}")
    require_choice(side, "side", ("left", "right"))
    order_of(table.dtype)
    if isinstance(x2, np.generic):
        values = fill(table.new((), element_type(x2.dtype)), x2.item())
    else:
        values = _number(x2, table) if isinstance(x2, int | float) else operand(x2, "x2")
    order_of(values.dtype)
    through = None if sorter is None else operand(sorter, "sorter")
    if through is not None and (through.shape != table.shape or not through.dtype.is_integer):
        raise LaunchError(
            f"'sorter' must be integers of shape {table.shape}, "
            f"not {through.dtype} of shape {through.shape}"
        )
    inputs = [table, values, through]
    device = place([x.whole for x in inputs if x is not None])
    result = Output(out, values.shape, position_type(device), inputs)
    if table.size:
        common = _common(table.dtype, values.dtype, device.supports(f64))
        map_into(search, result.target, values, x1, sorter, side, common)
    else:
        fill(result.target, 0)
    return result.finish()
