"""Quantised weights as a product's kernels read them: a row for each column of the result."""

from __future__ import annotations

from typing import NamedTuple

from cubelet.lang.annotations import Tensor
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.ops._quantisation.formats import Format, in_words
from cubelet.std.division import FastDivmod


class Weights(NamedTuple):
    """`block` is the length of a block. It is None if a row, or all of them, has one scale."""

    values: Tensor
    scales: Tensor
    block: FastDivmod | None
    # For `Format.elements`.
    mask: Dynamic

    @func
    def row(self, number: Dynamic) -> Dynamic:
        """One past the end repeats the last, so that loads need no guard."""
        return min(number, len(self.values) - 1)

    @func
    def scale(self, row: Dynamic, k: Dynamic) -> Dynamic:
        if self.scales.ndim == 0:
            return self.scales[()]
        return self.scales[row, 0 if self.block is None else divmod(k, self.block)[0]]

    @func
    def run(self, row: Dynamic, number: Dynamic, length: int) -> list[Dynamic]:
        """One of the runs of `length` bytes that make up a row, as words."""
        return in_words([self.values[row, number * length + k] for k in range(length)])

    @func
    def element(self, format: Format, row: Dynamic, k: Dynamic) -> Dynamic:
        """A single one, as `Format.elements` gives it."""
        found = format.elements(self.run(row, k // format.per_byte, 1), 1)
        return found[0] if k % format.per_byte == 0 else found[-1]
