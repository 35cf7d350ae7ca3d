"""Makes an operation's results in its input's own library, and checks what it is given."""

from __future__ import annotations

import functools
import math
import sys

import numpy as np

from cubelet.devices.tensor import DeviceTensor
from cubelet.errors import LaunchError
from cubelet.host import HUGE_BYTES, prefer_huge_pages
from cubelet.lang.annotations import Tensor
from cubelet.lang.dtypes import DType, e2m1x2
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.positions import coords
from cubelet.lang.values.runtime import describe
from cubelet.ops._axes import is_one_to_one
from cubelet.runtime import observers
from cubelet.runtime.kernel import kernel
from cubelet.runtime.staging import host_view
from cubelet.runtime.tensors import TensorArgument, address_of, as_tensor


def require_tensor(value: Dynamic, name: str) -> TensorArgument:
    tensor = as_tensor(value, f"'{name}'")
    if tensor is None:
        raise LaunchError(f"'{name}' must be a tensor, but it is {describe(value)}")
    return tensor


def require_output(
    out: Dynamic, shape: tuple[int, ...], dtype: DType | None, name: str = "out"
) -> TensorArgument:
    target = require_tensor(out, name)
    if target.shape != shape or (dtype is not None and target.dtype is not dtype):
        raise LaunchError(
            f"'{name}' must be {dtype or 'a tensor'} of shape {shape}, "
            f"not {target.dtype} of shape {target.shape}"
        )
    if target.read_only is not None or overlaps_itself(target):
        raise LaunchError(f"'{name}' cannot be written: {target.read_only or 'it overlaps itself'}")
    return target


def empty_like(x: Dynamic, shape: tuple[int, ...], dtype: DType) -> Dynamic:
    """A tensor that kernels can write, where `x` lives. `as_kind_of` finishes it."""
    try:
        return taped(_allocate(x, shape, dtype), empty_like, x, shape, dtype)
    except (OverflowError, RuntimeError, TypeError, ValueError):
        if math.prod(filter(None, shape)) * dtype.itemsize > sys.maxsize:
            raise LaunchError(f"a result of shape {shape} is too large for any memory") from None
        raise


def taped(tensor: Dynamic, *how: Dynamic) -> Dynamic:
    """Tell the tape, if one is running, of the function and the arguments that made a tensor."""
    if (tape := observers.tape.get()) is not None:
        tape.made(tensor, *how)
    return tensor


def _allocate(x: Dynamic, shape: tuple[int, ...], dtype: DType) -> Dynamic:
    if isinstance(x, np.ndarray):
        return np.empty(shape, dtype.dtype)
    if isinstance(x, DeviceTensor):
        return x._new(x.device, dtype, shape)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        made = x.new_empty(shape, dtype=torch_type(dtype))
        if made.is_cpu and made.nbytes >= HUGE_BYTES and type(made) is torch.Tensor:
            prefer_huge_pages(address_of(made), made.nbytes)
        return made
    device = require_tensor(x, "x").device
    if device is None:
        return np.empty(shape, dtype.dtype)
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(x, cupy.ndarray):
        with x.device:
            return cupy.empty(shape, dtype.dtype)
    return DeviceTensor._concrete._new(device, dtype, shape)


@functools.cache
def torch_type(dtype: DType) -> Dynamic:
    name = "float4_e2m1fn_x2" if dtype is e2m1x2 else dtype.dtype.name
    if (found := getattr(sys.modules["torch"], name, None)) is None:
        raise LaunchError(f"PyTorch has no type for {dtype}", "pass a cb.Array instead")
    return found


def as_kind_of(x: Dynamic, result: Dynamic) -> Dynamic:
    if isinstance(x, np.ndarray | DeviceTensor) or not hasattr(x, "__array_namespace__"):
        return result
    if not isinstance(result, np.ndarray | DeviceTensor):
        return result
    library = x.__array_namespace__()
    found = (library.asarray if isinstance(result, np.ndarray) else library.from_dlpack)(result)
    # JAX narrows 64-bit types unless it is told not to.
    narrowed = isinstance(found.dtype, np.dtype) and found.dtype.itemsize < result.dtype.itemsize
    if narrowed and found.dtype.kind != "f" and not np.array_equal(found, np.asarray(result)):
        raise LaunchError(
            f"the result needs 64 bits, and {library.__name__} would cut it to {found.dtype}",
            "turn on its 64-bit types, as with jax.config.update('jax_enable_x64', True)",
        )
    return found


@kernel
def _copy(source: Tensor, target: Tensor) -> None:
    target[coords()] = source[coords()]


def copy(source: Dynamic, target: Dynamic) -> Dynamic:
    """Fill `target` from a tensor that is at least as large and does not overlap it."""
    _copy.over(require_tensor(target, "target").shape)(source, target)
    return target


def overlap(a: TensorArgument, b: TensorArgument) -> bool:
    """Whether two tensors may share memory."""
    (start, end), (first, last) = a.bounds(), b.bounds()
    return start < last and first < end


def overlaps_itself(tensor: TensorArgument) -> bool:
    if 0 in tensor.shape or is_one_to_one(tensor.shape, tensor.strides):
        return False
    # Interleaved axes may still miss each other, which only a search can tell.
    view = host_view(tensor, tensor.address)
    rows = (view[(0,) * axis] for axis in range(view.ndim))
    return any(np.shares_memory(row[:1], row[1:]) for row in rows)
