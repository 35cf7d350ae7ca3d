"""The number types that users name, and the rules by which two of them meet."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from cubelet import pickles
from cubelet.errors import CompileError
from cubelet.ir import types
from cubelet.ir.types import Type
from cubelet.lang import trace
from cubelet.lang.trace import Dynamic


class DType:
    """A number type. Calling it converts a value; NumPy accepts it wherever it takes a dtype."""

    __module__ = "cubelet"

    def __init__(self, name: str, type: Type, numpy: np.dtype[np.generic] | None = None) -> None:
        self.name = name
        self.is_float = type.is_float or numpy is not None
        self.is_integer = type.is_integer and numpy is None
        self.is_signed = (type.is_signed or self.is_float) and type is not types.UE8M0
        self._type, self._numpy = type, numpy

    def __repr__(self) -> str:
        return f"cb.{self.name}"

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> pickles.Reduced:
        return pickles.reduced("dtype", self.name)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, np.dtype | type):
            return find_dtype(other) is self
        return self is other

    def __hash__(self) -> int:
        return hash(self._numpy or self._type.numpy)

    def __call__(self, value: Dynamic = 0) -> Dynamic:
        from cubelet.lang.values.casts import cast  # Casts are defined in terms of this class.

        return cast(value, self)

    @property
    def dtype(self) -> np.dtype[np.generic]:
        """The NumPy dtype."""
        return self._numpy or lowered(self).numpy

    @property
    def itemsize(self) -> int:
        return (lowered(self) if self is index else self._type).size

    @property
    def min(self) -> float:
        """The lowest finite value."""
        return _float_limits(self)[0] if self.is_float else lowered(self).lowest

    @property
    def max(self) -> float:
        """The highest finite value."""
        return _float_limits(self)[1] if self.is_float else lowered(self).highest


_BY_TYPE = {type: DType(type.name, type) for type in types.SCALARS}
bool_, i8, i16, i32, i64, u8, u16, u32, u64, f16, f32, f64 = list(_BY_TYPE.values())[:12]
bf16, e4m3, e5m2, e2m1, e2m3, e3m2, ue8m0 = (_BY_TYPE[type] for type in types.SMALL_FLOATS)
# These share an IR type with another, and differ in the rules that the front end applies.
index = DType("index", types.I64)
flex32, tf32 = DType("flex32", types.F32), DType("tf32", types.F32)
e2m1x2 = DType("e2m1x2", types.U8, np.dtype([("e2m1x2", np.uint8)]))

_BY_NUMPY = {d._numpy or d._type.numpy: d for d in (*_BY_TYPE.values(), e2m1x2)}
_BY_NAME = {dtype.name: dtype for dtype in (*_BY_NUMPY.values(), index, flex32, tf32)}
_BY_NAME["float4_e2m1fn_x2"] = e2m1x2
_STORAGE_ONLY = (e2m1, e2m3, e3m2, ue8m0, e2m1x2)
# Which of the floats that arithmetic widens holds every value of which other.
_HOLDS = {f16: (e4m3, e5m2), bf16: (e4m3, e5m2), tf32: (e4m3, e5m2, f16, bf16)}


@pickles.reader("dtype")
def _named(name: str) -> DType:
    return _BY_NAME[name]


@functools.cache
def _float_limits(dtype: DType) -> tuple[float, float]:
    if dtype is tf32:
        return -(2 - 2.0**-10) * 2.0**127, (2 - 2.0**-10) * 2.0**127
    describe: Callable[..., np.finfo[np.float32]] = ml_dtypes.finfo
    limits = describe((e2m1 if dtype is e2m1x2 else dtype).dtype)
    return float(limits.min), float(limits.max)


def reinterprets(dtype: DType, stored: DType) -> bool:
    """Whether a tensor that the host knows as `stored` may be declared to hold `dtype`."""
    return (
        dtype is not index
        and lowered(dtype) is lowered(stored)
        and dtype is not lifted(dtype._type)
    )


def lowered(dtype: DType) -> Type:
    """The IR type, which for `index` depends on the launch."""
    return trace.current().grid.index if dtype is index and trace.tracing() else dtype._type


@functools.cache
def lifted(type: Type) -> DType:
    """An opaque type gets one too, so that branches and loops can carry its values."""
    return _BY_TYPE.get(type) or DType(type.name, type)


def find_dtype(spec: Dynamic) -> DType | None:
    """The type that a DType, its name, or a NumPy or PyTorch dtype stands for."""
    if isinstance(spec, DType):
        return spec
    if type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    if isinstance(spec, str) and spec in _BY_NAME:
        # NumPy counts bytes and Cubelet counts bits, so these two could mean either.
        return None if spec in ("i8", "u8") else _BY_NAME[spec]
    try:
        return None if spec is None else _BY_NUMPY.get(np.dtype(spec))
    except (TypeError, ValueError, SyntaxError, CompileError):
        return None


def as_dtype(spec: object) -> DType:
    if trace.tracing() and (spec is int or spec is float):
        return index if spec is int else trace.current().default_float
    dtype = find_dtype(spec)
    if dtype is None:
        from cubelet.lang.values.runtime import Runtime, describe  # It needs this module.

        shown = describe(spec) if isinstance(spec, Runtime) else repr(spec)
        raise CompileError(f"{shown} is not a number type", "use one such as cb.f32 or cb.i32")
    return dtype


def _width(dtype: DType) -> float:
    # `index` ranks between the widths it can have, so that no rule depends on the launch.
    return {id(index): 32.5, id(flex32): 31.5, id(tf32): 19}.get(id(dtype), dtype._type.bits)


def is_narrow(dtype: DType) -> bool:
    return _width(dtype) < 31


def widened(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done."""
    return dtype if not is_narrow(dtype) else f32 if dtype.is_float else i32


