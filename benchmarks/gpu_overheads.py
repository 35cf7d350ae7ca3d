"""What Cubelet costs the host on a GPU: launches, first calls and replays."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np
import torch

import cubelet as cb
from benchmarks import gpu, kernels, measure
from benchmarks.measure import OURS, report

_REPLAYED = 100

# Back ends are imported, and PyTorch has started CUDA, before the clock starts, on both sides.
_PROGRAMS = {
    OURS: """
import cubelet as cb
import cubelet.devices.cuda.device, cuda.bindings.driver, cuda.bindings.nvrtc

@cb.kernel
def axpy(x, y, out, a: cb.Comptime):
    i = cb.ABSOLUTE_POS
    out[i] = a * x[i] + y[i]

def call(x, y, out, a):
    axpy.over(len(x))(x, y, out, a)
""",
    "Triton": """
import triton, triton.compiler, triton.backends.nvidia.compiler, triton.backends.nvidia.driver
import triton.language as tl

@triton.jit
def axpy(x, y, out, n, a: tl.constexpr):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + i, a * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)

def call(x, y, out, a):
    axpy[(triton.cdiv(len(x), 1024),)](x, y, out, len(x), a)
""",
}
_CLOCK = """
import time
import torch

x, y, out = torch.rand(3, 4096, device="cuda")
for a in range(2, 8):
    torch.cuda.synchronize()
    start = time.perf_counter()
    call(x, y, out, a + 0.5)
    torch.cuda.synchronize()
    print(time.perf_counter() - start)
    assert torch.allclose(out, (a + 0.5) * x + y)
"""


def _first_calls(rounds: int) -> None:
    further: dict[str, list[float]] = {who: [] for who in _PROGRAMS}

    def sample(who: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            (script := Path(folder, "first.py")).write_text(_PROGRAMS[who] + _CLOCK)
            caches = dict.fromkeys(
                ("CUBELET_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"), folder
            )
            printed = subprocess.check_output([sys.executable, script], env=os.environ | caches)
        first, *rest = map(float, printed.split())
        further[who].append(statistics.median(rest))
        return first

    samplers = {who: lambda who=who: sample(who) for who in _PROGRAMS}
    report.rows("first kernel", "4096", measure.interleaved(samplers, rounds), {"Triton": 5})
    timings = measure.interleaved({who: times.pop for who, times in further.items()}, rounds)
    report.rows("each further kernel", "4096", timings, {"Triton": 1.5})


def _host_time(
    call: Callable[[], object], sync: Callable[[], object], calls: int
) -> measure.Sampler:
    """A burst is short enough not to fill the driver's queue."""

    def sample() -> float:
        sync()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - start) / calls

    return sample


def _launches(rounds: int) -> None:
    from benchmarks.triton_kernels import _saxpy

    x, y, out = (torch.ones(256, device="cuda") for _ in range(3))
    calls = {
        OURS: lambda: kernels.saxpy.over(256)(2.0, x, y, out),
        "Triton": lambda: _saxpy[(1,)](2.0, x, y, out, 256, 1024, False),
    }
    for who, call in calls.items():
        out.fill_(torch.nan)
        call()
        measure.require_close(who, out.cpu().numpy(), np.full(256, 3), 0)
    samplers = {who: _host_time(call, torch.cuda.synchronize, 500) for who, call in calls.items()}
    report.rows("launch", "256", measure.interleaved(samplers, 3 * rounds), {"Triton": 2.5})


def replay(name: str, rounds: int) -> None:
    with cb.device(name) as device:
        x, totals = cb.asarray(np.ones(256, "f4")), [cb.zeros(256) for _ in range(_REPLAYED + 1)]
        with cb.Graph() as graph:
            for before, after in itertools.pairwise(totals):
                kernels.saxpy.over(256)(1.0, x, before, after)
    graph.replay()
    measure.require_close(f"a replay on {name}", totals[-1].numpy(), np.full(256, _REPLAYED), 0)
    sampler = _host_time(graph.replay, device.sync, 5)
    timings = measure.interleaved({OURS: sampler}, 9 * rounds) | {"30 µs": measure.Timing(30e-6)}
    report.heading(name, "overheads", gpu.setting(device))
    report.rows("replay, on the host", f"{_REPLAYED} launches", timings, {"30 µs": 1})


def run(wanted: Collection[str], rounds: int) -> None:
    report.heading("cuda", "overheads", gpu.setting(cb.device("cuda")))
    if not wanted or "launch" in wanted:
        _launches(rounds)
    if not wanted or "first-call" in wanted:
        _first_calls(rounds)
