"""Pairs of cubes as clusters, whose copy engines write to both, and which meet at signals."""

from __future__ import annotations

from cubelet.ir.tiles import PAIRED_CUBES
from cubelet.targets.cuda.planes import LANE
from cubelet.targets.cuda.values import INLINE

ATTRIBUTE = f"__cluster_dims__({PAIRED_CUBES}, 1, 1)"
RANK = f"i32(blockIdx.x % {PAIRED_CUBES})"
# What a copy to both cubes adds to its instruction, and to its operands.
TO_BOTH = ".multicast::cluster", f", {(1 << PAIRED_CUBES) - 1}"
# A cube must not arrive at the other's signals before they are made, or after it has ended.
BEGIN = (
    'asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;"'
    '" barrier.cluster.wait;" ::: "memory");'
)
END = 'asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");'
ARRIVE = f"""\
{INLINE} void arrive_in_pair(u64* signal) {{
    __syncwarp();
    asm volatile("{{ .reg .pred p; .reg .b32 far; setp.lt.u32 p, %1, {PAIRED_CUBES};"
        "@p mapa.shared::cluster.u32 far, %0, %1;"
        "@p mbarrier.arrive.shared::cluster.b64 _, [far]; }}"
        :: "r"(in_shared(signal)), "r"({LANE}) : "memory");
}}"""
