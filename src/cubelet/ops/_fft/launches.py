"""Launches one pass: finds the axes that its lines lie on, and deals the lines to cubes."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from cubelet.devices.device import Device
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape, by_stride, divisors, merged, stretch
from cubelet.ops._fft import kernels, plans, tables
from cubelet.ops._fft.butterflies import Circle
from cubelet.ops._fft.memory import End, Form, Linear, Part, Step, Tensors
from cubelet.ops._fft.plans import NEIGHBOURS
from cubelet.ops._fft.tables import Home
from cubelet.ops._launching import kernel_for
from cubelet.ops._operands import Operand
from cubelet.ops._planning import interned, processors
from cubelet.runtime.kernel import Launch

# A cube takes its lines from an axis of fewer than this only if no other has more.
_FEW_LINES = 4
_LONGEST_KNOWN_STEP = 2


class _Outline(NamedTuple):
    """A signal without its tensors."""

    shapes: tuple[Shape, ...]
    strides: tuple[Shape, ...]
    paired: bool
    length: int
    form: Form
    sign: int
    scale: float


@dataclass(frozen=True)
class Signal:
    """Real parts and perhaps imaginary ones, with terms along the last axis. See `End`."""

    parts: tuple[Operand, ...]
    length: int
    form: Form = Form.PLAIN
    sign: int = 1
    scale: float = 1
    factors: Operand | None = None

    @property
    def lines(self) -> Shape:
        return self.parts[0].shape[:-1]

    def narrow(self, axis: int, start: int, count: int) -> Signal:
        return replace(self, parts=tuple(x.narrow(axis, start, count) for x in self.parts))

    def _is_paired(self) -> bool:
        """Whether each imaginary part follows its real part, in memory that is all such pairs."""
        real, imag = self.parts[0], self.parts[-1]
        return (
            real.whole is imag.whole
            and (real.shape, real.strides) == (imag.shape, imag.strides)
            and real.offset + 1 == imag.offset
            and not any(step % 2 for n, step in zip(real.shape, real.strides, strict=True) if n > 1)
        )

    def split(self) -> tuple[_Outline, Tensors]:
        paired, memories = self._is_paired(), []
        parts = self.parts[:1] if paired else self.parts
        for x in parts:
            below, span = stretch(x.shape, x.strides)
            memories.append(x.strided([span + 1 + paired], [1], below).value)
        layout = tuple(x.shape for x in parts), tuple(x.strides for x in parts), paired
        outline = _Outline(*layout, self.length, self.form, self.sign, self.scale)
        return outline, Tensors(tuple(memories), self.factors and self.factors.value)


class Digit(NamedTuple):
    """An axis of a pass, and what a step on it adds to the term at each end and to the twiddles."""

    size: int
    terms: tuple[int, int] = 0, 0
    rate: int = 0
    # For an axis of the batch, what it adds to the offset in each part at each end.
    strides: tuple[Shape, Shape] = (0, 0), (0, 0)


@dataclass(frozen=True)
class _Pass:
    """`own` is the axis that it transforms, and `digits` are the others within the transform."""

    device: Device
    dtype: DType
    room: plans.Room
    ends: tuple[_Outline, _Outline]
    digits: tuple[Digit, ...]
    own: Digit

    @functools.cached_property
    def axes(self) -> list[Digit]:
        """Those of the lines. A cube's lines are neighbours on the last, which is the densest."""
        strides = [end.strides[k] for end in self.ends for k in (0, -1)]
        shape = self.ends[0].shapes[0]
        order = by_stride(range(len(shape) - 1), strides[0])
        sizes, steps = merged([shape[k] for k in order], [[s[k] for k in order] for s in strides])
        batch = zip(sizes, *steps, strict=True)
        axes = [*(Digit(n, strides=((a, b), (c, d))) for n, a, b, c, d in batch), *self.digits]
        # Spare axes save compiling for each rank.
        axes += [Digit(1)] * (3 - len(axes))
        return sorted(axes, key=lambda axis: (min(axis.size, _FEW_LINES), -self._distance(0, axis)))

    def _distance(self, end: int, axis: Digit) -> int:
        return abs(axis.strides[end][0] + axis.terms[end] * self.ends[end].strides[0][-1])

    def goes_along(self, end: int) -> bool:
        inner = self.axes[-1]
        return inner.size == 1 or not 0 < self._distance(end, inner) < self._distance(end, self.own)

    def _step(self, step: int, lanes_take_it: bool) -> Step:
        known = self.room.in_lanes and lanes_take_it and 0 <= step <= _LONGEST_KNOWN_STEP
        return Step(None, step) if known else Step(step, None)

    def end(self, end: int) -> End:
        outline, along, parts = self.ends[end], self.goes_along(end), []
        unit, real = 1 + outline.paired, self.dtype.dtype.type
        for k, (shape, strides) in enumerate(zip(outline.shapes, outline.strides, strict=True)):
            *outer, inner = (axis.strides[end][k] // unit for axis in self.axes)
            steps = self._step(inner, not along), self._step(strides[-1] // unit, True)
            origin = -stretch(shape, strides)[0] // unit
            parts.append(Part(Linear(origin, tuple(outer), *steps), shape[-1]))
        *outer, inner = (axis.terms[end] for axis in self.axes)
        steps = self._step(inner, not along), self._step(self.own.terms[end], along)
        return End(
            tuple(parts),
            outline.paired,
            Linear(0, tuple(outer), *steps),
            outline.length,
            outline.form,
            real(outline.sign),
            real(outline.scale),
            Circle.of(2 * outline.length, self.dtype) if outline.form is Form.PACKED else None,
            Tensors(),
        )

    def twiddles(self) -> kernels.Twiddles | None:
        if not self.own.rate:
            return None
        *outer, inner = (axis.rate for axis in self.axes)
        rate = Linear(0, tuple(outer), Step(inner, None), Step(None, 0))
        return kernels.Twiddles(rate, Circle.of(self.own.rate * self.own.size, self.dtype))


@functools.lru_cache(maxsize=1024)
def _prepare(work: _Pass, convolves: bool) -> tuple[Launch, tuple[Dynamic, ...], kernels.Plan]:
    room, length, (*outer, inner) = work.room, work.own.size, (axis.size for axis in work.axes)
    along, ends = (work.goes_along(0), work.goes_along(1)), (work.end(0), work.end(1))
    capacity, others = room.capacity(length, not all(along)), math.prod(outer)
    units = width = room.units(work.device, capacity)
    if not room.in_lanes:
        width = min(capacity // length, max(others * inner // processors(work.device), NEIGHBOURS))
        width -= width % NEIGHBOURS if width > NEIGHBOURS else 0
    tiles = -(-inner // width)
    batch = kernels.Batch(divisors((*outer, tiles)), inner, width)
    odd = length & (length - 1) != 0
    plan = interned(kernels.Plan(work.dtype, capacity, room.in_lanes, odd, *along))
    kind = plan, not work.own.rate, convolves, *((end.form, end.paired) for end in ends)
    launch = kernel_for(kernels.transform, kind)[others * tiles, units]
    return launch, (ends, batch, work.twiddles()), plan


def launch_pass(
    home: Home,
    source: Signal,
    target: Signal,
    digits: tuple[Digit, ...],
    own: Digit,
    response: Operand | None = None,
) -> None:
    (first, read), (second, written) = source.split(), target.split()
    ends, tensors = (first, second), (read, written)
    work = _Pass(home.device, home.dtype, plans.room(home.device, home.dtype), ends, digits, own)
    launch, arguments, plan = _prepare(work, response is not None)
    roots = tables.table(tables.roots, home, own.size)
    launch(*arguments, tensors, roots.value, response and response.value, plan)


def launch_untangling(home: Home, signal: Signal) -> None:
    (outline, tensors), own = signal.split(), Digit(signal.length, (1, 1))
    room = plans.room(home.device, home.dtype)
    work = _Pass(home.device, home.dtype, room, (outline, outline), (), own)
    (*outer, inner), along = (axis.size for axis in work.axes), work.goes_along(0)
    terms = signal.length // 2 + 1
    shape = math.prod(outer), *((inner, terms) if along else (terms, inner))
    launch = kernel_for(kernels.untangle, (home.dtype, along)).over(shape)
    launch(work.end(0), tensors, divisors(tuple(outer)), along)
