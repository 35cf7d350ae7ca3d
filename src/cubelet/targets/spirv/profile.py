"""What a Vulkan device offers, as data: read from a driver, or stored here."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

from cubelet.ir import ops
from cubelet.ir.products import Fragments, MatrixHardware
from cubelet.ir.types import BF16, E4M3, E5M2, F16, F32, F64, I8, I32, I64, U8, U32, U64, Space
from cubelet.passes.capabilities import Capabilities, Form, forms

# What GLSL.std.450 computes well enough for `fast_math`, in f32.
APPROXIMATE = ("exp", "exp2", "log", "log2", "sin", "cos", "rsqrt")
_EXACT_HALVES = (
    "shaderFloat16",
    "shaderDenormPreserveFloat16",
    "shaderRoundingModeRTEFloat16",
    "shaderSignedZeroInfNanPreserveFloat16",
)
# Cooperative matrix 2 is used only where all these parts of it are present. Mesa has all but the
# last, and its reductions into a matrix of another width are wrong.
FLEXIBLE_MATRICES = tuple(
    f"cooperativeMatrix{part}"
    for part in (
        "Conversions",
        "FlexibleDimensions",
        "PerElementOperations",
        "Reductions",
        "TensorAddressing",
    )
)
# What it takes to have each type in a fragment, and to load that from shared memory.
_OPERAND_FEATURES = {
    F16: ("shaderFloat16", "shaderInt16"),
    BF16: ("shaderBFloat16Type", "shaderBFloat16CooperativeMatrix", "shaderInt16"),
    I8: ("shaderInt8",),
    U8: ("shaderInt8",),
    **dict.fromkeys((E4M3, E5M2), ("shaderFloat8", "shaderFloat8CooperativeMatrix", "shaderInt8")),
}

# The optional features whose absence changes no kernel's meaning.
EMULATED = frozenset(
    """
    cooperativeMatrix cooperativeMatrixFlexibleDimensions
    shaderBFloat16Type shaderBufferFloat32AtomicAdd shaderBufferFloat64AtomicAdd shaderFloat16
    shaderFloat8 shaderInt16 shaderInt8 storageBuffer16BitAccess storageBuffer8BitAccess
    subgroupBroadcastDynamicId
    """.split()
)


@dataclass(frozen=True)
class Profile:
    """`features` has Vulkan's own names for features and float controls.

    `independent_controls` says that each width of float can have its own rounding and
    subnormal modes, and `lockstep` that the lanes of a subgroup never wait for each other. A driver
    that `speculates` reads an address that all lanes share even in a branch that none has taken.
    """

    features: frozenset[str]
    independent_controls: bool
    subgroup_size: int
    max_cube_dim: int
    shared_bytes: int
    push_constant_bytes: int
    max_nesting: int = 1000
    lockstep: bool = False
    speculates: bool = False
    # The driver's own conversions that do not give the language's results.
    inexact: frozenset[Form] = frozenset()
    # The fragments that the driver lists, whatever `features` allows.
    matrices: MatrixHardware = MatrixHardware()

    def has(self, *features: str) -> bool:
        return self.features.issuperset(features)

    @property
    def key(self) -> str:
        plain = dataclasses.replace(self, features=frozenset(), inexact=frozenset())
        return f"{plain} {sorted(self.features)} {sorted(map(str, self.inexact))}"

    def _usable_matrices(self) -> MatrixHardware:
        def usable(listed: tuple[Fragments, ...], *needs: str) -> tuple[Fragments, ...]:
            return tuple(
                each
                for each in listed
                if each.operands in _OPERAND_FEATURES
                and self.has("cooperativeMatrix", *needs, *_OPERAND_FEATURES[each.operands])
            )

        flexible = usable(
            self.matrices.flexible, *FLEXIBLE_MATRICES, "shaderRoundingModeRTEFloat16"
        )
        return dataclasses.replace(
            self.matrices,
            fixed=usable(self.matrices.fixed),
            flexible=flexible if self.independent_controls else (),
        )

    @functools.cached_property
    def capabilities(self) -> Capabilities:
        native = forms("min max", (I32, U32, I64, U64))
        native |= forms("popcount leading_zeros reverse_bits mul_hi", (I32, U32))
        small = [BF16] if self.has("shaderBFloat16Type") else []
        if self.independent_controls and self.has(*_EXACT_HALVES):
            small += [F16, E4M3, E5M2] if self.has("shaderFloat8") else [F16]
        native |= {(ops.NARROW.name, F32, type) for type in small}
        native |= {(ops.EXTEND.name, type, F32) for type in small}
        needs = {I64: "shaderInt64", U64: "shaderInt64", F64: "shaderFloat64"}
        return Capabilities(
            plane_dim=self.subgroup_size,
            max_cube_dim=self.max_cube_dim,
            shared_bytes=self.shared_bytes,
            vector_bytes=16,
            needs_alignment=True,
            max_nesting=self.max_nesting,
            missing_types=frozenset(
                type for type, feature in needs.items() if not self.has(feature)
            ),
            native=native - self.inexact,
            approximate=forms(" ".join(APPROXIMATE), [F32]),
            narrow_memory=frozenset(
                (bits // 8, space)
                for bits in (8, 16)
                for space, feature in (
                    (Space.GLOBAL, f"storageBuffer{bits}BitAccess"),
                    (Space.CONSTANT, f"storageBuffer{bits}BitAccess"),
                    (Space.SHARED, f"shaderInt{bits}"),
                )
                if self.has(feature)
            ),
            # A shared array has one type, and compare-and-swap needs that to be an integer.
            float_atomic_add=frozenset(
                (type, Space.GLOBAL)
                for type in (F32, F64)
                if self.has(f"shaderBufferFloat{type.bits}AtomicAdd")
            ),
            matrices=self._usable_matrices(),
            misuses_ranges=True,
            whole_planes=True,
        )


def _nvidia_products(rows: int, columns: int, units: int = 0) -> tuple[Fragments, ...]:
    pairs = (F16, F16), (F16, F32), (BF16, F32), (U8, I32), (I8, I32)
    return tuple(Fragments(a, sums, (rows, columns, 32 // a.size), units) for a, sums in pairs)


_NVIDIA_SCOPES = (16, 16, 0), (16, 16, 32), (16, 16, 64), (32, 16, 128), (32, 32, 256)
_NVIDIA = Profile(
    frozenset(
        """
        cooperativeMatrix cooperativeMatrixWorkgroupScope shaderBFloat16CooperativeMatrix
        shaderBFloat16Type shaderBufferFloat32AtomicAdd shaderBufferFloat64AtomicAdd
        shaderBufferInt64Atomics shaderDenormPreserveFloat16 shaderFloat16 shaderFloat64
        shaderInt16 shaderInt64 shaderInt8 shaderMaximalReconvergence
        shaderRoundingModeRTEFloat16 shaderRoundingModeRTEFloat32 shaderRoundingModeRTEFloat64
        shaderSharedInt64Atomics shaderSignedZeroInfNanPreserveFloat16
        shaderSignedZeroInfNanPreserveFloat32 shaderSignedZeroInfNanPreserveFloat64
        storageBuffer16BitAccess storageBuffer8BitAccess subgroupBroadcastDynamicId
        """.split()
    ).union(FLEXIBLE_MATRICES),
    independent_controls=True,
    subgroup_size=32,
    max_cube_dim=1024,
    shared_bytes=48 << 10,
    push_constant_bytes=256,
    inexact=frozenset({(ops.NARROW.name, F32, BF16)}),
    matrices=MatrixHardware(
        fixed=_nvidia_products(16, 16),
        flexible=tuple(each for scope in _NVIDIA_SCOPES for each in _nvidia_products(*scope)),
        longest_side=1024,
        reserved_bytes=8 << 10,
    ),
)

STORED = {
    # The least that Vulkan 1.3 allows, but for a common subgroup size.
    "vulkan-minimal": Profile(frozenset(), False, 32, 128, 16 << 10, 128),
    "vulkan-nvidia": _NVIDIA,
    "vulkan-full": dataclasses.replace(
        _NVIDIA, features=_NVIDIA.features | {"shaderFloat8"}, inexact=frozenset()
    ),
}
