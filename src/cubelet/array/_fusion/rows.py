"""A formula that goes over each line several times, such as a softmax, in one kernel.

A team takes a line, as in the library's norms. A result may replace an operand in memory, since no
element is written before its last reading.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

from cubelet.array._fusion.formulas import Formula, placed
from cubelet.array._fusion.nodes import Reduce
from cubelet.array._fusion.reductions import together
from cubelet.array._fusion.schedules import Pass, Schedule, Survey, schedule_for, survey
from cubelet.devices.device import Device
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import f32
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.storage import shared
from cubelet.ops import _staffing
from cubelet.ops._axes import Shape, divisors, merged, unravel
from cubelet.ops._normalisation.plans import (
    MOST_HELD_BYTES,
    Holding,
    holding,
    idles,
    shares_lines,
    sweeping,
)
from cubelet.ops._normalisation.rows import shared_out
from cubelet.ops._normalisation.swept import Element, Sweep, Sweeping, begin_sweep
from cubelet.ops._operands import Operand
from cubelet.ops._planning import VECTOR_BYTES, power_up
from cubelet.ops._reduction.kernel import fold
from cubelet.ops._reduction.reducers import Item
from cubelet.ops._results import overlaps_itself
from cubelet.ops._staffing import by_lines, team_of
from cubelet.ops._teams import Scope, State, Tasks, Team, choose, tree
from cubelet.std.division import FastDivmod

# On the CPU, this many values of each element can wait in memory between passes.
_MOST_KEPT = 2
# The bytes of a swept line in a unit's registers. A formula needs more of them than a norm does.
_SWEPT_SHARE = 96
# Narrow numbers with weights get fewer, or they spill: each run is extended, and its weights too.
_WEIGHTED_SHARE = 64
# A formula with more bytes of states, or wide numbers, gets half: each pass has code for them all.
_LIGHT_STATES = 24


def suits(node: Reduce) -> bool:
    """Whether its lines have one stride, and a team for each keeps the device busy."""
    _, (steps,) = merged(*node.split(reduced=True))
    if len(steps) != 1:
        return False
    scope = Scope.UNIT if abs(steps[0]) != 1 else Scope.PLANE if node.device.is_simd else Scope.CUBE
    return not idles(team_of(scope, node.device, 1, 4), node.size, node.length, node.device)


def reads_again(node: Reduce) -> bool:
    """Whether a further pass over its lines would be a kernel of its own, or a GPU's sweep."""
    swept = not node.device.is_simd and node.length * node.dtype.itemsize > MOST_HELD_BYTES
    return swept or not suits(node)


def _stream_rows(
    sources: tuple[Tensor, ...],
    targets: tuple[Tensor, ...],
    numbers: tuple[Dynamic, ...],
    tasks: Tasks | None,
    length: int,
    sizes: tuple[FastDivmod | None, ...],
    schedule: Comptime[Schedule],
    team: Comptime[Team],
    homes: Comptime[tuple[int | None, ...]],
    spare: Comptime[int],
) -> None:
    """Each kept value waits in the target that is its home, or in `spare` shared elements."""
    formula, line = schedule.formula, team.task(tasks)
    rooms = {
        k: shared(spare, formula.terms[k].dtype) if home is None else targets[home][line]
        for k, home in zip(schedule.kept, homes, strict=True)
    }
    values = schedule.begun(sources, numbers, line)

    def element(known: State, each: Pass, j: Dynamic) -> State:
        at = (*line, *unravel(j, sizes))
        loaded = [sources[formula.terms[k].position][at] for k in each.loads]
        recalled = [rooms[k][j] for k in each.recalls]
        found = formula.computed(
            placed(known, each.loads + each.recalls, loaded + recalled), each.maps
        )
        for k in each.keeps:
            rooms[k][j] = found[k]
        return tuple(found[k] for k in each.goals)

    def folded(known: State, each: Pass) -> State:
        def item(j: Dynamic) -> Item:
            return element(known, each, j), j

        return schedule.totalled(known, each, team, fold(each.reducer, team, item, 0, length))

    for each in schedule.passes:
        values = folded(formula.computed(values, each.shared), each)
    values = formula.computed(values, schedule.last.shared)
    if any(schedule.spread):
        for j in range(team.member, length, team.width):
            results = element(values, schedule.last, j)
            for target, value, spread in zip(targets, results, schedule.spread, strict=True):
                if spread:
                    target[*line, *unravel(j, sizes)] = value
    schedule.write_line(values, targets, team, line)


