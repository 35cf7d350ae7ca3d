"""The library's kernels use the instructions that make them fast."""

import re

import numpy as np
import pytest

import cubelet as cb
import spirv_tools
from arrays import aligned
from cubelet import ops
from cubelet.ops._matmul import plans
from profiled import Profiled, Written


def code_of(profile, function, count, dtype, shape=(2048, 128)):
    with Profiled(profile), pytest.raises(Written) as caught:
        x = aligned(np.zeros(shape, dtype.dtype))
        function(*([x, x.T] if count == 2 else [x] * count))
    (code,) = caught.value.args
    return code if isinstance(code, str) else spirv_tools.disassemble(code)


MATMUL, ATTENTION = (ops.matmul, 2), (ops.scaled_dot_product_attention, 3)
HOPPER = ["wgmma.mma_async", "cp.async.bulk.tensor.2d.shared", "mbarrier.try_wait"]
TENSORS = ["LoadTensorNV", "StoreTensorNV", "OpTensorLayoutSliceNV", "OpCooperativeMatrixMulAddKHR"]


@pytest.mark.parametrize(
    ("profile", "operation", "dtype", "wanted"),
    [
        ("cuda-sm90", MATMUL, cb.bf16, [*HOPPER, "cp.async.bulk.tensor.2d.global"]),
        ("cuda-sm90", MATMUL, cb.e4m3, [*HOPPER, "f32.e4m3.e4m3"]),
        ("cuda-sm90", ATTENTION, cb.f16, [*HOPPER, "setmaxnreg", "ex2.approx"]),
        ("cuda-sm90", MATMUL, cb.f32, ["cp.async.bulk.tensor", "Pack<f32, 4>"]),
        ("cuda-sm80", MATMUL, cb.f16, ["mma.sync.aligned.m16n8k16"]),
        ("cuda-sm80", ATTENTION, cb.bf16, ["mma.sync.aligned.m16n8k16"]),
        ("vulkan-nvidia", MATMUL, cb.f16, [*TENSORS, "OpCreateTensorViewNV"]),
        ("vulkan-nvidia", ATTENTION, cb.f16, [*TENSORS, "ReduceNV", "PerElementOpNV"]),
    ],
)
def test_the_hardwares_own_instructions_are_there(profile, operation, dtype, wanted):
    code = code_of(profile, *operation, dtype)
    assert [each for each in wanted if each not in code] == []


@pytest.mark.parametrize(("depth", "paired"), [(112, False), (128, True)])
def test_cubes_pair_up_where_rows_straddle_the_caches_lines(depth, paired):
    """`aligned` gives these rows 256 and 288 bytes."""
    code = code_of("cuda-sm90", *MATMUL, cb.f16, (2048, depth))
    assert ("multicast::cluster" in code) == ("__cluster_dims__" in code) == paired


@pytest.mark.parametrize("dtype", [cb.f16, cb.bf16])
def test_two_sums_are_narrowed_by_one_instruction(dtype):
    assert f"cvt.rn.{dtype}x2.f32" in code_of("cuda-sm90", *MATMUL, dtype)


def test_a_stores_cases_share_their_words_and_each_row_one_address():
    @cb.kernel
    def convert(x, out):
        window = x.layout().slice((cb.CUBE_POS * 16, 0), (16, 64))
        matrix = cb.Matrix.load(x, window, shape=(16, 64), role="acc")
        matrix.store(out, out.layout().slice((cb.CUBE_POS * 16, 0), (16, 64)))

    x, out = (aligned(np.zeros((32, 64), dtype)) for dtype in ("f4", "f2"))
    code = convert[2, 32].compile(x, out, target="cuda-sm90").code
    before, after = code.split("*(u32*)&out_at", 1)
    places = re.findall(r"\*\(u32\*\)&out_at_\d+\[(-?\d+)\]", code)
    assert before.count("= to_f16x2(") == 16 and "to_f16" not in after
    assert [int(place) for place in places] == [*range(0, 64, 8)] * 2


@pytest.mark.parametrize(("last", "waits"), [(cb.f16, 1), (cb.tf32, 2)])
def test_products_of_one_shape_that_add_to_one_another_are_waited_for_once(last, waits):
    @cb.kernel
    def thrice(out):
        sums = cb.Matrix.full((64, 64), 0, cb.f32, scope="cube")
        for tile in [cb.shared_tile((64, 16), dtype) for dtype in (cb.f16, cb.f16, last)]:
            a, b = cb.Matrix.borrow(tile, "a", "cube"), cb.Matrix.borrow(tile.T, "b", "cube")
            sums = cb.mma(a, b, sums)
        sums.store(out)

    code = thrice[1, cb.planes(4)].compile(np.zeros((64, 64), "f4"), target="cuda-sm90").code
    assert code.count("wgmma.wait_group") == waits


@pytest.mark.parametrize(
    ("sizes", "depth"),
    [((4096,) * 3, 128), ((5000, 6008, 7016), 128), ((4224, 4224, 4128), 32), ((1024,) * 3, 32)],
)
def test_large_direct_products_take_long_steps_unless_that_adds_a_copy(sizes, depth):
    problem = plans.Problem(1, *sizes, cb.f16, cb.f32, (True, False), True)
    assert {plan.depth for plan, _ in plans.choices(problem, Profiled("vulkan-nvidia"))} == {depth}


def test_attention_over_few_keys_has_no_roles():
    code = code_of("cuda-sm90", *ATTENTION, cb.f16, (128, 64))
    assert "wgmma.mma_async" in code and "setmaxnreg" not in code


@pytest.mark.parametrize("profile", ["cuda-sm90", "vulkan-nvidia"])
def test_f32_never_reaches_a_tensor_core(profile):
    code = code_of(profile, *MATMUL, cb.f32)
    assert "tf32" not in code and "MulAddKHR" not in code


@pytest.mark.parametrize(
    ("boundary", "mode"), [("undefined", 0), (7, 1), ("edge", 2), ("wrap", 3), ("reflect", 4)]
)
@pytest.mark.parametrize("rank", [1, 5])
def test_each_boundary_is_a_clamp_mode_on_vulkan(boundary, mode, rank):
    @cb.kernel
    def load(x, window, out):
        cb.Matrix.load(x, window, (16, 16)).store(out)

    x, window = aligned(np.zeros((16, 16), "f4")), cb.TensorLayout((4,) * rank, boundary=boundary)
    code = load[1, 32].compile(x, window, x, target="vulkan-nvidia").code
    assert f"OpTypeTensorLayoutNV %uint_{rank} %uint_{mode}" in spirv_tools.disassemble(code)
