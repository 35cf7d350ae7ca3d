"""Interleaved timing, and the table that reports it."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

OURS = "Cubelet"
# Each call takes one sample, in seconds.
Sampler = Callable[[], float]


@dataclass(frozen=True)
class Timing:
    median: float
    spread: float  # The range of the middle half of the samples, as a share of the median.

    def __str__(self) -> str:
        scale, unit = (1e6, "µs") if self.median < 1e-4 else (1e3, "ms")
        return f"{self.median * scale:.3g} {unit} ±{self.spread * 50:.0f}%"


def interleaved(samplers: Mapping[str, Sampler], rounds: int) -> dict[str, Timing]:
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    for _ in range(rounds):
        for name, sample in samplers.items():
            samples[name].append(sample())
    timings = {}
    for name, seconds in samples.items():
        low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
        timings[name] = Timing(median, (high - low) / median)
    return timings


def on_host(run: Callable[[], object], seconds: float = 0.06) -> Sampler:
    """The mean time of a call in a burst, once other libraries' workers have fallen asleep."""

    def sample() -> float:
        time.sleep(0.1)
        start = time.perf_counter()
        run()
        run()
        calls = max(1, int(2 * seconds / (time.perf_counter() - start)))
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return (time.perf_counter() - start) / calls

    return sample


def require_close(
    who: str, found: npt.ArrayLike, reference: npt.ArrayLike, tolerance: float
) -> None:
    """Every element must be within `tolerance` of the reference, relative to its typical size."""
    expected = np.asarray(reference, np.float64)
    scale = np.maximum(np.abs(expected), np.abs(expected).mean())
    error = np.max(np.abs(np.asarray(found, np.float64) - expected) / scale)
    if not error <= tolerance:
        raise SystemExit(f"{who} is wrong: its error is {error:.3g}, above {tolerance:.3g}")


def heading(title: str, *extra: str) -> None:
    columns = ["Case", "Size", OURS, "Peer", "Peer's time", "Ratio", "Target", *extra]
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)


def rows(
    case: str,
    size: str,
    timings: Mapping[str, Timing],
    targets: Mapping[str, float | None],
    *extra: str,
) -> None:
    """A row for each peer. The ratio is the peer's time over ours."""
    for peer, target in targets.items():
        ratio = timings[peer].median / timings[OURS].median
        verdict = "" if target is None else f"{target:g}×" + " **missed**" * (ratio < target)
        cells = [case, size, timings[OURS], peer, timings[peer], f"{ratio:.2f}×", verdict, *extra]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
