"""The one element-wise kernel: any function, of tensors that broadcast, into one or several."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic, with_checks
from cubelet.ops._axes import Shape, by_stride, divisors, merged, own_place
from cubelet.ops._launching import kernel_for
from cubelet.ops._operands import Operand
from cubelet.ops._planning import SIMD_ROW, interned
from cubelet.runtime.dlpack import packed
from cubelet.runtime.placement import place
from cubelet.std.division import FastDivmod

# A GPU's thread stays within a row, so shorter rows than this are run as one.
_SHORT_ROW = 12


@dataclass(frozen=True)
class _Walk:
    """A tensor has only the axes along which it changes, and runs forwards along them."""

    axes: tuple[int, ...]
    backwards: tuple[bool, ...]


# A tensor's walk, and the shape, strides and offset that go with it.
_View = tuple[_Walk, Shape, Shape, int]


@func
def _position(x: Tensor, walk: Dynamic, at: tuple[Dynamic, ...]) -> tuple[Dynamic, ...]:
    return tuple(
        x.shape[k] - 1 - at[axis] if walk.backwards[k] else at[axis]
        for k, axis in enumerate(walk.axes)
    )


def _map(
    function: Comptime[Callable[..., Dynamic]],
    targets: tuple[Tensor, ...],
    sources: tuple[Dynamic, ...],
    sizes: tuple[FastDivmod | None, ...],
    walks: Comptime[tuple[_Walk | None, ...]],
) -> None:
    at = own_place(sizes)
    reads = zip(sources, walks[len(targets) :], strict=True)
    found = with_checks(
        function, *[x if walk is None else x[_position(x, walk, at)] for x, walk in reads]
    )
    results = found if isinstance(found, tuple) else (found,)
    for target, walk, value in zip(targets, walks[: len(targets)], results, strict=True):
        target[_position(target, walk, at)] = value


@functools.lru_cache(maxsize=4096)
def _arrange(shape: Shape, strides: tuple[Shape, ...]) -> tuple[Shape, list[_View]]:
    """The launch's shape, which follows the first tensor's memory, and each tensor's view."""
    order = by_stride(range(len(shape)), strides[0])
    sizes, steps = merged([shape[k] for k in order], [[each[k] for k in order] for each in strides])
    views = []
    for step in steps:
        axes = tuple(axis for axis, stride in enumerate(step) if stride)
        walk = interned(_Walk(axes, tuple(step[k] < 0 for k in axes)))
        offset = sum(min(step[k], 0) * (sizes[k] - 1) for k in axes)
        views.append(
            (walk, tuple(sizes[k] for k in axes), tuple(abs(step[k]) for k in axes), offset)
        )
    return sizes or (1,), views


def _by_position(sizes: Shape, views: Sequence[_View]) -> list[_View]:
    """With each packed tensor as one axis, which the last number of `own_place` indexes."""
    whole = interned(_Walk((len(sizes),), (False,))), (math.prod(sizes),), (1,), 0
    return [whole if view[1:] == (sizes, packed(sizes), 0) else view for view in views]


def map_into(
    function: Callable[..., Dynamic],
    targets: Operand | Sequence[Operand],
    *sources: Dynamic,
    kind: Hashable = None,
) -> None:
    """Store `function(*sources)` at each position of the targets, which have one shape.

    A source that is an `Operand` broadcasts, and any other is passed whole, as to a kernel. A
    target may be a source, but must not otherwise overlap one. Functions of one `kind` share a
    kernel object; by default, those with the same code.
    """
    outs = [targets] if isinstance(targets, Operand) else list(targets)
    shape = outs[0].shape
    tensors = outs + [x.broadcast(shape) for x in sources if isinstance(x, Operand)]
    if 0 in shape:
        return
    sizes, views = _arrange(shape, tuple(x.strides for x in tensors))
    flat = len(sizes) > 1 and sizes[-1] < _SHORT_ROW
    if flat and place([x.whole for x in tensors]).is_simd:
        flat = sizes[-1] < SIMD_ROW
        views = _by_position(sizes, views) if flat else views
    placed = ((view[0], x.strided(*view[1:]).value) for x, view in zip(tensors, views, strict=True))
    pairs = [next(placed) if isinstance(x, Operand) else (None, x) for x in (*outs, *sources)]
    walks, values = interned(tuple(pair[0] for pair in pairs)), tuple(pair[1] for pair in pairs)
    kind = kind or getattr(function, "__code__", None), walks, flat, *(x.dtype for x in tensors)
    kernel_for(_map, kind).over(math.prod(sizes) if flat else sizes)(
        function, values[: len(outs)], values[len(outs) :], divisors(sizes) if flat else (), walks
    )
