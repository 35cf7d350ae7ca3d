"""The library's memory-bound operations and its convolution, beside PyTorch.

On `vulkan` the peer is the same call on `cuda`. Results are checked against PyTorch's in f64.
"""

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

import cubelet as cb
from benchmarks import gpu, measure
from benchmarks.measure import OURS, report
from cubelet import ops

Shape = tuple[int, ...]
Function = Callable[..., object]
# After this many, a launcher is machine code.
_LAUNCHES_TO_WARM = 2100
_TYPES = {torch.bfloat16: cb.bf16, torch.float32: cb.f32, torch.int64: cb.i64}
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float32: 1e-4}


@dataclass(frozen=True)
class Trial:
    """Both functions take the inputs and `out`, which is a tensor to write or None."""

    inputs: Sequence[torch.Tensor]
    ours: Function
    theirs: Function
    # What the output holds at first, or None if each call makes its own.
    initial: float | None = math.nan
    # Whether a GPU ends a call sooner than the host begins one. It is then timed in both ways.
    brief: bool = False


def _lines(ours: Function, theirs: Function, axis: int | None) -> Callable[..., Trial]:
    def trial(*shape: int, dtype: torch.dtype = torch.float32) -> Trial:
        x = torch.randn(shape, dtype=dtype) + 0.25
        along = 0 if axis is None else axis
        return Trial(
            [x],
            lambda x, out: ours(x, axis=along, out=out),
            lambda x, out: theirs(x, along, out=out),
        )

    return trial


def _layer_norm(rows: int, width: int) -> Trial:
    return Trial(
        [torch.randn(rows, width), torch.randn(width), torch.randn(width)],
        lambda x, weight, bias, out: ops.layer_norm(x, width, weight, bias),
        lambda x, weight, bias, out: functional.layer_norm(x, (width,), weight, bias),
        None,
    )


def _transpose(*shape: int) -> Trial:
    return Trial(
        [torch.randn(shape)],
        ops.matrix_transpose,
        lambda x, out: x.T.contiguous() if out is None else out.copy_(x.T),
    )


def _sort(size: int, *, positions: bool = False) -> Trial:
    # PyTorch's sort gives both, whichever is asked for.
    return Trial(
        [torch.randn(size)],
        lambda x, out: ops.argsort(x) if positions else ops.sort(x),
        lambda x, out: torch.sort(x, stable=True)[positions],
        None,
    )


def _top(*shape: int) -> Trial:
    return Trial(
        [torch.randn(shape)], lambda x, out: ops.topk(x, 50)[0], lambda x, out: x.topk(50)[0], None
    )


