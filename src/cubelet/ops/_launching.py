"""How the library's functions are entered, and where their kernels come from."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

from cubelet.errors import Error, hide_frames
from cubelet.runtime import dynamo
from cubelet.runtime.kernel import Kernel, kernel
from cubelet.runtime.tracebacks import entry_point

P = ParamSpec("P")
R = TypeVar("R")

_MOST_KERNELS = 4096


def quick_entry_point(function: Callable[P, R]) -> Callable[P, R]:
    """An `entry_point` that keeps `torch.compile` out only while that is tracing."""
    careful = entry_point(function)

    @functools.wraps(function)
    def entered(*arguments: P.args, **keywords: P.kwargs) -> R:
        if dynamo.MODULE in sys.modules and dynamo.tracing():
            return careful(*arguments, **keywords)
        try:
            return function(*arguments, **keywords)
        except Error as error:
            hide_frames(error)
            raise

    return entered


@functools.lru_cache(maxsize=_MOST_KERNELS)
def kernel_for(function: Callable[..., None], plan: Hashable, fast_math: bool = False) -> Kernel:
    """Each plan has a kernel of its own, so that a launch need not try the others' launchers.

    It is not checked: it guards its own edges, and the `check` device is the proof of that.
    """
    return kernel(function, checked=False, fast_math=fast_math)
