"""The check device beside Numba's CUDA simulator, on a reduction in shared memory.

The simulator is chosen when Numba is imported, so it runs in a process of its own.
"""

import os
import subprocess
import sys
import time

import numba
import numpy as np
import numpy.typing as npt
from numba import cuda

import cubelet as cb
from benchmarks import kernels, measure
from benchmarks.measure import report

CASES = ("check",)
SIZE, CUBE_DIM = 1 << 16, 256
PEER = "Numba's CUDA simulator"


def _data() -> tuple[npt.NDArray[np.float32], npt.NDArray[np.float32]]:
    return np.random.default_rng(0).random(SIZE, np.float32), np.zeros(SIZE // CUBE_DIM, "f4")


def _simulate() -> None:
    """Print the seconds that one launch takes."""
    x, out = _data()
    start = time.perf_counter()
    cuda.jit(_partial_sums)[len(out), CUBE_DIM](x, out)
    seconds = time.perf_counter() - start
    measure.require_close(PEER, out, x.reshape(len(out), -1).sum(1, np.float64), 1e-5)
    print(seconds)


def _partial_sums(x: npt.NDArray[np.float32], out: npt.NDArray[np.float32]) -> None:
    sums, unit = cuda.shared.array(CUBE_DIM, np.float32), cuda.threadIdx.x
    sums[unit] = x[cuda.grid(1)]
    cuda.syncthreads()
    half = CUBE_DIM // 2
    while half > 0:
        if unit < half:
            sums[unit] += sums[unit + half]
        cuda.syncthreads()
        half //= 2
    if unit == 0:
        out[cuda.blockIdx.x] = sums[0]


def _peer() -> float:
    command = [sys.executable, "-m", "benchmarks.check"]
    return float(subprocess.check_output(command, env={**os.environ, "NUMBA_ENABLE_CUDASIM": "1"}))


def run(rounds: int) -> None:
    x, out = _data()

    def ours() -> None:
        with cb.device("check"):
            kernels.partial_sums[len(out), CUBE_DIM](x, out, CUBE_DIM)

    ours()
    measure.require_close(measure.OURS, out, x.reshape(len(out), -1).sum(1, np.float64), 1e-5)
    timings = measure.interleaved({measure.OURS: measure.on_host(ours)}, rounds)
    # One launch takes the simulator a minute or more, so it is sampled once.
    timings[PEER] = measure.Timing(_peer())
    report.heading("check", "kernels", f"{cb.device('cpu').description}; Numba {numba.__version__}")
    report.rows("shared-memory reduction", "2^16", timings, {PEER: 50})


if __name__ == "__main__":
    _simulate()
