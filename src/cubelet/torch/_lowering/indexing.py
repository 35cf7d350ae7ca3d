"""Reading through indices. One that is out of range is a `cb.KernelFault`."""

from __future__ import annotations

from collections.abc import Sequence

from cubelet import ops
from cubelet.array._array import Array
from cubelet.array._forms import fresh
from cubelet.array._operations import broadcast
from cubelet.array._views import permute_dims, reshape
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape
from cubelet.ops._indices import checked
from cubelet.ops._map import map_into
from cubelet.ops._numbers import count_type
from cubelet.ops._operands import operand
from cubelet.torch._lowering.registry import Traced, aten, library, lowers, require


def with_an_axis(x: Array) -> Array:
    """PyTorch indexes a tensor with no axes as a vector."""
    return x if x.ndim else reshape(x, (1,))


class Selection:
    """The axes of a tensor that NumPy's advanced indexing gives indices for, and the `rest`.

    The indices broadcast to `shape`, whose axes come after `before` of the rest in the result.
    """

    def __init__(self, x: Array, indices: Sequence[Array | None]) -> None:
        self.axes = tuple(axis for axis, index in enumerate(indices) if index is not None)
        self.indices = [index for index in indices if index is not None]
        require(self.indices and not any(map(is_mask, self.indices)), "it selects by a mask")
        self.sizes = tuple(x.shape[axis] for axis in self.axes)
        require(0 not in self.sizes, "it indexes an empty axis")
        self.rest = tuple(axis for axis in range(x.ndim) if axis not in self.axes)
        self.shape = broadcast([index.shape for index in self.indices])
        together = self.axes[-1] - self.axes[0] == len(self.axes) - 1
        self.before = self.axes[0] if together else 0

    def reach(self, steps: Shape) -> int:
        return 1 + sum((size - 1) * step for size, step in zip(self.sizes, steps, strict=True))

    def positions(self, steps: Shape) -> Array:
        """The sum of each coordinate times its axis's step. A negative one counts from the end."""
        dtype = count_type(self.reach(steps))
        place = dtype, self.axes, self.sizes, steps

        def fill(*indices: Dynamic, out: Dynamic) -> None:
            map_into(_position, operand(out, "out"), *place, *(operand(x, "x") for x in indices))

        return library(fill, [fresh(self.indices[0].device, dtype, self.shape)], *self.indices)[0]


def is_mask(index: Array) -> bool:
    return index.dtype in (dtypes.bool_, dtypes.u8)


@func
def _position(dtype: DType, axes: Shape, sizes: Shape, steps: Shape, *indices: Dynamic) -> Dynamic:
    total = dtype(0)
    for index, axis, size, step in zip(indices, axes, sizes, steps, strict=True):
        total += dtype(checked(index, size, axis, True)[0]) * dtype(step)
    return total


def taken(x: Array, index: Array, axis: int) -> Array:
    """The index's axes replace `axis`. A negative one counts from the end."""
    form = fresh(x.device, x.dtype, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))
    return library(lambda *xs, out: ops.take(*xs, axis=axis, out=out), [form], x, index)[0]


def gathered(x: Array, index: Array, axis: int) -> Array:
    """It has the index's shape. A negative index is out of range."""
    form = fresh(x.device, x.dtype, index.shape)
    return library(lambda x, index, out: ops.gather(x, axis, index, out=out), [form], x, index)[0]


def spread_along(index: Array, axis: int, shape: Shape) -> Array:
    """A vector, repeated along the other axes of a shape."""
    strides = (with_an_axis(index).strides[0] * (k == axis) for k in range(len(shape)))
    return index._view(shape, tuple(strides), 0)


@lowers(aten.index.Tensor)
def _index(out: Traced, x: Array, indices: Sequence[Array | None]) -> Array:
    chosen = Selection(x, indices)
    if len(chosen.axes) == 1:
        return taken(x, chosen.indices[0], chosen.before)
    # The indexed axes become one that runs through memory, so that `x` need not be copied.
    steps = tuple(x.strides[axis] for axis in chosen.axes)
    others = permute_dims(x, (*chosen.rest, *chosen.axes))
    shape, strides = (
        list(others.shape[: len(chosen.rest)]),
        list(others.strides[: len(chosen.rest)]),
    )
    shape.insert(chosen.before, chosen.reach(steps))
    strides.insert(chosen.before, 1)
    return taken(x._view(tuple(shape), tuple(strides), 0), chosen.positions(steps), chosen.before)


@lowers(aten.index_select.default)
def _select(out: Traced, x: Array, dim: int, index: Array) -> Array:
    x = with_an_axis(x)
    return reshape(
        gathered(x, spread_along(index, dim % x.ndim, out.shape or (1,)), dim), out.shape
    )


@lowers(aten.embedding.default)
def _embedding(out: Traced, weight: Array, indices: Array, *_: Dynamic, **__: Dynamic) -> Array:
    return library(ops.embedding, [out.form], indices, weight)[0]


@lowers(aten.gather.default)
def _gather(out: Traced, x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    return reshape(gathered(with_an_axis(x), with_an_axis(index), dim), out.shape)


@lowers(aten.take.default)
def _take(out: Traced, x: Array, index: Array) -> Array:
    """PyTorch's decomposition cannot trace an index with no axes."""
    require(x.size, "it indexes an empty tensor")
    return taken(reshape(x, (x.size,)), index, 0)
