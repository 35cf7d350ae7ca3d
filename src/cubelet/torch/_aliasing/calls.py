"""Checks each call's tensors against what the compiled graph takes for granted."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import is_one_to_one
from cubelet.torch._aliasing import graphs
from cubelet.torch._homes import constant_address, room_of


class Guard:
    """`written` has the positions of the inputs that the graph writes."""

    def __init__(
        self, graph: torch.fx.Graph, examples: Sequence[Dynamic], written: Collection[int]
    ) -> None:
        parameters = graph.find_nodes(op="placeholder")
        traced = {k: graphs.example(parameters[k]) for k, x in enumerate(examples) if _is_plain(x)}
        pinned = {graphs.origin(node) for node in graphs.pinned(graph)}
        self._offsets = {
            k: offset
            for k, x in traced.items()
            if parameters[k] in pinned and type(offset := x.storage_offset()) is int
        }
        self._written = frozenset(written).intersection(traced)
        # The bytes from each input's first element to the end of its last, unless they may change.
        self._rooms = {
            k: None if _varies(x) or not _is_distinct(x) else room_of(x) * x.itemsize
            for k, x in traced.items()
            if self._written
        }
        self.is_needed = bool(self._written or self._offsets)

    def refusal(self, arguments: Sequence[Dynamic]) -> str | None:
        if any(arguments[k].storage_offset() != offset for k, offset in self._offsets.items()):
            return "'as_strided' names an offset, and its input starts elsewhere than when traced"
        spans = []
        for k, room in self._rooms.items():
            x, written = arguments[k], k in self._written
            if room is None and written and not _is_distinct(x):
                return "it writes an input that overlaps itself"
            if size := room_of(x) * x.itemsize if room is None else room:
                spans.append((constant_address(x), size, written))
        end = written_end = 0
        for start, size, written in sorted(spans):
            if start < (end if written else written_end):
                return OVERLAPS
            end = max(end, start + size)
            written_end = end if written else written_end
        return None


OVERLAPS = "it writes an input that may overlap another"


def _is_plain(x: Dynamic) -> bool:
    """Whether it has memory of its own, and strides."""
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided or x.is_nested or x.is_meta:
        return False
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(x)
    return not wrapped and type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _varies(x: torch.Tensor) -> bool:
    return any(type(size) is not int for size in (*x.shape, *x.stride()))


def _is_distinct(x: torch.Tensor) -> bool:
    return x.is_contiguous() or is_one_to_one(tuple(x.shape), x.stride())
