"""Records launches once, to repeat them at little cost to the host."""

from __future__ import annotations

import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from cubelet.devices import deferred
from cubelet.devices.work import Step, Uses
from cubelet.errors import LaunchError
from cubelet.lang.trace import Dynamic
from cubelet.runtime import observers
from cubelet.runtime.observers import Recorded
from cubelet.runtime.tensors import write_marker
from cubelet.runtime.tracebacks import entry_point


class Graph:
    """The launches made inside `with cb.Graph() as graph:`. They run only at `graph.replay()`.

    A graph keeps its tensors, and a replay uses what they hold then. Shapes, scalars and
    whatever the kernels read from Python stay as they were when it was recorded.
    """

    __module__ = "cubelet"

    def __init__(self) -> None:
        self._recorded: list[Recorded] = []
        self._token: contextvars.Token[list[Recorded] | None] | None = None
        self._parts: list[Callable[[], None]] | None = None
        # Of PyTorch's: each storage with its recorded address, and the tensors that are written.
        self._storages: list[tuple[Dynamic, int]] = []
        self._written: list[object] = []

    def __len__(self) -> int:
        return len(self._recorded)

    def __repr__(self) -> str:
        return f"<cubelet graph of {len(self)} launch{'es' * (len(self) != 1)}>"

    @entry_point
    def __enter__(self) -> Self:
        if self._token is not None:
            raise LaunchError("a graph is recorded only once", "make a new cb.Graph()")
        deferred.finish()
        self._token = observers.recording.set(self._recorded)
        observers.active.append(self)
        return self

    @entry_point
    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        assert self._token is not None
        try:
            deferred.finish()
        finally:
            observers.active.remove(self)
            observers.recording.reset(self._token)
        if failure is None:
            self._parts = list(_parts(self._recorded))
            held = (pair for each in self._recorded for pair in each.storages)
            self._storages = list({(id(pair[0]), pair[1]): pair for pair in held}.values())
            written = (t for each in self._recorded for t in each.execution.written_of_torch())
            self._written = list({id(tensor): tensor for tensor in written}.values())

    @entry_point
    def replay(self) -> None:
        """Make the launches again, in order. Inside another graph, add them to it."""
        if self._parts is None:
            raise LaunchError(
                "this graph has not been recorded to its end",
                "replay it after a 'with graph:' block that raised nothing",
            )
        deferred.finish()
        if (outer := observers.recording.get()) is not None:
            outer += self._recorded
            return
        for storage, address in self._storages:
            if storage.data_ptr() != address:
                raise LaunchError(
                    "a PyTorch tensor of this graph has been given other memory, as by resize_",
                    "record the graph again",
                )
        if self._written:
            write_marker()(self._written)
        if observers.active:
            for each in self._recorded:
                observers.announce(each.execution)
        for part in self._parts:
            part()


def _parts(recorded: Sequence[Recorded]) -> Iterator[Callable[[], None]]:
    """Each run of one device's steps is handed to that device whole."""
    runs = itertools.groupby(recorded, lambda each: (each.device, isinstance(each.work, Step)))
    for (device, _), run in runs:
        works = [each.work for each in run]
        yield from (work for work in works if not isinstance(work, Step))
        if steps := [work for work in works if isinstance(work, Step)]:
            uses: Uses = (
                [tensor for step in steps for tensor in step.uses[0]],
                [tensor for step in steps for tensor in step.uses[1]],
            )
            name = f"graph of {len(steps)} launch{'es' * (len(steps) != 1)}"
            yield functools.partial(observers.perform, device, name, uses, device._sequence(steps))
