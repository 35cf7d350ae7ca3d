"""The kernels on `cuda`, beside PyTorch or Triton on the same tensors, by the device's own clock.

Results are checked against f64 in a sample of the rows or elements, both ends included.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch.nn import functional

import cubelet as cb
from benchmarks import gpu, kernels, measure, triton_kernels
from benchmarks.measure import OURS, report


@dataclass(frozen=True)
class Trial:
    """`reference` gives the right answer at some places along the first axis of `out`."""

    ours: Callable[[], object]
    theirs: Callable[[], object]
    out: torch.Tensor
    reference: Callable[[torch.Tensor], torch.Tensor]
    nbytes: int
    tolerance: float = 1e-5


def _normal(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda").normal_(0.25)


def saxpy(n: int) -> Trial:
    x, y, out = _normal(n), _normal(n), _normal(n)
    return Trial(
        lambda: kernels.saxpy.over(n)(2.5, x, y, out),
        lambda: triton_kernels.saxpy(2.5, x, y, out),
        *(out, lambda at: 2.5 * x[at].double() + y[at], 12 * n),
    )


def gelu(n: int, dtype: torch.dtype = torch.float32, tolerance: float = 1e-5) -> Trial:
    x, out = _normal(n, dtype=dtype), _normal(n, dtype=dtype)
    return Trial(
        lambda: kernels.gelu.over(n)(x, out),
        lambda: torch.ops.aten.gelu.out(x, out=out),
        *(out, lambda at: functional.gelu(x[at].double()), 2 * x.nbytes, tolerance),
    )


def total(n: int) -> Trial:
    x, out, partials = _normal(n), _normal(1), _normal(-(-n // kernels.SUM_CHUNK))
    exact = sum(part.double().sum() for part in x.split(1 << 26))
    return Trial(
        lambda: kernels.sum_into(x, partials, out),
        lambda: triton_kernels.sum_into(x, out),
        *(out, lambda at: exact.expand(len(at)), 4 * n),
    )


def softmax(rows: int, width: int) -> Trial:
    x, out, units = _normal(rows, width), _normal(rows, width), kernels.ROW_UNITS
    return Trial(
        lambda: kernels.softmax_in_registers[rows, units](x, out, -(-width // units)),
        lambda: triton_kernels.softmax(x, out),
        *(out, lambda at: x[at].double().softmax(1), 2 * x.nbytes),
    )


def layer_norm(rows: int, width: int) -> Trial:
    x, out, units = _normal(rows, width), _normal(rows, width), kernels.ROW_UNITS
    weight, bias = _normal(width), _normal(width)

    def reference(at: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x[at].double(), (width,), weight.double(), bias.double())

    return Trial(
        lambda: kernels.layer_norm[rows, units](x, weight, bias, out, -(-width // units)),
        lambda: triton_kernels.layer_norm(x, weight, bias, out),
        *(out, reference, 2 * x.nbytes),
    )


# For each case: how to set it up, its peer and target, and its sizes.
CASES: dict[str, tuple[Callable[..., Trial], str, float, list[tuple[int, ...]]]] = {
    "gelu": (gelu, "PyTorch", 0.95, gpu.VECTORS),
    "gelu-bf16": (lambda n: gelu(n, torch.bfloat16, 2**-8 + 1e-5), "PyTorch", 0.95, gpu.VECTORS),
    "saxpy": (saxpy, "Triton", 0.97, gpu.VECTORS),
    "sum": (total, "Triton", 0.97, gpu.VECTORS),
    "softmax": (softmax, "Triton", 0.97, gpu.MATRICES),
    "layer-norm": (layer_norm, "Triton", 0.97, gpu.MATRICES),
}


def _measure(name: str, shape: tuple[int, ...], rounds: int, limit: float) -> None:
    prepare, peer, target, _ = CASES[name]
    trial = prepare(*shape)
    contenders = {OURS: trial.ours, peer: trial.theirs}
    sample = 1 << 18 if len(shape) == 1 else 200
    at = torch.from_numpy(gpu.sample_places(len(trial.out), sample)).cuda()
    for who, call in contenders.items():
        trial.out.fill_(torch.nan)
        call()
        found, reference = trial.out[at].double().cpu(), trial.reference(at).cpu()
        measure.require_close(f"{who}'s {name}", found.numpy(), reference.numpy(), trial.tolerance)
    timings = measure.interleaved({who: gpu.on_cuda(c) for who, c in contenders.items()}, rounds)
    share = f"{trial.nbytes / timings[OURS].median / limit:.0%}"
    report.rows(name, "×".join(map(str, shape)), timings, {peer: target}, share)


def run(wanted: Collection[str], sizes: int, rounds: int) -> None:
    limit = gpu.copy_bandwidth()
    setting = f"{gpu.setting(cb.device('cuda'))}, Triton {triton_kernels.triton.__version__}"
    copy = f"a copy moves {limit / 1e9:.0f} GB/s"
    report.heading("cuda", "kernels", f"{setting}; {copy}", "Of a copy's bandwidth")
    for name, (*_, shapes) in CASES.items():
        for shape in shapes[:sizes] if not wanted or name in wanted else ():
            _measure(name, shape, rounds, limit)
            torch.cuda.empty_cache()
