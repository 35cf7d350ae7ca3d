"""Turns a list of array operations into a few launches.

`nodes` says what the list holds, `shortcuts` restates some sums, `grouping` decides which
operations share a kernel, `formulas` states a group for a kernel to evaluate, `launches` chooses
that kernel, and `programs` gives the launches their memory and runs them. Nothing here knows of
arrays, or of when work is done.
"""
