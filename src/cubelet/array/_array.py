"""The array type, and the ways to read one back or to lend it to another library."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, Self, TypeAlias

import numpy as np

from cubelet import pickles
from cubelet.array import _tape
from cubelet.array._buffers import Buffer, vector
from cubelet.array._forms import Form, form, fresh
from cubelet.array._fusion.nodes import Call, Layout, Result, shared
from cubelet.array._tape import Cell
from cubelet.devices import deferred
from cubelet.devices.device import Allocation, Device
from cubelet.devices.tensor import DeviceTensor
from cubelet.errors import DeviceError, LaunchError
from cubelet.ir.nodes import Lanes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.ops._results import copy as copy_into
from cubelet.runtime import dlpack, observers
from cubelet.runtime.staging import host_view
from cubelet.runtime.tensors import TensorArgument
from cubelet.runtime.tracebacks import entry_point

_DLPACK_HOST = (1, 0)

Unary: TypeAlias = "Callable[[Array], Array]"
Binary: TypeAlias = "Callable[[Array, Dynamic], Array]"


def _of_form(name: str) -> Dynamic:
    return property(operator.attrgetter(f"_form.{name}"))


class Array(DeviceTensor):
    """A tensor on a device. Make one with `cb.asarray`, or with any function of `cubelet.array`."""

    __module__ = "cubelet"
    __slots__ = ("_cell", "_form")

    _form: Form
    _cell: Cell
    device: Device = _of_form("device")
    dtype: DType = _of_form("dtype")
    shape: tuple[int, ...] = _of_form("shape")
    strides: tuple[int, ...] = _of_form("strides")
    size: int = _of_form("size")

    if TYPE_CHECKING:
        # `_operators.py` adds these, which need the functions that are built on this class.
        __abs__: ClassVar[Unary]
        __invert__: ClassVar[Unary]
        __neg__: ClassVar[Unary]
        __pos__: ClassVar[Unary]
        __add__: ClassVar[Binary]
        __and__: ClassVar[Binary]
        __floordiv__: ClassVar[Binary]
        __ge__: ClassVar[Binary]
        __getitem__: ClassVar[Binary]
        __gt__: ClassVar[Binary]
        __le__: ClassVar[Binary]
        __lshift__: ClassVar[Binary]
        __lt__: ClassVar[Binary]
        __matmul__: ClassVar[Binary]
        __mod__: ClassVar[Binary]
        __mul__: ClassVar[Binary]
        __or__: ClassVar[Binary]
        __pow__: ClassVar[Binary]
        __radd__: ClassVar[Binary]
        __rand__: ClassVar[Binary]
        __rfloordiv__: ClassVar[Binary]
        __rlshift__: ClassVar[Binary]
        __rmatmul__: ClassVar[Binary]
        __rmod__: ClassVar[Binary]
        __rmul__: ClassVar[Binary]
        __ror__: ClassVar[Binary]
        __rpow__: ClassVar[Binary]
        __rrshift__: ClassVar[Binary]
        __rshift__: ClassVar[Binary]
        __rsub__: ClassVar[Binary]
        __rtruediv__: ClassVar[Binary]
        __rxor__: ClassVar[Binary]
        __sub__: ClassVar[Binary]
        __truediv__: ClassVar[Binary]
        __xor__: ClassVar[Binary]
        __setitem__: ClassVar[Callable[[Array, Dynamic, Dynamic], None]]
        __iter__: ClassVar[Callable[[Array], Iterator[Array]]]
        __eq__: ClassVar[Dynamic]
        __ne__: ClassVar[Dynamic]
        T: Array
        mT: Array

    def __init__(self) -> None:
        raise TypeError("make an Array with cb.asarray, cb.empty or cb.zeros")

    def __reduce__(self) -> pickles.Reduced:
        # By value, as a NumPy array of bytes, which protocol 5 can send out of band.
        data = self.numpy().reshape(-1).view(np.uint8)
        return pickles.reduced("array", data, self.dtype, self.shape, self.device)

    @property
    def _address(self) -> int:
        buffer = self._cell.claim()
        return buffer._address + self._form.offset * self._form.dtype.itemsize

    @property
    def _allocation(self) -> Allocation:
        return self._cell.claim()._allocation

    @property
    def _writable(self) -> bool:
        return self._form.writable

    @classmethod
    def _new(
        cls, device: Device, dtype: DType, shape: tuple[int, ...], *, zeroed: bool = False
    ) -> Array:
        new = fresh(device, dtype, shape)
        try:
            buffer = vector(device, dtype, new.size, zeroed=zeroed)
        except DeviceError:
            # A tape may be all that keeps an array that was dropped.
            deferred.finish()
            buffer = vector(device, dtype, new.size, zeroed=zeroed)
        return wrap(new, Cell(buffer))

    @classmethod
    def _borrow(cls, tensor: TensorArgument, allocation: Allocation | None = None) -> Array:
        buffer = Buffer._borrow(tensor, allocation)
        offset = (tensor.address - buffer._address) // tensor.dtype.itemsize
        place = Layout(tensor.shape, tensor.strides, offset), buffer.shape[0], buffer._writable
        return wrap(form(buffer.device, tensor.dtype, *place), Cell(buffer))

    def _view(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Array:
        return wrap(self._form.viewed(shape, strides, offset), self._cell)

    def _pin(self) -> None:
        self._cell.claim().pinned = True

    def _updated(self, update: Callable[..., object], *others: Dynamic) -> Array | None:
        if any(type(x) is not Array for x in (self, *others)):
            return None
        result = fresh(self.device, self.dtype, self.shape)
        return called(_filling(update), [self, *others], [result], updates=True)[0]

    def _copy(self) -> Self:
        """By a launch, so it stays on the device and a graph repeats it."""
        result: Self = copy_into(self, self._new(self.device, self.dtype, self.shape))
        return result

    def _lent(self) -> Lanes:
        """A NumPy array with its address, which only the host's memory lets NumPy follow."""
        layout = self.shape, self.strides, self._address
        tensor = TensorArgument(self._cell.claim().loan(), self.dtype, *layout, None, None)
        view = host_view(tensor, tensor.address)
        view.flags.writeable = self._writable
        return view

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no len()")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"cb.Array(shape={self.shape}, dtype={self.dtype!r}, device={self.device.name!r})"

    @entry_point
    def numpy(self) -> Lanes:
        """A copy in host memory, once all work on it before this call has finished."""
        observers.refuse_reading()
        return self._cell.read()._view(*self._form.layout).numpy()

    @entry_point
    def __array__(self, dtype: Dynamic = None, copy: bool | None = None) -> Lanes:
        observers.refuse_reading()
        if self.device._memory is None:
            return np.array(self._lent(), dtype, copy=copy)
        if copy is False:
            raise ValueError(f"an array on {self.device} cannot be read without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device._dlpack_type, int(self.device.name.partition(":")[2] or 0)

    @entry_point
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        here, bits = self.__dlpack_device__(), f"u{self.dtype.itemsize}"
        there = here if dl_device is None else (int(dl_device[0]), dl_device[1])
        if there != here and (there != _DLPACK_HOST or copy is False):
            raise BufferError(f"an array on {self.device} cannot be shared with device {there}")
        if there == _DLPACK_HOST:
            if stream is not None:
                raise BufferError("an array on the host has no stream")
            copy = copy or there != here
            view = np.asarray(self) if copy else self._lent()
        else:
            source = self._copy() if copy else self
            self.device._lend(source._allocation, stream)
            view, copy = source._lent(), False
        capsule = view.view(bits).__dlpack__(max_version=max_version, copy=copy)
        return dlpack.relabel(capsule, self.dtype, there)


DeviceTensor._concrete = Array
_blank = functools.partial(object.__new__, Array)


def wrap(form: Form, cell: Cell) -> Array:
    x = _blank()
    x._form, x._cell = form, cell
    return x


def common_device(operands: Sequence[Array]) -> Device:
    device = operands[0].device
    if other := next((x.device for x in operands if x.device is not device), None):
        raise LaunchError(
            f"the arrays of one operation are on both {device} and {other}",
            f"move them together with x.to_device({device.name!r})",
        )
    return device


def called(
    function: Callable[[Sequence[Dynamic], Sequence[Dynamic]], object],
    operands: Sequence[Array],
    results: Sequence[Form],
    *,
    updates: bool = False,
) -> list[Array]:
    """Put off `function(results, operands)`, which fills tensors with the library's kernels.

    It must not fail for these forms. It gets plain tensors, and each result's form is `fresh`. If
    it `updates`, the first result may be the first operand.
    """
    if operands:
        common_device(operands)
    return planned(function, [x._form for x in operands], results, updates=updates)(operands)


def planned(
    function: Callable[[Sequence[Dynamic], Sequence[Dynamic]], object],
    forms: Sequence[Form],
    results: Sequence[Form],
    *,
    updates: bool = False,
) -> Callable[[Sequence[Array]], list[Array]]:
    """`called`, for any operands of these forms."""
    device = (*forms, *results)[0].device
    layouts = tuple(f.layout for f in forms), function, tuple(f.layout for f in results)
    node = shared(Call, device, results[0].dtype, (), *layouts, updates)
    made = [shared(Result, device, each.dtype, (each.size,), ()) for each in results]
    return lambda operands: [
        *map(wrap, results, _tape.call(node, [x._cell for x in operands], made))
    ]


@functools.lru_cache(maxsize=256)
def _filling(update: Callable[..., object]) -> Callable[..., object]:
    return lambda results, operands: update(*operands, out=results[0])
