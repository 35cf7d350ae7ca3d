"""The record of everything a compilation read from outside the kernel.

The evaluator reads globals, closure cells, attributes and items only through this module, so
the record cannot drift from the compiler. A launch replays it to see whether anything changed.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib.util
import operator
import sys
from collections.abc import Callable, Hashable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType

from cubelet.lang.fingerprint import Reader, fingerprint, is_sealed
from cubelet.lang.source import MARK
from cubelet.lang.trace import Dynamic

_PLAIN = frozenset({type(None), bool, int, float, str})
_builtins = operator.attrgetter("__builtins__")


def _is_frozen(holder: object, name: str) -> bool:
    """Whether this is a field of a frozen dataclass."""
    parameters: Dynamic = getattr(type(holder), "__dataclass_params__", None)
    return parameters is not None and parameters.frozen and name in getattr(holder, "__dict__", ())


def _same(now: object, then: object) -> bool:
    reader = Reader()
    return reader.read(now) == fingerprint(then) and not reader.mutable


@functools.lru_cache(maxsize=1024)
def dotted_names(code: CodeType) -> list[tuple[bool, list[str]]]:
    """The dotted names that code loads, each with whether it starts at a global."""
    chains: list[tuple[bool, list[str]]] = []
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            chain = [instruction.argval]
            chains.append((instruction.opname == "LOAD_GLOBAL", chain))
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            chain = []
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            chains += dotted_names(inner)
    return chains


def _mentions(code: CodeType) -> Iterator[str]:
    """Every name by which code might ask an object for an attribute."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _mentions(constant)
        elif isinstance(constant, str | tuple):
            parts = constant if isinstance(constant, tuple) else (constant,)
            yield from (part for part in parts if isinstance(part, str))


