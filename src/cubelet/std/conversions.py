"""Casts that hardware lacks, or gets wrong at the edges. Small floats follow ml_dtypes."""

from __future__ import annotations

from dataclasses import dataclass

from cubelet.ir import ops
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType, bf16, f32, f64, i32, u8, u16, u32, u64, ue8m0
from cubelet.lang.operations import expands
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum, minimum, where
from cubelet.lang.values.casts import bitcast
from cubelet.std.bits import leading_zeros
from cubelet.std.floats import copysign, isnan
from cubelet.std.primitives import shift_left, shift_right, truncate

_SIGN, _INFINITY, _NAN = 0x80000000, 0x7F800000, 0x7FC00000


@dataclass(frozen=True)
class _Format:
    """A signed float. `overflow` is the code, less the sign, of what is too large for it."""

    exponent: int
    fraction: int
    overflow: int
    nan: int | None

    @property
    def rebias(self) -> int:
        """What to add to its exponent field to get f32's."""
        return 128 - (1 << self.exponent - 1)

    @property
    def sign(self) -> int:
        return self.exponent + self.fraction


_FORMATS = {
    dtypes.f16: _Format(5, 10, overflow=0x7C00, nan=0x7E00),
    dtypes.e5m2: _Format(5, 2, overflow=0x7C, nan=0x7E),
    dtypes.e4m3: _Format(4, 3, overflow=0x7F, nan=0x7F),
    dtypes.e3m2: _Format(3, 2, overflow=0x1F, nan=None),
    dtypes.e2m3: _Format(2, 3, overflow=0x1F, nan=None),
    dtypes.e2m1: _Format(2, 1, overflow=0x7, nan=None),
}


@expands(ops.TO_INTEGER)
def _to_integer(x: Dynamic, dtype: DType) -> Dynamic:
    whole = where(x > float(dtype.min), truncate(x, dtype), dtype(dtype.min))
    whole = where(x >= float(dtype.max + 1), dtype(dtype.max), whole)
    return where(isnan(x), dtype(0), whole) if dtype.is_signed else whole


@expands(ops.TO_ODD)
def _to_odd(x: Dynamic) -> Dynamic:
    if x.dtype is f64:
        nearest = f32(x)
        back, bits = f64(nearest), bitcast(nearest, u32)
        towards_zero = where(abs(back) > abs(x), bits - 1, bits)
        return bitcast(where(back == x, bits, towards_zero | 1), f32)
    magnitude = (u32 if x.dtype.itemsize == 4 else u64)(abs(x))
    excess = maximum(8 * x.dtype.itemsize - 24 - leading_zeros(magnitude), 0)
    kept = shift_right(magnitude, excess)
    odd = f32(shift_left(kept | (shift_left(kept, excess) != magnitude), excess))
    return where(x < 0, -odd, odd)


@expands(ops.TO_TINY_ODD)
def _to_tiny_odd(x: Dynamic) -> Dynamic:
    # Adding the least normal f32 to a subnormal one adds 1 to its exponent field, and no more.
    size = abs(x)
    tiny = size < 2.0**-126
    lift = where(tiny, f64(2.0**-126), 0)
    nearest = f32(size + lift)
    back, bits = f64(nearest) - lift, bitcast(nearest, u32) - where(tiny, u32(1 << 23), 0)
    odd = where(back == size, bits, where(back > size, bits - 1, bits) | 1)
    return bitcast(odd | bitcast(f32(x), u32) & _SIGN, f32)


@func
def _shift_to_even(bits: Dynamic, count: Dynamic) -> Dynamic:
    """`bits / 2**count`, rounded to nearest even."""
    half = shift_left(u32(1), count - 1)
    return shift_right(bits + (half - 1) + (shift_right(bits, count) & 1), count)


@expands(ops.ROUND_TF32)
def _round_tf32(x: Dynamic) -> Dynamic:
    bits = bitcast(x, u32)
    return bitcast(where(isnan(x), bits & _SIGN | _NAN, _shift_to_even(bits, 13) << 13), f32)


@func
def _encode(bits: Dynamic, format: _Format) -> Dynamic:
    magnitude, sign = bits & _SIGN - 1, bits >> 31 << format.sign
    exponent, dropped = magnitude >> 23, 23 - format.fraction
    normal = _shift_to_even(magnitude - (format.rebias << 23), dropped)
    lost = minimum(format.rebias + 1 + dropped - exponent, 31)
    subnormal = _shift_to_even(magnitude & 0x7FFFFF | 0x800000, lost)
    code = where(exponent > format.rebias, minimum(normal, format.overflow), subnormal)
    # A type with no NaN gets the zero of the other sign.
    nan = sign ^ 1 << format.sign if format.nan is None else sign | format.nan
    return where(magnitude > _INFINITY, nan, sign | code)


@expands(ops.NARROW)
def _narrow(x: Dynamic, dtype: DType) -> Dynamic:
    bits = bitcast(x, u32)
    if dtype is bf16:
        # The shift comes last, where a driver merges it with the packing of a pair.
        code = where(isnan(x), _NAN, bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    elif dtype is ue8m0:
        # Ties round up. Zero, negative numbers and whatever is too large are NaN.
        code = where(bits < 0x600000, 0, bits + 0x400000 >> 23)
        code = where(bits - 1 < _INFINITY - 1, code, 0xFF)
    else:
        code = _encode(bits, _FORMATS[dtype])
    return bitcast((u8 if dtype.itemsize == 1 else u16)(code), dtype)


@expands(ops.NARROW_UNCHECKED)
def _narrow_unchecked(x: Dynamic) -> Dynamic:
    # Setting the lowest bit breaks a tie upwards. With the mask, that can be one instruction.
    bits = bitcast(x, u32)
    return bitcast(u16((bits | bits >> 16 & 1) + 0x7FFF >> 16), bf16)


@func
def _decode(code: Dynamic, format: _Format) -> Dynamic:
    magnitude, spare = code & (1 << format.sign) - 1, 23 - format.fraction
    normal = (magnitude << spare) + (format.rebias << 23)
    # Every subnormal is a normal f32, so this product is exact.
    subnormal = bitcast(f32(i32(magnitude)) * 2.0 ** (format.rebias - 126 - format.fraction), u32)
    bits = where(magnitude >> format.fraction == 0, subnormal, normal)
    if format.nan is not None:
        bits = where(magnitude >= format.overflow, _NAN, bits)
        bits = (
            bits
            if format.nan == format.overflow
            else where(magnitude == format.overflow, _INFINITY, bits)
        )
    return where(code >> format.sign == 0, bits, bits | _SIGN)


@expands(ops.EXTEND)
def _extend(x: Dynamic, dtype: DType) -> Dynamic:
    code = u32(bitcast(x, u8 if x.dtype.itemsize == 1 else u16))
    if x.dtype is bf16:
        bits = code << 16
    elif x.dtype is ue8m0:
        bits = where(code == 0xFF, _NAN, maximum(code << 23, 0x400000))
    else:
        bits = _decode(code, _FORMATS[x.dtype])
    if dtype is f32:
        return bitcast(bits, f32)
    # A GPU would read an f32 subnormal as zero.
    tiny = copysign(f64(i32(bits & 0x7FFFFF)) * 2.0**-149, f64(i32(bits)))
    return where(bits & _INFINITY == 0, tiny, f64(bitcast(bits, f32)))
