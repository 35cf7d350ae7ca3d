"""A new C-like target needs only its own file: tools/c_target.py runs kernels with no new pass."""

import ctypes
import shutil
import subprocess
import types

import numpy as np
import pytest

import cubelet as cb
from cubelet.passes.reporting import RECORD_WORDS
from cubelet.passes.widening import Tiling
from cubelet.runtime.arguments import Arguments
from tools import c_target

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
NUMBERS = {"i32": ctypes.c_int32, "u32": ctypes.c_uint32, "f32": ctypes.c_float}


def run(folder, kernel, size, *values):
    target = types.SimpleNamespace(capabilities=c_target.CAPABILITIES)
    given = Arguments(kernel._names, kernel._notes, values, (size,))
    special = kernel._specialise(kernel.over(size)._key(given, target), given, target)
    text, facts = c_target.to_c(special.proofs.discharge(0))
    options = "-shared -fPIC -fwrapv -ffp-contract=off -Werror=implicit -xc - -lm -o".split()
    subprocess.run(["cc", *options, folder / "kernel.so"], input=text.encode(), check=True)
    function, tiling = ctypes.CDLL(str(folder / "kernel.so")).run, Tiling.from_facts(facts)
    claim, record = ctypes.c_uint32(), (ctypes.c_uint32 * RECORD_WORDS)()
    pairs = zip(special.function.params, special.values(given), strict=True)
    packed = [NUMBERS.get(str(param.type), ctypes.c_void_p)(value) for param, value in pairs]
    for number in range(tiling.cubes((size,)) * tiling.threads):
        function(*divmod(number, tiling.threads), ctypes.byref(claim), record, 0, *packed)
    if record[0]:
        raise special.faults.error(record[0] - 1, record[2::2])


@cb.kernel
def mixture(x, counts, out, scale):
    i, steps = cb.ABSOLUTE_POS, 0
    n = counts[i]
    while n > 1:
        n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1
    out[i] = cb.tanh(x[i] * scale) + cb.erf(x[i]) + min(steps, 50) + cb.popcount(counts[i])


def test_maths_small_floats_and_loops_need_no_spelling_of_their_own(tmp_path):
    x, counts = np.linspace(-3, 3, 301).astype(cb.e4m3.dtype), np.arange(301, dtype="i4")
    found, wanted = np.zeros((2, 301), "f4")
    run(tmp_path, mixture, 301, x, counts, found, 0.5)
    mixture.over(301)(x, counts, wanted, 0.5)
    np.testing.assert_allclose(found, wanted, rtol=1e-6)


def test_nor_do_faults(tmp_path):
    with pytest.raises(cb.KernelFault, match="index 3 is out of bounds for 'out'"):
        run(tmp_path, mixture, 4, np.ones(4, "f4"), np.ones(4, "i4"), np.zeros(3, "f4"), 1.0)


def test_nor_do_planes_of_one_unit(tmp_path):
    @cb.kernel
    def planar(x):
        v = x[cb.ABSOLUTE_POS]
        x[cb.ABSOLUTE_POS] = cb.plane_sum(v) + cb.plane_shuffle(v, 0) + cb.plane_exclusive_prod(v)

    run(tmp_path, planar, 3, x := np.arange(3, dtype="i4"))
    assert x.tolist() == [1, 3, 5]
