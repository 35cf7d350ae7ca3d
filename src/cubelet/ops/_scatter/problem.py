"""A scatter as its strategies see it, with the axes in the order of memory and as few as can be."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass

from cubelet.devices.device import Device
from cubelet.lang.evaluator.loops import unroll
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape, merged
from cubelet.ops._operands import Operand
from cubelet.ops._scatter.rules import Rule

# A unit of a GPU takes at most this many steps in one launch, to stay clear of drivers' limits.
MOST_STEPS = 60_000


@dataclass(slots=True)
class Problem:
    """The three have one shape but for `axis`, none is empty, and `out` overlaps no other.

    A line is the elements that differ only in their position along the axis.
    """

    out: Operand
    index: Operand
    src: Operand
    axis: int
    rule: Rule
    # A NumPy scalar that multiplies each term, or None.
    scale: Dynamic
    device: Device
    # The axis that a fault names.
    shown_axis: int

    @property
    def bins(self) -> int:
        return self.out.shape[self.axis]

    @property
    def length(self) -> int:
        return self.index.shape[self.axis]

    @property
    def lines(self) -> int:
        return self.index.size // self.length

    @property
    def shared_axes(self) -> list[int]:
        """Those along which the lines have one index."""
        return [k for k, stride in enumerate(self.index.strides) if not stride and k != self.axis]

    @property
    def has_rows(self) -> bool:
        """Whether neighbours in memory go to neighbouring places."""
        return self.index.ndim - 1 in self.shared_axes

    @property
    def kind(self) -> Hashable:
        """What a kernel is compiled for, so that each kind has launchers of its own."""
        types = self.rule.dtype, self.index.dtype, self.src.dtype
        way = self.rule.name or getattr(self.rule.function, "__code__", None)
        return way, *types, self.index.ndim, self.axis, self.scale is None

    def arranged(self) -> Problem:
        operands = self.out, self.index, self.src
        shape, axis, strides = _arrange(
            self.index.shape, self.axis, tuple(x.strides for x in operands)
        )
        shapes = (*shape[:axis], self.bins, *shape[axis + 1 :]), shape, shape
        out, index, src = map(Operand.strided, operands, shapes, strides)
        return Problem(out, index, src, axis, self.rule, self.scale, self.device, self.shown_axis)


@func
def key_at(at: tuple[Dynamic, ...], axis: int, position: Dynamic, shape: Shape) -> Dynamic:
    """The row-major position in the target of the term at `at`, whose index is `position`."""
    key = 0
    for k, size in unroll(enumerate(shape)):
        key = key * size + (position if k == axis else at[k])
    return key


@functools.lru_cache(maxsize=1024)
def _arrange(shape: Shape, axis: int, strides: tuple[Shape, ...]) -> tuple[Shape, int, list[Shape]]:
    out, index, src = strides
    order = sorted(range(len(shape)), key=lambda k: (-abs(index[k]) - abs(src[k]), -abs(out[k])))
    place = order.index(axis)
    (before, outer), (after, inner) = (
        merged([shape[k] for k in side], [[each[k] for k in side] for each in strides])
        for side in (order[:place], order[place + 1 :])
    )
    steps = [(*a, each[axis], *b) for a, each, b in zip(outer, strides, inner, strict=True)]
    return (*before, shape[axis], *after), len(before), steps
