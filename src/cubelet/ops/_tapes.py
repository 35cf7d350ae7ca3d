"""Records the allocations, views and launches of one call, so that they can be done again.

Every launch of the thread is seen. If one takes a tensor of unknown origin, or the call reads data
back, the tape is spoilt, since the next call might then have to do something else. So it is if no
launch takes one of the call's tensors, which the host may have read as an axis or a seed.

A repeat makes only the tensors that it returns. All scratch memory is one allocation, a view is a
distance from an address, and each launch is its recorded arguments with those addresses in them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cubelet.devices.device import Device
from cubelet.devices.scripts import tuple_text
from cubelet.devices.work import Chain, Dispatch
from cubelet.lang.dtypes import u8
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.structs import fields, rebuild
from cubelet.ops._arenas import Lease, arrange
from cubelet.ops._results import empty_like, require_tensor
from cubelet.runtime import observers
from cubelet.runtime.execution import Execution
from cubelet.runtime.tensors import TensorArgument, address_of, as_tensor, is_torch, write_marker

# Takes the call's tensors, their addresses and its numbers, and gives its result.
Repeat = Callable[[list[Dynamic], list[int], Sequence[float]], Dynamic]
_Build = Callable[[list[Dynamic]], Dynamic]
# Every Vulkan driver allows a buffer this large.
_MOST_SCRATCH = 1 << 30


@dataclass(eq=False)
class _Slot:
    """A tensor that was given, or else is `make(parent, *rest)`. A view has a `root`."""

    tensor: Callable[[], Dynamic]
    address: int
    nbytes: int
    parent: _Slot | None = None
    make: Dynamic = None
    rest: tuple[Dynamic, ...] = ()
    root: _Slot | None = None
    # The numbers of the launches that take it, or a view of it.
    launches: list[int] = field(default_factory=list)
    written: bool = False


class _Hole(NamedTuple):
    """The value at this position is `distance` bytes from the address of a slot."""

    position: int
    leaf: int
    slot: _Slot
    distance: int


class _Launch(NamedTuple):
    dispatch: Dispatch
    pack: Callable[..., bytes]
    values: list[float]
    holes: list[_Hole]
    # The position of a value, its leaf, and which of the call's numbers it is.
    numbers: list[tuple[int, int, int]]
    # With no owner for its tensors.
    execution: Execution

    def observed(
        self,
        places: Mapping[_Slot, tuple[int, int]],
        tensors: Sequence[Dynamic],
        addresses: Sequence[int],
        numbers: Sequence[float],
    ) -> None:
        """Make it in the slower way that a graph or a profile can see."""
        values, leaves = self.values.copy(), self.execution.arguments.leaves.copy()
        for position, leaf, key in self.numbers:
            values[position] = leaves[leaf] = numbers[key]
        for position, leaf, slot, distance in self.holes:
            k, offset = places[slot]
            values[position] = address = addresses[k] + offset + distance
            leaves[leaf] = leaves[leaf].moved(tensors[k], address)
        self.execution.with_leaves(leaves, self.pack(*values)).start()


class Tape:
    """`numbers` may change in a repeat. Each is a NumPy scalar of 32 or 64 bits, which goes to
    kernels as it is, and from which they make no index.
    """

    def __init__(
        self, tensors: Sequence[Dynamic], numbers: Mapping[int, object] | None = None
    ) -> None:
        self.spoilt = False
        self._numbers = {id(number): key for key, number in (numbers or {}).items()}
        self._launches: list[_Launch] = []
        self._devices: set[Device] = set()
        self._given = [_Slot(weakref.ref(x), address_of(x), 0) for x in tensors]
        self._slots = {id(x): slot for x, slot in zip(tensors, self._given, strict=True)}
        self._unused = set(self._slots.values())
        self._allocations: list[_Slot] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = observers.tape.set(self)
        observers.active.append(self)
        try:
            yield
        finally:
            observers.active.remove(self)
            observers.tape.reset(token)

    def made(self, tensor: Dynamic, make: Callable[..., Dynamic], *arguments: Dynamic) -> None:
        """`make(*arguments)` gave a tensor. The first argument is the one that it came from."""
        parent, (start, end) = self._slot(arguments[0]), require_tensor(tensor, "x").bounds()
        slot = _Slot(weakref.ref(tensor), start, end - start, parent, make, arguments[1:])
        self._slots[id(tensor)] = slot
        if make is empty_like:
            slot.parent = _origin(parent)
            self._allocations.append(slot)
        else:
            slot.root = parent.root or parent

    def launched(self, execution: Execution) -> None:
        special, leaves, holes, numbers = execution.special, execution.arguments.leaves, [], []
        # Where tensors are bound, a kernel depends on which of them share an allocation.
        self.spoilt |= not execution.direct or special.target.capabilities.binds_tensors
        for position, param in enumerate(special.function.params):
            if (leaf := special.memories.get(param)) is not None:
                slot = self._slot(leaves[leaf].owner)
                root = slot.root or slot
                root.launches.append(len(self._launches))
                root.written |= leaf in special.written
                # An empty tensor may have any address.
                distance = 0 if 0 in leaves[leaf].shape else leaves[leaf].address - root.address
                holes.append(_Hole(position, leaf, root, distance))
            elif (leaf := special.numbers.get(param)) is not None:
                key = self._numbers.get(id(execution.arguments.numbers[leaf]))
                numbers += [] if key is None else [(position, leaf, key)]
        extents, values = execution.arguments.extents, special.values(execution.arguments)
        dispatch = Dispatch(execution.program, extents, execution.count, special.faults)
        bare = [x.moved(None, 0) if type(x) is TensorArgument else x for x in leaves]
        self._launches.append(
            _Launch(
                dispatch, special.packer.pack, values, holes, numbers, execution.with_leaves(bare)
            )
        )
        self._devices.add(execution.device)

    def finish(self, result: Dynamic) -> Repeat | None:
        """What does it all again, for other tensors."""
        # The tensors that a repeat has, in the order in which it gets them.
        real = list(self._given)
        returned = self._template(result, real)
        if returned is None or self.spoilt or self._unused or len(self._devices) != 1:
            return None
        scratch = [slot for slot in self._allocations if slot.launches and slot not in real]
        offsets, total = arrange([Lease(s.nbytes, s.launches[0], s.launches[-1]) for s in scratch])
        if total > _MOST_SCRATCH:
            return None
        places = {slot: (k, 0) for k, slot in enumerate(real)}
        places |= {slot: (len(real), at) for slot, at in zip(scratch, offsets, strict=True)}
        if scratch:
            real.append(dataclasses.replace(scratch[0], rest=((total,), u8), written=True))
        return self._repeat(real, places, returned)

    def _repeat(
        self, real: list[_Slot], places: dict[_Slot, tuple[int, int]], returned: _Build
    ) -> Repeat:
        makes = [(s.make, real.index(s.parent), s.rest) for s in real if s.parent is not None]
        (device,) = self._devices
        run = device._chain([each.dispatch for each in self._launches])
        of_torch = {slot for slot in real if is_torch(_origin(slot).tensor())}
        marked = [k for k, slot in enumerate(self._given) if slot.written and slot in of_torch]
        # What PyTorch has just allocated is ordered along with its origin, which is among these.
        used = [k for k, s in enumerate(real) if s.parent is None or s not in of_torch]
        reads, writes = ([k for k in used if real[k].written is flag] for flag in (False, True))
        reads = [k for k in reads if real[k].root is None]
        launches = self._launches
        launch = _launcher(run, launches, places, reads, writes)

        def again(
            tensors: list[Dynamic], addresses: list[int], numbers: Sequence[float]
        ) -> Dynamic:
            for make, parent, rest in makes:
                tensors.append(made := make(tensors[parent], *rest))
                addresses.append(address_of(made))
            if observers.active:
                for each in launches:
                    each.observed(places, tensors, addresses, numbers)
                return returned(tensors)
            if marked:
                write_marker()([tensors[k] for k in marked])
            launch(tensors, addresses, numbers)
            return returned(tensors)

        return again

    def _slot(self, tensor: Dynamic) -> _Slot:
        slot = self._slots.get(id(tensor))
        if slot is None or slot.tensor() is not tensor:
            self.spoilt = True
            return _Slot(lambda: None, 0, 0)
        self._unused.discard(slot)
        return slot

    def _template(self, value: Dynamic, real: list[_Slot]) -> _Build | None:
        """What builds the value with other tensors in it, or None if it holds none."""
        if (parts := fields(value)) is None:
            if as_tensor(value, "a result") is None:
                return None
            position = _include(self._slot(value), real)
            return lambda tensors: tensors[position]
        holes = [(k, step) for k, part in enumerate(parts) if (step := self._template(part, real))]
        if not holes:
            return None
        # The template must not keep the tensors of the call that was recorded.
        fixed = [None if k in dict(holes) else part for k, part in enumerate(parts)]
        blank = rebuild(value, fixed)

        def build(tensors: list[Dynamic]) -> Dynamic:
            items = fixed.copy()
            for k, step in holes:
                items[k] = step(tensors)
            return rebuild(blank, items)

        return build


def _launcher(
    run: Chain,
    launches: Sequence[_Launch],
    places: Mapping[_Slot, tuple[int, int]],
    reads: Sequence[int],
    writes: Sequence[int],
) -> Repeat:
    """It is generated, since loops over the holes would take longer than a small kernel does."""
    scope: dict[str, object] = {"run": run}
    packed = []
    for n, launch in enumerate(launches):
        scope[f"pack{n}"], scope[f"values{n}"] = launch.pack, launch.values
        texts = [
            str(v) if type(v) is int else f"values{n}[{k}]" for k, v in enumerate(launch.values)
        ]
        for position, _, slot, distance in launch.holes:
            owner, offset = places[slot]
            texts[position] = f"addresses[{owner}] + {offset + distance}"
        for position, _, key in launch.numbers:
            texts[position] = f"numbers[{key}]"
        packed.append(f"pack{n}{tuple_text(texts)}")
    uses = tuple_text(tuple_text(f"tensors[{k}]" for k in side) for side in (reads, writes))
    made: Repeat = eval(
        f"lambda tensors, addresses, numbers: run({tuple_text(packed)}, {uses})", scope
    )
    return made


def _origin(slot: _Slot) -> _Slot:
    """The given tensor in whose library, and on whose device, this one was made."""
    return slot if slot.parent is None else _origin(slot.parent)


def _include(slot: _Slot, real: list[_Slot]) -> int:
    """Add a slot to those that a repeat makes, after any that it is made from."""
    if slot not in real:
        if slot.parent is not None:
            _include(slot.parent, real)
        real.append(slot)
    return real.index(slot)
