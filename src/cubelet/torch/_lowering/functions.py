"""Element-wise functions of floats: powers, the elementary functions and activations."""

from __future__ import annotations

import math

from cubelet.array._array import Array
from cubelet.array._kernels import power, reciprocal
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import where
from cubelet.ops import _activations
from cubelet.std import floats, maths
from cubelet.torch._lowering.pointwise import Function, mapped, plain
from cubelet.torch._lowering.registry import Traced, aten, lowers, require

_ELEMENTARY = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "rsqrt", "hypot"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "logaddexp"),
)

for _name in _ELEMENTARY:
    plain(getattr(maths, _name), getattr(aten, _name).default, costly=True)
plain(floats.sqrt, aten.sqrt.default)
plain(_activations._relu, aten.relu.default)
plain(_activations._sigmoid, aten.sigmoid.default, costly=True)


@func
def _cube(v: Dynamic) -> Dynamic:
    return v * v * v


@func
def _inverse_square(v: Dynamic) -> Dynamic:
    return 1 / (v * v)


# PyTorch has these same special cases, which differ from `pow` at -0 and -inf.
_POWERS: dict[float, Function] = {
    0.5: floats.sqrt,
    -0.5: maths.rsqrt,
    2: floats.square,
    3: _cube,
    -1: reciprocal,
    -2: _inverse_square,
}
plain(power, aten.pow.Tensor_Tensor, aten.pow.Scalar, costly=True)


@lowers(aten.pow.Tensor_Scalar)
def _power_of_number(out: Traced, x: Array, exponent: float) -> Array:
    require(out.dtype.is_float or exponent >= 0, "it raises an integer to a negative power")
    if exponent == 1:
        return x
    if exponent in _POWERS:
        return mapped(_POWERS[exponent], out.dtype, x)
    return mapped(power, out.dtype, x, exponent, costly=True)


@func
def _round_scaled_up(v: Dynamic, scale: Dynamic) -> Dynamic:
    return floats.round(v * scale) / scale


@func
def _round_scaled_down(v: Dynamic, scale: Dynamic) -> Dynamic:
    return floats.round(v / scale) * scale


@lowers(aten.round.decimals)
def _round(out: Traced, x: Array, decimals: int) -> Array:
    require(x.dtype.is_float and abs(decimals) < 300, "it rounds an integer, or too far")
    function = _round_scaled_up if decimals >= 0 else _round_scaled_down
    return mapped(function, out.dtype, x, math.pow(10, abs(decimals)))


@lowers(aten.gelu.default)
def _gelu(out: Traced, x: Array, approximate: str = "none") -> Array:
    function = _activations._gelu_tanh if approximate == "tanh" else _activations._gelu
    return mapped(function, out.dtype, x, costly=True)


@lowers(aten.leaky_relu.default)
def _leaky_relu(out: Traced, x: Array, slope: float = 0.01) -> Array:
    return mapped(_activations._leaky_relu, out.dtype, x, slope)


@func
def _scaled_elu(v: Dynamic, below: Dynamic, above: Dynamic, rate: Dynamic) -> Dynamic:
    return where(v > 0, v * above, maths.expm1(v * rate) * below)


@lowers(aten.elu.default)
def _elu(out: Traced, x: Array, alpha: float = 1, scale: float = 1, rate: float = 1) -> Array:
    return mapped(_scaled_elu, out.dtype, x, alpha * scale, scale, rate, costly=True)
