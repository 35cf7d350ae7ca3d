"""A ring of shared tiles that some planes fill from tensors while others read them.

It has no state of its own. Step s uses slot s % stages, and is phase s // stages of that slot's two
barriers: one that says it is full, and one that says it is free.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from cubelet.errors import CompileError
from cubelet.ir.tiles import PAIR
from cubelet.lang.trace import Dynamic, current, intrinsic
from cubelet.lang.values.arithmetic import constant_integer
from cubelet.lang.values.runtime import describe
from cubelet.std.matrices import copies
from cubelet.std.matrices.groups import meet, own_group
from cubelet.std.matrices.indices import Index, sharing
from cubelet.std.matrices.layouts import matrix_shape, window_on
from cubelet.std.matrices.signals import Barriers, new_barriers, plane_count
from cubelet.std.matrices.tiles import SharedTile, SharedTiles, allocate
from cubelet.std.matrices.windows import Window


@dataclass(frozen=True)
class _Feed:
    x: Dynamic
    layout: Dynamic
    tiles: SharedTiles
    # The order in which the copy engine takes the axes, if it makes the copies.
    order: tuple[int, ...]
    paired: bool = False

    def window(self, offsets: Dynamic = None) -> Window:
        moved = self.layout if offsets is None else self.layout.slice(offsets, self.layout.sizes)
        return window_on(self.x, moved)


@dataclass(frozen=True)
class Pipeline:
    """Steps count from 0. Each is filled once, and may be waited for until it is released."""

    _feeds: tuple[_Feed, ...]
    _full: Barriers
    _free: Barriers
    _producers: int
    # The planes of each role that reads.
    _consumers: tuple[int, ...]

    def _slot(
        self, step: Dynamic, what: str, planes: Sequence[int], uniform: Sequence[Index] = ()
    ) -> tuple[Index, Index]:
        """The step's slot and phase."""
        group, number, stages = own_group(), Index.of(step, "a step"), len(self._full)
        if group.planes not in planes:
            who = "producers" if what == "filling" else "consumers"
            counts = " or ".join(map(str, dict.fromkeys(planes)))
            raise CompileError(
                f"{what} this pipeline takes {counts} planes, but {group.planes} are here",
                f"make it with {who}={group.planes}",
            )
        meet(group, f"{what} a pipeline", [number, *uniform])
        return number % stages, number // stages

    @intrinsic
    def fill(self, step: Dynamic, *offsets: Dynamic) -> None:
        """Once the step's slot is free, begin to copy each window, moved by its offsets."""
        if len(offsets) != len(self._feeds):
            raise CompileError(
                f"the pipeline has {len(self._feeds)} sources, but got offsets for {len(offsets)}"
            )
        with sharing():
            windows = [feed.window(at) for feed, at in zip(self._feeds, offsets, strict=True)]
            uniform = [index for window in windows for index in window.uniform]
            slot, phase = self._slot(step, "filling", [self._producers], uniform)
            group, signal = own_group(), self._full._place(slot)
            moves = [
                (window, feed.tiles._at(slot), feed)
                for window, feed in zip(windows, self._feeds, strict=True)
            ]
            manual = [(window, tile) for window, tile, feed in moves if not feed.order]

            def start_engine() -> bool:
                wrote = [
                    copies.by_engine(window, tile, feed.order, signal, feed.paired)
                    for window, tile, feed in moves
                    if feed.order
                ]
                return any(wrote)

            def alone() -> None:
                self._free._wait(slot, phase + -1)
                self._full._arrive(slot, wrote=start_engine())

            if not manual:
                return copies.on_first_plane(group, alone)
            self._free._wait(slot, phase + -1)
            copies.on_first_plane(group, start_engine)
            for window, tile in manual:
                copies.by_units(window, tile, group)
            self._full._arrive(slot, wrote=True)

    @intrinsic
    def wait(self, step: Dynamic) -> tuple[SharedTile, ...]:
        """Wait until the step is filled, and give a tile for each source."""
        with sharing():
            slot, phase = self._slot(step, "waiting for", self._consumers)
            self._full._wait(slot, phase)
            return tuple(feed.tiles._at(slot) for feed in self._feeds)

    @intrinsic
    def release(self, step: Dynamic) -> None:
        """Give up the step's tiles, and any matrices borrowed from them."""
        with sharing():
            slot, _ = self._slot(step, "releasing", self._consumers)
            self._free._arrive(slot, wrote=False)


def _feed(source: Dynamic, stages: int) -> _Feed:
    if not isinstance(source, tuple) or len(source) != 2:
        raise CompileError(f"a pipeline's source is (tensor, window), not {describe(source)}")
    window = window_on(*source)
    shape = matrix_shape(source[1], window.axis_order(None))
    axes = copies.wide_axes(window, shape)
    # A tile's lines follow the tensor's. A SIMD product needs rows, whatever the copy costs.
    units = [window.strides[axis] == Index(1) for axis in axes or ()]
    by_columns = units == [True, False] and not current().hardware.simd
    tiles = allocate(shape, window.view.dtype, by_columns, stages)
    return _Feed(source[0], source[1], tiles, tuple(copies.engine_axes(window, tiles._first) or ()))


@intrinsic
def pipeline(
    stages: Dynamic, *sources: Dynamic, producers: Dynamic = None, consumers: Dynamic = None
) -> Pipeline:
    """A pipeline of `stages` slots, each with a tile for every source, a (tensor, window).

    `producers` and `consumers` are the planes in the roles that fill and read it: by default, all.
    If several roles read every step, `consumers` is a tuple with the planes of each.
    """
    count, filling = constant_integer(stages, "the number of stages"), plane_count(producers)
    several = isinstance(consumers, tuple) and len(consumers) > 0
    reading = tuple(map(plane_count, consumers if several else [consumers]))
    if not sources:
        raise CompileError("a pipeline needs a source", "give it (tensor, window)")
    with sharing():
        feeds = tuple(_feed(source, count) for source in sources)
        arrivals = 1 if all(feed.order for feed in feeds) else filling
        full, free = new_barriers(count, arrivals, sum(reading))
    return Pipeline(feeds, full, free, filling, reading)


@intrinsic
def paired(pipe: Pipeline, source: int) -> Pipeline:
    """The same pipeline, where cubes 2c and 2c + 1 may share the copies of one source.

    Nothing checks the promise that this makes, so it is for the library alone: the cubes are even
    in number, and a pair fills the same steps, from the same windows of that source.
    """
    if not pipe._feeds[source].order:
        return pipe
    current().builder.emit(PAIR, [pipe._free._memory.storage], ())
    feeds = (dataclasses.replace(feed, paired=k == source) for k, feed in enumerate(pipe._feeds))
    return dataclasses.replace(pipe, _feeds=tuple(feeds))
