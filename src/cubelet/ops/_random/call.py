"""The functions that fill a tensor from a seed's stream, and their one kernel."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection

import numpy as np

from cubelet.devices.tensor import DeviceTensor
from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import DType, bool_, f32, i32
from cubelet.lang.trace import Dynamic, with_checks
from cubelet.lang.values.arithmetic import vector
from cubelet.lang.values.positions import ABSOLUTE_POS
from cubelet.ops._axes import require_integer, require_integers
from cubelet.ops._launching import kernel_for, quick_entry_point
from cubelet.ops._operands import Operand, operand
from cubelet.ops._output import Output
from cubelet.ops._random import distributions
from cubelet.ops._random.distributions import PRECISION, require_probability, word_type
from cubelet.ops._random.stream import BLOCK, Pair, Place, added, halves
from cubelet.runtime import placement

_INTEGERS = tuple(getattr(dtypes, f"{kind}{bits}") for kind in "iu" for bits in (8, 16, 32, 64))


def _fill(
    distribution: Comptime[Callable[..., Dynamic]],
    out: Tensor,
    key: Pair,
    first_block: Pair,
    skipped: Dynamic,
    chances: Dynamic,
    parameters: tuple[Dynamic, ...],
) -> None:
    """A unit makes one block. The first `skipped` numbers, if any, come before `out`."""
    place = Place(key, added(first_block, halves(ABSOLUTE_POS)))
    spots = [BLOCK * ABSOLUTE_POS - (0 if skipped is None else skipped) + k for k in range(BLOCK)]
    inside = spots[0] >= 0 and spots[-1] < out.size
    if chances is not None:
        if inside:
            given = vector(*[f32(chances.flat[at]) for at in spots])
        else:
            given = vector(*[f32(chances.flat[max(min(at, out.size - 1), 0)]) for at in spots])
        for p in given:
            with_checks(require_probability, p)
        parameters = (given,)
    values = list(zip(spots, distribution(place, out.dtype, *parameters), strict=True))
    if inside:
        for at, value in values:
            out.flat[at] = value
    else:
        for at, value in values:
            if 0 <= at < out.size:
                out.flat[at] = value


@quick_entry_point
def rand(
    shape: Dynamic = None,
    *,
    seed: int,
    offset: int = 0,
    dtype: Dynamic = None,
    like: Dynamic = None,
    device: Dynamic = None,
    out: Dynamic = None,
) -> Dynamic:
    """Uniform floats in [0, 1). Element i, row by row, has position `offset + i` of the stream.

    A new result is a NumPy array, or of the kind and on the device of `like`, or a `cb.Array` on
    `device`.
    """
    result = _output(shape, _element_type(dtype, out, f32, PRECISION), like, device, out)
    return _draw(distributions.uniform, result, seed, offset)


@quick_entry_point
def randn(
    shape: Dynamic = None,
    *,
    seed: int,
    offset: int = 0,
    dtype: Dynamic = None,
    like: Dynamic = None,
    device: Dynamic = None,
    out: Dynamic = None,
) -> Dynamic:
    """Normal floats, with mean 0 and variance 1. The arguments are those of `rand`."""
    result = _output(shape, _element_type(dtype, out, f32, PRECISION), like, device, out)
    return _draw(distributions.normal, result, seed, offset)


@quick_entry_point
def randint(
    low: int,
    high: int,
    shape: Dynamic = None,
    *,
    seed: int,
    offset: int = 0,
    dtype: Dynamic = None,
    like: Dynamic = None,
    device: Dynamic = None,
    out: Dynamic = None,
) -> Dynamic:
    """Integers from `low` up to but not including `high`, by default i32."""
    kind = _element_type(dtype, out, i32, _INTEGERS)
    low, high = require_integer(low, "low"), require_integer(high, "high")
    if low >= high:
        raise LaunchError(f"there is no integer from {low} up to {high}")
    if low < kind.min or high - 1 > kind.max:
        raise LaunchError(f"{kind} does not hold the integers from {low} up to {high}")
    word, result = word_type(kind), _output(shape, kind, like, device, out)
    return _draw(distributions.integer, result, seed, offset, (word(low), word(high - low)))


@quick_entry_point
def bernoulli(
    p: Dynamic,
    shape: Dynamic = None,
    *,
    seed: int,
    offset: int = 0,
    dtype: Dynamic = None,
    like: Dynamic = None,
    device: Dynamic = None,
    out: Dynamic = None,
) -> Dynamic:
    """True, or 1, with probability `p`: a number, or a tensor that broadcasts to the result."""
    kind = _element_type(dtype, out, bool_, (bool_, *_INTEGERS, *PRECISION))
    if isinstance(p, numbers.Real):
        if not 0 <= float(p) <= 1:
            raise LaunchError(f"the probability {p} is not between 0 and 1")
        result = _output(shape, kind, like, device, out)
        return _draw(distributions.trial, result, seed, offset, (np.float32(float(p)),))
    chances = operand(p, "p")
    if chances.dtype not in PRECISION:
        raise LaunchError(f"'p' must hold floats, not {chances.dtype}")
    shape = chances.shape if shape is None and out is None else shape
    result = _output(shape, kind, like, device, out, chances)
    return _draw(distributions.trial, result, seed, offset, chances=chances)


def _element_type(dtype: Dynamic, out: Dynamic, usual: DType, allowed: Collection[DType]) -> DType:
    if dtype is None:
        dtype = usual if out is None else operand(out, "out").dtype
    if (found := dtypes.find_dtype(dtype)) is None:
        raise LaunchError(f"{dtype!r} is not a number type", f"use one such as cb.{usual}")
    if found not in allowed:
        raise LaunchError(f"the dtype must be one of {', '.join(map(str, allowed))}, not {found}")
    return found


def _output(
    shape: Dynamic,
    dtype: DType,
    like: Dynamic,
    device: Dynamic,
    out: Dynamic,
    chances: Operand | None = None,
) -> Output:
    if sum(each is not None for each in (like, device, out)) > 1:
        raise LaunchError("only one of 'like', 'device' and 'out' can say where the result goes")
    given = out if like is None else like
    model = None if given is None else operand(given, "out" if like is None else "like")
    if shape is not None:
        sizes = require_integers(shape, "shape", 0)
    elif model is not None:
        sizes = model.shape
    else:
        raise LaunchError("the result needs a 'shape', unless 'like' or 'out' gives one")
    if device is not None:
        out = DeviceTensor._concrete._new(placement.device(device), dtype, sizes)
        model = operand(out, "out")
    model = model or chances or operand(np.empty(0), "like")
    return Output(out, sizes, dtype, [model, chances], in_place=True)


def _words(number: int) -> Pair:
    return np.uint32(number & 0xFFFFFFFF), np.uint32(number >> 32)


def _require_64_bits(value: Dynamic, name: str, least: int) -> int:
    if not least <= (number := require_integer(value, name)) < 1 << 64:
        raise LaunchError(f"'{name}' must be from {least} to 2**64 - 1, not {number}")
    return number % (1 << 64)


def _draw(
    distribution: Callable[..., Dynamic],
    result: Output,
    seed: int,
    offset: int,
    parameters: tuple[Dynamic, ...] = (),
    chances: Operand | None = None,
) -> Dynamic:
    key, target = _words(_require_64_bits(seed, "seed", -(1 << 63))), result.target
    start = _require_64_bits(offset, "offset", 0)
    if start + target.size > 1 << 64:
        raise LaunchError(f"{target.size} numbers from the offset {start} pass the stream's end")
    chances = chances and chances.broadcast(target.shape, "'p'")
    if target.size:
        block, skipped = divmod(start, BLOCK)
        kind = distribution, target.dtype, not skipped, chances and chances.dtype
        kernel_for(_fill, kind).over(-(-(skipped + target.size) // BLOCK))(
            distribution,
            target.flattest().value,
            key,
            _words(block),
            skipped or None,
            chances and chances.flattest().value,
            parameters,
        )
    return result.finish()
