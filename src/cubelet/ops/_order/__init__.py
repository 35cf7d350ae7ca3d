"""Sorting, selecting and searching."""

from cubelet.ops._order.call import argsort, sort, topk
from cubelet.ops._order.searching import searchsorted
from cubelet.ops._order.unique import unique_all, unique_counts, unique_inverse, unique_values

__all__ = [
    "argsort",
    "searchsorted",
    "sort",
    "topk",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
]
