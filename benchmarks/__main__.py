"""Checks each kernel's result, times it beside its peers, and prints the ratios as Markdown."""

import argparse
import os
from pathlib import Path

# These slow a current NumPy, and must go before it is imported.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)


def main() -> None:
    import torch

    from benchmarks import (
        arrays,
        check,
        cpu,
        gpu,
        gpu_overheads,
        library,
        matrices,
        measure,
        models,
        overheads,
        scratch,
        shapes,
        webgpu,
    )

    known = [*{**cpu.CASES, **gpu.CASES}, "layer-norm", *overheads.CASES, "replay", *check.CASES]
    known += [*matrices.NAMES, *library.NAMES, shapes.NAME, "scratch", *arrays.NAMES, *models.NAMES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(known)}; by default all")
    parser.add_argument(
        "--device", choices=["cpu", "cuda", "vulkan", "webgpu"], help="by default all"
    )
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--quick", action="store_true", help="only the usual size of each case")
    extent.add_argument(
        "--record", type=Path, metavar="FILE", help="keep the figures, for benchmarks.publish"
    )
    options = parser.parse_args()
    if unknown := set(options.cases) - set(known):
        parser.error(f"there is no case named {unknown.pop()!r}")
    measure.report.path = options.record
    wanted, sizes, rounds = set(options.cases), 1 if options.quick else None, 7
    if options.device in (None, "cpu"):
        if not wanted or wanted & set(cpu.CASES):
            cpu.run(wanted, sizes, rounds)
        if not wanted or wanted & set(overheads.CASES):
            overheads.run(wanted, rounds)
        if not wanted or wanted & set(check.CASES):
            check.run(rounds)
        matrices.run("cpu", wanted, sizes, rounds)
        library.run("cpu", wanted, sizes, rounds)
        shapes.run("cpu", wanted, sizes, rounds)
        arrays.run("cpu", wanted, sizes, rounds)
        models.run("cpu", wanted, sizes, rounds)
        if not wanted or "scratch" in wanted:
            scratch.run("cpu")
    for name in (name for name in ("cuda", "vulkan") if options.device in (None, name)):
        if not torch.cuda.is_available():
            print(f"\n{name}: skipped, because its peers run on CUDA, and PyTorch has no GPU here")
            continue
        if name == "cuda":
            from benchmarks import cuda  # It needs Triton, which comes with PyTorch for CUDA.

            cuda.run(wanted, sizes, rounds)
            gpu_overheads.run(wanted, rounds)
            models.run(name, wanted, sizes, rounds)
            if not wanted or "scratch" in wanted:
                scratch.run(name)
        else:
            gpu.run(wanted, sizes, rounds)
        matrices.run(name, wanted, sizes, rounds)
        library.run(name, wanted, sizes, rounds)
        shapes.run(name, wanted, sizes, rounds)
        arrays.run(name, wanted, sizes, rounds)
        if not wanted or "replay" in wanted:
            gpu_overheads.replay(name, rounds)
    if options.device in (None, "webgpu"):
        webgpu.run(wanted, sizes, rounds)


main()
