"""The public reductions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape, require_axes, require_axis
from cubelet.ops._numbers import float_for, numeric, position_type, scalar, working_type
from cubelet.ops._operands import Operand
from cubelet.ops._output import outputs
from cubelet.ops._reduction import folds
from cubelet.ops._reduction.call import reduce_into
from cubelet.ops._reduction.reducers import LogSumExp, Mean, Position, Reducer, Variance
from cubelet.ops._replaying import operation
from cubelet.runtime.placement import place

Axes = int | tuple[int, ...] | None


@dataclass
class _Reduction:
    """A call's tensors, with the arguments that every reduction has."""

    sources: Sequence[Operand]
    axes: Shape
    keepdims: bool
    out: Dynamic

    @classmethod
    def of(cls, x: Dynamic, axis: Axes, keepdims: bool, out: Dynamic) -> _Reduction:
        source = numeric(x, "x")
        axes = tuple(sorted(require_axes(axis, source.shape)))
        return cls([source], axes, keepdims, None if out is None else (out,))

    @property
    def x(self) -> Operand:
        return self.sources[0]

    @property
    def count(self) -> int:
        return math.prod(self.x.shape[axis] for axis in self.axes)

    def require_elements(self, name: str) -> None:
        if not self.count:
            raise LaunchError(
                f"there is no {name} of no elements: the shape is {self.x.shape}, "
                f"and the axes are {self.axes}"
            )

    def run(self, reducer: Reducer, *types: DType) -> tuple[Dynamic, ...]:
        kept = tuple(1 if k in self.axes else size for k, size in enumerate(self.x.shape))
        shape = (
            kept if self.keepdims else tuple(n for k, n in enumerate(kept) if k not in self.axes)
        )
        results = outputs(self.out, [(shape, dtype) for dtype in types], self.sources)
        targets = [each.target for each in results]
        for axis in () if self.keepdims else self.axes:
            targets = [target.expand(axis) for target in targets]
        reduce_into(reducer, targets, self.sources, self.axes)
        return tuple(each.finish() for each in results)


@operation
def reduce(
    function: Callable[..., Dynamic],
    x: Dynamic,
    /,
    identity: Dynamic,
    *,
    axis: Axes = None,
    dtype: Dynamic = None,
    keepdims: bool = False,
    out: Dynamic = None,
) -> Dynamic:
    """Combine the elements with `function(a, b)`, which must be associative and commutative.

    `function(identity, a)` must be `a`. If `x` is a tuple of tensors, then `identity`, the
    function's arguments and result, `out` and the result are tuples too.
    """
    fold, sources, types = folds.users_own(function, x, identity, dtype)
    axes = tuple(sorted(require_axes(axis, sources[0].shape)))
    wanted = out if fold.several or out is None else (out,)
    results = _Reduction(sources, axes, keepdims, wanted).run(fold, *types)
    return results if fold.several else results[0]


@operation
def sum(
    x: Dynamic,
    /,
    *,
    axis: Axes = None,
    dtype: Dynamic = None,
    keepdims: bool = False,
    out: Dynamic = None,
) -> Dynamic:
    """The sum. That of integers or bools has 64 bits, unless `dtype` says otherwise."""
    call = _Reduction.of(x, axis, keepdims, out)
    result = folds.total_type(call.x, dtype)
    return call.run(folds.sums(result), result)[0]


@operation
def prod(
    x: Dynamic,
    /,
    *,
    axis: Axes = None,
    dtype: Dynamic = None,
    keepdims: bool = False,
    out: Dynamic = None,
) -> Dynamic:
    """The product. That of integers or bools has 64 bits, unless `dtype` says otherwise."""
    call = _Reduction.of(x, axis, keepdims, out)
    result = folds.total_type(call.x, dtype)
    return call.run(folds.products(result), result)[0]


@operation
def mean(
    x: Dynamic, /, *, axis: Axes = None, keepdims: bool = False, out: Dynamic = None
) -> Dynamic:
    """The mean, which is NaN for no elements."""
    call = _Reduction.of(x, axis, keepdims, out)
    result = float_for(call.x.dtype)
    working = working_type(result)
    zero, count = (working.dtype.type(number) for number in (0, call.count or math.nan))
    return call.run(Mean((working,), operator.add, (zero,), False, count), result)[0]


