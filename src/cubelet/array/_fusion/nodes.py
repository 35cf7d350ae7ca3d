"""The operations on a tape.

An entry is a node and its operands: the slots of earlier entries, or `~k` for the tape's number k.
An entry's value never changes, and is its shape's elements packed in row-major order. A node reads
each operand through a layout. Nodes are equal only if they are one object, so that a whole tape is
quick to look up; `shared` makes equal ones that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, ParamSpec, TypeAlias, TypeVar, cast

from cubelet.devices.device import Device
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape
from cubelet.ops._reduction.reducers import Reducer

P = ParamSpec("P")
N = TypeVar("N", bound="Node")


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int


@dataclass(frozen=True, eq=False)
class Node:
    """A number has its type in place of a layout. That type has 32 or 64 bits."""

    device: Device
    dtype: DType
    shape: Shape
    operands: tuple[Layout | DType, ...]

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)


# A node, and then integers.
Entry: TypeAlias = tuple[Dynamic, ...]


@dataclass(frozen=True, eq=False)
class Input(Node):
    """Memory that exists already, this many bytes past a whole vector."""

    misalignment: int

    @functools.cached_property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Map(Node):
    """`function` of the operands' elements, each cast first. With None it is a copy."""

    function: Callable[..., Dynamic] | None
    casts: tuple[DType, ...]
    costly: bool


@dataclass(frozen=True, eq=False)
class Square(Map):
    """A power whose exponent is the number 2. Its kernels serve any other exponent too."""


@dataclass(frozen=True, eq=False)
class Store(Map):
    """Copies its first operand over its second, and has no value. It is the last of its tape."""


@dataclass(frozen=True, eq=False)
class Reduce(Node):
    """Its shape is its operand's without `axes`, which ascend. Neither is empty."""

    reducer: Reducer
    axes: Shape

    @property
    def length(self) -> int:
        return math.prod(self.source.shape[axis] for axis in self.axes)

    @property
    def source(self) -> Layout:
        return cast(Layout, self.operands[0])

    def split(self, *, reduced: bool) -> tuple[Shape, list[Shape]]:
        """The sizes and strides of the operand's axes that are reduced, or of the others."""
        shape, strides, _ = self.source
        axes = [axis for axis in range(len(shape)) if (axis in self.axes) == reduced]
        return tuple(shape[k] for k in axes), [tuple(strides[k] for k in axes)]


@dataclass(frozen=True, eq=False)
class ReduceThenMap(Reduce):
    """It is `function` of the reducer's results, and of further operands of its own shape.

    The results are the reducer's state, so they have its `types`.
    """

    function: Callable[..., Dynamic]


@dataclass(frozen=True, eq=False)
class Product(Node):
    """Of two batches of matrices, of 2 to 5 axes, that are not empty."""


@dataclass(frozen=True, eq=False)
class Call(Node):
    """`function(results, operands)` fills tensors from tensors. A `Result` follows for each.

    If it `updates`, its first result may be its first operand's own memory.
    """

    function: Callable[[Sequence[Dynamic], Sequence[Dynamic]], object]
    results: tuple[Layout, ...]
    updates: bool


@dataclass(frozen=True, eq=False)
class Result(Node):
    """Its operand is the call, which it does not read."""


@functools.lru_cache(maxsize=1 << 13)
def _shared(kind: Callable[..., Node], *fields: Hashable) -> Node:
    return kind(*fields)


def shared(kind: Callable[P, N], /, *fields: P.args, **_: P.kwargs) -> N:
    return cast(N, _shared(kind, *fields))
