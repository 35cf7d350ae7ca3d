"""The public scans."""

from __future__ import annotations

from collections.abc import Callable

from cubelet.errors import LaunchError
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import require_axis
from cubelet.ops._copies import fill
from cubelet.ops._numbers import numeric, position_type
from cubelet.ops._operands import Operand
from cubelet.ops._output import Output, outputs
from cubelet.ops._reduction import folds
from cubelet.ops._reduction.reducers import Extreme
from cubelet.ops._replaying import operation
from cubelet.ops._scan.call import scan_into, sums_into
from cubelet.ops._tuples import Extremes
from cubelet.runtime.placement import place


def _axis(axis: int | None, x: Operand) -> int:
    if axis is None and x.ndim != 1:
        raise LaunchError(f"a tensor of shape {x.shape} needs an 'axis' to go along")
    return require_axis(0 if axis is None else axis, x.shape)


@operation
def scan(
    function: Callable[..., Dynamic],
    x: Dynamic,
    /,
    identity: Dynamic,
    *,
    axis: int | None = None,
    dtype: Dynamic = None,
    reverse: bool = False,
    out: Dynamic = None,
) -> Dynamic:
    """Each element combined with all before it, by `function(earlier, later)`.

    That must be associative, and give the other argument if either is `identity`. With `reverse`
    it starts from the end. If `x` is a tuple of tensors, then `identity`, the function's arguments
    and result, `out` and the result are tuples too.
    """
    fold, sources, types = folds.users_own(function, x, identity, dtype)
    along, wanted = _axis(axis, sources[0]), out if fold.several or out is None else (out,)
    results = outputs(wanted, [(sources[0].shape, each) for each in types], sources, in_place=True)
    scan_into(fold, [each.target for each in results], sources, along, reverse=bool(reverse))
    return tuple(each.finish() for each in results) if fold.several else results[0].finish()


def _cumulative(
    x: Operand, axis: int, dtype: DType, initial: int | None, out: Dynamic
) -> tuple[Output, Operand]:
    """The result with any initial value in place, and the rest of it."""
    extra = initial is not None
    shape = [size + extra * (k == axis) for k, size in enumerate(x.shape)]
    result = Output(out, shape, dtype, [x], in_place=True)
    if initial is not None:
        fill(result.target.narrow(axis, 0, 1), initial)
    return result, result.target.narrow(axis, extra, x.shape[axis])


@operation
def cumulative_sum(
    x: Dynamic,
    /,
    *,
    axis: int | None = None,
    dtype: Dynamic = None,
    include_initial: bool = False,
    out: Dynamic = None,
) -> Dynamic:
    """Running sums, of the type that `sum` gives. `include_initial` puts a 0 first."""
    source = numeric(x, "x")
    along, kind = _axis(axis, source), folds.total_type(source, dtype)
    result, target = _cumulative(source, along, kind, 0 if include_initial else None, out)
    sums_into(target, source, along)
    return result.finish()


@operation
def cumulative_prod(
    x: Dynamic,
    /,
    *,
    axis: int | None = None,
    dtype: Dynamic = None,
    include_initial: bool = False,
    out: Dynamic = None,
) -> Dynamic:
    """Running products, of the type that `prod` gives. `include_initial` puts a 1 first."""
    source = numeric(x, "x")
    along, kind = _axis(axis, source), folds.total_type(source, dtype)
    result, target = _cumulative(source, along, kind, 1 if include_initial else None, out)
    scan_into(folds.products(kind), [target], [source], along)
    return result.finish()


def _running_extremes(x: Dynamic, axis: int | None, out: Dynamic, *, largest: bool) -> Extremes:
    source = numeric(x, "x")
    along, types = _axis(axis, source), (source.dtype, position_type(place([source.whole])))
    results = outputs(out, [(source.shape, each) for each in types], [source], in_place=True)
    reducer = Extreme(folds.extreme_types(source.dtype, source.shape[along]), largest, last=True)
    scan_into(reducer, [each.target for each in results], [source], along)
    return Extremes(*(each.finish() for each in results))


@operation
def cummin(x: Dynamic, /, axis: int | None = None, *, out: Dynamic = None) -> Extremes:
    """The minimum so far, or NaN once there has been one, and where it was last seen."""
    return _running_extremes(x, axis, out, largest=False)


@operation
def cummax(x: Dynamic, /, axis: int | None = None, *, out: Dynamic = None) -> Extremes:
    """The maximum so far, or NaN once there has been one, and where it was last seen."""
    return _running_extremes(x, axis, out, largest=True)
