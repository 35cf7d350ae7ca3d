"""A `cb.LaunchError` for each of the built-in exceptions that the Array API asks for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from cubelet.errors import Error, KernelFault, LaunchError, hide_frames

P = ParamSpec("P")
R = TypeVar("R")


class ShapeError(LaunchError, ValueError):
    """A shape, or another argument's value, does not fit."""


class KindError(LaunchError, TypeError):
    """A dtype, or an argument's class, does not fit."""


class RangeError(LaunchError, OverflowError):
    """A number does not fit a dtype."""


class KeyIndexError(LaunchError, IndexError):
    """A key does not fit the array that it indexes."""


class AxisError(ShapeError, IndexError):
    """An array has no such axis."""


class IndexFault(KernelFault, IndexError):
    """A kernel found an index that is out of range."""


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Makes an error's traceback end at the caller."""

    @functools.wraps(function)
    def entered(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return function(*arguments, **keywords)
        except Error as error:
            hide_frames(error)
            raise

    return entered
