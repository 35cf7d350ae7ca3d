"""Turns a position's words into a number of each distribution, for fills and for users' kernels.

A `Place` gives scalars or vectors, and each function here works on both.
"""

from __future__ import annotations

from cubelet.errors import CompileError
from cubelet.lang.dtypes import (
    DType,
    as_dtype,
    bf16,
    bool_,
    e4m3,
    e5m2,
    f16,
    f32,
    f64,
    i32,
    index,
    u32,
    u64,
)
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import vector, where
from cubelet.ops._random.quantile import normal_quantile
from cubelet.ops._random.stream import Place
from cubelet.std.bits import mul_hi

# The significant bits of each float.
PRECISION = {f64: 53, f32: 24, f16: 11, bf16: 8, e4m3: 4, e5m2: 3}


def word_type(dtype: DType) -> DType:
    """Of the random bits behind one number."""
    return u64 if dtype.itemsize == 8 else u32


@func
def uniform(place: Place, dtype: DType) -> Dynamic:
    """Only as many bits as the type holds, so nothing is rounded, and 1 cannot come."""
    word, kept = word_type(dtype), PRECISION[dtype]
    top = place.bits(word) >> 8 * word.itemsize - kept
    return dtype((f64(top) if dtype is f64 else f32(i32(top))) * 2.0**-kept)


@func
def normal(place: Place, dtype: DType) -> Dynamic:
    bits = place.bits(word_type(dtype))
    if place.slot is None:
        return dtype(vector(*[normal_quantile(each) for each in bits]))
    return dtype(normal_quantile(bits))


@func
def trial(place: Place, dtype: DType, p: Dynamic) -> Dynamic:
    chance = f32(p)
    return dtype((place.word(0) < u32(chance * 2.0**32)) | (chance >= 1))


@func
def integer(place: Place, dtype: DType, low: Dynamic, count: Dynamic) -> Dynamic:
    """`low + floor(count * f)`, for a fraction f of twice the width. `count` may wrap to 0."""
    bits = place.bits(count.dtype)
    whole, fraction = mul_hi(bits, count), bits * count
    # The second half of f adds less than `count` to the fraction, so it seldom matters.
    near = ~fraction < count
    if any(near) if place.slot is None else near:
        whole += count.dtype(~fraction < mul_hi(place.bits(count.dtype, 1), count))
    return dtype(low + where(count == 0, bits, whole))


def _float_type(dtype: object) -> DType:
    if (found := as_dtype(dtype)) not in PRECISION:
        raise CompileError(
            f"random floats are one of {', '.join(map(str, PRECISION))}, not {found}"
        )
    return found


def _integer_type(dtype: object) -> DType:
    if not (found := as_dtype(dtype)).is_integer or found is index:
        raise CompileError(f"random integers need an integer type of a fixed width, not {found}")
    return found


@func
def rand_at(
    seed: Dynamic, i: Dynamic, *, offset: Dynamic = 0, dtype: Dynamic = f32, block: bool = False
) -> Dynamic:
    """In a kernel, element `i` of `rand`. With `block`, the four that share its block."""
    return uniform(Place.at(seed, i, offset, block), _float_type(dtype))


@func
def randn_at(
    seed: Dynamic, i: Dynamic, *, offset: Dynamic = 0, dtype: Dynamic = f32, block: bool = False
) -> Dynamic:
    """In a kernel, element `i` of `randn`."""
    return normal(Place.at(seed, i, offset, block), _float_type(dtype))


@func
def bernoulli_at(
    seed: Dynamic, i: Dynamic, p: Dynamic, *, offset: Dynamic = 0, block: bool = False
) -> Dynamic:
    """In a kernel, element `i` of `bernoulli`, as a bool."""
    require_probability(p)
    return trial(Place.at(seed, i, offset, block), bool_, p)


@func
def require_probability(p: Dynamic) -> None:
    assert 0 <= f32(p) <= 1, f"the probability {f32(p)} is not between 0 and 1"


@func
def randint_at(
    seed: Dynamic,
    i: Dynamic,
    low: Dynamic,
    high: Dynamic,
    *,
    offset: Dynamic = 0,
    dtype: Dynamic = i32,
    block: bool = False,
) -> Dynamic:
    """In a kernel, element `i` of `randint`."""
    kind = _integer_type(dtype)
    word = word_type(kind)
    if not (isinstance(low, int) and isinstance(high, int)):
        raise CompileError("the ends of a range of random integers are integers")
    assert low < high, f"there is no integer from {low} up to {high}"
    assert kind(low) == low and kind(high - 1) == high - 1, f"{kind} does not hold the whole range"
    return integer(Place.at(seed, i, offset, block), kind, word(low), word(high) - word(low))
