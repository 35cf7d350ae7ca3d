"""The table of lowerings, and what they are all given.

A lowering takes what its node gave when traced, and then the operator's arguments with arrays for
tensors. It runs on a trace, so it cannot read an array, and reaches the library through `library`.
It never writes to an array. The result may lie in memory in any way, may be an operand itself, and
is cast to the traced type afterwards. No view may have a negative stride, which PyTorch lacks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch
from torch._decomp import get_decompositions

from cubelet.array._array import Array, called
from cubelet.array._forms import Form
from cubelet.array._operations import copied
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic

F = TypeVar("F", bound=Callable[..., Dynamic])

aten: Dynamic = torch.ops.aten
LOWERINGS: dict[Dynamic, Callable[..., Dynamic]] = {}
_DECOMPOSED: list[Dynamic] = []


class Unsupported(Exception):
    """PyTorch must run this node. The message says why."""


class Traced(Protocol):
    """A node's result as PyTorch traced it, with this call's sizes. Several are indexed."""

    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def form(self) -> Form:
        """That of a new array, with its axes in the traced order."""

    def __getitem__(self, position: int) -> Traced: ...

    def is_used(self, position: int) -> bool:
        """Whether anything reads this one of several results. If not, None may stand for it."""

    def fills_storage(self) -> bool:
        """Whether the first argument was traced as each element of its storage, once."""

    def argument(self, position: int) -> Dynamic:
        """As traced: a fake tensor, a number, or a list of them."""

    def restrided(self, x: Array) -> Array:
        """The result, where it is given by its strides on the storage of the first argument."""


def lowers(*operators: Dynamic) -> Callable[[F], F]:
    """Each is one overload, such as `aten.add.Tensor`."""

    def register(lowering: F) -> F:
        LOWERINGS.update(dict.fromkeys(operators, lowering))
        return lowering

    return register


def decomposed(*operators: Dynamic) -> None:
    """Use PyTorch's own decompositions of these, which its core set leaves out."""
    _DECOMPOSED.extend(operators)


def further_decompositions() -> dict[Dynamic, Callable[..., Dynamic]]:
    return dict(get_decompositions(_DECOMPOSED))


def library(
    function: Callable[..., object],
    results: Sequence[Form],
    *operands: Array | None,
    updates: bool = False,
) -> list[Array]:
    """Put off `function(*operands, out=...)`, where `out` is a tuple for several results.

    The function calls `cubelet.ops`, and must not fail for these forms. With `updates`, `out` may
    be the first operand.
    """
    if not any(each.size for each in results):
        return [copied(0, each) for each in results]
    present = [x is not None for x in operands]

    def fill(outs: Sequence[Dynamic], tensors: Sequence[Dynamic]) -> None:
        given = iter(tensors)
        arguments = [next(given) if exists else None for exists in present]
        function(*arguments, out=outs[0] if len(outs) == 1 else tuple(outs))

    return called(fill, [x for x in operands if x is not None], results, updates=updates)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def per_axis(sizes: Sequence[int], rank: int) -> tuple[int, ...]:
    """To PyTorch, a list of one size has it for every axis."""
    return tuple(sizes) * (rank if len(sizes) == 1 else 1)