@func
def _indexer(flat: tuple[bool, ...], line: State, origin: Dynamic) -> Callable[..., State]:
    """Finds a line's element in a tensor, which if `flat` has its lines end to end."""
    return lambda position, j: (j,) if flat[position] else (*line, j - origin)


def _sweep_rows(
    sources: tuple[Tensor, ...],
    targets: tuple[Tensor, ...],
    numbers: tuple[Dynamic, ...],
    tasks: Tasks,
    length: int,
    schedule: Comptime[Schedule],
    plan: Comptime[Sweeping],
    flat: Comptime[tuple[bool, ...]],
    lead: Comptime[int],
) -> None:
    """The `lead` tensor, if it is a source, stays on the chip until a kept value replaces it."""
    formula, team = schedule.formula, plan.team
    line = team.task(tasks)
    origin = tasks.number(line) * length if plan.packed else 0
    values, index = schedule.begun(sources, numbers, line), _indexer(flat, line, origin)

    def load(position: int, j: Dynamic) -> Dynamic:
        return sources[position][index(position, j)]

    # The first fold fills the copy, and there is none if the reductions are in another kernel.
    own = plan if lead < len(sources) and schedule.passes else dataclasses.replace(plan, room=0)
    if lead < len(sources):
        sweep = begin_sweep(own, lambda j: load(lead, j), sources[lead].dtype, origin, length)
    else:
        sweep = begin_sweep(own, lambda j: f32(0), f32, origin, length)

    def loaded(each: Pass, value: Dynamic, j: Dynamic) -> State:
        positions = [formula.terms[k].position for k in each.loads]
        others = [value if p == lead else load(p, j) for p in positions]
        return *others, *(value for _ in each.recalls)

    def goals(known: State, each: Pass, operands: State) -> State:
        found = formula.computed(placed(known, each.loads + each.recalls, operands), each.maps)
        return tuple(found[k] for k in each.goals)

    def terms(known: State, each: Pass) -> Callable[..., State]:
        return lambda *at: goals(known, each, loaded(each, *at))

    def replaced(old: Sweep, known: State, each: Pass) -> Sweep:
        return old.mapped(lambda *at: terms(known, each)(*at)[0])

    def write(elements: Sequence[Element]) -> None:
        # A division may branch, and no driver moves a load across that.
        operands = [loaded(schedule.last, *at) for at in elements]
        results = [goals(values, schedule.last, each) for each in operands]
        for (_, j), found in unroll(zip(elements, results, strict=True)):
            for t, result in unroll(enumerate(found)):
                if schedule.spread[t]:
                    targets[t][index(len(sources) + t, j)] = result

    backwards = False
    for number, each in unroll(enumerate(schedule.passes)):
        values = formula.computed(values, each.shared)
        if each.keeps:
            sweep = replaced(sweep, values, each)
        else:
            backwards = number > 0 and not backwards and not each.reducer.is_ordered
            state = sweep.fold(each.reducer, terms(values, each), number > 0, backwards)
            values = schedule.totalled(values, each, team, state)
    values = formula.computed(values, schedule.last.shared)
    if any(schedule.spread):
        sweep.each(write, not backwards)
    schedule.write_line(values, targets, team, line)


