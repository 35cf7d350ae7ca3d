"""The scan that reads its input once: a cube holds a tile while it learns what precedes it.

Cubes have no promise of progress, so one that has waited too long gives up, and writes nothing.
Two more launches then complete the tree and redo those tiles, in the same order of combining.
Otherwise they end at once.
"""

from __future__ import annotations

import math

from cubelet.devices.device import Device
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import i32, u32, u64
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values import positions
from cubelet.lang.values.casts import cast
from cubelet.lang.values.planes import sync_cube
from cubelet.ops._copies import fill
from cubelet.ops._operands import Operand
from cubelet.ops._reduction.reducers import Reducer
from cubelet.ops._scan.board import MARKS_PER_WORD, Board, Plan, words_in
from cubelet.ops._scan.steps import Line, places_of, scan_step
from cubelet.ops._staffing import SCRATCH_BYTES, run_length, team_of
from cubelet.ops._teams import Scope, State, Tasks, Team, of_each_plane, tree

# A smaller input is read the second time from the cache.
_LEAST_BYTES = 1 << 26
# The registers that a unit gives to its share of a tile, and the sizes of cube to try.
_HELD_WORDS, _CUBE_UNITS = 32, (256, 512)
# A look is a trip to the shared cache. A fair scheduler needs only a few.
_PATIENCE = 1024


def team_for(reducer: Reducer, x: Operand, device: Device) -> Team | None:
    """The cube that would take a tile of these lines, if they should be chained."""
    run, wide = run_length(x, device), any(dtype.itemsize == 8 for dtype in reducer.types)
    if run == 1 or device.plane_dim == 1 or x.size * x.dtype.itemsize < _LEAST_BYTES:
        return None
    if wide and not device.supports(u64):
        return None
    ways = max(1, _HELD_WORDS // (run * words_in(reducer.types)))
    for units in _CUBE_UNITS:
        team = team_of(Scope.CUBE, device, run, ways, units)
        plan = _plan(x, team)
        scratch = 4 * plan.size(reducer.types) * math.prod(x.shape[:-1])
        if scratch <= SCRATCH_BYTES and plan.tiles <= device.plane_dim ** (team.planes - 1):
            return team
    return None


def _plan(x: Operand, team: Team) -> Plan:
    return Plan.of(-(-x.shape[-1] // team.step), team.width // team.planes)


def scan_chained(
    reducer: Reducer,
    sources: tuple[Dynamic, ...],
    targets: tuple[Dynamic, ...],
    like: Operand,
    team: Team,
    reverse: bool,
    kind: tuple[object, ...],
) -> None:
    """`like` has the tensors' shape, and the boards live where it does."""
    lines, plan = like.shape[:-1], _plan(like, team)
    boards = fill(like.new((*lines, plan.size(reducer.types)), u32), 0).value
    launch, tasks = team.launch(_scan_tiles, (*lines, plan.tiles), kind)
    launch(reducer, sources, targets, boards, plan, tasks, _PATIENCE, team, reverse)
    launch, tasks = team.launch(_complete_trees, lines, kind)
    launch(reducer, boards, plan, tasks, team)
    launch, tasks = team.launch(_redo_tiles, (*lines, plan.marks), kind)
    launch(reducer, sources, targets, boards, plan, tasks, team, reverse)


@func
def _post_upwards(board: Board, node: Dynamic, total: State, patience: Dynamic) -> None:
    """A last child posts its parent too."""
    level, lanes = 0, positions.PLANE_DIM
    board.post(level, node, total)
    while node % lanes == lanes - 1:
        earlier, posted = board.earlier(level, node, patience)
        if not posted:
            break
        level, node, total = level + 1, node // lanes, board.reducer.combine(earlier, total)
        board.post(level, node, total)


@func
def _scan_tile(line: Line, board: Board, team: Team, tile: Dynamic, patience: Dynamic) -> None:
    """The first plane posts the tile's total, while each of the others reads a level."""
    reducer, places = line.reducer, places_of(team, tile * team.step)
    whole = (tile + 1) * team.step <= line.length
    if whole:
        items = line.read(places, lambda j: True)
    else:
        items = line.read(places, lambda j: j < line.length)
    found, total = scan_step(reducer, team, reducer.start(), items)

    earlier, posted, level = reducer.start(), True, positions.PLANE_POS - 1
    if level >= 0:
        if node := tile >> level * (positions.PLANE_DIM.bit_length() - 1):
            earlier, posted = board.earlier(level, node, patience)
    elif patience is not None:
        _post_upwards(board, tile, total, patience)
    levels = of_each_plane((*earlier, cast(posted, i32)))[:0:-1]
    if tree([each[-1] for each in levels], min) == 0:
        if positions.UNIT_POS == 0:
            board.give_up(tile)
        return

    before = tree([each[:-1] for each in levels], reducer.combine)
    found = [reducer.combine(before, each) for each in found]
    if whole:
        line.write(places, found, lambda j: True)
    else:
        line.write(places, found, lambda j: j < line.length)


def _scan_tiles(
    reducer: Reducer,
    sources: tuple[Tensor, ...],
    targets: tuple[Tensor, ...],
    boards: Tensor,
    plan: Plan,
    tasks: Tasks,
    patience: int,
    team: Comptime[Team],
    reverse: Comptime[bool],
) -> None:
    *index, tile = team.task(tasks)
    line = Line(reducer, sources, targets, tuple(index), reverse)
    _scan_tile(line, Board(reducer, boards[*index], plan), team, tile, patience)


def _complete_trees(
    reducer: Reducer, boards: Tensor, plan: Plan, tasks: Tasks, team: Comptime[Team]
) -> None:
    """Every tile has posted its own total, even if it then gave up."""
    board, lanes = Board(reducer, boards[*team.task(tasks)], plan), positions.PLANE_DIM
    level, parents = 0, plan.tiles // lanes if board.alarm else 0
    while parents:
        for parent in range(positions.PLANE_POS, parents, positions.PLANE_COUNT):
            last = parent * lanes + lanes - 1
            earlier, _ = board.earlier(level, last, None)
            board.post(level + 1, parent, reducer.combine(earlier, board.total(level, last)))
        sync_cube()
        level, parents = level + 1, parents // lanes


def _redo_tiles(
    reducer: Reducer,
    sources: tuple[Tensor, ...],
    targets: tuple[Tensor, ...],
    boards: Tensor,
    plan: Plan,
    tasks: Tasks,
    team: Comptime[Team],
    reverse: Comptime[bool],
) -> None:
    *index, word = team.task(tasks)
    line = Line(reducer, sources, targets, tuple(index), reverse)
    board = Board(reducer, boards[*index], plan)
    marks, tile = board.marks(word), word * MARKS_PER_WORD
    while marks:
        if marks & 1:
            _scan_tile(line, board, team, tile, None)
        marks, tile = marks >> 1, tile + 1
