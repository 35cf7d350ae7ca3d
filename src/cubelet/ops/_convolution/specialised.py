"""The implicit product for a copy engine, which gathers patches and pads them.

A strip of pixels reads windows on a channels-last image. One role copies those of two strips and
the weights, and each strip has a role to multiply it.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from cubelet import tile
from cubelet.ir.tiles import CHUNK_BYTES
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import f32
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.positions import CUBE_COUNT, CUBE_POS
from cubelet.ops._axes import Shape, divisors, unravel
from cubelet.ops._batches import ceil_div, rolling
from cubelet.ops._convolution import boxes
from cubelet.ops._convolution.boxes import PLANES, ROWS, STRIPS, Plan
from cubelet.ops._convolution.correlation import Correlation, Slide, split_groups
from cubelet.ops._copies import contiguous, copy_into, reshaped
from cubelet.ops._launching import kernel_for
from cubelet.ops._operands import Operand
from cubelet.ops._packing import contiguous_axis, packed
from cubelet.runtime.shapes import Planes
from cubelet.std.division import FastDivmod
from cubelet.std.matrices.groups import roles
from cubelet.std.matrices.pipelines import pipeline
from cubelet.std.matrices.tiles import rows_of

T = TypeVar("T")

_STILL = Slide(1, 1, 0)


@func
def _in_memory(axes: Sequence[T], plan: Plan) -> tuple[T, ...]:
    """Something for each axis of a pixel, in the order of a patch in shared memory."""
    return (axes[1], axes[0], *axes[2:]) if len(plan.shifts) > 1 else tuple(axes)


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
        at = unravel(pair * STRIPS + strip, self.strips)
        return tuple(k * size for k, size in zip(at, box, strict=True))

    @func
    def position(self, pixel: tuple[Dynamic, ...], tap: Dynamic, plan: Plan) -> Dynamic:
        taps = zip(self.slides, unravel(tap, self.taps), strict=True)
        axes = list(
            zip(self.slides, pixel, [s.origin + t * s.dilation for s, t in taps], strict=True)
        )
        if self.phases is None:
            return _in_memory([p * slide.stride + shift for slide, p, shift in axes], plan)
        moves = zip(axes, self.phases, strict=True)
        phase = sum(shift % slide.stride * step for (slide, _, shift), step in moves)
        return phase, *_in_memory([p + shift // slide.stride for slide, p, shift in axes], plan)


@func
def _window(image: Tensor, start: Dynamic, box: Shape) -> Dynamic:
    return image.layout().slice(start, (1,) * (image.ndim - len(box)) + box)


def _specialised(work: _Work, plan: Comptime[Plan]) -> None:
    filters, channels = work.y.shape[-1], work.x.shape[-1]
    depth, together = plan.depth, len(plan.shifts)
    taps, chunks = work.w.shape[1] // together, ceil_div(channels, depth)
    patches = work.x, _window(work.x, (0,) * work.x.ndim, (*_in_memory(plan.patch, plan), depth))
    sources = *[rolling(work.w, (plan.columns, depth))] * together, *[patches] * STRIPS
    planes = {"producers": PLANES, "consumers": (PLANES,) * STRIPS}
    # Held weights have a slot for each of a task's steps, which the first task fills.
    held_sources = together if plan.held_steps else 0
    held = pipeline(plan.held_steps, *sources[:held_sources], **planes) if held_sources else None
    pipe = pipeline(plan.stages, *sources[held_sources:], **planes)

    def produce() -> None:
        step = 0
        for number in range(CUBE_POS, work.task_count, CUBE_COUNT):
            group, pair, column = unravel(number, work.tasks)
            pixels = [work.pixel(pair, strip, plan.box) for strip in range(STRIPS)]
            for tap in range(taps):
                starts = [(group, k * taps + tap, column * plan.columns) for k in range(together)]
                starts += [(group,) * plan.grouped + work.position(at, tap, plan) for at in pixels]
                for chunk in range(chunks):
                    offsets = [(*start, chunk * depth) for start in starts]
                    if held is not None and step < plan.held_steps:
                        held.fill(step, *offsets[:held_sources])
                    pipe.fill(step, *offsets[held_sources:])
                    step += 1

    def consume(strip: int) -> None:
        done = 0
        for number in range(CUBE_POS, work.task_count, CUBE_COUNT):
            sums = tile.Fragment.full((ROWS, plan.columns), 0, f32, "group")
            for step in range(done, done + taps * chunks):
                tiles = (() if held is None else held.wait(step - done)) + pipe.wait(step)
                for weights, top in zip(tiles, plan.tops, strict=False):
                    left = tile.Shared(rows_of(tiles[together + strip], top, ROWS))
                    sums = tile.mma(left, tile.Shared(weights).T, sums)
                pipe.release(step)
            done += taps * chunks
            group, pair, column = unravel(number, work.tasks)
            finish(sums, group, work.pixel(pair, strip, plan.box), column * plan.columns)

    def finish(sums: Dynamic, group: Dynamic, pixel: Dynamic, left: Dynamic) -> None:
        if (bias := work.bias) is not None:
            sums = sums.map(lambda _, j, v: v + bias[group * filters + min(left + j, filters - 1)])
        start = *[group] * plan.grouped, *_in_memory(pixel, plan), left
        box = *_in_memory(plan.box, plan), plan.columns
        sums.matrix.store_async(work.y, _window(work.y, start, box))

    consumers = [(PLANES, functools.partial(consume, strip)) for strip in range(STRIPS)]
    roles(*consumers, (PLANES, produce))


def _flattened(of: Correlation) -> Correlation:
    """With all pixels on the batch axis, if each reads only its own position."""
    alone = math.prod(of.taps) == 1 and of.x.shape[:-1] == of.y.shape[:-1]
    if not alone or any(slide.stride != 1 or slide.origin for slide in of.slides):
        return of
    x, y = (v.view((v.size // v.shape[-1], v.shape[-1])) for v in (of.x, of.y))
    w = of.w.permute([0, 1, of.w.ndim - 1])
    return of if x is None or y is None else dataclasses.replace(of, x=x, w=w, y=y, slides=())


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


def suits(of: Correlation) -> bool:
    dtype = of.x.dtype
    if not (dtype.is_float and dtype.itemsize == 2 and of.device.matrix_scope(dtype) == "group"):
        return False
    of = _flattened(of)
    aligned = not any(n * dtype.itemsize % CHUNK_BYTES for n in (of.channels, of.filters))
    fits = aligned and of.x.ndim + (of.groups > 1) <= boxes.MOST_AXES
    return fits and boxes.are_full_enough(boxes.problem(of))


def _for_engine(x: Operand) -> Operand | None:
    """The same view, if the engine can take it. That minds even the strides that are not used."""
    line = x.shape[-1] + -x.shape[-1] % CHUNK_BYTES
    strides = [
        stride if size > 1 else line for size, stride in zip(x.shape, x.strides, strict=True)
    ]
    x = x.strided(x.shape, strides)
    return x if contiguous_axis(x.argument) == -1 else None


def _weights(of: Correlation, plan: Plan) -> Dynamic:
    w = reshaped(of.w, (of.groups, of.filters, math.prod(of.taps), of.channels))
    if plan.pads:
        w = w.move(1, 2)
        return packed(w.value, w.shape, w.dtype, tile=(plan.columns, plan.depth))
    return (_for_engine(w) or contiguous(w)).move(1, 2).value


def forward(of: Correlation) -> None:
    """Tensors that the engine cannot take go through channels-last copies."""
    result, x = of.y, _for_engine(of.x) or contiguous(of.x)
    y = result if result.strides[-1] == 1 else result.new(result.shape)
    of = _flattened(dataclasses.replace(of, x=x, y=y))
    problem = boxes.problem(of)
    if problem.phased and math.gcd(*x.strides[:-1]) < of.channels:
        of = dataclasses.replace(of, x=contiguous(x))
    plan, (x, phases) = boxes.choose(problem), _by_phase(of) if problem.phased else (of.x, None)

    def arranged(image: Operand) -> Dynamic:
        batch = image.ndim - of.y.ndim
        image = image.permute([*range(batch), *_in_memory(range(batch, image.ndim), plan)])
        image = split_groups(image, -1, of.groups) if of.groups > 1 else image
        return (_for_engine(image) or image).value

    slides, taps, tasks = [_STILL, *of.slides], [1, *of.taps], boxes.tasks(problem, plan)
    if len(plan.shifts) > 1:
        slides[1], taps[1] = slides[1]._replace(origin=slides[1].origin - plan.shifts[0]), 1
    work = _Work(
        arranged(x),
        _weights(of, plan),
        arranged(of.y),
        of.bias and of.bias.value,
        tuple(slides),
        phases,
        math.prod(tasks),
        divisors(tasks),
        divisors(boxes.strips(problem.pixels, plan.box)),
        divisors(tuple(taps)),
    )
    kernel = kernel_for(_specialised, (plan, x.dtype, x.ndim))
    kernel[boxes.cubes(problem, plan), Planes((STRIPS + 1) * PLANES)](work, plan)
    if y is not result:
        copy_into(result, y)
