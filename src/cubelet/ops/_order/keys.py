"""Maps numbers to unsigned keys whose order is theirs.

NaN is above infinity, and the two zeros have one key. A key thus forgets some of an element, so
kernels move the element's own bits, its *word*, and work out the key when they need it.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from cubelet.errors import LaunchError
from cubelet.lang.dtypes import DType, bool_, e2m1x2, i32, i64, u8, u16, u32, u64
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.casts import bitcast, cast

_UNSIGNED = {1: u8, 2: u16, 4: u32, 8: u64}


@dataclass(frozen=True)
class Order:
    dtype: DType
    descending: bool
    # How many low bits of a key can be set.
    bits: int
    # The largest magnitude that is a number, as a word. Only floats have one.
    top: int | None

    @property
    def unsigned(self) -> DType:
        """The type of words and keys."""
        return u64 if self.bits > 32 else u32

    @property
    def signed(self) -> DType:
        return i64 if self.bits > 32 else i32

    @property
    def last(self) -> int:
        """No key is above this."""
        return (1 << self.bits) - 1

    @property
    def sign(self) -> int:
        return 1 << self.bits - 1 if self.dtype.is_signed else 0

    @func
    def word(self, element: Dynamic) -> Dynamic:
        if self.dtype is bool_:
            return u32(element)
        return cast(bitcast(element, _UNSIGNED[self.dtype.itemsize]), self.unsigned)

    @func
    def element(self, word: Dynamic) -> Dynamic:
        if self.dtype is bool_:
            return word != 0
        return bitcast(cast(word, _UNSIGNED[self.dtype.itemsize]), self.dtype)

    @func
    def key(self, word: Dynamic) -> Dynamic:
        if self.top is not None and self.sign:
            # Integer arithmetic, as a GPU may flush subnormals or lose a NaN when it compares.
            size = word & self.sign - 1
            key = where(word & self.sign, self.sign - size, self.sign + size)
            key = where(self.is_nan(word), self.last, key)
        else:
            key = word ^ self.sign
        return key ^ self.last if self.descending else key

    @func
    def key_of(self, element: Dynamic) -> Dynamic:
        return self.key(self.word(element))

    @func
    def is_nan(self, word: Dynamic) -> Dynamic:
        if self.top is None:
            return False
        return bitcast(word & self.last - self.sign, self.signed) > self.top

    @func
    def comparable(self, key: Dynamic) -> Dynamic:
        """A signed number in the same order, which SIMD registers compare in one step."""
        return bitcast(key ^ 1 << 8 * self.signed.itemsize - 1, self.signed)


@func
def digit_of(key: Dynamic, shift: Dynamic, radix: int) -> Dynamic:
    # The mask spares the test for a shift that is too large.
    return i32(key >> (cast(shift, key.dtype) & 8 * key.dtype.itemsize - 1) & radix - 1)


@functools.cache
def order_of(dtype: DType, descending: bool = False) -> Order:
    if dtype is e2m1x2:
        raise LaunchError(f"the pairs of {dtype} have no order", "convert them to e2m1 first")
    if not dtype.is_float:
        return Order(dtype, descending, 1 if dtype is bool_ else 8 * dtype.itemsize, None)
    describe: Dynamic = ml_dtypes.finfo
    infinity = np.array(np.inf).astype(dtype.dtype)
    largest = infinity if np.isinf(infinity) else np.array(dtype.max, dtype.dtype)
    return Order(
        dtype, descending, describe(dtype.dtype).bits, int(largest.view(f"u{dtype.itemsize}"))
    )
