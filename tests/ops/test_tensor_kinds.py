"""What holds for every function: kinds of tensor, devices, repeatability and the reference."""

import array
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import cubelet as cb
from cubelet import ops

ROOT = Path(__file__).parent.parent.parent
# Between them these take views with offsets and reversed axes, scratch memory and a read-back.
CALLS = {
    "flip": lambda x: ops.flip(x, axis=1),
    "pad": lambda x: ops.pad(x, (2, 1), "reflect"),
    "sum": lambda x: ops.sum(x),
    "repeat": lambda x: ops.repeat(x, ops.astype(ops.max(x, axis=1), cb.i32), axis=0),
}


def from_jax(x):
    return pytest.importorskip("jax.numpy").asarray(x)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    "kind", [torch.from_numpy, cb.asarray, from_jax], ids=["torch", "own", "jax"]
)
def test_the_result_is_of_the_inputs_kind(device, name, kind):
    x = (np.arange(3 * 4000, dtype="f4") % 5).reshape(3, 4000)
    given = kind(x)
    if kind is from_jax and given.device.platform != "cpu" and device.name != "cuda":
        pytest.skip("JAX's array is on the card")
    found = CALLS[name](given)
    assert type(found) is type(given)
    assert_array_equal(np.asarray(found), CALLS[name](x), strict=True)


@pytest.mark.parametrize("name", CALLS)
def test_tensors_on_a_card_stay_there(cuda, name):
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch for CUDA")
    x = (torch.arange(4 * 4000.0) % 5).reshape(4, 4000)
    assert torch.equal(CALLS[name](x.cuda()[1:]), CALLS[name](x[1:]).cuda())


def test_pytorch_gets_only_types_that_it_has():
    bits = torch.arange(4, dtype=torch.uint8)
    assert torch.equal(ops.flip(bits.view(torch.float4_e2m1fn_x2)).view(torch.uint8), bits.flip(0))
    with pytest.raises(cb.LaunchError, match="no type for e2m3"):
        ops.astype(bits, cb.e2m3)


def test_named_results_pickle_without_naming_a_private_module():
    x = np.float32([3, 1, 3])
    for found in ops.topk(x, 2), ops.unique_all(x), ops.unique_counts(x), ops.unique_inverse(x):
        opened = pickle.loads(stored := pickle.dumps(found))
        assert b"cubelet." not in stored and opened._fields == found._fields
        assert all(map(np.array_equal, opened, found))


def test_a_buffer_gives_numpy():
    assert ops.flip(array.array("i", [1, 2, 3])).tolist() == [3, 2, 1]


def test_a_view_of_a_tensor_that_requires_a_gradient_is_read():
    x = torch.arange(12.0, requires_grad=True).reshape(3, 4)[1:]
    found = ops.cumulative_sum(x, axis=0)
    assert torch.equal(found, x.cumsum(0)) and not found.requires_grad


def test_autograd_learns_that_out_was_written():
    saved, weight = torch.ones(2, 3), torch.ones(2, 3, requires_grad=True)
    product = (saved * weight).sum()
    ops.relu(-saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_mixed_devices_are_refused_before_anything_is_written(vulkan):
    there, out = cb.zeros(3), cb.asarray(np.ones(6, "f4"), device="cpu")
    with pytest.raises(cb.LaunchError, match="on both"):
        ops.concat([cb.zeros(3, device="cpu"), there], out=out)
    assert_array_equal(out.numpy(), 1)


def test_a_graph_replays_a_call_that_has_scratch_memory(device):
    x, out, graph = cb.asarray(np.ones(100_000, "f4"), copy=True), cb.empty(()), cb.Graph()
    with graph:
        ops.sum(x, out=out)
    ops.assign(x, slice(None, None, 2), 3)
    graph.replay()
    assert out.numpy() == 200_000


SUMS = """
import zlib, numpy as np
from cubelet import ops
rng = np.random.default_rng(0)
def normal(*shape):
    return rng.standard_normal(shape, "f4")
x = normal(3, 400_001)
found = [ops.sum(x), ops.var(x, axis=1), ops.cumulative_sum(x, axis=1), ops.softmax(x)]
found += [ops.layer_norm(x, x.shape[1:]), ops.fft(normal(40, 1000).astype("c8"))]
for m, k, n in (1, 768, 128), (1, 9001, 128), (7, 40_001, 9), (400, 6200, 64), (64, 4096, 64):
    found.append(ops.matmul(normal(m, k), normal(k, n)))
found.append(ops.matmul(x[0], x[1]))
found.append(ops.scaled_dot_product_attention(normal(1, 64), normal(9000, 64), normal(9000, 64)))
weights = ops.quantize(normal(8, 4096), "int8")
found += [ops.quantized_linear(normal(m, 4096), weights) for m in (1, 40)]
print(*(zlib.crc32(y.tobytes()) for y in found))
"""


@pytest.mark.full
def test_the_number_of_threads_changes_no_bit():
    one, *others = (
        subprocess.check_output(
            [sys.executable, "-c", SUMS], env={**os.environ, "CUBELET_THREADS": n}
        ).split()
        for n in "125"
    )
    assert len(one) == 15 and others == [one, one]


def test_the_reference_lists_each_function():
    text = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/library/*.md"))
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", text))))
    assert not [name for name in ops.__all__ if not {name, re.sub("[123]d", "Nd", name)} & listed]


def test_jax_gets_narrow_integers_only_if_they_hold_the_result():
    assert ops.sum(from_jax(np.int32([3, 4]))) == 7
    with pytest.raises(cb.LaunchError, match="needs 64 bits"):
        ops.sum(from_jax(np.int32([2**31 - 1, 5])))
    with pytest.raises(cb.LaunchError, match="complex64"):
        ops.fft(from_jax(np.ones(4, "c8")), form="split")


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_numpys_scalars_and_subclasses():
    assert ops.relu(np.float32(-2)) == 0
    assert ops.fft(np.matrix([[1j, 2], [3, 4]])).tolist() == [[2 + 1j, -2 + 1j], [7, -1]]
    with pytest.raises(cb.LaunchError, match="mask"):
        ops.fft(np.ma.masked_array([1j, 2]))


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.pad(x, (2**62, 0)), "too large for any memory"),
        (lambda x: ops.tile(x, (2**40, 2**40)), "too large for any memory"),
        (lambda x: ops.interpolate(x, scale_factor=1e308), "'scale_factor' must be"),
        (lambda x: ops.gelu(x, x), "'approximate' must be one of"),
        (lambda x: ops.pad(x, (1, 1), x), "'mode' must be one of"),
        (lambda x: ops.searchsorted(x[0, 0], 10**400), "too large"),
        (lambda x: ops.searchsorted(x[0, 0], np.complex64(1)), "not a type"),
        (lambda x: ops.pad(ops.astype(x, cb.e4m3), (1, 1), value=1e3), "e4m3 cannot hold"),
    ],
)
def test_unusable_options_are_refused(kind, call, message):
    with pytest.raises(cb.LaunchError, match=message):
        call(kind(np.ones((1, 1, 2), "f4")))
