"""The element-wise kernels on `webgpu`, beside the same kernels on `vulkan` on the same card.

Both are timed alike, by the host's clock over a long burst that ends with a sync. Results are
checked against f64 at random places and at both ends.
"""

import math
import time
from collections.abc import Callable, Collection

import numpy as np
import numpy.typing as npt

import cubelet as cb
from benchmarks import kernels, measure
from benchmarks.measure import OURS, report

_BLOCK = 4_000_037
_BURST = 100
_SIZES = (1 << 28, 250_000_003)
_random = np.random.default_rng(0)
Doubles = npt.NDArray[np.float64]

# For each case: its inputs, the launch on them and an output, and the right answer.
CASES: dict[str, tuple[int, Callable[..., None], Callable[..., Doubles]]] = {
    "saxpy": (
        2,
        lambda x, y, out: kernels.saxpy.over(len(out))(2.5, x, y, out),
        lambda x, y: 2.5 * x + y,
    ),
    "gelu": (
        1,
        lambda x, out: kernels.gelu.over(len(out))(x, out),
        lambda x: 0.5 * x * (1 + np.vectorize(math.erf)(x * 0.5**0.5)),
    ),
}


@cb.kernel
def _repeat(block: cb.Tensor, out: cb.Tensor) -> None:
    out[cb.ABSOLUTE_POS] = block[cb.ABSOLUTE_POS % len(block)]


@cb.kernel
def _gather(x: cb.Tensor, places: cb.Tensor, out: cb.Tensor) -> None:
    out[cb.ABSOLUTE_POS] = x[places[cb.ABSOLUTE_POS]]


def _checked_sampler(device: cb.Device, name: str, n: int) -> measure.Sampler:
    count, launch, answer = CASES[name]
    blocks = [_random.standard_normal(_BLOCK, np.float32) + 0.25 for _ in range(count)]
    tensors = [cb.empty(n, cb.f32, device) for _ in range(count + 1)]
    ends = np.arange(10_000)
    places = np.concatenate([ends, n - 1 - ends, _random.integers(n, size=200_000)]).astype("i4")
    found = np.empty(len(places), np.float32)
    with device:
        for block, tensor in zip([*blocks, np.full(1, np.nan, "f4")], tensors, strict=True):
            _repeat.over(n)(block, tensor)
        launch(*tensors)
        _gather.over(len(places))(tensors[-1], places, found)
    reference = answer(*(block[places % _BLOCK].astype(np.float64) for block in blocks))
    measure.require_close(f"{name} on {device}", found, reference, 1e-5)

    def sample() -> float:
        start = time.perf_counter()
        for _ in range(_BURST):
            launch(*tensors)
        device.sync()
        return (time.perf_counter() - start) / _BURST

    return sample


def run(wanted: Collection[str], sizes: int, rounds: int) -> None:
    try:
        devices = {OURS: cb.device("webgpu"), "vulkan": cb.device("vulkan")}
    except cb.DeviceError as error:
        return print(f"\nwebgpu: skipped, because {error.message}")
    if devices[OURS]._context.limits["max-storage-buffer-binding-size"] < 4 * max(_SIZES):
        return print("\nwebgpu: skipped, because this adapter cannot bind tensors of 1 GiB")
    report.heading("webgpu", "kernels", devices[OURS].description)
    for name in CASES:
        for n in _SIZES[:sizes] if not wanted or name in wanted else ():
            samplers = {who: _checked_sampler(device, name, n) for who, device in devices.items()}
            report.rows(name, str(n), measure.interleaved(samplers, rounds), {"vulkan": 0.8})
