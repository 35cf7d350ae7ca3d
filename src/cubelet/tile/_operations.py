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

_LOG2_E = math.log2(math.e)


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

    The first two have one column, and start as -inf and 0. A score's weight is e to the power of
    `scale`, which must be positive, times its difference from the top one.
    """

    top: Dynamic
    total: Dynamic
    values: Dynamic

    @func
    def raised(self, top: Dynamic, scale: Dynamic) -> Softmax:
        """With a top score of at least `top`, and the sums shrunk to suit."""
        new = Softmax(self.top.map(lambda _, __, a, b: maximum(a, b), top), self.total, self.values)
        shrink = new.weights(self.top, scale)
        total, values = (
            x.map(lambda _, __, v, by: v * by, shrink) for x in (self.total, self.values)
        )
        return Softmax(new.top, total, values)

    @func
    def weights(self, scores: Dynamic, scale: Dynamic) -> Dynamic:
        """Of scores that are no higher than the top one."""
        # While a row has seen only -inf, its weights are 0 and not NaN.
        base = self.top.map(lambda _, __, score: where(score == -math.inf, 0, score))
        # Scaling first would round the top score, by a lot if a mask has made it huge.
        factor = self.top.dtype(scale) * _LOG2_E
        return scores.map(lambda _, __, score, base: exp2((score - base) * factor), base)

    @func
    def step(self, scores: Dynamic, scale: Dynamic = 1) -> tuple[Dynamic, Softmax]:
        """The weights of more scores, and the state that `add` then takes them into."""
        state = self.raised(scores.row_max(), scale)
        weights = state.weights(scores, scale)
        total = state.total.map(lambda _, __, old, more: old + more, weights.row_sum())
        return weights, Softmax(state.top, total, state.values)

    @func
    def add(self, weights: Tile, values: Tile) -> Softmax:
        return Softmax(self.top, self.total, mma(weights, values, self.values))

    @func
    def result(self) -> Dynamic:
        """The weighted means. A row that has seen only -inf gives zeros."""
        inverse = self.total.map(lambda _, __, total: where(total == 0, 0, 1 / total))
        return self.values.map(lambda _, __, value, by: value * by, inverse)
