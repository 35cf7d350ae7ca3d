"""Measured figures, and the CSV files that hold them."""

import csv
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Figure:
    """One case at one size beside one peer. The ratio is the peer's cost over ours."""

    device: str
    group: str
    setting: str  # The hardware, and the peers' releases.
    case: str
    peer: str
    size: str
    ratio: float
    target: float | None
    seconds: float | None = None
    spread: float | None = None

    @property
    def series(self) -> tuple[str, str, str, str]:
        """What the figures at all sizes of a case share, wherever they were measured."""
        return self.device, self.group, self.case, self.peer

    @property
    def missed(self) -> bool:
        return self.target is not None and self.ratio < self.target


_COLUMNS = [field.name for field in dataclasses.fields(Figure)]
_NUMBERS = ("ratio", "target", "seconds", "spread")


def read(path: Path) -> list[Figure]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file)
        if rows.fieldnames != _COLUMNS:
            raise SystemExit(f"{path} holds no figures: its columns should be {_COLUMNS}")
        return [
            Figure(**row | {name: float(row[name]) if row[name] else None for name in _NUMBERS})
            for row in rows
        ]


def write(path: Path, figures: Iterable[Figure]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow(_COLUMNS)
        for figure in figures:
            rows.writerow(
                f"{x:.4g}" if isinstance(x, float) else x for x in dataclasses.astuple(figure)
            )


def by_series(figures: Iterable[Figure]) -> dict[tuple[str, ...], list[Figure]]:
    found: dict[tuple[str, ...], list[Figure]] = {}
    for figure in figures:
        found.setdefault(figure.series, []).append(figure)
    return found


def merged(old: Iterable[Figure], new: Iterable[Figure]) -> list[Figure]:
    """A case that was measured again loses all its old sizes, and keeps its place."""
    return [figure for sizes in (by_series(old) | by_series(new)).values() for figure in sizes]
