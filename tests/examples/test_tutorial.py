"""Each tutorial runs, and checks its own results."""

import runpy
from pathlib import Path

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


@pytest.mark.parametrize("path", FILES[3:4], ids=lambda path: path.stem)
def test_the_pytorch_tutorial_runs(path, capsys):
    assert "agree with PyTorch's" in run(path, capsys)


def test_the_reduction_without_its_barrier_is_reported_as_it_says(tmp_path, capsys):
    path = tmp_path / "broken.py"
    path.write_text((FOLDER / "02_reduction.py").read_text().replace("cb.sync_cube()", "pass"))
    with cb.device("check"), pytest.raises(cb.KernelFault, match="data race"):
        run(path, capsys)
