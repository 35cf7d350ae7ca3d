"""The passes in which a formula goes over a line, and the values that one leaves for the next.

There is a pass for each round of reductions, and a last one that writes the results.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cubelet.array._fusion.formulas import Formula, Role, Term, placed
from cubelet.array._fusion.reductions import Together, together
from cubelet.lang.annotations import Tensor
from cubelet.lang.source import func
from cubelet.ops._teams import State, Team

Terms = tuple[int, ...]


class Survey:
    """`varies` says of each tensor, and then of each target, whether it changes along a line.

    Each pass has `reductions`, and `goals` to find for each element. A later pass needs the
    `crossing` values of an earlier one.
    """

    def __init__(self, formula: Formula, varies: tuple[bool, ...]) -> None:
        self.formula, terms = formula, formula.terms
        self.varying, depths = set[int](), list[int]()
        for k, term in enumerate(terms):
            depth = max((depths[j] for j in term.operands), default=0)
            depths.append(depth + (term.role is Role.REDUCTION))
            mapped = term.role is Role.MAP and not self.varying.isdisjoint(term.operands)
            if mapped or (term.role is Role.TENSOR and varies[term.position]):
                self.varying.add(k)
        self.spread = varies[len(formula.tensors) :]
        reductions = [
            tuple(k for k in formula.reductions if depths[k] == number)
            for number in range(1, max(depths) + 1)
        ]
        goals = map(formula.fed, reductions)
        self.reductions, self.goals = (*reductions, ()), (*goals, formula.results)
        self.crossing = self._crossing()

    def _crossing(self) -> Terms:
        formula, done, crossing = self.formula, set[int](), set[int]()
        for each in self.goals:
            reached = formula.reached(each, done)
            maps = (formula.terms[k] for k in reached if formula.terms[k].role is Role.MAP)
            crossing |= done.intersection(each).union(
                *(done.intersection(t.operands) for t in maps)
            )
            done |= self.varying.intersection(reached)
        return tuple(sorted(crossing))

    def _cone(self, k: int, known: Collection[int]) -> list[Term]:
        """What is loaded or computed for each element, on the way to a term."""
        formula = self.formula
        return [formula.terms[j] for j in formula.reached([k], known) if j in self.varying]

    def dearest(self, count: int) -> Terms:
        """At most so many values that are quicker kept than found again. Costly ones go first."""
        dear: dict[int, bool] = {}
        for k in self.crossing:
            cone = self._cone(k, dear)
            costly, loads = any(t.costly for t in cone), sum(t.role is Role.TENSOR for t in cone)
            results = (t.dtype for t in cone if t.role is Role.MAP)
            if costly or loads > 1 or any(t.is_float and t.itemsize < 4 for t in results):
                dear[k] = costly
        return tuple(sorted(sorted(dear, key=lambda k: not dear[k])[:count]))

    def begins_plainly(self) -> bool:
        """Whether the first pass reduces one tensor as it is."""
        first = set(self.goals[0])
        return len(first) == 1 and first.issubset(self.formula.tensors)

    def first_needing(self, k: int) -> int:
        """The number of the first pass that needs a term."""
        return next(n for n, each in enumerate(self.goals) if k in self.formula.reached(each, ()))

    def heir(self, position: int) -> Terms:
        """Any one costly value that can take a source's place, which the first pass fills.

        It has the source's type, and from then on the source is needed only by way of it.
        """
        formula, terms = self.formula, self.formula.terms
        if position >= len(formula.tensors):
            return ()
        old = formula.tensors[position]
        for k in self.crossing:
            first = self.first_needing(k)
            needed = formula.reached(itertools.chain(*self.goals[first:]), [k])
            fits = first > 0 and terms[k].dtype is terms[old].dtype and old not in needed
            if fits and any(t.costly for t in self._cone(k, ())):
                return (k,)
        return ()


survey = functools.lru_cache(maxsize=1 << 12)(Survey)


@dataclass(frozen=True)
class Pass:
    """`shared` maps have one value for the line. For each element it then `recalls` values of
    earlier passes, `loads` tensors, computes `maps`, and `keeps` some values for later.
    """

    shared: Terms
    recalls: Terms
    loads: Terms
    maps: Terms
    keeps: Terms
    reductions: Terms
    goals: Terms
    reducer: Together


class Schedule:
    """The `kept` values are found once. If `apart`, the only one has a pass to itself."""

    def __init__(self, found: Survey, kept: Terms, apart: bool) -> None:
        self.formula, self.kept, self.spread = found.formula, kept, found.spread
        formula, terms, varying = found.formula, found.formula.terms, found.varying
        self.steady = tuple(k for k in formula.tensors if k not in varying)
        stages = list(zip(found.reductions, found.goals, strict=True))
        assert not apart or len(kept) <= 1
        for k in kept if apart else ():
            stages.insert(found.first_needing(k), ((), (k,)))
        known, passes = set[int](), []
        for own, goals in stages:
            reached = formula.reached(goals, known)
            maps = [k for k in reached if terms[k].role is Role.MAP]
            used = set(goals).union(*(terms[k].operands for k in maps))
            once = tuple(k for k in maps if k not in varying)
            keeps = tuple(k for k in reached if k in kept)
            passes.append(
                Pass(
                    once,
                    tuple(k for k in kept if k in known and k in used),
                    tuple(k for k in reached if k in varying and k in formula.tensors),
                    tuple(k for k in maps if k in varying),
                    keeps,
                    own,
                    goals,
                    together(formula, own),
                )
            )
            known.update(once, keeps)
        self.passes, self.last = tuple(passes[:-1]), passes[-1]

    def loads_after(self, k: int) -> set[int]:
        """The tensors that are loaded after the pass that keeps a value."""
        passes = (*self.passes, self.last)
        number = next(n for n, each in enumerate(passes) if k in each.keeps)
        return {j for each in passes[number + 1 :] for j in each.loads}

    @func
    def begun(self, sources: Sequence[Tensor], numbers: State, line: State) -> State:
        formula = self.formula
        loaded = tuple(sources[formula.terms[k].position][line] for k in self.steady)
        return placed(formula.nothing, self.steady + formula.numbers, loaded + numbers)

    @func
    def totalled(self, values: State, each: Pass, team: Team, state: State) -> State:
        totals = each.reducer.finish(team.join(state, each.reducer.combine))
        totals = totals if each.reducer.commutes else team.agreed(totals)
        pairs = zip(each.reductions, totals, strict=True)
        return placed(values, each.reductions, [self.formula.terms[k].rounded(v) for k, v in pairs])

    @func
    def write_line(self, values: State, targets: Sequence[Tensor], team: Team, line: State) -> None:
        if team.member == 0:
            for k, target, spread in zip(self.last.goals, targets, self.spread, strict=True):
                if not spread:
                    target[line] = values[k]


schedule_for = functools.lru_cache(maxsize=1 << 12)(Schedule)
