"""The kernel that `run_saxpy.c` launches. docs/export.md has the commands."""

import cubelet as cb


@cb.kernel
def saxpy(a: cb.f32, x: cb.Tensor, y: cb.Tensor) -> None:
    i = cb.ABSOLUTE_POS
    y[i] += a * x[i]
