"""Fourier transforms."""

from cubelet.ops._fft.call import fft, ifft, irfft, rfft

__all__ = ["fft", "ifft", "irfft", "rfft"]
