"""One plane's code. Uniform branches stay branches; divergent ones run under masks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cubelet.ir import ops
from cubelet.ir.attributes import Position
from cubelet.ir.nodes import Block, Op, Operation, Undefined, Value
from cubelet.ir.queries import carried, outputs
from cubelet.targets.llvm import arithmetic, guessing, memory, planes, signals
from cubelet.targets.llvm.lanes import Lanes
from cubelet.targets.llvm.stopping import may_run_long
from cubelet.targets.llvm.text import Operand, Phi, zero


def emit(lanes: Lanes, op: Op) -> None:
    rule = _RULES.get(op.kind, _pure)
    for result, operand in zip(op.results, rule(lanes, op), strict=True):
        lanes.bind(result, operand)


def _body(lanes: Lanes, block: Block) -> None:
    for op in block.ops:
        emit(lanes, op)


def _pure(lanes: Lanes, op: Op) -> list[Operand]:
    like = lanes.form(op.result)
    if (
        op.kind is ops.CAST
        and lanes.strides[op.result]
        and op.result.type.bits > op.operands[0].type.bits
    ):
        # Lane 0 may be inactive and below zero, even in an unsigned type.
        return [lanes.writer.convert("sext", lanes.held(op.operands[0]), like)]
    if guessing.may_share_quotient(lanes, op):
        return [guessing.divide(lanes, op)]
    operands = [lanes.shaped(value, like) for value in op.operands]
    return [arithmetic.spell(lanes.writer, op, operands)]


def _position(lanes: Lanes, op: Op) -> list[Operand]:
    if op.attribute is Position.UNIT:
        return [lanes.writer.binary("mul", lanes.plane, lanes.plane.like(lanes.count))]
    known = {
        Position.CUBE: lanes.cube,
        Position.PLANE: lanes.plane,
        Position.LANE: zero(lanes.plane),
    }
    return [known[op.detail(Position)]]


def _if(lanes: Lanes, op: Op) -> list[Operand]:
    writer, forms = lanes.writer, [lanes.form(result) for result in op.results]
    if lanes.strides.diverges(op):
        return _masked_if(lanes, op, forms)
    labels, after = [writer.label("then"), writer.label("else")], writer.label("after")
    writer.branch(lanes.held(op.operands[0]), *labels)
    incoming = []
    for label, region in zip(labels, op.regions, strict=True):
        writer.start(label)
        _body(lanes, region)
        values = [
            lanes.shaped(value, form) for value, form in zip(region.yields, forms, strict=True)
        ]
        incoming.append((values, writer.jump(after)))
    writer.start(after)
    return writer.merge(incoming)


def _masked_if(lanes: Lanes, op: Op, forms: list[Operand]) -> list[Operand]:
    writer, outer, condition = lanes.writer, lanes.mask, lanes.vector(op.operands[0])
    sides = []
    for region in op.regions:
        if region.ops:
            taken = (
                condition
                if region is op.regions[0]
                else writer.binary("xor", condition, condition.like(1))
            )
            lanes.mask = lanes.restrict(taken)
            label, after = writer.label("masked"), writer.label("after")
            skipped = writer.branch(lanes.any(lanes.mask), label, after)
            writer.start(label)
            _body(lanes, region)
            lanes.mask = outer
        values = [
            lanes.shaped(value, form) for value, form in zip(region.yields, forms, strict=True)
        ]
        if region.ops:
            ran = writer.jump(after)
            writer.start(after)
            inner = [k for k, value in enumerate(region.yields) if value.block is region]
            made = [values[k] for k in inner]
            for k, phi in zip(
                inner, writer.merge([(made, ran), ([*map(zero, made)], skipped)]), strict=True
            ):
                values[k] = phi
        sides.append(values)
    results = []
    for then, otherwise, a, b in zip(
        *(region.yields for region in op.regions), *sides, strict=True
    ):
        one_sided = (
            a if isinstance(otherwise, Undefined) else b if isinstance(then, Undefined) else None
        )
        results.append(one_sided or writer.select(condition, a, b))
    return results


def _carried_mask(lanes: Lanes, condition: Value, block: Block, depth: int = 3) -> Operand:
    """Without mask registers, LLVM would pack wide masks in bytes to combine them, and unpack."""
    op, writer = condition.op, lanes.writer
    wide = lanes.count > lanes.machine.lanes and not lanes.machine.cheap_masks
    if not (wide and depth and op and condition.block is block and op.kind in (ops.AND, ops.OR)):
        return lanes.to_carried(lanes.vector(condition))
    sides = [writer.fenced(_carried_mask(lanes, side, block, depth - 1)) for side in op.operands]
    return writer.binary("and" if op.kind is ops.AND else "or", *sides)


def _loop(lanes: Lanes, op: Op) -> list[Operand]:
    """Lanes that have left go on computing whatever they do; their results are kept aside."""
    writer, (body,), outer = lanes.writer, op.regions, lanes.mask
    diverges, pairs = lanes.strides.diverges(op), carried(op)
    first = [lanes.shaped(value, lanes.form(argument)) for argument, value, _ in pairs]
    if diverges:
        first += [
            lanes.to_carried(lanes.everyone()),
            *(zero(lanes.form(result)) for result in op.results),
        ]
    head, after = writer.label("loop"), writer.label("after")
    before = writer.jump(head)
    writer.start(head)
    phis = [Phi(writer, operand) for operand in first]
    for (argument, _, _), phi in zip(pairs, phis, strict=False):
        lanes.bind(argument, phi.value)
    if may_run_long(op):
        lanes.stopping.look()
    if diverges:
        lanes.mask = lanes.from_carried(phis[len(pairs)].value)
    _body(lanes, body)
    following = [lanes.shaped(value, lanes.form(argument)) for argument, _, value in pairs]
    results = _shaped(lanes, outputs(op), op.results)
    if diverges:
        kept = (phi.value for phi in phis[len(pairs) + 1 :])
        results = [
            writer.select(lanes.everyone(), new, old)
            for new, old in zip(results, kept, strict=True)
        ]
        go = _carried_mask(lanes, body.yields[0], body)
        staying = writer.binary("and", phis[len(pairs)].value, go)
        following += [staying, *results]
    latch = writer.branch(
        lanes.any(staying) if diverges else lanes.held(body.yields[0]), head, after
    )
    for phi, start, value in zip(phis, first, following, strict=True):
        phi.add(start, before)
        phi.add(value, latch)
    writer.start(after)
    lanes.mask = outer
    return results


def _shaped(lanes: Lanes, values: Sequence[Value], likes: Sequence[Value]) -> list[Operand]:
    return [
        lanes.shaped(value, lanes.form(like)) for value, like in zip(values, likes, strict=True)
    ]


_RULES: dict[Operation, Callable[[Lanes, Op], list[Operand]]] = {
    **planes.RULES,
    **signals.RULES,
    ops.POSITION: _position,
    ops.IF: _if,
    ops.LOOP: _loop,
    ops.LOAD: memory.load,
    ops.STORE: memory.store,
    ops.ATOMIC: memory.atomic,
    ops.PREFETCH: memory.prefetch,
    ops.FAULT: memory.fault,
    # A plane's lanes are in step already, and a cube of one plane has nothing to wait for.
    ops.BARRIER: lambda lanes, op: [],
}
