"""Run a kernel on each block of a Dask array, on a cluster of local processes.

    python examples/dask_blocks.py [--size N] [--workers N]

It counts the steps that each point of a grid takes to leave the Mandelbrot set. The workers never
read this file: the kernel, its helper and the constants they use travel with the tasks. For a
cluster of several machines, give `Client` the scheduler's address and change nothing else.
"""

import argparse
import os

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import cubelet as cb

MOST_STEPS = 50


@cb.func
def steps_to_escape(x, y):
    real, imaginary, steps = 0.0, 0.0, 0
    while steps < MOST_STEPS and real * real + imaginary * imaginary <= 4:
        real, imaginary = real * real - imaginary * imaginary + x, 2 * real * imaginary + y
        steps += 1
    return steps


@cb.kernel
def mandelbrot(xs, ys, out):
    at = cb.coords()
    out[at] = steps_to_escape(xs[at], ys[at])


def on_block(xs, ys):
    """What a worker runs. It gets NumPy arrays, and uses its own default device."""
    # A block that came over the network can start at any byte. This copies only such a one.
    xs, ys = (np.require(block, requirements="A") for block in (xs, ys))
    out = np.empty(xs.shape, np.int32)
    mandelbrot.over(xs.shape)(xs, ys, out)
    return out


def main():
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--size", type=int, default=1000, help="points along each side")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    if min(options.size, options.workers) < 1:
        parser.error("--size and --workers must be at least 1")

    chunk = -(-options.size // 4)
    # Dask has no annotations here or for the dashboard, and Pyright guesses them wrongly.
    xs, ys = da.meshgrid(  # pyright: ignore[reportGeneralTypeIssues]
        da.linspace(-2, 1, options.size, chunks=chunk, dtype=np.float32),
        da.linspace(-1.5, 1.5, options.size, chunks=chunk, dtype=np.float32),
    )
    # With `meta`, Dask does not try the function here to find out what it returns.
    steps = da.map_blocks(on_block, xs, ys, meta=np.empty((0, 0), np.int32))

    cluster = LocalCluster(
        n_workers=options.workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,  # pyright: ignore[reportArgumentType]
        # Without this the scheduler still serves HTTP, on a fixed port.
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        # Each worker would otherwise start a thread for every processor.
        env={"CUBELET_THREADS": str(max(1, (os.cpu_count() or 1) // options.workers))},
    )
    with cluster, Client(cluster):
        result, whole_xs, whole_ys = da.compute(steps, xs, ys)

    np.testing.assert_array_equal(result, on_block(whole_xs, whole_ys))
    print(f"{steps.npartitions} blocks on {options.workers} workers agree with one launch here")
    print(f"{(result == MOST_STEPS).mean():.1%} of the points never escape")


if __name__ == "__main__":
    main()
