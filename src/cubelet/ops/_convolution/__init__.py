"""Convolutions and their gradients."""

from cubelet.ops._convolution.call import (
    conv1d,
    conv2d,
    conv3d,
    conv_backward_input,
    conv_backward_weight,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_backward_input",
    "conv_backward_weight",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
]
