"""The library on a GPU whose cubes are small, or whose limit is no power of two."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cubelet import ops
from cubelet.devices.check import device as check

CALLS = {
    "transpose": lambda x: ops.matrix_transpose(x.reshape(128, 72)),
    "depthwise gradient": lambda x: ops.conv_backward_weight(x, (8, 1, 3, 3), x, 1, 1, groups=8),
    "attention": lambda x: ops.scaled_dot_product_attention(*[x.reshape(-1, 32)[:70]] * 3),
    "decoding": lambda x: ops.scaled_dot_product_attention(x[0, 0, :1], x[0, 1], x[0, 2]),
}


@pytest.mark.parametrize(("plane_dim", "limit"), [(64, 192), (128, 384)])
@pytest.mark.parametrize("name", CALLS)
def test_a_plan_fits_the_limit_on_units(monkeypatch, name, plane_dim, limit):
    real, x = check.Capabilities, np.random.default_rng(0).random((2, 8, 18, 32), "f4")
    monkeypatch.setattr(
        check, "Capabilities", lambda **rest: dataclasses.replace(real(**rest), max_cube_dim=limit)
    )
    with check.CheckDevice(plane_dim):
        found = CALLS[name](x)
    assert_allclose(found, CALLS[name](x), rtol=1e-4)
