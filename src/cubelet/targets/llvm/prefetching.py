"""Finds the accesses that stream through memory, so that their lines can be asked for early.

A processor's own prefetcher keeps too few lines under way. On a Zen 5, a kernel that reads and
writes beyond the cache is then a fifth to a third slower than it need be.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from cubelet.ir import ops
from cubelet.ir.attributes import Position
from cubelet.ir.nodes import Block, Function, Op, Value, integer
from cubelet.ir.queries import carried, split_offset
from cubelet.ir.types import Space
from cubelet.passes.strides import Strides
from cubelet.targets.llvm.machine import Machine

LINE_BYTES = 64
_AHEAD_BYTES = 4096
# A relay that would look further than this is not going along memory, as in a square tile.
FURTHEST_BYTES = 4 * _AHEAD_BYTES


class Distance(NamedTuple):
    """A number, times a value that the loop does not change if there is one."""

    number: int
    factor: Value | None = None


_NONE = Distance(0)
# For each integer that a loop makes, what an iteration adds to it, or None if that varies.
_Steps = dict[Value, Distance | None]


def distances(function: Function, strides: Strides, machine: Machine) -> dict[Op, Distance]:
    """For one access of each stream, the elements from its address to one that it has later."""
    found: dict[Op, Distance] = {}
    needed = function.grid.planes > 1 or not machine.follows_streams
    for loop in function.body.walk():
        if loop.kind is ops.LOOP and not strides.diverges(loop):
            streams = _streams(loop, strides)
            found |= streams
            needed = needed or (bool(streams) and _is_busy(loop, strides))
    return found if needed else {}


def _is_busy(loop: Op, strides: Strides) -> bool:
    """Whether it makes more vectors than it loads and stores."""
    inside = list(loop.regions[0].walk())
    work = sum(op.kind.pure and strides[op.result] is None for op in inside)
    return work > sum(op.detail(int) for op in inside if op.kind in (ops.LOAD, ops.STORE))


class Relay(NamedTuple):
    """A stream outside any loop, which each plane takes up where the one before it left off.

    Its step is measured as it runs, at the `first` access. It looks so many `turns` ahead.
    """

    first: Op
    turns: int


def relays(function: Function, strides: Strides) -> dict[Op, Relay]:
    """For one access of each line that a plane takes at a place that depends on its cube.

    The planes of a cube with several axes go from row to row, and so have no one step.
    """
    if math.prod((function.grid.cube_dim or ())[1:]) > 1:
        return {}
    moving, streams = set[Value](), dict[Value, dict[tuple[Value, int], Op]]()
    for op in _outside_loops(function.body):
        if op.attribute is Position.CUBE or (op.kind.pure and not moving.isdisjoint(op.operands)):
            moving.update(op.results)
        elif _is_in_line(op, strides) and op.operands[1] in moving:
            streams.setdefault(op.operands[0], {}).setdefault(_line(op), op)
    found: dict[Op, Relay] = {}
    for memory, lines in streams.items():
        own, size = list(lines.values()), memory.memory.element.size * function.grid.plane_dim
        if turns := _AHEAD_BYTES // sum(size * op.detail(int) for op in own):
            found |= dict.fromkeys(own, Relay(own[0], turns))
    return found


def _outside_loops(block: Block) -> Iterator[Op]:
    for op in block.ops:
        yield op
        for region in op.regions if op.kind is ops.IF else ():
            yield from _outside_loops(region)


def _is_in_line(op: Op, strides: Strides) -> bool:
    """Whether it is an access in which the lanes take neighbouring elements of a tensor."""
    if op.kind not in (ops.LOAD, ops.STORE) or op.operands[0].memory.space is not Space.GLOBAL:
        return False
    return strides[op.operands[1]] == op.detail(int)


def _line(op: Op) -> tuple[Value, int]:
    start, beyond = split_offset(op.operands[1])
    return start, beyond * op.operands[0].memory.element.size // LINE_BYTES


def _streams(loop: Op, strides: Strides) -> dict[Op, Distance]:
    inside = list(loop.regions[0].walk())
    # A loop that asks for lines itself knows better where it goes next.
    if any(op.kind in (ops.LOOP, ops.PREFETCH) for op in inside):
        return {}
    steps = _steps(loop, strides)
    streams: dict[tuple[Value, Value, int], tuple[Op, Distance]] = {}
    for op in inside:
        if not _is_in_line(op, strides):
            continue
        memory, offset = op.operands[:2]
        size, step = memory.memory.element.size, steps.get(offset) or _NONE
        if 0 < step.number * size <= _AHEAD_BYTES:
            # A step of unknown size is one from row to row.
            turns = 1 if step.factor else -(-_AHEAD_BYTES // (step.number * size))
            if _most_turns(loop, steps, strides) > turns:
                line = memory, *_line(op)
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
