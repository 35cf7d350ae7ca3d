"""The drivers that CI has do not need these guards, so the tests look for them in the code."""

import numpy as np
import pytest

import cubelet as cb
from cubelet.passes import gpu
from cubelet.passes.hiding import OPAQUE, hide_ranges
from cubelet.std.floats import unfused


@pytest.mark.parametrize(
    ("term", "dtype", "user"),
    [
        ("(x[i] & 1) * n", "i8", "mul"),
        ("cb.u32(cb.i16(x[i])) % n", "u4", "quotient"),
        ("cb.u32(cb.i16(x[i])) // 7", "u4", "quotient"),
        ("cb.u32(cb.i16(cb.bitcast(x[i], cb.i32)))", "f4", "cast"),
        ("cb.u64(cb.bitcast(x[i], cb.i64) >> 56)", "f8", "cast"),
        ("cb.u16((-cb.i32(x[i]) & 0xFFFF) << 16 >> 16)", "u2", "neg"),
        ("x[i] + n", cb.bf16.dtype, None),
        ("x[i] // 8 * n", "u4", None),
        ("cb.bitcast(x[i], cb.i32) >> 24", "f4", None),
    ],
)
@pytest.mark.parametrize("target", ["vulkan-nvidia", "webgpu"])
def test_operands_whose_range_a_driver_misuses_are_hidden(monkeypatch, term, dtype, user, target):
    results = []
    monkeypatch.setattr(gpu, "hide_ranges", lambda f: results.append(hide_ranges(f)) or results[0])
    kernel = cb.kernel(cb.from_source(f"def f(x, n): i = cb.ABSOLUTE_POS; x[i] = {term}"))
    x = np.ones(32, dtype)
    kernel[1, 32].compile(x, x[0], target=target)
    hidden = [op for op in results[0].body.walk() if any(v.made_by(OPAQUE) for v in op.operands)]
    assert {op.kind.name for op in hidden} == ({user} if user else set())


@pytest.mark.parametrize(("term", "hidden"), [("x * y", False), ("unfused(x * y)", True)])
def test_webgpus_driver_cannot_see_through_what_is_unfused(term, hidden):
    product = cb.from_source(f"@cb.func\ndef f(x, y, unfused): return {term}")

    @cb.kernel
    def apply(x):
        x[0] = product(x[1], x[2], unfused) * x[3]

    code = apply[1, 1].compile(np.ones(4, "f4"), target="webgpu-minimal").code
    assert ("bitcast<f32>(bitcast<u32>(" in code) == hidden
