"""`cb.empty`, `cb.zeros` and `cb.asarray`: arrays whose memory exists from the start."""

from __future__ import annotations

import sys

import numpy as np

from cubelet import pickles
from cubelet.array._array import Array
from cubelet.array._errors import KindError, ShapeError
from cubelet.array._pairs import Complex, find_complex, paired, parts
from cubelet.devices.device import Device
from cubelet.errors import DeviceError, LaunchError
from cubelet.ir.nodes import Lanes
from cubelet.lang import dtypes
from cubelet.lang.annotations import Tensor
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.positions import ABSOLUTE_POS
from cubelet.lang.values.storage import local
from cubelet.ops._numbers import element_type
from cubelet.ops._results import require_tensor
from cubelet.runtime import observers, placement, shapes
from cubelet.runtime.kernel import kernel
from cubelet.runtime.staging import host_view
from cubelet.runtime.tensors import as_tensor, is_torch
from cubelet.runtime.tracebacks import entry_point


@entry_point
def empty(shape: Dynamic, dtype: object = dtypes.f32, device: Device | str | None = None) -> Array:
    """An array whose elements have not been set."""
    return Array._new(placement.device(device), element_type(dtype), shapes.sizes(shape, "a shape"))


@entry_point
def zeros(shape: Dynamic, dtype: object = dtypes.f32, device: Device | str | None = None) -> Array:
    """An array of zeros."""
    sizes = shapes.sizes(shape, "a shape")
    array = Array._new(placement.device(device), element_type(dtype), sizes, zeroed=True)
    if observers.recording.get() is not None:
        _clear.over(array.size)(array)
    return array


@kernel
def _clear(x: Tensor) -> None:
    """What a graph repeats, so that each replay starts from zeros."""
    x.flat[ABSOLUTE_POS] = local(1, x.dtype)[0]


@entry_point
def asarray(
    x: Dynamic, dtype: object = None, device: Device | str | None = None, copy: bool | None = None
) -> Array:
    """`x` as an array on a device: by default its own, or for host data the default device.

    It shares `x`'s memory, if that is the device's own, unless it must convert or `copy` is true.
    """
    try:
        if find_complex(dtype) or find_complex(getattr(x, "dtype", None)):
            return _complex(x, dtype, device, copy)
        return _real(_borrowed(x), dtype, device, copy)
    except MemoryError as error:
        raise DeviceError(f"the host is out of memory for a copy of the array: {error}") from None


def _real(x: Dynamic, dtype: object, device: Device | str | None, copy: bool | None) -> Array:
    home = x.device if isinstance(x, Array) and device is None else placement.device(device)
    wanted = None if dtype is None else element_type(dtype)
    if isinstance(x, Array) and x.device is home and wanted in (None, x.dtype):
        if not copy or home.supports(x.dtype):
            return x._copy() if copy else x
    source = _on_host(x, wanted)
    if wanted is dtypes.e2m1x2 and source.dtype == np.uint8:
        source = source.view(wanted.dtype)  # Bytes are pairs already, as they are to `cb.Tensor`.
    rounds = wanted is dtypes.tf32 and not (isinstance(x, Array) and x.dtype is wanted)
    converts = wanted is not None and (source.dtype != wanted.dtype or rounds)
    if copy is False and (converts or home._memory is not None or not _shares(x)):
        raise ShapeError(f"this cannot become an array on {home} without a copy")
    element = x.dtype if isinstance(x, Array) else element_type(source.dtype)
    element, source = (
        wanted or element,
        np.asarray(wanted(source)) if wanted and converts else source,
    )
    if home._memory is None:
        source = source.copy() if copy else source
        if is_torch(x) and not (copy or converts):
            _forbid_resizing(x)
        tensor = require_tensor(source, "the array")
        tensor.dtype, tensor.device = element, home
        return Array._borrow(tensor)
    array, packed = Array._new(home, element, source.shape), np.ascontiguousarray(source)
    home._memory.upload(array._allocation, 0, packed.ctypes.data, packed.nbytes)
    return array


def _complex(x: Dynamic, dtype: object, device: Device | str | None, copy: bool | None) -> Array:
    wanted = find_complex(x.dtype if dtype is None else dtype)
    if wanted is None:
        raise KindError(f"complex numbers cannot become {dtype}", "take real(x) or abs(x) first")
    if isinstance(x, Complex):
        return paired(*(asarray(part, wanted.part, device, copy) for part in parts(x)))
    if copy is False:
        raise ShapeError("this cannot become a complex array without a copy")
    if is_torch(x):
        device, x = device or require_tensor(x.real, "x").device, x.detach().cpu().resolve_conj()
    home = x.device if isinstance(x, Array) and device is None else device
    values = _as_numpy(x, wanted.dtype)
    return paired(*(asarray(part.copy(), None, home) for part in (values.real, values.imag)))


def _as_numpy(x: Dynamic, dtype: Dynamic) -> Lanes:
    try:
        return np.asarray(x, dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise ShapeError(f"this cannot become an array: {error}") from None


@pickles.reader("array")
def _unpickled(data: Lanes, dtype: DType, shape: tuple[int, ...], device: Device) -> Array:
    values = data.view(dtype.dtype).reshape(shape)
    return asarray(values, dtype, device, copy=None if data.flags.writeable else True)


def _borrowed(x: Dynamic) -> Dynamic:
    """An array over another library's device memory. Anything else stays as it is."""
    tensor = None if isinstance(x, np.ndarray | Array) else as_tensor(x, "the array")
    if tensor is None or tensor.device is None:
        return x
    # A new PyTorch tensor, since the old one could be pointed at other memory.
    tensor.owner = x.detach() if is_torch(x) else tensor.owner
    return Array._borrow(tensor)


def _forbid_resizing(tensor: Dynamic) -> None:
    """Resizing would free the memory. PyTorch refuses to once a storage has a NumPy view."""
    tensor.new_empty(0, dtype=sys.modules["torch"].uint8).set_(tensor.untyped_storage()).numpy()


def _shares(x: Dynamic) -> bool:
    """Whether `_on_host` gives a view of `x`."""
    if isinstance(x, Array):
        return x.device._memory is None
    if isinstance(x, np.ndarray):
        return bool(x.dtype.isnative and x.flags.aligned)
    return as_tensor(x, "the array") is not None


def _on_host(x: Dynamic, wanted: DType | None) -> Lanes:
    if isinstance(x, Array):
        return np.asarray(x)
    if isinstance(x, np.ndarray) and x.dtype.names and dtypes.find_dtype(x.dtype) is None:
        raise LaunchError(
            "a cb.Array cannot hold records",
            "pass the structured array to the kernel as it is, or make an array of each field",
        )
    if isinstance(x, np.ndarray) and not (x.dtype.isnative and x.flags.aligned):
        x = x.astype(x.dtype.newbyteorder("="))
    tensor = as_tensor(x, "the array")
    if tensor is None:
        return _as_numpy(x, float if wanted is not None and wanted.is_float else None).copy()
    if isinstance(tensor.owner, np.ndarray):
        return np.asarray(tensor.owner).view()
    view = host_view(tensor, tensor.address)
    if tensor.read_only is not None:
        view.flags.writeable = False
    return view
