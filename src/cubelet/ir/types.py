"""The types of IR values. Types are interned, so `is` compares them."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np


class Kind(enum.Enum):
    BOOL = "bool"
    SIGNED = "signed"
    UNSIGNED = "unsigned"
    FLOAT = "float"
    MEMORY = "memory"
    OPAQUE = "opaque"


class Space(enum.Enum):
    """Who can see a piece of memory."""

    GLOBAL = "global"
    SHARED = "shared"
    LOCAL = "local"
    CONSTANT = "constant"


@dataclass(frozen=True, eq=False, repr=False)
class Type:
    name: str
    kind: Kind
    bits: int = 0
    numpy: np.dtype[np.generic] = field(default_factory=lambda: np.dtype(object))

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @functools.cached_property
    def is_integer(self) -> bool:
        return self.kind in (Kind.SIGNED, Kind.UNSIGNED)

    @functools.cached_property
    def is_signed(self) -> bool:
        return self.kind is Kind.SIGNED

    @functools.cached_property
    def is_scalar(self) -> bool:
        return self.kind not in (Kind.MEMORY, Kind.OPAQUE)

    @functools.cached_property
    def size(self) -> int:
        """Bytes in memory."""
        return self.numpy.itemsize

    @functools.cached_property
    def lowest(self) -> int:
        return -(1 << self.bits - 1) if self.is_signed else 0

    @functools.cached_property
    def highest(self) -> int:
        return (1 << self.bits - self.is_signed) - 1

    def wrap(self, number: int) -> int:
        """`number` reduced to this integer type."""
        return (number - self.lowest) % (1 << self.bits) + self.lowest


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Memory(Type):
    """A run of elements, addressed by signed offsets."""

    element: Type
    space: Space


BOOL = Type("bool", Kind.BOOL, 1, np.dtype(np.bool_))
I8, I16, I32, I64 = (Type(f"i{8 * n}", Kind.SIGNED, 8 * n, np.dtype(f"i{n}")) for n in (1, 2, 4, 8))
U8, U16, U32, U64 = (
    Type(f"u{8 * n}", Kind.UNSIGNED, 8 * n, np.dtype(f"u{n}")) for n in (1, 2, 4, 8)
)
F16, F32, F64 = (Type(f"f{8 * n}", Kind.FLOAT, 8 * n, np.dtype(f"f{n}")) for n in (2, 4, 8))


def _small(name: str, cls: type[np.generic]) -> Type:
    """`bits` is its width in memory, of which some types use only the low part."""
    return Type(name, Kind.FLOAT, 8 * np.dtype(cls).itemsize, np.dtype(cls))


BF16 = _small("bf16", ml_dtypes.bfloat16)
E4M3 = _small("e4m3", ml_dtypes.float8_e4m3fn)
E5M2 = _small("e5m2", ml_dtypes.float8_e5m2)
E2M1 = _small("e2m1", ml_dtypes.float4_e2m1fn)
E2M3 = _small("e2m3", ml_dtypes.float6_e2m3fn)
E3M2 = _small("e3m2", ml_dtypes.float6_e3m2fn)
UE8M0 = _small("ue8m0", ml_dtypes.float8_e8m0fnu)

SMALL_FLOATS = (BF16, E4M3, E5M2, E2M1, E2M3, E3M2, UE8M0)
SCALARS = (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64, *SMALL_FLOATS)


def signed(bits: int) -> Type:
    return {8: I8, 16: I16, 32: I32, 64: I64}[bits]


def unsigned(bits: int) -> Type:
    return {8: U8, 16: U16, 32: U32, 64: U64}[bits]


@functools.cache
def memory(element: Type, space: Space, /) -> Memory:
    return Memory(f"{space.value}<{element}>", Kind.MEMORY, element=element, space=space)


def index_limit(index: Type) -> int:
    """A launch with indices of this type has smaller sizes, spans, counts and index arguments."""
    return 1 << index.bits - 2
