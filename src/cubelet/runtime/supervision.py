"""Lets a caller, such as a PyTorch operator, skip launches or keep them from writing memory."""

from __future__ import annotations

import contextvars
from collections.abc import Iterable
from typing import Self

from cubelet.errors import LaunchError
from cubelet.runtime import observers
from cubelet.runtime.arguments import Arguments


class Supervisor:
    """Governs the launches inside its `with` block. The innermost one decides."""

    # Whether launches are skipped. Their shapes and arguments are then never looked at.
    skips = False

    def __enter__(self) -> Self:
        self._token = current.set(self)
        observers.active.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        observers.active.remove(self)
        current.reset(self._token)

    def skipped(self, kernel: str) -> None:
        """Called in place of each launch that is skipped."""

    def objection(self, address: int) -> tuple[str, str] | None:
        """Why the tensor at this address must not be written, and a hint."""
        return None


current: contextvars.ContextVar[Supervisor | None] = contextvars.ContextVar(
    "supervisor", default=None
)


def skipping() -> Supervisor | None:
    supervisor = current.get()
    return supervisor if supervisor is not None and supervisor.skips else None


def permits(written: Iterable[int]) -> bool:
    """Whether a generated launcher may write these addresses, though something observes it."""
    if not all(isinstance(observer, Supervisor) for observer in tuple(observers.active)):
        return False
    supervisor = current.get()
    return supervisor is None or not (supervisor.skips or any(map(supervisor.objection, written)))


def require_permitted(kernel: str, arguments: Arguments, written: Iterable[int]) -> None:
    """The same for the general path, where `written` numbers the arguments' leaves."""
    if (supervisor := current.get()) is not None:
        for leaf in written:
            if objection := supervisor.objection(arguments.leaves[leaf].address):
                reason, hint = objection
                name = arguments.names[leaf]
                raise LaunchError(f"kernel '{kernel}' writes to '{name}', but {reason}", hint)


def can_repeat() -> bool:
    """Whether whatever observes this thread's launches would be content with a repeat's."""
    checkers = observers.tape, observers.rehearsal, current
    return not observers.active or all(each.get() is None for each in checkers)
