"""Finds the accesses that stream through memory, so that their lines can be asked for early.

A processor's own prefetcher keeps too few lines under way. On a Zen 5, a kernel that reads and
writes beyond the cache is then a fifth to a third slower than it need be.
"""

from __future__ import annotations

import math

from cubelet.ir import ops
from cubelet.ir.nodes import Function, Op, Value, integer
from cubelet.ir.queries import carried, split_offset
from cubelet.ir.types import Space
from cubelet.passes.strides import Strides

LINE_BYTES = 64
_AHEAD_BYTES = 4096
# For each integer that a loop changes, what an iteration adds to it, or None if that varies.
_Steps = dict[Value, int | None]


def distances(function: Function, strides: Strides) -> dict[Op, int]:
    """For one access of each stream, the bytes from its address to one that it has later."""
    found: dict[Op, int] = {}
    for loop in function.body.walk():
        if loop.kind is ops.LOOP and not strides.diverges(loop):
            found |= _streams(loop, strides)
    return found


def _streams(loop: Op, strides: Strides) -> dict[Op, int]:
    (body,) = loop.regions
    if any(op.kind is ops.LOOP for op in body.walk()):
        return {}
    steps = _steps(loop)
    streams: dict[tuple[Value, Value, int], tuple[Op, int]] = {}
    for op in body.ops:
        if op.kind not in (ops.LOAD, ops.STORE) or op.operands[0].memory.space is not Space.GLOBAL:
            continue
        memory, offset = op.operands[:2]
        size = memory.memory.element.size
        advance = (steps.get(offset) or 0) * size
        if strides[offset] == op.detail(int) and 0 < advance <= _AHEAD_BYTES:
            turns, (start, beyond) = -(-_AHEAD_BYTES // advance), split_offset(offset)
            if _most_turns(loop, steps, strides) > turns:
                line = memory, start, beyond * size // LINE_BYTES
                streams.setdefault(line, (op, turns * advance))
    return dict(streams.values())


def _steps(loop: Op) -> _Steps:
    (body,) = loop.regions
    steps: _Steps = dict.fromkeys(body.arguments)
    for argument, _, following in carried(loop):
        if (parts := following.made_by(ops.ADD)) and parts[0] is argument:
            steps[argument] = integer(parts[1])
    for op in body.ops:
        steps.update(dict.fromkeys(op.results, _step(op, steps)))
    return steps


def _step(op: Op, steps: _Steps) -> int | None:
    known = [step for value in op.operands if (step := steps.get(value, 0)) is not None]
    if not op.kind.pure or len(known) < len(op.operands):
        return None
    if not any(known):
        return 0
    if op.kind in (ops.ADD, ops.CAST):
        return sum(known)
    if op.kind is ops.SUB:
        return known[0] - known[1]
    factor = integer(op.operands[1]) if op.kind is ops.MUL else None
    return None if factor is None else known[0] * factor


def _most_turns(loop: Op, steps: _Steps, strides: Strides) -> float:
    counter, _, following = carried(loop)[0]
    test, step = loop.regions[0].yields[0].op, steps[counter] or 0
    if test is None or test.kind is not ops.LT or test.operands[0] is not following or step <= 0:
        return math.inf
    (second, _), (_, stop) = strides.ranges.numbers(test)
    return 1 + (stop - max(second, step)) / step
