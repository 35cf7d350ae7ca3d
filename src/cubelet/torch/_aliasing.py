"""Mends what is lost when PyTorch rewrites a graph's writes as new values.

A new value need not lie in memory as the tensor that it stands for, and inputs are taken to overlap
as they did when traced. So a returned view of an input is made again here, and whatever else could
tell the difference is left to PyTorch. All of it is read from the graph as the user wrote it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from cubelet.array._forms import dense_order
from cubelet.lang.trace import Dynamic
from cubelet.torch._homes import room_of, storage_of
from cubelet.torch._lowering.registry import Unsupported
from cubelet.torch._sizes import Sizes

Run = Callable[..., Dynamic]

_MOST_SIZES = 256
# For each operator that addresses a storage itself, the position of its optional offset.
_RESTRIDING = {"as_strided": 3, "as_strided_": 3, "as_strided_copy": 3, "as_strided_scatter": 4}


class Aliasing:
    """`refusal` says why no call of the graph can be compiled, if none can."""

    def __init__(self, graph: torch.fx.Graph, examples: Sequence[Dynamic]) -> None:
        calls = [node for node in graph.nodes if node.op.startswith("call")]
        parameters = graph.find_nodes(op="placeholder")
        self._inputs = [_example(node) for node in parameters]
        inputs = {k: storage_of(x) for k, x in enumerate(self._inputs) if _is_strided(x)}
        written = {_storage(each) for node in calls for each in _written(node)}
        restrided = {node: node.all_input_nodes[0] for node in calls if _name(node) in _RESTRIDING}
        pinned = {_storage(source) for node, source in restrided.items() if _has_offset(node)}
        self._tensors, self._written = list(inputs), [k for k in inputs if inputs[k] in written]
        self._offsets = {
            k: offset
            for k, key in inputs.items()
            if key in pinned and type(offset := self._inputs[k].storage_offset()) is int
        }
        self._overlaps = self._overlaps_of(examples)
        results = tree_leaves(graph.output_node().args)
        self._symbols = [k for k, x in enumerate(self._inputs) if isinstance(x, torch.SymInt)]
        # With no symbols, PyTorch repeats the operations that made a view, and that is right.
        views = {
            k: (_example(node), parameters.index(origin))
            for k, node in enumerate(results if self._symbols else ())
            if _storage(node) in inputs.values() and (origin := _origin(node)) in parameters
        }
        self._views = {k: view for k, view in views.items() if view[1] in self._written}
        self._sizes: dict[tuple[int, ...], Sizes] = {}
        returned = (node for node in results if _storage(node) and _example(node)._is_view())
        viewed = set(map(_storage, (*restrided.values(), *returned))) - set(inputs.values())
        self.refusal = _refusal(calls, written, viewed)
        if any(x.dtype != self._inputs[position].dtype for x, position in views.values()):
            self.refusal = "its sizes vary, and it returns a view of an input as another type"

    def guarded(self, compiled: Run, fall_back: Callable[[str], Run]) -> Run:
        """`fall_back` gives what to call for arguments that the compiled graph does not suit."""

        def run(*arguments: Dynamic) -> Dynamic:
            if (refusal := self._refusal_of(arguments)) is not None:
                return fall_back(refusal)(*arguments)
            results = compiled(*arguments)
            return self._with_true_views(results, arguments) if self._views else results

        return run if self._written or self._offsets else compiled

    def _refusal_of(self, arguments: Sequence[Dynamic]) -> str | None:
        if any(arguments[k].storage_offset() != offset for k, offset in self._offsets.items()):
            return "'as_strided' names an offset, and its input starts elsewhere than when traced"
        if self._overlaps_of(arguments) != self._overlaps:
            return "it writes an input that does not overlap the others as it did when traced"
        return None

    def _overlaps_of(self, arguments: Sequence[Dynamic]) -> list[tuple[int, int, int, int]]:
        """The positions and offsets of each written input and another whose span meets its own."""
        keys = {k: storage_of(arguments[k]) for k in self._tensors if self._written}
        if len(set(keys.values())) == len(keys):
            return []
        sharing, found = defaultdict(list), []
        for k, key in keys.items():
            sharing[key].append(k)
        for k in self._written:
            if len(others := sharing[keys[k]]) > 1:
                own = _span(arguments[k])
                spans = ((j, _span(arguments[j])) for j in others if j != k)
                found += [
                    (k, j, own.start, span.start)
                    for j, span in spans
                    if max(own.start, span.start) < min(own.stop, span.stop)
                ]
        return found

    def _with_true_views(
        self, results: Sequence[Dynamic], arguments: Sequence[Dynamic]
    ) -> list[Dynamic]:
        key, results = tuple(arguments[k] for k in self._symbols), list(results)
        if (sizes := self._sizes.get(key)) is None:
            if len(self._sizes) >= _MOST_SIZES:
                self._sizes.clear()
            pairs = list(zip(self._inputs, arguments, strict=True))
            sizes = self._sizes[key] = Sizes().with_those_of(pairs)
        for k, (traced, position) in self._views.items():
            found, base = results[k], arguments[position]
            try:
                strides = sizes.of(traced.stride())
                offset, start = sizes.of(
                    x.storage_offset() for x in (traced, self._inputs[position])
                )
            except Unsupported:
                continue
            offset += base.storage_offset() - start
            if (found.stride(), found.storage_offset()) != (strides, offset):
                source = base if found.requires_grad else found
                results[k] = source.as_strided(found.shape, strides, offset)
        return results


def _example(node: Dynamic) -> Dynamic:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _name(node: Node) -> str:
    name: str = getattr(node.target, "__name__", str(node.target))
    return name.partition(".")[0]


def _has_offset(node: Node) -> bool:
    given = (*node.args[_RESTRIDING[_name(node)] :], node.kwargs.get("storage_offset"))
    return any(each is not None for each in given)


def _is_strided(x: Dynamic) -> bool:
    """Whether it is a tensor with a storage and strides. One under `vmap` or `grad` has none."""
    plain = isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_nested
    return plain and not torch._C._functorch.is_functorch_wrapped_tensor(x)


def _storage(node: Node) -> int | None:
    return storage_of(x) if _is_strided(x := _example(node)) else None


def _storages(node: Node) -> set[int]:
    return {storage_of(x) for x in tree_leaves(_example(node)) if _is_strided(x)}


def _origin(node: Node) -> Node:
    """The first of the chain of views and writes that leads to it. Others may share its storage."""
    key = _storage(node)
    while sources := [each for each in node.all_input_nodes if key in _storages(each)]:
        node = next((each for each in sources if _example(each) is _example(node)), sources[0])
    return node


def _span(x: torch.Tensor) -> range:
    """Its bytes in its storage."""
    start = int(x.storage_offset())
    return range(start * x.itemsize, (start + room_of(x)) * x.itemsize)


def _fills(x: torch.Tensor) -> bool:
    """Whether it has each element of its storage once. A symbol counts as its traced value."""
    sizes: list[Dynamic] = [x.untyped_storage().nbytes(), x.numel(), *x.shape, *x.stride()]
    nbytes, size, *rest = hints = [n if type(n) is int else n.node.hint for n in sizes]
    if None in hints or not size:
        return True
    shape, strides = tuple(rest[: x.ndim]), tuple(rest[x.ndim :])
    return nbytes == size * x.itemsize and dense_order(shape, strides) is not None


def _written(node: Node) -> list[Node]:
    """The operands that it may write: those that it returns, or all if it returns nothing."""
    results = tree_leaves(_example(node))
    returned = {id(x) for x in results}
    return [
        each
        for each in node.all_input_nodes
        if _is_strided(x := _example(each))
        and (x.is_inference() or x._version)
        and (id(x) in returned or all(result is None for result in results))
    ]


def _refusal(
    calls: Sequence[Node], written: set[int | None], viewed: set[int | None]
) -> str | None:
    """`viewed` has the new storages whose layout shows."""
    firsts = {_storage(node): _example(node) for node in reversed(calls)}
    made = (x for key, x in firsts.items() if key is not None and key in viewed)
    if not all(_fills(x._base if x._is_view() else x) for x in made):
        return "it views a new tensor that is only part of its storage"
    # Views from `unfold`, whose rewriting zeroes what no window has; and what follows from a write.
    windows, moved = set[Node](), set[Node]()
    for node in calls:
        sources = windows.intersection(operands := node.all_input_nodes)
        if any(each in moved or _storage(each) in written for each in operands):
            if _name(node) in _RESTRIDING:
                return "it uses 'as_strided' on a tensor that is written, or is computed from one"
            moved.add(node)
        if sources and not sources.isdisjoint(_written(node)):
            return "it writes through a view from 'unfold'"
        if _name(node) == "unfold" or any(_storages(node) & _storages(each) for each in sources):
            windows.add(node)
    return None
