"""Running ordinary Python while compiling, and noticing what it reads, makes and changes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NoReturn

import numpy as np

from cubelet.errors import CompileError, Error, debugging
from cubelet.lang.evaluator.frames import MAX_UNROLL, Frame
from cubelet.lang.fingerprint import Reader
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.runtime import Runtime, Unusable, describe, resolved

# The statements that an unrolled loop must have made for the rest of it to be foreseen.
_JUDGED_FROM = 10_000
_PLAIN = frozenset({type(None), bool, int, float, str})
_MUTATORS = frozenset(
    "append extend insert pop remove clear sort reverse update setdefault popitem add discard "
    "fill put resize".split()
)


class Once(Runtime):
    """An iterator. Using one up changes it, so only code under the same control may do that."""

    described = "an iterator"

    def __init__(self, frame: Frame, items: Iterable[Dynamic]) -> None:
        self._flow = frame.flow
        self._control = frame.flow.node.control
        self._items = iter(items)
        # Whether only some units took its last item, as after a run-time `break`.
        self._uneven = False

    def __iter__(self) -> Iterator[Dynamic]:
        if self._flow.node.control is not self._control:
            raise CompileError(
                "an iterator cannot be used inside a run-time branch or loop "
                "that it was made outside of",
                "make a tuple of it first",
            )
        return self._stream()

    def _stream(self) -> Iterator[Dynamic]:
        while True:
            everyone = self._flow.node.control is self._control
            if self._uneven and everyone:
                raise CompileError(
                    "how much of this iterator is left depends on a run-time value",
                    "make a tuple of it first",
                )
            try:
                item = next(self._items)
            except StopIteration:
                return
            self._uneven |= not everyone
            yield item

    def __next__(self) -> Dynamic:
        return next(iter(self))


def refuse_change(target: object) -> NoReturn:
    raise CompileError(
        f"a kernel cannot change {describe(target)} from outside it",
        "write results to a tensor argument",
    )


def require_own(frame: Frame, target: object) -> None:
    """Check that the kernel may change `target` here."""
    owner = frame.evaluation.owned.get(id(target))
    if owner is None and id(target) not in frame.flow.lists:
        refuse_change(target)
    if id(target) in frame.flow.frozen:
        raise CompileError(
            f"{describe(target)} cannot change once a run-time value has chosen between it and "
            "another",
            "change a copy of it",
        )
    if owner is not None and owner[1] is not frame.flow.node.control:
        raise CompileError(
            f"{describe(target)} cannot change under run-time control",
            "use a variable, a list or cb.local",
        )


def adopt(frame: Frame, value: Dynamic) -> Dynamic:
    """Take in an object that the kernel has made, and the lists and the like inside it."""
    if type(value) in _PLAIN:
        return value
    evaluation, flow = frame.evaluation, frame.flow
    if isinstance(value, Runtime):
        return resolved(value)
    known = id(value) in flow.lists or id(value) in evaluation.owned
    if known or evaluation.dependencies.is_foreign(value):
        return value
    if isinstance(value, Iterator):
        return Once(frame, value)
    if isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray):
        # Changing a view changes its base, so the two have one owner.
        base = adopt(frame, value.base)
        if id(base) in evaluation.owned:
            evaluation.owned[id(value)] = value, evaluation.owned[id(base)][1]
    elif type(value) is list:
        flow.own_list(value)
    elif not isinstance(value, tuple) and not callable(value):
        evaluation.owned[id(value)] = value, flow.node.control
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, list | tuple | dict):
                adopt(frame, item)
    return value


def attempt(function: Callable[..., Dynamic], *arguments: Dynamic, **keywords: Dynamic) -> Dynamic:
    """Call a Python function. What it raises is the kernel's compile error."""
    try:
        return function(*arguments, **keywords)
    except Error:
        raise
    except Exception as error:
        for argument in arguments:
            if isinstance(argument, Unusable):
                argument.refuse()
        cause = error if debugging() else None
        raise CompileError(f"{type(error).__name__}: {error}") from cause


