"""New arrays. One of equal elements takes no memory until it is needed, and then fuses."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from cubelet.array import _conversion
from cubelet.array._array import Array
from cubelet.array._errors import KindError, RangeError, ShapeError, public
from cubelet.array._forms import fresh
from cubelet.array._operations import any_array, copied
from cubelet.array._pairs import ComplexType, complex64, paired
from cubelet.array._promotion import promoted
from cubelet.array._types import Element, astype, class_of, copy_of, element, part_of
from cubelet.array._views import broadcast_to, shape_of
from cubelet.devices import registry
from cubelet.devices.device import Device
from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.trace import Dynamic
from cubelet.runtime import observers, placement
from cubelet.runtime.tensors import as_tensor

Place: TypeAlias = Device | str | None
Sizes: TypeAlias = int | Sequence[int]

_DLPACK_HOST = 1


def type_for(classes: Sequence[type], dtype: Dynamic, device: Device) -> Element:
    """`dtype` if it is given, and else the default for numbers of Python's classes."""
    if dtype is not None:
        return element(dtype)
    if classes == [float]:
        return dtypes.f32
    return complex64 if complex in classes else promoted(classes or [float], device)


def _own(x: Array, dtype: Dynamic) -> Dynamic:
    return x.dtype if dtype is None else dtype


@public
def asarray(
    obj: Dynamic, /, *, dtype: Dynamic = None, device: Place = None, copy: bool | None = None
) -> Array:
    """An array from numbers, nested sequences or any tensor.

    Another library's tensor is copied unless `copy` is False, since work on shared memory cannot
    be put off and fused.
    """
    if isinstance(obj, Array):
        found = astype(obj, _own(obj, dtype), copy=bool(copy), device=device)
        if copy is False and found is not obj:
            raise ShapeError(f"this cannot become {found.dtype} on {found.device} without a copy")
        return found
    if isinstance(obj, np.generic) or not isinstance(obj, numbers.Number | list | tuple | range):
        return _from_tensor(np.asarray(obj) if np.isscalar(obj) else obj, dtype, device, copy)
    if copy is False:
        raise ShapeError("Python's numbers cannot become an array without a copy")
    if isinstance(obj, numbers.Number):
        return full((), obj, dtype=dtype, device=device)
    return _from_sequence(obj, dtype, device)


def _renewed(x: Array) -> Array:
    """Each replay of a graph starts from the same values, as it does for `zeros`."""
    return x if observers.recording.get() is None else copy_of(x)


def _from_tensor(obj: Dynamic, dtype: Dynamic, device: Place, copy: bool | None) -> Array:
    try:
        known = as_tensor(obj, "the array") is not None
    except LaunchError:
        known = hasattr(obj, "resolve_conj") or isinstance(obj, np.ndarray)
    if not known and hasattr(obj, "__array__"):
        obj = np.asarray(obj)
    if isinstance(obj, np.ndarray):
        element(obj.dtype.newbyteorder("="))
    found = _conversion.asarray(obj, dtype, device, copy is not False)
    return found if copy is False else _renewed(found)


def _leaves(nest: Dynamic) -> dict[type, Dynamic]:
    """One of each class of thing that is at the bottom of nested sequences."""
    found = {type(each): each for each in nest}
    if not any(issubclass(kind, list | tuple | range) for kind in found):
        return found
    found = {}
    for each in nest:
        found |= _leaves(each if isinstance(each, list | tuple | range) else [each])
    return found


