"""The values, in one call, of the symbols in a graph's shapes and strides."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch

from cubelet.lang.trace import Dynamic
from cubelet.torch._lowering.registry import Unsupported


class Sizes:
    """`history` is equal for two that know the same."""

    def __init__(self, known: Mapping[Dynamic, int] | None = None) -> None:
        self._known = dict(known or {})
        self.history = tuple(self._known.values())

    def with_those_of(self, pairs: Sequence[tuple[Dynamic, Dynamic]]) -> Sizes:
        """Each pair is what a node was when traced, and what it is now."""
        sizes: list[tuple[Dynamic, Dynamic]] = []
        strides: list[tuple[Dynamic, Dynamic]] = []
        for traced, actual in pairs:
            # A token that orders effects is traced as a tensor, but is None.
            tensors = isinstance(traced, torch.Tensor) and isinstance(actual, torch.Tensor)
            if tensors and traced.layout == torch.strided:
                sizes += zip(traced.shape, actual.shape, strict=False)
                sides = ((*x.stride(), x.storage_offset()) for x in (traced, actual))
                strides += zip(*sides, strict=False)
            else:
                sizes.append((traced, actual))
        known = {a.node.expr: b for a, b in sizes if isinstance(a, torch.SymInt)} | self._known
        # A tensor may not lie as it was traced, so a stride counts only for a symbol of its own.
        alone = ((a.node.expr, b) for a, b in strides if isinstance(a, torch.SymInt))
        return Sizes({symbol: b for symbol, b in alone if symbol.is_Symbol} | known)

    def of(self, sizes: Iterable[Dynamic]) -> tuple[int, ...]:
        return tuple(size if type(size) is int else self._value(size.node.expr) for size in sizes)

    def _value(self, expression: Dynamic) -> int:
        if expression not in self._known:
            try:
                self._known[expression] = int(expression.xreplace(self._known))
            except TypeError:
                raise Unsupported("its result's size depends on the data") from None
        return self._known[expression]
