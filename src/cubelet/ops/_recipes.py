"""Remembers what an operation decided for tensors of one outline, so that a repeat costs little.

A recipe may rely on dtypes, shapes, strides, alignment and devices. Launches check all else.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from cubelet.lang.trace import Dynamic
from cubelet.ops._planning import VECTOR_BYTES
from cubelet.runtime import dynamo
from cubelet.runtime.launcher import default_state
from cubelet.runtime.tensors import as_tensor

R = TypeVar("R")

_MOST_RECIPES = 1024


class Recipes(Generic[R]):
    """`make(*tensors, *options)` checks the arguments, and gives their recipe."""

    def __init__(self, make: Callable[..., R]) -> None:
        self._make = make
        self._known: dict[Hashable, tuple[R, list[tuple[int, int, int]]]] = {}

    def find(self, tensors: Sequence[Dynamic], *options: Hashable) -> tuple[R, bool]:
        """The recipe, and whether the first tensor may overlap another. Any may be None."""
        facts: list[Hashable] = [options, default_state()]
        addresses, torch = [], sys.modules.get("torch")
        for x in tensors:
            try:
                quick = torch is not None and isinstance(x, torch.Tensor)
                address = x.data_ptr() if quick else 0
                facts += (x.dtype, x.shape, x.stride(), x.get_device()) if quick else ()
            except RuntimeError:
                quick, address = False, 0
            if not quick and x is not None and (found := as_tensor(x, "a tensor")):
                address = found.address
                facts += found.dtype, found.shape, found.strides, found.device
            facts.append(None if x is None else address % VECTOR_BYTES)
            addresses.append(address)
        if (known := self._known.get(key := tuple(facts))) is None:
            if len(self._known) >= _MOST_RECIPES:
                self._known.clear()
            recipe = dynamo.untraced(self._make, *tensors, *options)
            known = self._known[key] = recipe, _clashes(tensors)
        for k, low, high in known[1]:
            if low < addresses[k] - addresses[0] < high:
                return known[0], True
        return known[0], False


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
