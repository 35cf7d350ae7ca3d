"""Attention's arguments as a kernel has them, and the rules for which scores count."""

from __future__ import annotations

from typing import NamedTuple

from cubelet import tile
from cubelet.lang import dtypes
from cubelet.lang.annotations import Comptime, Tensor
from cubelet.lang.trace import Dynamic
from cubelet.ops._batches import broadcast


class Problem(NamedTuple):
    """Query i sees the keys up to i + `diagonal`, unless that is None."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Dynamic
    out: Tensor
    scale: float
    diagonal: Dynamic
    # Whether there is no mask and the scale is positive, so that it can wait for the top score.
    plain: Comptime[bool]
    # Whether the mask is the same for all queries, and for all keys. It then takes fewer loads.
    repeats: Comptime[tuple[bool, ...]]

    @property
    def sums(self) -> Dynamic:
        return dtypes.widened(self.query.dtype)

    @property
    def late_scale(self) -> Dynamic:
        """What the softmax multiplies a masked score by."""
        return self.sums(self.scale if self.plain else 1)

    def source(self, x: Dynamic, batch: tuple[Dynamic, ...]) -> tuple[Dynamic, ...]:
        """The index of the matrix of `x` for one of the result. Heads may share one."""
        if x.ndim == 2:
            return ()
        return broadcast(x, (*batch[:-1], batch[-1] // (self.out.shape[-3] // x.shape[-3])), 2)

    def seen_by(self, query: Dynamic) -> Dynamic:
        """How many keys are not beyond its reach."""
        count = self.key.shape[-2]
        return count if self.diagonal is None else max(min(count, query + 1 + self.diagonal), 0)

    def masked(
        self,
        scores: Dynamic,
        batch: tuple[Dynamic, ...],
        top: Dynamic,
        left: Dynamic,
        done: Dynamic = None,
    ) -> Dynamic:
        """A tile of scores, whose first is that of query `top` and key `left`.

        The first `done` columns repeat keys of the step before.
        """
        mask = self.mask

        def given(i: Dynamic, j: Dynamic) -> Dynamic:
            query, key = 0 if self.repeats[0] else top + i, 0 if self.repeats[1] else left + j
            return mask[broadcast(mask, (*batch, query, key))]

        if not self.plain:
            scores = scores.map(lambda _, __, score: score * self.scale)
        if mask is not None and mask.dtype == dtypes.bool_:
            scores = tile.mask(scores, given)
        elif mask is not None:
            scores = scores.map(lambda i, j, score: score + given(i, j))
        if done is not None:
            scores = tile.mask(scores, lambda _, j: j >= done)
        return tile.mask(scores, lambda i, j: j < self.seen_by(top + i) - left)
