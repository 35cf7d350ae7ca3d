"""Memory that a kernel owns: shared arrays, local arrays and constant tables."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cubelet.errors import CompileError
from cubelet.ir import ops
from cubelet.ir.nodes import TRUE, Lanes, Storage, Value, const, const_from_bits
from cubelet.ir.types import Space
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType, lowered
from cubelet.lang.trace import Dynamic, current, intrinsic
from cubelet.lang.values.arithmetic import constant_integer
from cubelet.lang.values.positions import require_cubes
from cubelet.lang.values.tensors import TensorValue, View

MAX_LOCAL_BYTES = 1 << 16
MAX_TABLE_BYTES = 1 << 26


@dataclass(frozen=True)
class _Packed:
    row: int
    itemsize: int

    def contiguous(self) -> bool:
        return True

    def suits_engines(self) -> bool:
        return False

    def follows_launch(self) -> int:
        return 0

    def vector_size(self) -> int:
        return math.gcd(self.row, 4, 16 // self.itemsize)


def _packed(name: str, dtype: DType, space: Space, shape: Sequence[int], data: bytes = b"") -> View:
    index = current().grid.index
    if math.prod(max(size, 1) for size in shape) >= 1 << 30:
        raise CompileError(f"{name} of shape {tuple(shape)} is larger than any device allows")
    return View(
        name,
        dtype,
        Storage(lowered(dtype), space, max(math.prod(shape), 1), data),
        const(index, 0),
        tuple(const(index, size) for size in shape),
        tuple(const(index, math.prod(shape[k + 1 :])) for k in range(len(shape))),
        layout=_Packed(shape[-1] if shape else 1, dtype.itemsize),
    )


def _sizes(shape: Dynamic, what: str) -> list[int]:
    sizes = shape if isinstance(shape, tuple | list) else [shape]
    known = [constant_integer(size, f"the size of {what}") for size in sizes]
    if any(size < 0 for size in known):
        raise CompileError(f"{what} cannot have the shape {tuple(known)}")
    return known


@intrinsic
def shared(shape: Dynamic, dtype: Dynamic) -> Dynamic:
    """An array that belongs to the cube. It starts undefined."""
    require_cubes("cb.shared")
    name = "a shared array"
    return TensorValue(_packed(name, dtypes.as_dtype(dtype), Space.SHARED, _sizes(shape, name)))


@intrinsic
def local(shape: Dynamic, dtype: Dynamic) -> Dynamic:
    """An array that belongs to the unit. It starts as zeros each time this runs."""
    name = "a local array"
    view = _packed(name, dtypes.as_dtype(dtype), Space.LOCAL, _sizes(shape, name))
    assert isinstance(view.memory, Storage)
    if view.memory.nbytes > MAX_LOCAL_BYTES:
        raise CompileError(
            f"{name} of {view.memory.nbytes} bytes is past the limit of {MAX_LOCAL_BYTES}",
            "pass a tensor with a row for each unit instead",
        )
    _clear(view.memory)
    return TensorValue(view)


def _clear(storage: Storage) -> None:
    builder, index = current().builder, current().grid.index
    # By its bits, as `cb.zeros` is: a cast of 0 to ue8m0, which has no zero, is NaN.
    zero = const_from_bits(storage.memory.element, 0)

    def clear(offset: Value) -> list[Value]:
        builder.emit(ops.STORE, [storage, offset, TRUE, zero], (), 1)
        return [TRUE]

    # Constant offsets let a small array live in registers.
    if storage.count <= 64:
        for offset in range(storage.count):
            clear(const(index, offset))
    else:
        builder.count([const(index, bound) for bound in (0, storage.count, 1)], [], clear)


def table(array: Lanes) -> TensorValue:
    """A compile-time array, for indexing at run time."""
    native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    dtype = dtypes.find_dtype(native.dtype)
    if dtype is None:
        raise CompileError(f"an array of {array.dtype} cannot be indexed at run time")
    if native.nbytes > MAX_TABLE_BYTES:
        raise CompileError(
            f"a constant table of {native.nbytes} bytes is past the limit of {MAX_TABLE_BYTES}",
            "pass the array as an argument",
        )
    data = native.tobytes() or bytes(dtype.itemsize)
    return TensorValue(_packed("a constant table", dtype, Space.CONSTANT, array.shape, data))
