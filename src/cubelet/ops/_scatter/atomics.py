"""The strategies for a GPU when the order of the terms is free.

Atomics on one address take turns. So a unit first combines its own consecutive terms for one bin,
and a cube then gathers what it can in shared memory: every bin of its lines if there are few, and
otherwise those that it meets first, among which the popular ones will be.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cubelet.devices.device import Device
from cubelet.errors import CompileError
from cubelet.lang import dtypes
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import i32
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.atomics import atomic_cas, atomic_load, atomic_or
from cubelet.lang.values.planes import sync_cube
from cubelet.lang.values.positions import CUBE_DIM, CUBE_POS, UNIT_POS
from cubelet.lang.values.storage import shared
from cubelet.ops._axes import divisors, unravel
from cubelet.ops._indices import checked
from cubelet.ops._launching import kernel_for
from cubelet.ops._planning import power_down, processors
from cubelet.ops._scatter.problem import MOST_STEPS, Problem, key_at
from cubelet.ops._scatter.rules import Rule
from cubelet.runtime.kernel import kernel
from cubelet.std.division import FastDivmod

_UNITS = 256
_LOADS_IN_FLIGHT = 4
_CUBES_PER_PROCESSOR = 4
_SHARED_BYTES = 32 << 10
_MOST_COPIES = 32
# Fewer terms would not repay a cube's barriers.
_LEAST_GROUP = 4096
_CACHE_SLOTS = 512
_LONGEST_CACHED_SPAN = 8192
_NONE = -1


@dataclass(frozen=True)
class _Terms:
    """In row-major order they form groups, each in some `parts` of `span`. A cube takes a part."""

    index: Tensor
    src: Tensor
    sizes: tuple[FastDivmod | None, ...]
    group: int
    parts: FastDivmod
    span: int
    scale: Dynamic
    shown_axis: int


@func
def _deposit_terms(
    out: Tensor, terms: _Terms, axis: int, rule: Rule, deposit: Callable[..., None]
) -> None:
    """Call `deposit(key, total)` for this unit's terms, where a key is a position in `out.flat`."""
    group, part = divmod(CUBE_POS, terms.parts)
    start = group * terms.group + part * terms.span
    stop = min(start + terms.span, (group + 1) * terms.group, terms.index.size)
    held, total = dtypes.index(_NONE), rule.partial_type(rule.identity)
    for first in range(start + UNIT_POS, stop, CUBE_DIM * _LOADS_IN_FLIGHT):
        spots = [first + k * CUBE_DIM for k in range(_LOADS_IN_FLIGHT)]
        places = [unravel(min(spot, stop - 1), terms.sizes) for spot in spots]
        loaded = [(at, terms.index[at], terms.src[at]) for at in places]
        for spot, (at, index, value) in zip(spots, loaded, strict=True):
            position, inside = checked(index, out.shape[axis], terms.shown_axis)
            key = key_at(at, axis, position, out.shape)
            if inside & (spot < stop):
                if (key != held) & (held != _NONE):
                    deposit(held, total)
                term = rule.term(value, terms.scale)
                held, total = key, where(key == held, rule.function(total, term), term)
    if held != _NONE:
        deposit(held, total)


def _scatter_shared(
    out: Tensor,
    terms: _Terms,
    window: int,
    copies: int,
    capacity: Comptime[int],
    axis: Comptime[int],
    rule: Comptime[Rule],
) -> None:
    """Each group of terms has a `window` of the keys.

    Neighbouring units use different copies of a bin, of which there are a power of two.
    """
    bins, least = shared(capacity, rule.partial_type), CUBE_POS // terms.parts * window
    for slot in range(UNIT_POS, window * copies, CUBE_DIM):
        bins[slot] = rule.identity
    sync_cube()

    def deposit(key: Dynamic, total: Dynamic) -> None:
        rule.atomic(bins, (key - least) * copies + (UNIT_POS & copies - 1), total)

    _deposit_terms(out, terms, axis, rule, deposit)
    sync_cube()
    for key in range(UNIT_POS, window, CUBE_DIM):
        total = bins[key * copies]
        for copy in range(1, copies):
            total = rule.function(total, bins[key * copies + copy])
        if total != rule.identity:
            rule.atomic(out.flat, least + key, total)


