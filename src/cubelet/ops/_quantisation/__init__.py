"""Quantised tensors."""

__all__: list[str] = []
