"""Complex numbers. An array of them is two real arrays, so no kernel knows of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Concatenate, NoReturn, ParamSpec, Self, cast

import numpy as np

from cubelet import pickles
from cubelet.array._array import Array
from cubelet.array._errors import KindError
from cubelet.ir.nodes import Lanes
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic

P = ParamSpec("P")


class ComplexType:
    """Two floats of the type `part`. NumPy accepts it wherever it takes a dtype."""

    def __init__(self, part: DType) -> None:
        self.part, self.itemsize = part, 2 * part.itemsize
        self.name = f"complex{8 * self.itemsize}"
        self.dtype: np.dtype[np.generic] = np.dtype(self.name)

    def __repr__(self) -> str:
        return f"cb.array.{self.name}"

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> pickles.Reduced:
        return pickles.reduced("complex dtype", self.part)

    def __eq__(self, other: object) -> bool:
        return (find_complex(other) if isinstance(other, np.dtype | type) else other) is self

    def __hash__(self) -> int:
        return hash(self.dtype)


complex64, complex128 = ComplexType(dtypes.f32), ComplexType(dtypes.f64)


@pickles.reader("complex dtype")
def complex_of(part: DType) -> ComplexType:
    """The narrowest that holds a float."""
    return complex128 if part is dtypes.f64 else complex64


def find_complex(spec: Dynamic) -> ComplexType | None:
    """The type that one of these, its name, or a NumPy or PyTorch dtype stands for."""
    if isinstance(spec, ComplexType | DType):
        return spec if isinstance(spec, ComplexType) else None
    name = spec.__name__ if isinstance(spec, type) else str(spec).removeprefix("torch.")
    return {"complex64": complex64, "complex128": complex128, "complex": complex128}.get(name)


def _refuse(_: object) -> NoReturn:
    raise KindError("this takes real numbers, not complex ones", "pass real(x) and imag(x)")


class Complex(Array):
    """Its parts have the same strides, so what is a view of one is a view of the other."""

    __slots__ = ("_imag", "_real")

    _real: Array
    _imag: Array
    _cell: Dynamic = property(_refuse)
    dtype: Dynamic = property(lambda self: complex_of(self._form.dtype))

    def __reduce__(self) -> pickles.Reduced:
        return pickles.reduced("complex array", self._real, self._imag)

    def _copy(self) -> Self:
        return cast(Self, paired(self._real._copy(), self._imag._copy()))

    def numpy(self) -> Lanes:
        result: Dynamic = np.empty(self.shape, self.dtype.dtype)
        result.real, result.imag = self._real.numpy(), self._imag.numpy()
        return cast(Lanes, result)

    def __array__(self, dtype: Dynamic = None, copy: bool | None = None) -> Lanes:
        if copy is False:
            raise ValueError("a complex array cannot be read without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """DLPack has the parts side by side, so this gives a copy, in host memory."""
        if copy is False or tuple(dl_device or self.__dlpack_device__()) != (1, 0):
            raise BufferError("a complex array can only be copied to the host")
        return self.numpy().__dlpack__(max_version=max_version)


@pickles.reader("complex array")
def paired(real: Array, imag: Array) -> Complex:
    """The parts have one shape and the same strides, and are f32 or f64."""
    x = object.__new__(Complex)
    x._form, x._real, x._imag = real._form, real, imag
    return x


def partwise(
    function: Callable[Concatenate[Array, P], Array],
) -> Callable[Concatenate[Array, P], Array]:
    """Lets a function that only moves or adds its first argument's elements take complex ones."""

    @functools.wraps(function)
    def either(x: Array, /, *arguments: P.args, **keywords: P.kwargs) -> Array:
        if type(x) is not Complex:
            return function(x, *arguments, **keywords)
        return paired(*(function(part, *arguments, **keywords) for part in parts(x)))

    return either


def parts(x: Array) -> tuple[Array, ...]:
    """A real array has one."""
    return (x._real, x._imag) if isinstance(x, Complex) else (x,)


def from_parts(*found: Array) -> Array:
    return paired(*found) if len(found) == 2 else found[0]
