"""The strides that integers have in most planes, such as all those that meet no edge or row's end.

`min(i + 1, n - 1)` and `i % n` then step as `i` does, and `i // n` is uniform. A guess promises
nothing: whoever uses one tests it as the code runs.
"""

from __future__ import annotations

from collections.abc import Sequence

from cubelet.ir import ops
from cubelet.ir.nodes import Function, Op, Value, integer
from cubelet.ir.types import BOOL
from cubelet.passes.strides import Strides

_KEEPING = (ops.CAST, ops.ABS)
_BITWISE = (ops.AND, ops.OR, ops.XOR)
_DIVIDING = (ops.QUOTIENT, ops.REMAINDER, ops.SHR, ops.MUL_HI)


class Guesses(Strides):
    def __init__(self, function: Function, known: Strides) -> None:
        self._lanes, self._positions = known._lanes, known._positions
        self.ranges, self._multiples = known.ranges, known._multiples
        self._settle(function)

    def _stride(self, op: Op) -> int | None:
        if op.kind.pure and op.result.type is BOOL:
            return None if any(self[value] is None for value in op.operands) else 0
        return super()._stride(op)

    def _either(self, values: Sequence[Value]) -> int | None:
        """The side that goes along memory is taken for the usual one."""
        strides = [stride for value in values if (stride := self[value]) is not None]
        return (
            max(strides) if len(strides) == len(values) and max(strides) else self._shared(values)
        )

    def _affine(self, op: Op, strides: list[int]) -> int | None:
        kind, x, y = op.kind, strides[0], strides[-1]
        if (known := super()._affine(op, strides)) is not None:
            return known
        if kind in _KEEPING:
            return x if op.result.type.bits >= 32 else None
        if kind is ops.MIN or kind is ops.MAX:
            return self._either(op.operands)
        if kind in _BITWISE and {x, y} == {0, 1}:
            return self._of_bits(op, integer(op.operands[x]))
        if kind in _DIVIDING and not (x and y) and (x or kind is ops.MUL_HI):
            number = integer(op.operands[bool(x)])
            if number is not None and kind is ops.SHR:
                number = 1 << number % op.result.type.bits
            elif number and kind is ops.MUL_HI:
                number = (1 << op.result.type.bits) // abs(number)
            # Most planes must fit between two multiples of the divisor.
            if number is None or number >= 2 * abs(x + y) * self._lanes:
                return x if kind is ops.REMAINDER else 0
        return None

    def _of_bits(self, op: Op, number: int | None) -> int | None:
        """For consecutive integers and a uniform one, which is `number` if that is known."""
        low = None if number is None else number % self._lanes
        if op.kind is not ops.AND:
            return None if low else 1
        return 0 if low == 0 else 1 if low in (None, self._lanes - 1) else None
