"""Windows on the last two axes of a batch of matrices, for kernels that work tile by tile."""

from __future__ import annotations

from collections.abc import Sequence

from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.tile import Window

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
    x: Dynamic, start: Sequence[Dynamic], shape: tuple[int, int], boundary: Dynamic = 0
) -> Window:
    """On a tensor of any rank."""
    if x.ndim > _MOST_AXES:
        return Window.at(x[tuple(start[:-2])], start[-2:], shape, boundary)
    return Window.at(x, start, shape, boundary)


@func
def rolling(x: Dynamic, shape: tuple[int, int]) -> tuple[Dynamic, Dynamic]:
    """A pipeline's source of tiles from any of the matrices of `x`."""
    return x, Window.at(x, (0,) * x.ndim, shape).layout
