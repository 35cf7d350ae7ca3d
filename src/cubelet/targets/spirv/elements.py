"""Writes a function of a fragment's elements as a SPIR-V function, which the driver applies."""

from __future__ import annotations

from collections.abc import Callable

from cubelet.errors import CompileError
from cubelet.ir import nodes
from cubelet.ir.fragments import COLLECT, ELEMENTS, FOLD, fragment_of
from cubelet.ir.nodes import Block, Effect, Storage, Value
from cubelet.ir.types import Space
from cubelet.targets.spirv.grammar import Capability, CooperativeMatrixReduce, Op
from cubelet.targets.spirv.matrices import SECOND_VERSION
from cubelet.targets.spirv.memory import Memory
from cubelet.targets.spirv.module import Module


class _Captures(dict[Value, int]):
    """The ids inside a function. Each value from outside becomes a parameter when it is used."""

    def __init__(self, outer: dict[Value, int], module: Module) -> None:
        self.outer, self.module = outer, module
        self.taken: list[Value] = []

    def __missing__(self, value: Value) -> int:
        if isinstance(value, Storage) and value.memory.space is not Space.CONSTANT:
            return self.outer[value]
        self.taken.append(value)
        return self.setdefault(value, self.module.new_id())


def apply(memory: Memory, op: nodes.Op, write_block: Callable[[Block], None]) -> list[int]:
    """`op` is the branch that holds the function."""
    values, module, opening = memory.values, memory.module, op.operands[0].op
    assert opening is not None
    (body, never), first = op.regions, fragment_of(opening.operands[0])
    # Every operand is passed with the first one's type, and each function puts that right.
    element, matrix, outer = values.type(first.element), values.type(first), values.ids
    count = 2 if opening.kind is FOLD else len(opening.operands)
    own = [values.integer_type()] * 2 * (opening.kind is not FOLD) + [element] * count
    collected = next((each for each in body.ops if each.kind is COLLECT), None)
    plain, inner = Block(), _Captures(outer, module)
    plain.ops = [each for each in body.ops if each.kind not in (ELEMENTS, COLLECT)]
    _refuse_plane_operations(plain)

    def retyped(id: int, source: int, target: int) -> int:
        return id if source == target else module.value(Op.Bitcast, target, id)

    def write() -> list[tuple[int, int]]:
        values.ids, parameters = inner, [(type, module.new_id()) for type in own]
        for each in (each for each in body.ops if each.kind is ELEMENTS):
            for result, (type, id) in zip(each.results, parameters, strict=True):
                inner[result] = retyped(id, type, values.type(result.type))
        write_block(plain)
        given = parameters[-count][1]
        if collected is not None:
            value = collected.operands[0]
            given = retyped(values[value], values.type(value.type), element)
        module.do(Op.ReturnValue, given)
        values.ids = outer
        return parameters + [
            (values.type(v.type) if v.type.is_scalar else memory.address_type(), inner[v])
            for v in inner.taken
        ]

    function = module.function(element, write)
    result = matrix if collected is None else values.type(collected.result.type)
    head, *rest = (retyped(values[v], values.type(v.type), matrix) for v in opening.operands)
    if opening.kind is FOLD:
        module.require(Capability.CooperativeMatrixReductionsNV, SECOND_VERSION)
        row = CooperativeMatrixReduce.Row
        made = module.value(Op.CooperativeMatrixReduceNV, result, head, row, function)
    else:
        module.require(Capability.CooperativeMatrixPerElementOperationsNV, SECOND_VERSION)
        operands = head, function, *rest, *(values[value] for value in inner.taken)
        made = module.value(Op.CooperativeMatrixPerElementOpNV, matrix, *operands)
        made = retyped(made, matrix, result)
    # A function has no other results, so flags such as that of a fault stay as they were.
    return [
        made if ours.made_by(COLLECT) else values[other]
        for ours, other in zip(body.yields, never.yields, strict=True)
    ]


def _refuse_plane_operations(block: Block) -> None:
    for op in block.walk():
        if op.kind.effects & (Effect.CONVERGENT | Effect.BARRIER):
            raise CompileError(
                "a function given to map cannot work with other units",
                "compute this before the call of map",
                op.span,
            )
