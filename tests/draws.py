"""Random arguments for the library's property tests, which are the same on every run."""

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

BF16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = ["f4", "f8", "f2", BF16]
INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]
# Around the widths of planes and vectors, where edges go wrong.
SIZES = [1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 31, 32, 33, 64, 67, 130]
_POISON = 0xA5


def examples(count):
    """Runs a test that takes `draw` with this many sets of random arguments."""
    return pytest.mark.parametrize("draw", range(count), indirect=True)


def is_float(dtype):
    return np.dtype(dtype).kind not in "biu"


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self._outputs = []

    def integer(self, low, high):
        """Both ends can come."""
        return int(self.random.integers(low, high + 1))

    def flag(self, chance=0.5):
        return bool(self.random.random() < chance)

    def one_of(self, options):
        return list(options)[self.integer(0, len(options) - 1)]

    def shape(self, ranks=(1, 4), most=3000):
        """One that is not empty, with at most this many elements."""
        shape = []
        for _ in range(self.integer(*ranks)):
            shape.append(self.one_of([size for size in SIZES if size <= most]))
            most //= shape[-1]
        return tuple(int(size) for size in self.random.permutation(shape))

    def axis(self, shape):
        return self.integer(-len(shape), len(shape) - 1)

    def values(self, shape, dtype="f4"):
        """Contiguous: normal floats, or integers from the type's whole range."""
        dtype = np.dtype(dtype)
        if dtype.kind == "b":
            return np.asarray(self.random.random(shape) < 0.5)
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            return np.asarray(self.random.integers(limits.min, limits.max, shape, dtype, True))
        return np.asarray(self.random.normal(size=shape)).astype(dtype)

    def _room(self, shape, dtype):
        """Poisoned bytes, and a view in them whose axes may be permuted, reversed or spaced."""
        plain, size, stride, start = self.flag(0.4), np.dtype(dtype).itemsize, 1, 16
        order = (
            range(len(shape))[::-1] if plain or self.flag() else self.random.permutation(len(shape))
        )
        strides = [0] * len(shape)
        for axis in order:
            stride = stride if plain else self.one_of([stride, stride, stride + 1, stride * 2])
            strides[axis] = stride if plain or self.flag(0.75) else -stride
            start += (strides[axis] < 0) * stride * max(shape[axis] - 1, 0)
            stride *= max(shape[axis], 1)
        start += 0 if plain else self.integer(0, 3)
        raw = np.full((stride + 40) * size, _POISON, "u1")
        bits = as_strided(raw.view(f"u{size}")[start:], shape, [each * size for each in strides])
        return raw, bits.view(dtype)

    def laid_out(self, x):
        """A read-only copy with random strides."""
        _, view = self._room(x.shape, x.dtype)
        view[...] = x
        view.flags.writeable = False
        return view

    def tensor(self, shape, dtype="f4"):
        return self.laid_out(self.values(shape, dtype))

    def out(self, shape, dtype):
        """None, or a poisoned output with random strides, around which nothing may change."""
        if self.flag():
            return None
        self._outputs.append(self._room(shape, dtype))
        return self._outputs[-1][1]

    def require_nothing_else_written(self):
        for raw, view in self._outputs:
            view.view(f"u{view.itemsize}")[...] = int.from_bytes([_POISON] * view.itemsize)
            assert (raw == _POISON).all(), "memory outside an output was written"


def as_torch(x):
    """A contiguous copy, with floats as f64, for PyTorch to compute a reference from."""
    return torch.from_numpy(np.array(x, "f8" if is_float(x.dtype) else None, order="C"))


def assert_close(found, expected, dtype, roundings=8, scale=None):
    """`found` has the type, and is within one rounding to it and some in the type it is summed in.

    Errors are relative to each element, or to `scale` where that is larger. The scale is by default
    the typical size of a finite element.
    """
    dtype, expected = np.dtype(dtype), np.asarray(expected)
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    if not is_float(dtype):
        np.testing.assert_array_equal(found, expected)
        return
    expected, limits = expected.astype("f8"), ml_dtypes.finfo(dtype)
    finite = np.abs(expected[np.isfinite(expected)])
    scale = (finite.mean() if finite.size else 0) if scale is None else scale
    slack = roundings * float(np.finfo("f8" if dtype.itemsize == 8 else "f4").eps)
    narrowing = float(limits.eps) / 2 if dtype.itemsize < 4 else 0
    least = float(limits.smallest_subnormal if dtype.itemsize < 4 else limits.smallest_normal)
    np.testing.assert_allclose(
        found.astype("f8"), expected, slack + narrowing, slack * scale + least
    )
