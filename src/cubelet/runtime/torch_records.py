"""Finds what DLPack does not say of a PyTorch tensor, for machine code to read.

That is whether it is a negated view, and which storage it has. Asking through Python costs more
than the rest of reading a tensor. PyTorch promises no layout, so it is found from sample tensors.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from cubelet.lang.trace import Dynamic

_FURTHEST = 256


@dataclass(frozen=True)
class Records:
    """The offset of the address of a tensor's C++ record, and of two words in that."""

    record: int
    flags: int
    storage: int
    negated: int

    def _word(self, name: str, offset: int) -> str:
        return f"word(word(id({name}) + {self.record}) + {offset})"

    def is_negated(self, name: str) -> str:
        return f"{self._word(name, self.flags)} & {self.negated}"

    def storage_of(self, name: str) -> str:
        """The same number as `untyped_storage()._cdata`."""
        return self._word(name, self.storage)


def _offset(samples: Iterable[tuple[int, int]]) -> int:
    """The first at which each address has its value. Nothing past that is read."""
    pairs = list(samples)
    for offset in range(0, _FURTHEST, 8):
        if all(ctypes.c_uint64.from_address(at + offset).value == value for at, value in pairs):
            return offset
    raise LookupError


@functools.cache
def find() -> Records | None:
    torch = sys.modules["torch"]
    try:
        plain, other = (torch.ones(2, dtype=torch.float32, device="cpu") for _ in range(2))
        samples: list[Dynamic] = [plain, torch._neg_view(plain), torch.nn.Parameter(other)]
        if type(plain) is not torch.Tensor or [s.is_neg() for s in samples] != [False, True, False]:
            return None
        keys = {s._cdata: torch._C._dispatch_keys(s).raw_repr() for s in samples}
        found = Records(
            _offset((id(s), s._cdata) for s in samples),
            _offset(keys.items()),
            _offset((s._cdata, s.untyped_storage()._cdata) for s in samples),
            keys[plain._cdata] ^ keys[samples[1]._cdata],
        )
    except (AttributeError, LookupError, RuntimeError):
        return None
    return found if found.negated.bit_count() == 1 else None
