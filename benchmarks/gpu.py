"""The kernels on `vulkan`, beside PyTorch on CUDA on the same card, by the device's own clock.

Inputs repeat a random block of odd length, so that both libraries can build the same large
tensors on the device. Results are checked against f64 at random places and at both ends.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

import cubelet as cb
from benchmarks import kernels, measure
from benchmarks.measure import OURS, report

_BLOCK = 4_000_037
_REPEATS = 10
_HELD_CYCLES = 4_000_000
_random = np.random.default_rng(0)
Doubles = npt.NDArray[np.float64]
Places = npt.NDArray[np.int64]


@cb.kernel
def _repeat(block: cb.Tensor, out: cb.Tensor) -> None:
    out.flat[cb.ABSOLUTE_POS] = block[cb.ABSOLUTE_POS % len(block)]


@cb.kernel
def _gather(x: cb.Tensor, places: cb.Tensor, out: cb.Tensor) -> None:
    out[cb.ABSOLUTE_POS] = x.flat[places[cb.ABSOLUTE_POS]]


def gathered(x: cb.Array, places: npt.NDArray[np.int64]) -> npt.NDArray[np.float64]:
    """The elements at these row-major positions."""
    found = cb.empty(len(places), cb.f64, x.device)
    _gather.over(len(places))(x, cb.asarray(places, device=x.device), found)
    return np.asarray(found.numpy())


def repeated(block: npt.NDArray[np.generic], shape: tuple[int, ...], dtype: cb.DType) -> cb.Array:
    _repeat.over(math.prod(shape))(cb.asarray(block), result := cb.empty(shape, dtype))
    return result


class Twin:
    """The same tensor for each library. Without `values` it is poisoned, for use as an output."""

    def __init__(
        self, shape: tuple[int, ...], values: bool = True, dtype: cb.DType = cb.f32
    ) -> None:
        size = math.prod(shape)
        self.block = _random.standard_normal(_BLOCK, np.float32)
        self.block += 0.25 if values else np.nan
        self.block = cb.f32(dtype(self.block))
        self.ours = repeated(self.block, shape, dtype)
        block = torch.from_numpy(self.block).to("cuda", getattr(torch, dtype.dtype.name))
        tiled = block.repeat(-(-size // _BLOCK))
        self.theirs = tiled[:size].view(shape)

    def exact(self, places: Places) -> Doubles:
        return self.block[places % _BLOCK].astype(np.float64)

    def read(self, places: Places) -> dict[str, npt.NDArray[np.generic]]:
        theirs = self.theirs.view(-1)[torch.from_numpy(places).cuda()]
        return {OURS: gathered(self.ours, places), "PyTorch": theirs.float().cpu().numpy()}


@dataclass(frozen=True)
class Trial:
    ours: Callable[[], object]
    theirs: Callable[[], object]
    out: Twin
    places: Places
    reference: Doubles
    nbytes: int
    tolerance: float = 1e-5


def sample_places(count: int, sample: int) -> Places:
    ends = np.arange(min(count, sample // 10))
    return np.concatenate([ends, count - 1 - ends, _random.integers(count, size=sample)])


def saxpy(n: int) -> Trial:
    x, y, out, places = Twin((n,)), Twin((n,)), Twin((n,), False), sample_places(n, 1 << 20)
    return Trial(
        lambda: kernels.saxpy.over(n)(2.5, x.ours, y.ours, out.ours),
        lambda: torch.add(y.theirs, x.theirs, alpha=2.5, out=out.theirs),
        *(out, places, 2.5 * x.exact(places) + y.exact(places), 12 * n),
    )


def gelu(n: int, dtype: cb.DType = cb.f32, tolerance: float = 1e-5) -> Trial:
    x, out, places = Twin((n,), True, dtype), Twin((n,), False, dtype), sample_places(n, 1 << 20)
    reference = torch.nn.functional.gelu(torch.from_numpy(x.exact(places))).numpy()
    return Trial(
        lambda: kernels.gelu.over(n)(x.ours, out.ours),
        lambda: torch.ops.aten.gelu.out(x.theirs, out=out.theirs),
        *(out, places, reference, 2 * dtype.itemsize * n, tolerance),
    )


def total(n: int) -> Trial:
    x, out, partials = Twin((n,)), Twin((1,), False), cb.empty(-(-n // kernels.SUM_CHUNK), cb.f32)
    block = x.block.astype(np.float64)
    reference = np.array([n // _BLOCK * block.sum() + block[: n % _BLOCK].sum()])
    return Trial(
        lambda: kernels.sum_into(x.ours, partials, out.ours),
        lambda: torch.sum(x.theirs, 0, keepdim=True, out=out.theirs),
        *(out, np.array([0]), reference, 4 * n),
    )


def softmax(rows: int, columns: int) -> Trial:
    x, out = Twin((rows, columns)), Twin((rows, columns), False)
    places = sample_places(rows, 200)[:, None] * columns + np.arange(columns)
    reference = torch.from_numpy(x.exact(places)).softmax(1).numpy()
    return Trial(
        lambda: kernels.softmax[rows, 256](x.ours, out.ours),
        lambda: torch.softmax(x.theirs, 1, out=out.theirs),
        *(out, places.ravel(), reference.ravel(), 8 * rows * columns),
    )


VECTORS = [(1 << 28,), (250_000_003,), (10 << 28,)]
MATRICES = [(65536, 4096), (60001, 4099), (655360, 4096)]
# For each case: how to set it up, its target, and its sizes.
CASES: dict[str, tuple[Callable[..., Trial], float, list[tuple[int, ...]]]] = {
    "saxpy": (saxpy, 0.9, VECTORS),
    "gelu": (gelu, 0.9, VECTORS),
    # Rounding to bf16 alone is an error of up to 2**-8.
    "gelu-bf16": (lambda n: gelu(n, cb.bf16, 2**-8 + 1e-5), 0.85, VECTORS),
    "sum": (total, 0.9, VECTORS),
    "softmax": (softmax, 0.9, MATRICES),
}


def setting(device: cb.Device) -> str:
    return f"{device.description}; PyTorch {torch.__version__}"


def on_vulkan(device: cb.Device, run: Callable[[], object]) -> measure.Sampler:
    def burst() -> None:
        for _ in range(_REPEATS):
            run()

    return lambda: device._elapsed(burst) / _REPEATS


def on_cuda(run: Callable[[], object], *, queued: bool = False) -> measure.Sampler:
    """If `queued`, the stream is held until every call is in it, so host time does not count."""

    def sample() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if queued:
            torch.cuda._sleep(_HELD_CYCLES)
        run()
        start.record()
        for _ in range(_REPEATS):
            run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / _REPEATS

    return sample


def copy_bandwidth() -> float:
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    timings = measure.interleaved({"copy": on_cuda(lambda: target.copy_(source))}, 5)
    return 2 * source.nbytes / timings["copy"].median


def _measure(
    device: cb.Device, name: str, shape: tuple[int, ...], rounds: int, limit: float
) -> None:
    prepare, target, _ = CASES[name]
    trial = prepare(*shape)
    trial.ours()
    trial.theirs()
    for who, found in trial.out.read(trial.places).items():
        measure.require_close(f"{who}'s {name}", found, trial.reference, trial.tolerance)
    samplers = {OURS: on_vulkan(device, trial.ours), "PyTorch": on_cuda(trial.theirs)}
    timings = measure.interleaved(samplers, rounds)
    share = f"{trial.nbytes / timings[OURS].median / limit:.0%}"
    report.rows(name, "×".join(map(str, shape)), timings, {"PyTorch": target}, share)


def run(wanted: Collection[str], sizes: int, rounds: int) -> None:
    with cb.device("vulkan") as device:
        limit = copy_bandwidth()
        copy = f"a copy moves {limit / 1e9:.0f} GB/s"
        report.heading("vulkan", "kernels", f"{setting(device)}; {copy}", "Of a copy's bandwidth")
        for name, (_, _, shapes) in CASES.items():
            for shape in shapes[:sizes] if not wanted or name in wanted else ():
                _measure(device, name, shape, rounds, limit)
                torch.cuda.empty_cache()
                device.release_memory()
