"""The kernel that interpolation and grid sampling share: weighted taps on each axis of an image.

A locator's `taps(image, at, lengths)` gives, for each axis, the taps of the result at `at`.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.casts import cast
from cubelet.lang.values.positions import coords
from cubelet.ops._launching import kernel_for
from cubelet.ops._operands import Operand
from cubelet.std.floats import round

# Where channels are not last, a unit finds its taps once and uses them for this many.
_CHANNELS = 8
# The slope of the cubic kernel at distance 1, as PyTorch has it.
_SLOPE = -0.75


class Tap(NamedTuple):
    """The position is always inside the axis. One that does not exist stands for a zero."""

    position: Dynamic
    weight: Dynamic
    exists: Dynamic = True


AxisTaps: TypeAlias = tuple[Tap, ...]


@func
def weights(fraction: Dynamic, count: int) -> tuple[Dynamic, ...]:
    """Of 2 or 4 neighbours, for a point this far past the first of the middle pair."""
    rest = 1 - fraction
    if count == 2:
        return rest, fraction
    near = [((_SLOPE + 2) * d - (_SLOPE + 3)) * d * d + 1 for d in (fraction, rest)]
    return _SLOPE * fraction * rest * rest, *near, _SLOPE * rest * fraction * fraction


@func
def _blend(
    x: Tensor, taps: tuple[AxisTaps, ...], at: tuple[Dynamic, ...], exists: Dynamic = True
) -> Dynamic:
    if not taps:
        value = x[at]
        return value if exists else 0
    values = [_blend(x, taps[1:], (*at, tap.position), exists & tap.exists) for tap in taps[0]]
    if len(values) == 1:
        return values[0]
    return sum(value * tap.weight for value, tap in zip(values, taps[0], strict=True))


@func
def _narrowed(value: Dynamic, like: Tensor) -> Dynamic:
    rounds = value.dtype.is_float and not like.dtype.is_float
    return cast(round(value) if rounds else value, like.dtype)


def _resample(locator: Dynamic, target: Tensor, x: Tensor, channels_last: Comptime[bool]) -> None:
    image, *rest = coords()
    first, at = (rest[-1], rest[:-1]) if channels_last else (rest[0] * _CHANNELS, rest[1:])
    taps = locator.taps(image, at, x.shape[2:])
    if channels_last:
        target[(image, first, *at)] = _narrowed(_blend(x, taps, (image, first)), target)
    else:
        for channel in range(first, min(first + _CHANNELS, x.shape[1])):
            target[(image, channel, *at)] = _narrowed(_blend(x, taps, (image, channel)), target)


def resample(locator: Dynamic, mode: str, target: Operand, x: Operand) -> None:
    """Both have the shape (images, channels, ...). Units follow the target's memory."""
    images, channels, *sizes = target.shape
    steps = [abs(step) for step, n in zip(target.strides[2:], sizes, strict=True) if n > 1]
    last = channels >= _CHANNELS and all(abs(target.strides[1]) < step for step in steps)
    units = (images, *sizes, channels) if last else (images, -(-channels // _CHANNELS), *sizes)
    kind = mode, x.ndim, x.dtype, last
    if target.size:
        kernel_for(_resample, kind).over(units)(locator, target.value, x.value, last)
