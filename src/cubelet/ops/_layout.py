"""Operations that only move elements. Each is a few copies between views."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.runtime import describe
from cubelet.ops._axes import (
    Shape,
    require_axes,
    require_axis,
    require_choice,
    require_integer,
    require_integers,
)
from cubelet.ops._copies import copy_into, fill, reshaped
from cubelet.ops._numbers import common_type, is_number, scalar
from cubelet.ops._operands import Operand, operand
from cubelet.ops._output import Output
from cubelet.ops._replaying import operation
from cubelet.ops._results import overlap, require_output
from cubelet.runtime.placement import place

Axes = int | tuple[int, ...] | None


def _copied(x: Operand, out: Dynamic) -> Dynamic:
    result = Output(out, x.shape, x.dtype, [x])
    copy_into(result.target, x)
    return result.finish()


@operation
def contiguous(x: Dynamic, /, *, out: Dynamic = None) -> Dynamic:
    """A copy in row-major order."""
    return _copied(operand(x, "x"), out)


@operation
def permute_dims(x: Dynamic, /, axes: tuple[int, ...], *, out: Dynamic = None) -> Dynamic:
    """A copy whose axis k is `axes[k]` of `x`."""
    source = operand(x, "x")
    order = require_axes(require_integers(axes, "axes"), source.shape, "axes")
    if len(order) != source.ndim:
        raise LaunchError(f"{axes!r} does not name every axis of a tensor of shape {source.shape}")
    return _copied(source.permute(order), out)


@operation
def transpose(x: Dynamic, /, axis0: int, axis1: int, *, out: Dynamic = None) -> Dynamic:
    """A copy with two axes swapped."""
    source = operand(x, "x")
    a, b = require_axis(axis0, source.shape, "axis0"), require_axis(axis1, source.shape, "axis1")
    return _copied(source.permute([{a: b, b: a}.get(k, k) for k in range(source.ndim)]), out)


@operation
def matrix_transpose(x: Dynamic, /, *, out: Dynamic = None) -> Dynamic:
    """A copy with the last two axes swapped."""
    return transpose(x, -2, -1, out=out)


@operation
def flip(x: Dynamic, /, *, axis: Axes = None, out: Dynamic = None) -> Dynamic:
    """A copy in reverse order along these axes, by default all."""
    source = operand(x, "x")
    for each in require_axes(axis, source.shape):
        source = source.flip(each)
    return _copied(source, out)


def _pieces(arrays: Sequence[Dynamic]) -> tuple[list[Operand], DType]:
    if not isinstance(arrays, tuple | list) or not arrays:
        raise LaunchError(
            f"'arrays' must be a tuple or list of tensors, but it is {describe(arrays)}"
        )
    pieces = [operand(x, f"arrays[{k}]") for k, x in enumerate(arrays)]
    return pieces, common_type(*dict.fromkeys(x.dtype for x in pieces))


def _joined(pieces: Sequence[Operand], axis: int, dtype: DType, out: Dynamic) -> Dynamic:
    first = pieces[0].shape
    for x in pieces:
        if x.ndim != len(first) or any(n != first[k] for k, n in enumerate(x.shape) if k != axis):
            raise LaunchError(f"shapes {first} and {x.shape} cannot be joined along axis {axis}")
    starts = [0, *itertools.accumulate(x.shape[axis] for x in pieces)]
    result = Output(out, (*first[:axis], starts.pop(), *first[axis + 1 :]), dtype, pieces)
    for start, x in zip(starts, pieces, strict=True):
        copy_into(result.target.narrow(axis, start, x.shape[axis]), x)
    return result.finish()


@operation
def concat(arrays: Sequence[Dynamic], /, *, axis: int | None = 0, out: Dynamic = None) -> Dynamic:
    """The tensors end to end along an axis. With None they are flattened first."""
    pieces, dtype = _pieces(arrays)
    if axis is not None:
        return _joined(pieces, require_axis(axis, pieces[0].shape), dtype, out)
    starts = [0, *itertools.accumulate(x.size for x in pieces)]
    result = Output(out, (starts.pop(),), dtype, pieces)
    for start, x in zip(starts, pieces, strict=True):
        copy_into(reshaped(result.target.narrow(0, start, x.size), x.shape), x)
    return result.finish()


@operation
def stack(arrays: Sequence[Dynamic], /, *, axis: int = 0, out: Dynamic = None) -> Dynamic:
    """Tensors of one shape, side by side along a new axis."""
    pieces, dtype = _pieces(arrays)
    if len(shapes := list(dict.fromkeys(x.shape for x in pieces))) > 1:
        raise LaunchError(f"tensors of shapes {shapes[0]} and {shapes[1]} cannot be stacked")
    along = require_axis(axis, (len(pieces), *shapes[0]))
    return _joined([x.expand(along) for x in pieces], along, dtype, out)


@operation
def tile(x: Dynamic, repetitions: tuple[int, ...], /, *, out: Dynamic = None) -> Dynamic:
    """Whole copies of `x` end to end, so many along each of the last axes."""
    source, counts = operand(x, "x"), require_integers(repetitions, "repetitions", 0)
    counts = (1,) * (source.ndim - len(counts)) + counts
    source = source.broadcast((1,) * (len(counts) - source.ndim) + source.shape)
    shape = [count * size for count, size in zip(counts, source.shape, strict=True)]
    result = Output(out, shape, source.dtype, [source])
    for axis, count in enumerate(counts):
        source = source.expand(2 * axis, count)
    copy_into(reshaped(result.target, source.shape), source)
    return result.finish()


@operation
def roll(
    x: Dynamic, /, shift: int | tuple[int, ...], *, axis: Axes = None, out: Dynamic = None
) -> Dynamic:
    """A copy moved cyclically along axes, or with None along its row-major order."""
    source, shifts = operand(x, "x"), require_integers(shift, "shift")
    axes = (
        [0]
        if axis is None
        else [require_axis(k, source.shape) for k in require_integers(axis, "axis")]
    )
    if len(shifts) not in (1, len(axes)):
        raise LaunchError(f"the shifts {shift!r} do not match the axes {axis!r}")
    result = Output(out, source.shape, source.dtype, [source], packed=axis is None)
    pairs = [(result.target, source)]
    if axis is None:
        pairs = [(reshaped(result.target, (source.size,)), reshaped(source, (source.size,)))]
    for along in dict.fromkeys(axes):
        size = pairs[0][0].shape[along]
        moves = zip(axes, itertools.cycle(shifts))
        by = sum(step for k, step in moves if k == along) % (size or 1)
        pairs = [
            (target.narrow(along, to, length), piece.narrow(along, start, length))
            for target, piece in pairs
            for to, start, length in ((by, 0, size - by), (0, size - by, by))
            if length
        ] or pairs
    for pair in pairs:
        copy_into(*pair)
    return result.finish()


def _borders(x: Operand, pad: Sequence[int], mode: str) -> list[Shape]:
    """How much goes before and after each axis."""
    sizes = require_integers(pad, "pad", None if mode == "constant" else 0)
    if len(sizes) % 2 or len(sizes) > 2 * x.ndim:
        raise LaunchError(f"{pad!r} is not a pair for each of the last axes of shape {x.shape}")
    sizes += (0,) * (2 * x.ndim - len(sizes))
    borders = [sizes[k : k + 2] for k in range(0, len(sizes), 2)][::-1]
    for size, border in zip(x.shape, borders, strict=True):
        most = {"reflect": max(size - 1, 0), "circular": size, "replicate": size and math.inf}
        if max(border) > most.get(mode, math.inf) or size + sum(min(n, 0) for n in border) < 0:
            raise LaunchError(f"an axis of size {size} is too short to pad by {border} as {mode!r}")
    return borders


@operation
def pad(
    x: Dynamic,
    /,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
    *,
    out: Dynamic = None,
) -> Dynamic:
    """`pad` has the sizes before and after the last axis, then those of the one before, and so on.

    `mode` is "constant", "reflect", "replicate" or "circular". A negative constant border crops.
    """
    require_choice(mode, "mode", ("constant", "reflect", "replicate", "circular"))
    if value is not None and mode != "constant":
        raise LaunchError(f"'value' goes with the mode 'constant', not {mode!r}")
    source = operand(x, "x")
    borders, given = _borders(source, pad, mode), 0 if value is None else value
    constant = scalar(given, source.dtype, "value") if mode == "constant" else None
    shape = [size + sum(border) for size, border in zip(source.shape, borders, strict=True)]
    result = Output(out, shape, source.dtype, [source])
    # Each frame is whole along its own axis and the later ones, so it takes in their corners.
    frames = [result.target]
    for axis, (before, after) in enumerate(borders):
        size = source.shape[axis] + min(before, 0) + min(after, 0)
        source = source.narrow(axis, max(-before, 0), size)
        frames.append(frames[-1].narrow(axis, max(before, 0), size))
    copy_into(frames[-1], source)
    for axis in reversed(range(source.ndim)):
        frame, filled, size = frames[axis], frames[axis + 1], source.shape[axis]
        before, after = (max(n, 0) for n in borders[axis])
        sides = {
            "reflect": ((before, before, -1), (size - 2, after, -1)),
            "replicate": ((0, before, 0), (size - 1, after, 0)),
        }.get(mode, ((size - before, before, 1), (0, after, 1)))
        for start, side in zip((0, before + size), sides, strict=True):
            border = frame.narrow(axis, start, side[1])
            if constant is not None:
                fill(border, constant)
            else:
                copy_into(border, filled.narrow(axis, *side))
    return result.finish()


def _sliced(x: Operand, key: Dynamic) -> Operand:
    """The view that NumPy's basic indexing gives."""
    items = list(key) if isinstance(key, tuple) else [key]
    gaps = [k for k, item in enumerate(items) if item is Ellipsis]
    spare = x.ndim - sum(item is not None for item in items) + len(gaps)
    if spare < 0 or len(gaps) > 1:
        raise LaunchError(f"{key!r} does not index a tensor of shape {x.shape}")
    if gaps:
        items[gaps[0] : gaps[0] + 1] = [slice(None)] * spare
    axis = 0
    for item in items:
        if item is None:
            x, axis = x.expand(axis), axis + 1
        elif isinstance(item, slice):
            try:
                span = range(x.shape[axis])[item]
            except (TypeError, ValueError) as error:
                raise LaunchError(f"{item!r} is not a valid slice: {error}") from None
            x, axis = (
                x.narrow(axis, span.start, len(span), span.step if len(span) > 1 else 1),
                axis + 1,
            )
        elif -x.shape[axis] <= (position := require_integer(item, "key")) < x.shape[axis]:
            x = x.select(axis, position % x.shape[axis])
        else:
            raise LaunchError(f"the index {position} is outside an axis of size {x.shape[axis]}")
    return x


@operation
def assign(x: Dynamic, key: Dynamic, value: Dynamic, /) -> Dynamic:
    """`x[key] = value`, in place, for integers, slices, None and `...`. It returns `x`.

    The value is a number, or a tensor that broadcasts, and may overlap `x`.
    """
    whole = operand(x, "x")
    require_output(x, whole.shape, None, "x")
    target = _sliced(whole, key)
    if is_number(value):
        fill(target, scalar(value, target.dtype, "value"))
        return x
    source = operand(value, "value")
    place([whole.whole, source.whole])
    pairs = dtypes.e2m1x2 in (source.dtype, target.dtype) and source.dtype is not target.dtype
    if pairs or (source.dtype.is_float and not target.dtype.is_float):
        raise LaunchError(
            f"{source.dtype} cannot be stored as {target.dtype}", "use ops.astype first"
        )
    source.broadcast(target.shape, "'value'")
    if overlap(source.argument, target.argument):
        source = copy_into(whole.new(source.shape), source)
    copy_into(target, source)
    return x
