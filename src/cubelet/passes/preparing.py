"""The base of passes that derive terms from a value once, for all its uses."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from cubelet.ir.nodes import Block, Function, Param, Value
from cubelet.ir.rewriter import Rewriter


class Preparing(Rewriter):
    """Calls `prepare` where each of some values is made, or first of all for a parameter.

    The builder then finds those operations again in any loop or branch that repeats them. What
    nothing uses is left for the removal of dead code.
    """

    def __init__(self, function: Function, values: Iterable[Value]) -> None:
        super().__init__()
        self._body, self._values = function.body, dict.fromkeys(values)

    def prepare(self, value: Value, /) -> object:
        raise NotImplementedError

    def inline(self, block: Block, *arguments: Value) -> list[Value]:
        for value in self._values if block is self._body else ():
            if isinstance(value, Param):
                self.prepare(value)
        return super().inline(block, *arguments)

    def bind(self, originals: Sequence[Value], copies: Sequence[Value]) -> None:
        super().bind(originals, copies)
        for original, copy in zip(originals, copies, strict=True):
            if original in self._values:
                self.prepare(copy)
