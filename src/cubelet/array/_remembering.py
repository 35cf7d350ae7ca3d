"""Repeats the entries that a function put on the tape, without calling the function again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, ParamSpec

from cubelet.array._array import Array, wrap
from cubelet.array._forms import Form
from cubelet.array._fusion.nodes import Entry, Input, Node, Result
from cubelet.array._fusion.programs import picker
from cubelet.array._operations import MOST_RULES
from cubelet.array._tape import Cell, history, record
from cubelet.errors import Error, hide_frames
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic

P = ParamSpec("P")

# The keywords that a key can hold, beside tuples of ints. Others may change, as a tensor does.
_PLAIN = frozenset({bool, int, float, str, type(None), type, DType})


class _Rule(NamedTuple):
    """Each step picks its operands from the arguments' cells, `numbers`, and the steps before."""

    numbers: list[float]
    steps: list[tuple[Node, Callable[[list[Dynamic]], Sequence[Dynamic]]]]
    form: Form


def remembered(function: Callable[P, Array]) -> Callable[P, Array]:
    """As `public`, for a function whose operations depend only on its arguments' forms.

    They then serve the next call with the same forms, types and keywords.
    """
    known: dict[object, _Rule] = {}

    @functools.wraps(function)
    def apply(*given: Dynamic, **options: Dynamic) -> Array:
        values: list[Dynamic] = []
        parts: list[object] = []
        plain = True
        for x in given:
            if type(x) is Array:
                values.append(x._cell)
                # Where two are one value, the entries do not show which of them a step took.
                parts += x._form, values.index(x._cell)
            elif type(x) is DType:
                parts.append(x.name)
            else:
                plain = False
        for name, x in options.items():
            parts += name, (kind := type(x)), x
            if kind not in _PLAIN and not (kind is tuple and {*map(type, x)} <= {int}):
                plain = False
        rule = known.get(key := tuple(parts)) if plain else None
        try:
            if rule is not None:
                values += rule.numbers
                for node, pick in rule.steps:
                    values.append(record(node, pick(values)))
                return wrap(rule.form, values[-1])
            found = function(*given, **options)
        except Error as error:
            hide_frames(error)
            raise
        if plain and type(found) is Array and (rule := _rule(found, values)):
            if len(known) >= MOST_RULES:
                known.clear()
            known[key] = rule
        return found

    return apply


def _rule(found: Array, cells: Sequence[Cell]) -> _Rule | None:
    """None unless it is a new value, still pending, that is made from just these cells."""
    if (past := history(found._cell, cells)) is None:
        return None
    entries, numbers, given = past
    if len(set(given)) < len(set(cells)) or not (made := _made_from(entries, given)):
        return None
    constants = [k for slot in made for k in entries[slot][1:] if k < 0]
    places = [*given, *constants, *made]
    steps = [(entries[s][0], picker([places.index(k) for k in entries[s][1:]])) for s in made]
    return _Rule([numbers[~k] for k in constants], steps, found._form)


def _made_from(entries: Sequence[Entry], given: Sequence[int | None]) -> list[int]:
    """The slots that lead from those given to the last, in order. Empty if anything else does."""
    wanted, made = {len(entries) - 1}, []
    while wanted := wanted.difference(given):
        made.append(slot := max(wanted))
        node, *operands = entries[slot]
        if isinstance(node, Input | Result):
            return []
        wanted = (wanted - {slot}) | {k for k in operands if k >= 0}
    return made[::-1]
