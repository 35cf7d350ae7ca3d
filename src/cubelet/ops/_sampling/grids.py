"""`grid_sample`: reads images at given points, on a scale on which each axis spans -1 to 1."""

from __future__ import annotations

from dataclasses import dataclass

from cubelet.errors import LaunchError
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.ops._axes import require_choice
from cubelet.ops._operands import operand
from cubelet.ops._replaying import operation
from cubelet.ops._sampling.blending import AxisTaps, Tap, resample, weights
from cubelet.ops._sampling.results import outputs_like, require_floats, require_samples
from cubelet.std.floats import clip, floor, isfinite, isnan, round

_TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
_PADDINGS = "zeros", "border", "reflection"
# From this far outside an axis, no tap reaches it.
_OUTSIDE = 3


@func
def _reflected(point: Dynamic) -> Dynamic:
    """Mirrored at -1 and 1 until it lies between them. Each step is exact, however large it is."""
    point = where(isfinite(point), point, -1)
    point -= 4 * round(point * 0.25)
    return where(point > 1, 2 - point, where(point < -1, -2 - point, point))


@dataclass(frozen=True)
class _Grid:
    points: Tensor
    count: Comptime[int]
    padding: str
    aligned: Comptime[bool]

    @func
    def taps(self, image: Dynamic, at: Dynamic, lengths: Dynamic) -> tuple[AxisTaps, ...]:
        """A point's first coordinate is for the last axis."""
        points = [float(self.points[(image, *at, k)]) for k in range(len(at))]
        return tuple(self._along(*axis) for axis in zip(points[::-1], lengths, strict=True))

    @func
    def _along(self, point: Dynamic, length: Dynamic) -> AxisTaps:
        if self.padding == "reflection":
            point = _reflected(point)
        # Bounded first, since an infinity times a length of 0 would be NaN.
        far = 2 * _OUTSIDE + 1
        point = clip(where(isnan(point), -1, point), -far, far) + 1
        point = point * 0.5 * (length - 1) if self.aligned else (point * length - 1) * 0.5
        if self.padding != "zeros" and self.count < 4:
            point = clip(point, 0, length - 1)
        point = clip(point, -_OUTSIDE, length + _OUTSIDE)
        if self.count == 1:
            return (self._tap(int(round(point)), 1, length),)
        first = int(floor(point)) + 1 - self.count // 2
        each = enumerate(weights(point - floor(point), self.count))
        return tuple(self._tap(first + k, weight, length) for k, weight in each)

    @func
    def _tap(self, position: Dynamic, weight: Dynamic, length: Dynamic) -> Tap:
        if self.padding == "reflection" and self.count == 4:
            low, high = (0, 2 * length - 2) if self.aligned else (-1, 2 * length - 1)
            position = max(position, low - position)
            position = min(position, high - position)
        inside = clip(position, 0, length - 1)
        zeroed = self.padding == "zeros" or self.count == 2
        return Tap(inside, weight, inside == position if zeroed else True)


@operation
def grid_sample(
    input: Dynamic,
    grid: Dynamic,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
    *,
    out: Dynamic = None,
) -> Dynamic:
    """The values of `input`, of shape (N, C, H, W) or (N, C, D, H, W), at the points of `grid`."""
    x = require_floats(operand(input, "input"), "input")
    points, rank = require_floats(operand(grid, "grid"), "grid"), x.ndim - 2
    require_choice(mode, "mode", (*_TAPS,))
    require_choice(padding_mode, "padding_mode", _PADDINGS)
    if (
        rank not in (2, 3)
        or points.ndim != x.ndim
        or (points.shape[0], points.shape[-1]) != (x.shape[0], rank)
    ):
        raise LaunchError(
            "'input' and 'grid' must be (N, C, H, W) and (N, h, w, 2), or (N, C, D, H, W) and "
            f"(N, d, h, w, 3), not {x.shape} and {points.shape}"
        )
    require_samples(x, "input", rank)
    (result,) = outputs_like(out, (*x.shape[:2], *points.shape[1:-1]), [x.dtype], [x, points])
    locator = _Grid(points.value, _TAPS[mode], padding_mode, bool(align_corners))
    resample(locator, f"{mode} {padding_mode}", result.target, x)
    return result.finish()
