"""A formula that goes over each line several times, such as a softmax, in one kernel.

A team takes a line, as in the library's norms. There is a pass for each round of reductions, and a
last one that writes. Only that writes, so a result may replace an operand in memory.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cubelet.array._fusion.formulas import Formula, Role, placed
from cubelet.array._fusion.nodes import Reduce
from cubelet.array._fusion.reductions import Together, together
from cubelet.devices.device import Device
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import f32
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.storage import shared
from cubelet.ops import _staffing
from cubelet.ops._axes import Shape, divisors, merged, unravel
from cubelet.ops._normalisation.plans import Holding, holding, idles, shares_lines, sweeping
from cubelet.ops._normalisation.rows import shared_out
from cubelet.ops._normalisation.swept import Element, Sweeping, begin_sweep
from cubelet.ops._operands import Operand
from cubelet.ops._planning import VECTOR_BYTES
from cubelet.ops._reduction.kernel import fold
from cubelet.ops._reduction.reducers import Item
from cubelet.ops._staffing import by_lines, team_of
from cubelet.ops._teams import Scope, State, Tasks, Team, choose, tree
from cubelet.std.division import FastDivmod

# On the CPU, this many values of each element can wait between passes in the cube's own memory.
_MOST_KEPT = 2
# The bytes of a swept line in a unit's registers. A formula needs more of them than a norm does.
_SWEPT_SHARE = 96
# A formula with more bytes of states, or wide numbers, gets half: each pass has code for them all.
_LIGHT_STATES = 24


def suits(node: Reduce, strided: bool) -> bool:
    """Whether a team for each of its lines keeps the device busy."""
    scope = Scope.UNIT if strided else Scope.PLANE if node.device.is_simd else Scope.CUBE
    return not idles(team_of(scope, node.device, 1, 4), node.size, node.length, node.device)


@dataclass(frozen=True)
class _Pass:
    """`shared` maps have one value for the line. For each element it then `recalls` values of
    earlier passes, `loads` tensors, computes `maps`, and `keeps` some values for later.
    """

    shared: tuple[int, ...]
    recalls: tuple[int, ...]
    loads: tuple[int, ...]
    maps: tuple[int, ...]
    keeps: tuple[int, ...]
    reductions: tuple[int, ...]
    goals: tuple[int, ...]
    reducer: Together


class _Schedule:
    """`varies` says of each tensor, and then of each target, whether it changes along a line.

    Between passes, `room` values of each element can wait, or with None all of them.
    """

    def __init__(self, formula: Formula, varies: tuple[bool, ...], room: int | None) -> None:
        self.formula, terms = formula, formula.terms
        self.varying, rounds = set[int](), list[int]()
        for k, term in enumerate(terms):
            depth = max((rounds[j] for j in term.operands), default=0)
            rounds.append(depth + (term.role is Role.REDUCTION))
            mapped = term.role is Role.MAP and not self.varying.isdisjoint(term.operands)
            if mapped or (term.role is Role.TENSOR and varies[term.position]):
                self.varying.add(k)
        self.steady = tuple(k for k in formula.tensors if k not in self.varying)
        self.spread = varies[len(formula.tensors) :]
        reductions = [
            tuple(k for k in formula.reductions if rounds[k] == number)
            for number in range(1, max(rounds) + 1)
        ]
        goals = [tuple(terms[k].operands[0] for k in each) for each in reductions]
        self.kept = self._worth_keeping([*goals, formula.results], room)
        *passes, self.last = self._passes([*reductions, ()], [*goals, formula.results])
        self.passes = tuple(passes)

    def _worth_keeping(self, goals: list[tuple[int, ...]], room: int | None) -> tuple[int, ...]:
        formula, done, crossing = self.formula, set[int](), set[int]()
        for each in goals:
            reached = formula.reached(each, done)
            maps = (formula.terms[k] for k in reached if formula.terms[k].role is Role.MAP)
            crossing |= done.intersection(each).union(
                *(done.intersection(t.operands) for t in maps)
            )
            done |= self.varying.intersection(reached)
        if room is None:
            return tuple(sorted(crossing))
        kept: list[int] = []
        for k in sorted(crossing):
            cone = [formula.terms[j] for j in formula.reached([k], kept) if j in self.varying]
            dear = any(t.costly for t in cone) or sum(t.role is Role.TENSOR for t in cone) > 1
            kept += [k] * (dear and len(kept) < room)
        return tuple(kept)

    def _passes(
        self, reductions: list[tuple[int, ...]], goals: list[tuple[int, ...]]
    ) -> list[_Pass]:
        formula, terms, known, passes = self.formula, self.formula.terms, set[int](), []
        for own, each in zip(reductions, goals, strict=True):
            reached = formula.reached(each, known)
            maps = [k for k in reached if terms[k].role is Role.MAP]
            used = set(each).union(*(terms[k].operands for k in maps))
            once = tuple(k for k in maps if k not in self.varying)
            keeps = tuple(k for k in reached if k in self.kept)
            passes.append(
                _Pass(
                    once,
                    tuple(k for k in self.kept if k in known and k in used),
                    tuple(k for k in reached if k in self.varying and k in formula.tensors),
                    tuple(k for k in maps if k in self.varying),
                    keeps,
                    own,
                    each,
                    together(formula, own),
                )
            )
            known.update(once, keeps)
        return passes

    @func
    def begun(self, sources: Sequence[Tensor], numbers: State, line: State) -> State:
        formula = self.formula
        loaded = tuple(sources[formula.terms[k].position][line] for k in self.steady)
        return placed(formula.nothing, self.steady + formula.numbers, loaded + numbers)

    @func
    def totalled(self, values: State, each: _Pass, team: Team, state: State) -> State:
        totals = each.reducer.finish(team.join(state, each.reducer.combine))
        pairs = zip(each.reductions, totals, strict=True)
        return placed(values, each.reductions, [self.formula.terms[k].rounded(v) for k, v in pairs])

    @func
    def write_line(self, values: State, targets: Sequence[Tensor], team: Team, line: State) -> None:
        if team.member == 0:
            for k, target, spread in zip(self.last.goals, targets, self.spread, strict=True):
                if not spread:
                    target[line] = values[k]


_schedule = functools.lru_cache(maxsize=1 << 12)(_Schedule)


def _stream_rows(
    sources: tuple[Tensor, ...],
    targets: tuple[Tensor, ...],
    numbers: tuple[Dynamic, ...],
    tasks: Tasks | None,
    length: int,
    sizes: tuple[FastDivmod | None, ...],
    schedule: Comptime[_Schedule],
    team: Comptime[Team],
    spare: Comptime[int],
) -> None:
    formula, line = schedule.formula, team.task(tasks)
    rooms = [shared(spare, formula.terms[k].dtype) for k in schedule.kept]
    values = schedule.begun(sources, numbers, line)

    def element(known: State, each: _Pass, j: Dynamic) -> State:
        at = (*line, *unravel(j, sizes))
        loaded = [sources[formula.terms[k].position][at] for k in each.loads]
        recalled = [rooms[schedule.kept.index(k)][j] for k in each.recalls]
        found = formula.computed(
            placed(known, each.loads + each.recalls, loaded + recalled), each.maps
        )
        for k in each.keeps:
            rooms[schedule.kept.index(k)][j] = found[k]
        return tuple(found[k] for k in each.goals)

    def folded(known: State, each: _Pass) -> State:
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
    schedule: Comptime[_Schedule],
    plan: Comptime[Sweeping],
    flat: Comptime[tuple[bool, ...]],
    lead: Comptime[int],
) -> None:
    """The `lead` tensor, if it is a source, is the one that stays on the chip."""
    formula, team = schedule.formula, plan.team
    line = team.task(tasks)
    origin = tasks.number(line) * length if plan.packed else 0
    values, index = schedule.begun(sources, numbers, line), _indexer(flat, line, origin)

    def load(position: int, j: Dynamic) -> Dynamic:
        return sources[position][index(position, j)]

    if lead < len(sources):
        sweep = begin_sweep(plan, lambda j: load(lead, j), sources[lead].dtype, origin, length)
    else:
        sweep = begin_sweep(
            dataclasses.replace(plan, room=0), lambda j: f32(0), f32, origin, length
        )

    def loaded(each: _Pass, value: Dynamic, j: Dynamic) -> State:
        positions = [formula.terms[k].position for k in each.loads]
        return tuple(value if p == lead else load(p, j) for p in positions)

    def goals(known: State, each: _Pass, operands: State) -> State:
        found = formula.computed(placed(known, each.loads, operands), each.maps)
        return tuple(found[k] for k in each.goals)

    def folded(known: State, each: _Pass, copied: bool) -> State:
        state = sweep.fold(each.reducer, lambda *at: goals(known, each, loaded(each, *at)), copied)
        return schedule.totalled(known, each, team, state)

    def write(elements: Sequence[Element]) -> None:
        # A division may branch, and no driver moves a load across that.
        operands = [loaded(schedule.last, *at) for at in elements]
        results = [goals(values, schedule.last, each) for each in operands]
        for (_, j), found in unroll(zip(elements, results, strict=True)):
            for t, result in unroll(enumerate(found)):
                if schedule.spread[t]:
                    targets[t][index(len(sources) + t, j)] = result

    for number, each in unroll(enumerate(schedule.passes)):
        values = folded(formula.computed(values, each.shared), each, number > 0)
    values = formula.computed(values, schedule.last.shared)
    if any(schedule.spread):
        sweep.each(write)
    schedule.write_line(values, targets, team, line)


def _hold_rows(
    sources: tuple[Tensor, ...],
    targets: tuple[Tensor, ...],
    numbers: tuple[Dynamic, ...],
    tasks: Tasks,
    length: int,
    schedule: Comptime[_Schedule],
    plan: Comptime[Holding],
    flat: Comptime[tuple[bool, ...]],
) -> None:
    formula, team = schedule.formula, plan.team
    line = team.task(tasks)
    window = (tasks.number(line) * length, length) if plan.packed else None
    row = shared_out(team, plan.sure, None, length, f32, window)
    values, index = schedule.begun(sources, numbers, line), _indexer(flat, line, row.origin)
    held = [[formula.nothing for _ in run] for run in row.runs]

    def run_of(known: State, each: _Pass, way: int) -> list[State]:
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

    def share(each: _Pass, run: list[State], way: int) -> State:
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
    options: tuple[object, ...]
    written = [x for x, varying in zip(tensors[count:], varies[count:], strict=True) if varying]
    in_common = len(sizes) == 1 and shares_lines(scope, first, written)
    if plan := in_common and _in_runs(formula, along, scope, device):
        flat = tuple(
            plan.packed and v and any(x.strides[:-1]) for x, v in zip(tensors, varies, strict=True)
        )
        tensors = [x.flattest() if own else x for x, own in zip(tensors, flat, strict=True)]
        swept = isinstance(plan, Sweeping)
        kernel, room = (_sweep_rows, 0) if swept else (_hold_rows, None)
        schedule = _schedule(formula, varies, room)
        run, tasks = plan.team.launch(kernel, lines, (schedule, plan))
        options = (schedule, plan, flat, lead) if swept else (schedule, plan, flat)
    else:
        team, spare = team_of(scope, device, 1, 4), device.max_shared_bytes // 8 // _MOST_KEPT
        waits = device.is_simd and scope is Scope.PLANE and length <= spare
        schedule = _schedule(formula, varies, _MOST_KEPT * waits)
        run, tasks = team.launch(_stream_rows, lines, (schedule,))
        options = divisors(sizes), schedule, team, spare
    values = tuple(x.value for x in tensors)
    run(values[:count], values[count:], tuple(numbers), tasks, length, *options)


def _in_runs(
    formula: Formula, tensors: Sequence[Operand], scope: Scope, device: Device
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
    states = together(formula, formula.reductions).types
    weighted = not all(any(x.strides[:-1]) for x in tensors)
    state_bytes = sum(max(t.itemsize, 4) for t in states)
    heavy = state_bytes > _LIGHT_STATES or any(t.dtype.itemsize > 4 for t in formula.terms)
    share = _SWEPT_SHARE // 2 if heavy else _SWEPT_SHARE
    return sweeping(own, device, weighted, tensors[0].dtype, state_bytes, share)
