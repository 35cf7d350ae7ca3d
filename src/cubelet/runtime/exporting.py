"""Compiles a kernel for a program in another language, and describes how to launch it.

docs/export.md defines the description. It keeps every check of bounds, since no launcher will
prove any.
"""

from __future__ import annotations

import dataclasses
import inspect
import math
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from cubelet.errors import CompileError, DeviceError, LaunchError
from cubelet.ir import types
from cubelet.ir.nodes import Param
from cubelet.lang.trace import Dynamic, FaultSite
from cubelet.lang.values.structs import leaves
from cubelet.lang.values.text import Blank
from cubelet.passes.reporting import RECORD_WORDS
from cubelet.passes.widening import Tiling
from cubelet.runtime import placement
from cubelet.runtime.arguments import Arguments, NumberForm, StaticForm, TensorForm
from cubelet.runtime.compiling import compilation
from cubelet.runtime.kernel import Kernel, Launch
from cubelet.runtime.specialisation import Specialisation, leaf_forms
from cubelet.targets.target import ArgumentLayout, Exported, Exporter

FORMAT, VERSION = "cubelet-kernel", 1
Json = dict[str, object]

_TARGETS = (
    "a target is a GPU that 'cubelet devices' lists, or one of the profiles vulkan-minimal, "
    "vulkan-nvidia, vulkan-full, cuda-sm80, cuda-sm90 and webgpu-minimal"
)
# Two of Unicode's non-characters, which no message has, stand for a template's own braces.
_OPENS, _CLOSES = "\ufdd0", "\ufdd1"
_BRACES = str.maketrans({"{": "{{", "}": "}}", _OPENS: "{", _CLOSES: "}"})


@dataclass(frozen=True)
class Export:
    """`files` are those that the description names."""

    description: Json
    files: dict[str, bytes]


def export(
    launch: Launch,
    values: Mapping[str, Dynamic],
    unknown: Collection[int],
    target_name: str,
    name: str,
    *,
    wide: bool,
) -> Export:
    """The code is specialised on the layouts of the tensors among `values`, as for a launch.

    `unknown` has the identities of the values that only stand for what a launch will give.
    """
    kernel = launch._kernel
    try:
        target = placement.target(target_name, debug_names=True)
    except DeviceError as error:
        raise DeviceError(error.message, _TARGETS) from None
    if not isinstance(target, Exporter):
        raise DeviceError(f"code for {target_name} runs only inside Cubelet", _TARGETS)
    if wide and types.I64 in target.capabilities.missing_types:
        raise DeviceError(f"{target_name} has no 64-bit integers", "leave out --wide")
    given = Arguments(kernel._names, kernel._notes, _bound(kernel, values), launch._extents)
    for label, form, leaf in zip(given.names, leaf_forms(given.forms), given.leaves, strict=True):
        if isinstance(form, StaticForm) and any(id(each) in unknown for each in leaves(leaf)):
            raise LaunchError(
                f"'{label}' is a compile-time argument, so it needs a value and not a placeholder",
                "write one such as 4, or cb.f32 for the type itself",
            )
        if isinstance(form, TensorForm) and id(leaf.owner) not in unknown:
            raise LaunchError(
                f"'{label}' is an array, and the code would suit only that array's layout",
                "give a placeholder, such as f32[:, ::1]",
            )
    key = launch._key(given, target)
    if key.wide and not wide:
        raise LaunchError("an argument is too large for 32-bit indices", "add --wide")
    with compilation():
        special = kernel._specialise(dataclasses.replace(key, wide=wide), given, target)
        if special.log is not None:
            raise CompileError("a kernel that prints cannot be exported", "remove the print")
        code = target.export(special.proofs.discharge(0))
    layout = ArgumentLayout([*code.header, *special.function.params])
    roles: list[Json] = [{"role": param.name} for param in code.header]
    roles += _roles(special, given, unknown)
    files = {name + code.suffix: code.artifact.code}
    files |= {f"{name}.tables": code.artifact.tables} if code.artifact.tables else {}
    description: Json = {
        "format": FORMAT,
        "version": VERSION,
        "name": name,
        "target": target_name,
        "code": name + code.suffix,
        "entry": code.entry,
        "tables": f"{name}.tables" if code.artifact.tables else None,
        "index_bits": 64 if wide else 32,
        "launch": _launch(special, code),
        "tensors": list(_tensors(special, given)),
        "argument_bytes": layout.size + -layout.size % 8,
        "fields": [
            {"offset": offset, "type": _type(param), **role}
            for (param, offset), role in zip(layout.offsets.items(), roles, strict=True)
        ],
        "fault_record_bytes": 4 * RECORD_WORDS,
        "faults": [_fault(site) for site in special.faults.sites],
        code.api: dict(code.details),
    }
    return Export(description, files)