def _from_sequence(nest: Dynamic, dtype: Dynamic, device: Place) -> Array:
    leaves = _leaves(nest)
    beside = next((x.device for x in leaves.values() if isinstance(x, Array)), None)
    home = placement.device(device or beside)
    typed = [x for x in leaves.values() if hasattr(x, "dtype")]
    classes = [class_of(x) for x in leaves.values() if not hasattr(x, "dtype")]
    wanted = None if typed and dtype is None else type_for(classes, dtype, home)
    if complex in classes and not isinstance(wanted, ComplexType | None):
        raise KindError(f"complex numbers cannot become {wanted}")
    exact: Dynamic = None if wanted is None or not classes else wanted.dtype
    if exact is not None and isinstance(wanted, dtypes.DType) and wanted.is_float:
        exact = float  # Cubelet then rounds them, as it knows more types than NumPy.
    try:
        with np.errstate(over="ignore"):
            values = np.array(nest, exact)
    except OverflowError as error:
        raise RangeError(f"these numbers do not fit {wanted}: {error}") from None
    except ValueError as error:
        raise ShapeError(f"this cannot become an array: {error}") from None
    return _renewed(_conversion.asarray(values, wanted, home))


@public
def from_dlpack(x: Dynamic, /, *, device: Place = None, copy: bool | None = None) -> Array:
    """It shares the tensor's memory unless `copy` is true, or it is complex or changes device."""
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"a {type(x).__name__} has no __dlpack__")
    if isinstance(x, Array):
        return asarray(x, device=device, copy=copy)
    if x.__dlpack_device__()[0] == _DLPACK_HOST:
        device = device or "cpu"
        try:
            as_tensor(x, "x")
        except LaunchError:
            x = np.from_dlpack(x)
    return _conversion.asarray(x, None, device, copy)


@public
def full(
    shape: Sizes, fill_value: Dynamic, *, dtype: Dynamic = None, device: Place = None
) -> Array:
    """The type is by default that for such a number, or that of an array, which is broadcast."""
    if isinstance(fill_value, Array):
        value = astype(fill_value, _own(fill_value, dtype), copy=False, device=device)
        return copy_of(broadcast_to(value, shape_of(shape)))
    kind = class_of(fill_value)
    home = registry.default_device() if device is None else placement.device(device)
    wanted, number = type_for([kind], dtype, home), kind(fill_value)
    form = fresh(home, part_of(wanted), shape_of(shape))
    if isinstance(wanted, ComplexType):
        return paired(copied(number.real, form), copied(number.imag, form))
    if kind is complex:
        raise KindError(f"{number} cannot become {wanted}")
    return copied(number, form)


@public
def zeros(shape: Sizes, *, dtype: Dynamic = None, device: Place = None) -> Array:
    """Of float32 by default."""
    return full(shape, 0.0, dtype=dtype, device=device)


@public
def ones(shape: Sizes, *, dtype: Dynamic = None, device: Place = None) -> Array:
    """Of float32 by default."""
    return full(shape, 1.0, dtype=dtype, device=device)


@public
def empty(shape: Sizes, *, dtype: Dynamic = None, device: Place = None) -> Array:
    """Its elements have not been set."""
    home = placement.device(device)
    if isinstance(wanted := type_for([], dtype, home), ComplexType):
        return paired(*(Array._new(home, wanted.part, shape_of(shape)) for _ in range(2)))
    return Array._new(home, wanted, shape_of(shape))


@public
def full_like(
    x: Array, /, fill_value: Dynamic, *, dtype: Dynamic = None, device: Place = None
) -> Array:
    """With the shape of `x`, and by default its type and device."""
    if type(x) is Array and dtype is None and device is None and type(fill_value) in (int, float):
        return copied(fill_value, fresh(x.device, x.dtype, x.shape))
    return full(any_array(x).shape, fill_value, dtype=_own(x, dtype), device=device or x.device)


@public
def zeros_like(x: Array, /, *, dtype: Dynamic = None, device: Place = None) -> Array:
    """With the shape of `x`, and by default its type and device."""
    return full_like(x, 0, dtype=dtype, device=device)


@public
def ones_like(x: Array, /, *, dtype: Dynamic = None, device: Place = None) -> Array:
    """With the shape of `x`, and by default its type and device."""
    return full_like(x, 1, dtype=dtype, device=device)


@public
def empty_like(x: Array, /, *, dtype: Dynamic = None, device: Place = None) -> Array:
    """With the shape of `x`, and by default its type and device."""
    return empty(any_array(x).shape, dtype=_own(x, dtype), device=device or x.device)