def _scatter_cached(out: Tensor, terms: _Terms, axis: Comptime[int], rule: Comptime[Rule]) -> None:
    """A slot of the cache belongs for good to the first key that asks for it."""
    tags, totals = shared(_CACHE_SLOTS, i32), shared(_CACHE_SLOTS, rule.partial_type)
    for slot in range(UNIT_POS, _CACHE_SLOTS, CUBE_DIM):
        tags[slot], totals[slot] = _NONE, rule.identity
    sync_cube()

    def deposit(key: Dynamic, total: Dynamic) -> None:
        tag, slot = i32(key // _CACHE_SLOTS), key % _CACHE_SLOTS
        owner = atomic_load(tags, slot)
        if owner == _NONE:
            owner = atomic_cas(tags, slot, _NONE, tag)
        if (owner == _NONE) | (owner == tag):
            rule.atomic(totals, slot, total)
        else:
            rule.atomic(out.flat, key, total)

    _deposit_terms(out, terms, axis, rule, deposit)
    sync_cube()
    for slot in range(UNIT_POS, _CACHE_SLOTS, CUBE_DIM):
        if tags[slot] != _NONE:
            rule.atomic(out.flat, dtypes.index(tags[slot]) * _CACHE_SLOTS + slot, totals[slot])


@kernel
def _wide_atomics(x: Tensor) -> None:
    atomic_or(x, 0, atomic_or(shared(1, x.dtype), 0, x[1]))


@functools.cache
def _has_wide_atomics(device: Device) -> bool:
    """A device does not say, but its compiler refuses them."""
    try:
        return bool(_wide_atomics[1, 1].compile(np.zeros(2, np.uint64), target=device).code)
    except CompileError:
        return False


def has_atomics(problem: Problem) -> bool:
    narrow = problem.rule.dtype.itemsize < 8
    return problem.rule.has_atomic and (narrow or _has_wide_atomics(problem.device))


def _capacity(problem: Problem) -> int:
    return min(_SHARED_BYTES, problem.device.max_shared_bytes) // problem.rule.partial_type.itemsize


def _slabs(neat: Problem) -> int:
    """Terms at different positions along the first axis never meet, unless it is the axis."""
    return neat.index.shape[0] if neat.axis else 1


def suits_shared_memory(neat: Problem) -> bool:
    return neat.out.size // _slabs(neat) <= _capacity(neat) and neat.bins <= 2 * neat.length


def _launch(
    function: Callable[..., None],
    problem: Problem,
    group: int,
    spans: tuple[int, int],
    *arguments: int,
) -> None:
    """A cube takes as many terms as is needed to fill the device, within `spans`."""
    device, index = problem.device, problem.index
    units = min(_UNITS, device.max_cube_dim)
    step = units * _LOADS_IN_FLIGHT
    span = -(-index.size // (processors(device) * _CUBES_PER_PROCESSOR))
    span = -(-min(max(span, spans[0]), spans[1], group) // step) * step
    parts = -(-group // span)
    shares = divisors(index.shape), group, FastDivmod(parts), span
    terms = _Terms(index.value, problem.src.value, *shares, problem.scale, problem.shown_axis)
    kernel_for(function, problem.kind)[-(-index.size // group) * parts, units](
        problem.out.value, terms, *arguments, problem.axis, problem.rule
    )


def in_shared_memory(problem: Problem) -> None:
    problem = problem.arranged()
    capacity, slabs = _capacity(problem), _slabs(problem)
    bins, terms = problem.out.size // slabs, problem.index.size // slabs
    together = max(min(slabs, capacity // bins, _LEAST_GROUP // terms), 1)
    window, group = together * bins, together * terms
    copies = min(_MOST_COPIES, capacity // window, max(group // (4 * window), 1))
    spans, copies = (2 * window, 32 * MOST_STEPS), power_down(copies)
    _launch(_scatter_shared, problem, group, spans, window, copies, capacity)


def atomic(problem: Problem) -> None:
    problem, longest = problem.arranged(), _LONGEST_CACHED_SPAN
    if _slabs(problem) > 1:
        # The slabs that are under way at once should fit the cache, and sparse ones take more.
        longest = min(longest, max(longest * problem.index.size // (2 * problem.out.size), 1))
    _launch(_scatter_cached, problem, problem.index.size, (1, longest))
