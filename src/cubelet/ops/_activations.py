"""Activation functions, each of which keeps its tensor's type."""

from __future__ import annotations

import math
from collections.abc import Callable

from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum, where
from cubelet.ops._axes import require_choice
from cubelet.ops._map import map_into
from cubelet.ops._numbers import floating, numeric, scalar, working_type
from cubelet.ops._operands import Operand
from cubelet.ops._output import Output
from cubelet.ops._replaying import operation
from cubelet.std import maths


def _apply(function: Callable[..., Dynamic], x: Operand, out: Dynamic, **numbers: float) -> Dynamic:
    values = [scalar(value, working_type(x.dtype), name) for name, value in numbers.items()]
    result = Output(out, x.shape, x.dtype, [x], in_place=True)
    map_into(function, result.target, x, *values)
    return result.finish()


@func
def _relu(v: Dynamic) -> Dynamic:
    return maximum(v, 0)


@func
def _leaky_relu(v: Dynamic, slope: Dynamic) -> Dynamic:
    return where(v > 0, v, v * slope)


@func
def _elu(v: Dynamic, alpha: Dynamic) -> Dynamic:
    return where(v > 0, v, alpha * maths.expm1(v))


@func
def _sigmoid(v: Dynamic) -> Dynamic:
    # exp(-|v|) cannot overflow, so the far negative tail keeps its digits.
    small = maths.exp(-abs(v))
    return where(v < 0, small, 1) / (1 + small)


@func
def _silu(v: Dynamic) -> Dynamic:
    return v * _sigmoid(v)


@func
def _gelu(v: Dynamic) -> Dynamic:
    return 0.5 * v * (1 + maths.erf(v * math.sqrt(0.5)))


@func
def _gelu_tanh(v: Dynamic) -> Dynamic:
    return v * _sigmoid(math.sqrt(8 / math.pi) * (v + 0.044715 * v * v * v))


@func
def _softplus(v: Dynamic, beta: Dynamic, threshold: Dynamic) -> Dynamic:
    scaled = v * beta
    return where(scaled > threshold, v, maths.logaddexp(scaled, 0) / beta)


@operation
def relu(x: Dynamic, /, *, out: Dynamic = None) -> Dynamic:
    """`max(x, 0)`, which keeps a NaN."""
    return _apply(_relu, numeric(x, "x"), out)


@operation
def leaky_relu(x: Dynamic, /, negative_slope: float = 0.01, *, out: Dynamic = None) -> Dynamic:
    """`x` where it is positive, and `x * negative_slope` elsewhere."""
    return _apply(_leaky_relu, floating(x, "x"), out, negative_slope=negative_slope)


@operation
def elu(x: Dynamic, /, alpha: float = 1.0, *, out: Dynamic = None) -> Dynamic:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return _apply(_elu, floating(x, "x"), out, alpha=alpha)


@operation
def sigmoid(x: Dynamic, /, *, out: Dynamic = None) -> Dynamic:
    """`1 / (1 + exp(-x))`."""
    return _apply(_sigmoid, floating(x, "x"), out)


@operation
def tanh(x: Dynamic, /, *, out: Dynamic = None) -> Dynamic:
    """The hyperbolic tangent."""
    return _apply(maths.tanh, floating(x, "x"), out)


@operation
def silu(x: Dynamic, /, *, out: Dynamic = None) -> Dynamic:
    """`x * sigmoid(x)`."""
    return _apply(_silu, floating(x, "x"), out)


@operation
def gelu(x: Dynamic, /, approximate: str = "none", *, out: Dynamic = None) -> Dynamic:
    """`x` times the normal distribution function of it, or with "tanh" the usual approximation."""
    require_choice(approximate, "approximate", ("none", "tanh"))
    return _apply(_gelu_tanh if approximate == "tanh" else _gelu, floating(x, "x"), out)


@operation
def softplus(
    x: Dynamic, /, beta: float = 1.0, threshold: float = 20.0, *, out: Dynamic = None
) -> Dynamic:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` is past the threshold."""
    return _apply(_softplus, floating(x, "x"), out, beta=beta, threshold=threshold)
