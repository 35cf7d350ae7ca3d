"""`interpolate`: resizes images, with PyTorch's rules for where each result lies in the input."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass

from cubelet.errors import LaunchError
from cubelet.lang.dtypes import DType, f32, f64
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.casts import cast
from cubelet.ops._axes import per_axis, require_choice
from cubelet.ops._operands import operand
from cubelet.ops._replaying import operation
from cubelet.ops._sampling.blending import AxisTaps, Tap, resample, weights
from cubelet.ops._sampling.pooling import Sizes, adaptive_windows, means
from cubelet.ops._sampling.results import outputs_like, require_floats, require_samples
from cubelet.std.floats import clip, floor

# How many axes each mode is for, if not for any number.
_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}
_MODES = "nearest", "nearest-exact", "area", *_RANKS
# In the other modes, PyTorch ignores a factor too close to 1 to change the length.
_ALWAYS_SCALED = "nearest-exact", "bicubic"
# On a longer axis, an f32 coordinate has too few bits left for its fraction.
_LONGEST_IN_F32 = 1 << 16
_LARGEST_FACTOR = 1 << 63


@dataclass(frozen=True)
class _Scaling:
    """`centre` is how far into an element its value lies: a half, unless corners are aligned."""

    mode: str
    scales: tuple[Dynamic, ...]
    centre: Dynamic
    weight_type: DType

    @func
    def taps(self, image: Dynamic, at: Dynamic, lengths: Dynamic) -> tuple[AxisTaps, ...]:
        return tuple(self._along(*axis) for axis in zip(at, self.scales, lengths, strict=True))

    @func
    def _along(self, k: Dynamic, scale: Dynamic, length: Dynamic) -> AxisTaps:
        point = (cast(k, scale.dtype) + self.centre) * scale
        if self.mode.startswith("nearest"):
            return (Tap(min(int(point), length - 1), 1),)
        count, point = 4 if self.mode == "bicubic" else 2, point - self.centre
        point = max(point, 0) if count == 2 else point
        first, fraction = int(floor(point)) + 1 - count // 2, point - floor(point)
        each = enumerate(weights(cast(fraction, self.weight_type), count))
        return tuple(Tap(clip(first + j, 0, length - 1), weight) for j, weight in each)


def _factors(scale_factor: Dynamic, rank: int) -> list[float]:
    given = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor] * rank
    if len(given) != rank or not all(
        isinstance(each, numbers.Real) and each < _LARGEST_FACTOR and float(each) > 0
        for each in given
    ):
        raise LaunchError(
            f"'scale_factor' must be one positive number or {rank}, not {scale_factor!r}"
        )
    return [float(each) for each in given]


@operation
def interpolate(
    input: Dynamic,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    *,
    out: Dynamic = None,
) -> Dynamic:
    """Resize the axes after the first two, to `size` or by `scale_factor`."""
    x = operand(input, "input")
    require_choice(mode, "mode", _MODES)
    rank, blends = x.ndim - 2, mode in _RANKS
    if not 1 <= rank <= 3 or rank != _RANKS.get(mode, rank):
        wanted = _RANKS[mode] + 2 if blends else "3 to 5"
        raise LaunchError(f"mode {mode!r} needs an input of {wanted} axes, not of shape {x.shape}")
    if align_corners is not None and not blends:
        raise LaunchError(f"'align_corners' has no meaning for mode {mode!r}")
    if (size is None) == (scale_factor is None):
        raise LaunchError("give exactly one of 'size' and 'scale_factor'")
    if blends and not (x.dtype.is_integer and x.dtype.itemsize <= 2):
        require_floats(x, "input")
    lengths, factors = require_samples(x, "input", rank), []
    if size is None:
        factors = _factors(scale_factor, rank)
        size = [int(length * factor) for length, factor in zip(lengths, factors, strict=True)]
    sizes = per_axis(size, "size", rank, 0)
    if mode == "area":
        return means(x, adaptive_windows(lengths, sizes), None, out)
    (result,) = outputs_like(out, (*x.shape[:2], *sizes), [x.dtype], [x])
    long = max(*lengths, *sizes) > _LONGEST_IN_F32 and result.device.supports(f64)
    real = (f64 if long or (blends and x.dtype is f64) else f32).dtype.type
    scales = []
    for k, (length, count) in enumerate(zip(lengths, sizes, strict=True)):
        if align_corners:
            scales.append((length - 1) / (count - 1) if count > 1 else 0)
        elif factors and not recompute_scale_factor and (count != length or mode in _ALWAYS_SCALED):
            scales.append(1 / factors[k])
        else:
            scales.append(length / (count or 1))
    centre = real(0 if align_corners or mode == "nearest" else 0.5)
    scaling = _Scaling(mode, tuple(map(real, scales)), centre, f64 if x.dtype is f64 else f32)
    resample(scaling, mode, result.target, x)
    return result.finish()
