"""`torch.compile(..., backend="cubelet")`: its options, and what any back end must do."""

import copy
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import cubelet as cb
from cubelet.array._fusion import programs, rows
from cubelet.array._fusion.nodes import ReduceThenMap
from cubelet.array._fusion.programs import Step
from cubelet.torch import _legs
from launch_counts import calls, launches


def compiled(function, dynamic=None, **options):
    options = {"fallback": False, **options}
    return torch.compile(function, backend="cubelet", dynamic=dynamic, options=options)


def network():
    layers = nn.Linear(16, 24), nn.GELU(), nn.LayerNorm(24), nn.Linear(24, 5), nn.Softmax(-1)
    return nn.Sequential(*layers)


def test_it_is_found_by_name_and_needs_no_compiler():
    program = """
import torch
double = torch.compile(lambda x: x * 2, backend="cubelet", options={"fallback": False})
print(double(torch.ones(2)).tolist())
"""
    bare = os.environ | {"PATH": "", "CXX": "none", "CC": "none"}
    assert subprocess.check_output([sys.executable, "-c", program], env=bare) == b"[2.0, 2.0]\n"


@pytest.mark.sampled
def test_training_follows_eager(here):
    ours, x = network(), torch.randn(3, 7, 16)
    theirs = copy.deepcopy(ours)
    for model in compiled(ours, **here), theirs:
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            optimiser.zero_grad()
            model(x).square().sum().backward()
            optimiser.step()
    assert_close(ours.state_dict(), theirs.state_dict())


@torch.no_grad()
def test_neighbouring_operators_share_kernels():
    fused, x = compiled(network()), torch.randn(300, 16)
    with launches() as seen:
        fused(x)
    assert len(seen) == 4


@pytest.mark.sampled
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - x.amax(-1, keepdim=True)).exp().sum(-1),
        lambda x: x.log_softmax(-1),
        lambda x: functional.layer_norm(x, x.shape[1:]),
    ],
)
@torch.no_grad()
def test_a_long_rows_statistics_take_one_read(here, monkeypatch, function):
    monkeypatch.setattr(rows, "idles", lambda *_: True)
    planned, x = calls(monkeypatch, programs, "group"), torch.randn(2, 70_001)
    assert_close(compiled(function, **here)(x), function(x))
    assert any(type(node) is ReduceThenMap for entries, _ in planned for node, *_ in entries)


@pytest.mark.parametrize("steps", [1, 2, 32])
@torch.no_grad()
def test_later_calls_repeat_whole_legs_on_new_inputs(here, monkeypatch, steps):
    def function(a, b):
        first = (a @ b).relu()
        return first.T, (first @ b).cumsum(0) + a, torch.arange(5, device=a.device) * 2

    monkeypatch.setattr(_legs, "_MOST_STEPS", steps)
    fused, pairs = compiled(function, **here), torch.randint(-4, 5, (5, 2, 20, 20)).float()
    found = [fused(a.clone(), b.clone()) for a, b in pairs[:3]]
    plans = calls(monkeypatch, Step, "_plan")
    found += [fused(a.clone(), b.clone()) for a, b in pairs[3:]]
    assert_close(found, [function(*pair) for pair in pairs], rtol=0, atol=0)
    assert not plans or here["device"]._target.capabilities.binds_tensors


def peak_bytes(function, *arguments):
    with torch.profiler.profile(profile_memory=True) as seen:
        function(*arguments)
    events = (e for e in seen.profiler.kineto_results.events() if e.name() == "[memory]")
    return np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max()


@pytest.mark.parametrize(("branches", "layers"), [(1, 70), (8, 6)])
@torch.no_grad()
def test_later_calls_need_hardly_more_memory_than_the_first(branches, layers):
    def function(x, weight):
        values = [x * (k + 2) @ weight for k in range(branches)]
        for _ in range(layers):
            values = [each @ weight for each in values]
        return sum(each.sum(0) for each in values)

    fused, arguments = compiled(function), (torch.ones(1 << 16, 8), torch.eye(8))
    first, *later = (peak_bytes(fused, *arguments) for _ in range(4))
    assert max(later) <= 1.1 * first + (1 << 20)


