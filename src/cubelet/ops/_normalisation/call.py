"""Chooses how to normalise lines: each in registers, each in several reads, or all in passes."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

from cubelet.devices.device import Device
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.casts import cast
from cubelet.lang.values.storage import shared
from cubelet.ops import _staffing
from cubelet.ops._axes import Shape
from cubelet.ops._copies import reshaped
from cubelet.ops._normalisation.rows import Row, Streamed, held
from cubelet.ops._normalisation.swept import Sweep, Swept
from cubelet.ops._numbers import working_type
from cubelet.ops._operands import Operand
from cubelet.ops._planning import VECTOR_BYTES, interned, power_up
from cubelet.ops._staffing import by_lines, full_run, narrowed, run_length, team_of
from cubelet.ops._teams import Scope, Tasks, Team
from cubelet.runtime.placement import place

# The most bytes of a line that a unit's registers take.
_SHARE = 128
# A larger cube has a processor to itself, so it is only for a line that needs its registers.
_USUAL_UNITS, _MOST_UNITS = 512, 1024
# With so few lines that most of a GPU idles, the time is that of one unit's share.
_FEW_LINES, _SMALL_SHARE = 16, 32
# A short line has as many members as leaves each at most this many elements.
_SHORT_SHARE = 8
# A unit's share grows by this many elements at a time, so that lengths share kernels.
_GRAIN = 4
# The elements that a cube takes in each step of a sweep.
_SWEPT_STEP = 1 << 14
# The shared memory that a cube leaves for a driver, and for joining the states of a library norm.
_JOINING_BYTES = 4096
# Passes must bring this much more parallelism, on lines at least this long. A sweep has large
# cubes and whole vectors, so it is still the quicker with fewer lines.
_LEAST_PARTS, _LEAST_CUBES, _LONG_LINE = 64, 128, 1 << 16


class Strategy(enum.Enum):
    HELD = enum.auto()
    SWEPT = enum.auto()
    STREAMED = enum.auto()
    PASSES = enum.auto()


@dataclass(frozen=True)
class Holding:
    """Each member has `sure` runs at least, unless the line is `swept` in several steps.

    `packed` lines are windows on one vector. Shared memory has `room` for a swept one, or none.
    """

    team: Team
    sure: int
    packed: bool
    swept: bool = False
    room: int = 0


def _lines_in_runs(
    norm: Dynamic,
    x: Tensor,
    out: Tensor,
    weight: Dynamic,
    bias: Dynamic,
    tasks: Tasks,
    length: int,
    plan: Comptime[Holding],
) -> None:
    line, dtype = plan.team.task(tasks), working_type(x.dtype)
    source, target = (x, out) if plan.packed else (x[line], out[line])
    origin = tasks.number(line) * length if plan.packed else 0
    if plan.swept:
        sweep = Sweep(plan.team, origin, length)
        read = sweep.near(lambda j: source[j], x.dtype, plan.room)
        row: Row = Swept(plan.team, target, length, dtype, sweep, read)
    else:
        window = (origin, length) if plan.packed else None
        row = held(plan.team, plan.sure, source, target, dtype, window)
    norm.of_row(row, weight, bias)


def _stream_lines(
    norm: Dynamic,
    x: Tensor,
    out: Tensor,
    weight: Dynamic,
    bias: Dynamic,
    tasks: Tasks | None,
    team: Comptime[Team],
    spare: Comptime[int],
) -> None:
    line, dtype = team.task(tasks), working_type(x.dtype)
    source, target = x[line], out[line]
    room = shared(spare, dtype) if spare else target
    row = Streamed(team, target, len(target), dtype, lambda j: cast(source[j], dtype), room)
    norm.of_row(row, weight, bias)


def _in_one_vector(tensors: Sequence[Operand]) -> bool:
    return all(v.is_contiguous and not v.argument.address % VECTOR_BYTES for v in tensors)


def sweeping(
    tensors: Sequence[Operand], device: Device, kept: DType | None = None, state_bytes: int = 0
) -> Holding:
    """The first tensor decides the runs, and by default the type that is `kept` near.

    Its planes may have further states to join, each of so many bytes in all.
    """
    x = tensors[0]
    length, run = x.shape[-1], full_run(x.dtype)
    packed = _in_one_vector(tensors) and length % run > 0
    run = 1 if length < 2 * run else run if packed else run_length(x, device)
    size = (kept or x.dtype).itemsize
    taken = _JOINING_BYTES + state_bytes * team_of(Scope.CUBE, device, 1, 1, _USUAL_UNITS).planes
    # With half of the memory each, two cubes share a processor: one loads while one computes.
    rooms = ((device.max_shared_bytes // n - taken) // size for n in (2, 1))
    room = next((room for room in rooms if room >= length + run), 0)
    units = _USUAL_UNITS if room else _MOST_UNITS
    team = team_of(Scope.CUBE, device, run, _SWEPT_STEP // units // run, units)
    return interned(Holding(team, 0, packed, True, room))


def holding(tensors: Sequence[Operand], device: Device) -> Holding | None:
    """A team of a power of two, and the fewest ways with which its step covers a line.

    The first tensor decides the runs. It is None if the registers are too few.
    """
    x = tensors[0]
    length, run = x.shape[-1], full_run(x.dtype)
    nbytes = max(length - length % run, 1) * working_type(x.dtype).itemsize
    few = math.prod(x.shape[:-1]) <= _FEW_LINES
    units = power_up(-(-nbytes // (_SMALL_SHARE if few else _SHARE)))
    if units <= device.plane_dim:
        scope, units = Scope.PLANE, 4 * device.plane_dim
    else:
        most = _USUAL_UNITS if nbytes <= _USUAL_UNITS * _SHARE else _MOST_UNITS
        scope, units = Scope.CUBE, min(units, most)
    # One unit's stores to a line of its own would fill too little of each sector.
    members = max(-(-length // _SHORT_SHARE), min(-(-length // _GRAIN), 2))
    width = narrowed(team_of(scope, device, 1, 1, units), members, device).width
    whole = not length % run
    packed = _in_one_vector(tensors) and not whole and 2 * run <= width <= length // run
    run = run if packed else run_length(x, device) if whole else 1
    ways = -(-(length // run) // width)
    grain = 1 if ways * run < _GRAIN else -(-_GRAIN // run)
    ways += -ways % grain
    if (run * ways - _GRAIN) * working_type(x.dtype).itemsize > _SHARE:
        return None
    team = narrowed(team_of(scope, device, run, ways, units), members, device)
    return interned(Holding(team, ways - grain, packed))


def _spare(x: Operand, team: Team, device: Device) -> int:
    """On the CPU, a narrow line's values wait in the cube's own memory if they fit."""
    room = device.max_shared_bytes // 4
    narrow = x.dtype is not working_type(x.dtype) and x.shape[-1] <= room
    return room if narrow and device.is_simd and team.scope is Scope.PLANE else 0


def _has_quick_exp(device: Device) -> bool:
    """Whether `fast_math` gives the hardware's own, on a driver that minds infinities and NaN."""
    return not device.is_simd and not device._target.capabilities.reassociates


