"""Pickles kernels: by name where another process can import them, and otherwise by value.

By value, a kernel is a pickle of its own inside the caller's. That one holds functions as source,
so any Python can open it, and Cubelet's objects by their public names. Classes that cannot be
imported are left to the caller's pickler, so that they stay the classes of its other objects.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import hashlib
import importlib
import io
import pickle
import sys
import weakref
from collections.abc import Hashable, Iterator, Sequence
from types import CellType, FunctionType, ModuleType

from cubelet import pickles
from cubelet.errors import CompileError
from cubelet.lang import excerpts, source
from cubelet.lang.annotations import Annotation, CompileTime, Comptime, Tensor, TensorOf
from cubelet.lang.dependencies import dotted_names, unwrapped
from cubelet.lang.excerpts import Excerpt
from cubelet.lang.fingerprint import Reader
from cubelet.lang.trace import Dynamic
from cubelet.pickles import Reduced, reduced
from cubelet.runtime import kernel as kernels
from cubelet.runtime.shapes import Planes

_PROTOCOL = 5
_MOST_OPENED = 64

# A worker gets one kernel with each of many tasks, and should compile it once.
_opened: collections.OrderedDict[Hashable, kernels.Kernel] = collections.OrderedDict()
# Nothing can change an unpickled kernel, so it is passed on as it came.
_came_as: weakref.WeakKeyDictionary[kernels.Kernel, Reduced] = weakref.WeakKeyDictionary()


def reduce_kernel(kernel: kernels.Kernel) -> Reduced:
    function = kernel._function
    if kernel in _came_as:
        return _came_as[kernel]
    if _importable(kernel, function):
        return reduced("import", function.__module__, function.__qualname__)
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump(kernel)
    return reduced("kernel", stream.getvalue(), pickler.outside, _sources(pickler.outside))


def reduce_launch(launch: kernels.Launch) -> Reduced:
    return reduced("launch", launch._kernel, launch._extents, launch._cube_dim)


def _travels_by_name(module: object) -> bool:
    if not isinstance(module, str) or module == "__main__" or module not in sys.modules:
        return False
    cloudpickle = sys.modules.get("cloudpickle")
    by_value = cloudpickle.list_registry_pickle_by_value() if cloudpickle else ()
    return not any(f"{module}.".startswith(f"{name}.") for name in by_value)


def _importable(value: object, named: FunctionType | type) -> bool:
    if not _travels_by_name(named.__module__):
        return False
    try:
        return _import(named.__module__, named.__qualname__) is value
    except AttributeError:
        return False


@functools.cache
def _public() -> dict[int, tuple[str, str]]:
    modules = sys.modules["cubelet"], sys.modules["cubelet.ops"]
    return {id(getattr(m, name)): (m.__name__, name) for m in modules for name in m.__all__}


def _reads(function: FunctionType) -> tuple[dict[str, object], dict[str, object]]:
    """The globals that a function names, and those of its free variables that have a value."""
    code, scope, free = function.__code__, function.__globals__, {}
    names = [chain[0] for is_global, chain in dotted_names(code) if is_global]
    with contextlib.suppress(CompileError):
        names += excerpts.annotation_names(source.definition(function))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            free[name] = cell.cell_contents
    return {name: scope[name] for name in names if name in scope}, free


def _submodules(function: FunctionType, values: dict[str, object]) -> Iterator[ModuleType]:
    """Those that it reaches as `package.module`, which importing the package may not load."""
    for _, (name, *attributes) in dotted_names(function.__code__):
        value = values.get(name)
        for attribute in attributes:
            value = vars(value).get(attribute) if isinstance(value, ModuleType) else None
            if isinstance(value, ModuleType):
                yield value


def _sources(outside: Sequence[object]) -> list[source.Sent]:
    """The source of the methods and helpers that cloudpickle would send as bytecode alone."""
    seen: dict[int, object] = {}
    pending: list[object] = [outside]
    found = []
    while pending:
        reader = Reader()
        reader.read(pending.pop())
        for code in reader.code:
            if not isinstance(code, FunctionType | type) or id(code) in seen:
                continue
            seen[id(code)] = code
            if _importable(code, code) or id(code) in _public():
                continue
            if isinstance(code, type):
                pending += [code.__bases__, *map(unwrapped, vars(code).values())]
                continue
            pending.append((_reads(code), code.__defaults__, code.__kwdefaults__))
            with contextlib.suppress(CompileError):
                found.append(source.Sent.of(code))
    return found


def _plain(note: Annotation) -> tuple[str, object]:
    if isinstance(note, CompileTime):
        return "comptime", note.cls if isinstance(note.cls, type) else None
    return ("tensor", note.dtype) if isinstance(note, TensorOf) else ("number", note)


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, _PROTOCOL)
        self.outside: list[object] = []
        self._places: dict[int, int] = {}
        self._kernels: set[FunctionType] = set()
        # Functions that share their globals here share them there.
        self._scopes: dict[int, dict[str, object]] = {}

    def persistent_id(self, value: object) -> Hashable:
        if id(value) in _public():
            return _public()[id(value)]
        if id(value) not in self._places and self._is_outside(value):
            self._places[id(value)] = len(self.outside)
            self.outside.append(value)
        return self._places.get(id(value))

    def _is_outside(self, value: object) -> bool:
        if isinstance(value, ModuleType):
            return not _travels_by_name(value.__name__)
        if not isinstance(value, FunctionType | type) or _importable(value, value):
            return False
        if isinstance(value, type):
            return True
        try:
            source.definition(value)
        except CompileError:
            if value in self._kernels:
                raise
            return True
        return False

    def reducer_override(self, value: object) -> Dynamic:
        if isinstance(value, ModuleType):
            return reduced("import", value.__name__, "")
        if isinstance(value, FunctionType) and not _importable(value, value):
            return self._function(value)
        if isinstance(value, kernels.Kernel) and not _importable(value, value._function):
            self._kernels.add(value._function)
            notes = dict(zip(value._names, map(_plain, value._notes), strict=True))
            options = dataclasses.asdict(value._options)
            return reduced("decorated", value._function, notes, options)
        return NotImplemented

    def _function(self, function: FunctionType) -> tuple[object, ...]:
        """What it reads comes second, as its state, because that may lead back to it."""
        home, (scope, free) = function.__globals__, _reads(function)
        names = {"__name__": home.get("__name__"), "__package__": home.get("__package__")}
        shell = reduced(
            "function",
            tuple(source.excerpt(function)),
            list(function.__code__.co_freevars),
            self._scopes.setdefault(id(home), names),
            source.is_func(function),
        )
        kept = "__module__", "__name__", "__qualname__", "__doc__", "__defaults__", "__kwdefaults__"
        attributes = {name: getattr(function, name) for name in kept} | vars(function)
        attributes.pop(source.MARK, None)
        state = scope, free, attributes, list(_submodules(function, scope | free))
        return *shell, state, None, None, pickles.setter("function state")


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, outside: Sequence[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._outside = outside

    def persistent_load(self, place: int | tuple[str, str]) -> object:
        return self._outside[place] if isinstance(place, int) else _import(*place)


@pickles.reader("import")
def _import(module: str, name: str) -> object:
    return functools.reduce(getattr, name.split(".") if name else (), _module(module))


def _module(name: str) -> object:
    return sys.modules.get(name) or importlib.import_module(name)


@pickles.reader("kernel")
def _kernel(data: bytes, outside: list[object], sources: list[source.Sent]) -> kernels.Kernel:
    # `_came_as` keeps the objects, so their ids are not reused.
    key = hashlib.sha256(data).digest(), *map(id, outside)
    kernel = _opened.pop(key, None) or _Unpickler(data, outside).load()
    _came_as[kernel], _opened[key] = reduced("kernel", data, outside, sources), kernel
    if len(_opened) > _MOST_OPENED:
        _opened.popitem(last=False)
    return kernel


@pickles.reader("function")
def _function(
    text: tuple[str, int, str], free: list[str], scope: dict[str, object], is_func: bool
) -> FunctionType:
    excerpt = Excerpt(*text)
    source.receive(excerpt)
    code = excerpts.compiled(excerpt, free)
    function = FunctionType(code, scope, closure=tuple(CellType() for _ in code.co_freevars))
    return source.func(function) if is_func else function


@pickles.reader("function state")
def _fill(function: FunctionType, state: tuple[Dynamic, ...]) -> None:
    scope, free, attributes, _ = state
    function.__globals__.update(scope)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in free:
            cell.cell_contents = free[name]
    for name, value in attributes.items():
        setattr(function, name, value)


@pickles.reader("decorated")
def _decorated(
    function: FunctionType, notes: dict[str, tuple[str, object]], options: dict[str, bool]
) -> kernels.Kernel:
    forms: dict[str, Dynamic] = {"comptime": Comptime, "tensor": Tensor}
    for name, (kind, detail) in notes.items():
        form = forms.get(kind)
        note = detail if form is None else form if detail is None else form[detail]
        function.__annotations__[name] = note
    return kernels.kernel(function, **options)


@pickles.reader("launch")
def _launch(
    kernel: kernels.Kernel, extents: tuple[int, ...], cube_dim: tuple[int, ...] | Planes | None
) -> kernels.Launch:
    return kernel.over(extents) if cube_dim is None else kernel[extents, cube_dim]
