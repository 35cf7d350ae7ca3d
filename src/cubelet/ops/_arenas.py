"""Lays out scratch tensors in one allocation. Those that are never in use together share memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

# No less than any allocator promises, so that a kernel compiled for its own tensor still suits.
_ALIGNMENT = 512


class Lease(NamedTuple):
    """Memory that is needed from the `first` step to the `last`."""

    nbytes: int
    first: int
    last: int


def arrange(leases: Sequence[Lease]) -> tuple[list[int], int]:
    """Each one's offset, and the bytes in all. The largest go first, each as low as it fits."""
    spans: dict[int, tuple[int, int]] = {}
    for k, lease in sorted(enumerate(leases), key=lambda pair: -pair[1].nbytes):
        start, size = 0, lease.nbytes + -lease.nbytes % _ALIGNMENT
        rivals = (
            j for j in spans if leases[j].first <= lease.last and lease.first <= leases[j].last
        )
        for low, high in sorted(spans[j] for j in rivals):
            if start + size > low:
                start = max(start, high)
        spans[k] = start, start + size
    return [spans[k][0] for k in range(len(leases))], max((e for _, e in spans.values()), default=0)
