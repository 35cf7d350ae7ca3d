"""Runs roles as coroutines. Each has a thread for its stack, and only one runs at any time."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")


class _Cancelled(BaseException):
    """Another coroutine has raised."""


@dataclass(eq=False)
class _Task:
    ready: Callable[[], bool] = lambda: True
    # Whether it waits for a signal, and so may be told that none will come.
    may_starve: bool = False
    turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))


class Turns:
    def __init__(self) -> None:
        self._running, self._waiting = _Task(), list[_Task]()
        self._error: BaseException | None = None

    def _hand_over(self) -> None:
        waiting = self._waiting
        able = (task for task in waiting if task.ready() or (self._error and task.may_starve))
        self._running = next(able, None) or next(task for task in waiting if task.may_starve)
        waiting.remove(self._running)
        self._running.turn.release()

    def _pause(self, ready: Callable[[], bool], may_starve: bool) -> None:
        task = self._running
        task.ready, task.may_starve = ready, may_starve
        self._waiting.append(task)
        self._hand_over()
        try:
            task.turn.acquire()
        except KeyboardInterrupt as interrupt:
            self._error = interrupt
            raise

    def wait_until(self, ready: Callable[[], bool]) -> bool:
        """False if nothing else can run, and it still does not hold."""
        if not ready():
            self._pause(ready, may_starve=True)
        if self._error is not None:
            raise _Cancelled
        return ready()

    def together(self, functions: Sequence[Callable[[], T]]) -> list[T]:
        results: dict[int, T] = {}
        left = set(range(len(functions)))

        def run(k: int, task: _Task) -> None:
            task.turn.acquire()
            try:
                if self._error is None:
                    results[k] = functions[k]()
            except BaseException as error:
                self._error = self._error or error
            left.remove(k)
            self._hand_over()

        for k in sorted(left):
            self._waiting.append(task := _Task())
            target = contextvars.copy_context().run
            threading.Thread(target=target, args=(run, k, task), daemon=True).start()
        self._pause(lambda: not left, may_starve=False)
        if self._error is not None:
            raise self._error
        return [results[k] for k in range(len(functions))]
