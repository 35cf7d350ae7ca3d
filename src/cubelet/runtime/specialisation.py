"""A kernel compiled for one set of facts, and the code for each set of checks it can drop."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from types import FunctionType
from typing import TYPE_CHECKING

from cubelet.devices.device import Device
from cubelet.devices.work import Faults, Program
from cubelet.errors import LaunchError
from cubelet.ir import ops, types
from cubelet.ir.attributes import Atomic, AtomicKind
from cubelet.ir.fragments import STORE_WINDOW
from cubelet.ir.nodes import Effect, Function, Grid, Param, Value, const
from cubelet.ir.tiles import STORE_TILE
from cubelet.ir.types import Space
from cubelet.lang import dtypes, frontend
from cubelet.lang.dependencies import Dependencies
from cubelet.lang.dtypes import DType, lowered
from cubelet.lang.trace import Dynamic, Trace
from cubelet.lang.values.casts import change_type
from cubelet.lang.values.records import Records
from cubelet.lang.values.runtime import Scalar
from cubelet.lang.values.structs import fields, rebuild
from cubelet.lang.values.tensors import TensorValue, View
from cubelet.passes import bounds
from cubelet.passes.capabilities import Capabilities
from cubelet.passes.checks import Proofs
from cubelet.passes.meetings import check_meetings
from cubelet.passes.pipeline import check_storage
from cubelet.runtime.arguments import (
    Arguments,
    Form,
    NumberForm,
    RecordForm,
    StaticForm,
    StructForm,
    TensorForm,
)
from cubelet.runtime.layouts import Layout
from cubelet.targets.target import ArgumentLayout, Target

if TYPE_CHECKING:
    from cubelet.runtime.launcher import Launcher

# Beyond this many versions, a launch makes do with one that keeps more checks than it needs.
_MOST_VERSIONS = 4


@dataclass(frozen=True)
class Options:
    checked: bool
    fast_math: bool


@dataclass(frozen=True)
class Key:
    """What a kernel is specialised on, beside what it reads and the facts it asks for."""

    forms: tuple[Form, ...]
    cube_dim: tuple[int, int, int] | None
    rank: int
    wide: bool
    # For each tensor, the stretch of memory it lies in; only where the target binds tensors.
    groups: tuple[int, ...] = ()


class _Parameters:
    """Makes the IR's parameters, and the values that the kernel sees them as."""

    def __init__(
        self, arguments: Arguments, trace: Trace, dependencies: Dependencies, target: Capabilities
    ) -> None:
        self.arguments, self.trace, self.dependencies, self.target = (
            arguments,
            trace,
            dependencies,
            target,
        )
        self.params = list(trace.grid.extents)
        self.memories: dict[Param, int] = {}
        self.numbers: dict[Param, int] = {}
        self.layouts: dict[int, Layout] = {}
        self.leaves = iter(range(len(arguments.leaves)))

    def add(self, param: Param) -> Param:
        self.params.append(param)
        return param

    def value(self, form: Form, original: Dynamic) -> Dynamic:
        if isinstance(form, StructForm):
            return rebuild(original, list(map(self.value, form.parts, fields(original) or ())))
        if isinstance(form, RecordForm):
            return self.records(form)
        leaf = next(self.leaves)
        if isinstance(form, StaticForm):
            self.dependencies.received(original)
            return original
        if isinstance(form, TensorForm):
            return self.tensor(form, leaf)
        grid, dtype = self.trace.grid, form.dtype or self.trace.default_float
        small = (
            (1 - grid.limit, grid.limit - 1)
            if dtype is dtypes.index and grid.index.bits == 32
            else None
        )
        param = self.add(Param(lowered(dtypes.widened(dtype)), self.arguments.names[leaf], small))
        self.numbers[param] = leaf
        return Scalar(change_type(param, lowered(dtype)), dtype)

    def records(self, form: RecordForm) -> Records:
        views = []
        for (_, inner), part in zip(form.fields, form.parts, strict=True):
            view: View = self.value(part, None)._view
            rank, sizes = (
                len(view.shape) - len(inner),
                (const(self.trace.grid.index, n) for n in inner),
            )
            views.append(dataclasses.replace(view, shape=(*view.shape[:rank], *sizes), whole=None))
        return Records([path for path, _ in form.fields], views, rank)

    def tensor(self, form: TensorForm, leaf: int) -> TensorValue:
        grid, name = self.trace.grid, self.arguments.names[leaf]
        layout = self.layouts[leaf] = Layout(
            form, self.arguments.leaves[leaf], self.arguments.extents, self.target
        )
        base, rows = (layout.most if layout.alignment() > level else 1 for level in (0, 1))
        memory = self.add(
            Param(types.memory(lowered(form.dtype), Space.GLOBAL), name, multiple=base)
        )
        self.memories[memory] = leaf
        most, axes = grid.limit - 1, range(form.rank)
        shape = [self.add(Param(grid.index, f"{name}.shape{k}", (0, most))) for k in axes]
        strides: list[Value] = [const(grid.index, 1)] * form.rank
        for k in form.strided_axes():
            strides[k] = self.add(Param(grid.index, f"{name}.stride{k}", (-most, most), rows))
        origin = const(grid.index, 0)
        return TensorValue(
            View(
                f"'{name}'",
                form.dtype,
                memory,
                origin,
                tuple(shape),
                tuple(strides),
                layout=layout,
                whole=layout,
            )
        )