def holds(dtype: DType, number: int) -> bool:
    type = types.I32 if dtype is index else dtype._type
    return type.lowest <= number <= type.highest


def holds_type(dtype: DType, other: DType) -> bool:
    """Whether one narrow type is the other, or has all its values."""
    return dtype is other or other in _HOLDS.get(dtype, ())


def _storage_only(dtype: DType) -> CompileError:
    gives = " (which gives a vector of two)" if dtype is e2m1x2 else ""
    return CompileError(
        f"{dtype} is only for storage, so there is no arithmetic on it",
        f"convert it first, with cb.f32(x){gives}",
    )


def _meet(a: DType, b: DType, arithmetic: bool) -> DType:
    if a is b:
        return a
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if e2m1x2 in (a, b):
        raise _storage_only(e2m1x2)
    if a.is_float and is_narrow(a) and is_narrow(b):
        return a if b in _HOLDS.get(a, ()) else b if a in _HOLDS.get(b, ()) else f32
    if a.is_float or a.is_signed == b.is_signed or bool_ in (a, b):
        return max(a, b, key=_width)
    signed, unsigned = (a, b) if a.is_signed else (b, a)
    if signed is index and not is_narrow(unsigned):
        return unsigned
    if _width(signed) > _width(unsigned):
        return signed
    if arithmetic and is_narrow(unsigned):
        return i32
    raise CompileError(
        f"{signed} cannot hold every {unsigned}, so the two do not mix",
        f"cast one of them, as in cb.{unsigned}(x) or cb.{signed}(x)",
    )


def promote(kinds: Sequence[DType | type], *, arithmetic: bool = False) -> DType:
    """The type that values of these types share. Python's `int` and `float` are weak."""
    strong = [kind for kind in kinds if isinstance(kind, DType)]
    any_float = any(kind is float for kind in kinds)
    floats = [dtype for dtype in strong if dtype.is_float]
    for dtype in floats:
        if dtype in _STORAGE_ONLY and (
            arithmetic or (dtype is e2m1x2 and len(floats) < len(kinds))
        ):
            raise _storage_only(dtype)
    if any_float and not floats:
        return trace.current().default_float
    if not strong:
        return i32
    dtype = functools.reduce(lambda a, b: _meet(a, b, arithmetic), floats or strong)
    return widened(dtype) if arithmetic or (dtype is bool_ and len(strong) < len(kinds)) else dtype
