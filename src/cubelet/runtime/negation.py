"""Finds the bit that marks a PyTorch tensor as a negated view, for machine code to read.

DLPack does not describe it, and `is_neg()` lets go of the GIL, which costs as much as the rest of
reading a tensor. PyTorch promises no layout, so the place is found by looking at sample tensors.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from dataclasses import dataclass

from cubelet.lang.trace import Dynamic

# No PyTorch has had a smaller record for a tensor.
_RECORD_BYTES = 176


@dataclass(frozen=True)
class Negation:
    """A tensor's record is at `word(id(tensor) + record)`, and has its flags `flags` bytes in."""

    record: int
    flags: int
    mask: int

    def test(self, name: str) -> str:
        return f"word(word(id({name}) + {self.record}) + {self.flags}) & {self.mask}"


def _places(start: int, size: int, value: int) -> set[int]:
    words = memoryview(ctypes.string_at(start, size)).cast("Q")
    return {8 * k for k, word in enumerate(words) if word == value}


@functools.cache
def find() -> Negation | None:
    """None unless exactly one place agrees with what PyTorch says of every sample."""
    torch = sys.modules["torch"]
    try:
        plain = torch.ones(2, dtype=torch.float32, device="cpu")
        samples: list[Dynamic] = [plain, torch._neg_view(plain), torch.nn.Parameter(plain)]
        if type(plain) is not torch.Tensor or [s.is_neg() for s in samples] != [False, True, False]:
            return None
        keys = [torch._C._dispatch_keys(sample).raw_repr() for sample in samples]
        size = torch._C.TensorBase.__basicsize__
        (record,) = set.intersection(*(_places(id(s), size, s._cdata) for s in samples))
        pairs = zip(samples, keys, strict=True)
        (flags,) = set.intersection(*(_places(s._cdata, _RECORD_BYTES, key) for s, key in pairs))
    except (AttributeError, RuntimeError, ValueError):
        return None
    mask = keys[0] ^ keys[1]
    return Negation(record, flags, mask) if mask.bit_count() == 1 else None
