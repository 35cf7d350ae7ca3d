"""Counts what a block of code launches and compiles."""

import contextlib

from cubelet.runtime import observers


@contextlib.contextmanager
def launches():
    """Gives a list that gains each launch of this thread."""
    seen = []
    token = observers.watchers.set((*observers.watchers.get(), seen.append))
    observers.active.append(seen)
    try:
        yield seen
    finally:
        observers.active.remove(seen)
        observers.watchers.reset(token)


def calls(monkeypatch, owner, name):
    """A list that gains the arguments of each later call."""
    seen, original = [], getattr(owner, name)

    def counted(*arguments, **keywords):
        seen.append(arguments)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counted)
    return seen
