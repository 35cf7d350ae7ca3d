"""Philox4x32-10, and the words that it gives each position of a seed's stream.

Users store seeds, so nothing here may change what it computes. Numbers of 64 bits are held as two
words, low first, which every device has.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from cubelet.errors import CompileError
from cubelet.lang.dtypes import DType, u32, u64
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import vector, where
from cubelet.std.bits import mul_hi

Pair: TypeAlias = tuple[Dynamic, Dynamic]

# The positions that share one counter.
BLOCK = 4
_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


@func
def philox(counter: Dynamic, key: Dynamic) -> Dynamic:
    """Philox4x32-10: a vector of four u32, from a counter of four words and a key of two."""
    a, b, c, d = (u32(word) for word in counter)
    first, second = (u32(word) for word in key)
    left, right = (u32(each) for each in _MULTIPLIERS)
    for _ in tuple(range(_ROUNDS)):
        a, b, c, d = mul_hi(c, right) ^ b ^ first, c * right, mul_hi(a, left) ^ d ^ second, a * left
        first, second = first + _KEY_STEPS[0], second + _KEY_STEPS[1]
    return vector(a, b, c, d)


@func
def halves(number: Dynamic) -> Pair:
    """Of any integer, modulo 2**64."""
    if isinstance(number, tuple):
        low, high = number
        return u32(low), u32(high)
    if not isinstance(number, int):
        raise CompileError("a seed, an index or an offset is an integer, or a pair of u32")
    return u32(number), u32(number >> 16 >> 16)


@func
def added(a: Pair, b: Pair) -> Pair:
    low = a[0] + b[0]
    return low, a[1] + b[1] + u32(low < a[0])


@dataclass(frozen=True)
class Place:
    """One position of a stream, or with no `slot` all those of a block."""

    key: Pair
    block: Pair
    slot: Dynamic = None

    @staticmethod
    @func
    def at(seed: Dynamic, position: Dynamic, offset: Dynamic, whole_block: bool) -> Place:
        low, high = added(halves(position), halves(offset))
        block = low >> 2 | high << 30, high >> 2
        return Place(halves(seed), block, None if whole_block else low & 3)

    @func
    def word(self, number: int) -> Dynamic:
        """Each position has words of its own, so two that differ never share a bit."""
        a, b, c, d = words = philox((*self.block, number, 0), self.key)
        if self.slot is None:
            return words
        odd = self.slot & 1 != 0
        return where(self.slot < 2, where(odd, b, a), where(odd, d, c))

    @func
    def bits(self, dtype: DType, number: int = 0) -> Dynamic:
        """The position's words in order, as u32 or u64. The earlier word is the higher half."""
        if dtype is u32:
            return self.word(number)
        return u64(self.word(2 * number)) << 32 | u64(self.word(2 * number + 1))
