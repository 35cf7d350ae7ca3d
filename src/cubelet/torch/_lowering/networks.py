"""Matrix products, attention, convolution and pooling."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import torch

from cubelet import ops
from cubelet.array._array import Array
from cubelet.array._products import product
from cubelet.ops._numbers import working_type
from cubelet.torch import _attention as _attention
from cubelet.torch import _attention  # noqa: F401  (it defines the operator)
from cubelet.torch._lowering.pointwise import mapped
from cubelet.torch._lowering.registry import Traced, aten, library, lowers, require


@lowers(aten.mm.default, aten.bmm.default)
def _multiply(out: Traced, a: Array, b: Array) -> Array:
    return product(a, b, out.dtype)


@lowers(aten.addmm.default)
def _multiply_add(
    out: Traced, bias: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1
) -> Array:
    found, working = product(a, b, out.dtype), working_type(out.dtype)
    found = found if alpha == 1 else mapped(operator.mul, working, found, alpha)
    bias = bias if beta == 1 else mapped(operator.mul, working, bias, beta)
    # With a factor of 0, even a NaN is left out.
    return mapped(operator.add, out.dtype, found, bias) if beta else found


@lowers(torch.ops.cubelet.attention.default)
def _attend(
    out: Traced,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    causal: bool,
    scale: float | None,
    order: Sequence[int],
) -> Array:
    attend = functools.partial(
        ops.scaled_dot_product_attention, is_causal=causal, scale=scale, enable_gqa=True
    )
    return library(attend, [out.form], query, key, value, mask)[0]


@lowers(aten.convolution.default)
def _convolve(
    out: Traced,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Array:
    require(not transposed, "it is transposed")
    function = (ops.conv1d, ops.conv2d, ops.conv3d)[weight.ndim - 3]
    options = tuple(stride), tuple(padding), tuple(dilation), groups
    return library(lambda *xs, out: function(*xs, *options, out=out), [out.form], x, weight, bias)[
        0
    ]
