"""Spares a repeated call its checks and its planning, by doing again what the last one did.

Two calls are alike if their tensors have the same outlines, overlap in the same way, and their
other arguments are equal. An outline has the address's remainder by `VECTOR_BYTES`, which is all
that a plan or a kernel may rely on of it. A user's function may change what it does, so it is never
replayed.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import ParamSpec, TypeVar

import numpy as np

from cubelet.devices.tensor import DeviceTensor
from cubelet.errors import LaunchError
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic, active_trace
from cubelet.ops._launching import quick_entry_point
from cubelet.ops._planning import VECTOR_BYTES
from cubelet.ops._results import require_tensor
from cubelet.ops._tapes import Repeat, Tape
from cubelet.runtime import observers
from cubelet.runtime.launcher import default_state
from cubelet.runtime.supervision import can_repeat
from cubelet.runtime.tensors import is_cupy

P = ParamSpec("P")
R = TypeVar("R")
# Two tensors, and the distances from the first to the second between which they overlap.
Clash = tuple[int, int, int, int]

_MOST_CALLS, _MOST_TENSORS = 256, 12
_PLAIN = frozenset({type(None), bool, int, str, DType, type})


class _Unusual(Exception):
    """An argument has no outline, or there are too many."""


class _Outline:
    def __init__(self) -> None:
        self.tensors: list[Dynamic] = []
        self.addresses: list[int] = []
        self.positions: dict[int, int] = {}

    def of(self, values: Iterable[Dynamic]) -> Hashable:
        facts: list[object] = []
        for value in values:
            kind = type(value)
            if kind in _PLAIN:
                facts += kind, value
            elif kind is float:
                facts.append(value.hex())
            elif kind is tuple or kind is list:
                facts += kind, self.of(value)
            else:
                facts += kind, self._of_other(value)
        return tuple(facts)

    def _of_other(self, value: Dynamic) -> Hashable:
        torch, kind = sys.modules.get("torch"), type(value)
        facts: Hashable
        if torch is not None and (kind is torch.Tensor or kind is torch.nn.Parameter):
            address, place = value.data_ptr(), (value.device, value.requires_grad, value.is_neg())
            facts = value.dtype, value.shape, value.stride(), place
        elif kind is np.ndarray or isinstance(value, DeviceTensor) or is_cupy(value):
            x = require_tensor(value, "a tensor")
            address, facts = x.address, (x.dtype, x.shape, x.strides, (x.device, x.read_only))
        elif isinstance(value, np.dtype) or (torch is not None and kind is torch.dtype):
            return str(value)
        else:
            raise _Unusual
        if len(self.tensors) == _MOST_TENSORS:
            raise _Unusual
        twin = self.positions.setdefault(id(value), len(self.tensors))
        self.tensors.append(value)
        self.addresses.append(address)
        # A tensor with no memory behind it must not pass for an aligned one.
        return facts, address % VECTOR_BYTES if address else None, twin

    def clashes(self) -> list[Clash]:
        found = [require_tensor(value, "a tensor") for value in self.tensors]
        spans = [[end - x.address for end in x.bounds()] for x in found]
        return [
            (a, b, spans[a][0] - spans[b][1], spans[a][1] - spans[b][0])
            for a, b in itertools.combinations(range(len(found)), 2)
            if self.tensors[a] is not self.tensors[b]
        ]

    def is_apart(self, clashes: list[Clash]) -> bool:
        at = self.addresses
        for a, b, low, high in clashes:
            if low < at[b] - at[a] < high:
                return False
        return True


def operation(function: Callable[P, R]) -> Callable[P, R]:
    """Makes a public function of the library. It may act on tensors only through `Operand`s."""
    # Only the second call of a kind is recorded. None marks one that cannot be replayed.
    seen: set[Hashable] = set()
    known: dict[Hashable, tuple[Repeat, list[Clash]] | None] = {}

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> Dynamic:
        if active_trace() or (observers.active and not can_repeat()):
            return function(*arguments, **keywords)
        outline = _Outline()
        try:
            key = outline.of((*arguments, *keywords.values())), tuple(keywords), default_state()
        except (_Unusual, LaunchError, RuntimeError):
            return function(*arguments, **keywords)
        if len(seen) > _MOST_CALLS:
            seen.clear()
            known.clear()
        if (found := known.get(key)) is not None and outline.is_apart(found[1]):
            return found[0](outline.tensors, outline.addresses, ())
        first = key not in seen
        seen.add(key)
        if first or key in known:
            return function(*arguments, **keywords)
        with (tape := Tape(outline.tensors)).running():
            result = function(*arguments, **keywords)
        again, clashes = tape.finish(result), outline.clashes()
        known[key] = (again, clashes) if again and outline.is_apart(clashes) else None
        return result

    return quick_entry_point(call)
