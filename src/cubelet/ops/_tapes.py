"""Records the allocations, views and launches of one call, so that they can be done again.

Every launch of the thread is seen. If one takes a tensor of unknown origin, or the call reads data
back, the tape is spoilt, since the next call might then have to do something else. So it is if no
launch takes one of the call's tensors, which the host may have read as an axis or a seed.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence

from cubelet.lang.trace import Dynamic
from cubelet.lang.values.structs import fields, rebuild
from cubelet.runtime import observers
from cubelet.runtime.tensors import as_tensor

# These work on a list of the call's tensors: those it was given, and then those it has made.
Step = Callable[[list[Dynamic]], Dynamic]


class Tape:
    def __init__(self, tensors: Sequence[Dynamic]) -> None:
        self.spoilt = False
        self._steps: list[Step] = []
        self._slots = {id(x): (slot, weakref.ref(x)) for slot, x in enumerate(tensors)}
        # For each slot, the last step that needs it, after which scratch memory can be freed.
        self._last_uses = [0] * len(tensors)
        self._unused = {slot for slot, _ in self._slots.values()}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = observers.tape.set(self)
        observers.active.append(self)
        try:
            yield
        finally:
            observers.active.remove(self)
            observers.tape.reset(token)

    def made(self, tensor: Dynamic, make: Callable[..., Dynamic], *arguments: Dynamic) -> None:
        """`make(*arguments)` gave a tensor. The first argument is the one that it came from."""
        slot, rest = self._slot(arguments[0]), arguments[1:]
        self._slots[id(tensor)] = len(self._last_uses), weakref.ref(tensor)
        self._last_uses.append(len(self._steps))
        self._steps.append(lambda tensors: tensors.append(make(tensors[slot], *rest)))

    def launched(self, launch: Callable[..., None], arguments: Sequence[Dynamic]) -> None:
        given = self._template(tuple(arguments)) or (lambda _: arguments)
        self._steps.append(lambda tensors: launch(*given(tensors)))

    def finish(self, result: Dynamic) -> Step | None:
        """What does it all again, for a list of other tensors."""
        if (returned := self._template(result)) is None or self.spoilt or self._unused:
            return None
        finished: list[list[int]] = [[] for _ in range(len(self._steps) + 1)]
        for slot, last in enumerate(self._last_uses):
            finished[last].append(slot)
        steps = list(zip(self._steps, finished, strict=False))

        def again(tensors: list[Dynamic]) -> Dynamic:
            for step, slots in steps:
                step(tensors)
                for slot in slots:
                    tensors[slot] = None
            return returned(tensors)

        return again

    def _slot(self, tensor: Dynamic) -> int:
        slot, known = self._slots.get(id(tensor), (0, lambda: None))
        if known() is tensor:
            self._last_uses[slot] = len(self._steps)
            self._unused.discard(slot)
        else:
            self.spoilt = True
        return slot

    def _template(self, value: Dynamic) -> Step | None:
        """What builds the value with other tensors in it, or None if it holds none."""
        if (parts := fields(value)) is None:
            if as_tensor(value, "an argument") is None:
                return None
            slot = self._slot(value)
            return lambda tensors: tensors[slot]
        holes = [(k, step) for k, part in enumerate(parts) if (step := self._template(part))]
        if not holes:
            return None
        # The template must not keep the tensors of the call that was recorded.
        fixed = [None if k in dict(holes) else part for k, part in enumerate(parts)]
        blank = rebuild(value, fixed)

        def build(tensors: list[Dynamic]) -> Dynamic:
            items = fixed.copy()
            for k, step in holes:
                items[k] = step(tensors)
            return tuple(items) if type(blank) is tuple else rebuild(blank, items)

        return build
