"""The one sliding window: puts the axes in memory order, chooses a strategy and launches it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cubelet.devices.device import Device
from cubelet.lang.dtypes import find_dtype, i32, i64
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape, by_stride, divisors
from cubelet.ops._launching import kernel_for
from cubelet.ops._operands import Operand
from cubelet.ops._sampling import kernels
from cubelet.ops._sampling.reducers import Largest, LargestGradient, Reducer
from cubelet.ops._sampling.taps import Sliding
from cubelet.ops._sampling.windows import SHORT_STRIDE, Regular, Window
from cubelet.runtime.kernel import kernel
from cubelet.runtime.shapes import planes
from cubelet.std.division import FastDivmod

# A box of up to this many taps is written out.
_MOST_UNROLLED = 27
# Fewer neighbouring elements than this do not fill a register, or a sector of a GPU's memory.
_SHORT_ROW = 8
# Boxes are cut until there are this many parts in all, which keeps their states within 1 MiB,
_MOST_PARTS = 1 << 16
# or until a unit has this few taps: on a GPU, and on the CPU.
_FEWEST_TAPS = {False: 32, True: 256}
_GPU_CUBE = 128

_check_indices = kernel(kernels.check_indices)


class _Axis(NamedTuple):
    """`strides` has one for each tensor, and first that of a tensor of elements, not of windows."""

    window: Window
    place: int
    strides: Shape

    @property
    def passes(self) -> bool:
        return isinstance(self.window, Regular) and self.window.is_identity


class Strategy(NamedTuple):
    by_planes: bool
    parts: int


@dataclass(frozen=True)
class _Plan:
    axes: tuple[_Axis, ...]
    strategy: Strategy
    walk: kernels.Walk
    # What compiling depends on, without the sizes.
    outline: str

    def views(self, tensors: Sequence[Operand]) -> list[Operand]:
        return [
            x.strided(
                [axis.window.windows if k else axis.window.length for axis in self.axes],
                [axis.strides[k] for axis in self.axes],
            )
            for k, x in enumerate(tensors)
        ]


def _merged(outer: _Axis, inner: _Axis) -> _Axis | None:
    """Two axes as one, if both pass through, or if one window has all of both."""
    a, b = outer.window, inner.window
    if not isinstance(a, Regular) or not isinstance(b, Regular):
        return None
    whole, length = a.is_whole and b.is_whole, a.length * b.length
    steps = zip((outer.place, *outer.strides), (inner.place, *inner.strides), strict=True)
    if not (whole or (outer.passes and inner.passes)) or any(
        far != near * b.length for far, near in list(steps)[: 2 if whole else None]
    ):
        return None
    return inner._replace(
        window=Regular(length, 1, length) if whole else Regular(length, length, 1)
    )


def _arranged(windows: Sequence[Window], indexed: int, strides: Sequence[Shape]) -> list[_Axis]:
    """The fewest axes, from the outermost in the elements' memory to the innermost."""
    axes: list[_Axis] = []
    for k in by_stride(range(len(windows)), strides[0]):
        place = math.prod(w.length for w in windows[k + 1 :]) if k >= len(windows) - indexed else 0
        axis = _Axis(windows[k], place, tuple(each[k] for each in strides))
        if axis.passes and axis.window.length == 1:
            continue
        axes[-1:] = [both] if axes and (both := _merged(axes[-1], axis)) else [*axes[-1:], axis]
    return axes or [_Axis(Regular(1, 1, 1), 0, (0,) * len(strides))]


