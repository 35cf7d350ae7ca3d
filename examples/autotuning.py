"""Let Cubelet find the quickest way to sum the rows of a matrix.

    python examples/autotuning.py [--device NAME] [ROWSxCOLUMNS ...]

No one kernel is best. With many short rows each unit should take a row of its own; with a few
long ones a whole cube should share each. Where the line falls, and how large a cube should be,
depends on the device. So write both, and let `cb.autotune` measure them.

Run it twice: the second run reads its choices from a file, and measures nothing.
"""

import argparse
import sys

import numpy as np

import cubelet as cb

# Step 1: the kernels. Nothing in them knows about tuning.


@cb.kernel
def unit_per_row(x: cb.Tensor, out: cb.Tensor):
    row = cb.ABSOLUTE_POS
    total = 0.0
    for j in range(x.shape[1]):
        total += x[row, j]
    out[row] = total


@cb.kernel
def cube_per_row(x: cb.Tensor, out: cb.Tensor):
    total = 0.0
    for j in range(cb.UNIT_POS, x.shape[1], cb.CUBE_DIM):
        total += x[cb.CUBE_POS, j]
    total = cb.cube_sum(total)
    if cb.UNIT_POS == 0:
        out[cb.CUBE_POS] = total


# Step 2: a plain function that launches them, with a keyword for each thing that is open.
# A candidate is one set of those keywords. The last is too large for any device, and is skipped.


@cb.autotune([{"cube": cube} for cube in (None, 32, 256, 1 << 16)])
def row_sums(x, *, cube):
    out = cb.empty(len(x), x.dtype, x.device)
    if cube is None:
        unit_per_row.over(len(x))(x, out)
    else:
        cube_per_row[len(x), cube](x, out)
    return out


def demonstrate(rows, columns, device):
    data = np.random.default_rng(0).random((rows, columns), "f4")
    x, expected = cb.asarray(data, device=device), data.sum(axis=1, dtype="f8")

    # Step 3: call it without the keywords. The first call with sizes like these tries every
    # candidate on copies, checks that they agree, and times them. Later calls go to the winner.
    np.testing.assert_allclose(row_sums(x).numpy(), expected, rtol=1e-3)

    # Step 4: see what it found.
    trials = row_sums.tune(x)
    print(f"{rows} rows of {columns} on {device}")
    for trial in trials:
        print(f"  {trial}")

    # Step 5: in a test, pass the keywords yourself, so that every candidate is held to the answer.
    for trial in trials:
        if trial.seconds is not None:
            np.testing.assert_allclose(row_sums(x, **trial.candidate).numpy(), expected, rtol=1e-3)


def shape(text):
    rows, columns = map(int, text.split("x"))
    if min(rows, columns) < 0:
        raise ValueError(text)
    return rows, columns


def main(arguments=None):
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("shapes", nargs="*", type=shape, default=[(100_000, 8), (16, 50_000)])
    parser.add_argument("--device", help="where to run; `cubelet devices` lists the names")
    options = parser.parse_args(arguments)
    try:
        for rows, columns in options.shapes:
            demonstrate(rows, columns, cb.device(options.device))
    except cb.Error as error:
        sys.exit(error.message)


if __name__ == "__main__":
    main()
