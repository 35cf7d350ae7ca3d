"""Element-wise operators, with PyTorch's promotion of types."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import torch

from cubelet.array._array import Array
from cubelet.array._operations import Operation, converted
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values import arithmetic
from cubelet.ops import _activations
from cubelet.ops._numbers import working_type
from cubelet.std import floats, maths
from cubelet.torch._lowering.registry import Traced, aten, lowers, require

Function = Callable[..., Dynamic]


@functools.cache
def _operation(
    function: Function, casts: tuple[DType, ...], dtype: DType, costly: bool
) -> Operation:
    return Operation(function, lambda *_: (casts, dtype), costly=costly)


def mapped(function: Function, dtype: DType, *operands: Dynamic, costly: bool = False) -> Array:
    """It works in f32 for a narrower float, and rounds once."""
    return _operation(function, (working_type(dtype),) * len(operands), dtype, costly)(*operands)


def compared(function: Function, dtype: DType, *operands: Dynamic) -> Array:
    return _operation(function, (dtype,) * len(operands), dtypes.bool_, False)(*operands)


def chosen(condition: Array, a: Dynamic, b: Dynamic, dtype: DType) -> Array:
    return _operation(arithmetic.where, (dtypes.bool_, dtype, dtype), dtype, False)(condition, a, b)


def _plain(function: Function, *operators: Dynamic, costly: bool = False) -> None:
    lowers(*operators)(lambda out, *operands: mapped(function, out.dtype, *operands, costly=costly))


def _comparison(function: Function, packet: Dynamic) -> None:
    @lowers(packet.Tensor, packet.Scalar)
    def _(out: Traced, a: Array, b: Dynamic) -> Array:
        common = torch.result_type(out.argument(0), out.argument(1) if isinstance(b, Array) else b)
        return compared(function, dtypes.as_dtype(common), a, b)


_plain(operator.mul, aten.mul.Tensor, aten.mul.Scalar)
_plain(operator.truediv, aten.div.Tensor, aten.div.Scalar)
_plain(operator.neg, aten.neg.default)
_plain(operator.and_, aten.bitwise_and.Tensor, aten.bitwise_and.Scalar, aten.logical_and.default)
_plain(operator.invert, aten.bitwise_not.default, aten.logical_not.default)
_plain(floats.sqrt, aten.sqrt.default)
_plain(_activations._relu, aten.relu.default)
_plain(maths.exp, aten.exp.default, costly=True)
_plain(maths.erf, aten.erf.default, costly=True)
_plain(maths.log, aten.log.default, costly=True)
_plain(maths.rsqrt, aten.rsqrt.default, costly=True)
_plain(maths.tanh, aten.tanh.default, costly=True)
for _name in "eq", "ne", "lt", "le", "gt", "ge":
    _comparison(getattr(operator, _name), getattr(aten, _name))


def _scaled(b: Dynamic, alpha: float, dtype: DType) -> Dynamic:
    if alpha == 1:
        return b
    return (
        mapped(operator.mul, working_type(dtype), b, alpha) if isinstance(b, Array) else b * alpha
    )


@lowers(aten.add.Tensor, aten.add.Scalar)
def _add(out: Traced, a: Dynamic, b: Dynamic, alpha: float = 1) -> Array:
    return mapped(operator.add, out.dtype, a, _scaled(b, alpha, out.dtype))


@lowers(aten.sub.Tensor, aten.sub.Scalar)
def _subtract(out: Traced, a: Dynamic, b: Dynamic, alpha: float = 1) -> Array:
    return mapped(operator.sub, out.dtype, a, _scaled(b, alpha, out.dtype))


@func
def _cube(v: Dynamic) -> Dynamic:
    return v * v * v


@lowers(aten.pow.Tensor_Scalar)
def _power(out: Traced, x: Array, exponent: float) -> Array:
    """PyTorch has these same special cases, which differ from `pow` at -0 and -inf."""
    special: dict[float, Function] = {
        0.5: floats.sqrt,
        -0.5: maths.rsqrt,
        2: floats.square,
        3: _cube,
    }
    if exponent in special:
        return mapped(special[exponent], out.dtype, x)
    require(out.dtype.is_float, "the power is of integers")
    return mapped(maths.power, out.dtype, x, exponent, costly=True)


@lowers(aten.where.self)
def _where(out: Traced, condition: Array, a: Array, b: Array) -> Array:
    return chosen(condition, a, b, out.dtype)


@lowers(aten.clamp.default, aten.clamp.Tensor)
def _clamp(out: Traced, x: Array, min: Dynamic = None, max: Dynamic = None) -> Array:
    x = x if min is None else mapped(arithmetic.maximum, out.dtype, x, min)
    return x if max is None else mapped(arithmetic.minimum, out.dtype, x, max)


@lowers(aten.gelu.default)
def _gelu(out: Traced, x: Array, approximate: str = "none") -> Array:
    function = _activations._gelu_tanh if approximate == "tanh" else _activations._gelu
    return mapped(function, out.dtype, x, costly=True)


@lowers(aten._to_copy.default)
def _convert(out: Traced, x: Array, **_: Dynamic) -> Array:
    return converted(x, out.dtype)