@functools.lru_cache(maxsize=1024)
def _imports(code: CodeType) -> list[str]:
    """The modules that code imports as it runs, with leading dots where they are relative."""
    found = []
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    for level, instruction in zip(instructions, instructions[2:], strict=False):
        if instruction.opname == "IMPORT_NAME":
            found.append("." * level.argval + instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            found += _imports(inner)
    return found


class Dependencies:
    def __init__(self, package: str) -> None:
        self._package = package
        # Each read, as Python that repeats it, with the objects that stand for its braces.
        self._reads: dict[Hashable, tuple[str, object, object, object]] = {}
        self._watched: dict[int, object] = {}
        self._reached: dict[int, object] = {}
        self._foreign: dict[int, object] = {}
        # Modules that plain Python holds in a variable, and the names it might read from them.
        self._modules: dict[str, ModuleType] = {}
        self._imported: set[str] = set()
        self._mentioned: set[str] = set()

    def _record(self, how: str, holder: object, key: Hashable, value: Dynamic) -> Dynamic:
        self._reads.setdefault((how, id(holder), fingerprint(key)), (how, holder, key, value))
        self.received(value)
        return value

    def received(self, value: object) -> None:
        """Note that `value` belongs to the world outside the kernel."""
        if type(value) not in _PLAIN:
            self._foreign[id(value)] = value

    def is_foreign(self, value: object) -> bool:
        return id(value) in self._foreign

    def global_(self, function: FunctionType, name: str) -> Dynamic:
        """A global or a builtin. Raises KeyError if there is neither."""
        scope, sealed = function.__globals__, is_sealed(function.__globals__.get("__name__"))
        if name in scope:
            return scope[name] if sealed else self._record("{0}[{1}]", scope, name, scope[name])
        if not sealed:
            self._record("({1} in {0})", scope, name, False)
        return _builtins(function)[name]

    def cell(self, cell: CellType) -> Dynamic:
        """A closure's variable. Raises ValueError if it has no value."""
        return self._record("{0}.cell_contents", cell, None, cell.cell_contents)

    def attribute(self, holder: Dynamic, name: str) -> Dynamic:
        value = getattr(holder, name)
        if isinstance(holder, ModuleType | type | FunctionType):
            if is_sealed(holder.__name__ if isinstance(holder, ModuleType) else holder.__module__):
                return value
        elif not self.is_foreign(holder) or (callable(value) and hasattr(value, "__self__")):
            # A bound method is made anew on each read; what can change is on the class.
            if hasattr(type(holder), name) and name not in getattr(holder, "__dict__", ()):
                if not name.startswith("__"):
                    self.attribute(type(holder), name)
                return value
            if not self.is_foreign(holder):
                return value
        if (
            is_sealed(type(holder).__module__)
            and type(value) in _PLAIN
            and _is_frozen(holder, name)
        ):
            return value
        if is_sealed(type(holder).__module__) and hasattr(holder, "__array__"):
            if name not in ("shape", "ndim", "size", "dtype", "itemsize"):
                self.watch(holder)
                self.received(value)
                return value
        return self._record("getattr({0}, {1})", holder, name, value)

    def has(self, holder: object, name: str) -> bool:
        return bool(self._record("hasattr({0}, {1})", holder, name, hasattr(holder, name)))

    def item(self, holder: Dynamic, key: Dynamic) -> Dynamic:
        value = holder[key]
        if not self.is_foreign(holder):
            return value
        if type(key) in _PLAIN and type(holder) in (dict, list, tuple):
            return self._record("{0}[{1}]", holder, key, value)
        self.reach(holder)
        self.received(value)
        return value

    def defaults(self, function: FunctionType) -> tuple[tuple[Dynamic, ...], dict[str, Dynamic]]:
        """The defaults of a function that is about to be called."""
        found = function.__defaults__ or (), function.__kwdefaults__ or {}
        if is_sealed(function.__module__):
            return found
        self._record("{0}.__code__", function, None, function.__code__)
        if any(found):
            for name in ("__defaults__", "__kwdefaults__"):
                self.watch(
                    self._record("getattr({0}, {1})", function, name, getattr(function, name))
                )
        return found

    def watch(self, value: object) -> None:
        """Depend on all that `value` holds, by value."""
        if type(value) in _PLAIN or id(value) in self._watched or isinstance(value, ModuleType):
            return
        reader = Reader()
        reader.read(value)
        if reader.mutable:
            self._watched[id(value)] = value
            self._foreign.update(reader.mutable)

    def reach(self, value: object) -> None:
        """Depend on all that running `value`, or its methods, as plain Python may read."""
        if type(value) in _PLAIN or id(value) in self._reached:
            return
        self._reached[id(value)] = value
        if self.is_foreign(value):
            self.watch(value)
        reader = Reader()
        reader.read(value)
        for code in reader.code:
            if isinstance(code, ModuleType):
                self._hold(code)
            elif isinstance(code, FunctionType | type) and self._is_ours(code.__module__):
                if code is not value:
                    self.reach(code)
                elif isinstance(code, FunctionType):
                    self._reach_function(code)
                else:
                    self._reach_class(code)
            elif (wrapped := getattr(code, "__dict__", {}).get("__wrapped__")) is not None:
                self.reach(wrapped)

    def _hold(self, module: ModuleType) -> None:
        if self._is_ours(module.__name__):
            self._modules[module.__name__] = module

    def _reach_modules(self) -> None:
        """Depend on whatever plain Python may read from the modules it holds or imports.

        This comes last, because an import inside a function happens only when that runs.
        """
        done: set[tuple[str, str]] = set()
        while True:
            for name in self._imported:
                for held in (name, name.partition(".")[0]):
                    if held in sys.modules:
                        self._hold(sys.modules[held])
            pairs = {
                (name, attribute)
                for name, module in self._modules.items()
                for attribute in vars(module).keys() & self._mentioned
            }
            if pairs <= done:
                return
            for name, attribute in sorted(pairs - done):
                self.reach(self.attribute(self._modules[name], attribute))
            done |= pairs

    def _is_ours(self, module: str | None) -> bool:
        if is_sealed(module):
            return False
        installed = "site-packages" in (
            getattr(sys.modules.get(module or ""), "__file__", "") or ""
        )
        return not installed or (module or "").partition(".")[0] == self._package

    def _reach_function(self, function: FunctionType) -> None:
        self.reach(self.defaults(function))
        if vars(function).keys() - {"__wrapped__", MARK}:
            self.watch(vars(function))
        self.reach(vars(function))
        self._mentioned.update(_mentions(function.__code__))
        for name in _imports(function.__code__):
            with contextlib.suppress(ImportError):
                package = function.__globals__.get("__package__")
                self._imported.add(importlib.util.resolve_name(name, package))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for is_global, (name, *attributes) in dotted_names(function.__code__):
            try:
                value = self.global_(function, name) if is_global else self.cell(cells[name])
                for attribute in attributes:
                    if isinstance(value, ModuleType | FunctionType):
                        value = self.attribute(value, attribute)
            except (KeyError, ValueError, AttributeError):
                continue
            self.reach(value)

    def _reach_class(self, cls: type) -> None:
        # A new member may hide one of a base class.
        self._record("len(vars({0}))", cls, None, len(vars(cls)))
        for name, member in list(vars(cls).items()):
            code = unwrapped(member)
            internal = name == "_abc_impl" or (name.startswith("_") and name.endswith("_"))
            if isinstance(code, FunctionType) or not internal:
                self._record("vars({0})[{1}]", cls, name, member)
                self.reach(code)
        for base in cls.__bases__:
            self.reach(base)

    def checker(self) -> Callable[[], bool]:
        """A function that says whether everything read is still as it is now."""
        self._reach_modules()
        names: dict[str, object] = {"same": _same, "fingerprint": fingerprint}

        def named(value: object) -> str:
            names[f"v{len(names)}"] = value
            return f"v{len(names) - 1}"

        tests = []
        for how, holder, key, value in self._reads.values():
            then = named(value)
            tests.append(
                f"((now := {how.format(named(holder), named(key))}) is {then} or same(now, {then}))"
            )
        for value in self._watched.values():
            tests.append(f"fingerprint({named(value)}) == {named(fingerprint(value))}")
        # Whatever goes wrong in repeating a read, compiling again reports it properly.
        body = f"try: return {' and '.join(tests) or True}\n except Exception: return False"
        made: dict[str, Callable[[], bool]] = {}
        exec(f"def fresh():\n {body}", names, made)
        return made["fresh"]


def unwrapped(member: Dynamic) -> object:
    """The function behind a class's property or method, or else the member itself."""
    if isinstance(member, functools.cached_property):
        return member.func
    return getattr(member, "fget", None) or getattr(member, "__func__", member)
