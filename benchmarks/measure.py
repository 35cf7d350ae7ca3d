"""Interleaved timing, and the table that reports it."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt

from benchmarks import figures
from benchmarks.figures import Figure

OURS = "Cubelet"
# Each call takes one sample, in seconds.
Sampler = Callable[[], float]


@dataclass(frozen=True)
class Timing:
    median: float
    # The range of the middle half of the samples, as a share of the median.
    spread: float | None = None

    def __str__(self) -> str:
        seconds = float(f"{self.median:.3g}")
        scale, unit = (1e6, "µs") if seconds < 1e-4 else (1e3, "ms") if seconds < 1 else (1, "s")
        spread = "" if self.spread is None else f" ±{self.spread * 50:.0f}%"
        return f"{seconds * scale:.3g} {unit}{spread}"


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


class Report:
    """Prints each figure as it comes, and keeps them all in `path`, if there is one."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self._figures: list[Figure] = []
        self._section = "", "", ""

    def heading(self, device: str, group: str, setting: str, *extra: str) -> None:
        self._section = device, group, setting
        columns = ["Case", "Size", OURS, "Peer", "Peer's time", "Ratio", "Target", *extra]
        print(f"\n{device}, {group}: {setting}\n")
        print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)

    def rows(
        self,
        case: str,
        size: str,
        timings: Mapping[str, Timing],
        targets: Mapping[str, float | None],
        *extra: str,
    ) -> None:
        """A row for each peer. The ratio is the peer's time over ours."""
        ours = timings[OURS]
        for peer, target in targets.items():
            ratio = timings[peer].median / ours.median
            figure = Figure(*self._section, case, peer, size, ratio, target, *astuple(ours))
            self._add(figure, ours, timings[peer], *extra)

    def memory(self, case: str, size: str, peer: str, ours: int, theirs: int, most: float) -> None:
        """A row for bytes, of which we may take `most` times the peer's."""
        figure = Figure(*self._section, case, peer, size, theirs / ours, 1 / most)
        self._add(figure, f"{ours >> 20} MiB", f"{theirs >> 20} MiB")

    def _add(self, figure: Figure, ours: object, theirs: object, *extra: str) -> None:
        verdict = "" if figure.target is None else f"{figure.target:.3g}×"
        cells = [figure.case, figure.size, ours, figure.peer, theirs, f"{figure.ratio:.2f}×"]
        cells += [verdict + " **missed**" * figure.missed, *extra]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        self._figures.append(figure)
        if self.path is not None:
            figures.write(self.path, self._figures)


report = Report()
