"""`ops.matmul` and attention beside PyTorch: cuBLAS and its flash kernel on a GPU.

Results are checked against f64 in a sample of the rows, both ends included.
"""

import runpy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import cubelet as cb
from benchmarks import gpu, measure
from benchmarks.measure import OURS, report
from cubelet import ops

Shape = tuple[int, ...]
Call = Callable[[], object]
BF16, F16, F32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
# The host's time counts in so brief a call, and falls once its launcher has been compiled.
_BRIEF_SECONDS, _LAUNCHES_TO_SETTLE = 150e-6, 2100
# Rounding the result, and for attention the weights too.
_TOLERANCES = {BF16: 2e-2, F16: 3e-3, F32: 1e-4}


@dataclass(frozen=True)
class Trial:
    """Each call gives its result. `reference` is the right answer at `rows` of the last matrix."""

    ours: Call
    peers: Mapping[str, Call]
    rows: torch.Tensor
    reference: torch.Tensor
    operations: float


def _normal(device: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cpu" if device == "cpu" else "cuda").to(dtype)


def _given(device: str, x: torch.Tensor) -> object:
    return cb.asarray(x.cpu(), device=device) if device == "vulkan" else x


def _rows(count: int) -> torch.Tensor:
    return torch.from_numpy(gpu.sample_places(count, 40))


def matmul(
    device: str,
    dtype: torch.dtype,
    m: int,
    n: int,
    k: int,
    multiply: Callable[..., object] = ops.matmul,
) -> Trial:
    a, b, rows = _normal(device, dtype, m, k), _normal(device, dtype, k, n), _rows(m)
    out = _normal(device, BF16 if dtype is E4M3 else dtype, m, n).fill_(torch.nan)
    theirs: Call = lambda: torch.matmul(a, b, out=out)  # noqa: E731
    if dtype is E4M3:
        # cuBLAS takes 8-bit floats in this layout alone.
        b, one = b.T.contiguous().T, torch.ones((), device="cuda")
        theirs = lambda: torch._scaled_mm(a, b, one, one, out_dtype=BF16, out=out)  # noqa: E731
    x1, x2, ours = (_given(device, x) for x in (a, b, out.clone()))
    peers = {"PyTorch" if device == "cpu" else "cuBLAS": theirs}
    reference = a.double()[rows] @ b.double()
    return Trial(lambda: multiply(x1, x2, out=ours), peers, rows, reference, 2 * m * n * k)


def tutorial(device: str, dtype: torch.dtype, m: int, n: int, k: int) -> Trial:
    own = runpy.run_path(str(Path(__file__).parent.parent / "examples/tutorial/05_matmul.py"))
    return matmul(device, dtype, m, n, k, own["matmul"])


def attention(device: str, dtype: torch.dtype, causal: bool, *shape: int) -> Trial:
    q, k, v = (_normal(device, dtype, *shape) for _ in range(3))
    *given, out = (_given(device, x) for x in (q, k, v, torch.full_like(q, torch.nan)))

    def theirs(backend: SDPBackend) -> torch.Tensor:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    peers = {"PyTorch": lambda: theirs(SDPBackend.FLASH_ATTENTION)}
    if device == "cuda":
        peers["cuDNN"] = lambda: theirs(SDPBackend.CUDNN_ATTENTION)
    last, rows = (x[-1, -1].double() for x in (q, k, v)), _rows(shape[2])
    return Trial(
        lambda: ops.scaled_dot_product_attention(*given, is_causal=causal, out=out),
        peers,
        rows,
        functional.scaled_dot_product_attention(*last, is_causal=causal)[rows],
        (2 if causal else 4) * q.numel() * shape[2],
    )


def _cubes(*sides: int) -> list[Shape]:
    return [(side,) * 3 for side in sides]


_SQUARES = [*_cubes(4096, 8192), (4992, 6080, 7040), (5000, 6008, 7016), (18432,) * 3]
_HEADS = [(4, 16, 4096, 128), (3, 12, 5003, 128), (10, 16, 8192, 128)]
# For each device and case: how to set it up, its target, and its sizes.
CASES: dict[str, dict[str, tuple[Callable[..., Trial], tuple[object, ...], float, list[Shape]]]] = {
    "cuda": {
        "matmul-bf16": (matmul, (BF16,), 0.95, _SQUARES),
        "matmul-f16": (matmul, (F16,), 0.95, _SQUARES),
        "matmul-small": (
            matmul,
            (BF16,),
            0.9,
            [*_cubes(2048), (1984, 2112, 1920), (2000, 2104, 1896)],
        ),
        "matmul-skinny": (
            matmul,
            (BF16,),
            0.95,
            [
                (1, 8192, 8192),
                (16, 8192, 8192),
                (5, 9024, 7040),
                (5, 9000, 7016),
                (16, 28672, 24576),
            ],
        ),
        "matmul-e4m3": (
            matmul,
            (E4M3,),
            0.85,
            [*_cubes(8192), (7040, 6016, 8960), (7008, 6016, 9008), (18432,) * 3],
        ),
        "matmul-f32": (matmul, (F32,), 0.85, [*_cubes(4096), (4000, 5004, 3004), (9000,) * 3]),
        "matmul-ragged": (matmul, (BF16,), 2, [(4095, 4097, 4099), (9001, 8999, 9003)]),
        "matmul-tutorial": (tutorial, (BF16,), 0.7, _SQUARES),
        "attention": (attention, (BF16, False), 1.4, _HEADS),
        "attention-causal": (attention, (BF16, True), 1.4, _HEADS),
    },
    "vulkan": {
        "matmul-f16": (matmul, (F16,), 0.36, [*_cubes(8192), (5000, 6008, 7016), (18432,) * 3]),
        "attention": (attention, (F16, False), 0.4, _HEADS),
        "attention-causal": (attention, (F16, True), 0.4, _HEADS),
    },
    "cpu": {
        "matmul-f32": (matmul, (F32,), 0.9, [*_cubes(1024), (1000, 1003, 997), (2208,) * 3]),
        "attention": (
            attention,
            (F32, False),
            0.9,
            [(1, 8, 1024, 64), (2, 3, 1003, 64), (5, 4, 2048, 64)],
        ),
    },
}
NAMES = list(dict.fromkeys(name for cases in CASES.values() for name in cases))


def _check(who: str, trial: Trial, result: object) -> None:
    if isinstance(result, cb.Array):
        result = torch.from_numpy(np.asarray(result.numpy()))
    assert isinstance(result, torch.Tensor)
    found = result.reshape(-1, *result.shape[-2:])[-1][trial.rows].double().cpu()
    # Each row has its own typical size: in causal attention the first is fifty times the last's.
    for row, reference in zip(found, trial.reference.cpu(), strict=True):
        measure.require_close(who, row, reference, _TOLERANCES[result.dtype])


def _measure(device: cb.Device, name: str, shape: Shape, rounds: int) -> None:
    prepare, options, target, _ = CASES[device.name][name]
    trial = prepare(device.name, *options, *shape)
    for who, call in {OURS: trial.ours, **trial.peers}.items():
        _check(f"{who}'s {name}", trial, call())
    if device.name == "cuda" and gpu.on_cuda(trial.ours)() < _BRIEF_SECONDS:
        for _ in range(_LAUNCHES_TO_SETTLE):
            trial.ours()
    timer = measure.on_host if device.name == "cpu" else gpu.on_cuda
    ours = gpu.on_vulkan(device, trial.ours) if device.name == "vulkan" else timer(trial.ours)
    timings = measure.interleaved(
        {OURS: ours, **{who: timer(call) for who, call in trial.peers.items()}}, rounds
    )
    targets = {who: None if who == "cuDNN" else target for who in trial.peers}
    speed = f"{trial.operations / timings[OURS].median / 1e12:.3g}"
    report.rows(name, "×".join(map(str, shape)), timings, targets, speed)


def run(device_name: str, wanted: Collection[str], sizes: int | None, rounds: int) -> None:
    cases = {name: case for name, case in CASES[device_name].items() if name in (wanted or NAMES)}
    if not cases:
        return
    with cb.device(device_name) as device:
        report.heading(device_name, "matrices", gpu.setting(device), "TFLOP/s")
        for name, (*_, shapes) in cases.items():
            for shape in shapes[:sizes]:
                _measure(device, name, shape, rounds)
                torch.cuda.empty_cache()
                device.release_memory()
