"""Runs one of AOTAutograd's graphs in fused stretches, with PyTorch's operators between them."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Hashable

import torch
from torch._higher_order_ops.effects import with_effects
from torch.fx import Node
from torch.fx.node import map_arg

from cubelet.errors import LaunchError
from cubelet.lang.trace import Dynamic
from cubelet.ops._planning import VECTOR_BYTES
from cubelet.torch._homes import Home
from cubelet.torch._sizes import Sizes
from cubelet.torch._stretches import Stretch, Values, lower

_MOST_STRETCHES = 256
# What wraps a random operator that a checkpoint runs again.
_REPEATED_DRAWS = "run_and_save_rng_state", "run_with_rng_state"
_aten = torch.ops.aten


class Fallbacks:
    """Warns once of each thing that is left to PyTorch, or refuses it."""

    def __init__(self, allowed: bool) -> None:
        self._allowed = allowed
        self._warned: set[str] = set()

    def admit(self, name: str, refusal: str) -> None:
        if not self._allowed:
            raise LaunchError(
                f"the cubelet back end cannot run {name}: {refusal}",
                "leave out options={'fallback': False} to let PyTorch run it",
            )
        if name not in self._warned:
            warnings.warn(f"cubelet falls back to PyTorch for {name}: {refusal}", stacklevel=3)
            self._warned.add(name)


class Interpreter:
    """It takes a list of arguments and empties it, so that each is freed after its last use."""

    def __init__(self, module: torch.fx.GraphModule, home: Home, fallbacks: Fallbacks) -> None:
        # On the instance, since PyTorch's wrappers copy only its own attributes.
        self._boxed_call = True
        _move_numbers(module.graph)
        nodes = list(module.graph.nodes)
        self._home, self._fallbacks = home, fallbacks
        self._parameters = [node for node in nodes if node.op == "placeholder"]
        self._constants = {
            node: operator.attrgetter(node.target)(module)
            for node in nodes
            if node.op == "get_attr"
        }
        self._nodes = [node for node in nodes if node.op == "call_function"]
        self._positions = {node: k for k, node in enumerate(self._nodes)}
        self._results = nodes[-1].args[0]
        self._stretches: dict[Hashable, Stretch] = {}

    def __call__(self, arguments: list[Dynamic]) -> Dynamic:
        values: Values = dict(zip(self._parameters, arguments, strict=True)) | self._constants
        arguments.clear()
        position, sizes = 0, Sizes()
        while position < len(self._nodes):
            # Sizes stay in the key after the tensors that gave them have gone.
            key = position, sizes.history, *map(self._outline, values.values())
            if (stretch := self._stretches.get(key)) is None:
                stretch = self._lower(key, position, values, sizes)
            sizes = stretch.sizes
            stretch.run(values, self._home)
            if stretch.refusal is not None:
                self._leave_to_pytorch(self._nodes[stretch.stop], stretch.refusal, values)
            position = stretch.stop + 1
        return map_arg(self._results, values.__getitem__)

    def _outline(self, value: Dynamic) -> Hashable:
        if isinstance(value, torch.Tensor):
            try:
                return value.shape, value.stride(), self._home.misalignment(value, VECTOR_BYTES)
            except RuntimeError:
                return None
        if isinstance(value, tuple | list):
            return tuple(map(self._outline, value))
        return value.hex() if type(value) is float else value if isinstance(value, int) else None

    def _lower(self, key: Hashable, position: int, values: Values, sizes: Sizes) -> Stretch:
        if len(self._stretches) >= _MOST_STRETCHES:
            self._stretches.clear()
        known = sizes.with_those_of([(node.meta.get("val"), x) for node, x in values.items()])
        stretch = self._stretches[key] = lower(self._nodes, position, values, known, self._home)
        return stretch

    def _leave_to_pytorch(self, node: Node, refusal: str, values: Values) -> None:
        assert callable(node.target)
        name = str(node.args[1] if node.target is with_effects else node.target)
        if not _is_pytorchs_own(node):
            self._fallbacks.admit(name, refusal)
        arguments, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
        _unpack(node, node.target(*arguments, **keywords), values)
        for source in (*node.all_input_nodes, node):
            later = (self._positions.get(user, len(self._nodes)) for user in source.users)
            if max(later, default=0) <= self._positions[node]:
                del values[source]


def _unpack(node: Node, found: Dynamic, values: Values) -> None:
    """A stretch adopts only tensors that have nodes of their own, and tuples may nest."""
    values[node] = found
    for user in node.users:
        if user.target is operator.getitem:
            _unpack(user, found[user.args[1]], values)


def _draws(target: object) -> bool:
    """Whether an operator takes random numbers."""
    seeded = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
    return seeded or getattr(target, "__name__", None) in _REPEATED_DRAWS


def _is_pytorchs_own(node: Node) -> bool:
    """Random numbers, so that a seed gives eager's; copies between devices; reading a number."""
    if _draws(node.target):
        return True
    if node.target in (_aten._to_copy.default, _aten.copy.default):
        tensors = (each.meta["val"] for each in (node, *node.all_input_nodes))
        return len({x.device for x in tensors if isinstance(x, torch.Tensor)}) > 1
    return node.target is _aten._local_scalar_dense.default


def _move_numbers(graph: torch.fx.Graph) -> None:
    """PyTorch lets an operator on a card take a host tensor with no axes. Copy it there first."""
    for node in list(graph.nodes):
        result = node.meta.get("val")
        if not isinstance(result, torch.Tensor) or result.is_cpu or _is_pytorchs_own(node):
            continue
        for source in node.all_input_nodes:
            if isinstance(x := source.meta.get("val"), torch.Tensor) and x.is_cpu and not x.ndim:
                with graph.inserting_before(node):
                    moved = graph.call_function(
                        _aten._to_copy.default, (source,), {"device": result.device}
                    )
                moved.meta["val"] = result.new_empty((), dtype=x.dtype)
                node.replace_input_with(source, moved)