def _hold_rows(
    sources: tuple[Tensor, ...],
    targets: tuple[Tensor, ...],
    numbers: tuple[Dynamic, ...],
    tasks: Tasks,
    length: int,
    schedule: Comptime[Schedule],
    plan: Comptime[Holding],
    flat: Comptime[tuple[bool, ...]],
) -> None:
    formula, team = schedule.formula, plan.team
    line = team.task(tasks)
    window = (tasks.number(line) * length, length) if plan.packed else None
    row = shared_out(team, plan.sure, None, length, f32, window)
    values, index = schedule.begun(sources, numbers, line), _indexer(flat, line, row.origin)
    held = [[formula.nothing for _ in run] for run in row.runs]

    def run_of(known: State, each: Pass, way: int) -> list[State]:
        first, olds = row.firsts[way], held[way]
        places = [formula.terms[k].position for k in each.loads]
        loaded = [tuple(sources[p].dtype(0) for p in places) for _ in olds]
        if row.exists[way]:
            loaded = [
                tuple(sources[p][index(p, first + k)] for p in places) for k in range(len(olds))
            ]
        return [
            formula.computed(
                placed(known, each.loads + each.recalls, [*new, *(old[k] for k in each.recalls)]),
                each.maps,
            )
            for old, new in zip(olds, loaded, strict=True)
        ]

    def share(each: Pass, run: list[State], way: int) -> State:
        reducer, first = each.reducer, row.firsts[way] - row.origin
        states = [
            reducer.load(tuple(v[g] for g in each.goals), first + k) for k, v in enumerate(run)
        ]
        return choose(row.exists[way], tree(states, reducer.combine), reducer.start())

    for each in schedule.passes:
        values = formula.computed(values, each.shared)
        runs = [run_of(values, each, way) for way in range(len(held))]
        held = [
            [
                placed(old, each.keeps, [new[k] for k in each.keeps])
                for old, new in zip(*pair, strict=True)
            ]
            for pair in zip(held, runs, strict=True)
        ]
        shares = [share(each, run, way) for way, run in enumerate(runs)]
        values = schedule.totalled(values, each, team, tree(shares, each.reducer.combine))
    values = formula.computed(values, schedule.last.shared)
    ways = range(len(held))
    early = [run_of(values, schedule.last, way) for way in ways if team.stores_together]
    for way in unroll(ways):
        run = early[way] if early else run_of(values, schedule.last, way)
        if row.exists[way]:
            for t, goal in enumerate(schedule.last.goals):
                for k, found in enumerate(run if schedule.spread[t] else ()):
                    targets[t][index(len(sources) + t, row.firsts[way] + k)] = found[goal]
    schedule.write_line(values, targets, team, line)


def launch(
    formula: Formula,
    targets: Sequence[Operand],
    sources: Sequence[Operand],
    numbers: Sequence[Dynamic],
    line: Shape,
    device: Device,
) -> None:
    """All the tensors have the domain's shape."""
    tensors, count = [*sources, *targets], len(sources)
    varies = tuple(any(x.strides[axis] for axis in line) for x in tensors)
    lead = max(range(len(tensors)), key=lambda k: (varies[k], sum(map(bool, tensors[k].strides))))
    _, *tensors = by_lines([tensors[lead], *tensors], line)
    kept = tensors[0].ndim - len(line)
    lines = tensors[0].shape[:kept]
    sizes, steps = merged(tensors[0].shape[kept:], [x.strides[kept:] for x in tensors])
    tensors = [
        x.strided(lines + sizes, x.strides[:kept] + step) if varying else x.permute(range(kept))
        for x, step, varying in zip(tensors, steps, varies, strict=True)
    ]
    first, length = tensors[lead], math.prod(sizes)
    scope = _staffing.best_scope(first, kept, device) if varies[lead] else Scope.UNIT
    along = [first] + [x for x, varying in zip(tensors, varies, strict=True) if varying]
    found = survey(formula, varies)
    options: tuple[object, ...]
    written = [x for x, varying in zip(tensors[count:], varies[count:], strict=True) if varying]
    in_common = len(sizes) == 1 and shares_lines(scope, first, written)
    if plan := in_common and _in_runs(found, along, scope, device):
        flat = tuple(
            plan.packed and v and any(x.strides[:-1]) for x, v in zip(tensors, varies, strict=True)
        )
        tensors = [x.flattest() if own else x for x, own in zip(tensors, flat, strict=True)]
        swept = isinstance(plan, Sweeping)
        kernel = _sweep_rows if swept else _hold_rows
        schedule = schedule_for(found, found.heir(lead) if swept else found.crossing, swept)
        run, tasks = plan.team.launch(kernel, lines, (schedule, plan))
        options = (schedule, plan, flat, lead) if swept else (schedule, plan, flat)
    else:
        team, waits = team_of(scope, device, 1, 4), device.is_simd and scope is Scope.PLANE
        schedule, homes, spare = _waiting(found, _MOST_KEPT * waits, tensors, sizes, device)
        run, tasks = team.launch(_stream_rows, lines, (schedule,))
        options = divisors(sizes), schedule, team, homes, spare
    values = tuple(x.value for x in tensors)
    run(values[:count], values[count:], tuple(numbers), tasks, length, *options)


