"""Pooling and resampling."""

__all__: list[str] = []
