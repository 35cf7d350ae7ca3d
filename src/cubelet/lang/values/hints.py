"""What the library's kernels can tell a CPU, to change their speed and nothing else."""

from __future__ import annotations

from cubelet.ir import ops
from cubelet.lang.trace import Dynamic, current, intrinsic
from cubelet.lang.values.tensors import TensorValue, element


@intrinsic
def prefetch(x: TensorValue, index: Dynamic, writing: bool = False) -> None:
    """Starts to bring an element into the cache. In an unchecked kernel it need not exist."""
    if current().hardware.simd:
        view = element(x._view, index)
        current().builder.emit(ops.PREFETCH, [view.memory, view.offset], (), writing)