def _spread(call: _Reduction, correction: float, *, root: bool) -> Dynamic:
    result = float_for(call.x.dtype)
    working = working_type(result)
    freedom = call.count - float(scalar(correction, dtypes.f64, "correction"))
    divisor = working.dtype.type(freedom if freedom > 0 and call.count else math.nan)
    return call.run(Variance((working,) * 4, divisor, root), result)[0]


@operation
def var(
    x: Dynamic,
    /,
    *,
    axis: Axes = None,
    correction: float = 0.0,
    keepdims: bool = False,
    out: Dynamic = None,
) -> Dynamic:
    """The squared deviations' sum over `count - correction`, or NaN if that is not positive."""
    return _spread(_Reduction.of(x, axis, keepdims, out), correction, root=False)


@operation
def std(
    x: Dynamic,
    /,
    *,
    axis: Axes = None,
    correction: float = 0.0,
    keepdims: bool = False,
    out: Dynamic = None,
) -> Dynamic:
    """The square root of `var`."""
    return _spread(_Reduction.of(x, axis, keepdims, out), correction, root=True)


def _extreme(call: _Reduction, *, largest: bool) -> Dynamic:
    call.require_elements("maximum" if largest else "minimum")
    return call.run(folds.extremes(call.x.dtype, largest=largest), call.x.dtype)[0]


@operation
def min(
    x: Dynamic, /, *, axis: Axes = None, keepdims: bool = False, out: Dynamic = None
) -> Dynamic:
    """The smallest element, or NaN if there is one."""
    return _extreme(_Reduction.of(x, axis, keepdims, out), largest=False)


@operation
def max(
    x: Dynamic, /, *, axis: Axes = None, keepdims: bool = False, out: Dynamic = None
) -> Dynamic:
    """The largest element, or NaN if there is one."""
    return _extreme(_Reduction.of(x, axis, keepdims, out), largest=True)


def _position(
    x: Dynamic, axis: int | None, keepdims: bool, out: Dynamic, *, largest: bool
) -> Dynamic:
    call = _Reduction.of(x, axis, keepdims, out)
    if axis is not None:
        require_axis(axis, call.x.shape)
    call.require_elements("maximum" if largest else "minimum")
    reducer = Position(folds.extreme_types(call.x.dtype, call.count), largest)
    return call.run(reducer, position_type(place([call.x.whole])))[0]


@operation
def argmin(
    x: Dynamic, /, *, axis: int | None = None, keepdims: bool = False, out: Dynamic = None
) -> Dynamic:
    """The position of the first NaN, or else the first minimum. With no axis it is row-major."""
    return _position(x, axis, keepdims, out, largest=False)


@operation
def argmax(
    x: Dynamic, /, *, axis: int | None = None, keepdims: bool = False, out: Dynamic = None
) -> Dynamic:
    """The position of the first NaN, or else the first maximum. With no axis it is row-major."""
    return _position(x, axis, keepdims, out, largest=True)


@operation
def any(
    x: Dynamic, /, *, axis: Axes = None, keepdims: bool = False, out: Dynamic = None
) -> Dynamic:
    """Whether some element is not zero."""
    either = folds.fold(operator.or_, False, dtypes.bool_)
    return _Reduction.of(x, axis, keepdims, out).run(either, dtypes.bool_)[0]


@operation
def all(
    x: Dynamic, /, *, axis: Axes = None, keepdims: bool = False, out: Dynamic = None
) -> Dynamic:
    """Whether no element is zero."""
    both = folds.fold(operator.and_, True, dtypes.bool_)
    return _Reduction.of(x, axis, keepdims, out).run(both, dtypes.bool_)[0]


@operation
def logsumexp(
    x: Dynamic, /, axis: Axes = None, keepdims: bool = False, *, out: Dynamic = None
) -> Dynamic:
    """`log(sum(exp(x)))`, without overflow."""
    call = _Reduction.of(x, axis, keepdims, out)
    result = float_for(call.x.dtype)
    return call.run(LogSumExp((working_type(result),) * 2), result)[0]
