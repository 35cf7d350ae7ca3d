"""Tiles: the pieces that matrix kernels are built from, written in the language.

A tile is a value. Whatever changes one gives a new one.
"""

from cubelet.tile._base import Tile, Zeros
from cubelet.tile._fragments import Fragment
from cubelet.tile._memory import Shared, Window
from cubelet.tile._operations import Softmax, mask, mma
from cubelet.tile._stages import (
    Partition,
    Partitioner,
    Pipelined,
    PlanePartitioner,
    Stage,
    UnitPartitioner,
)
from cubelet.tile._units import Interleaved, PlaneVector, Registers

__all__ = [
    "Fragment",
    "Interleaved",
    "Partition",
    "Partitioner",
    "Pipelined",
    "PlanePartitioner",
    "PlaneVector",
    "Registers",
    "Shared",
    "Softmax",
    "Stage",
    "Tile",
    "UnitPartitioner",
    "Window",
    "Zeros",
    "mask",
    "mma",
]
