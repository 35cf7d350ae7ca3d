"""The kernels on `cpu`, beside Numba and PyTorch on the same arrays and threads."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numba
import numpy as np
import numpy.typing as npt
import torch

import cubelet as cb
from benchmarks import kernels, measure, numba_kernels
from benchmarks.measure import OURS, report

_random = np.random.default_rng(0)


@dataclass(frozen=True)
class Trial:
    """Contenders that each fill `out`, and the check of what they put there."""

    out: npt.NDArray[np.generic]
    contenders: dict[str, Callable[[], object]]
    check: Callable[[str], None]


def _normal(*shape: int) -> npt.NDArray[np.float32]:
    return _random.standard_normal(shape, np.float32)


def _against(
    out: npt.ArrayLike, reference: npt.ArrayLike, tolerance: float = 1e-5
) -> Callable[[str], None]:
    return lambda who: measure.require_close(who, out, reference, tolerance)


def saxpy(n: int) -> Trial:
    a, x, y, out = np.float32(2.5), _normal(n), _normal(n), np.empty(n, np.float32)
    contenders = {
        OURS: lambda: kernels.saxpy.over(n)(a, x, y, out),
        "Numba": lambda: numba_kernels.saxpy(a, x, y, out),
    }
    return Trial(out, contenders, _against(out, 2.5 * x.astype(np.float64) + y))


def gelu(n: int) -> Trial:
    x, out = _normal(n), np.empty(n, np.float32)
    source, target = torch.from_numpy(x), torch.from_numpy(out)
    contenders = {
        OURS: lambda: kernels.gelu.over(n)(x, out),
        "Numba": lambda: numba_kernels.gelu(x, out),
        "PyTorch": lambda: torch.ops.aten.gelu.out(source, out=target),
    }
    return Trial(out, contenders, _against(out, torch.nn.functional.gelu(source.double()).numpy()))


def mandelbrot(rows: int, columns: int) -> Trial:
    out, steps = np.empty((rows, columns), np.int32), 256
    sample = slice(None, None, 7)
    c = (np.arange(columns) * 3 / columns - 2) + 1j * (
        np.arange(rows)[sample, None] * 3 / rows - 1.5
    )
    z, counts = np.zeros_like(c), np.zeros(c.shape, int)
    for _ in range(steps):
        inside = np.abs(z) <= 2
        z[inside] = z[inside] ** 2 + c[inside]
        counts += inside

    def check(who: str) -> None:
        # Orbits on the set's edge are chaotic, so f32 and f64 part ways on a few of them.
        if out.min() < 1 or np.mean(out[sample] != counts) > 0.005:
            raise SystemExit(f"{who} is wrong")

    contenders = {
        OURS: lambda: kernels.mandelbrot.over(out.shape)(out, steps),
        "Numba": lambda: numba_kernels.mandelbrot(out, steps),
    }
    return Trial(out, contenders, check)


def stencil(rows: int, columns: int) -> Trial:
    x, out = _normal(rows, columns), np.empty((rows, columns), np.float32)
    d = x.astype(np.float64)
    reference = 0.2 * (d[1:-1, 1:-1] + d[:-2, 1:-1] + d[2:, 1:-1] + d[1:-1, :-2] + d[1:-1, 2:])
    contenders = {
        OURS: lambda: kernels.stencil.over((rows - 2, columns - 2))(x, out),
        "Numba": lambda: numba_kernels.stencil(x, out),
    }
    return Trial(out, contenders, _against(out[1:-1, 1:-1], reference))


def n_body(n: int) -> Trial:
    bodies, out = _random.random((4, n), np.float32), np.empty((3, n), np.float32)
    sample = slice(None, None, n // 200)
    d = bodies[:3, None, :].astype(np.float64) - bodies[:3, sample, None]
    reference = (d * bodies[3] * ((d * d).sum(0) + 0.01) ** -1.5).sum(-1)
    contenders = {
        OURS: lambda: kernels.n_body.over(n)(bodies, out),
        "Numba": lambda: numba_kernels.n_body(bodies, out),
    }
    return Trial(out, contenders, _against(out[:, sample], reference, 1e-4))


def total(n: int) -> Trial:
    x, out = _normal(n), np.empty(1, np.float32)
    partials = np.empty(-(-n // kernels.SUM_CHUNK), np.float32)
    contenders = {
        OURS: lambda: kernels.sum_into(x, partials, out),
        "Numba": lambda: numba_kernels.sum_into(x, out),
    }
    return Trial(out, contenders, _against(out, [x.sum(dtype=np.float64)], 1e-3))


def softmax(rows: int, columns: int) -> Trial:
    x, out = _normal(rows, columns), np.empty((rows, columns), np.float32)
    contenders = {
        OURS: lambda: kernels.softmax[rows, 256](x, out),
        "Numba": lambda: numba_kernels.softmax(x, out),
    }
    return Trial(out, contenders, _against(out, torch.from_numpy(x).double().softmax(1).numpy()))


_VECTORS = [(1 << 24,), (16_000_003,), (10 << 24,)]
# For each case: how to set it up, its targets, and its sizes (the usual, an odd and a large one).
CASES: dict[str, tuple[Callable[..., Trial], dict[str, float], list[tuple[int, ...]]]] = {
    "mandelbrot": (mandelbrot, {"Numba": 8}, [(1024, 1024), (1000, 1003), (3240, 3240)]),
    "gelu": (gelu, {"Numba": 8, "PyTorch": 0.9}, _VECTORS),
    "softmax": (softmax, {"Numba": 2.5}, [(4096, 1024), (4001, 1003), (40960, 1024)]),
    "saxpy": (saxpy, {"Numba": 0.9}, _VECTORS),
    "stencil": (stencil, {"Numba": 0.9}, [(2048, 2048), (2001, 2003), (6476, 6476)]),
    "n-body": (n_body, {"Numba": 0.9}, [(4096,), (4001,), (40960,)]),
    "sum": (total, {"Numba": 0.9}, _VECTORS),
}


def run(wanted: Collection[str], sizes: int, rounds: int) -> None:
    with cb.device("cpu") as device:
        threads = int(device.description.split()[-2])
        numba.set_num_threads(threads)
        torch.set_num_threads(threads)
        versions = f"Numba {numba.__version__}, PyTorch {torch.__version__}"
        report.heading("cpu", "kernels", f"{device.description}; {versions}")
        for name, (prepare, targets, shapes) in CASES.items():
            for shape in shapes[:sizes] if not wanted or name in wanted else ():
                trial = prepare(*shape)
                for who, contender in trial.contenders.items():
                    trial.out.fill(np.nan if trial.out.dtype.kind == "f" else -1)
                    contender()
                    trial.check(f"{who}'s {name}")
                samplers = {who: measure.on_host(call) for who, call in trial.contenders.items()}
                size = "×".join(map(str, shape))
                report.rows(name, size, measure.interleaved(samplers, rounds), targets)
