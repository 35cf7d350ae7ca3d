"""Tensors of 8- and 4-bit elements with scales, and products with them."""

from cubelet.ops._quantisation.conversion import dequantize, quantize
from cubelet.ops._quantisation.linear import quantized_linear
from cubelet.ops._quantisation.record import Quantized

__all__ = ["Quantized", "dequantize", "quantize", "quantized_linear"]
