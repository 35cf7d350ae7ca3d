"""Generates a flat function that repeats one kind of launch with the least work.

It checks that everything the specialisation assumed still holds, packs the arguments and makes
the call. If any check fails it does nothing and returns False, and the general path decides.
So it may refuse what is valid, but must never accept what is not.

It is Python at first. Once it has been used enough to pay for compiling, it is written again with
its reading of tensors, its arithmetic and its packing in machine code.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import TYPE_CHECKING

import numpy as np

from cubelet import host
from cubelet.devices.device import selected
from cubelet.devices.scripts import Script, ScriptedLaunch, tuple_text
from cubelet.devices.tensor import DeviceTensor
from cubelet.errors import debugging
from cubelet.lang import dtypes
from cubelet.lang.fingerprint import Reader, fingerprint
from cubelet.lang.trace import Dynamic, active_trace
from cubelet.lang.values.structs import fields
from cubelet.passes import bounds
from cubelet.runtime import layouts, observers, supervision
from cubelet.runtime.arguments import (
    NARROW_LIMIT,
    Form,
    NumberForm,
    RecordForm,
    StaticForm,
    StructForm,
    TensorForm,
    field_annotations,
)
from cubelet.runtime.execution import Execution
from cubelet.runtime.readers import TensorReader
from cubelet.runtime.tensors import is_torch, write_marker

if TYPE_CHECKING:
    from cubelet.runtime.kernel import Launch

Run = Callable[["Launch", Sequence[Dynamic]], bool]

# Compiling takes about as long as this many launches save.
_LAUNCHES_IN_PYTHON = 2000
_DEVICE_VARIABLE = host.environment_watcher("CUBELET_DEVICE")


@dataclass(frozen=True)
class Launcher:
    """With a `budget`, it refuses every launch once that has run out, so as to be replaced."""

    run: Run
    budget: Iterator[bool] | None

    @property
    def spent(self) -> bool:
        return self.budget is not None and not operator.length_hint(self.budget)


class _Unsupported(Exception):
    """This kind of launch always takes the general path."""


def classes(values: Sequence[Dynamic], forms: Sequence[Form]) -> Iterator[type]:
    """What a launcher depends on beyond its specialisation."""
    for value, form in zip(values, forms, strict=True):
        yield type(value)
        if isinstance(form, StructForm):
            yield from classes(fields(value) or (), form.parts)


def default_state() -> Hashable:
    """What decides where host arrays run."""
    return selected.get(), _DEVICE_VARIABLE()


def generate(launch: Launch, execution: Execution, met: int) -> Launcher | None:
    """`met` has a bit for each condition of the bounds checks that holds."""
    compiles = host.calls_machine_code() and execution.device._launches_quickly
    budget = itertools.repeat(True, _LAUNCHES_IN_PYTHON) if compiles else None
    try:
        return Launcher(_Writer(Script(), execution).write(launch, met, budget), budget)
    except _Unsupported:
        return None


def replace(launch: Launch, execution: Execution, met: int) -> Launcher:
    """The launcher that follows one that is spent."""
    slower = _Writer(Script(), execution).write(launch, met)
    try:
        return Launcher(_compile(launch, execution, met, slower), None)
    except Exception:
        # Launches on a card must go on where LLVM cannot, as where no code may be made at run time.
        if debugging():
            raise
        return Launcher(slower, None)


def _compile(launch: Launch, execution: Execution, met: int, slower: Run) -> Run:
    with host.back_end_lock:
        from cubelet.devices.native.integers import Untranslatable
        from cubelet.devices.native.script import NativeScript

    try:
        return _Writer(NativeScript(slower), execution).write(launch, met)
    except Untranslatable:
        return slower


class _Writer:
    def __init__(self, script: Script, execution: Execution) -> None:
        self.script, self.name, self.execution = script, script.name, execution
        self.special, self.device = execution.special, execution.device
        self.extents = [f"e{k}" for k in range(self.special.key.rank)]
        self.values = list(self.extents)
        self.allocations: list[str] = []
        self.uses: tuple[dict[str, type], dict[str, type]] = {}, {}
        self.storages: dict[str, str] = {}
        self.marked: list[str] = []
        self.leaf = 0

    def write(self, launch: Launch, met: int, budget: Iterator[bool] | None = None) -> Run:
        script, special, arguments = self.script, self.special, self.execution.arguments
        if special.key.wide:
            raise _Unsupported
        units = special.function.grid.units if special.key.cube_dim else 1
        script.assign(["extents = launch._extents", "count = launch._count"])
        script.require(f"launch._cube_dim == {self.name(launch._cube_dim)}")
        script.numbers.require(f"0 < count < {NARROW_LIMIT // units}")
        script.unpack(self.extents, "extents")
        self.parts("a", "arguments", special.key.forms, arguments.values)
        self.overlaps(special.key.groups)
        self.conditions(met)
        self.surroundings()
        if budget is not None:
            script.require(f"next({self.name(budget)}, False)")
        if self.marked:
            script.checks.append(f"{self.name(write_marker())}({tuple_text(self.marked)})")
        scripted = ScriptedLaunch(
            special.packer, self.values, special.faults, *self.uses, self.storages
        )
        self.device._write_launch(script, self.execution.program, scripted)
        return script.define()

    def conditions(self, met: int) -> None:
        special, numbers = self.special, self.script.numbers
        places = dict(zip(special.function.params, self.values, strict=True))
        lines, results = bounds.to_python(special.proofs.conditions, places.__getitem__)
        numbers.assign(lines)
        numbers.require(
            *(test if met >> k & 1 else f"not {test}" for k, test in enumerate(results))
        )

    def surroundings(self) -> None:
        script, name = self.script, self.name
        if all(tensor.device is None for tensor in self.execution.arguments.tensors):
            script.require(
                f"{name(selected.get)}() == {name(selected.get())}",
                f"{name(_DEVICE_VARIABLE)}() == {name(_DEVICE_VARIABLE())}",
            )
        script.require(f"{name(self.special.fresh)}()", f"not {name(active_trace)}()")
        observed = name(observers.active)
        if script.deferred:
            script.preamble.append(f"if {observed}: return {script.deferred}")
        else:
            written = tuple_text(f"{tensor}p" for tensor in self.uses[1])
            script.require(f"not {observed} or {name(supervision.permits)}({written})")

    def overlaps(self, groups: Sequence[int]) -> None:
        """Tensors that are bound together share an allocation, and no others do."""
        if groups:
            homes = self.allocations
            self.script.require(
                f"len({{{', '.join(f'id({homes[group]})' for group in set(groups))}}}) "
                f"== {len(set(groups))}",
                *(f"{homes[k]} is {homes[group]}" for k, group in enumerate(groups) if k != group),
            )

    def parts(
        self, stem: str, source: str, forms: Sequence[Form], values: Sequence[Dynamic]
    ) -> None:
        names = [f"{stem}_{k}" for k in range(len(forms))]
        self.script.unpack(names, source)
        for name, form, value in zip(names, forms, values, strict=True):
            self.script.require(f"type({name}) is {self.name(type(value))}")
            if isinstance(form, StructForm):
                attributes = () if isinstance(value, tuple | list) else field_annotations(form.cls)
                read = tuple_text(f"{name}.{attribute}" for attribute in attributes)
                self.parts(
                    name,
                    name if isinstance(value, tuple | list) else read,
                    form.parts,
                    fields(value) or (),
                )
                continue
            if isinstance(form, RecordForm):
                raise _Unsupported
            if isinstance(form, StaticForm):
                self.static(name, form, value)
            elif isinstance(form, NumberForm):
                self.number(name, form, value)
            else:
                self.tensor(name, form, value)
            self.leaf += 1

    def static(self, name: str, form: StaticForm, value: Dynamic) -> None:
        if value is None:
            return
        reader = Reader()
        reader.read(value)
        if any(isinstance(code, FunctionType) for code in reader.code):
            # What a function captured can change, and is watched only for the one compiled.
            value = self.special.traced[self.leaf]
        same = f"{self.name(fingerprint)}({name}, closures=True) == {self.name(form.fingerprint)}"
        self.script.require(same if reader.mutable else f"({name} is {self.name(value)} or {same})")

    def number(self, name: str, form: NumberForm, value: Dynamic) -> None:
        dtype = form.dtype or self.special.default_float
        if dtype.is_float:
            # `struct` rounds by way of f64 and the kernel by way of f32: each must be exact.
            if dtypes.is_narrow(dtype) and dtype.dtype.type is not type(value):
                raise _Unsupported
            if not isinstance(value, float | np.floating):
                self.script.require(f"{-(1 << 53)} <= int({name}) <= {1 << 53}")
        else:
            self.script.checks += [f"{name} = int({name})"] * (type(value) is not int)
            narrow = 1 - NARROW_LIMIT, NARROW_LIMIT - 1
            least, most = narrow if dtype is dtypes.index else (dtype.min, dtype.max)
            self.script.require(f"{least} <= {name} <= {most}")
        self.values.append(name)

    def tensor(self, name: str, form: TensorForm, value: Dynamic) -> None:
        written, unit = self.leaf in self.special.written, form.unit_axis
        reader = TensorReader(self.script, name, form, value, written)
        if not reader.read(self.device):
            raise _Unsupported
        self.uses[written][name] = type(value)
        if reader.storage is not None:
            self.storages[name] = reader.storage
        self.marked += [name] * (written and is_torch(value))
        self.allocations += [f"{name}._allocation"] * isinstance(value, DeviceTensor)
        strides = ["1" if k == unit else stride for k, stride in enumerate(reader.strides)]
        self.layout(form, layouts.Place(reader.address, reader.shape, strides, self.extents))

    def layout(self, form: TensorForm, place: layouts.Place) -> None:
        unit, shape, strides = form.unit_axis, place.shape, place.strides
        tests = [f"{stride} != 1" for stride in strides[0 if unit is None else unit + 1 :]]
        if form.rank == 1 and unit == 0:
            tests.append(f"{shape[0]} < {NARROW_LIMIT}")
        elif form.rank:
            sizes = [f"({size} or 1)" for size in shape]
            reach = " + ".join(
                size if stride == "1" else f"{size} * abs({stride})"
                for size, stride in zip(sizes, strides, strict=True)
            )
            tests += [f"{' * '.join(sizes)} < {NARROW_LIMIT}", f"{reach} < {NARROW_LIMIT}"]
        asked = self.special.answers[self.leaf].items()
        tests += [f"{question.text(place)} == {answer}" for question, answer in asked]
        self.script.numbers.require(*tests)
        self.values += [place.address, *shape, *(strides[k] for k in form.strided_axes())]
