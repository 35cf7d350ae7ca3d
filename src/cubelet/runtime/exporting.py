"""Compiles a kernel for a program in another language, and describes how to launch it.

docs/export.md defines the description. It keeps every check of bounds, since no launcher will
prove any.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from cubelet.errors import CompileError, DeviceError
from cubelet.ir.nodes import Param
from cubelet.lang.trace import Dynamic, FaultSite
from cubelet.passes.reporting import RECORD_WORDS
from cubelet.passes.widening import Tiling
from cubelet.runtime import placement
from cubelet.runtime.arguments import Arguments, NumberForm, TensorForm
from cubelet.runtime.kernel import Launch, compilation
from cubelet.runtime.specialisation import Specialisation, leaf_forms
from cubelet.targets.target import ArgumentLayout, Exported, Exporter

FORMAT, VERSION = "cubelet-kernel", 1
Json = dict[str, object]

# A number that no message has by chance, and that every type of 32 bits holds.
_MARK = 1_357_924_000


@dataclass(frozen=True)
class Export:
    """`files` are those that the description names."""

    description: Json
    files: dict[str, bytes]


def export(
    launch: Launch, values: Mapping[str, Dynamic], target_name: str, name: str, *, wide: bool
) -> Export:
    """The code is specialised on the layouts of the tensors among `values`, as for a launch."""
    kernel, target = launch._kernel, placement.target(target_name, debug_names=True)
    if not isinstance(target, Exporter):
        raise DeviceError(
            f"code for {target_name} runs only inside Cubelet", "export for vulkan, cuda or webgpu"
        )
    given = Arguments(kernel._names, kernel._notes, kernel._bind((), values), launch._extents)
    with compilation():
        key = dataclasses.replace(launch._key(given, target), wide=wide)
        special = kernel._specialise(key, given, target)
        if special.log is not None:
            raise CompileError("a kernel that prints cannot be exported", "remove the print")
        code = target.export(special.proofs.discharge(0))
    layout = ArgumentLayout([*code.header, *special.function.params])
    roles: list[Json] = [{"role": param.name} for param in code.header]
    roles += _roles(special, given)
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


def _type(param: Param) -> str:
    return str(param.type) if param.type.is_scalar else "address"


def _launch(special: Specialisation, code: Exported) -> Json:
    if (tiling := Tiling.from_facts(code.artifact.facts)) is None:
        return {"form": "cubes", "rank": special.key.rank, "cube_dim": special.key.cube_dim}
    return {"form": "over", "rank": special.key.rank, **dataclasses.asdict(tiling)}


def _roles(special: Specialisation, given: Arguments) -> Iterator[Json]:
    """In the order of `Specialisation.values`."""
    yield from ({"role": "extent", "axis": k} for k in range(special.key.rank))
    for name, form in zip(given.names, leaf_forms(given.forms), strict=True):
        if isinstance(form, NumberForm):
            dtype = form.dtype or special.default_float
            yield {"role": "number", "argument": name, "dtype": str(dtype)}
        elif isinstance(form, TensorForm):
            axes = range(form.rank)
            yield {"role": "address", "argument": name}
            yield from ({"role": "shape", "argument": name, "axis": k} for k in axes)
            strided = (k for k in axes if k != form.unit_axis)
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
    marks = [_MARK + k for k in range(len(site.types))]
    message = site.describe(marks).replace("{", "{{").replace("}", "}}")
    for k, mark in enumerate(marks):
        message = message.replace(str(mark), f"{{{k}}}")
    span = site.span and site.span.visible()[0]
    return {
        "message": message,
        "values": [str(type) for type in site.types],
        "file": span and os.path.basename(span.file),
        "line": span and span.line,
    }
