"""The formats of quantised elements: how a scale is chosen, and how codes are made and read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cubelet.lang.annotations import Comptime
from cubelet.lang.dtypes import (
    DType,
    bf16,
    e2m1,
    e2m1x2,
    e4m3,
    f16,
    f32,
    i8,
    i32,
    u8,
    u16,
    u32,
    ue8m0,
)
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum, minimum, where
from cubelet.lang.values.casts import bitcast
from cubelet.std.floats import copysign, isnan

SCALE_TYPES = f32, f16, bf16, ue8m0
_INFINITY, _SIGN = 0x7F800000, 0x80000000


@dataclass(frozen=True)
class Format:
    """Bytes of these elements are held as one of `stored`. `small` is the type of a float one."""

    bits: Comptime[int]
    largest: Comptime[int]
    stored: Comptime[tuple[DType, ...]]
    small: Comptime[DType | None] = None
    # What `elements` leaves to be multiplied in, so that a sum can do that once.
    gain: Comptime[int] = 1

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @func
    def scale(self, top: Dynamic, dtype: DType) -> Dynamic:
        """Of a block whose largest `magnitude` is `top`."""
        finite = top < _INFINITY
        if dtype is ue8m0:
            code = maximum((top >> 23) - int(math.log2(self.largest)), 0)
            return bitcast(u8(where(finite, code, 0xFF)), ue8m0)
        exact = minimum(maximum(bitcast(top, f32) / self.largest, 2.0**-126), dtype.max)
        scale = dtype(exact)
        if dtype is not f32:
            # Rounding down would clip the largest element, and by much among f16's subnormals.
            scale = bitcast(u16(bitcast(scale, u16) + (f32(scale) < exact)), dtype)
        return where(finite, scale, dtype(math.nan))

    @func
    def byte(self, numbers: Sequence[Dynamic], scale: Dynamic, dtype: DType) -> Dynamic:
        """The nearest elements to one or two numbers, with the first in the low bits."""
        codes = [
            self._code(_quotient(f32(x), scale)) << k * self.bits for k, x in enumerate(numbers)
        ]
        return bitcast(u8(sum(codes)), dtype)

    @func
    def _code(self, x: Dynamic) -> Dynamic:
        """Adding a large float rounds `x` to that float's last place, and leaves it in the bits."""
        size = where(abs(x) < self.largest, abs(x), self.largest)
        if self.small is None:
            whole = bitcast(copysign(size, x) + 1.5 * 2**23, i32)
            return where(isnan(x), 0, whole & 2**self.bits - 1)
        fraction, least = (3, 121) if self.small is e4m3 else (1, 127)
        exponent = maximum(bitcast(size, i32) >> 23, least)
        steps = bitcast(size + bitcast(exponent + 23 - fraction << 23, f32), i32) & 31
        sign = bitcast(x, i32) >> 32 - self.bits & 1 << self.bits - 1
        code = steps + (exponent - least << fraction) | sign
        return where(isnan(x), 0x7F if self.small is e4m3 else 0, code)

    @func
    def elements(self, words: Sequence[Dynamic], count: int, mask: Dynamic = None) -> list[Dynamic]:
        """Those in the first `count` bytes of some words, as f32 that are too small by `gain`.

        `mask` may give `2**bits - 1` at run time. NVIDIA's assembler then keeps it in a register,
        whereas it loads a second constant afresh for each element.
        """
        places = [(words[at // 32], at % 16, at & 16) for at in range(0, 8 * count, self.bits)]
        if self.small is not None:
            return [self._float(*place) for place in places]
        if count > 1:
            return [
                self._integer(*place, 2**self.bits - 1 if mask is None else mask)
                for place in places
            ]
        # A lone byte is a SIMD lane's, where a conversion is the shorter way.
        byte = i32(bitcast(u8(words[0]), i8))
        return [f32(byte)] if self.bits == 8 else [f32(byte << 28 >> 28), f32(byte >> 4)]

    @func
    def _integer(self, word: Dynamic, at: int, half: int, mask: Dynamic) -> Dynamic:
        """A GPU converts slowly, so the field goes, sign flipped, in a float's units' place."""
        base, middle = 2.0 ** (23 - at), 2 ** (self.bits - 1)
        field = word >> half & mask << at
        return bitcast(field ^ (150 - at << 23 | middle << at), f32) - (base + middle)

    @func
    def _float(self, word: Dynamic, at: int, half: int) -> Dynamic:
        """As an f16, whose cast keeps subnormals. Both halves of the word share the work."""
        signed, both = word << 16 - self.bits - at, 0x10001
        if self.small is e2m1:
            size = signed >> 3 & 0x0E00 * both
        else:
            size = signed >> 1 & 0x3F80 * both
            # Only the code of NaN carries into the exponent's top bit.
            size |= size + 0x80 * both & 0x4000 * both
        return f32(bitcast(u16((size | signed & 0x8000 * both) >> half), f16))

    def paired_order(self, count: int) -> list[int]:
        """The position of each element that `paired` gives."""
        if self.bits == 8 or self.small is not None:
            return list(range(count))
        return [word + k // 2 + k % 2 * 4 for word in range(0, count, 8) for k in range(8)]

    @func
    def paired(self, words: Sequence[Dynamic], dtype: DType, mask: Dynamic) -> list[Dynamic]:
        """`elements` in a 16-bit float, which is exact. Int4's come from both halves of a word."""
        if self.bits == 8 or self.small is not None:
            return [dtype(x) for x in self.elements(words, 4 * len(words), mask)]
        base, code, both = *((1024, 0x6400) if dtype is f16 else (128, 0x4300)), 0x10001
        pairs = [w >> at & mask * both ^ (code | 8) * both for w in words for at in (0, 4, 8, 12)]
        halves = [bitcast(u16(pair >> half), dtype) for pair in pairs for half in (0, 16)]
        return [dtype(half - (base + 8)) for half in halves]

    @func
    def numbers(
        self, words: Sequence[Dynamic], count: int, scale: Dynamic, mask: Dynamic = None
    ) -> list[Dynamic]:
        """What those bytes stand for."""
        exact = [x if self.gain == 1 else x * self.gain for x in self.elements(words, count, mask)]
        return [x * f32(scale) for x in exact]


FORMATS = {
    "int8": Format(8, 127, (i8,)),
    "int4": Format(4, 7, (u8,)),
    "e4m3": Format(8, 448, (e4m3,), e4m3, 2**8),
    "e2m1": Format(4, 6, (u8, e2m1x2), e2m1, 2**14),
}


@func
def in_words(stored: Sequence[Dynamic]) -> list[Dynamic]:
    """Neighbouring bytes, four to a u32. A compiler that loaded them together has nothing to do."""
    words = [u32(0)] * -(-len(stored) // 4)
    for k, each in enumerate(stored):
        words[k // 4] |= u32(bitcast(each, u8)) << k % 4 * 8
    return words


@func
def magnitude(x: Dynamic) -> Dynamic:
    """An integer that is in the order of `abs(x)`, with infinity and then NaN at the top."""
    return i32(bitcast(f32(x), u32) & _SIGN - 1)


@func
def _quotient(x: Dynamic, scale: Dynamic) -> Dynamic:
    if scale.dtype is ue8m0:
        # The reciprocal is exact, and even that of the least scale is a normal f32.
        return x * f32(bitcast(u8(254 - bitcast(scale, u8)), ue8m0))
    return x / f32(scale)
