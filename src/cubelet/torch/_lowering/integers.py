"""Division with a remainder, shifts, and other functions that look at bits.

Dividing by an integer 0 is a `cb.KernelFault`, as it is an error on PyTorch's CPU.
"""

from __future__ import annotations

import operator

from cubelet.array._array import Array
from cubelet.array._forms import fresh
from cubelet.array._kernels import nextafter
from cubelet.array._operations import converted, copied
from cubelet.lang import dtypes
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.lang.values.casts import cast
from cubelet.ops._map import map_into
from cubelet.ops._operands import operand
from cubelet.std import floats, maths
from cubelet.torch._lowering.pointwise import Function, mapped, operation, plain
from cubelet.torch._lowering.registry import Traced, aten, library, lowers, require


@func
def _truncated_quotient(a: Dynamic, b: Dynamic) -> Dynamic:
    if a.dtype.is_float:
        return floats.trunc(a / b)
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0)))


def _divided(function: Function, out: Traced, a: Dynamic, b: Dynamic) -> Array:
    """The operands are first rounded to the result's type, since a jump would magnify any gap."""
    dtype, form = out.dtype, out.form
    require(dtype is not dtypes.bool_, "it divides bools")
    if dtype.is_float or (not isinstance(b, Array) and b != 0):
        return operation(function, (dtype, dtype), dtype, True)(a, b)
    # What is fused must not fault, so this has a kernel of its own.
    a, b = (
        converted(x, dtype) if isinstance(x, Array) else copied(x, fresh(form.device, dtype, ()))
        for x in (a, b)
    )

    def fill(a: Dynamic, b: Dynamic, out: Dynamic) -> None:
        map_into(function, operand(out, "out"), operand(a, "a"), operand(b, "b"), kind=function)

    return library(fill, [form], a, b)[0]


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(out: Traced, a: Dynamic, b: Dynamic, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return mapped(operator.truediv, out.dtype, a, b)
    function = maths.floor_divide if rounding_mode == "floor" else _truncated_quotient
    if out.dtype.is_float and (not isinstance(b, Array) or b.size == 1):
        # Here PyTorch does not round the divisor to a narrow float.
        return mapped(function, out.dtype, a, b, costly=True)
    return _divided(function, out, a, b)


@lowers(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def _remainder(out: Traced, a: Dynamic, b: Dynamic) -> Array:
    return _divided(maths.remainder, out, a, b)


@lowers(aten.fmod.Tensor, aten.fmod.Scalar)
def _fmod(out: Traced, a: Dynamic, b: Dynamic) -> Array:
    return _divided(maths.fmod, out, a, b)


@func
def _gcd(a: Dynamic, b: Dynamic) -> Dynamic:
    a, b = abs(a), abs(b)
    while b != 0:
        a, b = b, a % b
    return abs(a)


@func
def _lcm(a: Dynamic, b: Dynamic) -> Dynamic:
    common = _gcd(a, b)
    return abs(cast(a // where(common == 0, 1, common) * b, a.dtype))


plain(_gcd, aten.gcd.default, costly=True)
plain(_lcm, aten.lcm.default, costly=True)
for _function, _side, _method in (operator.lshift, "left", "l"), (operator.rshift, "right", "r"):
    _named, _special = getattr(aten, f"bitwise_{_side}_shift"), getattr(aten, f"__{_method}shift__")
    plain(_function, _named.Tensor, _named.Tensor_Scalar, _named.Scalar_Tensor)
    plain(_function, _special.Tensor, _special.Scalar)


@lowers(aten.nextafter.default)
def _nextafter(out: Traced, x: Array, goal: Array) -> Array:
    require(out.dtype.is_float and out.dtype.itemsize > 1, f"it steps through {out.dtype}")
    return operation(nextafter, (out.dtype,) * 2, out.dtype)(x, goal)
