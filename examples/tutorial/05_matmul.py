"""A matrix product for tensor cores, which also runs where there are none.

Each cube makes one tile of the result. A pipeline brings the operands' tiles into shared memory a
few steps before they are multiplied, and gives zeros past a tensor's edge, so any size works.
"""

import math

import numpy as np

import cubelet as cb

# Cubes go down bands of this many tiles, so that those running together share their operands.
BAND = 16


@cb.kernel
def product(a: cb.Tensor, b: cb.Tensor, out: cb.Tensor, tile: cb.Comptime):
    m, n, k = tile
    row, column = (cb.CUBE_POS_Z * cb.CUBE_COUNT_X + cb.CUBE_POS_X) * m, cb.CUBE_POS_Y * n
    if row >= out.shape[0]:
        return  # The last band may be short.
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
    device = cb.device(a)

    def grid(tile):
        return -(-out.shape[0] // tile[0]), -(-out.shape[1] // tile[1])

    def cost(tile):
        """Cubes run in waves, and the last takes as long as any, however few it has."""
        return -(-math.prod(grid(tile)) // device.processors) * math.prod(tile)

    # Hopper multiplies with four planes at once, and has the shared memory for large tiles.
    large = device.matrix_scope(a.dtype) == "group"
    tile = min((128, 256, 64), (192, 256, 64), key=cost) if large else (32, 32, 16)
    (down, across), planes = grid(tile), cb.planes(tile[0] // 16)
    product[(min(down, BAND), across, -(-down // BAND)), planes](a, b, out, tile)
    return out


if __name__ == "__main__":
    random = np.random.default_rng(0)
    a, b = random.normal(size=(150, 200)).astype("f2"), random.normal(size=(200, 90)).astype("f2")
    found = matmul(a, b, np.empty((150, 90), "f4"))
    np.testing.assert_allclose(found, a.astype("f8") @ b.astype("f8"), atol=1e-3)
    print(f"The product agrees with NumPy's on {cb.device()}")
