"""Scatter, and the strategies that `index_add`, `scatter_nd` and `bincount` share with it."""

from cubelet.ops._scatter.call import scatter

__all__ = ["scatter"]
