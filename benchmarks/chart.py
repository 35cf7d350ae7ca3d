"""The chart of all ratios: a line for each case, and a dot for each of its sizes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib import figure as drawing
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from benchmarks.figures import Figure

Sections = Mapping[tuple[str, str, str], Sequence[Sequence[Figure]]]
_LEAST, _MOST = 1 / 16, 64
_MET = {"marker": "o", "color": "#1f6fb2", "markersize": 4, "linestyle": ""}
_MISSED = {"marker": "X", "color": "#d62d20", "markersize": 6, "linestyle": ""}
_TARGET = {"marker": "|", "color": "black", "markersize": 9, "linestyle": ""}
# Text stays text, and the same figures give the same file.
_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "cubelet", "font.size": 8}


def _lines(sections: Sections) -> int:
    return sum(1 + len(rows) for rows in sections.values())


def _panel(axes: Axes, sections: Sections, height: int) -> None:
    met, missed, targets, line = [], [], [], 0
    beside = {"transform": axes.get_yaxis_transform(), "ha": "right", "va": "center"}
    for (device, group, _), rows in sections.items():
        axes.text(-0.02, line, f"{device}: {group}", weight="bold", **beside)
        for series in rows:
            first, line = series[0], line + 1
            colour = _MISSED["color"] if any(figure.missed for figure in series) else "black"
            axes.text(-0.02, line, f"{first.case} / {first.peer}", color=colour, **beside)
            targets += [(first.target, line)] * (first.target is not None)
            for figure in series:
                point = min(max(figure.ratio, _LEAST), _MOST), line
                (missed if figure.missed else met).append(point)
        line += 1
    for points, style in (targets, _TARGET), (met, _MET), (missed, _MISSED):
        axes.plot([x for x, _ in points], [y for _, y in points], clip_on=False, **style)
    axes.hlines([y for _, y in met + missed], _LEAST, _MOST, "#e4e4e4", linewidth=0.5, zorder=1)
    axes.axvspan(_LEAST, 1, color="#fbeeec", zorder=0)
    axes.axvline(1, color="#888888", linewidth=0.8, zorder=1)
    axes.set(xscale="log", xlim=(_LEAST, _MOST), ylim=(height, -1), yticks=[])
    axes.set_xticks([1 / 16, 1 / 4, 1, 4, 16, 64], ["1/16×", "1/4×", "1×", "4×", "16×", "≥ 64×"])
    axes.tick_params(top=True, labeltop=True)
    axes.minorticks_off()


def draw(sections: Sections, path: Path) -> None:
    """`cuda` has a panel to itself, since it has as many cases as the rest."""
    panels = [
        {key: rows for key, rows in sections.items() if (key[0] == "cuda") == on_cuda}
        for on_cuda in (False, True)
    ]
    height = max(map(_lines, panels))
    with matplotlib.rc_context(_SETTINGS):
        page = drawing.Figure((12, 1 + 0.16 * height), layout="constrained")
        for axes, panel in zip(page.subplots(1, 2), panels, strict=True):
            _panel(axes, panel, height)
        page.legend(
            [Line2D([], [], **style) for style in (_MET, _MISSED, _TARGET)],
            ["a size", "a size under its target", "the target"],
            title="The peer's time over Cubelet's. In the shaded part, Cubelet is slower.",
            loc="outside upper center",
            ncols=3,
            frameon=False,
        )
        page.savefig(path, metadata={"Date": None})
