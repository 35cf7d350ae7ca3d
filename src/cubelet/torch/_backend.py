"""`torch.compile(model, backend="cubelet")`, which PyTorch finds through an entry point."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from cubelet.errors import LaunchError
from cubelet.lang.trace import Dynamic
from cubelet.runtime import placement
from cubelet.torch import _attention, _lowering
from cubelet.torch._aliasing import Aliasing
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

    def compile_part(part: torch.fx.GraphModule, _: object) -> Interpreter:
        return Interpreter(part, home, fallbacks)

    def fall_back(refusal: str) -> Callable[..., Dynamic]:
        fallbacks.admit("a whole graph", refusal)
        return module

    aliasing = Aliasing(module.graph, examples)
    if aliasing.refusal is not None:
        return fall_back(aliasing.refusal)
    _attention.substitute(module)
    compiler = aot_autograd(fw_compiler=compile_part, decompositions=_decompositions())
    # Any attention that is left would otherwise become one of PyTorch's own fused kernels.
    with sdpa_kernel(SDPBackend.MATH):
        compiled = compiler(module, examples)
    return aliasing.guarded(home.watching(compiled, examples), fall_back)


def _has_card_tensors(module: torch.fx.GraphModule) -> bool:
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    return any(isinstance(x, torch.Tensor) and x.is_cuda for x in values)


@functools.cache
def _decompositions() -> dict[Dynamic, Callable[..., Dynamic]]:
    """PyTorch's core ones and some more, except of the operators that are lowered whole."""
    table = dict(core_aten_decompositions()) | _lowering.further_decompositions()
    return {op: rule for op, rule in table.items() if op not in _lowering.LOWERINGS}
