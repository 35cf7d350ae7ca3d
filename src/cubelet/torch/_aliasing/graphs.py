"""What a graph's examples and names say of storages, views and writes."""

from __future__ import annotations

import operator
from collections.abc import Iterable

import torch
from torch._C import _functorch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from cubelet.array._forms import dense_order
from cubelet.lang.trace import Dynamic
from cubelet.torch._homes import storage_of

# For each operator that addresses a storage itself, the position of its optional offset.
_RESTRIDING = {"as_strided": 3, "as_strided_": 3, "as_strided_copy": 3, "as_strided_scatter": 4}
# Their results are packed, however their operands lie.
_PACKING = {"matmul", "mm", "bmm", "linear"}
_ASSIGNING = {"setitem"} | {f"i{name}" for name in "add sub mul truediv floordiv mod pow".split()}
_ASSIGNING |= {"iand", "ior", "ixor", "ilshift", "irshift", "imatmul"}


def example(node: Dynamic) -> Dynamic:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def tensors(node: Dynamic) -> list[torch.Tensor]:
    """Those of its results that have a storage and strides, without `vmap`'s wrappers."""
    found = []
    for x in tree_leaves(example(node)):
        if isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_nested:
            while _functorch.is_functorch_wrapped_tensor(x):
                x = _functorch.get_unwrapped(x)
            found.append(x)
    return found


def storages(nodes: Iterable[Dynamic]) -> set[int]:
    return {storage_of(x) for node in nodes for x in tensors(node)}


def results(graph: torch.fx.Graph) -> list[Dynamic]:
    found: list[Dynamic] = tree_leaves(graph.output_node().args)
    return found


def origin(node: Node) -> Node:
    """The first of the chain of views and writes that leads to it. Others may share its storage."""
    own = storages([node])
    while sources := [each for each in node.all_input_nodes if own & storages([each])]:
        node = next((each for each in sources if example(each) is example(node)), sources[0])
    return node


def pinned(graph: torch.fx.Graph) -> list[Node]:
    """The tensors of which `as_strided` takes a view at an offset in the storage."""
    return [
        node.all_input_nodes[0]
        for node in graph.nodes
        if (position := _RESTRIDING.get(_name(node))) is not None
        and any(x is not None for x in (*node.args[position:], node.kwargs.get("storage_offset")))
    ]


def refusal(module: torch.fx.GraphModule) -> str | None:
    """Why no call of it can be compiled, if none can."""
    graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    calls = [node for graph in graphs for node in graph.nodes if node.op.startswith("call")]
    restrided = [node.all_input_nodes[0] for node in calls if _name(node) in _RESTRIDING]
    if not all(_is_dense(x) for x in _made(results(module.graph))):
        return "it returns a new tensor with gaps, or a view of one"
    if not all(_is_dense(x) and _fills(x) for x in _made(restrided)):
        return "it uses 'as_strided' on a new tensor that is only part of its storage"
    if any(pinned(graph) for graph in graphs[1:]):
        return "it uses 'as_strided' with an offset, in a nested graph"
    if restrided and not _moved(calls).isdisjoint(restrided):
        return "it uses 'as_strided' on a tensor that is written, or is computed from one"
    return "it writes through a view from 'unfold'" if _writes_windows(calls) else None


def _name(node: Node) -> str:
    name: str = getattr(node.target, "__name__", str(node.target))
    return name.partition(".")[0] if node.op.startswith("call") else ""


def _made(nodes: Iterable[Dynamic]) -> list[torch.Tensor]:
    """The new tensors that these are views of."""
    firsts = (origin(node) for node in nodes if isinstance(node, Node))
    made = (x for node in firsts if node.op.startswith("call") for x in tensors(node))
    return [x if x._base is None else x._base for x in made]


def _hints(*sizes: Dynamic) -> tuple[int, ...]:
    """A symbol counts as its traced value. There are none if some depends on the data."""
    found = tuple(size if type(size) is int else size.node.hint for size in sizes)
    return () if None in found else found


def _is_dense(x: torch.Tensor) -> bool:
    sizes = _hints(*x.shape, *x.stride())
    shape, strides = sizes[: x.ndim], sizes[x.ndim :]
    return 0 in shape or dense_order(shape, strides) is not None


def _fills(x: torch.Tensor) -> bool:
    return len(set(_hints(x.untyped_storage().nbytes(), x.numel() * x.itemsize))) < 2


def _written(node: Node) -> list[Node]:
    """The operands that it may write."""
    name = _name(node)
    target: Dynamic = node.target
    if type(node.target) is torch._ops.OpOverloadPacket:
        target = getattr(target, target.overloads()[0])
    if isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable:
        return node.all_input_nodes
    in_place = name.strip("_") in _ASSIGNING or (name.endswith("_") and not name.endswith("__"))
    if getattr(target, "__module__", None) == "torch.nn.functional":
        # Its `inplace` may be given by position.
        given = (*node.args[1:], node.kwargs.get("inplace"))
        in_place |= any(x is True for x in given) and storages([node]) == storages(node.args[:1])
    in_place &= target not in (operator.and_, operator.or_)
    operands = tree_leaves([node.args[:1] if in_place else (), node.kwargs.get("out")])
    return [each for each in operands if isinstance(each, Node)]


def _moved(calls: list[Node]) -> set[Node]:
    """The values that may lie otherwise once the writes are rewritten."""
    written, moved = storages(x for node in calls for x in _written(node)), set[Node]()
    for node in calls:
        moved.update(each for each in node.all_input_nodes if written & storages([each]))
        # A nested graph's inputs and results could be any of its parent's values.
        crosses = written and any(
            each.op == "get_attr" or (each.op == "placeholder" and each.graph is not calls[0].graph)
            for each in node.all_input_nodes
        )
        if crosses:
            moved.update(node.all_input_nodes)
        if _name(node) not in _PACKING and not moved.isdisjoint(node.all_input_nodes):
            moved.add(node)
    return moved


def _writes_windows(calls: list[Node]) -> bool:
    """PyTorch's rewriting of such a write zeroes the elements that no window has."""
    windows: set[Node] = set()
    for node in calls:
        sources = windows.intersection(node.all_input_nodes)
        if sources and not sources.isdisjoint(_written(node)):
            return True
        if _name(node) == "unfold" or (sources and storages([node]) & storages(sources)):
            windows.add(node)
    return False
