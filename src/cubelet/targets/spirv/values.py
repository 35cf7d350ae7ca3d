"""How IR values are held in SPIR-V.

All integers are SPIR-V's unsigned type, since each instruction says how it reads the sign. A
narrow value is held in 32 bits, extended by its own sign, and a narrow float as its bits extended
by zeros, so that using one needs no optional arithmetic.
"""

from __future__ import annotations

from cubelet.errors import CompileError, Span
from cubelet.ir import types
from cubelet.ir.fragments import Fragment
from cubelet.ir.nodes import Const, Function, Undefined, Value
from cubelet.ir.types import Type
from cubelet.targets.spirv.grammar import (
    BuiltIn,
    Capability,
    CooperativeMatrixUse,
    Decoration,
    FPEncoding,
    Op,
    Scope,
    StorageClass,
)
from cubelet.targets.spirv.module import Module
from cubelet.targets.spirv.profile import Profile

_ENCODINGS = {
    types.BF16: (FPEncoding.BFloat16KHR, Capability.BFloat16TypeKHR, "SPV_KHR_bfloat16"),
    types.E4M3: (FPEncoding.Float8E4M3EXT, Capability.Float8EXT, "SPV_EXT_float8"),
    types.E5M2: (FPEncoding.Float8E5M2EXT, Capability.Float8EXT, "SPV_EXT_float8"),
}
_USES = {
    "a": CooperativeMatrixUse.MatrixAKHR,
    "b": CooperativeMatrixUse.MatrixBKHR,
    "acc": CooperativeMatrixUse.MatrixAccumulatorKHR,
}
_IN_FRAGMENTS = {
    types.BF16: Capability.BFloat16CooperativeMatrixKHR,
    types.E4M3: Capability.Float8CooperativeMatrixEXT,
    types.E5M2: Capability.Float8CooperativeMatrixEXT,
    types.I8: Capability.Int8,
    types.U8: Capability.Int8,
}


class Values:
    def __init__(self, function: Function, profile: Profile, module: Module) -> None:
        self.function, self.profile, self.module = function, profile, module
        self.ids: dict[Value, int] = {}
        self.float_widths: set[int] = set()
        self.span: Span | None = None
        self._builtins: dict[BuiltIn, int] = {}

    def need(self, feature: str, what: str) -> None:
        if not self.profile.has(feature):
            raise CompileError(
                f"this device has no {what}", f"its Vulkan driver lacks {feature}", self.span
            )

    def integer_type(self, bits: int = 32) -> int:
        if bits == 64:
            self.need("shaderInt64", "64-bit integers")
            self.module.require(Capability.Int64)
        return self.module.type(Op.TypeInt, bits, 0)

    def float_type(self, bits: int) -> int:
        self.module.require({16: Capability.Float16, 64: Capability.Float64}.get(bits))
        self.float_widths.add(bits)
        return self.module.type(Op.TypeFloat, bits)

    def small_type(self, type: Type) -> int:
        """A narrow float's own type, which only conversions and fragments use."""
        if type is types.F16:
            return self.float_type(16)
        encoding, capability, extension = _ENCODINGS[type]
        self.module.require(capability, extension)
        return self.module.type(Op.TypeFloat, type.bits, encoding)

    def vector_type(self, element: int, count: int) -> int:
        return element if count == 1 else self.module.type(Op.TypeVector, element, count)

    def _fragment_type(self, type: Fragment) -> int:
        element = type.element
        self.module.require(Capability.CooperativeMatrixKHR, "SPV_KHR_cooperative_matrix")
        self.module.require(_IN_FRAGMENTS.get(element))
        if element.is_integer:
            component = self.integer_type(element.bits)
        else:
            component = self.small_type(element) if element.bits < 32 else self.type(element)
        numbers = Scope.Workgroup if type.cube else Scope.Subgroup, *type.shape, _USES[type.role]
        return self.module.type(Op.TypeCooperativeMatrixKHR, component, *map(self.word, numbers))

    def type(self, type: Type) -> int:
        if isinstance(type, Fragment):
            return self._fragment_type(type)
        if type is types.BOOL:
            return self.module.type(Op.TypeBool)
        if type.is_float and type.bits >= 32:
            return self.float_type(type.bits)
        return self.integer_type(max(type.bits, 32))

    def word(self, number: int, bits: int = 32) -> int:
        words = (number >> shift & 0xFFFFFFFF for shift in range(0, bits, 32))
        return self.module.constant(Op.Constant, self.integer_type(bits), *words)

    def __getitem__(self, value: Value) -> int:
        if not isinstance(value, Const | Undefined):
            return self.ids[value]
        type, bits = value.type, value.bits if isinstance(value, Const) else 0
        if isinstance(type, Fragment):
            return self.module.constant(Op.ConstantNull, self.type(type))
        if type is types.BOOL:
            return self.module.constant(
                Op.ConstantTrue if bits else Op.ConstantFalse, self.type(type)
            )
        number = type.wrap(bits) if type.is_integer else bits
        words = (number >> shift & 0xFFFFFFFF for shift in range(0, max(type.bits, 32), 32))
        return self.module.constant(Op.Constant, self.type(type), *words)

    def field(self, word: int, type: Type) -> int:
        """The narrow value in the low bits of a 32-bit word."""
        module, u32 = self.module, self.integer_type()
        if type.is_signed:
            value = module.value(Op.BitFieldSExtract, u32, word, self.word(0), self.word(type.bits))
        else:
            value = module.value(Op.BitwiseAnd, u32, word, self.word((1 << 8 * type.size) - 1))
        if type is types.BOOL:
            return module.value(Op.INotEqual, self.type(type), value, self.word(0))
        return value

    def as_word(self, value: Value) -> int:
        """A narrow value or a bool in the low bits of a 32-bit word."""
        if value.type is not types.BOOL:
            return self[value]
        return self.module.value(
            Op.Select, self.integer_type(), self[value], self.word(1), self.word(0)
        )

    def builtin(self, builtin: BuiltIn, count: int = 1) -> int:
        """A built-in input, or its first component."""
        module, u32 = self.module, self.integer_type()
        type = self.vector_type(u32, count)
        if builtin not in self._builtins:
            self._builtins[builtin] = module.variable(type, StorageClass.Input)
            module.decorate(self._builtins[builtin], Decoration.BuiltIn, builtin)
        value = module.value(Op.Load, type, self._builtins[builtin])
        return value if count == 1 else module.value(Op.CompositeExtract, u32, value, 0)
