"""Runs a launch, a batch of cubes at a time, through the operations' reference evaluations.

The units of a batch move in step under a mask. Values are computed for inactive units too, and
mean nothing there. An ordinary fault is kept and the launch goes on, as on any device; any other
bug ends it. Either way the first one found is raised.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from cubelet.devices.check import taint
from cubelet.devices.check.memory import Memory
from cubelet.devices.check.ordering import Ordering
from cubelet.devices.check.reports import Reports
from cubelet.devices.check.shadow import Mode
from cubelet.devices.check.taint import Taint
from cubelet.devices.check.tiles import Tiles
from cubelet.devices.check.units import Batch, may_wait
from cubelet.devices.work import Faults
from cubelet.errors import KernelFault
from cubelet.ir import ops
from cubelet.ir.attributes import Atomic, AtomicKind, Scope
from cubelet.ir.nodes import (
    Block,
    Const,
    Evaluation,
    Function,
    Lanes,
    Op,
    Operation,
    Param,
    Value,
)
from cubelet.ir.products import GROUP_PRODUCT
from cubelet.ir.queries import is_cube_barrier, is_role
from cubelet.ir.tiles import ARRIVE, COPY_TILE, DRAIN, MEET, PAIR, RESET, STORE_TILE, WAIT, Group
from cubelet.lang.evaluator.debugging import BREAKPOINT, Stop
from cubelet.lang.frontend import deep_recursion
from cubelet.lang.values.overflow import OVERFLOWS
from cubelet.lang.values.planes import ASKED_LANE

# What a value is in every unit.
_State: TypeAlias = tuple[Lanes, Taint]
# Their references take each element through Python, so inactive units are worth leaving out.
_SLOW = (ops.FMA, ops.MUL_HI)


class _Values(dict[Value, Lanes]):
    def __init__(self, arguments: Mapping[Param, float]) -> None:
        self._arguments = arguments

    def __missing__(self, value: Value) -> Lanes:
        if isinstance(value, Const):
            lanes = value.lanes()
        elif isinstance(value, Param):
            lanes = np.array(self._arguments[value], value.type.numpy)
        else:
            lanes = np.zeros(1, value.type.numpy)
        self[value] = lanes.reshape(1, 1, 1)
        return self[value]


def _bits(values: Lanes) -> Lanes:
    return values.view(f"u{values.itemsize}")


def _merged(mask: Lanes, new: Sequence[_State], old: Sequence[_State]) -> list[_State]:
    return [
        (a if a is b else np.where(mask, a, b), taint.choose(mask, a_taint, b_taint))
        for (a, a_taint), (b, b_taint) in zip(new, old, strict=True)
    ]


def _trips(start: Lanes, stop: Lanes, step: Lanes) -> Lanes:
    """The length of a range, worked out unsigned so that no distance overflows."""
    rising = step > 0
    distance = _bits(np.where(rising, stop - start, start - stop))
    runs = np.where(rising, start < stop, (step < 0) & (stop < start))
    return np.where(runs, (distance - 1) // _bits(np.abs(step)) + 1, 0)


class Interpreter:
    def __init__(
        self, function: Function, arguments: Mapping[Param, float], faults: Faults
    ) -> None:
        self._function, self._faults = function, faults
        self._reports, self._ordering = Reports(faults.kernel, function.grid), Ordering()
        self._memory = Memory(arguments, self._ordering, self._reports)
        self._values, self._origins = _Values(arguments), taint.Origins()
        self._taints: dict[Value, Lanes] = {}
        self._first: KernelFault | None = None
        # A false `assume_uniform` is held back, in case it leads to a missed barrier.
        self._promise: KernelFault | None = None
        self._changes = 0
        self._stopping = os.environ.get("PYTHONBREAKPOINT") != "0"
        self._special: dict[Operation, Callable[[Op, Lanes], None]] = {
            ops.IF: self._branch,
            ops.FOR: self._count,
            ops.LOOP: self._loop,
            ops.POSITION: self._position,
            ops.LOAD: self._access,
            ops.STORE: self._access,
            ops.ATOMIC: self._access,
            ops.PREFETCH: lambda op, active: None,
            ops.BARRIER: self._barrier,
            ops.FAULT: self._fault,
            ops.ASSUME_UNIFORM: self._assume_uniform,
            BREAKPOINT: self._breakpoint,
            MEET: self._meet,
        }
        self._tiles = tiles = Tiles(self._values, self._memory, self._ordering, self._reports)
        self._of_tiles = {
            RESET: tiles.reset,
            ARRIVE: tiles.arrive,
            WAIT: tiles.wait,
            COPY_TILE: tiles.copy,
            STORE_TILE: tiles.store,
            **dict.fromkeys((DRAIN, PAIR), lambda *_: []),
            GROUP_PRODUCT: tiles.multiply,
        }
        self._special |= dict.fromkeys(self._of_tiles, self._on_tiles)

    def run(self, batches: Iterable[Batch]) -> None:
        try:
            with np.errstate(all="ignore"), deep_recursion():
                for self._batch in batches:
                    self._ordering.begin(self._batch)
                    self._memory.begin(self._batch)
                    self._tiles.begin(self._batch)
                    self._block(self._function.body, self._batch.exists)
                    self._tiles.end()
                    if self._promise is not None:
                        break
        except KernelFault as error:
            self._keep(error)
        if (found := self._first or self._promise) is not None:
            raise found

    def _keep(self, error: KernelFault) -> None:
        self._first = self._first or self._promise or error

    def _get(self, values: Sequence[Value]) -> list[_State]:
        return [(self._values[value], self._taints.get(value)) for value in values]

    def _set(self, values: Sequence[Value], states: Iterable[_State]) -> None:
        for value, (lanes, tainted) in zip(values, states, strict=True):
            self._values[value] = lanes
            if tainted is not None and tainted.any():
                self._taints[value] = tainted
            else:
                self._taints.pop(value, None)

    def _use(self, op: Op, values: Sequence[Value], active: Lanes) -> None:
        """What the active units do next depends on these values."""
        for value in values if self._taints else ():
            codes = self._taints.get(value)
            if codes is not None and (used := active & (codes != 0)).any():
                place = self._batch.first_of(used)
                shuffle, reader, source = self._origins.explain(
                    int(self._batch.spread(codes)[place])
                )
                plane = self._batch.numbers[place[:2]].tolist()
                if shuffle.kind is ASKED_LANE:
                    raise self._reports.missing_lane(
                        shuffle, plane[reader], source, op, plane[place[2]]
                    )
                raise self._reports.inactive_lane(
                    shuffle, plane[reader], plane[source], op, plane[place[2]]
                )

    def _unit(self, chosen: Lanes) -> int:
        return int(self._batch.numbers[self._batch.first_of(chosen)])

    def _block(self, block: Block, active: Lanes) -> list[_State]:
        """`active` holds for at least one unit."""
        for op in block.ops:
            self._special.get(op.kind, self._compute)(op, active)
        return self._get(block.yields)

    def _compute(self, op: Op, active: Lanes) -> None:
        kind, operands = op.kind, [self._values[value] for value in op.operands]
        at = Evaluation(op.result.type, op.attribute, active)
        assert kind.reference is not None
        if (kind in _SLOW or not kind.cheap) and max(a.size for a in operands) > 2 * active.sum():
            few = [self._batch.spread(operand)[active] for operand in operands]
            everywhere = np.zeros(active.shape, at.type.numpy)
            everywhere[active] = kind.reference(at, *few)
            results: Sequence[Lanes] = [everywhere]
        else:
            found = kind.reference(at, *operands)
            results = [found] if isinstance(found, np.ndarray) else found
        tainted: Taint = None
        if self._taints or kind in taint.SHUFFLES or kind is ASKED_LANE:
            taints = [self._taints.get(value) for value in op.operands]
            if kind in taint.SHUFFLES:
                tainted = self._origins.shuffled(op, at, operands[1], taints)
            elif kind is ASKED_LANE:
                tainted = self._origins.asked(op, at, operands[1], taints)
            elif any(each is not None for each in taints):
                tainted = taint.derived(op, at, operands, taints)
        if kind is OVERFLOWS and tainted is not None:
            # The value may yet be discarded, and its size is an accident.
            results, tainted = [results[0] & (tainted == 0)], None
        self._set(op.results, [(result, tainted) for result in results])

    def _position(self, op: Op, active: Lanes) -> None:
        self._values[op.result] = self._batch.position(op.attribute).astype(op.result.type.numpy)

    def _branch(self, op: Op, active: Lanes) -> None:
        self._use(op, op.operands, active)
        condition = self._values[op.operands[0]]
        masks = active & condition, active & ~condition
        pairs = zip(op.regions, masks, strict=True)
        runs = [
            functools.partial(self._block, region, mask) for region, mask in pairs if mask.any()
        ]
        concurrent = len(runs) > 1 and is_role(op)
        sides = self._tiles.turns.together(runs) if concurrent else [run() for run in runs]
        self._set(op.results, sides[0] if len(sides) == 1 else _merged(condition, *sides))

    def _count(self, op: Op, active: Lanes) -> None:
        self._use(op, op.operands[:3], active)
        (body,), (counter, stop, step) = op.regions, (self._values[v] for v in op.operands[:3])
        trips, carried = _trips(counter, stop, step), self._get(op.operands[3:])
        running, everyone = active, np.count_nonzero(active)
        for trip in itertools.count():
            running = running & (trips > trip)
            if not (count := np.count_nonzero(running)):
                break
            self._set(body.arguments, [(counter, None), *carried])
            (go, _), *following = self._block(body, running)
            self._use(op, body.yields[:1], running)
            carried = following if count == everyone else _merged(running, following, carried)
            running, counter = running & go, counter + step
        self._set(op.results, carried)

    def _loop(self, op: Op, active: Lanes) -> None:
        (body,), carried, waits = op.regions, self._get(op.operands), may_wait(op)
        results: list[_State] | None = None
        while active.any():
            self._set(body.arguments, carried)
            changes, before = self._changes, carried
            (go, _), *rest = self._block(body, active)
            self._use(op, body.yields[:1], active)
            carried, outputs = rest[: len(carried)], rest[len(carried) :]
            if (leaving := active & ~go).any():
                results = outputs if results is None else _merged(leaving, outputs, results)
                active = active & go
            elif self._promise is not None and not any(map(is_cube_barrier, op.walk())):
                raise self._promise
            elif waits and changes == self._changes:
                pairs = zip(before, carried, strict=True)
                if not any((active & (_bits(a) != _bits(b))).any() for (a, _), (b, _) in pairs):
                    raise self._reports.deadlock(op, self._unit(active))
        self._set(op.results, results or [])

    def _access(self, op: Op, active: Lanes) -> None:
        array, batch = self._memory[op.operands[0]], self._batch
        offset, predicate, *data = (self._values[value] for value in op.operands[1:])
        taken, places = active & predicate, array.base + offset
        self._use(op, op.operands[2:3], active)
        self._use(op, op.operands[1:2] if array.shadow is None else op.operands[1:], taken)
        atomic = op.attribute if isinstance(op.attribute, Atomic) else None
        if array.shadow is not None and taken.any():
            elements, units = batch.spread(places)[taken], batch.numbers[taken]
            mode = Mode.WRITE if data else Mode.READ
            if atomic is not None:
                mode = Mode.ATOMIC_WRITE if data else Mode.ATOMIC_READ
            # After a fault no race would be reported, and the launch should still finish.
            for k in () if self._first else range(1 if atomic else op.detail(int)):
                self._memory.watch(op, mode, elements + k, units, op.operands[0])
        at = Evaluation(op.operands[0].memory.element, op.attribute, active)
        evaluate = op.kind.reference
        assert evaluate is not None
        found = evaluate(at, array.data, places, predicate, *data)
        results = [found] if isinstance(found, np.ndarray) else found
        taints: Iterable[Taint] = [None] * len(results)
        stored = [self._taints.get(value) for value in op.operands[3:]]
        if array.shadow is None and array.taints is None and any(t is not None for t in stored):
            array.taints = np.zeros(len(array.data), np.int64)
        if array.taints is not None:
            taints = evaluate(at, array.taints, places, predicate, *map(taint.dense, stored))
        self._set(op.results, zip(results, taints, strict=True))
        if atomic is None:
            self._changes += bool(data)
        elif taken.any():
            self._after_atomic(op, atomic, taken, elements, units)

    def _after_atomic(
        self, op: Op, atomic: Atomic, taken: Lanes, elements: Lanes, units: Lanes
    ) -> None:
        array, old = self._memory[op.operands[0]], _bits(self._values[op.result])
        self._changes += bool((_bits(array.data[elements]) != old[taken]).any())
        if self._ordering.synchronises(atomic):
            wrote = np.full(len(units), atomic.kind is not AtomicKind.LOAD)
            if atomic.kind is AtomicKind.CAS:
                wrote = (old == _bits(self._values[op.operands[3]]))[taken]
            # A shared array is another one in each batch; overlapping tensors are the same.
            home = None if array.written is None else (op.operands[0], self._batch.first)
            places = [(home, place) for place in ((elements + 1) * old.itemsize).tolist()]
            self._ordering.communicate(atomic, places, units, wrote)

    def _barrier(self, op: Op, active: Lanes) -> None:
        if op.attribute is Scope.PLANE:
            self._ordering.sync_planes(active)
            return
        if isinstance(op.attribute, Group):
            self._ordering.sync_group(active)
            return
        absent = self._batch.exists & ~active & active.any(axis=(1, 2), keepdims=True)
        if absent.any():
            present = active & absent.any(axis=(1, 2), keepdims=True)
            promise, self._promise = self._promise, None
            raise self._reports.missed_barrier(op, self._unit(present), self._unit(absent), promise)
        self._ordering.sync_cubes(active)

    def _meet(self, op: Op, active: Lanes) -> None:
        """It is known that all come, unless a promise was false."""
        self._use(op, op.operands, active)
        if self._promise is not None:
            raise self._promise

    def _on_tiles(self, op: Op, active: Lanes) -> None:
        self._use(op, op.operands, active)
        self._set(op.results, [(result, None) for result in self._of_tiles[op.kind](op, active)])

    def _fault(self, op: Op, active: Lanes) -> None:
        self._use(op, op.operands[:1], active)
        condition, batch = self._values[op.operands[0]], self._batch
        if not condition.any() or not (faulting := active & condition).any():
            return
        place = batch.first_of(faulting)
        words = [int(batch.spread(self._values[value])[place]) for value in op.operands[1:]]
        error = self._faults.error(op.detail(int), words)
        if op.operands[0].made_by(OVERFLOWS):
            raise self._reports.overflow(error, self._unit(faulting))
        self._keep(error)

    def _assume_uniform(self, op: Op, active: Lanes) -> None:
        self._use(op, op.operands, active)
        self._compute(op, active)
        batch, cubes = self._batch, len(active)
        values = batch.spread(self._values[op.result]).reshape(cubes, -1)
        present, numbers = active.reshape(cubes, -1), batch.numbers.reshape(cubes, -1)
        leaders = present.argmax(axis=1)
        differs = present & (_bits(values) != _bits(values)[np.arange(cubes), leaders, None])
        if self._promise is None and differs.any():
            cube, other = np.argwhere(differs)[0]
            sides = [(int(numbers[cube, k]), values[cube, k]) for k in (leaders[cube], other)]
            self._promise = self._reports.not_uniform(op, *sides)

    def _breakpoint(self, op: Op, active: Lanes) -> None:
        from cubelet.devices.check.debugger import interact  # Importing pdb is slow.

        stop, batch = op.detail(Stop), self._batch
        assert op.span is not None
        for place in map(tuple, np.argwhere(active)):
            if not self._stopping:
                break
            values = [
                batch.spread(self._values[value])[place]
                if value.type.is_scalar
                else (self._memory[value].data, int(batch.spread(self._memory[value].base)[place]))
                for value in op.operands
            ]
            unit = self._reports.unit(int(batch.numbers[place]))
            self._stopping = interact(
                stop, op.span, unit, stop.variables(values), stop.positions(values)
            )
