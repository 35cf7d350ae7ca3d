"""Reading and writing through indices."""

__all__: list[str] = []
