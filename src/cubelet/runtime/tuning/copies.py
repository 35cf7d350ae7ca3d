"""Copies of tensors that a function cannot tell from the originals, except by address.

Each keeps its kind, device, dtype, strides and alignment, and those that overlap still do.
"""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from cubelet.devices.tensor import Borrowed, DeviceTensor
from cubelet.lang import dtypes
from cubelet.lang.trace import Dynamic
from cubelet.runtime.tensors import TensorArgument, is_cupy, is_torch
from cubelet.runtime.tuning.regions import Region, gradient_of

# A copy keeps its address modulo one of these. Kernels are specialised on no more than the first.
_KERNEL_ALIGNMENT, _ALIGNMENT = 16, 256


def stretches(regions: Sequence[Region]) -> Iterator[list[Region]]:
    """The regions, grouped by the memory that they share."""
    for space in dict.fromkeys(region.space for region in regions):
        group: list[Region] = []
        end = 0
        for region in sorted((r for r in regions if r.space is space), key=lambda r: r.start):
            if group and region.start >= end:
                yield group
                group = []
            group.append(region)
            end = max(end, region.end)
        yield group


def copy_all(regions: Sequence[Region]) -> dict[Region, Region]:
    """The copy of each region that can be written, or that overlaps one that can."""
    copies = {}
    for group in stretches([region for region in regions if region.start < region.end]):
        if any(region.writable for region in group):
            start = group[0].start
            block, base, alignment = _block(group, max(region.end for region in group) - start)
            lead = (start - base) % alignment
            for region in group:
                offset = lead + region.start - start
                address = base + offset + region.address - region.start
                copy = dataclasses.replace(region, address=address)
                copies[region] = dataclasses.replace(copy, owner=_tensor(copy, block, offset))
                copies[region].load(region.save(), gaps=True)
    return copies


def _block(group: Sequence[Region], nbytes: int) -> tuple[Dynamic, int, int]:
    """Bytes for a stretch, their address, and the alignment that they leave room to match."""
    for like in (region.owner for region in group):
        if is_torch(like):
            tensor = like.new_empty(nbytes + _ALIGNMENT, dtype=sys.modules["torch"].uint8)
            return tensor, tensor.data_ptr(), _ALIGNMENT
        if is_cupy(like):
            with like.device:
                tensor = sys.modules["cupy"].empty(nbytes + _ALIGNMENT, np.uint8)
            return tensor, tensor.data.ptr, _ALIGNMENT
    if (device := group[0].space) is not None:
        size = nbytes + group[0].start % _KERNEL_ALIGNMENT
        array = DeviceTensor._concrete._new(device, dtypes.u8, (size,))
        return array._allocation, array._address, _KERNEL_ALIGNMENT
    raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
    return raw, raw.ctypes.data, _ALIGNMENT


def _tensor(region: Region, block: Dynamic, offset: int) -> Dynamic:
    """A tensor like the region's owner, whose lowest byte is at `offset` in the block.

    One of a kind that Cubelet cannot make becomes a NumPy array, or on a device a `cb.Array`.
    """
    like, span = region.owner, slice(offset, offset + region.end - region.start)
    array: Dynamic = DeviceTensor._concrete
    reason = None if region.writable else "it is read-only"
    if is_torch(like):
        raw = block if is_torch(block) else sys.modules["torch"].from_dlpack(block)
        tensor = raw[span].view(like.dtype).as_strided(like.shape, like.stride())
        tensor = tensor.detach().requires_grad_(like.requires_grad)
        tensor.grad = gradient_of(like)
        return tensor
    if is_cupy(like):
        cupy = sys.modules["cupy"]
        data = cupy.asarray(block).data + (offset + region.address - region.start)
        return cupy.ndarray(like.shape, like.dtype, data, like.strides)
    if region.space is not None:
        dtype = like.dtype if isinstance(like, DeviceTensor) else dtypes.find_dtype(region.dtype)
        assert dtype is not None
        whole = getattr(block, "address", None) == region.address
        allocation = block if whole else Borrowed(block, region.address)
        strides = [stride // region.dtype.itemsize for stride in region.strides]
        layout = region.shape, tuple(strides), region.address, region.space
        return array._borrow(TensorArgument(block, dtype, *layout, reason), allocation)
    view = region.view(np.asarray(block)[span])
    view.flags.writeable = region.writable
    if isinstance(like, DeviceTensor):
        layout = like.shape, like.strides, region.address, like.device
        return array._borrow(TensorArgument(view, like.dtype, *layout, reason))
    if isinstance(like, np.ndarray) and type(like) is not np.ndarray:
        view = view.view(type(like))
        view.__array_finalize__(like)
    return view


def blank_like(region: Region) -> Dynamic:
    """What the `empty` of its own library gives for a tensor of this size."""
    like = region.owner
    if is_torch(like):
        return like.new_empty(like.shape)
    if is_cupy(like):
        return sys.modules["cupy"].empty_like(like)
    if region.device is None:
        return np.empty(region.shape, region.dtype)
    nbytes = math.prod(region.shape) * region.dtype.itemsize
    return DeviceTensor._concrete._new(region.device, dtypes.u8, (nbytes,))
