"""Names and their scopes, for each inlined call, comprehension and nested function."""

from __future__ import annotations

import ast
import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType

from cubelet.errors import CompileError, Span
from cubelet.lang.dependencies import Dependencies
from cubelet.lang.evaluator.flow import Cell, Flow, Join
from cubelet.lang.source import Definition, file_of
from cubelet.lang.trace import Dynamic, Trace
from cubelet.lang.values.runtime import Runtime, Scalar, Unusable
from cubelet.lang.values.tensors import TensorValue

MAX_UNROLL = 1 << 16
MAX_STEPS = 200_000
MAX_CALL_DEPTH = 100
# The most calls of functions that are already this deep in themselves.
MAX_RECURSIONS, DEEP = 4096, 8

_NEW_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def _own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes that can bind a name in the scope of `roots`."""
    pending = list(roots)
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, _NEW_SCOPES) and not isinstance(node, ast.Name | ast.Constant):
            pending.extend(ast.iter_child_nodes(node))


@dataclass(frozen=True)
class Bindings:
    names: tuple[str, ...]
    makes_closures: bool
    suspends: ast.expr | None


@functools.lru_cache(maxsize=4096)
def bindings(*roots: ast.AST) -> Bindings:
    names: dict[str, None] = {}
    outer: list[str] = []
    closures, suspends = False, None
    for node in _own_nodes(roots):
        match node:
            case ast.Name(ctx=ast.Store() | ast.Del()):
                names[node.id] = None
            case ast.FunctionDef(name=name):
                names[name], closures = None, True
            case ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
                names[name] = None
            case ast.MatchMapping(rest=str(name)):
                names[name] = None
            case ast.Nonlocal() | ast.Global():
                outer += node.names
            case ast.Lambda() | ast.GeneratorExp():
                closures = True
            case ast.Yield() | ast.YieldFrom() | ast.Await():
                suspends = node
    return Bindings(tuple(name for name in names if name not in outer), closures, suspends)


@dataclass
class Evaluation:
    """What all the frames of one compilation share."""

    trace: Trace
    flow: Flow
    dependencies: Dependencies
    returns_nothing: bool
    # Mutable objects made by the kernel, other than lists, with the control they were made under.
    owned: dict[int, tuple[object, object]] = field(default_factory=dict)
    # Structs whose `__post_init__` is running, with the control they were made under.
    unfinished: dict[int, object] = field(default_factory=dict)
    tables: dict[object, TensorValue] = field(default_factory=dict)
    frame: Frame | None = None
    steps: int = 0
    # How many calls of each function are open, and how many have been deep.
    open_calls: Counter[object] = field(default_factory=Counter)
    recursions: int = 0

    def step(self, count: int = 1) -> None:
        self.steps += count
        self.require_room(0)

    def require_room(self, steps: int) -> None:
        if self.steps + steps > MAX_STEPS:
            raise CompileError(
                f"the kernel unrolls and inlines to more than {MAX_STEPS} statements",
                "use a run-time loop, 'for i in range(n)', in place of an unrolled one",
            )


@dataclass(eq=False)
class Frame:
    evaluation: Evaluation
    # The Python function whose globals and closure are in scope.
    function: FunctionType
    name: str
    cells: dict[str, Cell]
    parent: Frame | None = None
    caller: Span | None = None
    depth: int = 0
    definition: Definition | None = None
    result: Cell = field(default_factory=lambda: Cell("the result"))
    returns: Join | None = None
    # For each enclosing loop, where `break` and `continue` go.
    loops: list[tuple[Join, Join]] = field(default_factory=list)
    declared_global: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.flow = self.evaluation.flow
        self._spans: dict[ast.AST, Span] = {}
        self._file = file_of(self.function)
        self.in_library = str(self.function.__module__).startswith("cubelet.")

    def at(self, node: ast.expr | ast.stmt | ast.pattern) -> None:
        """Say that what is emitted or raised next comes from `node`."""
        if (span := self._spans.get(node)) is None:
            end = node.end_col_offset if node.end_lineno == node.lineno else None
            span = self._spans[node] = Span(
                self._file,
                node.lineno,
                node.col_offset,
                end,
                self.name,
                self.caller,
                self.in_library,
            )
        self.evaluation.trace.builder.span = span

    def find(self, name: str) -> Cell | None:
        frame: Frame | None = self
        while frame is not None and name not in frame.declared_global:
            if name in frame.cells:
                return frame.cells[name]
            frame = frame.parent
        return None

    def read(self, name: str) -> Dynamic:
        cell = self.find(name)
        if cell is not None:
            value = self.flow.state.get(cell, cell)
            if value is cell:
                raise CompileError(f"'{name}' is read before it is assigned")
            if isinstance(value, Unusable):
                value.refuse()
            return value
        dependencies, code = self.evaluation.dependencies, self.function.__code__
        try:
            if name in code.co_freevars and self.function.__closure__ is not None:
                return dependencies.cell(self.function.__closure__[code.co_freevars.index(name)])
            return dependencies.global_(self.function, name)
        except (KeyError, ValueError):
            raise CompileError(f"'{name}' is not defined") from None

    def write(self, name: str, value: Dynamic) -> None:
        cell = self.find(name)
        if cell is None:
            raise CompileError(
                f"a kernel cannot assign '{name}', which belongs to the code around it",
                "write results to a tensor argument",
            )
        if isinstance(value, Scalar) and value._value.op is not None and value._value.name is None:
            value._value.name = name
        self.flow.state[cell] = value


def new_cells(names: Iterable[str]) -> dict[str, Cell]:
    return {name: Cell(f"'{name}'", variable=name) for name in names}


@dataclass(eq=False, repr=False)
class Closure(Runtime):
    """A function defined inside a kernel. It reads its variables when called, as in Python."""

    described = "a function defined in the kernel"
    definition: Definition
    frame: Frame
    defaults: tuple[Dynamic, ...]
    keyword_defaults: dict[str, Dynamic]

    def __call__(self, *arguments: Dynamic, **keywords: Dynamic) -> Dynamic:
        from cubelet.lang.evaluator.calls import call  # Calls are defined in terms of frames.

        return call(self.frame.evaluation.frame or self.frame, self, list(arguments), keywords)

    def __bool__(self) -> bool:
        return True

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def _example(self) -> object:
        return lambda: None
