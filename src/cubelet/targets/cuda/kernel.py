"""Writes a kernel's source: its arguments, its positions and its entry point."""

from __future__ import annotations

from cubelet.errors import LaunchError
from cubelet.ir import ops
from cubelet.ir.attributes import Position
from cubelet.ir.nodes import Function, Op, Param
from cubelet.ir.products import GROUP_PRODUCT
from cubelet.ir.tiles import COPY_TILE, IN_ROLE, STORE_TILE, Group
from cubelet.ir.types import I32
from cubelet.targets.cuda import arithmetic, header, pairs
from cubelet.targets.cuda.memory import Memory, stored
from cubelet.targets.cuda.planes import LANE, PlanarValues
from cubelet.targets.cuda.products import Products
from cubelet.targets.cuda.profile import APPROXIMATE, NATIVE, PLANE_DIM, Profile
from cubelet.targets.cuda.roles import register_moves
from cubelet.targets.cuda.tensor_maps import MAP_ALIGNMENT, MAP_BYTES
from cubelet.targets.cuda.tiles import Tiles
from cubelet.targets.cuda.values import INLINE, TYPES
from cubelet.targets.target import ArgumentLayout

_MOST_ARGUMENT_BYTES = 32760
_POSITIONS: dict[object, str] = {
    Position.CUBE: "blockIdx.x",
    Position.UNIT: "threadIdx.x",
    Position.PLANE: f"threadIdx.x / {PLANE_DIM}",
    Position.LANE: LANE,
}


_COLLECTIVE = (IN_ROLE, GROUP_PRODUCT, COPY_TILE, STORE_TILE)
_ROUGH_EXP2 = f"""\
{INLINE} f32 rough_exp2(f32 a) {{
    f32 r;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(a));
    return r;
}}"""


def _in_role(op: Op, plane: str) -> str:
    group = op.detail(Group)
    return f"u32({plane}) - {group.first} < {group.planes}"


def _declaration(param: Param) -> str:
    return str(param.type) if param.type.is_scalar else f"{stored(param.memory.element)}*"


class KernelWriter:
    """The function's parameters start with the header. A cube is a block along x alone."""

    def __init__(self, function: Function, profile: Profile) -> None:
        self.function = function
        self.values = values = PlanarValues(function)
        self.memory = Memory(values)
        self.entry = values.names.fresh(function.name)
        self.tiles = Tiles(values, function, profile)
        values.before_barrier = self.tiles.publish
        values.openings = register_moves(function) if profile.version == 90 else {}
        values.spellings |= self.tiles.spellings() | Products(values, function).spellings()
        values.spellings[IN_ROLE] = _in_role
        # The compiler gives such a kernel's uniform registers only what it can see is uniform.
        self._plane = _POSITIONS[Position.PLANE]
        self._collective = any(op.kind in _COLLECTIVE for op in function.body.walk())
        values.spellings |= arithmetic.spellings(values, function) | self.memory.spellings()
        values.spellings[ops.POSITION] = self._position
        maths = NATIVE | APPROXIMATE if function.fast_math else NATIVE
        for kind in {op.kind for op in function.body.walk() if op.kind.name in maths}:
            values.spellings[kind] = maths[kind.name]
            values.require(*[_ROUGH_EXP2] * ("rough_exp2" in maths[kind.name]))

    @property
    def argument_bytes(self) -> int:
        """Any tensor maps come last."""
        maps, size = len(self.tiles.maps), ArgumentLayout(self.function.params).size
        return size + -size % (MAP_ALIGNMENT if maps else 8) + maps * MAP_BYTES

    def _check_arguments(self) -> None:
        if self.argument_bytes > _MOST_ARGUMENT_BYTES:
            raise LaunchError(
                f"the kernel's arguments take {self.argument_bytes} bytes, "
                f"but this device allows {_MOST_ARGUMENT_BYTES}",
                "pass the numbers in a tensor",
            )

    def write(self) -> str:
        function, values = self.function, self.values
        members = {param: values.names.fresh(param.name) for param in function.params}
        values.texts.update({param: f"in.{name}" for param, name in members.items()})
        residents = 1 if values.openings else function.residents
        bounds = f"__launch_bounds__({function.grid.units}{f', {residents}' * bool(residents)})"
        bounds += f" {pairs.ATTRIBUTE}" * bool(self.tiles.paired)
        copies = any(op.kind in (COPY_TILE, STORE_TILE) for op in function.body.walk())
        arguments = f"const {'__grid_constant__ ' * copies}Arguments in"
        with values.braces(f'extern "C" __global__ void {bounds} {self.entry}({arguments})'):
            self.memory.declare(function, values[header.TABLES])
            if self._collective:
                self._plane = values.define("plane", I32, f"__shfl_sync(~0u, {self._plane}, 0)")
            self.tiles.begin()
            values.block(function.body)
            self.tiles.finish()
        self._check_arguments()
        fields = "".join(f"    {_declaration(param)} {name};\n" for param, name in members.items())
        fields += f"    TensorMap maps[{len(self.tiles.maps)}];\n" * copies
        parts = [TYPES, *values.helpers, f"struct Arguments {{\n{fields}}};"]
        return "\n\n".join([*parts, "\n".join(values.lines)]) + "\n"

    def _position(self, op: Op) -> str:
        if op.attribute is Position.CUBE and op.result.type.bits == 64:
            return f"i64({self.values[header.PART]}) * {header.PART_CUBES} + blockIdx.x"
        return self._plane if op.attribute is Position.PLANE else _POSITIONS[op.attribute]
