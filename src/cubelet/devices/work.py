"""What a device is asked to do, and the marks that say how far it has got."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from cubelet.errors import KernelFault
from cubelet.lang.trace import FaultSite

_numbers = itertools.count(1)

# The tensors in device memory that a launch only reads, and those that it writes. Only a device
# with several queues looks at them, and any other may be given `NO_USES`.
Uses: TypeAlias = tuple[Sequence[object], Sequence[object]]
NO_USES: Uses = (), ()


class Faults:
    """Turns what a kernel reported into an exception. `number` tells kernels apart on a device."""

    def __init__(self, kernel: str, sites: Sequence[FaultSite]) -> None:
        self.kernel, self.sites = kernel, sites
        self.number = next(_numbers)

    def error(self, site: int, words: Sequence[int]) -> KernelFault:
        return self.sites[site].error(self.kernel, words)


class Program(Protocol):
    def launch(
        self, arguments: bytes, extents: tuple[int, ...], count: int, faults: Faults, uses: Uses
    ) -> None:
        """Run `count` cubes or units, the product of `extents`, with packed `arguments`."""


@dataclass(frozen=True)
class Dispatch:
    """A launch but for its arguments."""

    program: Program
    extents: tuple[int, ...]
    count: int
    faults: Faults


# Makes some dispatches in order, given the arguments of each and what they use between them.
Chain: TypeAlias = Callable[[Sequence[bytes], Uses], None]


@dataclass(frozen=True)
class Step:
    """A launch that can be repeated, for as long as someone keeps its tensors."""

    program: Program
    arguments: bytes
    extents: tuple[int, ...]
    count: int
    faults: Faults
    uses: Uses

    def run(self) -> None:
        self.program.launch(self.arguments, self.extents, self.count, self.faults, self.uses)


class Stamp(Protocol):
    """The moment at which a device finishes the work that was queued before the stamp."""

    def done(self) -> bool: ...

    def seconds(self) -> float:
        """The time by the device's own clock. Waits, and raises any fault that it then finds."""


@dataclass(frozen=True)
class HostStamp:
    """The stamp of a device that has nothing left to do."""

    time: float = field(default_factory=time.perf_counter)

    def done(self) -> bool:
        return True

    def seconds(self) -> float:
        return self.time
