"""Convolutions and their gradients."""

from cubelet.ops._convolution.call import (
    conv1d,
    conv2d,
    conv3d,
    conv_input_gradient,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    conv_weight_gradient,
)

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_input_gradient",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "conv_weight_gradient",
]
