"""Where an operation writes its result, and what it then returns."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from cubelet.errors import LaunchError
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.ops._axes import Shape
from cubelet.ops._copies import copy_into
from cubelet.ops._operands import Operand
from cubelet.ops._results import as_kind_of, overlap, require_output
from cubelet.runtime.placement import place
from cubelet.runtime.staging import host_view


class Output:
    """Checks `out` and the devices before anything is written. Kernels then fill `target`.

    The target is `out`, unless that is None, overlaps an input, or is not contiguous although
    `packed` asks for it. Kernels that read each element before they write it pass `in_place`,
    which lets `out` be an input itself. A new result is of the first input's kind.
    """

    def __init__(
        self,
        out: Dynamic,
        shape: Sequence[int],
        dtype: DType,
        inputs: Sequence[Operand | None],
        *,
        in_place: bool = False,
        packed: bool = False,
    ) -> None:
        given = [x for x in inputs if x is not None]
        self._like, size = given[0], tuple(shape)
        self._out = None if out is None else _writable(out, size, dtype)
        self.device = place([x.whole for x in (self._out, *given) if x is not None])
        if self._out is None:
            self.target = self._like.new(size, dtype)
        elif (packed and not self._out.is_contiguous) or any(
            overlap(self._out.whole, x.argument) and not (in_place and _is_same(self._out, x))
            for x in given
        ):
            self.target = self._out.new(size)
        else:
            self.target = self._out

    def finish(self) -> Dynamic:
        if self._out is None:
            return as_kind_of(self._like.base, self.target.base)
        if self.target is not self._out:
            copy_into(self._out, self.target)
        return self._out.base


def outputs(
    out: Dynamic,
    forms: Sequence[tuple[Shape, DType]],
    inputs: Sequence[Operand | None],
    *,
    in_place: bool = False,
    packed: bool = False,
) -> list[Output]:
    """For several results, `out` is a tuple of as many tensors, which must be apart."""
    if out is not None and not (isinstance(out, tuple | list) and len(out) == len(forms)):
        raise LaunchError(f"'out' must be a tuple of {len(forms)} tensors")
    found = [
        Output(None if out is None else out[k], *form, inputs, in_place=in_place, packed=packed)
        for k, form in enumerate(forms)
    ]
    require_apart([each._out for each in found if each._out is not None], "the tensors in 'out'")
    return found


def require_apart(tensors: Sequence[Operand], names: str) -> None:
    for a, b in itertools.combinations([x.whole for x in tensors], 2):
        if overlap(a, b) and np.shares_memory(host_view(a, a.address), host_view(b, b.address)):
            raise LaunchError(f"{names} overlap each other")


def _writable(out: Dynamic, shape: Shape, dtype: DType) -> Operand:
    whole = require_output(out, shape, dtype)
    return Operand(out, whole, whole.shape, whole.strides)


def _is_same(a: Operand, b: Operand) -> bool:
    first, second = a.argument, b.argument
    layouts = [(x.address, x.shape, x.strides, x.dtype.itemsize) for x in (first, second)]
    return layouts[0] == layouts[1]
