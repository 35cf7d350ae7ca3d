"""The published table is the one that the recorded figures give."""

import dataclasses

import pytest

from benchmarks import figures, publish
from benchmarks.figures import Figure

SAXPY = Figure("cpu", "kernels", "a chip, 2 threads", "saxpy", "Numba", "16777216", 1.25, 0.9)


def like(**changes):
    return dataclasses.replace(SAXPY, **changes)


def test_the_manual_has_the_recorded_figures():
    table = publish.PAGE.read_text("utf-8").partition(publish.MARK)[2]
    assert table == publish.text(figures.read(publish.FIGURES))


def test_a_case_that_is_measured_again_loses_every_old_size():
    old, new = [SAXPY, like(size="7"), like(case="gelu")], [like(setting="another", ratio=2.0)]
    assert figures.merged(old, new) == [new[0], old[2]]


def test_a_narrow_miss_is_not_rounded_up_to_its_target():
    assert "2^24: **0.898×**; 7: 0.90×" in publish.text(
        [like(ratio=0.898), like(size="7", ratio=0.9)]
    )


def test_figures_come_back_from_their_file(tmp_path):
    given = [SAXPY, like(target=None, seconds=0.002, spread=0.1)]
    figures.write(path := tmp_path / "figures.csv", given)
    assert figures.read(path) == given
    path.write_text("a,b\n1,2\n")
    with pytest.raises(SystemExit, match="holds no figures"):
        figures.read(path)
