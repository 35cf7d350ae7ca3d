"""Runs stay whole accesses through a swizzle, and halves that only move stay words."""

import numpy as np
import pytest

import cubelet as cb
from arrays import aligned
from cubelet.passes.separating import separate_constants
from cubelet.targets.llvm import target


@cb.kernel(checked=False)
def through_a_tile(x, out):
    tile = cb.shared_tile((16, 128), x.dtype)
    for first in range(cb.UNIT_POS * 8, 16 * 128, cb.CUBE_DIM * 8):
        row, column = first // 128, first // 8 % 16 * 8
        for k, value in cb.unroll(enumerate(x.vectors(8)[first // 8])):
            tile[row, column + k] = value
    cb.sync_cube()
    for k in range(cb.UNIT_POS, 16 * 128, cb.CUBE_DIM):
        out[k] = tile[k // 128, k % 128]


def test_a_run_goes_into_a_swizzled_tile_as_it_was_loaded(device):
    x = aligned(np.arange(2048).astype("f2"))
    out = np.zeros_like(x)
    code = through_a_tile[1, 64].compile(x, out, target="cuda-sm90").code
    assert "*(Pack<u32, 4>*)&((u32*)shared_0)" in code and "<< 16" not in code
    through_a_tile[1, 64](x, out)
    np.testing.assert_array_equal(out, x)


FORMULAS = [
    lambda k, key: (k + 3) ^ key,
    lambda k, key: (k + 11) ^ (key + 5),
    lambda k, key: (k - 3) ^ key,
    lambda k, key: ((k + 5) % 16) ^ key,
    lambda k, key: (k + 13) // 16 + (k + 7) // 24 + (k + 7) % 12,
    lambda k, key: (k - 61) // 16 + (k - 61) % 16,
    lambda k, key: ((k + 3) ^ 6) % 32 ^ (key + 1),
]


def test_separating_constants_changes_no_value(device, monkeypatch):
    # Only `cuda` has the pass, so here the CPU takes it too.
    coalesce = target.coalesce
    monkeypatch.setattr(target, "coalesce", lambda f, how: coalesce(separate_constants(f), how))

    @cb.kernel
    def evaluate(out):
        keys = cb.shared(cb.CUBE_DIM, cb.index)
        keys[cb.UNIT_POS] = cb.UNIT_POS % 5 - 2
        for row, formula in enumerate(FORMULAS):
            out[row, cb.UNIT_POS] = formula(cb.UNIT_POS * 8, keys[cb.UNIT_POS] * 8)

    out, units = np.zeros((len(FORMULAS), 32), "i4"), np.arange(32)
    evaluate[1, 32](out)
    assert out.tolist() == [f(units * 8, (units % 5 - 2) * 8).tolist() for f in FORMULAS]


@pytest.mark.parametrize(("down", "up"), [(16, 16), (8, 16), (16, 8)])
def test_only_a_words_own_halves_rejoin(device, down, up):
    @cb.kernel
    def join(x, out):
        word, other = x[0], x[1]
        for k, high in enumerate((word, other)):
            out[k] = cb.u32(cb.u16(word)) | cb.u32(cb.u16(high >> down)) << up

    x, out = np.uint32([0x89ABCDEF, 0x01234567]), np.zeros(2, "u4")
    join[1, 1](x, out)
    assert out.tolist() == [0xCDEF | (int(high) >> down & 0xFFFF) << up for high in x]
