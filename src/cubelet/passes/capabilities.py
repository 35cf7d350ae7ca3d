"""What a target can do, as data. Passes rewrite whatever it cannot."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from cubelet.ir.nodes import Op
from cubelet.ir.products import MatrixHardware
from cubelet.ir.types import Space, Type

# An operation's name, its first operand's type and its result's type.
Form = tuple[str, Type, Type]


def forms(names: str, types: Iterable[Type]) -> frozenset[Form]:
    """The forms of these operations that keep their operand's type."""
    return frozenset((name, type, type) for type in types for name in names.split())


@dataclass(frozen=True)
class Capabilities:
    plane_dim: int
    max_cube_dim: int
    shared_bytes: int
    # The widest memory access of one unit, and whether it must be aligned to its own size.
    vector_bytes: int
    needs_alignment: bool
    max_nesting: int
    missing_types: frozenset[Type]
    # Of the operations that have an expansion: those that need none, and those that need none
    # under `fast_math`.
    native: frozenset[Form]
    approximate: frozenset[Form]
    # The sizes below four bytes in which each space can be read and written.
    narrow_memory: frozenset[tuple[int, Space]]
    # Where each type of float can be added atomically.
    float_atomic_add: frozenset[tuple[Type, Space]]
    matrices: MatrixHardware = MatrixHardware()
    # Whether a wide access can be to shared memory.
    wide_shared: bool = False
    # The loads, each as wide as it can be, that a thread should have in flight at once.
    loads_in_flight: int = 4
    # Whether tensors are bound, not addressed, so that code must know which of them overlap.
    binds_tensors: bool = False
    # Whether a wide access is made a word at a time, so that a thread's should not be neighbours.
    splits_vectors: bool = False
    # Whether a division is correctly rounded, subnormals and all, and so costs several products.
    divides_exactly: bool = False
    # Whether a NaN result is an operand's NaN, made quiet, or else has only the quiet bit.
    keeps_nan_fractions: bool = False
    # Whether the driver may reorder float arithmetic, whatever the code says.
    reassociates: bool = False
    # Whether the driver may draw wrong conclusions from the range of an integer.
    misuses_ranges: bool = False
    # Whether a cube has to be whole planes.
    whole_planes: bool = False
    # Whether atomics can have an order other than relaxed.
    orders_atomics: bool = True
    # Whether the code says which line of Python each part came from.
    keeps_lines: bool = False
    # Whether the kernel is run to find its bugs, not for speed.
    diagnoses: bool = False

    def has(self, op: Op, fast_math: bool) -> bool:
        form = op.kind.name, op.operands[0].type, op.result.type
        return form in self.native or (fast_math and form in self.approximate)
