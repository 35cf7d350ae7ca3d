"""Makes the table and the chart that end docs/performance.md, from benchmarks/figures.csv."""

import argparse
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks import figures
from benchmarks.figures import Figure
from benchmarks.measure import Timing

_ROOT = Path(__file__).parent.parent
FIGURES, PAGE = _ROOT / "benchmarks/figures.csv", _ROOT / "docs/performance.md"
CHART = PAGE.with_suffix(".svg")
MARK = "<!-- `python -m benchmarks.publish` writes the rest. -->\n"
_DEVICES = ("cpu", "check", "cuda", "vulkan", "webgpu")

Series = Sequence[Figure]


def sections(known: Iterable[Figure]) -> dict[tuple[str, str, str], list[Series]]:
    """The series of each device, group and setting."""
    found: dict[tuple[str, str, str], list[Series]] = {}
    for series in figures.by_series(sorted(known, key=lambda x: _DEVICES.index(x.device))).values():
        first = series[0]
        found.setdefault((first.device, first.group, first.setting), []).append(series)
    return found


def _number(digits: re.Match[str]) -> str:
    n = int(digits[0])
    for factor, prefix in (1, ""), (10, "10·"):
        if n % factor == 0 and (n // factor).bit_count() == 1:
            return f"{prefix}2^{(n // factor).bit_length() - 1}"
    return f"{n:,}"


def _size(size: str) -> str:
    size = re.sub(r"^(\d+)×\1×\1$", r"\1³", size)
    return re.sub(r"\d{7,}", _number, re.sub(r"^(\d+)×\1$", r"\1²", size))


def _ratio(figure: Figure) -> str:
    """A miss gets the digits that it takes to show it."""
    if not figure.missed:
        ratio = figure.ratio
        return f"{ratio:,.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}×"
    places = next((n for n in (2, 3) if round(figure.ratio, n) < figure.target), 4)
    return f"**{figure.ratio:.{places}f}×**"


def _row(series: Series) -> str:
    first = series[0]
    cells = [
        first.case,
        first.peer,
        "" if first.target is None else f"{first.target:.3g}×",
        "" if first.seconds is None else str(Timing(first.seconds, first.spread)),
        "; ".join(f"{_size(figure.size)}: {_ratio(figure)}" for figure in series),
    ]
    return f"| {' | '.join(cells)} |"


def text(known: Sequence[Figure]) -> str:
    targeted = sum(figure.target is not None for figure in known)
    missed, slower = sum(x.missed for x in known), sum(x.ratio < 1 for x in known)
    lines = [
        "",
        f"Of {targeted} figures with a target, {missed} miss it, and are in bold. "
        f"Cubelet loses to the peer in {slower} of all {len(known)}.",
        "",
        "| Case | Peer | Target | Our time at the first size | Size: ratio |",
        "|---|---|---|---|---|",
    ]
    for (device, group, setting), rows in sections(known).items():
        lines += [f"| ***{device}: {group}*** | | | | *{setting}* |", *map(_row, rows)]
    return "\n".join([*lines, "", f"![Every ratio of the table]({CHART.name})", ""])


def main() -> None:
    from benchmarks import chart

    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="recorded figures to take in first")
    known = figures.read(FIGURES)
    for path in parser.parse_args().files:
        if not path.is_file():
            parser.error(f"there is no file {path}")
        known = figures.merged(known, figures.read(path))
    prose, mark, _ = PAGE.read_text("utf-8").partition(MARK)
    if not mark:
        raise SystemExit(f"{PAGE} lacks the line {MARK}")
    figures.write(FIGURES, known)
    PAGE.write_text(prose + MARK + text(known), "utf-8")
    chart.draw(sections(known), CHART)


if __name__ == "__main__":
    main()