def _bound(kernel: Kernel, values: Mapping[str, Dynamic]) -> tuple[Dynamic, ...]:
    """Every parameter is given by name, even one that a call could fill only by position."""
    named, listed = dict(values), list[Dynamic]()
    for p in inspect.signature(kernel._function, follow_wrapped=False).parameters.values():
        if p.kind is p.KEYWORD_ONLY or (p.name not in named and p.default is p.empty):
            break
        value = named.pop(p.name, p.default)
        spread = p.kind is p.VAR_POSITIONAL and isinstance(value, tuple | list)
        listed += value if spread else [value]
    return kernel._bind(listed, named)


def _type(param: Param) -> str:
    return str(param.type) if param.type.is_scalar else "address"


def _launch(special: Specialisation, code: Exported) -> Json:
    if (tiling := Tiling.from_facts(code.artifact.facts)) is None:
        return {"form": "cubes", "rank": special.key.rank, "cube_dim": special.key.cube_dim}
    return {"form": "over", "rank": special.key.rank, **dataclasses.asdict(tiling)}


def _roles(special: Specialisation, given: Arguments, unknown: Collection[int]) -> Iterator[Json]:
    """In the order of `Specialisation.values`."""
    yield from ({"role": "extent", "axis": k} for k in range(special.key.rank))
    for leaf, (name, form) in enumerate(zip(given.names, leaf_forms(given.forms), strict=True)):
        if isinstance(form, NumberForm):
            dtype = form.dtype or special.default_float
            number = None if id(given.numbers[leaf]) in unknown else given.leaves[leaf]
            # JSON has no infinity or NaN.
            value = number if number is None or math.isfinite(number) else str(number)
            yield {"role": "number", "argument": name, "dtype": str(dtype), "value": value}
        elif isinstance(form, TensorForm):
            axes = range(form.rank)
            yield {"role": "address", "argument": name}
            yield from ({"role": "shape", "argument": name, "axis": k} for k in axes)
            strided = form.strided_axes()
            yield from ({"role": "stride", "argument": name, "axis": k} for k in strided)


def _tensors(special: Specialisation, given: Arguments) -> Iterator[Json]:
    forms = list(leaf_forms(given.forms))
    for memory, leaf in special.memories.items():
        form = forms[leaf]
        assert isinstance(form, TensorForm)
        yield {
            "name": given.names[leaf],
            "dtype": str(form.dtype),
            "rank": form.rank,
            "unit_axis": form.unit_axis,
            "alignment": memory.multiple * form.dtype.itemsize,
            "written": leaf in special.written,
        }


def _fault(site: FaultSite) -> Json:
    values: list[Blank] = []

    def show(blank: Blank, spec: str) -> str:
        values.append(blank)
        return f"{_OPENS}{len(values) - 1}{':' * bool(spec)}{spec}{_CLOSES}"

    blanks: list[Dynamic] = [
        Blank((2 + 2 * k, 3 + 2 * k)[: 1 + (type.bits == 64)], str(type), show)
        for k, type in enumerate(site.types)
    ]
    message = site.describe(blanks)
    if blanks and not values:
        # The text computes with its numbers, as `%d` does, so it has no template.
        message = "a check failed, with " + ", ".join(map(str, blanks))
    span = site.span and site.span.visible()[0]
    return {
        "message": message.translate(_BRACES),
        "values": [{"type": each.type, "words": each.words} for each in values],
        "file": span and os.path.basename(span.file),
        "line": span and span.line,
    }
