"""Where each point of a kernel's domain lies in a value, and how that passes through views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cubelet.ops._axes import Shape, merged


class Placement(NamedTuple):
    """The position in a value is `offset`, plus a stride for each step along some domain axes.

    Each of `steps` is such an axis and its stride, which is not 0. The axes ascend.
    """

    offset: int
    steps: tuple[tuple[int, int], ...]

    @property
    def axes(self) -> set[int]:
        return {axis for axis, _ in self.steps}

    def strides(self, rank: int) -> Shape:
        found = [0] * rank
        for axis, stride in self.steps:
            found[axis] = stride
        return tuple(found)

    def plus(self, other: Placement) -> Placement:
        """The two have no axis in common."""
        return Placement(self.offset + other.offset, tuple(sorted(self.steps + other.steps)))

    def span(self, domain: Sequence[int]) -> range:
        reaches = [stride * (domain[axis] - 1) for axis, stride in self.steps]
        below, above = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
        return range(self.offset + below, self.offset + above + 1)

    def covers(self, size: int, domain: Sequence[int]) -> bool:
        """Whether its own axes, all running forwards, reach each element of a value once."""
        expected = 1
        for axis, stride in sorted(self.steps, key=lambda step: step[1]):
            if stride != expected:
                return False
            expected *= domain[axis]
        return expected == size


def row_major(axes: Sequence[int], domain: Sequence[int]) -> Placement:
    steps, stride = [], 1
    for axis in reversed(axes):
        steps.append((axis, stride))
        stride *= domain[axis]
    return Placement(0, tuple(reversed(steps)))


def through(
    place: Placement, domain: Sequence[int], shape: Shape, strides: Shape, offset: int = 0
) -> Placement | None:
    """From a placement in a packed value of this shape, that in what it reads with these strides.

    It is None if that would take a division: where a domain axis crosses the value's own.
    """
    sizes, (steps,) = merged(shape, [strides])
    units, unit = [], 1
    for size in reversed(sizes):
        units.append(unit)
        unit *= size
    units.reverse()
    lowest = [place.offset // unit % size for unit, size in zip(units, sizes, strict=True)]
    highest, found = list(lowest), []
    offset += sum(digit * step for digit, step in zip(lowest, steps, strict=True))
    for axis, stride in place.steps:
        run = next(k for k, unit in enumerate(units) if unit <= abs(stride))
        times, rest = divmod(stride, units[run])
        (highest if times > 0 else lowest)[run] += times * (domain[axis] - 1)
        if rest or lowest[run] < 0 or highest[run] >= sizes[run]:
            return None
        if steps[run]:
            found.append((axis, times * steps[run]))
    return Placement(offset, tuple(found))
