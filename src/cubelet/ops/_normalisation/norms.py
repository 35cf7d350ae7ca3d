"""Each normalisation in two forms: by one team for a whole line, and by reductions and a map."""

from __future__ import annotations

import math
from dataclasses import dataclass
from operator import add

from cubelet.lang.annotations import Comptime
from cubelet.lang.dtypes import DType
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.casts import cast
from cubelet.ops._axes import Shape
from cubelet.ops._map import map_into
from cubelet.ops._normalisation.rows import Near, Row
from cubelet.ops._normalisation.swept import Swept
from cubelet.ops._numbers import working_type
from cubelet.ops._operands import Operand
from cubelet.ops._reduction.call import reduce_into
from cubelet.ops._reduction.reducers import Exponentials, Mean, Moments, Reducer
from cubelet.ops._teams import State
from cubelet.std.floats import isfinite, unfused
from cubelet.std.maths import exp, log, rsqrt


def _statistics(reducer: Reducer, x: Operand, axes: Shape, count: int) -> list[Operand]:
    shape = [1 if k in axes else size for k, size in enumerate(x.shape)]
    found = [x.new(shape, reducer.types[0]) for _ in range(count)]
    reduce_into(reducer, found, [x], axes)
    return found


def moments(x: Operand, axes: Shape) -> list[Operand]:
    """The mean and the biased variance, which keep the axes."""
    dtype, count = working_type(x.dtype), math.prod(x.shape[k] for k in axes)
    return _statistics(Moments((dtype,) * 4, dtype.dtype.type(count)), x, axes, 2)


@func
def _affine(v: Dynamic, weight: Dynamic, bias: Dynamic) -> Dynamic:
    v = v if weight is None else v * cast(weight, v.dtype)
    return v if bias is None else v + cast(bias, v.dtype)


@func
def _inverse_deviation(variance: Dynamic, eps: Dynamic) -> Dynamic:
    return rsqrt(cast(variance, eps.dtype) + eps)


@func
def _standardised(
    v: Dynamic, mean: Dynamic, scale: Dynamic, weight: Dynamic, bias: Dynamic
) -> Dynamic:
    centred = v if mean is None else unfused(v - cast(mean, scale.dtype))
    return _affine(centred * scale, weight, bias)


def standardise(
    target: Operand,
    x: Operand,
    statistics: tuple[Operand | None, Operand],
    eps: Dynamic,
    weight: Operand | None,
    bias: Operand | None,
) -> None:
    """`statistics` are any mean, and the variance. All broadcast."""
    mean, variance = statistics
    scale = x.new(variance.shape, working_type(x.dtype))
    map_into(_inverse_deviation, scale, variance, eps)
    map_into(_standardised, target, x, mean, scale, weight, bias)


@dataclass(frozen=True)
class Softmax:
    logarithm: Comptime[bool]

    def tolerates_fast_math(self, dtype: DType) -> bool:
        """A GPU's own `exp` is off by up to 2**-16, which rounding to 16 bits all but hides."""
        return dtype.itemsize <= 2 and not self.logarithm

    @func
    def of_row(self, row: Near | Swept, weight: None, bias: None) -> None:
        if isinstance(row, Swept):
            found = row.statistics(_Partition((row.dtype,) * 2, self.logarithm))
            row.store(lambda v, j: (_log_share if self.logarithm else _share)(v, *found))
            return
        # This maximum may lose a NaN, which the sum then finds.
        top = row.reduce(lambda v: v, lambda a, b: where(a > b, a, b), -math.inf)
        if self.logarithm:
            shift = log(row.reduce(lambda v: exp(v - top)))
            row.store(lambda v, j: _log_share(v, top, shift))
        else:
            powers, total = row.summed(lambda v: exp(v - top))
            scale = 1 / total
            powers.store(lambda v, j: v * scale)

    def in_passes(self, target: Operand, x: Operand, axes: Shape, weight: None, bias: None) -> None:
        statistics = _statistics(
            _Partition((working_type(x.dtype),) * 2, self.logarithm), x, axes, 2
        )
        map_into(_log_share if self.logarithm else _share, target, x, *statistics)


@dataclass(frozen=True)
class _Partition(Exponentials):
    logarithm: Comptime[bool]

    @func
    def finish(self, state: State) -> State:
        total = where(isfinite(state[0]), state[1], math.nan)
        return state[0], log(total) if self.logarithm else 1 / total


@func
def _share(v: Dynamic, top: Dynamic, scale: Dynamic) -> Dynamic:
    return exp(v - top) * scale


@func
def _log_share(v: Dynamic, top: Dynamic, shift: Dynamic) -> Dynamic:
    return unfused(v - top) - shift


@dataclass(frozen=True)
class Standard:
    """Layer norm, or RMS norm if it is not `centred`."""

    centred: Comptime[bool]
    eps: Dynamic

    def tolerates_fast_math(self, dtype: DType) -> bool:
        return False

    @func
    def of_row(self, row: Row, weight: Dynamic, bias: Dynamic) -> None:
        count = cast(row.length, row.dtype)
        if self.centred and isinstance(row, Swept):
            mean, variance = row.statistics(Moments((row.dtype,) * 4, count))
        elif self.centred:
            # The sum's rounding, which a small deviation would magnify, shows in the second pass.
            rough = unfused(row.reduce(lambda v: v) / count)

            def gap(v: Dynamic) -> Dynamic:
                return unfused(v - rough)

            gaps, squares = row.sums(gap, lambda v: gap(v) * gap(v))
            error = unfused(gaps / count)
            mean, variance = unfused(rough + error), max(squares / count - error * error, 0)
        else:
            mean, variance = None, row.reduce(lambda v: v * v) / count
        scale = _inverse_deviation(variance, self.eps)

        def result(v: Dynamic, j: Dynamic) -> Dynamic:
            return _standardised(
                v, mean, scale, *[x if x is None else x[j] for x in (weight, bias)]
            )

        row.store(result)

    def in_passes(
        self, target: Operand, x: Operand, axes: Shape, weight: Operand | None, bias: Operand | None
    ) -> None:
        if self.centred:
            mean, variance = moments(x, axes)
        else:
            dtype, count = working_type(x.dtype), math.prod(x.shape[k] for k in axes)
            zero, divisor = dtype.dtype.type(0), dtype.dtype.type(count)
            squares = _MeanSquare((dtype,), add, (zero,), False, divisor)
            mean, (variance,) = None, _statistics(squares, x, axes, 1)
        standardise(target, x, (mean, variance), self.eps, weight, bias)


@dataclass(frozen=True)
class _MeanSquare(Mean):
    @func
    def load(self, values: State, position: Dynamic) -> State:
        return (values[0] * values[0],)
