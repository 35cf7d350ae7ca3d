"""Matrix products, attention and convolution."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import torch

from cubelet import ops
from cubelet.array import _statistics as statistics
from cubelet.array._array import Array
from cubelet.array._forms import fresh
from cubelet.array._products import product
from cubelet.lang import dtypes
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import by_stride
from cubelet.ops._numbers import working_type
from cubelet.torch import _attention as _attention
from cubelet.torch._lowering.pointwise import mapped
from cubelet.torch._lowering.registry import (
    Traced,
    aten,
    decomposed,
    library,
    lowers,
    per_axis,
    require,
)

decomposed(aten.addmv, aten._addmm_activation)


@lowers(aten.mm.default, aten.bmm.default)
def _multiply(out: Traced, a: Array, b: Array) -> Array:
    return product(a, b, out.dtype)


@lowers(aten.addmm.default)
def _multiply_add(
    out: Traced, bias: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1
) -> Array:
    """It rounds once, as eager does."""
    found = product(a, b, working := working_type(out.dtype))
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
    form, axes = out.form, list(range(query.ndim))
    if list(order) == axes:
        # Heads that were split from rows are joined again next, which then takes no copy.
        like = (*by_stride(axes[:-1], query.strides), axes[-1])
        form = fresh(form.device, form.dtype, out.shape, like)
    return library(attend, [form], query, key, value, mask)[0]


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
    rank = _spatial_rank(x, weight)
    sizes = {"stride": stride, "padding": padding, "dilation": dilation}
    sizes |= {"output_padding": output_padding} if transposed else {}
    options = {name: per_axis(each, rank) for name, each in sizes.items()}
    function = getattr(ops, f"conv{'_transpose' * transposed}{rank}d")
    require(bias is None or bias.dtype is x.dtype, "its bias has another type")
    return library(
        functools.partial(function, groups=groups, **options), [out.form], x, weight, bias
    )[0]


def _spatial_rank(x: Array, weight: Array) -> int:
    require(x.size and weight.size, "an operand is empty")
    require(
        x.dtype is weight.dtype and x.dtype is not dtypes.bool_,
        "its types are not one kind of number",
    )
    return weight.ndim - 2


@lowers(aten.convolution_backward.default)
def _convolution_gradients(
    out: Traced,
    gradient: Array,
    x: Array,
    weight: Array,
    bias_shape: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> list[Array | None]:
    """A transposed convolution's are a plain one's, with `x` and the gradient changing places."""
    rank = _spatial_rank(x, weight)
    options = per_axis(stride, rank), per_axis(padding, rank), per_axis(dilation, rank), groups
    if transposed:
        pairs = zip(per_axis(output_padding, rank), options[0], strict=True)
        require(all(extra < step for extra, step in pairs), "its output padding is a whole stride")
    convolve, shape, filters = getattr(ops, f"conv{rank}d"), x.shape, weight.shape

    def for_input(gradient: Dynamic, weight: Dynamic, out: Dynamic) -> None:
        if transposed:
            convolve(gradient, weight, None, *options, out=out)
        else:
            ops.conv_backward_input(shape, weight, gradient, *options, out=out)

    def for_weight(fine: Dynamic, coarse: Dynamic, out: Dynamic) -> None:
        ops.conv_backward_weight(fine, filters, coarse, *options, out=out)

    images = (gradient, x) if transposed else (x, gradient)
    return [
        library(for_input, [out[0].form], gradient, weight)[0] if wanted[0] else None,
        library(for_weight, [out[1].form], *images)[0] if wanted[1] else None,
        statistics.sum(gradient, axis=(0, *range(2, x.ndim))) if wanted[2] else None,
    ]
