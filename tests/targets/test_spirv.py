"""The SPIR-V that is written for the stored profiles. `conftest.py` validates every module."""

import collections
import ctypes
import dataclasses
import re

import numpy as np
import pytest

import cubelet as cb
from cubelet.devices.vulkan import probe
from cubelet.ir import types
from cubelet.targets.spirv.grammar import MemorySemantics
from spirv_tools import capabilities, disassemble

ALWAYS = {"Shader", "VulkanMemoryModel", "PhysicalStorageBufferAddresses"}
TABLE = np.array([0.5, 100, -7], "f4")
FLOATS = {"SignedZeroInfNanPreserve", "RoundingModeRTE"}


def aligned(shape, dtype="f4"):
    return np.asarray(cb.zeros(shape, np.dtype(dtype), device="cpu"))


def code(launch, *arguments, target="vulkan-nvidia", **options):
    return launch.compile(*arguments, target=target, **options).code


@cb.kernel
def double(x, out):
    value = x[cb.coords()]
    out[cb.coords()] = value * 2


def loads(module):
    """The alignment of each load from a tensor."""
    return sorted(map(int, re.findall(r"OpLoad .* Aligned\S* (\d+)", disassemble(module))))


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8"])
@pytest.mark.parametrize("shape", [(64,), (8, 32)])
def test_an_over_launch_is_widened_to_sixteen_bytes(dtype, shape):
    x = aligned(shape, dtype)
    leftover, *wide = loads(code(double.over(shape), x, x))
    assert (leftover, set(wide)) == (x.itemsize, {16})


def test_unaligned_or_strided_tensors_are_not_widened():
    x = aligned((8, 30))
    assert loads(code(double.over(29), x[0, 1:], x[0, 1:])) == [4]
    assert loads(code(double.over(15), x[0, ::2], x[0, ::2])) == [4]
    assert loads(code(double.over((8, 29)), x, x)) == [4]


def test_a_view_of_vectors_is_loaded_whole():
    @cb.kernel
    def lengths(x, out):
        v = x.vectors(x.vector_size)[cb.CUBE_POS, cb.UNIT_POS]
        out[cb.CUBE_POS, cb.UNIT_POS] = cb.dot(v, v)

    assert loads(code(lengths[2, 8], aligned((2, 32)), aligned((2, 8)))) == [16]


@pytest.mark.parametrize(
    ("dtype", "target", "expected"),
    [
        ("i4", "vulkan-minimal", set()),
        ("f4", "vulkan-minimal", set()),
        ("i4", "vulkan-nvidia", {"Int64"}),
        ("f4", "vulkan-full", {"Int64", *FLOATS}),
        ("f8", "vulkan-nvidia", {"Int64", "Float64", *FLOATS}),
        ("u1", "vulkan-nvidia", {"Int64", "StorageBuffer8BitAccess"}),
        (
            "f2",
            "vulkan-nvidia",
            {"Int64", "StorageBuffer16BitAccess", "Float16", "DenormPreserve", *FLOATS},
        ),
    ],
)
def test_only_the_capabilities_in_use_are_declared(dtype, target, expected):
    x = aligned(64, dtype)
    assert capabilities(code(double.over(64), x, x, target=target)) == ALWAYS | expected


@pytest.mark.parametrize("dtype", ["f8", "i8"])
def test_a_type_that_the_device_lacks_is_a_compile_error(dtype):
    x = aligned(64, dtype)
    with pytest.raises(cb.CompileError, match=f"this device has no {dtype[0]}64"):
        code(double.over(64), x, x, target="vulkan-minimal")


def test_types_and_constants_are_declared_once():
    x = aligned(64, "f2")
    text = disassemble(code(double.over(64), x, x))
    declarations = collections.Counter(re.findall(r"= (Op(?:Type|Constant).*)", text))
    assert len(declarations) > 10 and max(declarations.values()) == 1


def test_names_are_written_only_on_request():
    x = aligned(64)
    assert "OpName" not in disassemble(code(double.over(64), x, x))
    named = disassemble(code(double.over(64), x, x, debug_names=True))
    assert all(f'"{name}"' in named for name in ("double", "value", "x", "out"))


@pytest.mark.parametrize(
    ("lane", "instruction"),
    [
        (lambda x, n: 3, "Broadcast"),
        (lambda x, n: n, "Broadcast"),
        (lambda x, n: x[cb.PLANE_POS], "Broadcast"),
        (lambda x, n: cb.plane_max(x[cb.UNIT_POS]), "Broadcast"),
        (lambda x, n: cb.UNIT_POS, "Shuffle"),
        (lambda x, n: x[cb.UNIT_POS], "Shuffle"),
        (lambda x, n: 1 if cb.UNIT_POS < n else 2, "Shuffle"),
    ],
)
def test_plane_broadcast_is_chosen_by_uniformity(lane, instruction):
    @cb.kernel
    def broadcast(x, n, lane):
        x[cb.UNIT_POS] = cb.plane_broadcast(x[cb.UNIT_POS], lane(x, n))

    text = disassemble(code(broadcast[1, 64], aligned(64, "i4"), 1, lane))
    assert re.findall(r"OpGroupNonUniform(Broadcast|Shuffle) ", text) == [instruction]


