"""Times a function by the clock of the device that it launches on."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

from cubelet.devices import deferred
from cubelet.devices.device import Device
from cubelet.errors import LaunchError
from cubelet.lang.values.runtime import describe
from cubelet.runtime import observers, placement
from cubelet.runtime.reports import duration
from cubelet.runtime.tracebacks import entry_point

# A sample repeats the function until it is this long, so that the timer's own cost is lost in it.
_SAMPLE_SECONDS = 2e-3
# A device can hold only so many launches back to run them without gaps.
_MOST_LAUNCHES = 256
_FEWEST_SAMPLES, _MOST_SAMPLES = 5, 1000


@dataclass(frozen=True, repr=False)
class Timing:
    """Seconds for one call. Each of `samples` is the mean of `calls` calls in a row."""

    __module__ = "cubelet"

    device: Device
    samples: tuple[float, ...]
    calls: int

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Half the distance between the quartiles."""
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / 2

    def __repr__(self) -> str:
        return (
            f"{duration(self.median)} ± {duration(self.spread)} on {self.device} "
            f"(median of {len(self.samples)} samples of {self.calls} call{'s' * (self.calls > 1)})"
        )


@entry_point
def bench(
    fn: Callable[[], object], *, device: Device | str | None = None, seconds: float = 0.25
) -> Timing:
    """The time that the device takes over one call of `fn`, sampled for about `seconds`.

    `device` is whose clock to use: by default, the one that `fn` launches on.
    """
    if not callable(fn):
        raise LaunchError(
            f"cb.bench takes a function, not {describe(fn)}",
            "wrap the launch, as in cb.bench(lambda: kernel.over(n)(x))",
        )
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise LaunchError(f"'seconds' must be a finite number, 0 or more, not {seconds!r}")
    if observers.recording.get() is not None:
        raise LaunchError(
            "cb.bench cannot be part of a graph", "record it first, then cb.bench(graph.replay)"
        )
    named = None if device is None else placement.device(device)
    launches = _launches(fn)
    timed = named or _only(launches)

    def sample() -> float:
        def repeat() -> None:
            for _ in range(calls):
                deferred.completed(fn)

        return timed._elapsed(repeat) / calls

    # Warming up lets the clocks rise, and finds how many calls make a sample.
    calls, most = 1, max(_MOST_LAUNCHES // max(len(launches), 1), 1)
    deadline = perf_counter() + seconds / 4
    while True:
        calls = min(math.ceil(_SAMPLE_SECONDS / max(sample(), 1e-9)), 4 * calls, most)
        if perf_counter() >= deadline:
            break
    samples: list[float] = []
    deadline = perf_counter() + seconds
    while len(samples) < (_MOST_SAMPLES if perf_counter() < deadline else _FEWEST_SAMPLES):
        samples.append(sample())
    timed.sync()
    return Timing(timed, tuple(samples), calls)


def _launches(fn: Callable[[], object]) -> list[Device]:
    """Call it once, which also compiles its kernels, and give the device of each launch."""
    devices: list[Device] = []
    deferred.finish()
    with observers.watching(lambda timed: devices.append(timed.device)):
        deferred.completed(fn)
    return devices


def _only(launches: list[Device]) -> Device:
    devices = list(dict.fromkeys(launches))
    if not devices:
        raise LaunchError(
            "the function given to cb.bench launched no kernel",
            "to time other work, say whose clock to use, as in device='cpu'",
        )
    if len(devices) > 1:
        raise LaunchError(
            f"the function given to cb.bench launches on both {devices[0]} and {devices[1]}",
            f"say whose clock to use, as in device={devices[0].name!r}",
        )
    return devices[0]