def _waiting(
    found: Survey, most: int, tensors: Sequence[Operand], line: Shape, device: Device
) -> tuple[Schedule, tuple[int | None, ...], int]:
    """A schedule that keeps as many values as fit, their homes, and the length of other rooms."""
    terms = found.formula.terms
    for count in range(most, 0, -1):
        schedule = schedule_for(found, found.dearest(count), False)
        homes = _homes(schedule, tensors) if len(line) == 1 else (None,) * len(schedule.kept)
        pairs = zip(schedule.kept, homes, strict=True)
        sizes = [terms[k].dtype.itemsize for k, home in pairs if home is None]
        spare = device.max_shared_bytes // power_up(max(sum(sizes), 1))
        if not sizes or math.prod(line) <= spare:
            return schedule, homes, spare
    return schedule_for(found, (), False), (), 0


def _homes(schedule: Schedule, tensors: Sequence[Operand]) -> tuple[int | None, ...]:
    """For each kept value, any target in which it can wait, so that the cache holds less.

    A source with the same strides may be the same memory, so no later pass may load one.
    """
    terms, homes = schedule.formula.terms, list[int | None]()
    targets = enumerate(tensors[len(schedule.formula.tensors) :])
    whole = {
        t: x
        for t, x in targets
        if schedule.spread[t] and x.strides[-1] == 1 and not overlaps_itself(x.argument)
    }
    for k in schedule.kept:
        later = {tensors[terms[j].position].strides for j in schedule.loads_after(k)}
        fitting = (t for t, x in whole.items() if x.dtype is terms[k].dtype)
        free = (t for t in fitting if t not in homes and whole[t].strides not in later)
        homes.append(next(free, None))
    return tuple(homes)


def _in_runs(
    found: Survey, tensors: Sequence[Operand], scope: Scope, device: Device
) -> Holding | Sweeping | None:
    """A tensor that all the lines share need not lie as the others do."""
    if device.is_simd:
        return None
    own = [tensors[0], *(x for x in tensors if any(x.strides[:-1]))]
    # Runs of the narrowest numbers are whole vectors of the wider ones too.
    narrowest = min(own, key=lambda x: max(x.dtype.itemsize, 4 * (not x.dtype.is_float)))
    aligned = not narrowest.argument.address % VECTOR_BYTES
    own = [narrowest if aligned else tensors[0], *own]
    if (held := holding(own, device)) or scope is not Scope.CUBE:
        return held
    formula = found.formula
    states = together(formula, formula.reductions).types
    weighted = not all(any(x.strides[:-1]) for x in tensors)
    state_bytes = sum(max(t.itemsize, 4) for t in states)
    heavy = state_bytes > _LIGHT_STATES or any(t.dtype.itemsize > 4 for t in formula.terms)
    light = _WEIGHTED_SHARE if weighted and tensors[0].dtype.itemsize <= 2 else _SWEPT_SHARE
    share = _SWEPT_SHARE // 2 if heavy else light
    narrow = all(formula.terms[k].dtype.itemsize == 2 for k in found.varying)
    lean = narrow and not heavy and found.begins_plainly()
    return sweeping(own, device, weighted, tensors[0].dtype, state_bytes, share, lean)
