"""Reading and writing through indices."""

from cubelet.ops._indexing.gathers import embedding, gather, gather_nd, take, take_along_axis
from cubelet.ops._indexing.masks import masked_fill, masked_select, nonzero
from cubelet.ops._indexing.scatters import bincount, index_add, scatter_nd

__all__ = [
    "bincount",
    "embedding",
    "gather",
    "gather_nd",
    "index_add",
    "masked_fill",
    "masked_select",
    "nonzero",
    "scatter_nd",
    "take",
    "take_along_axis",
]
