"""What the copy engine needs to know of a tensor. The host encodes each map for each launch."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass

MAP_BYTES, MAP_ALIGNMENT = 128, 64


@dataclass(frozen=True)
class TensorMap:
    """A number that is not negative is itself. Any other is the argument at the byte `~number`.

    Axes run from the contiguous one, which has no stride here. Strides count elements.
    """

    address: int
    index_bytes: int
    itemsize: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]


def to_bytes(maps: Sequence[TensorMap]) -> bytes:
    return json.dumps([dataclasses.astuple(each) for each in maps]).encode()


def from_bytes(text: bytes) -> list[TensorMap]:
    return [
        TensorMap(address, width, itemsize, tuple(sizes), tuple(strides), tuple(box))
        for address, width, itemsize, sizes, strides, box in json.loads(text)
    ]
