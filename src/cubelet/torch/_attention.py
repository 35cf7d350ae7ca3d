"""Keeps attention whole while AOTAutograd traces a model, as one operator for every device.

PyTorch would pick one of several private kernels, by device and by type. The gradient here computes
the weights again, so as with those kernels a layer saves nothing of the size of its scores.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from cubelet.lang.trace import Dynamic

_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LARGEST_HEAD = 256
Tensor = torch.Tensor


def _laid_out(query: Tensor, value: Tensor, order: Sequence[int]) -> Tensor:
    shape = (*query.shape[:-1], value.shape[-1])
    return torch.empty_permuted(shape, tuple(order), dtype=query.dtype, device=query.device)


@torch.library.custom_op("cubelet::attention", mutates_args=())
def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    scale: float | None,
    order: Sequence[int],
) -> torch.Tensor:
    """The result's axes lie in `order` in memory. This body runs only in a fallback."""
    found = functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=_is_grouped(query, key)
    )
    return _laid_out(query, value, order).copy_(found)


@attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *rest: Dynamic) -> Tensor:
    return _laid_out(query, value, rest[-1])


def _is_grouped(query: Tensor, key: Tensor) -> bool:
    return bool(query.shape[-3] != key.shape[-3])


def _save(ctx: Dynamic, inputs: Sequence[Dynamic], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.causal, ctx.scale = inputs[4:6]


def _gradients(ctx: Dynamic, gradient: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, mask = ctx.saved_tensors
    scale = query.shape[-1] ** -0.5 if ctx.scale is None else ctx.scale
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = (query.to(wide) @ key.to(wide).mT) * scale
    if ctx.causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    top = scores.amax(-1, keepdim=True)
    powers = (scores - top.masked_fill(top == -math.inf, 0)).exp()
    total = powers.sum(-1, keepdim=True)
    weights = powers / total.masked_fill(total == 0, 1)
    pull = (gradient @ value.mT).to(wide)
    change = (weights * (pull - (weights * pull).sum(-1, keepdim=True)) * scale).to(query.dtype)
    return change @ key, change.mT @ query, weights.to(query.dtype).mT @ gradient, *[None] * 4


attention.register_autograd(_gradients, setup_context=_save)


def _routed(
    order: Sequence[int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Dynamo has already checked the arguments, by calling PyTorch's function on them."""
    tensors, kind = [query, key, value], query.device.type
    if torch.is_autocast_enabled(kind) and query.dtype != torch.float64:
        tensors = [x.to(torch.get_autocast_dtype(kind)) for x in tensors]
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    alike = -3 if enable_gqa and not trains else -2
    if (
        isinstance(dropout_p, int | float)
        and not dropout_p
        and isinstance(scale, int | float | None)
        and tensors[0].dtype in _TYPES
        # The operator has no rules for the transforms of `torch.func`.
        and not torch._C._are_functorch_transforms_active()
        and all(3 <= x.ndim == query.ndim <= 5 and x.numel() for x in tensors)
        and query.shape[:alike] == key.shape[:alike]
        and key.shape[:-2] == value.shape[:-2]
        and max(query.shape[-1], value.shape[-1]) <= _LARGEST_HEAD
        and (attn_mask is None or not (attn_mask.requires_grad or is_causal))
    ):
        found: Tensor = attention(*tensors, attn_mask, bool(is_causal), scale, order)
        return found
    found = functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    # Later views were traced for the order that PyTorch's own choice of kernel gives.
    back = sorted(range(len(order)), key=order.__getitem__)
    return found.permute(*order).contiguous().permute(*back)


@functools.cache
def _routing(order: tuple[int, ...]) -> Dynamic:
    def routed_attention(*arguments: Dynamic, **keywords: Dynamic) -> Tensor:
        return _routed(order, *arguments, **keywords)

    return routed_attention


def substitute(module: torch.fx.GraphModule) -> None:
    calls = module.graph.find_nodes(
        op="call_function", target=functional.scaled_dot_product_attention
    )
    for node in calls:
        if (example := node.meta.get("example_value")) is not None and not example.is_nested:
            node.target = _routing(tuple(example.dim_order()))
    if calls:
        module.recompile()
