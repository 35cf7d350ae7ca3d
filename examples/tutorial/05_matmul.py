"""A matrix product for tensor cores, which also runs where there are none.

Each cube makes one tile of the result. A pipeline brings the operands' tiles into shared memory a
few steps before they are multiplied, and gives zeros past a tensor's edge, so any size works.
"""

import numpy as np

import cubelet as cb

# Cubes go down bands of this many tiles, so that those running together share their operands.
BAND = 16


@cb.kernel
def product(a: cb.Tensor, b: cb.Tensor, out: cb.Tensor, tile: cb.Comptime):
    m, n, k = tile
    row, column = (cb.CUBE_POS_Z * cb.CUBE_COUNT_X + cb.CUBE_POS_X) * m, cb.CUBE_POS_Y * n
    left, right = a.layout().slice((row, 0), (m, k)), b.layout().slice((0, column), (k, n))
    pipe, steps = cb.pipeline(4, (a, left), (b, right)), -(-a.shape[1] // k)
    sums = cb.Matrix.full((m, n), 0, cb.f32, scope="cube")
    for step in range(-2, steps):
        # Of the four slots, two are filling, one is in use and one is being let go.
        if (ahead := step + 2) < steps:
            pipe.fill(ahead, (0, ahead * k), (ahead * k, 0))
        if step >= 0:
            x, y = pipe.wait(step)
            sums = cb.mma(cb.Matrix.borrow(x, "a", "cube"), cb.Matrix.borrow(y, "b", "cube"), sums)
            pipe.release(step)
    sums.store(out, out.layout().slice((row, column), (m, n)))


def matmul(a, b, out):
    """`out = a @ b`, for matrices of f16 or bf16."""
    # Hopper multiplies with four planes at once, and has the shared memory for large tiles.
    large = cb.device(a).matrix_scope(a.dtype) == "group"
    m, n, _ = tile = (128, 256, 64) if large else (32, 32, 16)
    down, across = -(-out.shape[0] // m), -(-out.shape[1] // n)
    product[(min(down, BAND), across, -(-down // BAND)), cb.planes(m // 16)](a, b, out, tile)
    return out


if __name__ == "__main__":
    random = np.random.default_rng(0)
    a, b = random.normal(size=(150, 200)).astype("f2"), random.normal(size=(200, 90)).astype("f2")
    found = matmul(a, b, np.empty((150, 90), "f4"))
    np.testing.assert_allclose(found, a.astype("f8") @ b.astype("f8"), atol=1e-3)
    print(f"The product agrees with NumPy's on {cb.device()}")
