"""Finds the accesses that stream through memory, so that their lines can be asked for early.

A processor's own prefetcher keeps too few lines under way. On a Zen 5, a kernel that reads and
writes beyond the cache is then a fifth to a third slower than it need be.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from cubelet.ir import ops
from cubelet.ir.nodes import Function, Op, Value, integer
from cubelet.ir.queries import carried, split_offset
from cubelet.ir.types import Space
from cubelet.passes.strides import Strides

LINE_BYTES = 64
_AHEAD_BYTES = 4096


class Distance(NamedTuple):
    """A number, times a value that the loop does not change if there is one."""

    number: int
    factor: Value | None = None


_NONE = Distance(0)
# For each integer that a loop makes, what an iteration adds to it, or None if that varies.
_Steps = dict[Value, Distance | None]


def distances(function: Function, strides: Strides) -> dict[Op, Distance]:
    """For one access of each stream, the elements from its address to one that it has later."""
    found: dict[Op, Distance] = {}
    for loop in function.body.walk():
        if loop.kind is ops.LOOP and not strides.diverges(loop):
            found |= _streams(loop, strides)
    return found


def _streams(loop: Op, strides: Strides) -> dict[Op, Distance]:
    inside = list(loop.regions[0].walk())
    # A loop that asks for lines itself knows better where it goes next.
    if any(op.kind in (ops.LOOP, ops.PREFETCH) for op in inside):
        return {}
    steps = _steps(loop, strides)
    streams: dict[tuple[Value, Value, int], tuple[Op, Distance]] = {}
    for op in inside:
        if op.kind not in (ops.LOAD, ops.STORE) or op.operands[0].memory.space is not Space.GLOBAL:
            continue
        memory, offset = op.operands[:2]
        size, step = memory.memory.element.size, steps.get(offset) or _NONE
        if strides[offset] == op.detail(int) and 0 < step.number * size <= _AHEAD_BYTES:
            # A step of unknown size is one from row to row.
            turns = 1 if step.factor else -(-_AHEAD_BYTES // (step.number * size))
            if _most_turns(loop, steps, strides) > turns:
                start, beyond = split_offset(offset)
                line = memory, start, beyond * size // LINE_BYTES
                streams.setdefault(line, (op, Distance(turns * step.number, step.factor)))
    return dict(streams.values())


def _steps(loop: Op, strides: Strides) -> _Steps:
    (body,) = loop.regions
    steps: _Steps = dict.fromkeys(body.arguments)
    for argument, _, following in carried(loop):
        if (parts := following.made_by(ops.ADD)) and parts[0] is argument:
            steps[argument] = Distance(number) if (number := integer(parts[1])) else None
    for op in body.walk():
        steps.update(dict.fromkeys(op.results, _step(op, steps, strides)))
    return steps


def _step(op: Op, steps: _Steps, strides: Strides) -> Distance | None:
    moving = [(x, step) for x in op.operands if (step := steps.get(x, _NONE)) != _NONE]
    if not op.kind.pure or len(moving) > 1:
        return None
    if not moving:
        return _NONE
    (value, step), first = moving[0], op.operands[0]
    if op.kind in (ops.ADD, ops.CAST) or (op.kind is ops.SUB and value is first):
        return step
    if op.kind is not ops.MUL or step is None:
        return None
    other = op.operands[value is first]
    if (number := integer(other)) is not None:
        return Distance(step.number * number, step.factor)
    known = step.factor is None and other not in steps and strides[other] == 0
    return Distance(step.number, other) if known else None


def _most_turns(loop: Op, steps: _Steps, strides: Strides) -> float:
    counter, _, following = carried(loop)[0]
    test, step = loop.regions[0].yields[0].op, (steps[counter] or _NONE).number
    if test is None or test.kind is not ops.LT or test.operands[0] is not following or step <= 0:
        return math.inf
    (second, _), (_, stop) = strides.ranges.numbers(test)
    return 1 + (stop - max(second, step)) / step
