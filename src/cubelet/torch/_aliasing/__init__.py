"""Mends what is lost when PyTorch rewrites a graph's writes as new values.

A new value need not lie in memory as the tensor that it stands for, and inputs are taken not to
overlap. So a returned view of a written input is made again, and a graph or a call that could
otherwise tell the difference is left to PyTorch. All is read from the graph as the user wrote it.
"""
