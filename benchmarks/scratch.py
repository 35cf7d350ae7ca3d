"""The most memory that a call of the library holds beside its arguments, and PyTorch's call too.

On `cuda` both take it from PyTorch's allocator. On `cpu` it is the growth of the resident set,
which also counts what PyTorch's kernels take from the C library.
"""

import ctypes
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.nn import functional

import cubelet as cb
from benchmarks import library
from benchmarks.library import Trial
from cubelet import ops

_MIB = 1 << 20


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) << 10


def peak(call: Callable[[], object], device_name: str) -> int:
    """The second call of a kind makes its scratch tensors in turn, and the third all at once."""
    call()
    return max(_growth(call, device_name) for _ in range(2))


def _growth(call: Callable[[], object], device_name: str) -> int:
    if device_name == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    call()
    return _resident("VmHWM") - before


def _pair(ours: library.Function, theirs: library.Function, *inputs: torch.Tensor) -> Trial:
    return Trial(inputs, lambda *x, out: ours(*x), lambda *x, out: theirs(*x), None)


def _trials(device_name: str) -> Iterator[tuple[str, Trial]]:
    for name, (prepare, _, shapes) in library.CASES[device_name].items():
        yield name, prepare(*shapes[0])
    x, index = torch.randn(1 << 22), torch.randint(1 << 20, (1 << 22,))
    yield "top-k, a quarter", _pair(lambda x: ops.topk(x, 1 << 20), lambda x: x.topk(1 << 20), x)
    yield (
        "unique",
        _pair(ops.unique_inverse, functools.partial(torch.unique, return_inverse=True), index),
    )
    yield "nonzero", _pair(ops.nonzero, torch.nonzero, x > 0)
    yield (
        "scatter, bf16",
        _pair(
            lambda x, index: ops.scatter(x, index, x),
            library.determinism(True)(lambda x, index: x.scatter_add(0, index, x)),
            x.bfloat16(),
            index,
        ),
    )
    for length in (1 << 22, 1_000_003):
        yield f"rfft of {length}", _pair(ops.rfft, torch.fft.rfft, x[:length])
    images, shape = torch.randn(8, 128, 56, 56), (128, 128, 3, 3)
    yield (
        "convolution, weight's gradient",
        _pair(
            lambda x: ops.conv_backward_weight(x, shape, x, padding=1),
            lambda x: torch.nn.grad.conv2d_weight(x, shape, x, padding=1),
            images,
        ),
    )
    yield (
        "group norm",
        _pair(lambda x: ops.group_norm(x, 8), lambda x: functional.group_norm(x, 8), images),
    )


def run(device_name: str) -> None:
    print(f"\n{device_name}: MiB at the peak, results included\n")
    print("| Case | Cubelet | PyTorch | |\n|---|---|---|---|")
    with cb.device(device_name), torch.device(device_name):
        for name, trial in _trials(device_name):
            out = None
            if trial.initial is not None:
                out = trial.theirs(*trial.inputs, out=None)
            ours, theirs = (
                peak(functools.partial(function, *trial.inputs, out=out), device_name) / _MIB
                for function in (trial.ours, trial.theirs)
            )
            verdict = "**missed**" * (ours > theirs + 1)
            print(f"| {name} | {ours:.1f} | {theirs:.1f} | {verdict} |", flush=True)