def choose(x: Operand, target: Operand, streamer: Team, device: Device) -> Strategy:
    lines, length = math.prod(x.shape[:-1]), x.shape[-1]
    together = streamer.scope is not Scope.UNIT or (
        length > 1 and x.strides[-1] == 1 == target.strides[-1]
    )
    if not device.is_simd and together and holding([x, target], device):
        return Strategy.HELD
    if idles(streamer, lines, length, device):
        return Strategy.PASSES
    return Strategy.SWEPT if streamer.scope is Scope.CUBE else Strategy.STREAMED


def idles(team: Team, lines: int, length: int, device: Device) -> bool:
    """Whether a team for each line would leave most of the device idle for long."""
    least = _LEAST_CUBES if team.scope is Scope.CUBE else _LEAST_PARTS
    few = _staffing.parts_wanted(team, lines, 1, device) >= least
    return few and length * device.plane_dim >= _LONG_LINE * min(team.width, device.plane_dim)


def normalise(
    norm: Dynamic,
    target: Operand,
    x: Operand,
    axes: Shape,
    weight: Operand | None,
    bias: Operand | None,
) -> None:
    """`axes` are neighbours, and a weight or a bias has their shape. The target may be `x`."""
    if not x.size:
        return
    device, length = place([x.whole, target.whole]), math.prod(x.shape[k] for k in axes)
    shape = (*x.shape[: axes[0]], length, *x.shape[axes[-1] + 1 :])
    if (source := x.view(shape)) and (result := target.view(shape)):
        source, result = by_lines([source, result], axes[:1])
        team = team_of(_staffing.best_scope(source, source.ndim - 1, device), device, 1, 4)
        if (strategy := choose(source, result, team, device)) is not Strategy.PASSES:
            affine = [v and reshaped(v, (length,)).value for v in (weight, bias)]
            lines, kind = source.shape[:-1], (type(norm), x.dtype)
            fast = _has_quick_exp(device) and norm.tolerates_fast_math(target.dtype)
            if strategy is not Strategy.STREAMED:
                planner = holding if strategy is Strategy.HELD else sweeping
                plan = planner([source, result], device)
                assert plan is not None
                pair = [(v.flattest() if plan.packed else v).value for v in (source, result)]
                launch, tasks = plan.team.launch(_lines_in_runs, lines, (*kind, plan), fast)
                launch(norm, *pair, *affine, tasks, length, plan)
            else:
                launch, tasks = team.launch(_stream_lines, lines, kind, fast)
                spare = _spare(source, team, device)
                launch(norm, source.value, result.value, *affine, tasks, team, spare)
            return
    norm.in_passes(target, x, axes, weight, bias)
