"""One cube's code: a loop over its planes, split at each barrier.

Control flow around barriers is cube-uniform, so it stays outside those loops. A value that
crosses from one to another is computed again if it depends only on positions, and otherwise
goes through a slot in the frame. A role is the same over some of the planes, as a coroutine.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cubelet.ir import ops
from cubelet.ir.attributes import LoopNote
from cubelet.ir.nodes import Block, Global, Op, Undefined, Value
from cubelet.ir.queries import carried, is_cube_barrier, is_group_barrier, is_role, outputs, writes
from cubelet.ir.tiles import WAIT, Group
from cubelet.passes.uniformity import Level, Uniformity
from cubelet.targets.llvm import control
from cubelet.targets.llvm.lanes import Binding, Lanes
from cubelet.targets.llvm.signals import Scheduler, has_ended
from cubelet.targets.llvm.stopping import may_run_long
from cubelet.targets.llvm.text import Lines, Operand, number, numbers, zero

_RECOMPUTE_DEPTH = 6
# A lockstep loop whose planes have this few operations between them is written out for each.
_UNROLL_UP_TO = 256


@dataclass(frozen=True)
class _Slot:
    pointer: Operand
    form: Operand
    per_plane: bool


@dataclass(frozen=True, eq=False)
class _Region:
    plane: Operand
    head: Lines


# A value, and the result or argument whose slot it is to be put in.
_Move = tuple[Value, Value]


def emit_cube(lanes: Lanes) -> None:
    _Cube(lanes).block(lanes.function.body, [])


class _Cube:
    def __init__(self, lanes: Lanes) -> None:
        self.lanes, self.writer, self.grid = lanes, lanes.writer, lanes.function.grid
        self.levels = Uniformity(lanes.function) if self.grid.planes > 1 else None
        self.splits: set[Op] = set()
        if self.grid.planes > 1:
            self.find_splits(lanes.function.body)
        self.slots: dict[Value, _Slot] = {}
        self.unrolled = False
        self.active = range(self.grid.planes)
        self.scheduler: Scheduler | None = None
        roles = (op for op in lanes.function.body.walk() if is_role(op))
        self.in_roles = {r for role in roles for op in role.walk() for r in op.regions}
        self.definitions: dict[Value, Binding] = {}
        lanes.fetch, lanes.planes_share_locals = self.fetch, not self.splits

    def find_splits(self, block: Block) -> bool:
        """Note the barriers and lockstep loops, and the operations that contain them."""
        before = len(self.splits)
        for op in block.ops:
            inside = [self.find_splits(region) for region in op.regions]
            waits = is_cube_barrier(op) or is_group_barrier(op) or op.kind is WAIT
            if any(inside) or waits or is_role(op) or op.attribute is LoopNote.LOCKSTEP:
                self.splits.add(op)
        return len(self.splits) > before

    def uniform(self, value: Value) -> bool:
        """Whether one copy of it serves the whole cube."""
        alike = self.levels is not None and self.levels[value] is Level.CUBE
        return alike and value.block not in self.in_roles

    def slot(self, value: Value) -> _Slot:
        if value not in self.slots:
            form, per_plane = self.lanes.form(value), not self.uniform(value)
            nbytes = value.type.size * max(form.lanes, 1) * (self.grid.planes if per_plane else 1)
            self.slots[value] = _Slot(self.lanes.allocate(nbytes, zeroed=True), form, per_plane)
        return self.slots[value]

    def address(self, slot: _Slot, region: object) -> Operand:
        if not slot.per_plane:
            return slot.pointer
        # Outside its loops over planes a role needs only values that all of them have.
        plane = region.plane if isinstance(region, _Region) else number(self.active[0])
        return self.writer.offset(slot.form.type, slot.pointer, plane)

    def fetch(self, value: Value) -> Binding:
        """A value that was not made in the loop over planes now being emitted."""
        lanes, writer, region = self.lanes, self.writer, self.lanes.region
        with writer.at(region.head if isinstance(region, _Region) else writer.lines):
            if value.op is not None and region is not None and self.recomputable(value):
                for source in value.op.operands:
                    lanes.held(source)
                control.emit(lanes, value.op)
                return lanes.bindings[value]
            if value not in self.slots:
                made = self.definitions[value]
                with writer.at(made.tail):
                    writer.store(made.operand, self.address(self.slot(value), made.region))
            slot = self.slots[value]
            operand = writer.load(slot.form, self.address(slot, region))
            # Outside the loops this place may not dominate later uses, so it is not remembered.
            return (
                lanes.bind(value, operand) if region else Binding(operand, writer.reserve(), None)
            )

    def recomputable(self, value: Value, depth: int = 0) -> bool:
        binding, op = self.lanes.bindings.get(value), value.op
        if isinstance(value, Global) or (binding is not None and binding.region is None):
            return True
        if op is None or not (op.kind.pure and op.kind.cheap) or depth > _RECOMPUTE_DEPTH:
            return False
        return all(self.recomputable(operand, depth + 1) for operand in op.operands)

    def block(
        self, block: Block, moves: Sequence[_Move], decides: Value | None = None
    ) -> Operand | None:
        """Emit a cube-uniform block, and give the value of `decides` from before the moves."""
        run: list[Op] = []
        for op in block.ops:
            if op not in self.splits:
                run.append(op)
                continue
            entering = (
                [(first, argument) for argument, first, _ in carried(op)]
                if op.kind is ops.LOOP
                else []
            )
            self.run(run, entering)
            run = [op] * (op.kind is WAIT)
            if op.kind is WAIT and self.scheduler is not None:
                self.scheduler.wait_until(
                    functools.partial(has_ended, self.lanes, op), may_starve=True
                )
            elif is_role(op):
                self.roles(op)
            elif op.regions:
                (self.loop if op.kind is ops.LOOP else self.branch)(op)
        return self.run(run, moves, decides)

    def run(
        self, run: Sequence[Op], moves: Sequence[_Move], decides: Value | None = None
    ) -> Operand | None:
        lanes, writer = self.lanes, self.writer
        inside: list[Op] = []
        made: set[Value] = set()
        written = False
        for op in run:
            # What the whole cube agrees on is done once, before any plane starts.
            movable = op.kind.pure or (op.kind is ops.LOAD and not written)
            if movable and self.uniform(op.result) and made.isdisjoint(op.operands):
                control.emit(lanes, op)
            else:
                written = written or writes(op)
                inside.append(op)
                made.update(op.results)
        stores = [
            (value, self.slot(home)) for value, home in moves if not isinstance(value, Undefined)
        ]
        if inside or any(slot.per_plane for _, slot in stores):
            for plane in range(self.grid.planes) if self.unrolled else [None]:
                with self.planes(plane) as region:
                    self.plane(inside, stores, region)
        decision = None if decides is None else lanes.held(decides)
        for operand, slot in [
            (lanes.held(value), slot) for value, slot in stores if not slot.per_plane
        ]:
            writer.store(operand, slot.pointer)
        return decision

    def plane(self, run: Sequence[Op], stores: list[tuple[Value, _Slot]], region: _Region) -> None:
        lanes = self.lanes
        for op in run:
            control.emit(lanes, op)
            for result in () if op.kind.pure else filter(self.uniform, op.results):
                self.agree(result, region)
            self.definitions.update({result: lanes.bindings[result] for result in op.results})
        # Whatever the loop reads from slots it has read at its head, so these are safe.
        for value, slot in stores:
            if slot.per_plane:
                self.writer.store(lanes.shaped(value, slot.form), self.address(slot, region))

    def agree(self, value: Value, region: _Region) -> None:
        """Give every plane the first one's value.

        A race or a false promise could make them differ, and a check that one plane has passed
        would then vouch for another's index.
        """
        if self.splits:
            writer, slot = self.writer, self.slot(value)
            first = writer.compare("icmp eq", region.plane, zero(region.plane))
            agreed = writer.select(
                first, self.lanes.held(value), writer.load(slot.form, slot.pointer)
            )
            writer.store(agreed, slot.pointer)
            self.lanes.bind(value, agreed)

    @contextlib.contextmanager
    def planes(self, only: int | None) -> Iterator[_Region]:
        lanes, writer, first = self.lanes, self.writer, zero(self.lanes.plane)
        active = self.active
        with (
            writer.counting(first.like(active.start), first.like(active.stop))
            if len(active) > 1 and only is None
            else contextlib.nullcontext(first.like(only or active.start)) as plane
        ):
            if self.grid.units % lanes.count:
                units = lanes.splat(writer.binary("mul", plane, plane.like(lanes.count)))
                units = writer.binary("add", units, numbers(range(lanes.count), plane.element))
                lanes.mask = writer.compare("icmp slt", units, units.like(self.grid.units))
            lanes.plane, lanes.region = plane, (region := _Region(plane, writer.reserve()))
            yield region
            lanes.plane, lanes.region, lanes.mask = first, None, None

    def receive(self, values: Sequence[Value]) -> None:
        for value in filter(self.uniform, values):
            slot = self.slot(value)
            self.lanes.bind(value, self.writer.load(slot.form, slot.pointer))

    def roles(self, op: Op) -> None:
        outer, active, test = self.scheduler, self.active, op.operands[0].op
        assert test is not None
        group, scheduler = test.detail(Group), outer or Scheduler(self.lanes)
        end = group.first + group.planes
        for result in op.results:
            self.slot(result)

        def side(region: Block, planes: range) -> None:
            self.active = planes
            if planes:
                self.block(region, list(zip(region.yields, op.results, strict=True)))

        self.scheduler = scheduler
        scheduler.together(
            lambda: side(op.regions[0], range(group.first, end)),
            lambda: side(op.regions[1], range(end, self.grid.planes)),
        )
        self.scheduler, self.active = outer, active
        if outer is None:
            scheduler.finish()

    def branch(self, op: Op) -> None:
        writer = self.writer
        labels, after = [writer.label("then"), writer.label("else")], writer.label("after")
        for result in op.results:
            self.slot(result)
        writer.branch(self.lanes.held(op.operands[0]), *labels)
        for label, region in zip(labels, op.regions, strict=True):
            writer.start(label)
            self.block(region, list(zip(region.yields, op.results, strict=True)))
            writer.jump(after)
        writer.start(after)
        self.receive(op.results)

    def loop(self, op: Op) -> None:
        writer, (body,) = self.writer, op.regions
        small = sum(1 for _ in body.walk()) * self.grid.planes <= _UNROLL_UP_TO
        unroll = op.attribute is LoopNote.LOCKSTEP and small and self.splits.isdisjoint(body.ops)
        entered = {argument: self.slot(argument) for argument in body.arguments}
        for argument in body.arguments if unroll else ():
            # Only constants index this second slot, so LLVM keeps it in registers.
            del self.slots[argument]
            self.copy(entered[argument], self.slot(argument))
        moves = [(following, argument) for argument, _, following in carried(op)]
        homes = dict(moves)
        for value, result in zip(outputs(op), op.results, strict=True):
            home = entered[homes[value]] if value in homes else None
            wanted = self.lanes.form(result), not self.uniform(result)
            if home and (home.form, home.per_plane) == wanted:
                self.slots[result] = home
            else:
                moves.append((value, result))
                self.slot(result)
        head, after = writer.label("loop"), writer.label("after")
        writer.jump(head)
        writer.start(head)
        if may_run_long(op):
            self.lanes.stopping.look()
        self.receive(body.arguments)
        self.unrolled = unroll
        again = self.block(body, moves, body.yields[0])
        self.unrolled = False
        assert again is not None
        writer.branch(again, head, after)
        writer.start(after)
        for argument in body.arguments if unroll else ():
            self.copy(self.slots[argument], entered[argument])
        self.receive(op.results)

    def copy(self, source: _Slot, target: _Slot) -> None:
        writer, form = self.writer, source.form
        for plane in map(number, range(self.grid.planes if source.per_plane else 1)):
            value = writer.load(form, writer.offset(form.type, source.pointer, plane))
            writer.store(value, writer.offset(form.type, target.pointer, plane))
