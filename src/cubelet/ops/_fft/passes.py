"""Runs a complex transform of any length: one pass, several, or Bluestein's convolution.

A length n1·n2·n3 takes three passes. The first transforms the input's slowest digit and writes
the digits in reverse order. Each later one turns and transforms its own digit, in place.
A convolution needs no order in between, so it leaves the digits where they are, in both directions.
"""

from __future__ import annotations

import math
from dataclasses import replace

from cubelet.devices.device import Device
from cubelet.lang.dtypes import DType
from cubelet.ops._axes import Shape
from cubelet.ops._fft import plans, tables
from cubelet.ops._fft.launches import Digit, Signal, launch_pass, launch_untangling
from cubelet.ops._fft.memory import Form
from cubelet.ops._fft.tables import Home
from cubelet.ops._operands import Operand

# Lines that need scratch memory are taken in groups that need this much, if one alone does not.
_SCRATCH_BYTES = 1 << 20


def pairs(x: Operand) -> tuple[Operand, Operand]:
    """The even and the odd elements along the last axis."""
    return x.narrow(-1, 0, (x.shape[-1] + 1) // 2, 2), x.narrow(-1, 1, x.shape[-1] // 2, 2)


def _in_passes(home: Home, source: Signal, work: Signal, target: Signal, factors: Shape) -> None:
    """`work` holds all the terms between passes. It may be the target's memory."""
    digits = [
        Digit(n, (math.prod(factors[k + 1 :]), math.prod(factors[:k])))
        for k, n in enumerate(factors)
    ]
    launch_pass(home, source, work, tuple(digits[1:]), digits[0])
    _from_reversed(home, work, target, factors, 1)


def _from_reversed(home: Home, work: Signal, target: Signal, factors: Shape, first: int) -> None:
    """The passes from `first` on, over terms whose digits are in reverse order."""
    for k in range(first, len(factors)):
        n, done, left = factors[k], math.prod(factors[:k]), math.prod(factors[k + 1 :])
        others = Digit(left, (done * n, done * n)), Digit(done, (1, 1), 1)
        own = Digit(n, (done, done), done if k else 0)
        launch_pass(home, work, work if left > 1 else target, others, own)


def _to_reversed(home: Home, source: Signal, work: Signal, target: Signal, factors: Shape) -> None:
    """Leaves the result's digits in reverse order. All three may be the same memory."""
    earlier: list[Digit] = []
    for k, n in enumerate(factors):
        done, left = math.prod(factors[:k]), math.prod(factors[k + 1 :])
        ends = work if k else source, work if left > 1 else target
        own = Digit(n, (left, left), done if k else 0)
        launch_pass(home, *ends, (*earlier, Digit(left, (1, 1))), own)
        earlier.append(own._replace(rate=done))


def _scratch(home: Home, lines: Shape, length: int) -> Signal:
    return Signal(pairs(home.like.new((*lines, 2 * length))), length)


def _groups(source: Signal, target: Signal, most: int) -> list[tuple[Signal, Signal]]:
    """The lines, at most so many at a time."""
    lines = source.lines
    if math.prod(lines) <= most:
        return [(source, target)]
    axis = next(k for k, size in enumerate(lines) if size > 1)
    step = max(most // math.prod(lines[axis + 1 :]), 1)
    spans = [(axis, start, min(step, lines[axis] - start)) for start in range(0, lines[axis], step)]
    return [each for s in spans for each in _groups(source.narrow(*s), target.narrow(*s), most)]


def _response(home: Home, table: Operand, length: int, *factors: int) -> None:
    """The transform of the chirp, with the scale of the inverse transform that follows it."""
    tables.chirp(home, table, length)
    terms = Signal(pairs(table), table.size // 2)
    _to_reversed(home, terms, terms, replace(terms, scale=1 / terms.length), factors)


def takes_one_pass(device: Device, dtype: DType, length: int) -> bool:
    room = plans.room(device, dtype)
    return (length if plans.passes(length, room) else plans.convolution_length(length)) <= room.most


def transform(home: Home, source: Signal, target: Signal, length: int) -> None:
    """Unless it takes one pass, the target must not overlap the source."""
    room, size, response = plans.room(home.device, home.dtype), length, None
    if (factors := plans.passes(length, room)) is None:
        size = plans.convolution_length(length)
        factors = plans.passes(size, room)
        assert factors is not None
        chirp = tables.table(tables.chirp, home, length, length)
        source, target = replace(source, factors=chirp), replace(target, factors=chirp)
        response = tables.table(_response, home, size, length, *factors)
    if len(factors) == 1:
        launch_pass(home, source, target, (), Digit(size, (1, 1)), response)
        return
    # Mirrored terms are in different cubes, so they are untangled afterwards.
    plain = replace(target, form=Form.PLAIN)
    if response is None and len(target.parts) == 2 and target.length == length:
        _in_passes(home, source, Signal(target.parts, length), plain, factors)
    else:
        line_bytes = 2 * size * home.dtype.itemsize
        allowed = max(sum(x.size for x in target.parts) * home.dtype.itemsize, _SCRATCH_BYTES)
        for some, into in _groups(source, plain, max(allowed // line_bytes, 1)):
            _through_scratch(home, some, into, factors, response)
    if target.form is Form.PACKED:
        launch_untangling(home, replace(target, scale=1, factors=None))


def _through_scratch(
    home: Home, source: Signal, target: Signal, factors: Shape, response: Operand | None
) -> None:
    work = _scratch(home, source.lines, math.prod(factors))
    if response is None:
        _in_passes(home, source, work, target, factors)
    else:
        _to_reversed(home, source, work, replace(work, factors=response), factors)
        _from_reversed(home, work, target, factors[::-1], 0)
