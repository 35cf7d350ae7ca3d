"""Windows on the last two axes of a batch of matrices, for kernels that work tile by tile."""

from __future__ import annotations

from collections.abc import Sequence

from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic

_MOST_AXES = 5


@func
def ceil_div(a: Dynamic, b: Dynamic) -> Dynamic:
    return (a + b - 1) // b


@func
def unravel(number: Dynamic, shape: Sequence[Dynamic]) -> tuple[Dynamic, ...]:
    """The index at a row-major position."""
    index: list[Dynamic] = []
    for size in shape[:0:-1]:
        number, coordinate = divmod(number, size)
        index.insert(0, coordinate)
    return (number, *index)[: len(shape)]


@func
def broadcast(x: Dynamic, index: Sequence[Dynamic], axes: int = 0) -> tuple[Dynamic, ...]:
    """The index into all but the last `axes` of `x`, for one into a shape that it broadcasts to."""
    own = x.shape[: x.ndim - axes]
    given = index[len(index) - len(own) :]
    return tuple(min(at, size - 1) for at, size in zip(given, own, strict=True))


@func
def window(
    x: Dynamic, batch: Sequence[Dynamic], start: Sequence[Dynamic], shape: Sequence[int]
) -> tuple[Dynamic, Dynamic]:
    """A tensor and a window on one of its matrices."""
    if x.ndim > _MOST_AXES:
        return window(x[tuple(batch)], (), start, shape)
    return x, x.layout().slice((*batch, *start), (*(1 for _ in batch), *shape))


@func
def rolling(x: Dynamic, shape: Sequence[int]) -> tuple[Dynamic, Dynamic]:
    """A pipeline's source of tiles from any of the matrices of `x`."""
    return window(x, (0,) * (x.ndim - 2), (0, 0), shape)