def leaf_forms(forms: Sequence[Form]) -> Iterator[Form]:
    for form in forms:
        yield from leaf_forms(form.parts) if isinstance(form, StructForm | RecordForm) else [form]


def _packed(number: float, dtype: DType) -> float:
    """A number as its parameter holds it. A float is rounded once, to its own type."""
    if dtype is dtypes.tf32:
        return float(dtype(number))
    return const(lowered(dtype), number).number if dtype.is_float else number


class Specialisation:
    def __init__(
        self,
        function: FunctionType,
        names: Sequence[str],
        options: Options,
        key: Key,
        arguments: Arguments,
        target: Target,
    ) -> None:
        self.key, self.target, capabilities = key, target, target.capabilities
        index = types.I64 if key.wide else types.I32
        most = (types.index_limit(index) - 1) // math.prod(key.cube_dim or ())
        stem = "shape" if key.cube_dim is None else "cubes"
        extents = tuple(Param(index, f"{stem}{k}", (1, most)) for k in range(key.rank))
        double = any(tensor.dtype is dtypes.f64 for tensor in arguments.tensors)
        self.default_float = dtypes.f64 if double else dtypes.f32
        grid = Grid(index, capabilities.plane_dim, key.cube_dim, extents)
        checked = options.checked or capabilities.diagnoses
        trace = Trace(grid, self.default_float, checked, options.fast_math, capabilities.diagnoses)
        trace.hardware = capabilities.matrices
        dependencies = Dependencies(str(function.__module__).partition(".")[0])
        parameters = _Parameters(arguments, trace, dependencies, capabilities)
        with trace.entered():
            values = dict(
                zip(names, map(parameters.value, key.forms, arguments.values), strict=True)
            )
        for memory, group in zip(parameters.memories, key.groups, strict=False):
            memory.group = group
        self.function = frontend.kernel_ir(function, values, parameters.params, trace, dependencies)
        self.log = trace.log
        if self.log is not None and capabilities.binds_tensors:
            self.log.param.group = len(key.groups)
        check_meetings(self.function)
        check_storage(self.function, capabilities)
        self.fresh = dependencies.checker()
        # `fresh` watches these very objects, not others with the same fingerprint.
        self.traced = {
            leaf: arguments.leaves[leaf]
            for leaf, form in enumerate(leaf_forms(key.forms))
            if isinstance(form, StaticForm)
        }
        self.answers = {leaf: layout.answers for leaf, layout in parameters.layouts.items()}
        self.checked, self.memories, self.numbers = checked, parameters.memories, parameters.numbers
        written = _written(self.function)
        self.written = [leaf for memory, leaf in parameters.memories.items() if memory in written]
        self.faults = Faults(function.__name__, trace.sites)
        self.packer = ArgumentLayout(self.function.params).packer
        self.proofs = Proofs(self.function)
        self._met = self._compile_conditions()
        self._programs: dict[int, Program] = {}
        self.launchers: dict[object, Launcher | None] = {}

    def _compile_conditions(self) -> Callable[[Sequence[float]], int]:
        places = {param: f"values[{k}]" for k, param in enumerate(self.function.params)}
        lines, results = bounds.to_python(self.proofs.conditions, places.__getitem__)
        lines += [
            "met = 0",
            *(f"if {result}: met |= {1 << k:#x}" for k, result in enumerate(results)),
        ]
        scope: dict[str, Callable[[Sequence[float]], int]] = {}
        exec("\n ".join(["def conditions(values):", *lines, "return met"]), scope)
        return scope["conditions"]

    @functools.cached_property
    def read(self) -> list[int]:
        """The leaves that the kernel reads."""
        operations = self.function.body.walk()
        loaded = {op.operands[0] for op in operations if Effect.READ in op.kind.effects}
        return [leaf for memory, leaf in self.memories.items() if memory in loaded]

    @functools.cached_property
    def may_hang(self) -> bool:
        return any(op.kind is ops.LOOP for op in self.function.body.walk())

    def suits(self, arguments: Arguments) -> bool:
        return self.fresh() and all(
            question.answer(arguments.leaves[leaf], arguments.extents) == answer
            for leaf, answers in self.answers.items()
            for question, answer in answers.items()
        )

    def require_writable(self, arguments: Arguments) -> None:
        for leaf in self.written:
            if (reason := arguments.leaves[leaf].read_only) is not None:
                raise LaunchError(f"the kernel writes to '{arguments.names[leaf]}', but {reason}")

    def values(self, arguments: Arguments) -> list[float]:
        """The value of each parameter."""
        values: list[float] = list(arguments.extents)
        for form, leaf in zip(leaf_forms(self.key.forms), arguments.leaves, strict=True):
            if isinstance(form, TensorForm):
                strides = (leaf.strides[axis] for axis in form.strided_axes())
                values += [leaf.address, *leaf.shape, *strides]
            elif isinstance(form, NumberForm):
                values.append(_packed(leaf, form.dtype or self.default_float))
        return values

    def conditions_met(self, values: Sequence[float]) -> int:
        return self._met(values)

    def known_program(self, met: int) -> Program | None:
        return self._programs.get(self._version(met))

    def _version(self, met: int) -> int:
        if met in self._programs or len(self._programs) < _MOST_VERSIONS:
            return met
        return max(
            (mask for mask in list(self._programs) if mask & met == mask),
            key=int.bit_count,
            default=0,
        )

    def program(self, met: int, device: Device) -> Program:
        version = self._version(met)
        if version not in self._programs:
            self._programs[version] = device._program(self.proofs.discharge(version))
        return self._programs[version]

    def begin_program(self, met: int, device: Device, threads: Executor) -> Callable[[], None]:
        """Start to compile. After a call of the result, the program is known."""
        if (version := self._version(met)) in self._programs:
            return lambda: None
        finish = device._begin_program(self.proofs.discharge(version), threads)
        return lambda: self._programs.update({version: finish()})


def _written(function: Function) -> set[Value]:
    return {
        op.operands[0]
        for op in function.body.walk()
        if op.kind in (ops.STORE, STORE_WINDOW, STORE_TILE)
        or (op.kind is ops.ATOMIC and op.detail(Atomic).kind is not AtomicKind.LOAD)
    }
