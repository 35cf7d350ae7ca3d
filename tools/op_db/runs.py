"""Takes PyTorch's samples of an operator, and runs one on fresh copies of its inputs."""

import copy
import re
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.utils._pytree import tree_leaves, tree_map_only

from cubelet.torch._backend import _decompositions

# These may give the position of any of several equal elements, so the element there is compared.
ANY_OF_EQUALS = ("topk", "kthvalue", "median", "nanmedian")
FALLBACK = re.compile(r"cubelet falls back to PyTorch for (.*)")


@dataclass(frozen=True)
class Settings:
    """The command's options of the same names."""

    dtype: str = "float32"
    device: str = "cpu"
    inputs: str = "samples"
    samples: int = 3
    skip: int = 0
    backward: bool = False
    dynamic: bool = False


class Run(NamedTuple):
    """`inputs` are as the call left them."""

    results: list
    inputs: list
    draws: bool
    fallbacks: list[str]


def operators():
    """Importing the samples changes PyTorch's global state, so only a worker does."""
    from torch.testing._internal import common_methods_invocations as samples

    # It seeds inside the call, which cannot be traced. `run` seeds outside.
    samples.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {op.full_name: op for op in samples.op_db}


def samples_of(op, settings):
    """At most so many, evenly spread over all that it has, with their positions."""
    dtype = getattr(torch, settings.dtype)
    torch.manual_seed(0)
    supported = op.supported_backward_dtypes if settings.backward else op.supported_dtypes
    make = op.reference_inputs if settings.inputs == "references" else op.sample_inputs
    if settings.inputs == "errors":
        found = [x.sample_input for x in op.error_inputs("cpu")] if op.error_inputs_func else []
    elif dtype in supported("cpu"):
        found = list(make("cpu", dtype, requires_grad=settings.backward))
    else:
        found = []
    count = min(len(found), settings.samples)
    for k in range(count):
        position = ((2 * k + 1) * len(found) // (2 * count) + settings.skip) % len(found)
        sample = found[position]
        yield position, sample.noncontiguous() if settings.inputs == "strided" else sample


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def copied(arguments, wide):
    """Whole storages are copied, which keeps strides, offsets and overlaps."""
    memo = {}

    def tensor(x):
        if id(x) not in memo:
            plain = x.detach()
            memo[id(plain), "kept"] = plain
            found = copy.deepcopy(plain, memo) if x.layout == torch.strided else plain.clone()
            found = found.double() if wide and x.is_floating_point() else found
            memo[id(x)] = found.requires_grad_(x.requires_grad)
        return memo[id(x)]

    return tree_map_only(torch.Tensor, tensor, arguments)


def gradients(results, inputs):
    results = [x for x in tensors(results) if x.requires_grad]
    inputs = [x for x in inputs if x.requires_grad]
    if not (results and inputs):
        return []
    # In 16 bits, so that they are the same for the reference in f64.
    seeds = torch.Generator().manual_seed(1)
    pulls = [torch.randn(x.shape, generator=seeds).bfloat16().to(x.dtype) for x in results]
    return list(torch.autograd.grad(results, inputs, pulls, materialize_grads=True))


def run(op, sample, settings, backend=None, *, wide=False):
    given = copied((sample.input, sample.args, sample.kwargs), wide)

    def function(first, args, kwargs):
        return op.op(first, *args, **kwargs)

    if backend is not None:
        torch.compiler.reset()
        options = {"device": settings.device} if backend == "cubelet" else None
        function = torch.compile(
            function, backend=backend, options=options, fullgraph=True, dynamic=settings.dynamic
        )
    state = torch.manual_seed(0).get_state()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = function(*given)
        draws = not torch.equal(state, torch.get_rng_state())
        results = tree_leaves(tuple(found) if isinstance(found, tuple) else found)
        if op.name in ANY_OF_EQUALS and len(results) == 2:
            results[1] = elements_at(results[1], *given, op.name)
        if settings.backward:
            results += gradients(sample.output_process_fn_grad(found), tensors(given))
    fallbacks = (FALLBACK.match(str(each.message)) for each in caught)
    return Run(results, tensors(given), draws, [each[1] for each in fallbacks if each])


def elements_at(positions, x, args, kwargs, name):
    with_count = name in ("topk", "kthvalue")
    axis = args[with_count] if len(args) > with_count else kwargs.get("dim", -1)
    positions = positions if positions.ndim == x.ndim else positions.unsqueeze(axis)
    assert positions.dtype == torch.int64
    assert not x.ndim or positions.sort(axis).values.diff(dim=axis).all(), "a position repeats"
    return x.detach().gather(axis, positions).contiguous()


def as_traced(module, examples):
    """A back end that computes nothing. Its results have just the strides that PyTorch traced."""

    def compile_part(part, _):
        outputs = [node and node.meta["val"] for node in part.graph.output_node().args[0]]

        def blank(x):
            room = x.untyped_storage().nbytes() // x.element_size()
            place = [*map(int, x.shape)], [*map(int, x.stride())], int(x.storage_offset())
            return torch.zeros(int(room), dtype=x.dtype).as_strided(*place)

        return lambda *_: tree_map_only(torch.Tensor, blank, outputs)

    return aot_autograd(fw_compiler=compile_part, decompositions=_decompositions())(
        module, examples
    )
