"""The IR as text. The text determines the generated code, so it also keys the disk cache."""

from __future__ import annotations

import hashlib
import math

from cubelet.ir import ops
from cubelet.ir.nodes import TRUE, Block, Const, Function, Op, Param, Storage, Undefined, Value


def to_text(function: Function, *, lines: bool = False) -> str:
    """`lines` adds each operation's place in the source."""
    return _Printer(lines).function(function)


class _Printer:
    def __init__(self, lines: bool) -> None:
        self.lines = lines
        self.names: dict[Value, str] = {}
        self.counts: dict[str, int] = {}
        self.text: list[str] = []

    def function(self, function: Function) -> str:
        grid = function.grid
        self.text.append(f"kernel {function.name}(")
        self.text += [f"    {self.param(param)}," for param in function.params]
        extents = self.uses(list(grid.extents))
        shape = (
            f"over({extents})" if grid.cube_dim is None else f"cubes({extents}) of {grid.cube_dim}"
        )
        options = " fast_math" if function.fast_math else ""
        options += f" residents={function.residents}" if function.residents else ""
        self.text.append(f") {shape} plane_dim={grid.plane_dim} index={grid.index}{options}:")
        for storage in function.storage():
            content = f" {hashlib.sha256(storage.data).hexdigest()}" if storage.data else ""
            content += f" aligned to {storage.alignment}" if storage.alignment > 16 else ""
            self.text.append(f"    {self.declare([storage])} = storage {storage.count}{content}")
        self.block(function.body, "    ")
        return "\n".join(self.text) + "\n"

    def param(self, param: Param) -> str:
        text, type = self.declare([param]), param.type
        if type.is_integer and (param.low, param.high) != (type.lowest, type.highest):
            text += f" in {param.low}..{param.high}"
        text += "" if param.group is None else f" group {param.group}"
        return text + (f" multiple of {param.multiple}" if param.multiple != 1 else "")

    def use(self, value: Value) -> str:
        if isinstance(value, Const):
            if value.type.is_float and math.isnan(value.number):
                return f"nan({value.bits:#x}):{value.type}"
            return str(value.number).lower() + (f":{value.type}" if value.type.bits > 1 else "")
        if isinstance(value, Undefined):
            return "undefined"
        if value not in self.names:
            stem = value.name or (value.memory.space.value if isinstance(value, Storage) else "")
            count = self.counts[stem] = self.counts.get(stem, -1) + 1
            self.names[value] = f"%{stem}#{count}" if stem and count else f"%{stem or count}"
        return self.names[value]

    def uses(self, values: list[Value]) -> str:
        return ", ".join(map(self.use, values))

    def declare(self, values: list[Value]) -> str:
        return ", ".join(f"{self.use(value)}: {value.type}" for value in values)

    def block(self, block: Block, indent: str) -> None:
        for op in block.ops:
            self.op(op, indent)
        if block.yields:
            self.text.append(f"{indent}yield {self.uses(block.yields)}")

    def op(self, op: Op, indent: str) -> None:
        line = indent + (f"{self.declare(op.results)} = " if op.results else "") + op.kind.name
        operands = op.operands
        if op.attribute is not None and op.kind not in (ops.LOAD, ops.STORE):
            line += f"<{op.attribute}>"
        if op.kind in (ops.LOAD, ops.STORE, ops.ATOMIC):
            line += f" {self.use(operands[0])}[{self.use(operands[1])}]"
            line += f", {self.uses(operands[3:])}" if operands[3:] else ""
            line += "" if operands[2] is TRUE else f" if {self.use(operands[2])}"
        elif op.kind is ops.FOR:
            counter, *carried = op.regions[0].arguments
            line += f" {self.declare([counter])} in range({self.uses(operands[:3])})"
            line += self.carried(carried, operands[3:])
        elif op.kind is ops.LOOP:
            line += self.carried(op.regions[0].arguments, operands)
        elif operands:
            line += f" {self.uses(operands)}"
        line += ":" if op.regions else ""
        if self.lines and op.span is not None:
            line += f"  # line {op.span.visible()[0].line}"
        self.text.append(line)
        for k, region in enumerate(op.regions):
            if k and (region.ops or region.yields):
                self.text.append(f"{indent}else:")
            self.block(region, indent + "    ")

    def carried(self, arguments: list[Value], first: list[Value]) -> str:
        pairs = [
            f"{self.declare([a])} = {self.use(v)}" for a, v in zip(arguments, first, strict=True)
        ]
        return f" with {', '.join(pairs)}" if pairs else ""
