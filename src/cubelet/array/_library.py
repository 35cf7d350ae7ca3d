"""Puts off calls of the kernel library."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from cubelet.array._array import Array, called, planned
from cubelet.array._forms import Form
from cubelet.array._operations import copied
from cubelet.array._promotion import require_supported
from cubelet.lang.trace import Dynamic


@dataclass(frozen=True)
class _Call:
    """Equal calls compare equal, so a tape that has them again is not planned again."""

    function: Callable[..., object]
    options: tuple[tuple[str, Hashable], ...]

    def __call__(self, results: Sequence[Dynamic], operands: Sequence[Dynamic]) -> None:
        out = results[0] if len(results) == 1 else tuple(results)
        self.function(*operands, out=out, **dict(self.options))


def later(
    function: Callable[..., object], results: Sequence[Form], *operands: Array, **options: Hashable
) -> list[Array]:
    """`function(*operands, out=..., **options)`. The caller has checked that it cannot fail."""
    require_supported(results[0].device, *(each.dtype for each in results))
    if not results[0].size:
        return [copied(0, each) for each in results]
    return called(_Call(function, tuple(options.items())), operands, results)


def plan_later(
    function: Callable[..., object], result: Form, *forms: Form, **options: Hashable
) -> Callable[[Sequence[Array]], list[Array]]:
    """What does the same for operands of these forms, after `later` has served them once."""
    return planned(_Call(function, tuple(options.items())), forms, [result])
