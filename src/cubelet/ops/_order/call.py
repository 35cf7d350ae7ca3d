"""`sort`, `argsort` and `topk`: checks the arguments, and lays any axis out as a matrix's rows."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from cubelet.errors import LaunchError
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import require_axis, require_integer
from cubelet.ops._copies import copy_into
from cubelet.ops._numbers import position_type
from cubelet.ops._operands import Operand, operand
from cubelet.ops._order.keys import Order, order_of
from cubelet.ops._order.lines import Lines
from cubelet.ops._order.radix import sort_lines
from cubelet.ops._order.selection import first_of_lines
from cubelet.ops._output import Output, outputs
from cubelet.ops._replaying import operation
from cubelet.ops._tuples import Extremes
from cubelet.runtime.placement import place


def _require_flag(value: Dynamic, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise LaunchError(f"'{name}' must be True or False, not {value!r}")
    return bool(value)


class _Rows:
    """A tensor as a matrix with contiguous rows along one axis: a view, or else new memory."""

    def __init__(self, x: Operand, axis: int) -> None:
        self._lines = lines = x.move(axis, -1)
        shape = math.prod(lines.shape[:-1]), lines.shape[-1]
        view = lines.view(shape)
        self._is_view = view is not None and (view.strides[1] == 1 or shape[1] == 1)
        self.matrix = view if view is not None and self._is_view else x.new(shape)

    def _unfolded(self) -> Operand:
        view = self.matrix.view(self._lines.shape)
        assert view is not None
        return view

    def read(self) -> Operand:
        if not self._is_view:
            copy_into(self._unfolded(), self._lines)
        return self.matrix

    def write(self) -> None:
        if not self._is_view:
            copy_into(self._lines, self._unfolded())


def _along(
    arrange: Callable[[Lines, Lines, Order], None],
    x: Operand,
    axis: int,
    order: Order,
    *results: Output | None,
) -> None:
    """The results are the elements and their indices, either of which may be unwanted."""
    if any(each and not each.target.size for each in results):
        return
    targets = [_Rows(each.target, axis) if each else None for each in results]
    target = Lines(*(each and each.matrix for each in targets))
    arrange(Lines(_Rows(x, axis).read()), target, order)
    for rows in filter(None, targets):
        rows.write()


def _sorting(x: Operand, axis: int, descending: bool, stable: bool) -> tuple[int, Order]:
    _require_flag(stable, "stable")
    return require_axis(axis, x.shape), order_of(x.dtype, _require_flag(descending, "descending"))


@operation
def sort(
    x: Dynamic,
    /,
    *,
    axis: int = -1,
    descending: bool = False,
    stable: bool = True,
    out: Dynamic = None,
) -> Dynamic:
    """The elements in order along an axis. NaN is the largest, and -0.0 equals 0.0.

    Equal elements keep their order in either direction, whatever `stable` allows.
    """
    source = operand(x, "x")
    axis, order = _sorting(source, axis, descending, stable)
    result = Output(out, source.shape, source.dtype, [source])
    _along(sort_lines, source, axis, order, result, None)
    return result.finish()


@operation
def argsort(
    x: Dynamic,
    /,
    *,
    axis: int = -1,
    descending: bool = False,
    stable: bool = True,
    out: Dynamic = None,
) -> Dynamic:
    """Where along the axis each element of `sort`'s result came from, as i64."""
    source = operand(x, "x")
    axis, order = _sorting(source, axis, descending, stable)
    result = Output(out, source.shape, position_type(place([source.whole])), [source])
    _along(sort_lines, source, axis, order, None, result)
    return result.finish()


@operation
def topk(
    x: Dynamic,
    /,
    k: int,
    axis: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    out: Dynamic = None,
) -> Extremes:
    """The `k` largest or smallest elements along an axis, and their indices as i64.

    NaN is the largest, and among equals the lowest index is first. The results are in order,
    whatever `sorted` allows.
    """
    source = operand(x, "x")
    axis, k = require_axis(axis, source.shape), require_integer(k, "k", 0)
    order = order_of(source.dtype, _require_flag(largest, "largest"))
    _require_flag(sorted, "sorted")
    if k > source.shape[axis]:
        raise LaunchError(
            f"'k' is {k}, but axis {axis} of a tensor of shape {source.shape} "
            f"has only {source.shape[axis]} elements"
        )
    shape = (*source.shape[:axis], k, *source.shape[axis + 1 :])
    forms = [(shape, source.dtype), (shape, position_type(place([source.whole])))]
    results = outputs(out, forms, [source])
    _along(first_of_lines, source, axis, order, *results)
    return Extremes(*(each.finish() for each in results))
