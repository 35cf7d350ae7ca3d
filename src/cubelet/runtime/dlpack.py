"""Reads DLPack capsules, and relabels NumPy's for the types and devices that NumPy lacks.

A capsule that is read is never marked as used, so its own destructor frees the tensor.
"""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass

from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic

HOST, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
VERSION = (1, 1)
# The code of a kind of number that kernels lack.
COMPLEX = 5
_READ_ONLY, _COPIED, _PADDED = 1, 2, 4

# Each type's code, bits and lanes. One of under 8 bits in all is padded to a byte.
_TYPES = {
    **{
        dtype: (0, 8 * dtype.itemsize, 1)
        for dtype in (dtypes.i8, dtypes.i16, dtypes.i32, dtypes.i64)
    },
    **{
        dtype: (1, 8 * dtype.itemsize, 1)
        for dtype in (dtypes.u8, dtypes.u16, dtypes.u32, dtypes.u64)
    },
    **{dtype: (2, 8 * dtype.itemsize, 1) for dtype in (dtypes.f16, dtypes.f32, dtypes.f64)},
    dtypes.bf16: (4, 16, 1),
    dtypes.bool_: (6, 8, 1),
    dtypes.e4m3: (10, 8, 1),
    dtypes.e5m2: (12, 8, 1),
    dtypes.ue8m0: (14, 8, 1),
    dtypes.e2m3: (15, 6, 1),
    dtypes.e3m2: (16, 6, 1),
    dtypes.e2m1: (17, 4, 1),
    dtypes.e2m1x2: (17, 4, 2),
}
_BY_CODE = {code: dtype for dtype, code in _TYPES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class _ExchangeTable(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("others", ctypes.c_void_p * 4),
        ("fill", ctypes.c_void_p),
    )


TENSOR_BYTES = ctypes.sizeof(_Tensor)
OFFSETS: dict[str, int] = {name: getattr(_Tensor, name).offset for name, *_ in _Tensor._fields_}

_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: object) -> tuple[_Tensor, _Versioned | None]:
    if not _is_named(capsule, b"dltensor_versioned"):
        return _Tensor.from_address(_pointer(capsule, b"dltensor")), None
    managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if managed.major != VERSION[0]:
        raise BufferError(f"it is of DLPack {managed.major}, not {VERSION[0]}")
    return managed.tensor, managed


class Imported:
    """Another library's tensor, which lives as long as this does. Strides count elements.

    `stream` is the one that will use it. `dtype` is None if kernels have no such type.
    """

    def __init__(self, source: Dynamic, stream: int | None) -> None:
        options = {} if stream is None else {"stream": stream}
        try:
            self._capsule = source.__dlpack__(max_version=VERSION, **options)
        except TypeError:
            self._capsule = source.__dlpack__(**options)
        tensor, managed = _open(self._capsule)
        # Before version 1 a capsule could not say that it may be written.
        flags = managed.flags if managed else _READ_ONLY
        self.code = tensor.code, tensor.bits, tensor.lanes
        whole_bytes = tensor.bits * tensor.lanes >= 8 or flags & _PADDED
        self.dtype = _BY_CODE.get(self.code) if whole_bytes else None
        self.writable = not flags & (_READ_ONLY | _COPIED)
        self.address: int = (tensor.data or 0) + tensor.byte_offset
        self.shape: tuple[int, ...] = tuple(tensor.shape[: tensor.ndim])
        self.strides = (
            tuple(tensor.strides[: tensor.ndim]) if tensor.strides else packed(self.shape)
        )
        self.nbytes: int = math.prod(self.shape) * -(-tensor.bits * tensor.lanes // 8)


@dataclass(frozen=True)
class Exchange:
    """A library's C function that describes its tensors, `function(tensor, DLTensor*)`.

    `kind` has the two words that hold one tensor's device, rank and type, by their first fields.
    """

    function: int
    kind: dict[str, int]

    @classmethod
    def of(cls, sample: object) -> Exchange | None:
        capsule, label = getattr(sample, "__dlpack_c_exchange_api__", None), b"dlpack_exchange_api"
        if not _is_named(capsule, label):
            return None
        table, tensor = _ExchangeTable.from_address(_pointer(capsule, label)), _Tensor()
        if table.major != VERSION[0] or not table.fill:
            return None
        fill = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(table.fill)
        try:
            fill(sample, ctypes.byref(tensor))
        except (BufferError, RuntimeError):
            return None
        words = memoryview(bytes(tensor)).cast("q")
        return cls(table.fill, {n: words[OFFSETS[n] // 8] for n in ("device_type", "ndim")})


def packed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a row-major tensor with no gaps."""
    return tuple(math.prod(size or 1 for size in shape[k + 1 :]) for k in range(len(shape)))


def relabel(capsule: object, dtype: DType, device: tuple[int, int]) -> object:
    """Give a capsule of unsigned integers its true type and device."""
    tensor, managed = _open(capsule)
    tensor.code, tensor.bits, tensor.lanes = _TYPES.get(dtype, _TYPES[dtypes.f32])
    tensor.device_type, tensor.device_id = device
    if tensor.bits * tensor.lanes < 8:
        if managed is None:
            raise BufferError(f"an array of {dtype} needs DLPack 1.1, to say that it is padded")
        managed.minor, managed.flags = max(managed.minor, 1), managed.flags | _PADDED
    if 0 in tensor.shape[: tensor.ndim] and device[0] != HOST:
        tensor.data = None
    return capsule
