"""`cubelet compile`: writes a kernel's code, and the description of how to launch it."""

from __future__ import annotations

import argparse
import importlib.util
import json
import sys
import traceback
from pathlib import Path
from types import ModuleType

from cubelet.cli.samples import ODD_SIZE, Samples
from cubelet.errors import CompileError, Error
from cubelet.runtime.exporting import export
from cubelet.runtime.kernel import Kernel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kernel", metavar="FILE:KERNEL", help="such as kernels.py:saxpy")
    add(
        "arguments",
        nargs="*",
        metavar="NAME=VALUE",
        help="a type such as f32, a tensor such as 'f32[:, ::1]', or a Python expression",
    )
    add("--target", required=True, help="a device, or a profile such as vulkan-minimal")
    shape = parser.add_mutually_exclusive_group()
    shape.add_argument("--cube-dim", type=_sizes, metavar="X[,Y[,Z]]", help="the units of a cube")
    shape.add_argument(
        "--over", type=int, default=1, metavar="RANK", help="or else the rank of an 'over' shape"
    )
    add("--aligned", action="store_true", help="tensors with '::1' have their rows on 16 bytes")
    add("--wide", action="store_true", help="use 64-bit indices")
    add("-o", "--output", type=Path, default=Path(), metavar="FOLDER", help="by default this one")


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def export_kernel(options: argparse.Namespace) -> int:
    try:
        for path in _export(options):
            print(path)
    except (Error, OSError) as error:
        print(f"cubelet: {error}", file=sys.stderr)
        return 1
    return 0


def _export(options: argparse.Namespace) -> list[Path]:
    file, _, name = options.kernel.rpartition(":")
    if not (file and name.isidentifier()):
        raise Error(f"{options.kernel!r} does not name a kernel", "write file.py:kernel")
    if options.over < 1:
        raise Error(f"--over takes a rank of at least 1, not {options.over}")
    scope = vars(_load(Path(file)))
    if not isinstance(kernel := scope.get(name), Kernel):
        others = ", ".join(key for key, value in scope.items() if isinstance(value, Kernel))
        problem = f"'{name}' is not a kernel" if name in scope else f"there is no kernel '{name}'"
        raise Error(f"{problem} in {file}", f"its kernels are {others}" if others else None)
    samples, values = Samples(scope, aligned=options.aligned), {}
    for argument in options.arguments:
        key, equals, text = argument.partition("=")
        if not equals or key in values:
            raise Error(f"{argument!r} must be NAME=VALUE, and the only one for its name")
        values[key] = samples.of(key, text)
    if options.cube_dim is None:
        launch = kernel.over((ODD_SIZE + 2,) * options.over)
    else:
        launch = kernel[(ODD_SIZE,) * 3, options.cube_dim]
    try:
        made = export(launch, values, samples.unknown, options.target, name, wide=options.wide)
    except CompileError as error:
        if options.cube_dim is not None:
            raise
        shape = f"this launch is 'over' a shape of rank {options.over}; see --over and --cube-dim"
        raise CompileError(
            error.message, "; ".join(filter(None, [error.hint, shape])), error.span
        ) from None
    files = made.files | {f"{name}.json": (json.dumps(made.description, indent=1) + "\n").encode()}
    options.output.mkdir(parents=True, exist_ok=True)
    for key, content in files.items():
        (options.output / key).write_bytes(content)
    return [options.output / key for key in files]


def _load(path: Path) -> ModuleType:
    """As a module, so that what it does only as a script is left undone."""
    spec = importlib.util.spec_from_file_location(f"_exported_{path.stem}", path.absolute())
    if not path.is_file() or spec is None or spec.loader is None:
        raise Error(f"there is no Python file {path}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != spec.origin:
            frames = frames.tb_next
        shown = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        raise Error(f"{path} could not be imported\n\n{shown}") from None
    finally:
        sys.path.remove(str(path.resolve().parent))
    return module