def run(
    frame: Frame,
    function: Callable[..., Dynamic],
    arguments: Sequence[Dynamic],
    keywords: dict[str, Dynamic] | None = None,
    *,
    pure: bool = False,
) -> Dynamic:
    """Call a function as plain Python. A `pure` one is known not to change its arguments."""
    keywords = keywords or {}
    flow, dependencies = frame.flow, frame.evaluation.dependencies
    involved = [v for v in (*arguments, *keywords.values()) if type(v) not in _PLAIN]
    receiver = getattr(function, "__self__", None)
    if receiver is not None and not inspect.ismodule(receiver):
        involved.append(receiver)
        if inspect.isbuiltin(function) and function.__name__ in _MUTATORS:
            require_own(frame, receiver)
    involved = [value for value in involved if not isinstance(value, Runtime)]
    for value in involved if pure else (function, *involved):
        if id(value) not in flow.lists:
            dependencies.reach(value)
    if pure or not involved:
        return adopt(frame, attempt(function, *arguments, **keywords))
    reader = Reader()
    for value in involved:
        if value is receiver and id(value) in flow.lists:
            reader.mutable[id(value)] = value
        else:
            reader.read(value)
    targets = list(reader.mutable.values())
    before = [_outline(target) for target in targets]
    result = attempt(function, *arguments, **keywords)
    for target, outline in zip(targets, before, strict=True):
        if _outline(target) != outline:
            require_own(frame, target)
            if id(target) in flow.lists:
                flow.changed_list(flow.lists[id(target)])
    return adopt(frame, result)


def _outline(target: Dynamic) -> object:
    """What tells whether an object itself has changed, apart from the objects it holds."""
    if isinstance(target, list):
        return list(map(id, target))
    if isinstance(target, dict):
        return list(map(id, target)), list(map(id, target.values()))
    return Reader().read(target)


def _too_many() -> CompileError:
    return CompileError(
        f"this would unroll more than {MAX_UNROLL} times",
        "use a run-time loop, 'for i in range(n)', in place of an unrolled one",
    )


def unrolled(frame: Frame, iterable: Dynamic) -> Iterator[Dynamic]:
    """The items of a compile-time iterable, up to the limit on unrolling."""
    if isinstance(iterable, Unusable):
        iterable.refuse()
    if frame.evaluation.dependencies.is_foreign(iterable) and isinstance(iterable, Iterator):
        refuse_change(iterable)
    if isinstance(iterable, range) and iterable[MAX_UNROLL:]:
        raise _too_many()
    if isinstance(iterable, Runtime) and not hasattr(iterable, "__iter__"):
        raise CompileError(f"{describe(iterable)} cannot be iterated over")
    if not isinstance(iterable, Runtime | tuple | range | list):
        frame.evaluation.dependencies.reach(iterable)
    items, end = attempt(iter, iterable), object()
    for _ in range(MAX_UNROLL + 1):
        item = attempt(next, items, end)
        if item is end:
            return
        if isinstance(item, Unusable):
            item.refuse()
        frame.evaluation.step()
        yield resolved(item)
    raise _too_many()


def iterations(frame: Frame, iterable: Dynamic) -> Iterator[Dynamic]:
    """`unrolled`, for a loop. One that is bound to pass a limit is refused long before it does.

    That is judged only of a loop that is large already, and whose iterations have all been alike.
    """
    evaluation, sizes = frame.evaluation, set[int]()
    sized = isinstance(iterable, range | tuple | list | np.ndarray) and not frame.in_library
    start = before = evaluation.steps
    for done, item in enumerate(unrolled(frame, iterable), 1):
        yield item
        sizes.add(size := evaluation.steps - before)
        before = evaluation.steps
        if sized and done > 1 and len(sizes) == 1 and before - start > _JUDGED_FROM:
            if len(iterable) > MAX_UNROLL:
                raise _too_many()
            evaluation.require_room(size * (len(iterable) - done))
