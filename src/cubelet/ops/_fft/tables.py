"""Tables of roots of unity and of chirps. Kernels fill them, and small ones are kept."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from cubelet.devices.device import Device
from cubelet.lang.annotations import Tensor
from cubelet.lang.dtypes import DType, index
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import vector, where
from cubelet.lang.values.positions import ABSOLUTE_POS
from cubelet.ops._fft.butterflies import Circle
from cubelet.ops._launching import kernel_for
from cubelet.ops._operands import Operand
from cubelet.runtime import observers, supervision
from cubelet.runtime.tensors import is_cupy, is_torch

_MOST_TABLES = 64
_LARGEST_KEPT_BYTES = 1 << 19


@dataclass(frozen=True)
class Home:
    """Where a transform runs, in which precision, and the kind of tensor that its tables are."""

    device: Device
    dtype: DType
    library: type
    memory: Device | None
    like: Operand = field(compare=False)

    @classmethod
    def of(cls, device: Device, like: Operand) -> Home:
        return cls(device, like.dtype, type(like.base), like.whole.device, like)

    def is_recording(self) -> bool:
        """Whether launches do not run now, so that a new table would stay empty."""
        if observers.withholds_launches() or supervision.skipping():
            return True
        if self.memory is not None and is_torch(self.like.base):
            return bool(sys.modules["torch"].cuda.is_current_stream_capturing())
        return is_cupy(self.like.base) and bool(
            sys.modules["cupy"].cuda.get_current_stream().is_capturing()
        )


@functools.lru_cache(maxsize=_MOST_TABLES)
def _slot(*key: object) -> list[Operand]:
    return []


def table(fill: Callable[..., None], home: Home, length: int, *details: int) -> Operand:
    """`length` complex numbers, as `fill(home, table, *details)` makes them."""
    keeps = 2 * length * home.dtype.itemsize <= _LARGEST_KEPT_BYTES and not home.is_recording()
    where = home.device, home.dtype, home.library, home.memory
    slot = _slot(fill, where, length, details) if keeps else []
    if not slot:
        made = home.like.new((2 * length,))
        fill(home, made, *details)
        if keeps:
            # A later call may use it from another stream.
            home.device._sync()
        slot.append(made)
    return slot[0]


def _roots(table: Tensor, circle: Circle) -> None:
    z = circle.root(ABSOLUTE_POS)
    table.vectors(2)[ABSOLUTE_POS] = vector(z.real, z.imag)


def roots(home: Home, table: Operand) -> None:
    length = table.size // 2
    kernel_for(_roots, home.dtype).over(length)(table.value, Circle.of(length, home.dtype))


@func
def _square_modulo(k: Dynamic, modulus: Dynamic, bits: Dynamic) -> Dynamic:
    """By doubling and adding, so that it needs no wider integers, which some devices lack."""
    found = index(0)
    for bit in range(bits - 1, -1, -1):
        found = 2 * found + where(k >> bit & 1 != 0, k, 0)
        found -= where(found >= modulus, modulus, 0)
        found -= where(found >= modulus, modulus, 0)
    return found


def _chirp(table: Tensor, circle: Circle, bits: int) -> None:
    pairs, length = table.vectors(2), circle.order // 2
    k = ABSOLUTE_POS if ABSOLUTE_POS < length else len(pairs) - ABSOLUTE_POS
    z = circle.root(_square_modulo(min(k, length - 1), circle.order, bits))
    pairs[ABSOLUTE_POS] = where(k < length, vector(z.real, z.imag), 0)


def chirp(home: Home, table: Operand, length: int) -> None:
    """exp(-πik² / length) for k up to the length, and for negative k back from the table's end."""
    launch = kernel_for(_chirp, home.dtype).over(table.size // 2)
    launch(table.value, Circle.of(2 * length, home.dtype), length.bit_length())
