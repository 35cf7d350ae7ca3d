"""Copies operands that a device's copy engine or tensor cores could not read as they are."""

from __future__ import annotations

from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import vector
from cubelet.lang.values.positions import coords
from cubelet.ops._results import empty_like
from cubelet.runtime.kernel import kernel
from cubelet.runtime.tensors import TensorArgument

_ALIGNMENT = 16


def contiguous_axis(x: TensorArgument) -> int | None:
    """-1 or -2, if that axis is contiguous and all its lines start on 16 bytes."""
    axis = next((axis for axis in (-1, -2) if x.strides[axis] == 1), None)
    others = [s for k, s in enumerate(x.strides) if axis is None or k != axis % len(x.strides)]
    aligned = all(
        s >= x.shape[axis or 0] and s > 0 and s * x.dtype.itemsize % _ALIGNMENT == 0 for s in others
    )
    return axis if aligned and x.address % _ALIGNMENT == 0 else None


def distinct_shape(x: TensorArgument) -> tuple[int, ...]:
    """With one matrix along each batch axis that only repeats it."""
    batch = zip(x.shape[:-2], x.strides[:-2], strict=True)
    return *(size if stride else min(size, 1) for size, stride in batch), *x.shape[-2:]


@kernel
def _pack(x: Tensor, out: Tensor, width: Comptime[int], turned: Comptime[bool]) -> None:
    *batch, row, chunk = coords()
    matrix = x[tuple(batch)] if batch else x
    source = matrix.T if turned else matrix
    items = [source.layout().read(source, (row, chunk * width + k)) for k in range(width)]
    out.vectors(width)[coords()] = vector(*map(out.dtype, items))


def packed(
    x: Dynamic,
    shape: tuple[int, ...],
    dtype: DType,
    *,
    turned: bool = False,
    tile: tuple[int, int] = (1, 1),
) -> Dynamic:
    """A copy, padded with zeros to whole tiles and rows of 16 bytes. `turned` transposes it."""
    *batch, rows, columns = (*shape[:-2], *shape[:-3:-1]) if turned else shape
    width = _ALIGNMENT // dtype.itemsize
    rows, chunks = rows + -rows % tile[0], -(-(columns + -columns % tile[1]) // width)
    out = empty_like(x, (*batch, rows, chunks * width), dtype)
    _pack.over((*batch, rows, chunks))(x, out, width, turned)
    return out
