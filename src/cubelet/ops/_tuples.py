"""The named tuples that functions return. Their pickles do not name this module."""

from __future__ import annotations

from typing import NamedTuple

from cubelet import pickles
from cubelet.lang.trace import Dynamic


@pickles.reader("extremes")
class Extremes(NamedTuple):
    values: Dynamic
    indices: Dynamic

    def __reduce__(self) -> pickles.Reduced:
        return pickles.reduced("extremes", *self)


@pickles.reader("unique all")
class UniqueAllResult(NamedTuple):
    values: Dynamic
    indices: Dynamic
    inverse_indices: Dynamic
    counts: Dynamic

    def __reduce__(self) -> pickles.Reduced:
        return pickles.reduced("unique all", *self)


@pickles.reader("unique counts")
class UniqueCountsResult(NamedTuple):
    values: Dynamic
    counts: Dynamic

    def __reduce__(self) -> pickles.Reduced:
        return pickles.reduced("unique counts", *self)


@pickles.reader("unique inverse")
class UniqueInverseResult(NamedTuple):
    values: Dynamic
    inverse_indices: Dynamic

    def __reduce__(self) -> pickles.Reduced:
        return pickles.reduced("unique inverse", *self)
