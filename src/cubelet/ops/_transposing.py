"""Copies in square tiles, so that both tensors are walked along their own innermost axes."""

from __future__ import annotations

from cubelet.ops._operands import Operand


def tiled_copy(target: Operand, source: Operand) -> bool:
    """Copy, if tiles suit these tensors."""
    return False
