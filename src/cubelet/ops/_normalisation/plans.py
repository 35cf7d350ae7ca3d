"""Chooses how to normalise lines: each in registers, each in several reads, or all in passes."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

from cubelet.devices.device import Device
from cubelet.lang.dtypes import DType
from cubelet.ops import _staffing
from cubelet.ops._normalisation.swept import Sweeping
from cubelet.ops._numbers import working_type
from cubelet.ops._operands import Operand
from cubelet.ops._planning import VECTOR_BYTES, interned, power_up, processors
from cubelet.ops._staffing import full_run, narrowed, run_length, team_of
from cubelet.ops._teams import Scope, Team

# The most bytes of a line that a unit's registers take.
_SHARE = 128
# A larger cube has a processor to itself, so it is only for a line that needs its registers.
_USUAL_UNITS, _MOST_UNITS = 512, 1024
MOST_HELD_BYTES = _MOST_UNITS * _SHARE
# With so few lines that most of a GPU idles, the time is that of one unit's share.
_FEW_LINES, _SMALL_SHARE = 16, 32
# A short line has as many members as leaves each at most this many elements.
_SHORT_SHARE = 8
# A unit's share grows by this many elements at a time, so that lengths share kernels.
_GRAIN = 4
# The bytes that a unit takes in each step of a sweep.
_SWEPT_STEP = 32
# The shared memory that a cube leaves for a driver, and for joining the states of a library norm.
_JOINING_BYTES = 4096
# A cube that is alone on a processor waits for its loads, so it leaves them the rest as a cache.
_MOST_SHARED = 168 << 10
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
    """Each member has `sure` runs at least. `packed` lines are windows on one vector."""

    team: Team
    sure: int
    packed: bool


def _in_one_vector(tensors: Sequence[Operand]) -> bool:
    return all(v.is_contiguous and not v.argument.address % VECTOR_BYTES for v in tensors)


def _pairs_cubes(x: Operand, size: int, device: Device) -> bool:
    """Whether two cubes should share a processor, so that one loads while the other computes.

    Narrow numbers need that most, as they bring the most work for their bytes.
    """
    return size <= 2 and math.prod(x.shape[:-1]) > processors(device)


def sweeping(
    tensors: Sequence[Operand],
    device: Device,
    weighted: bool,
    kept: DType | None = None,
    state_bytes: int = 0,
    share: int = _SHARE,
    lean: bool = False,
) -> Sweeping:
    """The first tensor decides the runs, and by default the type that is `kept` on the chip.

    `weighted` lines also read a tensor that they all share, and wait for it if their runs are not
    its own. A cube's planes may have further states to join, each of so many bytes in all. A unit
    has registers to spare for a `share` of bytes. `lean` passes do so little that a lone cube needs
    more loads in flight, and they leave it the registers for that.
    """
    x = tensors[0]
    length, run = x.shape[-1], full_run(x.dtype)
    packed = _in_one_vector(tensors) and length % run > 0
    run = 1 if length < 2 * run else run if packed else run_length(x, device)
    size = (kept or x.dtype).itemsize

    def plan(
        units: int, shared_bytes: int, elements: int, residents: int = 0, step: int = _SWEPT_STEP
    ) -> Sweeping:
        ways, holds = (max(n // run, 1) for n in (step // max(size, 2), elements))
        team = team_of(Scope.CUBE, device, run, min(ways, holds), units)
        room = (shared_bytes - _JOINING_BYTES - state_bytes * team.planes) // size // team.step
        return interned(Sweeping(team, packed, max(room, 0), holds, residents))

    def nearly_holds(each: Sweeping) -> bool:
        """Two steps that are read again still come from the cache, and cost little."""
        return length <= (each.room + 2) * each.team.step + each.holds * run * each.team.width

    usual = share // max(size, 4)
    paired = plan(_USUAL_UNITS, device.max_shared_bytes // 2, usual, residents=2)
    if _pairs_cubes(x, size, device) and ((weighted and packed) or nearly_holds(paired)):
        return paired
    roomy = device.max_shared_bytes >= _MOST_SHARED
    most = _MOST_SHARED if roomy else device.max_shared_bytes
    # Runs of 16-bit numbers go two to a register, so twice as many fit.
    if size == 2 and run > 1:
        # With Vulkan's little shared memory, the longer step is slower.
        if lean and roomy:
            return plan(_MOST_UNITS, most, _SHARE // size, step=2 * _SWEPT_STEP)
        if nearly_holds(full := plan(_MOST_UNITS, most, share // size)):
            return full
    return plan(_MOST_UNITS, most, usual)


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
    members = max(-(-length // _SHORT_SHARE), min(-(-length // _GRAIN), max(run // 2, 2)))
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


def shares_lines(scope: Scope, x: Operand, targets: Sequence[Operand]) -> bool:
    """Whether a GPU's units should share each line. One would scatter its stores to a short one."""
    adjacent = bool(targets) and all(v.strides[-1] == 1 for v in (x, *targets))
    return scope is not Scope.UNIT or (adjacent and x.shape[-1] > 1)


def choose(x: Operand, target: Operand, streamer: Team, device: Device) -> Strategy:
    lines, length = math.prod(x.shape[:-1]), x.shape[-1]
    together = shares_lines(streamer.scope, x, [target])
    if not device.is_simd and together and (plan := holding([x, target], device)):
        large = plan.team.width > _USUAL_UNITS and streamer.scope is Scope.CUBE
        paired = large and _pairs_cubes(x, x.dtype.itemsize, device)
        return Strategy.SWEPT if paired else Strategy.HELD
    if idles(streamer, lines, length, device):
        return Strategy.PASSES
    return Strategy.SWEPT if streamer.scope is Scope.CUBE else Strategy.STREAMED


def idles(team: Team, lines: int, length: int, device: Device) -> bool:
    """Whether a team for each line would leave most of the device idle for long."""
    least = _LEAST_CUBES if team.scope is Scope.CUBE else _LEAST_PARTS
    few = _staffing.parts_wanted(team, lines, 1, device) >= least
    return few and length * device.plane_dim >= _LONG_LINE * min(team.width, device.plane_dim)