@contextlib.contextmanager
def determinism(wanted: bool) -> Iterator[None]:
    torch.use_deterministic_algorithms(wanted)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _scatter(
    *sizes: int, axis: int = 0, deterministic: bool = True, whole_rows: bool = False
) -> Trial:
    """`sizes` are the source's shape and the target's axis. Whole rows have a broadcast index."""
    *shape, bins = sizes
    src = torch.randn(shape) + 0.25
    index = torch.randint(bins, (shape[0], 1) if whole_rows else shape).expand(shape)
    shape[axis] = bins

    def theirs(index: torch.Tensor, src: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        with determinism(deterministic and out is not None):
            return (src.new_zeros(shape) if out is None else out).scatter_add_(axis, index, src)

    return Trial(
        [index, src],
        lambda index, src, out: ops.scatter(out, index, src, axis, "add", deterministic, out),
        theirs,
        0,
    )


def _convolution(*shape: int, dtype: torch.dtype, order: torch.memory_format) -> Trial:
    """A fifth size is the number of filters, which is otherwise that of the channels."""
    x, weight = torch.randn(shape[:4]), torch.randn((*shape, shape[1])[4], shape[1], 3, 3)
    return Trial(
        [each.to(dtype, memory_format=order) for each in (x, weight)],
        lambda x, weight, out: ops.conv2d(x, weight, padding=1),
        lambda x, weight, out: functional.conv2d(x, weight, padding=1),
        None,
    )


def _int4_product(outputs: int, inputs: int, rows: int = 1) -> Trial:
    """The peer multiplies by the same weights in bf16. Ours would fit the cache, so it cycles."""
    weight = ops.quantize(torch.randn(outputs, inputs), "int4", block_size=128, scale_dtype=cb.bf16)
    copies = itertools.cycle([copy.deepcopy(weight) for _ in range(4)])
    wide = ops.dequantize(weight, dtype=cb.bf16)
    return Trial(
        [wide, torch.randn(rows, inputs, dtype=torch.bfloat16)],
        lambda wide, x, out: ops.quantized_linear(x, next(copies), out=out),
        lambda wide, x, out: torch.matmul(x, wide.T, out=out),
        brief=True,
    )


_SUM, _ARGMAX = (ops.sum, torch.sum), (ops.argmax, torch.argmax)
_softmax = _lines(ops.softmax, torch.softmax, 1)
_FIRST_ROWS: dict[str, tuple[Callable[..., Trial], str, float, float]] = {
    # How to set it up, its kind of shape, and its targets on `cuda` and `cpu`.
    "sum-all": (_lines(*_SUM, None), "vector", 0.97, 1),
    "sum-rows": (_lines(*_SUM, 1), "square", 0.97, 1),
    "sum-columns": (_lines(*_SUM, 0), "square", 0.97, 1),
    "argmax-rows": (_lines(*_ARGMAX, 1), "square", 0.97, 1),
    "argmax-columns": (_lines(*_ARGMAX, 0), "square", 0.97, 1),
    "softmax-f32": (_softmax, "rows", 1.3, 1),
    "softmax-bf16": (functools.partial(_softmax, dtype=torch.bfloat16), "rows", 2, 1),
    "layer-norm-f32": (_layer_norm, "rows", 1.1, 1),
    "cumsum": (_lines(ops.cumulative_sum, torch.cumsum, None), "scan", 1.1, 1.5),
    "cumsum-rows": (_lines(ops.cumulative_sum, torch.cumsum, 1), "square", 1.6, 1.5),
    "transpose": (_transpose, "square", 2.5, 2),
}
_ON_GPU = {
    "vector": gpu.VECTORS,
    # PyTorch's scan of a longer vector reads out of bounds.
    "scan": [*gpu.VECTORS[:2], (1 << 30,)],
    "square": [(16384, 16384), (16001, 15003), (51808, 51808)],
    "rows": gpu.MATRICES,
}
_ON_CPU: dict[str, list[Shape]] = {
    **{kind: [(1 << 24,), (16_000_003,), (10 << 24,)] for kind in ("vector", "scan")},
    "square": [(4096, 4096), (4001, 4099), (12960, 12960)],
    "rows": [(4096, 1024), (4001, 1003), (40960, 1024)],
}
_ROWS: list[Shape] = [(1 << 20, 64, 1 << 16), (1_000_003, 67, 60_001), (10 << 20, 64, 10 << 16)]
_whole_rows = functools.partial(_scatter, whole_rows=True)
_SCATTERS: dict[str, tuple[Callable[..., Trial], list[Shape]]] = {
    "scatter": (_scatter, [(1 << 24, 1 << 20), (16_000_003, 1_000_003), (10 << 24, 10 << 20)]),
    "scatter-bins": (_scatter, [(1 << 24, 256), (16_000_003, 251), (10 << 24, 256)]),
    "scatter-rows": (_scatter, _ROWS),
    "scatter-whole-rows": (_whole_rows, _ROWS),
    "scatter-lines": (
        functools.partial(_scatter, axis=1),
        [(16384, 4096, 4096), (16001, 4099, 4099), (163840, 4096, 4096)],
    ),
}
_CHANNELS_LAST = functools.partial(_convolution, order=torch.channels_last)
_IMAGES = [(8, 256, 56, 56), (7, 200, 53, 59), (80, 256, 56, 56)]
_WEIGHTS: list[Shape] = [(8192, 8192), (9001, 7040), (28672, 24576)]
_CPU_SORTS = [(1 << 22,), (4_000_037,), (10 << 22,)]
# The last two targets of each are too large for private copies.
_CPU_SCATTERS: list[Shape] = [
    (1 << 22, 1 << 16),
    (4_000_037, 60_001),
    (10 << 22, 1 << 16),
    (1 << 22, 300_000),
    (1 << 24, 1 << 23),
]
_CPU_ROWS: list[Shape] = [
    (1 << 16, 64, 1 << 12),
    (60_001, 67, 4001),
    (10 << 16, 64, 1 << 12),
    (1 << 18, 64, 1 << 16),
    (32768, 768, 30000),
]
# How to set it up, its target, and its sizes.
Case = tuple[Callable[..., Trial], float | None, list[Shape]]
CASES: dict[str, dict[str, Case]] = {
    "cuda": {
        **{name: (row[0], row[2], _ON_GPU[row[1]]) for name, row in _FIRST_ROWS.items()},
        "sort": (_sort, 0.8, [(1 << 26,), (60_000_011,), (10 << 26,)]),
        "top-k": (_top, 3, [(4096, 50257), (4001, 32003), (40960, 50257)]),
        **{
            name: (prepare, None if prepare is _whole_rows else 3, shapes)
            for name, (prepare, shapes) in _SCATTERS.items()
        },
        **{
            f"{name}-atomic": (
                functools.partial(prepare, deterministic=False),
                20 if name == "scatter-bins" else 0.95,
                shapes,
            )
            for name, (prepare, shapes) in _SCATTERS.items()
        },
        "convolution": (
            functools.partial(_CHANNELS_LAST, dtype=torch.bfloat16),
            0.7,
            [(64, 256, 56, 56), (61, 200, 53, 59), (640, 256, 56, 56)],
        ),
        "int4-product": (_int4_product, 2.5, _WEIGHTS),
        "int4-product-16": (functools.partial(_int4_product, rows=16), None, _WEIGHTS),
    },
    "vulkan": {name: (row[0], 0.85, _ON_GPU[row[1]]) for name, row in _FIRST_ROWS.items()},
    "cpu": {
        **{name: (row[0], row[3], _ON_CPU[row[1]]) for name, row in _FIRST_ROWS.items()},
        "sort": (_sort, 2, _CPU_SORTS),
        "argsort": (functools.partial(_sort, positions=True), None, _CPU_SORTS),
        "top-k": (_top, 1.5, [(256, 50257), (251, 32003), (2560, 50257)]),
        "scatter": (_scatter, 1.3, _CPU_SCATTERS),
        "scatter-whole-rows": (_whole_rows, 1.3, _CPU_ROWS),
        "convolution": (functools.partial(_CHANNELS_LAST, dtype=torch.float32), 0.7, _IMAGES),
        "convolution-nchw": (
            functools.partial(_convolution, dtype=torch.float32, order=torch.contiguous_format),
            0.7,
            _IMAGES,
        ),
    },
}
NAMES = list(dict.fromkeys(name for cases in CASES.values() for name in cases))


def _sample(result: object, places: torch.Tensor) -> np.ndarray:
    if isinstance(result, cb.Array):
        return gpu.gathered(result, places.cpu().numpy())
    assert isinstance(result, torch.Tensor)
    return result.take(places).double().cpu().numpy()


def _measure(device: cb.Device, name: str, case: Case, shape: Shape, rounds: int) -> None:
    prepare, target, _ = case
    with torch.device(home := "cpu" if device.name == "cpu" else "cuda"):
        trial = prepare(*shape)
    twins = []
    if device.name == "vulkan":
        twins = [gpu.Twin(tuple(x.shape), True, _TYPES[x.dtype]) for x in trial.inputs]
        trial = dataclasses.replace(trial, inputs=[twin.theirs for twin in twins])
        torch.cuda.empty_cache()
    exact = trial.theirs(
        *(x.double() if x.is_floating_point() else x for x in trial.inputs), out=None
    )
    assert isinstance(exact, torch.Tensor)
    places = torch.from_numpy(gpu.sample_places(exact.numel(), 1 << 16)).to(exact.device)
    reference = _sample(exact, places)
    dtype = trial.inputs[-1].dtype if exact.is_floating_point() else exact.dtype
    blank = functools.partial(torch.empty, size := tuple(exact.shape), dtype=dtype, device=home)
    del exact
    torch.cuda.empty_cache()
    peer = {"cuda": trial.ours} if device.name == "vulkan" else {"PyTorch": trial.theirs}
    samplers, calls = {}, {}
    for who, function in {OURS: trial.ours, **peer}.items():
        initial = trial.initial if dtype.is_floating_point else -1
        if on_vulkan := device.name == "vulkan" and who == OURS:
            given = [*(twin.ours for twin in twins), None]
            if trial.initial is not None:
                given[-1] = gpu.repeated(np.array([initial]), size, _TYPES[dtype])
        else:
            given = [*trial.inputs, None if trial.initial is None else blank().fill_(initial)]
        calls[who] = call = functools.partial(function, *given[:-1], out=given[-1])
        found = _sample(call(), places)
        measure.require_close(f"{who}'s {name}", found, reference, _TOLERANCES.get(dtype, 0))
        # The second call of a kind is recorded, and the third is the first repeat.
        call()
        timer = measure.on_host if device.name == "cpu" else gpu.on_cuda
        samplers[who] = gpu.on_vulkan(device, call) if on_vulkan else timer(call)
    label = "×".join(map(str, shape))
    if trial.brief:
        for _ in range(_LAUNCHES_TO_WARM):
            calls[OURS]()
        timings = measure.interleaved(samplers, rounds)
        report.rows(f"{name}, with the host's time", label, timings, dict.fromkeys(peer))
        samplers = {who: gpu.on_cuda(call, queued=True) for who, call in calls.items()}
    report.rows(name, label, measure.interleaved(samplers, rounds), dict.fromkeys(peer, target))


def run(device_name: str, wanted: Collection[str], sizes: int | None, rounds: int) -> None:
    cases = {name: case for name, case in CASES[device_name].items() if name in (wanted or NAMES)}
    if cases:
        run_cases(device_name, "the library", cases, sizes, rounds)


def run_cases(
    device_name: str, group: str, cases: dict[str, Case], sizes: int | None, rounds: int
) -> None:
    with cb.device(device_name) as device:
        report.heading(device_name, group, gpu.setting(device))
        for name, case in cases.items():
            for shape in case[-1][:sizes]:
                _measure(device, name, case, shape, rounds)
                torch.cuda.empty_cache()
                device.release_memory()
