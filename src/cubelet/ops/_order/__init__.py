"""Sorting, selecting and searching."""

__all__: list[str] = []
