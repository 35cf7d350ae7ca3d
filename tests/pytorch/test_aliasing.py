"""Writes and views of tensors that are only part of their storage, or that overlap."""

import operator
import re

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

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


def written_in_a_list(v, n):
    torch._foreach_neg_([v])
    return [v[n:]]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("function", [row_written, all_written])
def test_a_returned_view_of_a_written_input_is_the_true_one(here, function, dynamic, trains):
    check(function, {"fallback": False, **here}, with_numbers(CUTS), dynamic, trains)


@pytest.mark.filterwarnings("ignore:cubelet falls back to PyTorch for aten")
def test_so_is_one_of_an_input_written_in_a_list(here):
    check(written_in_a_list, here, with_numbers(CUTS))


def both_written(x, y, n):
    x[0].neg_()
    return torch.add(x, 1, out=y)[n:], x[n:]


def test_a_view_follows_its_own_input_where_two_share_a_storage(here):
    pairs = [lambda s: (s[2:5], s[6:9]), lambda s: (s[2:5], s[6:9]), lambda s: (s[7:], s[3:6])]
    calls = [lambda s, pair=pair, n=n: (*pair(s), min(n + 1, 2)) for n, pair in enumerate(pairs)]
    check(both_written, {"fallback": False, **here}, calls)


def restrided(write):
    def function(v):
        w = v.t() * 2
        write(w)
        return [(w + 1).as_strided(w.shape, w.stride()) * 2]

    return function


def unfolded(write):
    def function(v):
        w = v * 2
        write(w.unfold(0, 3, 3)[..., 1:])
        return [w]

    return function


def with_gaps(v):
    return torch.empty_strided((4, 3), (8, 2)).copy_(v[:4, :3])


def assign(w):
    w[0] = 1


WRITES = [
    lambda w: w.masked_fill_(w > 20, 1),
    assign,
    lambda w: operator.iadd(w, 1),
    lambda w: functional.hardtanh(w, 0.0, 9.0, True),
    lambda w: functional.relu(w, inplace=True),
    lambda w: torch._foreach_neg_([w]),
    lambda w: torch.ops.aten.fill_.Scalar(w, 3),
]
UNTRACEABLE = [
    *((restrided(write), "computed from one") for write in WRITES),
    *((unfolded(write), "from 'unfold'") for write in WRITES),
    (torch.vmap(unfolded(WRITES[2])), "from 'unfold'"),
    (lambda v: checkpoint(unfolded(WRITES[2]), v, use_reentrant=False), "from 'unfold'"),
    (lambda v: [v.neg_().as_strided((2, 2), (v.stride(0), 1)) * 2], "is written"),
    (lambda v: [v.as_strided((2, 2), (v.stride(0), 1)).add_(1) * 2], "is written"),
    (lambda v: [v.as_strided((2,), (1,), 9) * 2], "starts elsewhere"),
    (lambda v: [torch.as_strided_copy(v, (2,), (1,), storage_offset=9)], "starts elsewhere"),
    (
        lambda v: [checkpoint(lambda u: u.as_strided((2,), (1,), 9) * 2, v, use_reentrant=False)],
        "nested",
    ),
    (lambda v: [with_gaps(v)], "with gaps"),
    (lambda v: [with_gaps(v)[1:]], "with gaps"),
    (lambda v: [v.select_scatter(v[0], 0, 1).as_strided((2,), (3,)) * 2], "only part of"),
]


def check_that_it_falls_back(function, reason, options, calls, dynamic=False):
    with pytest.warns(UserWarning) as caught:
        check(function, options, calls, dynamic)
    assert any(re.search(f"a whole graph: .*{reason}", str(each.message)) for each in caught)


@pytest.mark.parametrize(("function", "reason"), UNTRACEABLE)
def test_what_tracing_would_get_wrong_falls_back(function, reason):
    check_that_it_falls_back(function, reason, {}, [lambda s, cut=cut: [cut(s)] for cut in CUTS])


def test_a_view_as_a_narrower_type_falls_back_when_sizes_vary():
    def function(v, n):
        return [v[n:].view(torch.int16)]

    check_that_it_falls_back(function, "another type", {}, with_numbers(CUTS), True)


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_view_at_a_place_that_the_data_gives_falls_back():
    def function(v, place):
        n = place.item()
        torch._check(n >= 0)
        torch._check(n < v.shape[0])
        v[-1].mul_(3)
        return [v.narrow(0, n, 1)]

    check_that_it_falls_back(function, "the data gives", {}, [lambda s: (s[2:6], torch.tensor(1))])


def read_after_a_write(x, y):
    x.add_(1)
    return [y * 2]


def read_after_statistics(x, y):
    found = functional.batch_norm(torch.ones(2, 4), x[0], x[1], training=True, momentum=1.0)
    return y * 2, found


@pytest.mark.parametrize("first", range(3))
@pytest.mark.parametrize("function", [read_after_a_write, read_after_statistics])
def test_a_written_input_may_overlap_another(here, function, first):
    calls = [lambda s: (s[:4], s[4:8]), lambda s: (s[2:6], s[:4]), lambda s: (s[3:7], s[3:7][:])]
    check_that_it_falls_back(function, "overlap another", here, calls[first:] + calls[:first])


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda s: (s[:5, :2], s[1:6, :2]), "overlap another"),
        (lambda s: s.view(2, 5, 4).chunk(2, -1), "overlap another"),
        (lambda s: (s[:4], torch.from_dlpack(s[2:6])), "overlap another"),
        (lambda s: (s.view(-1)[:5].unfold(0, 3, 1), s[5:]), "overlaps itself"),
    ],
)
def test_overlaps_that_pytorch_misjudges(call, reason):
    def function(x, y):
        x[1].add_(1)
        return x * 2, y * 2, y[:1]

    check_that_it_falls_back(function, reason, {}, [call])


def test_a_forbidden_fallback_writes_nothing():
    fused = torch.compile(read_after_a_write, backend="cubelet", options={"fallback": False})
    fused(torch.zeros(4), torch.zeros(4))
    whole = torch.zeros(6)
    with pytest.raises(cb.LaunchError, match="overlap"):
        fused(whole[:4], whole[2:])
    assert not whole.any()


def harmless(v, n):
    w = (v - 20).relu_()
    windows = w.unfold(0, 2, 2).float().sum(-1) + (w @ w.t()).as_strided((2, 3), (1, 4)).sum()
    return windows, w[n:].detach(), w[:n], v.float().as_strided((2,), (3,)) * 2


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_ordinary_windows_and_views_do_not_fall_back(here, mode):
    apart = [lambda s: (s[:2], s[2:4], s[4:6]), lambda s: (s[8:], s[:2], s[1:3])]
    with mode():
        check(harmless, {"fallback": False, **here}, with_numbers(CUTS))
        check(lambda x, y, z: [x.add_(1), y + z], {"fallback": False, **here}, apart)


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
