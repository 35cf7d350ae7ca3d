"""Matrices, tensor layouts, tiles, pipelines and roles.

Each is a struct of ordinary values, whose methods emit the hardware's operation where the target's
`MatrixHardware` has one, and loads, stores, barriers and arithmetic where it does not.
"""
