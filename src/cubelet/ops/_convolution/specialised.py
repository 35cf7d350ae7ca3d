"""The implicit product for a copy engine, which gathers patches and pads them at no cost.

For one tap, a strip of pixels reads a window on a channels-last image. The strip is a box, which
may span the batch. One role copies two strips and the weights, and each strip has a role to
multiply it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

from cubelet import tile
from cubelet.ir.tiles import CHUNK_BYTES
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import f32
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.positions import CUBE_COUNT, CUBE_POS
from cubelet.ops._axes import Shape, divisors, unravel
from cubelet.ops._batches import ceil_div, rolling
from cubelet.ops._convolution.correlation import Correlation, Slide, split_groups
from cubelet.ops._copies import contiguous, copy_into, reshaped
from cubelet.ops._launching import kernel_for
from cubelet.ops._operands import Operand
from cubelet.ops._packing import contiguous_axis
from cubelet.ops._planning import interned, processors
from cubelet.runtime.shapes import Planes
from cubelet.std.division import FastDivmod
from cubelet.std.matrices.groups import roles
from cubelet.std.matrices.pipelines import pipeline
from cubelet.std.matrices.stores import ring_bytes

_ROWS = 64
# The channels of a step: the least of these that holds them all, or else the last.
_DEPTHS = 32, 64
_STRIPS = 2
# Of each role.
_PLANES = 4
_MOST_AXES = 5
_MOST_STAGES = 8
_SPARE_BYTES = (1 << 10) + _STRIPS * _PLANES * ring_bytes(_PLANES)
# With tiles emptier than this, gathering full ones is quicker.
_LEAST_FILL = 0.25
_STILL = Slide(1, 1, 0)


@dataclass(frozen=True)
class _Plan:
    box: Shape
    columns: int
    depth: int
    stages: int
    grouped: bool


class _Work(NamedTuple):
    """The images have the axes (group, *pixel, channel), and the first only if `grouped`.

    The weights have (group, *taps as one, filter, channel). `tasks` divides a task's number into
    (group, pair of strips, tile of filters). `strips` and `taps` divide theirs into a coordinate
    for each axis of a pixel. With `phases`, `x` is as `_by_phase` gives it.
    """

    x: Tensor
    w: Tensor
    y: Tensor
    bias: Tensor | None
    slides: tuple[Slide, ...]
    phases: Shape | None
    task_count: int
    tasks: tuple[FastDivmod | None, ...]
    strips: tuple[FastDivmod | None, ...]
    taps: tuple[FastDivmod | None, ...]

    @func
    def pixel(self, pair: Dynamic, strip: int, box: Shape) -> tuple[Dynamic, ...]:
        """A strip's first. One strip too many starts past the end, so its stores are dropped."""
        at = unravel(pair * _STRIPS + strip, self.strips)
        return tuple(k * size for k, size in zip(at, box, strict=True))

    @func
    def position(self, pixel: tuple[Dynamic, ...], tap: Dynamic) -> list[Dynamic]:
        taps = zip(self.slides, unravel(tap, self.taps), strict=True)
        axes = list(
            zip(self.slides, pixel, [s.origin + t * s.dilation for s, t in taps], strict=True)
        )
        if self.phases is None:
            return [p * slide.stride + shift for slide, p, shift in axes]
        moves = zip(axes, self.phases, strict=True)
        phase = sum(shift % slide.stride * step for (slide, _, shift), step in moves)
        return [phase, *(p + shift // slide.stride for slide, p, shift in axes)]


@func
def _window(image: Tensor, start: Dynamic, box: Shape) -> Dynamic:
    return image.layout().slice(start, (1,) * (image.ndim - len(box)) + box)


def _specialised(work: _Work, plan: Comptime[_Plan]) -> None:
    taps, filters, channels = work.w.shape[1:]
    depth = plan.depth
    patches = work.x, _window(work.x, (0,) * work.x.ndim, (*plan.box, depth))
    weights = rolling(work.w, (plan.columns, depth))
    sources, chunks = (weights, *[patches] * _STRIPS), ceil_div(channels, depth)
    pipe = pipeline(plan.stages, *sources, producers=_PLANES, consumers=(_PLANES,) * _STRIPS)

    def produce() -> None:
        step = 0
        for number in range(CUBE_POS, work.task_count, CUBE_COUNT):
            group, pair, column = unravel(number, work.tasks)
            pixels = [work.pixel(pair, strip, plan.box) for strip in range(_STRIPS)]
            for tap in range(taps):
                starts = [[group] * plan.grouped + work.position(pixel, tap) for pixel in pixels]
                starts = [[group, tap, column * plan.columns], *starts]
                for chunk in range(chunks):
                    pipe.fill(step, *[(*start, chunk * depth) for start in starts])
                    step += 1

    def consume(strip: int) -> None:
        done = 0
        for number in range(CUBE_POS, work.task_count, CUBE_COUNT):
            sums = tile.Fragment.full((_ROWS, plan.columns), 0, f32, "group")
            for step in range(done, done + taps * chunks):
                right, *lefts = map(tile.Shared, pipe.wait(step))
                sums = tile.mma(lefts[strip], right.T, sums)
                pipe.release(step)
            done += taps * chunks
            group, pair, column = unravel(number, work.tasks)
            finish(sums, group, work.pixel(pair, strip, plan.box), column * plan.columns)

    def finish(sums: Dynamic, group: Dynamic, pixel: Dynamic, left: Dynamic) -> None:
        if (bias := work.bias) is not None:
            sums = sums.map(lambda _, j, v: v + bias[group * filters + min(left + j, filters - 1)])
        start = *[group] * plan.grouped, *pixel, left
        sums.matrix.store_async(work.y, _window(work.y, start, (*plan.box, plan.columns)))

    consumers = [(_PLANES, functools.partial(consume, strip)) for strip in range(_STRIPS)]
    roles(*consumers, (_PLANES, produce))


def _fill(size: int, tile: int) -> float:
    return size / (size + -size % tile)


def _flattened(of: Correlation) -> Correlation:
    """With all pixels on the batch axis, if each reads only its own position."""
    alone = math.prod(of.taps) == 1 and of.x.shape[:-1] == of.y.shape[:-1]
    if not alone or any(slide.stride != 1 or slide.origin for slide in of.slides):
        return of
    x, y = (v.view((v.size // v.shape[-1], v.shape[-1])) for v in (of.x, of.y))
    w = of.w.permute([0, 1, of.w.ndim - 1])
    return of if x is None or y is None else dataclasses.replace(of, x=x, w=w, y=y, slides=())


def _has_phases(of: Correlation) -> bool:
    """Whether `x` has strides to split by, which divide it, and an axis to spare."""
    axes = zip(of.x.shape[1:], of.slides, strict=False)
    whole = not any(size % slide.stride for size, slide in axes)
    spare = of.groups == 1 and of.x.ndim < _MOST_AXES
    return whole and spare and any(slide.stride > 1 for slide in of.slides)


def _by_phase(of: Correlation) -> tuple[Operand, Shape]:
    """A view of the positions a stride apart, after a first axis that says where they begin.

    Also what a position further along each axis of a pixel adds on that first one.
    """
    *pixel, channels = of.x.shape
    strides = 1, *(slide.stride for slide in of.slides)
    steps = [step * (stride > 1) for step, stride in zip(of.x.strides, strides, strict=False)]
    unit = math.gcd(*steps)
    reach = sum(step * (stride - 1) for step, stride in zip(steps, strides, strict=True))
    shape = reach // unit + 1, *map(operator.floordiv, pixel, strides), channels
    view = of.x.strided(shape, (unit, *map(operator.mul, of.x.strides, strides), 1))
    return view, tuple(step // unit for step in steps)


def _box_of(of: Correlation) -> tuple[float, Shape]:
    """How full strips can be, and the box for that. A window follows a stride only by phase."""
    phased = _has_phases(of)
    return _best_box(of.y.shape[:-1], (True, *(phased or s.stride == 1 for s in of.slides)))


@functools.lru_cache(maxsize=1024)
def _best_box(pixels: Shape, followed: tuple[bool, ...]) -> tuple[float, Shape]:
    powers = [1 << k for k in range(_ROWS.bit_length())]
    sides = (powers if free else [1] for free in followed)
    boxes = (box for box in itertools.product(*sides) if math.prod(box) == _ROWS)
    # Of equals, the first lies most along the innermost axes.
    box = min(boxes, key=lambda box: math.prod(_strips(pixels, box)))
    return math.prod(pixels) / (math.prod(_strips(pixels, box)) * _ROWS), box


def _strips(pixels: Shape, box: Shape) -> Shape:
    return tuple(-(-size // side) for size, side in zip(pixels, box, strict=True))


def suits(of: Correlation) -> bool:
    dtype = of.x.dtype
    if not (dtype.is_float and dtype.itemsize == 2 and of.device.matrix_scope(dtype) == "group"):
        return False
    of = _flattened(of)
    aligned = not any(n * dtype.itemsize % CHUNK_BYTES for n in (of.channels, of.filters))
    filled = _box_of(of)[0] * _fill(of.channels, _DEPTHS[-1])
    # The engine's time goes by rows, and doubles for those that are not whole sectors.
    wide = of.channels in (32, 48) or of.channels >= _DEPTHS[-1]
    return aligned and wide and filled >= _LEAST_FILL and of.x.ndim + (of.groups > 1) <= _MOST_AXES


def _for_engine(x: Operand) -> Operand | None:
    """The same view, if the engine can take it. That minds even the strides that are not used."""
    line = x.shape[-1] + -x.shape[-1] % CHUNK_BYTES
    strides = [
        stride if size > 1 else line for size, stride in zip(x.shape, x.strides, strict=True)
    ]
    x = x.strided(x.shape, strides)
    return x if contiguous_axis(x.argument) == -1 else None


def _plan(of: Correlation, box: Shape, pairs: int) -> _Plan:
    def cost(columns: int) -> int:
        waves = -(-of.groups * pairs * -(-of.filters // columns) // processors(of.device))
        return waves * max(_STRIPS * _ROWS * columns, 85 * (_STRIPS * _ROWS + columns))

    columns = min((256, 192, 128, 64), key=cost) if of.filters > 32 else 32
    depth = next((depth for depth in _DEPTHS if depth >= of.channels), _DEPTHS[-1])
    stage = (_STRIPS * _ROWS + columns) * depth * of.x.dtype.itemsize
    stages = min((of.device.max_shared_bytes - _SPARE_BYTES) // stage, _MOST_STAGES)
    return interned(_Plan(box, columns, depth, stages, of.groups > 1))


def forward(of: Correlation) -> None:
    """Tensors that the engine cannot take go through channels-last copies."""
    result, x = of.y, _for_engine(of.x) or contiguous(of.x)
    if _has_phases(of) and math.gcd(*x.strides[:-1]) < of.channels:
        x = contiguous(x)
    y = result if result.strides[-1] == 1 else result.new(result.shape)
    of = _flattened(dataclasses.replace(of, x=x, y=y))
    (_, box), (x, phases) = _box_of(of), _by_phase(of) if _has_phases(of) else (of.x, None)

    def arranged(image: Operand) -> Dynamic:
        image = split_groups(image, -1, of.groups) if of.groups > 1 else image
        return (_for_engine(image) or image).value

    shape = of.groups, of.filters, math.prod(of.taps), of.channels
    w = _for_engine(merged := reshaped(of.w, shape)) or contiguous(merged)
    strips = _strips(of.y.shape[:-1], box)
    pairs = -(-math.prod(strips) // _STRIPS)
    plan = _plan(of, box, pairs)
    tasks = of.groups, pairs, -(-of.filters // plan.columns)
    work = _Work(
        arranged(x),
        w.move(1, 2).value,
        arranged(of.y),
        of.bias and of.bias.value,
        (_STILL, *of.slides),
        phases,
        math.prod(tasks),
        divisors(tasks),
        divisors(strips),
        divisors((1, *of.taps)),
    )
    cubes = min(work.task_count, processors(of.device))
    kernel = kernel_for(_specialised, (plan, x.dtype, x.ndim))
    kernel[cubes, Planes((_STRIPS + 1) * _PLANES)](work, plan)
    if y is not result:
        copy_into(result, y)
