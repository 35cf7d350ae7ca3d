"""Writes and views of tensors that are only part of their storage, or that overlap."""

import pytest
import torch
from torch.testing import assert_close

import cubelet as cb
from torch_programs import Program

CUTS = [lambda s: s[2:6], lambda s: s[2:6], lambda s: s[6:], lambda s: s[1::2, 1:]]


def storage(trains=False):
    leaf = torch.arange(40.0, requires_grad=trains)
    return leaf, leaf.view(10, 4) * 1


def check(function, options, calls, dynamic=None, trains=False):
    """Each call makes the arguments from a storage, which is compared afterwards too."""
    fused = torch.compile(function, backend="cubelet", dynamic=dynamic, options=options)

    def outcome(run, call):
        leaf, whole = storage(trains)
        results = run(*call(whole))
        gradients = trains and torch.autograd.grad(results[0].square().sum(), leaf)
        shared = [x.untyped_storage().data_ptr() == whole.data_ptr() for x in results]
        return results, whole, shared, gradients

    for call in calls:
        assert_close(outcome(fused, call), outcome(function, call), rtol=0, atol=0)


def with_numbers(cuts):
    return [lambda s, cut=cut, n=n: (cut(s), n % 3 + 1) for n, cut in enumerate(cuts)]


def row_written(v, n):
    v[-1].mul_(3)
    return v[n:], v.detach()[:n], v


def all_written(v, n):
    v.add_(1)
    return v[n:], v.chunk(2, 1)[1]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("function", [row_written, all_written])
def test_a_returned_view_of_a_written_input_is_the_true_one(here, function, dynamic, trains):
    check(function, {"fallback": False, **here}, with_numbers(CUTS), dynamic, trains)


def both_written(x, y, n):
    x[0].neg_()
    return torch.add(x, 1, out=y)[n:], x[n:]


def test_a_view_follows_its_own_input_where_two_share_a_storage(here):
    pairs = [lambda s: (s[2:5], s[6:9]), lambda s: (s[2:5], s[6:9]), lambda s: (s[7:], s[3:6])]
    calls = [lambda s, pair=pair, n=n: (*pair(s), min(n + 1, 2)) for n, pair in enumerate(pairs)]
    check(both_written, {"fallback": False, **here}, calls)


def restrided_after_a_write(v, n):
    v.neg_()
    return [v.as_strided((2, 2), (v.stride(0), 1)) * n]


def restrided_far_from_a_write(v, n):
    w = (v.t() * n).masked_fill_(v.t() > 9, 1) + 1
    return [w.as_strided(w.shape, w.stride()) * 2]


def written_through_strides(v, n):
    v[0].neg_()
    v.as_strided((2, 2), (v.stride(0), 1)).add_(n)
    return [v * 1]


def restrided_at_an_offset(v, n):
    return [v.as_strided((2,), (1,), 9) * 2]


def written_through_windows(v, n):
    w = v * n
    w.unfold(0, 3, 3)[..., 1:] += 1
    return [w]


def made_with_gaps(v, n):
    w = torch.empty_strided((4, 3), (8, 2)).copy_(v[:4, :3])
    return w[n:], w.as_strided((2,), (8,)) * 2


def viewed_as_another_type(v, n):
    return [v[n:].view(torch.int16)]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (restrided_after_a_write, "is written"),
        (written_through_strides, "is written"),
        (restrided_far_from_a_write, "computed from one"),
        (restrided_at_an_offset, "starts elsewhere"),
        (written_through_windows, "writes through a view"),
        (made_with_gaps, "a new tensor"),
        (viewed_as_another_type, "another type"),
    ],
)
def test_what_tracing_would_get_wrong_falls_back(here, function, reason):
    dynamic = function is viewed_as_another_type
    calls = [lambda s, cut=cut: (cut(s), 2) for cut in CUTS]
    with pytest.warns(UserWarning, match=f"a whole graph: .*{reason}"):
        check(function, here, calls, dynamic)
    torch.compiler.reset()
    with pytest.raises(Exception, match=f"cannot run a whole graph: .*{reason}"):
        check(function, {"fallback": False, **here}, calls, dynamic)


def read_after_a_write(x, y):
    x.add_(1)
    return [y * 2]


@pytest.mark.parametrize("first", range(3))
def test_written_inputs_may_overlap_otherwise_than_when_traced(here, first):
    calls = [lambda s: (s[:4], s[4:8]), lambda s: (s[:4], s[2:6]), lambda s: (s[3:7], s[:4])]
    with pytest.warns(UserWarning, match="does not overlap the others as it did"):
        check(read_after_a_write, here, calls[first:] + calls[:first], False)


def test_a_forbidden_fallback_writes_nothing():
    fused = torch.compile(read_after_a_write, backend="cubelet", options={"fallback": False})
    fused(torch.zeros(4), torch.zeros(4))
    whole = torch.zeros(6)
    with pytest.raises(cb.LaunchError, match="overlap"):
        fused(whole[:4], whole[2:])
    assert not whole.any()


def harmless(v, n):
    w = (v - 20).relu_()
    windows = w.unfold(0, 2, 2).sum(-1) + (v * 3).as_strided((2, 3), (1, 4)).sum()
    return windows, w[n:].detach(), w[:n], v.as_strided((2,), (3,)) * 2


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_ordinary_windows_and_views_do_not_fall_back(here, mode):
    with mode():
        check(harmless, {"fallback": False, **here}, with_numbers(CUTS))
        apart = [lambda s: (s[:4], s[4:8]), lambda s: (s[5:9], s[:4]), lambda s: (s[:4], s[:4] * 1)]
        check(read_after_a_write, {"fallback": False, **here}, apart)


@pytest.mark.filterwarnings("ignore:cubelet falls back to PyTorch for a whole graph")
@pytest.mark.filterwarnings("error:cubelet falls back to PyTorch for aten")
@pytest.mark.filterwarnings("ignore:Tensor.mT")
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(k, marks=pytest.mark.full) for k in range(4, 30))]
)
def test_a_random_program_agrees_with_eager(here, seed):
    program = Program(seed)
    function = program.function()
    fused = torch.compile(function, backend="cubelet", dynamic=seed % 4 == 1, options=here)
    for turn in range(3):
        assert_close(*(program.outcome(each, turn) for each in (fused, function)), rtol=0, atol=0)
