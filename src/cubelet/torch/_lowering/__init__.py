"""PyTorch's operators as array operations. Each module adds a family to the table."""

from cubelet.torch._lowering import (
    creation,
    functions,
    indexing,
    integers,
    layout,
    networks,
    normalisation,
    order,
    pointwise,
    reductions,
    scatters,
    windows,
)
from cubelet.torch._lowering.registry import LOWERINGS, further_decompositions

__all__ = [
    "LOWERINGS",
    "creation",
    "functions",
    "further_decompositions",
    "indexing",
    "integers",
    "layout",
    "networks",
    "normalisation",
    "order",
    "pointwise",
    "reductions",
    "scatters",
    "windows",
]
