"""Makes a graph's returned views of written inputs again, from the inputs themselves.

With no symbols, PyTorch repeats the operations that made a view, and that is right. With them it
takes the strides and offset from the new value that stands for the input.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols

from cubelet.lang.trace import Dynamic
from cubelet.torch._aliasing import graphs
from cubelet.torch._sizes import Sizes

_MOST_SIZES = 256


class Views:
    """`refusal` says why some view cannot be made, if one cannot."""

    def __init__(self, graph: torch.fx.Graph, written: Collection[int]) -> None:
        parameters = graph.find_nodes(op="placeholder")
        self._inputs = [graphs.example(node) for node in parameters]
        self._symbols = [k for k, x in enumerate(self._inputs) if isinstance(x, torch.SymInt)]
        self._sizes: dict[tuple[int, ...], Sizes] = {}
        # For the position of each result: its example, and the position of its input.
        self._views: dict[int, tuple[torch.Tensor, int]] = {}
        self.refusal: str | None = None
        given = free_symbols([self._inputs[k] for k in self._symbols])
        for k, node in enumerate(graphs.results(graph)):
            if not graphs.tensors(node) or (origin := graphs.origin(node)) not in parameters:
                continue
            x, position = graphs.example(node), parameters.index(origin)
            if not (self._symbols or free_symbols(x)):
                continue
            base, changed = self._inputs[position], position in written
            resized = x.itemsize != base.itemsize and x.is_complex() == base.is_complex()
            if x.dtype != base.dtype and (changed or resized):
                self.refusal = "its sizes vary, and it returns a view of an input as another type"
            elif changed and not free_symbols([*x.stride(), x.storage_offset()]) <= given:
                self.refusal = (
                    "it returns a view of a written input, at a place that the data gives"
                )
            elif changed:
                self._views[k] = x, position

    def mended(self, results: Sequence[Dynamic], arguments: Sequence[Dynamic]) -> Sequence[Dynamic]:
        if not self._views:
            return results
        key, results = tuple(arguments[k] for k in self._symbols), list(results)
        if (sizes := self._sizes.get(key)) is None:
            if len(self._sizes) >= _MOST_SIZES:
                self._sizes.clear()
            pairs = list(zip(self._inputs, arguments, strict=True))
            sizes = self._sizes[key] = Sizes().with_those_of(pairs)
        for k, (traced, position) in self._views.items():
            found, base, strides = results[k], arguments[position], sizes.of(traced.stride())
            offset, start = sizes.of(x.storage_offset() for x in (traced, self._inputs[position]))
            offset += base.storage_offset() - start
            if (found.stride(), found.storage_offset()) != (strides, offset):
                source = base if found.requires_grad else found
                results[k] = source.as_strided(found.shape, strides, offset)
        return results
