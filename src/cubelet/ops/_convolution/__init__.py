"""Convolutions and their gradients."""

__all__: list[str] = []
