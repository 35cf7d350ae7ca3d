"""Operations that are the same for every kind of tile."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.arithmetic import maximum, where
from cubelet.std.maths import exp2
from cubelet.tile._base import Tile, refuse, require
from cubelet.tile._stages import Pipelined


@func
def mma(a: Tile, b: Tile, acc: Dynamic) -> Dynamic:
    """`a @ b + acc`, as a tile like `acc`. A pipelined operand gives its oldest tile."""
    if not all(isinstance(each, Tile) for each in (a, b, acc)):
        refuse("product of {} and {} into {}", a, b, acc)
    fits = a.shape[1] == b.shape[0] and acc.shape == (a.shape[0], b.shape[1])
    require(fits, "the shapes of {} @ {} + {} do not match", a.shape, b.shape, acc.shape)
    left, right = (each.loaded[0] if isinstance(each, Pipelined) else each for each in (a, b))
    return acc.accumulate(acc.operand(left, "a"), acc.operand(right, "b"))


@func
def mask(tile: Dynamic, visible: Callable[..., Dynamic], value: Dynamic = -math.inf) -> Dynamic:
    """The tile with `value` wherever `visible(row, column)` is false."""
    return tile.map(lambda i, j, element: where(visible(i, j), element, value))


@dataclass(frozen=True)
class Softmax:
    """For each row so far: its top score, and the sums of its weights and its weighted values.

    The first two have one column, and start as -inf and 0. A weight is 2 to the power of a score
    less the top one.
    """

    top: Dynamic
    total: Dynamic
    values: Dynamic

    @func
    def step(self, scores: Dynamic, scale: Dynamic) -> tuple[Dynamic, Softmax]:
        """The weights of `scores` times a positive `scale`, and the state that `add` then takes."""
        top = self.top.map(lambda _, __, old, new: maximum(old, new * scale), scores.row_max())
        # While a row has seen only -inf, its weights are 0 and not NaN.
        base = top.map(lambda _, __, score: where(score == -math.inf, 0, score))
        weights = scores.map(lambda _, __, score, base: exp2(score * scale - base), base)
        shrink = self.top.map(lambda _, __, old, base: exp2(old - base), base)
        total = self.total.map(
            lambda _, __, old, by, new: old * by + new, shrink, weights.row_sum()
        )
        return weights, Softmax(top, total, self.values.map(lambda _, __, v, by: v * by, shrink))

    @func
    def add(self, weights: Tile, values: Tile) -> Softmax:
        return Softmax(self.top, self.total, mma(weights, values, self.values))

    @func
    def result(self) -> Dynamic:
        """The weighted means. A row that has seen only -inf gives zeros."""
        inverse = self.total.map(lambda _, __, total: where(total == 0, 0, 1 / total))
        return self.values.map(lambda _, __, value, by: value * by, inverse)
