"""PyTorch's operators as array operations. Each module adds a family to the table."""

from cubelet.torch._lowering import (
    creation,
    indexing,
    layout,
    networks,
    pointwise,
    reductions,
    scatters,
    windows,
)
from cubelet.torch._lowering.registry import LOWERINGS, further_decompositions

__all__ = [
    "LOWERINGS",
    "creation",
    "further_decompositions",
    "indexing",
    "layout",
    "networks",
    "pointwise",
    "reductions",
    "scatters",
    "windows",
]
