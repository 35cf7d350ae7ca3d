"""Chooses the kernel that solves a correlation for one of its three tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from cubelet.ops._convolution import blocked, direct, gathered, specialised
from cubelet.ops._convolution.correlation import Correlation, is_channels_last, phases
from cubelet.ops._copies import copy_into, fill
from cubelet.ops._operands import Operand

Strategy: TypeAlias = Callable[[Correlation], None]

# With no more pairs of a channel and a filter in a group, a matrix tile would be mostly empty.
_MOST_DIRECT_PAIRS = 16


def forward(of: Correlation) -> None:
    """Write `y`."""
    if of.x.size and of.y.size:
        _for_pixels(of)(of)
    else:
        _only_bias(of.y, of.bias)


def transposed(of: Correlation, bias: Operand | None) -> None:
    """Write `x`."""
    found = list(phases(of, bias)) if of.x.size and of.y.size else []
    if sum(phase.y.size for phase in found) < of.x.size:
        _only_bias(of.x, bias)
    for phase in found:
        forward(phase)


def weight_gradient(of: Correlation) -> None:
    """Write `w`."""
    if of.x.size and of.y.size:
        _for_weights(of)(of)
    else:
        fill(of.w, 0)


def _only_bias(image: Operand, bias: Operand | None) -> Operand:
    return fill(image, 0) if bias is None else copy_into(image, bias)


def _for_pixels(of: Correlation) -> Strategy:
    # The direct kernel's lanes would gather from a channels-last image of one group.
    gathers = of.device.is_simd and of.groups == 1 and is_channels_last(of.x)
    if of.channels * of.filters <= _MOST_DIRECT_PAIRS and not gathers:
        return direct.forward
    if specialised.suits(of):
        return specialised.forward
    return blocked.forward if of.device.is_simd else gathered.forward


def _for_weights(of: Correlation) -> Strategy:
    if of.channels * of.filters <= _MOST_DIRECT_PAIRS:
        return direct.weight_gradient
    return blocked.weight_gradient if of.device.is_simd else gathered.weight_gradient