def choose(device: Device, sizes: Shape, taps: Shape, spacings: Shape) -> Strategy:
    """For results of these sizes, with so many taps on each axis, and boxes so far apart."""
    inner = max((k for k, count in enumerate(taps) if count > 1), default=None)
    if inner is None or math.prod(taps) <= _MOST_UNROLLED:
        return Strategy(False, 1)
    apart = spacings[inner] > SHORT_STRIDE or sizes[inner] < _SHORT_ROW
    by_planes = apart and taps[inner] >= _SHORT_ROW > math.prod(sizes[inner + 1 :])
    each = math.prod(taps) // (device.plane_dim if by_planes else 1)
    most = _MOST_PARTS // math.prod(sizes)
    return Strategy(by_planes, max(min(each // _FEWEST_TAPS[device.is_simd], most), 1))


@functools.lru_cache(maxsize=1024)
def _plan(
    device: Device,
    windows: tuple[Window, ...],
    indexed: int,
    strides: tuple[Shape, ...],
    backward: bool,
) -> _Plan:
    axes = _arranged(windows, indexed, strides)

    def size(axis: _Axis) -> int:
        return axis.window.length if backward else axis.window.windows

    counts = [axis.window.most(backward) for axis in axes]
    spacings = tuple(0 if backward else axis.window.stride for axis in axes)
    by_planes, parts = choose(device, tuple(map(size, axes)), tuple(counts), spacings)
    if not by_planes:
        # Neighbouring units differ on the last axis, which must therefore have several results.
        axes.sort(key=lambda axis: size(axis) > 1)
        counts = [axis.window.most(backward) for axis in axes]
    longest, last = counts.index(max(counts)), axes[-1].window
    part_size = -(-counts[longest] // parts)
    parts = -(-counts[longest] // part_size)
    unroll = not by_planes and parts == 1 and math.prod(counts) <= _MOST_UNROLLED
    phases: tuple[Sliding, ...] = ()
    if backward and unroll and isinstance(last, Regular) and last.dilation == 1:
        phases = last.phases() if 1 < last.stride <= SHORT_STRIDE else ()
    walk = kernels.Walk(
        taps=tuple(
            None if a.passes else (a.window.backward if backward else a.window.forward)(unroll)
            for a in axes
        ),
        phases=phases,
        windows=tuple(None if axis.passes else axis.window.forward() for axis in axes),
        places=tuple(axis.place or None for axis in axes),
        part_size=part_size,
        reach=max(axis.window.reach for axis in axes),
        split_axis=longest if parts > 1 else None,
        shared_axis=max(k for k, n in enumerate(counts) if n > 1) if by_planes else None,
        masked_axis=len(axes) - 1 if device.is_simd else None,
        backward=backward,
    )
    kinds = [taps and (type(taps), taps.unrolled) for taps in walk.taps]
    outline = repr((kinds, len(phases), walk.split_axis, walk.shared_axis))
    return _Plan(tuple(axes), Strategy(by_planes, parts), walk, outline)


def _values(tensors: Sequence[Operand]) -> tuple[Dynamic, ...]:
    return tuple(x.value for x in tensors)


def slide(
    device: Device,
    reducer: Reducer,
    windows: Sequence[Window],
    elements: Operand,
    pooled: Sequence[Operand],
    *,
    backward: bool = False,
) -> None:
    """Fill the tensors `pooled`, which have a value for each window, or else the `elements`.

    The windows lie on the last axes of the elements. Nothing is written if any tensor is empty.
    """
    tensors = [elements, *pooled]
    if not all(x.size for x in tensors):
        return
    others = (Regular(n, n, 1) for n in elements.shape[: elements.ndim - len(windows)])
    indexed = len(windows) if isinstance(reducer, Largest | LargestGradient) else 0
    plan = _plan(device, (*others, *windows), indexed, tuple(x.strides for x in tensors), backward)
    views, walk, (by_planes, parts) = plan.views(tensors), plan.walk, plan.strategy
    targets, sources = (views[:1], views[1:]) if backward else (views[1:], views[:1])
    shape, kind = targets[0].shape, (plan.outline, type(reducer).__name__, elements.dtype)
    if isinstance(reducer, LargestGradient):
        lengths = tuple(FastDivmod(a.window.length) if a.place else None for a in plan.axes)
        _check_indices.over(sources[1].shape)(walk, sources[1].value, lengths)

    def launch_planes(function: Callable[..., None], *sides: list[Operand]) -> None:
        count = 1 if device.is_simd else max(_GPU_CUBE // device.plane_dim, 1)
        launch = kernel_for(function, kind)[-(-sides[0][0].size // count), planes(count)]
        launch(walk, reducer, *map(_values, sides), divisors(sides[0][0].shape))

    first = targets
    if parts > 1:
        types = [find_dtype(reducer.identity.dtype)]
        types += [i64 if reducer.end >> 31 else i32] if isinstance(reducer, Largest) else []
        first = [targets[0].new((*shape, parts), dtype) for dtype in types]
    if by_planes:
        launch_planes(kernels.by_planes, first, sources)
    else:
        function, units = kernels.by_units, (parts, *shape) if parts > 1 else shape
        if walk.phases:
            function, units = kernels.by_runs, (*shape[:-1], -(-shape[-1] // len(walk.phases)))
        kernel_for(function, kind).over(units)(walk, reducer, _values(first), _values(sources))
    if parts > 1:
        launch_planes(kernels.join, targets, first)
