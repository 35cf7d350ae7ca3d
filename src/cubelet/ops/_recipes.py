"""Remembers what an operation decided for tensors of one outline, so that a repeat costs little.

A recipe may rely on dtypes, shapes, strides, alignment and devices. Launches check all else.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from cubelet.lang.trace import Dynamic
from cubelet.runtime.launcher import default_state
from cubelet.runtime.tensors import as_tensor

R = TypeVar("R")

_MOST_RECIPES = 1024
_ALIGNMENT = 16


def _outline(x: Dynamic) -> tuple[Hashable, int]:
    """And its address."""
    torch = sys.modules.get("torch")
    if torch is not None and type(x) in (torch.Tensor, torch.nn.Parameter):
        try:
            address, strides = x.data_ptr(), x.stride()
            return (x.dtype, x.shape, strides, address % _ALIGNMENT, x.get_device()), address
        except RuntimeError:
            pass
    if (found := None if x is None else as_tensor(x, "a tensor")) is None:
        return x is None, 0
    facts = found.dtype, found.shape, found.strides, found.address % _ALIGNMENT, found.device
    return facts, found.address


class Recipes(Generic[R]):
    """`make(*tensors, *options)` checks the arguments, and gives their recipe."""

    def __init__(self, make: Callable[..., R]) -> None:
        self._make = make
        self._known: dict[Hashable, tuple[R, list[tuple[int, int, int]]]] = {}

    def find(self, tensors: Sequence[Dynamic], *options: Hashable) -> tuple[R, bool]:
        """The recipe, and whether the first tensor may overlap another. Any may be None."""
        outlines, addresses = zip(*map(_outline, tensors), strict=True)
        key = outlines, options, default_state()
        if (found := self._known.get(key)) is None:
            if len(self._known) >= _MOST_RECIPES:
                self._known.clear()
            found = self._known[key] = self._make(*tensors, *options), _clashes(tensors)
        recipe, clashes = found
        for k, low, high in clashes:
            if low < addresses[k] - addresses[0] < high:
                return recipe, True
        return recipe, False


def _clashes(tensors: Sequence[Dynamic]) -> list[tuple[int, int, int]]:
    """For each later tensor, the distances from the first between which the two overlap."""
    read = [None if x is None else as_tensor(x, "a tensor") for x in tensors]
    spans = [x and [end - x.address for end in x.bounds()] for x in read]
    first = spans[0]
    return [
        (k, first[0] - span[1], first[1] - span[0])
        for k, span in enumerate(spans)
        if k and first and span
    ]
