"""Complex tensors as real ones with a last axis of 2, and back. Neither way copies."""

from __future__ import annotations

import sys

import numpy as np

from cubelet.lang.trace import Dynamic
from cubelet.ops._results import require_tensor
from cubelet.runtime.tensors import is_cupy, is_torch


def has_complex_types(x: Dynamic) -> bool:
    return isinstance(x, np.ndarray) or is_torch(x) or is_cupy(x)


def is_complex(x: Dynamic) -> bool:
    return has_complex_types(x) and bool(x.is_complex() if is_torch(x) else x.dtype.kind == "c")


def is_conjugated(x: Dynamic) -> bool:
    """PyTorch's `conj` only marks a tensor, and leaves its memory as it was."""
    return is_torch(x) and bool(x.is_conj())


def as_pairs(x: Dynamic) -> Dynamic:
    """What is in its memory, whether or not it is marked as conjugated."""
    if is_torch(x):
        return sys.modules["torch"].view_as_real(x.conj() if x.is_conj() else x)
    real = np.empty(0, x.dtype).real.dtype
    if is_cupy(x):
        return type(x)((*x.shape, 2), real, x.data, (*x.strides, real.itemsize))
    # A subclass may index in its own way, or be one that kernels refuse.
    require_tensor(x.real, "x")
    return np.asarray(x)[..., None].view(real)


def as_complex(pairs: Dynamic) -> Dynamic:
    if is_torch(pairs):
        return sys.modules["torch"].view_as_complex(pairs)
    return pairs.view(f"c{2 * pairs.itemsize}")[..., 0]
