# Python's typing has no form for a name that is both a value and an annotation: checkers refuse a
# variable as the one and an alias as the other. They do accept what `__getattr__` supplies.
# mypy does so only outside an import cycle, so this file must import nothing of Cubelet's.

from typing import Any

def __getattr__(name: str) -> Any: ...
