"""Element-wise arithmetic, comparisons and casts, with PyTorch's promotion of types."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import torch

from cubelet.array._array import Array
from cubelet.array._kernels import reciprocal
from cubelet.array._operations import Operation, converted
from cubelet.array._views import broadcast_to
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum, minimum, where
from cubelet.ops._numbers import position_type, working_type
from cubelet.std import floats
from cubelet.torch._lowering.registry import Traced, aten, lowers

Function = Callable[..., Dynamic]


@functools.cache
def operation(
    function: Function, casts: tuple[DType, ...], dtype: DType, costly: bool = False
) -> Operation:
    """Each operand is cast before the function, and its result after."""
    return Operation(function, lambda *_: (casts, dtype), costly=costly)


def mapped(function: Function, dtype: DType, *operands: Dynamic, costly: bool = False) -> Array:
    """It works in f32 for a narrower float, and rounds once."""
    return operation(function, (working_type(dtype),) * len(operands), dtype, costly)(*operands)


def compared(function: Function, dtype: DType, *operands: Dynamic) -> Array:
    return operation(function, (dtype,) * len(operands), dtypes.bool_)(*operands)


def chosen(condition: Array, a: Dynamic, b: Dynamic, dtype: DType) -> Array:
    return operation(where, (dtypes.bool_, dtype, dtype), dtype)(condition, a, b)


def cast(x: Array, dtype: DType) -> Array:
    """PyTorch wraps a float that a narrow integer cannot hold, where Cubelet would saturate."""
    if x.dtype.is_float and dtype.is_integer and (dtype.itemsize < 4 or dtype is dtypes.u32):
        x = converted(x, position_type(x.device))
    return converted(x, dtype)


def common_type(out: Traced, *operands: Array | float) -> DType:
    """That to which PyTorch promotes the node's first two arguments, which these are."""
    a, b = (out.argument(k) if isinstance(x, Array) else x for k, x in enumerate(operands))
    return dtypes.as_dtype(torch.result_type(a, b))


def plain(function: Function, *operators: Dynamic, costly: bool = False) -> None:
    """These operators are the function of all their arguments, in the type of their result."""
    lowers(*operators)(lambda out, *operands: mapped(function, out.dtype, *operands, costly=costly))


def _comparison(function: Function, packet: Dynamic) -> None:
    @lowers(packet.Tensor, packet.Scalar)
    def _(out: Traced, a: Array, b: Dynamic) -> Array:
        return compared(function, common_type(out, a, b), a, b)


def _test(function: Function, overload: Dynamic) -> None:
    """An integer is neither NaN nor infinite, and has the sign of its float."""
    lowers(overload)(
        lambda out, x: compared(
            function, working_type(x.dtype) if x.dtype.is_float else dtypes.f32, x
        )
    )


def _rounding(function: Function, overload: Dynamic) -> None:
    lowers(overload)(lambda out, x: mapped(function, x.dtype, x) if x.dtype.is_float else x)


@func
def _sign(v: Dynamic) -> Dynamic:
    """A NaN gives 0."""
    return where(v > 0, 1, where(v < 0, -1, 0))


plain(operator.mul, aten.mul.Tensor, aten.mul.Scalar)
plain(operator.truediv, aten.div.Tensor, aten.div.Scalar)
plain(operator.neg, aten.neg.default)
plain(operator.invert, aten.bitwise_not.default, aten.logical_not.default)
plain(floats.abs, aten.abs.default)
plain(floats.copysign, aten.copysign.Tensor, aten.copysign.Scalar)
plain(floats.fmax, aten.fmax.default)
plain(floats.fmin, aten.fmin.default)
plain(maximum, aten.maximum.default)
plain(minimum, aten.minimum.default)
plain(_sign, aten.sign.default)
plain(reciprocal, aten.reciprocal.default)
for _name, _function in ("and", operator.and_), ("or", operator.or_), ("xor", operator.xor):
    _bitwise, _logical = (getattr(aten, f"{kind}_{_name}") for kind in ("bitwise", "logical"))
    plain(_function, _bitwise.Tensor, _bitwise.Scalar, _bitwise.Scalar_Tensor, _logical.default)
for _name in "eq", "ne", "lt", "le", "gt", "ge":
    _comparison(getattr(operator, _name), getattr(aten, _name))
for _name in "isnan", "isinf", "signbit":
    _test(getattr(floats, _name), getattr(aten, _name).default)
for _name in "floor", "ceil", "trunc", "round":
    _rounding(getattr(floats, _name), getattr(aten, _name).default)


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


@lowers(aten.where.self)
def _where(out: Traced, condition: Array, a: Array, b: Array) -> Array:
    return chosen(condition, a, b, out.dtype)


@lowers(aten.clamp.default, aten.clamp.Tensor)
def _clamp(out: Traced, x: Array, min: Dynamic = None, max: Dynamic = None) -> Array:
    x = x if min is None else mapped(maximum, out.dtype, x, min)
    return x if max is None else mapped(minimum, out.dtype, x, max)


@lowers(aten.hardtanh.default)
def _hardtanh(out: Traced, x: Array, low: float = -1, high: float = 1) -> Array:
    return _clamp(out, x, *(v if x.dtype.is_float else int(v) for v in (low, high)))


@lowers(aten._to_copy.default, torch.ops.prims.convert_element_type.default)
def _convert(out: Traced, x: Array, *_: Dynamic, **__: Dynamic) -> Array:
    return cast(x, out.dtype)


@lowers(aten.copy.default)
def _copy(out: Traced, x: Array, source: Array, non_blocking: bool = False) -> Array:
    return broadcast_to(cast(source, out.dtype), out.shape)
