"""Each tutorial runs, and checks its own results."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import cubelet as cb

FOLDER = Path(__file__).parents[2] / "examples" / "tutorial"
FILES = sorted(FOLDER.glob("*.py"))


def run(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.parametrize("path", [*FILES[:3], FILES[4]], ids=lambda path: path.stem)
def test_the_kernel_tutorials_run_on_every_device(path, device, capsys):
    assert run(path, capsys).endswith(f"on {device}\n")


def test_the_matmuls_last_band_may_be_short(device):
    matmul, random = runpy.run_path(str(FILES[4]))["matmul"], np.random.default_rng(0)
    matmul.__globals__["BAND"] = 3
    a, b = (random.integers(-4, 5, shape).astype("f2") for shape in ((620, 24), (24, 8)))
    np.testing.assert_array_equal(matmul(a, b, np.full((620, 8), np.nan, "f4")), a @ b)


@pytest.mark.parametrize("path", FILES[3:4], ids=lambda path: path.stem)
def test_the_pytorch_tutorial_runs(path, capsys):
    assert "agree with PyTorch's" in run(path, capsys)


def test_the_reduction_without_its_barrier_is_reported_as_it_says(tmp_path, capsys):
    path = tmp_path / "broken.py"
    path.write_text((FOLDER / "02_reduction.py").read_text().replace("cb.sync_cube()", "pass"))
    with cb.device("check"), pytest.raises(cb.KernelFault, match="data race"):
        run(path, capsys)
