"""Describes a window to a driver's tensor addressing, and tests whether it may be used."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from cubelet.ir import ops, types
from cubelet.ir.fragments import Addressing
from cubelet.ir.nodes import Param, Value, const
from cubelet.ir.tiles import CHUNK_BYTES
from cubelet.lang.trace import current, emit
from cubelet.lang.values.arithmetic import choose
from cubelet.std.matrices.indices import Index
from cubelet.std.matrices.windows import Placing, Window, all_of

# The driver counts elements in 32 bits.
_REACH = 1 << 30


@dataclass(frozen=True)
class Described:
    """Where `usable`, the driver gives what the window would."""

    usable: Value
    place: Sequence[Value]
    numbers: Sequence[Value]
    how: Addressing


def _at_most(a: Index, b: Index) -> Value:
    return emit(ops.LE, a.value, b.value)


def _times(whole: Index, part: Index) -> Index:
    return Index.of(emit(ops.QUOTIENT, whole.value, emit(ops.MAX, part.value, Index(1).value)))


def describe(window: Window, place: Placing, storing: bool) -> Described | None:
    view, checked = window.view, current().checked
    each = CHUNK_BYTES // view.dtype.itemsize
    if not isinstance(view.memory, Param) or view.memory.multiple < each:
        return None
    rule = None if storing and window.rule != "undefined" else window.rule
    shape, strides, base = list(window.shape), list(window.strides), Index.of(view.offset)
    axes = sorted(range(len(shape)), key=lambda axis: strides[axis] == Index(1))
    wide = [axis for axis in axes if window.sizes[axis] != Index(1)]
    tests = [view.valid, place.matches]
    tests += [window.fits()] * (checked and rule == "undefined")
    matrix = len(wide) == 2 and strides[wide[1]] == Index(1) and rule in (None, "undefined")
    if matrix and window.own and view.whole is not None and view.whole.suits_engines():
        # One matrix of a batch. The host has seen to the strides, and the other axes move the base.
        others, axes = [axis for axis in axes if axis not in wide], wide
        base = sum((window.offsets[k] * strides[k] for k in others), base)
        if rule is None:
            there = all_of(
                [emit(ops.IN_BOUNDS, window.offsets[k].value, shape[k].value) for k in others]
            )
            base = Index.of(choose(there, base.value, Index().value))
            shape[wide[0]] = Index.of(choose(there, shape[wide[0]].value, Index().value))
        # A driver widens its accesses only for a stride that it can see is aligned.
        strides[wide[0]] = Index.of(emit(ops.AND, strides[wide[0]].value, Index(-each).value))
    else:
        tests += [emit(ops.EQ, emit(ops.AND, base.value, Index(each - 1).value), Index().value)]
        tests += _nested(window, axes, rule)
    if current().grid.index is types.I64:
        tests += [_at_most(shape[axes[0]], _times(Index(_REACH), strides[axes[0]]))]
        for start in (window.offsets[axis] for axis in axes):
            tests += [_at_most(Index(-_REACH), start), _at_most(start, Index(_REACH))]
    parts = shape, strides, window.offsets, window.sizes
    numbers = [current().builder.cast(part[k].value, types.I32) for part in parts for k in axes]
    how = Addressing(rule, tuple(axes.index(axis) for axis in place.order if axis in axes))
    return Described(all_of(tests), [view.memory, base.value], numbers, how)


def _nested(window: Window, axes: Sequence[int], rule: str | None) -> list[Value]:
    """Whether each stride spans the axes after it, and the layout stays within the tensor."""
    shape, strides = window.shape, window.strides
    # Reflecting an axis of one element would divide by zero.
    tests = [_at_most(Index(1 + (rule == "reflect")), size) for size in shape]
    tests += [_at_most(Index(1), stride) for stride in strides]
    spans = itertools.chain([Index(_REACH)], (strides[axis] for axis in axes))
    tests += [_at_most(shape[k], _times(n, strides[k])) for k, n in zip(axes, spans, strict=False)]
    if current().checked and not window.own:
        last = sum(((shape[axis] + -1) * strides[axis] for axis in axes), Index())
        lowest, length = window.span()
        tests += [emit(ops.LT, (last + lowest * -1).value, length)]
    return tests


def fill_bits(window: Window) -> Value:
    if (fill := window.fill) is None:
        return const(types.U32, 0)
    bits = emit(ops.BITCAST, fill, type=types.unsigned(fill.type.bits))
    return current().builder.cast(bits, types.U32)
