"""What Cubelet costs beside the kernel itself: first calls, launches and compile time."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from pathlib import Path

import numba
import numpy as np

import cubelet as cb
from benchmarks import kernels, measure, numba_kernels
from benchmarks.measure import OURS, report

CASES = ("first-call", "launch", "compile-time")

# The back end is imported before the clock starts, on both sides.
_PROGRAMS = {
    OURS: """
import cubelet as cb
import cubelet.devices.cpu.device

@cb.kernel
def saxpy(a, x, y, out):
    i = cb.ABSOLUTE_POS
    out[i] = a * x[i] + y[i]

call = saxpy.over(1000)
""",
    "Numba": """
import numba
import numba.core.cpu, numba.np.ufunc.parallel, numba.parfors.parfor_lowering

@numba.njit(parallel=True, fastmath=True, cache=True)
def call(a, x, y, out):
    for i in numba.prange(len(x)):
        out[i] = a * x[i] + y[i]
""",
}
_CLOCK = """
import time
import numpy as np

x, y, out = np.random.default_rng(0).random((3, 1000), np.float32)
start = time.perf_counter()
call(np.float32(2), x, y, out)
print(time.perf_counter() - start)
assert np.allclose(out, 2 * x + y)
"""


def _first_call(folder: Path, who: str, *, cold: bool) -> measure.Sampler:
    script = folder / f"first_{who.lower()}.py"
    script.write_text(_PROGRAMS[who] + _CLOCK)

    def sample() -> float:
        cache = tempfile.mkdtemp(dir=folder) if cold else str(folder / "warm")
        settings = {"CUBELET_CACHE_DIR": cache, "NUMBA_CACHE_DIR": cache, "CUBELET_DEVICE": "cpu"}
        return float(subprocess.check_output([sys.executable, script], env=os.environ | settings))

    sample()
    return sample


def _launches(rounds: int) -> None:
    a, (x, y, out) = np.float32(2), np.ones((3, 1), np.float32)
    calls = {
        OURS: lambda: kernels.saxpy.over(1)(a, x, y, out),
        "Numba": lambda: numba_kernels.saxpy(a, x, y, out),
    }
    for who, call in calls.items():
        out.fill(np.nan)
        call()
        measure.require_close(who, out, [3], 0)
    samplers = {who: measure.on_host(call, 0.2) for who, call in calls.items()}
    report.rows("launch", "1", measure.interleaved(samplers, rounds), {"Numba": 0.5})


def _straight(statements: int) -> str:
    lines = ["v = x[i]"]
    for k in range(statements // 4):
        lines += [f"a = v * {k + 2}.5 + y[i]", f"if a > {k}:", "    v = a - v", "out[i] = v"]
    return "\n    ".join(lines)


def _nested(levels: int) -> str:
    lines = ["v = 0.0"]
    for k in range(levels):
        head = (f"for j{k} in range(int(y[i])):", f"if x[i] > v - {k}:", f"while v < y[i] - {k}:")
        lines += [f"{'    ' * k}{head[k % 3]}", f"{'    ' * (k + 1)}v += x[i]"]
    return "\n    ".join([*lines, "out[i] = v"])


def _compile_time(body: str) -> measure.Sampler:
    x, y, out = np.ones((3, 8), np.float32)

    def sample() -> float:
        # A new name makes new IR, so no cache can answer.
        head = f"@cb.kernel\ndef k{time.time_ns()}(x, y, out):\n    i = cb.ABSOLUTE_POS\n    "
        kernel = cb.from_source(head + body)
        start = time.perf_counter()
        kernel.over(8)(x, y, out)
        return time.perf_counter() - start

    return sample


def run(wanted: Collection[str], rounds: int) -> None:
    with cb.device("cpu") as device, tempfile.TemporaryDirectory() as folder:
        report.heading("cpu", "overheads", f"{device.description}; Numba {numba.__version__}")
        for label, cold, target in (("cold cache", True, 5), ("disk cache", False, 10)):
            if not wanted or "first-call" in wanted:
                samplers = {who: _first_call(Path(folder), who, cold=cold) for who in _PROGRAMS}
                timings = measure.interleaved(samplers, rounds)
                report.rows(f"first call, {label}", "1000", timings, {"Numba": target})
        if not wanted or "launch" in wanted:
            _launches(rounds)
        if not wanted or "compile-time" in wanted:
            bodies = {f"{n} statements": _straight(n) for n in (200, 2000)}
            bodies |= {f"{n} levels of nesting": _nested(n) for n in (3, 6, 12)}
            print("\n| Kernel | Compile time |\n|---|---|")
            samplers = {name: _compile_time(body) for name, body in bodies.items()}
            for name, timing in measure.interleaved(samplers, 3).items():
                print(f"| {name} | {timing} |")
