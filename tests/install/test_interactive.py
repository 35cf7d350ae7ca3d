"""Kernels typed into IPython and notebooks. tests/runtime/test_source.py has `python -c`."""

import os
import subprocess
import sys

import pytest

HEAD = "@cb.kernel\ndef fill(x):\n    "
LAUNCH = "fill.over(3)(x); print('x is', x)"
# Each cell, and something that it prints.
CELLS = [
    ("import numpy as np, cubelet as cb; x = np.zeros(3, 'i4'); STEP = 1", ""),
    ("@cb.func\ndef value(i):\n    return i * STEP", ""),
    (HEAD + "x[cb.ABSOLUTE_POS] = value(cb.ABSOLUTE_POS)", ""),
    (LAUNCH, "x is [0 1 2]"),
    # A global, a helper and then the kernel itself change.
    ("STEP = 2; " + LAUNCH, "x is [0 2 4]"),
    ("@cb.func\ndef value(i):\n    return i + STEP", ""),
    (LAUNCH, "x is [2 3 4]"),
    ("value = lambda i: -i", ""),
    ("old = fill; " + LAUNCH, "x is [ 0 -1 -2]"),
    (HEAD + "x[cb.ABSOLUTE_POS] = 7", ""),
    (LAUNCH, "x is [7 7 7]"),
    ("y = np.zeros(2); old.over(2)(y); print('y is', y)", "y is [ 0. -1.]"),
    ("fill.over(4)(x)", "x[cb.ABSOLUTE_POS] = 7"),
    # Magics compile their cells themselves.
    ("%%time\n" + HEAD + "x[cb.ABSOLUTE_POS] = 8", ""),
    (LAUNCH, "x is [8 8 8]"),
    ("%%time\n" + HEAD + "x[cb.ABSOLUTE_POS] = 9", ""),
    (LAUNCH, "x is [9 9 9]"),
    ("@cb.kernel\ndef apply(f, x):\n    x[0] = f(x[0])", ""),
    ("%time apply.over(1)(lambda v: v - 4, x)\nprint(x)", "[5 9 9]"),
    ("%%capture\n" + HEAD + "x[cb.ABSOLUTE_POS] = 10", ""),
    (LAUNCH, "x is [10 10 10]"),
    ("%pwd\n" + HEAD + "x[cb.ABSOLUTE_POS] = 11; print('unit', cb.ABSOLUTE_POS)", ""),
    (LAUNCH, "unit 2"),
    ("import asyncio; await asyncio.sleep(0)\n" + HEAD + "x[cb.ABSOLUTE_POS] = 12", ""),
    (LAUNCH, "x is [12 12 12]"),
]
SHELL = """
from IPython.terminal.interactiveshell import TerminalInteractiveShell
shell = TerminalInteractiveShell.instance(simple_prompt=True, colors="nocolor")
for cell in {cells!r}:
    shell.run_cell(cell, store_history=True)
    print("<end of cell>")
"""


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    for name in ("IPYTHONDIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, os.fspath(tmp_path))


def check(outputs):
    for (cell, expected), output in zip(CELLS, outputs, strict=True):
        assert expected in output, cell
        assert ("KernelFault" in output) == ("over(4)" in cell), output
        assert "Error" not in output, output


def in_ipython(folder, cells):
    (script := folder / "shell.py").write_text(SHELL.format(cells=cells))
    command = [sys.executable, "-B", script]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=folder)
    return done.stdout.split("<end of cell>")[:-1]


def test_kernels_follow_their_cells_in_ipython(tmp_path):
    check(in_ipython(tmp_path, [cell for cell, _ in CELLS]))


EDITED = """import cubelet as cb
def plain(v):
    return cb.maximum(v, 0) + 1
@cb.func
def decorated(v):
    return v + 10
class Adder:
    def method(self, v):
        '''A docstring
        of two lines.'''
        return v + 100
ADDER = Adder()
@cb.kernel
def fill(x):
    x[0] = ADDER.method(decorated(plain(x[0]))) + 1000
"""
EDIT = """import os, pathlib, numpy as np
def edit(n):
    path = pathlib.Path('edited.py')
    later = path.stat().st_mtime + 2
    path.write_text(path.read_text().replace(f'+ {n}\\n', f'+ {2 * n}\\n'))
    os.utime(path, (later, later))
"""


def test_kernels_follow_their_files_under_autoreload(tmp_path):
    (tmp_path / "edited.py").write_text(EDITED)
    launch = "edited.fill.over(1)(x := np.zeros(1, 'i4')); print(x[0])"
    cells = ["%load_ext autoreload", "%autoreload 2", EDIT, "import edited", launch]
    cells += [cell for n in (1, 10, 100, 1000) for cell in (f"edit({n})", launch)]
    found = [output.strip() for output in in_ipython(tmp_path, cells)[4::2]]
    assert found == ["1111", "1112", "1122", "1222", "2222"]


@pytest.mark.full
def test_kernels_follow_their_cells_in_a_notebook():
    from nbclient import NotebookClient
    from nbformat import v4

    notebook = v4.new_notebook(cells=[v4.new_code_cell(cell) for cell, _ in CELLS])
    NotebookClient(notebook, allow_errors=True, timeout=300).execute()
    shown = ("text", "ename", "evalue")
    check(
        [
            "".join(out.get(key, "") for out in cell.outputs for key in shown)
            for cell in notebook.cells
        ]
    )
