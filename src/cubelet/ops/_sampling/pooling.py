"""`reduce_window`, and the pooling functions, which are particular windows and reducers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from cubelet.errors import LaunchError
from cubelet.lang.dtypes import DType, bool_, widened
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum
from cubelet.ops._axes import Shape, per_axis, require_integer
from cubelet.ops._copies import fill
from cubelet.ops._numbers import position_type, require_dtype, scalar, working_type
from cubelet.ops._operands import Operand, operand
from cubelet.ops._replaying import operation
from cubelet.ops._sampling.reducers import Folded, Largest, Mean, Reducer
from cubelet.ops._sampling.results import FLOATS, outputs_like, require_floats, require_samples
from cubelet.ops._sampling.sliding import slide
from cubelet.ops._sampling.windows import Window, adaptive, pooling_windows, regular
from cubelet.ops._tuples import Extremes
from cubelet.runtime.placement import place

Sizes: TypeAlias = int | Sequence[int]


def _pool(
    x: Operand, windows: Sequence[Window], reducer: Reducer, dtypes: list[DType], out: Dynamic
) -> Dynamic:
    shape = *x.shape[: x.ndim - len(windows)], *(window.windows for window in windows)
    results = outputs_like(out, shape, dtypes, [x])
    if not x.size:
        fill(results[0].target, reducer.identity)
    slide(results[0].device, reducer, windows, x, [each.target for each in results])
    found = [each.finish() for each in results]
    return found[0] if len(found) == 1 else Extremes(*found)


def _require_arithmetic(dtype: DType) -> DType:
    if dtype.is_float and dtype not in FLOATS:
        raise LaunchError(f"windows need a number type that has arithmetic, not {dtype}")
    return dtype


@operation
def reduce_window(
    function: Callable[..., Dynamic],
    x: Dynamic,
    /,
    identity: float,
    window: Sizes,
    *,
    stride: Sizes = 1,
    padding: int | Sequence[int | tuple[int, int]] = 0,
    dilation: Sizes = 1,
    dtype: Dynamic = None,
    out: Dynamic = None,
) -> Dynamic:
    """Combine each window of the last `len(window)` axes by `function`, in any order."""
    source, rank = operand(x, "x"), len(window) if isinstance(window, Sequence) else 1
    _require_arithmetic(source.dtype)
    kind = _require_arithmetic(require_dtype(dtype, source.dtype))
    if not callable(function):
        raise LaunchError(f"'function' must be a function of two numbers, not {function!r}")
    if rank > source.ndim:
        raise LaunchError(f"a window of {window} has more axes than 'x' of shape {source.shape}")
    pads = padding if isinstance(padding, tuple | list) else [padding] * rank
    if len(pads) != rank:
        raise LaunchError(
            f"'padding' must be one integer, or an integer or a pair for each of {rank} axes"
        )
    axes = zip(
        source.shape[source.ndim - rank :],
        per_axis(window, "window", rank, 1),
        per_axis(stride, "stride", rank, 1),
        per_axis(dilation, "dilation", rank, 1),
        [per_axis(each, "padding", 2, 0) for each in pads],
        strict=True,
    )
    reducer = Folded(scalar(identity, working_type(kind), "identity"), function)
    return _pool(source, [regular(*axis) for axis in axes], reducer, [kind], out)


def adaptive_windows(lengths: Shape, output_size: Dynamic) -> tuple[Window, ...]:
    """An axis whose size is None keeps its length."""
    if isinstance(output_size, tuple | list) and len(output_size) == len(lengths):
        pairs = zip(output_size, lengths, strict=True)
        output_size = [length if size is None else size for size, length in pairs]
    return tuple(map(adaptive, lengths, per_axis(output_size, "output_size", len(lengths), 0)))


def zero(dtype: DType) -> Dynamic:
    return widened(dtype).dtype.type(0)


def divisor_of(override: int | None) -> float | None:
    if override is not None and not require_integer(override, "divisor_override"):
        raise LaunchError("'divisor_override' must not be 0")
    return None if override is None else float(override)


@func
def _larger(a: Dynamic, b: Dynamic) -> Dynamic:
    return maximum(a, b)


def _maxima(x: Operand, windows: Sequence[Window], with_indices: bool, out: Dynamic) -> Dynamic:
    dtype = _require_arithmetic(x.dtype)
    lowest = widened(dtype).dtype.type(
        -math.inf if dtype.is_float else 0 if dtype is bool_ else dtype.min
    )
    if not with_indices:
        return _pool(x, windows, Folded(lowest, _larger), [dtype], out)
    reducer = Largest(lowest, math.prod(window.length for window in windows))
    return _pool(x, windows, reducer, [dtype, position_type(place([x.whole]))], out)


def means(x: Operand, windows: Sequence[Window], divisor: float | None, out: Dynamic) -> Dynamic:
    dtype = require_floats(x, "input").dtype
    return _pool(x, windows, Mean(zero(dtype), divisor), [dtype], out)


def _for_each_rank(make: Callable[[int], Callable[..., Dynamic]]) -> list[Callable[..., Dynamic]]:
    found = [make(rank) for rank in (1, 2, 3)]
    for rank, function in enumerate(found, 1):
        function.__name__ = function.__qualname__ = f"{function.__name__}{rank}d"
    return [operation(function) for function in found]


def _max_pool(rank: int) -> Callable[..., Dynamic]:
    def max_pool(
        input: Dynamic,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        *,
        out: Dynamic = None,
    ) -> Dynamic:
        """The largest element of each window, and with `return_indices` where it is."""
        x = operand(input, "input")
        lengths = require_samples(x, "input", rank)
        windows = pooling_windows(lengths, kernel_size, stride, padding, dilation, ceil_mode)
        return _maxima(x, windows, return_indices, out)

    return max_pool


def _avg_pool(rank: int) -> Callable[..., Dynamic]:
    def avg_pool(
        input: Dynamic,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        out: Dynamic = None,
    ) -> Dynamic:
        """The mean of each window."""
        x = operand(input, "input")
        lengths = require_samples(x, "input", rank)
        windows = pooling_windows(
            lengths, kernel_size, stride, padding, 1, ceil_mode, count_include_pad
        )
        return means(x, windows, divisor_of(divisor_override), out)

    return avg_pool


def _adaptive_max_pool(rank: int) -> Callable[..., Dynamic]:
    def adaptive_max_pool(
        input: Dynamic,
        output_size: int | Sequence[int | None],
        return_indices: bool = False,
        *,
        out: Dynamic = None,
    ) -> Dynamic:
        """The largest element of each of `output_size` windows that together cover the input."""
        x = operand(input, "input")
        windows = adaptive_windows(require_samples(x, "input", rank), output_size)
        return _maxima(x, windows, return_indices, out)

    return adaptive_max_pool


def _adaptive_avg_pool(rank: int) -> Callable[..., Dynamic]:
    def adaptive_avg_pool(
        input: Dynamic, output_size: int | Sequence[int | None], *, out: Dynamic = None
    ) -> Dynamic:
        """The mean of each of `output_size` windows that together cover the input."""
        x = operand(input, "input")
        return means(x, adaptive_windows(require_samples(x, "input", rank), output_size), None, out)

    return adaptive_avg_pool


max_pool1d, max_pool2d, max_pool3d = _for_each_rank(_max_pool)
avg_pool1d, avg_pool2d, avg_pool3d = _for_each_rank(_avg_pool)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = _for_each_rank(_adaptive_max_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = _for_each_rank(_adaptive_avg_pool)