@pytest.mark.parametrize("dynamic", [None, True])
@torch.no_grad()
def test_sizes_and_strides_can_change(dynamic):
    model = network()
    fused = compiled(model, dynamic)
    for x in (
        torch.randn(4, 16),
        torch.randn(9, 16),
        torch.randn(16, 6).T,
        torch.randn(9, 17)[:, 1:],
    ):
        assert_close(fused(x), model(x))


def test_a_number_can_change():
    scale = compiled(lambda x, factor, shift: x * factor + shift)
    for factor, shift in (1.5, 1), (2.5, 2), (-0.0, 3), (4.0, 4):
        assert scale(torch.ones(2), factor, shift).tolist() == [factor + shift] * 2


def test_a_missing_operator_falls_back_with_one_warning_that_names_it(here):
    def function(x):
        return torch.linalg.matrix_exp(x * 0.5) + x

    fused, x = compiled(function, fallback=True, **here), torch.randn(3, 3)
    with pytest.warns(UserWarning, match="aten.linalg_matrix_exp"):
        assert_close(fused(x), function(x))
    with warnings.catch_warnings(action="error"):
        assert_close(fused(x + 1), function(x + 1))


def test_a_checkpoint_repeats_its_dropout(here):
    weight = torch.randn(6, 6)

    def function(x):
        return checkpoint(lambda h: functional.dropout(h @ weight) @ weight, x, use_reentrant=False)

    def outcome(run):
        torch.manual_seed(3)
        y = run(x := torch.ones(4, 6, requires_grad=True))
        return y, torch.autograd.grad(y.square().sum(), x)

    assert_close(outcome(compiled(function, **here)), outcome(function), rtol=1e-4, atol=1e-3)


def test_attention_takes_a_transform(here):
    pull = torch.func.grad(lambda q: functional.scaled_dot_product_attention(q, q, q).sum())
    x = torch.randn(2, 2, 4, 8)
    assert_close(compiled(pull, **here)(x), pull(x), rtol=1e-4, atol=1e-4)


def test_a_fallback_can_be_forbidden():
    with pytest.raises(cb.LaunchError, match=r"aten\.linalg_matrix_exp"):
        compiled(torch.linalg.matrix_exp)(torch.eye(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"falback": False}, "no option 'falback'"), ({"device": "abacus"}, "abacus")],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: x + 1, **options)(torch.ones(1))


def test_an_index_out_of_range_is_an_error(here):
    fused = compiled(functional.embedding, **here)
    with pytest.raises(cb.KernelFault):
        fused(torch.tensor([3]), torch.ones(3, 2))
        here["device"].sync()
    assert fused(torch.tensor([2]), torch.ones(3, 2)).tolist() == [[1, 1]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_seed_gives_eagers_random_numbers(here, dtype):
    def function(x):
        return (
            torch.rand_like(x),
            torch.bernoulli(x / 2),
            functional.dropout(x),
            torch.randn(8, device=x.device),
        )

    x, results = torch.ones(40, dtype=dtype), []
    for each in compiled(function, **here), function:
        torch.manual_seed(5)
        results.append(each(x))
    assert_close(*results)


def test_inputs_change_and_results_share_memory_as_in_eager(here):
    def function(x, y):
        x[1:].add_(y[:-1])
        z = (x * 2).reshape(2, 3).T
        return x[::2], z, z[1], y.clone(), y + 0, y + 0

    outcomes = []
    for each in compiled(function, **here), function:
        x, y = torch.arange(6.0), torch.ones(6)
        results = each(x, y)
        for step, result in enumerate(results):
            result += 10**step
        outcomes.append((x, y, results))
    assert_close(*outcomes, check_stride=True)


@torch.no_grad()
def test_host_tensors_are_not_copied():
    x = torch.randn(100)
    with launches() as seen:
        found = compiled(lambda x: x.exp() + 1)(x)
    (launch,) = seen
    tensors = (launch.arguments.leaves[k] for k in launch.special.memories.values())
    assert {each.address for each in tensors} == {x.data_ptr(), found.data_ptr()}


CHANGES = [
    lambda weight: weight.mul_(2),
    lambda weight: weight.data.mul_(2),
    lambda weight: weight.detach().numpy().__imul__(2),
    lambda weight: setattr(weight, "data", weight * 2),
]


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_weights_stay_on_the_device_until_they_change(vulkan, monkeypatch, change):
    model, x = nn.Linear(64, 32), torch.randn(2, 64)
    fused = compiled(model, device="vulkan")
    for _ in range(3):
        assert_close(fused(x), model(x))
        uploads = calls(monkeypatch, type(vulkan._memory), "upload")
        fused(x)
        assert [arguments[-1] for arguments in uploads] == [x.nbytes]
        change(model.weight)


ATTENTION = {
    "plain": dict,
    "causal": lambda: {"is_causal": True, "scale": 0.2},
    "masked": lambda: {
        "attn_mask": (torch.rand(2, 1, 9, 9) < 0.7) & (torch.arange(9) > 0)[:, None]
    },
    "biased": lambda: {"attn_mask": torch.randn(9, 9)},
    "learned": lambda: {"attn_mask": torch.randn(9, 9, requires_grad=True)},
}


@pytest.mark.parametrize("kind", ATTENTION)
def test_attention_has_eagers_results_and_gradients(kind):
    def attend(packed, options):
        found = functional.scaled_dot_product_attention(*packed.permute(2, 0, 3, 1, 4), **options)
        return found.transpose(1, 2).reshape(2, 9, -1)

    packed, options = torch.randn(2, 9, 3, 4, 8, requires_grad=True), ATTENTION[kind]()
    results = [each(packed, options) for each in (compiled(attend), attend)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.square().sum(), packed) for y in results))


