"""The four spaces of memory, and the checks on each access to shared and global memory.

Each array is a flat NumPy array and, for each unit, the place in it of the unit's element 0.
"""

from __future__ import annotations

import types
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from cubelet.devices.check.ordering import Ordering
from cubelet.devices.check.reports import Reports
from cubelet.devices.check.shadow import CONFLICTS, Clash, Mode, Shadow
from cubelet.devices.check.units import Batch
from cubelet.ir.attributes import Atomic, AtomicKind
from cubelet.ir.nodes import Lanes, Op, Param, Storage, Value
from cubelet.ir.tiles import STORE_TILE
from cubelet.ir.types import Space, Type

_OVERWRITING = (AtomicKind.STORE, AtomicKind.EXCHANGE)


@dataclass(eq=False)
class Array:
    data: Lanes
    base: Lanes
    shadow: Shadow | None = None
    written: Lanes | None = None  # Only for shared memory.
    taints: Lanes | None = None  # Only for local memory, once it holds a tainted value.
    # Only for global memory: the first and last byte that each kind of access has touched.
    reach: dict[Mode, tuple[int, int]] = field(default_factory=dict)


def _address_space(address: int, element: Type) -> tuple[Lanes, Lanes]:
    """All of memory as one array, since offsets have either sign and no stated bound.

    NumPy refuses a null pointer, so element k is the one at byte (k + 1) * size.
    """
    size = element.size
    interface = {
        "version": 3,
        "shape": ((1 << 62) // size,),
        "typestr": f"|V{size}",
        "data": (size + address % size, False),
    }
    everything = np.asarray(types.SimpleNamespace(__array_interface__=interface))
    return everything.view(element.numpy), np.full((1, 1, 1), address // size - 1)


class Memory:
    def __init__(
        self, arguments: Mapping[Param, float], ordering: Ordering, reports: Reports
    ) -> None:
        self._arguments, self._ordering, self._reports = arguments, ordering, reports
        self._tensors: dict[Value, Array] = {}
        # Tensors with elements of one size share a history, in which overlapping ones coincide.
        self._shadows = {size: Shadow(ordering) for size in (1, 2, 4, 8)}

    def begin(self, batch: Batch) -> None:
        self._batch = batch
        self._storage: dict[Value, Array] = {}

    def __getitem__(self, value: Value) -> Array:
        arrays = self._storage if isinstance(value, Storage) else self._tensors
        if value not in arrays:
            arrays[value] = self._open(value)
        return arrays[value]

    def _open(self, value: Value) -> Array:
        element, batch = value.memory.element, self._batch
        if isinstance(value, Param):
            place = _address_space(int(self._arguments[value]), element)
            return Array(*place, self._shadows[element.size])
        assert isinstance(value, Storage)
        if value.memory.space is Space.CONSTANT:
            return Array(np.frombuffer(value.data, element.numpy), np.zeros((1, 1, 1), np.int64))
        owners = batch.numbers - batch.start
        if value.memory.space is Space.LOCAL:
            return Array(np.zeros(owners.size * value.count, element.numpy), owners * value.count)
        size, base = len(owners) * value.count, owners[:, :1, :1] // batch.width * value.count
        shadow = Shadow(self._ordering, size)
        return Array(np.zeros(size, element.numpy), base, shadow, np.zeros(size, np.bool_))

    def watch(self, op: Op, mode: Mode, elements: Lanes, units: Lanes, memory: Value) -> None:
        """Check and record that `units`, which ascend, access these elements of `memory`."""
        array = self[memory]
        assert array.shadow is not None
        lasting = op.kind is STORE_TILE and mode is Mode.WRITE
        slots, stamp = array.shadow.slots(elements), self._ordering.stamp(op, lasting)
        if array.written is None:
            clash = self._global_clash(array, mode, elements, slots, units)
        else:
            clashes = (array.shadow.clash(other, slots, units) for other in CONFLICTS[mode])
            clash = next(filter(None, clashes), None)
        clash = clash or array.shadow.record(mode, slots, units, stamp)
        if clash is not None:
            unit = int(units[clash.entry])
            what = self._describe(memory, int(elements[clash.entry]), unit)
            earlier = self._ordering.operation(clash.stamp)
            raise self._reports.race(what, (earlier, clash.unit, clash.mode), (op, unit, mode))
        if array.written is None:
            return
        if mode is Mode.WRITE or (
            isinstance(op.attribute, Atomic) and op.attribute.kind in _OVERWRITING
        ):
            array.written[elements] = True
        elif not (written := array.written[elements]).all():
            entry = written.argmin()
            what = self._describe(memory, int(elements[entry]), int(units[entry]))
            raise self._reports.unwritten(what, op, int(units[entry]))

    def _global_clash(
        self, array: Array, mode: Mode, elements: Lanes, slots: Lanes, units: Lanes
    ) -> Clash | None:
        size = array.data.itemsize
        low, high = (int(elements.min()) + 1) * size, (int(elements.max()) + 2) * size - 1
        suspects = dict.fromkeys(
            (other, tensor.data.itemsize)
            for other in CONFLICTS[mode]
            for tensor in self._tensors.values()
            if (reach := tensor.reach.get(other)) and reach[0] <= high and low <= reach[1]
        )
        before = array.reach.get(mode, (low, high))
        array.reach[mode] = min(low, before[0]), max(high, before[1])
        for other, their_size in suspects:
            shadow = self._shadows[their_size]
            for part in range(0, size, their_size):
                theirs = slots
                if their_size != size:
                    theirs = shadow.slots(((elements + 1) * size + part) // their_size - 1)
                if clash := shadow.clash(other, theirs, units):
                    return clash
        return None

    def _describe(self, memory: Value, element: int, unit: int) -> str:
        bases = self._batch.spread(self[memory].base)
        offset = element - int(bases.flat[unit - self._batch.start])
        if isinstance(memory, Storage):
            return f"element {offset} of a shared array"
        named = {
            param.name: int(n) for param, n in self._arguments.items() if param.type.is_integer
        }
        axes: list[tuple[int, int]] = []
        while (size := named.get(f"{memory.name}.shape{len(axes)}")) is not None:
            axes.append((size, named.get(f"{memory.name}.stride{len(axes)}", 1)))
        index = _index(offset, axes)
        if index is None:
            return f"the element at offset {offset} of '{memory.name}'"
        return f"{memory.name}[{', '.join(map(str, index)) or '()'}]"


def _index(offset: int, axes: list[tuple[int, int]]) -> list[int] | None:
    """The index at this offset, given each axis's size and stride, unless the axes interleave."""
    index = [0] * len(axes)
    offset -= sum((size - 1) * stride for size, stride in axes if stride < 0)
    for axis in sorted(range(len(axes)), key=lambda axis: -abs(axes[axis][1])):
        size, stride = axes[axis]
        steps = min(offset // abs(stride), size - 1) if stride else 0
        index[axis] = size - 1 - steps if stride < 0 else steps
        offset -= steps * abs(stride)
    return None if offset else index
