"""Compile-time values as hashable keys that are equal only if a kernel cannot tell them apart.

`1`, `1.0` and `True` are equal in Python, as are `0.0` and `-0.0`, so a fingerprint holds each
value's type and bits. Mutable containers and plain objects are taken by value.
"""

from __future__ import annotations

import array
import enum
import functools
import numbers
import pathlib
import struct
import sys
import types
from collections.abc import Hashable, Mapping, MappingView, MutableSequence, MutableSet

import numpy as np

from cubelet.lang.source import MARK
from cubelet.lang.trace import Dynamic

_ATOMS = frozenset({type(None), bool, int, str, bytes})
_VALUES = (tuple, frozenset, int, float, complex, str, bytes)
_SEALED = frozenset({*sys.stdlib_module_names, "cubelet", "numpy", "ml_dtypes", "torch"})
_RECORDS = ("SimpleNamespace", "Namespace")


def is_sealed(module: object) -> bool:
    """Whether the named module is taken never to change while the program runs."""
    if not isinstance(module, str) or (package := module.partition(".")[0]) not in _SEALED:
        return False
    if package not in sys.stdlib_module_names:
        return True
    # A user's own `code.py` or `test/` can shadow a name in the standard library.
    path = getattr(sys.modules.get(module), "__file__", None)
    return module in sys.modules and (path is None or path.startswith(sys.base_prefix))


class _Identity:
    """Equal only for one object, which it keeps alive."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class Reader:
    """Takes fingerprints, and notes the mutable objects and the code it passes on the way.

    With `closures`, a function is known by its code and what it captured, so that a lambda
    written in a loop is one value. Without, it is known by identity.
    """

    def __init__(self, *, closures: bool = False) -> None:
        self.mutable: dict[int, object] = {}
        self.code: list[object] = []
        self._closures = closures
        self._open: set[int] = set()

    def read(self, value: Dynamic) -> Hashable:
        cls: type = type(value)
        if cls in _ATOMS:
            return cls, value
        if isinstance(value, np.generic):
            return value.dtype, value.tobytes()
        if cls is float:
            return cls, struct.pack("d", value)
        if id(value) in self._open:
            return _Identity(value)
        self._open.add(id(value))
        try:
            return cls, self._content(value)
        finally:
            self._open.remove(id(value))

    def _all(self, values: Dynamic) -> Hashable:
        return tuple(map(self.read, values))

    def _content(self, value: Dynamic) -> Hashable:
        cls = type(value)
        if cls is tuple:
            return self._all(value)
        if isinstance(value, enum.Enum):
            self.code.append(cls)
            return _Identity(value), self.read(value._value_)
        if isinstance(value, _VALUES):
            # An instance of a subclass may have methods and attributes as well.
            self.code.append(cls)
            attributes = getattr(value, "__dict__", None)
            if attributes:
                self.mutable[id(value)] = value
            return self._builtin(value), self._all(attributes.items()) if attributes else None
        if isinstance(value, numbers.Number | pathlib.PurePath) and is_sealed(cls.__module__):
            return repr(value)
        if isinstance(value, slice | range):
            return self._all((value.start, value.stop, value.step))
        if isinstance(value, np.dtype):
            return value, value.isalignedstruct, self.read(value.metadata)
        if isinstance(value, types.MethodType):
            return self._all((value.__self__, value.__func__))
        if isinstance(value, functools.partial):
            return self._all((value.func, value.args, value.keywords))
        if isinstance(value, types.FunctionType | type | types.ModuleType):
            return self._code(value)
        if isinstance(value, types.BuiltinMethodType):
            return value.__name__, self.read(value.__self__)
        return self._state(value)

    def _builtin(self, value: Dynamic) -> Hashable:
        if isinstance(value, tuple | frozenset):
            return self._all(value)
        if isinstance(value, float | complex):
            return struct.pack("dd", value.real, value.imag)
        # Not the value itself, whose class may have its own idea of equality.
        base: Dynamic = next(base for base in _VALUES if isinstance(value, base))
        plain: Hashable = base.__getnewargs__(value)
        return plain

    def _code(self, value: Dynamic) -> Hashable:
        self.code.append(value)
        if not (self._closures and isinstance(value, types.FunctionType)):
            return _Identity(value)
        captured = []
        for cell in value.__closure__ or ():
            try:
                captured.append(cell.cell_contents)
            except ValueError:
                captured.append(cell)
        attributes = vars(value) if vars(value).keys() - {MARK} else None
        state = (*captured, value.__defaults__, value.__kwdefaults__, attributes)
        return _Identity(value.__code__), _Identity(value.__globals__), self._all(state)

    def _state(self, value: Dynamic) -> Hashable:
        cls = type(value)
        frozen = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
        own = frozen or cls.__name__ in _RECORDS or not is_sealed(cls.__module__)
        content: Hashable
        if isinstance(value, np.ndarray):
            data = self._all(value.flat) if value.dtype.hasobject else value.tobytes()
            content = value.dtype, value.shape, data
        elif isinstance(value, bytearray | array.array | memoryview):
            view = memoryview(value)
            content = view.format, view.shape, view.tobytes()
        elif isinstance(value, MutableSequence | MutableSet | MappingView):
            content = self._all(value)
        elif isinstance(value, Mapping) and cls.__module__ != "os":
            content = self._all(value.items())
        elif cls.__module__.startswith("torch") and hasattr(value, "data_ptr"):
            content = value.dtype, tuple(value.shape), self.read(value.tolist())
        elif own:
            content = None if frozen or _is_transparent(cls) else _Identity(value)
        else:
            self.code.append(value)
            return _Identity(value)
        if own:
            self.code.append(cls)
            content = content, self._all(_attributes(value).items())
        if not frozen:
            self.mutable[id(value)] = value
        return content


def _is_transparent(cls: type) -> bool:
    """Whether attributes are all that an instance holds, as they are not for a C class."""
    layouts = (base for base in cls.__mro__ if base not in (object, types.SimpleNamespace))
    return not any(
        isinstance(vars(base).get("__new__"), types.BuiltinFunctionType) for base in layouts
    )


def _attributes(value: object) -> dict[str, object]:
    slots = [
        name
        for base in type(value).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
    return {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})


def fingerprint(value: object, *, closures: bool = False) -> Hashable:
    return Reader(closures=closures).read(value)
