"""A program as a user who annotates everything would write it. It passes strict checkers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import assert_type

import numpy as np
from numpy.typing import NDArray

import cubelet as cb
from cubelet import array as xp
from cubelet import ops


@dataclass(frozen=True)
class Affine:
    scale: cb.f32
    shifts: cb.Tensor[cb.f32]
    clamp: cb.Comptime[bool] = False


@cb.func
def gelu(v: cb.f32) -> cb.f32:
    return 0.5 * v * (1 + cb.erf(v * 0.5**0.5))


@cb.func
def square(v: float) -> float:
    return v * v


@cb.kernel
def apply(
    x: cb.Tensor[cb.f32],
    out: cb.Tensor,
    f: cb.Comptime[Callable[[float], float]],
    affine: Affine,
    times: cb.u32 = 1,
) -> None:
    at = cb.coords()
    value = f(x[at]) * affine.scale + affine.shifts[at[-1]]
    out[at] = cb.cast(max(value, 0) if affine.clamp else value, out.dtype) * times


@cb.kernel(checked=False, fast_math=True)
def row_sums(x: cb.Tensor, out: cb.Tensor, dtype: cb.Comptime, skip: int, on: cb.bool) -> None:
    partial = cb.shared(cb.PLANE_COUNT, cb.f32)
    total: cb.f32 = 0.0
    for j in range(skip + cb.UNIT_POS, x.shape[1], cb.CUBE_DIM):
        total += cb.f32(dtype(x[cb.CUBE_POS, j]))
    total = cb.plane_sum(total)
    if cb.plane_elect():
        partial[cb.PLANE_POS] = total
    cb.sync_cube()
    if on and isinstance(out, cb.Tensor) and cb.UNIT_POS == 0:
        whole = sum(partial[p] for p in cb.unroll(range(len(partial))))
        cb.atomic_add(out, cb.CUBE_POS, whole)


def main() -> None:
    x: NDArray[np.float32] = np.linspace(-1, 1, 512, dtype=np.float32).reshape(4, 128)
    y, sums = np.empty(x.shape, cb.f32), np.zeros(4, np.float32)
    assert_type(apply, cb.Kernel)
    assert_type(row_sums, cb.Kernel)
    assert_type(square(2), float)

    with cb.device("cpu") as device:
        assert_type(device, cb.Device)
        assert device.supports(cb.bf16)
        for f in (gelu, square):
            apply.over(x.shape)(x, y, f, Affine(2.0, x[0]), times=3)
        row_sums[4, cb.planes(2)](x, sums, cb.f32, 0, True)
    np.testing.assert_allclose(y, 3 * (2 * x * x + x[0]), atol=1e-5)
    np.testing.assert_allclose(sums, ops.sum(x, axis=1), atol=1e-4)

    lazy = xp.exp(cb.asarray(x, dtype=cb.f32)) + 1
    assert_type(lazy, cb.Array)
    np.testing.assert_allclose(lazy.numpy(), np.exp(x) + 1, rtol=1e-5)
    print("agreed")


if __name__ == "__main__":
    main()