@torch.no_grad()
@pytest.mark.parametrize("joins", [True, False])
def test_heads_are_joined_with_no_copy_and_leave_as_traced(joins):
    def attend(packed):
        found = functional.scaled_dot_product_attention(*packed.permute(2, 0, 3, 1, 4))
        return found.transpose(1, 2).reshape(2, 9, -1) if joins else found

    packed, run = torch.randn(2, 9, 3, 4, 8), compiled(attend)
    # This kernel of PyTorch's lays the heads out one after another.
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(run(packed), attend(packed), check_stride=True)
        with cb.profile(show=False) as profile:
            run(packed)
    assert len(profile.kernels) == (1 if joins else 2)


@torch.no_grad()
def test_autocast_gives_eagers_types():
    model, x = network(), torch.randn(4, 16)
    with torch.autocast("cpu"):
        assert_close(compiled(model)(x), model(x), rtol=0, atol=2**-7)


@pytest.mark.parametrize("name", ["cpu", "check"])
def test_a_tensor_that_starts_at_an_odd_byte_is_read(name):
    def function(x):
        return x.T * 2, x @ x.T, x.sort(descending=True).values, x.cumsum(1), x.softmax(0), x[1:]

    x = torch.frombuffer(bytearray(1 + 4 * 120), dtype=torch.float32, offset=1).view(6, 20)
    compiled = torch.compile(function, backend="cubelet", options={"device": name})
    for _ in range(4):
        x.copy_(torch.randn(6, 20))
        torch.testing.assert_close(compiled(x), function(x))


def test_two_gradients_that_were_once_one_tensor_are_told_apart():
    compiled = torch.compile(lambda x: (x * 2, x * 3), backend="cubelet")
    x = torch.ones(4, requires_grad=True)
    for _ in range(4):
        (sum(compiled(x)) * torch.ones(4)).sum().backward()
    x.grad, (a, b) = None, compiled(x)
    (a * 10 + b * 100).sum().backward()
    assert x.grad.tolist() == [320] * 4


def test_a_view_of_a_weight_is_never_stale(vulkan):
    weight = torch.nn.Parameter(torch.ones(4))
    total = torch.compile(lambda x: x.sum(), backend="cubelet")
    lent = np.from_dlpack(weight.detach())
    assert total(weight) == 4
    weight.data += 1
    assert total(weight.detach()) == 8
    lent[:] = 5
    assert total(weight) == 20


def test_with_a_card_as_the_default_device_results_stay_where_their_inputs_are(cuda):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")
    inputs = torch.ones(4, device="cuda"), torch.ones(4)
    found = torch.compile(lambda a, b: (a * 2, b * 2), backend="cubelet")(*inputs)
    torch.testing.assert_close(found, tuple(x * 2 for x in inputs))
