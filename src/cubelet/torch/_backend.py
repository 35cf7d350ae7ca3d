"""`torch.compile(model, backend="cubelet")`, which PyTorch finds through an entry point."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._guards import TracingContext
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from cubelet.errors import LaunchError
from cubelet.lang.trace import Dynamic
from cubelet.runtime import placement
from cubelet.torch import _attention, _lowering
from cubelet.torch._aliasing import graphs
from cubelet.torch._aliasing.calls import OVERLAPS, Guard
from cubelet.torch._aliasing.views import Views
from cubelet.torch._homes import Home, Remote, Shared
from cubelet.torch._interpreter import Fallbacks, Interpreter

_OPTIONS = ("device", "fallback")


def compile_graph(
    module: torch.fx.GraphModule,
    examples: Sequence[Dynamic],
    *,
    options: Mapping[str, Dynamic] | None = None,
    mode: str | None = None,
) -> Callable[..., Dynamic]:
    """The options are `device`, for tensors on the host, and `fallback`."""
    given = dict(options or {})
    if mode is not None:
        raise LaunchError(f"the cubelet back end has no mode {mode!r}", "leave out 'mode'")
    if unknown := given.keys() - set(_OPTIONS):
        raise LaunchError(
            f"the cubelet back end has no option {unknown.pop()!r}",
            f"its options are {' and '.join(map(repr, _OPTIONS))}",
        )
    device = placement.device(given.get("device"))
    if device.name.startswith("cuda") and _has_card_tensors(module):
        # A result could not otherwise tell whether it belongs on the card or on the host.
        device = placement.device("cpu")
    home: Home = Shared(device) if device._memory is None else Remote(device)
    fallbacks = Fallbacks(bool(given.get("fallback", True)))
    writes: list[bool] = []

    def compile_forward(part: torch.fx.GraphModule, _: object) -> Interpreter:
        described = TracingContext.get().fw_metadata
        assert described is not None
        writes.extend(each.mutates_data for each in described.input_info)
        return Interpreter(part, home, fallbacks)

    def fall_back(refusal: str) -> Callable[..., Dynamic]:
        fallbacks.admit("a whole graph", refusal)
        return module

    if (refusal := graphs.refusal(module)) is not None:
        return fall_back(refusal)
    _attention.substitute(module)
    compiler = aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=lambda part, _: Interpreter(part, home, fallbacks),
        decompositions=_decompositions(),
    )
    # Any attention that is left would otherwise become one of PyTorch's own fused kernels.
    # On a card, a checkpoint would draw from a generator of its own.
    with sdpa_kernel(SDPBackend.MATH), config.patch(graphsafe_rng_functionalization=False):
        compiled = home.watching(compiler(module, examples), examples)
    # The module's own tensors come first. Inputs that PyTorch finds may overlap have become one.
    own = sum(
        len(list(each(remove_duplicate=False)))
        for each in (module.named_parameters, module.named_buffers)
    )
    if any(writes) and len(writes) != own + len(examples):
        return fall_back(OVERLAPS)
    written = {k for k, flag in enumerate(writes[own:]) if flag}
    guard, views = Guard(module.graph, examples, written), Views(module.graph, written)
    if views.refusal is not None:
        return fall_back(views.refusal)

    def guarded(*arguments: Dynamic) -> Dynamic:
        if (refusal := guard.refusal(arguments)) is not None:
            return fall_back(refusal)(*arguments)
        return views.mended(compiled(*arguments), arguments)

    return guarded if guard.is_needed or written else compiled


def _has_card_tensors(module: torch.fx.GraphModule) -> bool:
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    return any(isinstance(x, torch.Tensor) and x.is_cuda for x in values)


@functools.cache
def _decompositions() -> dict[Dynamic, Callable[..., Dynamic]]:
    """PyTorch's core ones and some more, except of the operators that are lowered whole."""
    table = dict(core_aten_decompositions()) | _lowering.further_decompositions()
    # Its rule draws other numbers than eager's.
    table.pop(torch.ops.aten.bernoulli.default, None)
    return {op: rule for op, rule in table.items() if op not in _lowering.LOWERINGS}