def test_signed_remainders_which_drivers_disagree_on_are_never_used():
    @cb.kernel
    def divide(x):
        x[0], x[1] = divmod(x[0], x[1])

    assert not re.search(
        "OpSMod|OpSRem|OpSDiv", disassemble(code(divide.over(1), aligned(2, "i4")))
    )


def test_arguments_past_the_push_constants_go_through_a_buffer(vulkan):
    @cb.kernel
    def total(out, tensors):
        out[0] = sum(tensor[1, 1] for tensor in tensors)

    out, tensors = np.zeros(1, "f4"), [np.full((2, 2), k, "f4") for k in range(20)]
    total.over(1)(out, tensors)
    assert out[0] == 190


def test_a_device_with_no_optional_features_gives_the_same_results(vulkan, monkeypatch):
    @cb.kernel
    def mixed(x, table_index, counts, out):
        i = cb.ABSOLUTE_POS
        bytes_ = cb.shared(32, cb.i8)
        bytes_[cb.UNIT_POS] = cb.i8(x[i] * 40)
        cb.sync_cube()
        cb.atomic_add(counts, i % 2, x[i])
        out[i] = cb.f16(x[i]) + bytes_[31 - cb.UNIT_POS] + TABLE[table_index[i]]

    profile = dataclasses.replace(
        vulkan._target.profile, features=frozenset(), push_constant_bytes=64
    )
    monkeypatch.setattr(vulkan, "_target", dataclasses.replace(vulkan._target, profile=profile))
    x, index = np.linspace(-3, 3, 128, dtype="f4")[::-2], np.arange(64, dtype="i4") % 3
    counts, out = np.zeros(2, "f4"), np.zeros(64, "f4")
    mixed[2, 32](x, index, counts, out)
    mirrored = (x * 40).astype("i1").reshape(2, 32)[:, ::-1].ravel()
    np.testing.assert_array_equal(out, x.astype("f2").astype("f4") + mirrored + TABLE[index])
    np.testing.assert_allclose(counts, [x[::2].sum(), x[1::2].sum()], rtol=1e-4)


@pytest.mark.parametrize("pair", [(types.F32, types.BF16), (types.E4M3, types.F32)], ids=str)
def test_the_probe_of_a_drivers_conversions_accepts_exact_ones_only(vulkan, pair, monkeypatch):
    context, profile = vulkan._context, vulkan._target.profile
    assert probe.converts_exactly(context, profile, *pair)
    download = context.download

    def flushing(buffer, offset, address, nbytes):
        download(buffer, offset, address, nbytes)
        ctypes.c_uint32.from_address(address + 4).value = 0  # The smallest subnormal.

    monkeypatch.setattr(context, "download", flushing)
    assert not probe.converts_exactly(context, profile, *pair)


def barriers(module):
    """In order: w for one that orders tensors too, and s for one of shared memory alone."""
    found = re.findall(r"OpControlBarrier \S+ \S+ %uint_(\d+)", disassemble(module))
    return "".join("w" if int(each) & MemorySemantics.UniformMemory else "s" for each in found)


@pytest.mark.parametrize(
    ("shape", "wanted"),
    [
        ("plain", "ssw"),
        ("barrier after", "ssw"),
        ("guarded", "ssw"),
        ("write before", "ww"),
        ("write inside", "ww"),
        ("atomic inside", "ww"),
        ("write between", "ssww"),
    ],
)
def test_barriers_order_tensors_once_before_the_first_write_and_always_after(shape, wanted):
    @cb.kernel
    def reverse(x, index, shape: cb.Comptime):
        tile, total = cb.shared(64, cb.f32), 0.0
        if shape == "guarded" and cb.CUBE_POS > 0:
            return
        if shape == "write before":
            x[0, cb.UNIT_POS] = 1
        for row in range(len(x)):
            tile[cb.UNIT_POS] = x[row, index[cb.UNIT_POS]]
            cb.sync_cube()
            total += tile[63 - cb.UNIT_POS]
            if shape == "write inside":
                x[row, cb.UNIT_POS] = total
            if shape == "atomic inside":
                total += cb.atomic_load(index, 0)
            cb.sync_cube()
        if shape == "barrier after":
            cb.sync_cube()
        x[0, cb.UNIT_POS] = total
        if shape == "write between":
            cb.sync_cube()
            x[1, cb.UNIT_POS] = x[0, 63 - cb.UNIT_POS]

    module = code(reverse[2, 64], aligned((5, 64)), aligned(64, "i4"), shape)
    assert barriers(module) == wanted
