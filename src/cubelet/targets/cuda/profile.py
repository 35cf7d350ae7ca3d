"""What an NVIDIA card offers, as data: read from the driver, or stored here."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from cubelet.ir import ops
from cubelet.ir.products import MatrixHardware
from cubelet.ir.types import BF16, E4M3, E5M2, F16, F32, F64, I8, I32, I64, U8, U32, U64, Space
from cubelet.passes.capabilities import Capabilities, forms

PLANE_DIM = 32
OLDEST = 80
# The instructions that a device can be asked to do without, so that their emulations run.
OPTIONAL = ("mma", "mbarrier", "tma", "wgmma")
# The hardware's own f32 functions, which are good enough for `fast_math`.
APPROXIMATE = {
    # `__expf` spends three more instructions on subnormal results.
    "exp": "rough_exp2({0} * 1.442695041f)",
    "exp2": "rough_exp2({0})",
    "log": "__logf({0})",
    "log2": "__log2f({0})",
    "sin": "__sinf({0})",
    "cos": "__cosf({0})",
    "rsqrt": "rsqrtf({0})",
}
# NVIDIA's own are within 2 ulp, and by the hardware's exponential take half the instructions.
ACCURATE = {"exp": "expf({0})", "tanh": "tanhf({0})"}
# What is used without `fast_math` too.
NATIVE = ACCURATE | {"quick_exp": APPROXIMATE["exp"]}


@dataclass(frozen=True)
class Profile:
    """`version` is the compute capability, as in 90. `without` has some of `OPTIONAL`."""

    version: int
    shared_bytes: int
    without: tuple[str, ...] = ()

    def _matrices(self) -> MatrixHardware:
        mma, mbarrier, tma, wgmma = (name not in self.without for name in OPTIONAL)
        operands = frozenset({F16, BF16, F32, I8, U8, E4M3, E5M2})
        return MatrixHardware(
            # Hopper turns a plane's product of 8-bit floats into one of f16, as the front end does.
            plane_products=operands - {E4M3, E5M2} if mma else frozenset(),
            group_products=operands if wgmma and self.version == 90 else frozenset(),
            swizzles=True,
            tile_copies=tma and mbarrier and self.version >= 90,
            signals=mbarrier,
        )

    @property
    def architecture(self) -> str:
        # The suffix adds Hopper's own instructions, and ties the cubin to it.
        return f"sm_{self.version}{'a' * (self.version == 90)}"

    @functools.cached_property
    def capabilities(self) -> Capabilities:
        native = forms("min max popcount leading_zeros reverse_bits mul_hi", (I32, U32, I64, U64))
        native |= forms(" ".join(["min", "max", *NATIVE]), [F32])
        native |= {(ops.NARROW.name, F32, F16), (ops.NARROW.name, F32, BF16)}
        native |= {(ops.EXTEND.name, F16, F32)}
        # The other conversions saturate too, but do not take NaN to 0.
        native |= {(ops.TO_INTEGER.name, F32, type) for type in (I32, U32)}
        atomic = (Space.GLOBAL, Space.SHARED)
        return Capabilities(
            plane_dim=PLANE_DIM,
            max_cube_dim=1024,
            shared_bytes=self.shared_bytes,
            vector_bytes=16,
            needs_alignment=True,
            max_nesting=1000,
            missing_types=frozenset(),
            native=native,
            approximate=forms(" ".join(APPROXIMATE), [F32]),
            narrow_memory=frozenset((size, space) for size in (1, 2) for space in Space),
            float_atomic_add=frozenset((type, space) for type in (F32, F64) for space in atomic),
            matrices=self._matrices(),
            wide_shared=True,
            loads_in_flight=2,
            divides_exactly=True,
            keeps_lines=True,
        )


STORED = {"cuda-sm80": Profile(80, 163 << 10), "cuda-sm90": Profile(90, 227 << 10)}
