"""What every way of sorting reads and writes: matrices of elements, and a label for each."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

from cubelet.devices.device import Device
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.casts import cast
from cubelet.ops._launching import kernel_for
from cubelet.ops._planning import interned, power_down


class Lines(NamedTuple):
    """Each row is ordered by itself. The members are operands, and inside a kernel tensors.

    A source without labels has each element's position in its row for one. A target gets only the
    members that it has, and if its rows are shorter than the source's, only the first in order.
    """

    elements: Dynamic
    labels: Dynamic = None

    @property
    def shape(self) -> Dynamic:
        return (self.labels if self.elements is None else self.elements).shape

    @func
    def label(self, line: Dynamic, position: Dynamic) -> Dynamic:
        return position if self.labels is None else self.labels[line, position]

    @func
    def put(self, line: Dynamic, place: Dynamic, element: Dynamic, label: Dynamic) -> None:
        if self.elements is not None:
            self.elements[line, place] = element
        if self.labels is not None:
            self.labels[line, place] = cast(label, self.labels.dtype)


def launch(
    function: Callable[..., None],
    cubes: int,
    units: int | tuple[int, int],
    plan: Hashable,
    source: Lines,
    target: Lines,
    *others: Dynamic,
) -> None:
    """Run `function(source, target, *others, plan)`."""
    kind = plan, units, *(x and x.dtype for x in (*source, *target))
    tensors = [Lines(*(x and x.value for x in each)) for each in (source, target)]
    kernel_for(function, kind)[cubes, units](*tensors, *others, interned(plan))


def cube_units(device: Device) -> int:
    """The size of a GPU's cube: a power of two, and at most 32 planes."""
    return min(256, 32 * device.plane_dim, power_down(device.max_cube_dim))
